"""Commands that study one model."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

import circuits
from circuits.cli import session, views
from circuits.cli.options import Csv, Device, DeviceMap, Dtype, Json, Model, Plot, Revision, Seed, Sequences, Text
from circuits.probe.tasks import texts
from circuits.reporting.command import command_line

Search = Annotated[bool, Option(help="Search for the circuit if the usual shape fails a check. That can take minutes.")]


def report(
    model: Model,
    output: Annotated[Path, Option("--output", "-o", help="The HTML file to write.", metavar="FILE")],
    text: Text = None,
    early: Annotated[int, Option(min=1, help="The early token of the in-context score.")] = 50,
    late: Annotated[int, Option(min=2, help="The late token of the in-context score.")] = 500,
    sequences: Sequences = 16,
    search: Search = True,
    revision: Revision = None,
    device: Device = None,
    device_map: DeviceMap = None,
    dtype: Dtype = None,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Write the circuit, its evidence and every head to one HTML file that opens offline."""
    with session.working(output, inputs=(text,)):
        _check(text)
        loaded = session.load(model, revision, device, device_map, dtype)
        result = circuits.report(
            loaded, seed=seed, text=text, n_sequences=sequences, early=early, late=late, search=search
        )
        options = {"revision": revision, "dtype": dtype, "device-map": device_map, "seed": seed, "sequences": sequences}
        options |= {"text": text, "early": early, "late": late} if text else {}  # type: ignore[dict-item]
        options |= {} if search else {"search": False}
        result = replace(result, command=command_line(["report", model], options))
        result.save(output)
    session.finish(result, as_json, views.report)
    session.wrote(output)


def confirm(
    model: Model,
    sequences: Sequences = 16,
    search: Search = True,
    revision: Revision = None,
    device: Device = None,
    device_map: DeviceMap = None,
    dtype: Dtype = None,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Find a model's induction circuit, and test it causally."""
    with session.working():
        result = circuits.confirm(
            session.load(model, revision, device, device_map, dtype), seed=seed, n_sequences=sequences, search=search
        )
    session.finish(result, as_json, views.verdict)


def heads(
    model: Model,
    text: Text = None,
    sequences: Sequences = 8,
    csv: Csv = None,
    plot: Plot = None,
    revision: Revision = None,
    device: Device = None,
    device_map: DeviceMap = None,
    dtype: Dtype = None,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Score and label every attention head."""
    with session.working(csv, plot, inputs=(text,)):
        _check(text)
        loaded = session.load(model, revision, device, device_map, dtype)
        result = circuits.score_heads(loaded, seed=seed, text=text, n_sequences=sequences)
    session.finish(result, as_json, views.heads, csv, plot)


def _check(text: Path | None) -> None:
    """Before the model is loaded. A pipe can be read only once."""
    if text and (text.is_file() or not text.exists()):
        texts.documents(text)
