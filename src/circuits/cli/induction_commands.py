"""Commands that study one model."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TypeGuard

from typer import Argument, Option

import circuits
from circuits.cli import printed_results, session
from circuits.cli.options import (
    Column,
    Csv,
    Device,
    DeviceMap,
    Dtype,
    Json,
    Model,
    Overwrite,
    Plot,
    Revision,
    Search,
    Seed,
    Sequences,
    Text,
)
from circuits.errors import require
from circuits.probe.tasks.files import texts
from circuits.reporting.command_line import command_line
from circuits.store.saved_results import as_result


def report(
    model: Annotated[
        str,
        Argument(help="A model, as for `confirm`; or the JSON of a report, a verdict or a circuit.", metavar="MODEL"),
    ],
    output: Annotated[Path, Option("--output", "-o", help="The HTML file to write.", metavar="FILE")],
    text: Text = None,
    column: Column = None,
    early: Annotated[int, Option(min=1, help="The early token of the in-context score.")] = 50,
    late: Annotated[int, Option(min=2, help="The late token of the in-context score.")] = 500,
    sequences: Sequences = 16,
    search: Search = True,
    overwrite: Overwrite = False,
    revision: Revision = None,
    device: Device = None,
    device_map: DeviceMap = None,
    dtype: Dtype = None,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Write the circuit, its evidence and every head to one HTML file that opens offline."""
    out = session.Outputs(overwrite, page=output)
    with session.working(out, inputs=(text, Path(model) if Path(model).is_file() else None)):
        from circuits.probe.discovery.circuit import Circuit
        from circuits.reporting import circuit_page

        if _can_be_read_twice(text):
            texts.documents(text, column)
        result: Any = as_result(model)
        if isinstance(result, Circuit):
            require(text is None, "a text needs the model itself, and not a saved result")
        elif result:
            result = circuits.report(result, text=text)
        else:
            result = circuits.report(
                session.load(model, revision, device, device_map, dtype),
                seed=seed,
                text=text,
                n_sequences=sequences,
                early=early,
                late=late,
                search=search,
                column=column,
            )
            options: dict[str, object] = {"revision": revision, "dtype": dtype, "device-map": device_map}
            options |= {"seed": seed, "sequences": sequences}
            if text:
                options |= {"text": text, "column": column, "early": early, "late": late}
            if not search:
                options["search"] = False
            result = replace(result, command=command_line(["report", model], options))
    if isinstance(result, Circuit):
        command = command_line(["report", model], {}, "circuit.html")
        session.finish(
            result,
            as_json,
            printed_results.circuit,
            out,
            save_page=partial(circuit_page.save, circuit=result, command=command),
        )
    else:
        session.finish(result, as_json, printed_results.report, out, save_page=result.save)


def confirm(
    model: Model,
    sequences: Sequences = 16,
    search: Search = True,
    plot: Plot = None,
    overwrite: Overwrite = False,
    revision: Revision = None,
    device: Device = None,
    device_map: DeviceMap = None,
    dtype: Dtype = None,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Find a model's induction circuit, and test it causally."""
    out = session.Outputs(overwrite, plot=plot)
    with session.working(out):
        result = circuits.confirm(
            session.load(model, revision, device, device_map, dtype), seed=seed, n_sequences=sequences, search=search
        )
    session.finish(result, as_json, printed_results.verdict, out)


def heads(
    model: Model,
    text: Text = None,
    sequences: Sequences = 8,
    csv: Csv = None,
    plot: Plot = None,
    overwrite: Overwrite = False,
    revision: Revision = None,
    device: Device = None,
    device_map: DeviceMap = None,
    dtype: Dtype = None,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Score and label every attention head."""
    out = session.Outputs(overwrite, csv, plot)
    with session.working(out, inputs=(text,)):
        if _can_be_read_twice(text):
            texts.whole(text)
        loaded = session.load(model, revision, device, device_map, dtype)
        result = circuits.score_heads(loaded, seed=seed, text=text, n_sequences=sequences)
    session.finish(result, as_json, printed_results.heads, out)


def _can_be_read_twice(text: Path | None) -> TypeGuard[Path]:
    """Whether a text can be checked before the model is loaded. A pipe cannot."""
    return text is not None and (text.is_file() or text.is_dir() or not text.exists())
