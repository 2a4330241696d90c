"""The command that finds a task's circuit."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import circuits
from circuits.cli import printed_results, session
from circuits.cli.options import Csv, Device, DeviceMap, Dtype, Json, Model, Overwrite, Plot, Revision, Seed
from circuits.cli.task_options import Columns, Metric, SkipBad, Verbatim, working
from circuits.reporting.command_line import command_line


def discover(
    model: Model,
    pairs: Annotated[
        Path | None, Argument(help="Your task, as for `circuits patch`.", metavar="[PAIRS]", show_default="induction")
    ] = None,
    edges: Annotated[
        int | None, Option(min=1, help="At most so many edges.", show_default="the fewest that are faithful")
    ] = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="Write the graph and its evidence to this HTML file.", metavar="FILE"),
    ] = None,
    export: Annotated[Path | None, Option(help="Write the circuit as EAP-IG's graph file.", metavar="FILE")] = None,
    metric: Metric = None,
    columns: Columns = None,
    skip_bad: SkipBad = False,
    verbatim: Verbatim = False,
    memory_mb: Annotated[
        int | None,
        Option(min=1, help="The budget for activations.", show_default="1200 on a CPU, half of what is free on a GPU"),
    ] = None,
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
    """Find the circuit of edges that does a task. Ctrl-C keeps the best one so far."""
    out = session.Outputs(overwrite, csv, plot, page=output, export=export)
    with working(locals(), out) as (loaded, task):
        result = circuits.discover(loaded, task, edges, seed, metric=metric, memory_mb=memory_mb)

    def save_page(path: Path, overwrite: bool) -> None:
        from circuits.reporting import circuit_page

        options = {
            "edges": edges,
            "metric": metric,
            "column": columns,
            "skip-bad": skip_bad or None,
            "verbatim": verbatim or None,
            "memory-mb": memory_mb,
            "revision": revision,
            "dtype": dtype,
            "seed": seed,
        }
        words = ["discover", model, str(pairs)] if pairs else ["discover", model]
        circuit_page.save(path, result, command_line(words, options, "circuit.html"), overwrite)

    if not result.edges:
        out = replace(out, export=None)
    session.finish(result, as_json, printed_results.circuit, out, save_page=save_page)
    if result.interrupted:
        raise Exit(130)
