"""The command that finds a task's circuit."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import circuits
from circuits.cli import session, views
from circuits.cli.options import Csv, Device, DeviceMap, Dtype, Json, Model, Plot, Revision, Seed
from circuits.cli.pairs import Columns, Metric, SkipBad, Verbatim, working
from circuits.reporting.command import command_line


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
    revision: Revision = None,
    device: Device = None,
    device_map: DeviceMap = None,
    dtype: Dtype = None,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Find the circuit of edges that does a task. Ctrl-C keeps the best one so far."""
    with working(locals()) as (loaded, task):
        result = circuits.discover(loaded, task, edges, seed, metric=metric, memory_mb=memory_mb)
        if output:
            from circuits.reporting import discovery

            options: dict[str, object] = {
                "edges": edges,
                "metric": metric,
                "column": columns,
                "skip-bad": skip_bad or None,
            }
            options |= {"verbatim": verbatim or None, "memory-mb": memory_mb, "revision": revision, "dtype": dtype}
            words = ["discover", model, *[str(pairs)] * bool(pairs)]
            discovery.save(output, result, command_line(words, options | {"seed": seed}, "circuit.html"))
        if export and result.edges:
            result.export(export)
    session.finish(result, as_json, views.circuit, csv, plot)
    session.wrote(output, export if result.edges else None)
    if result.interrupted:
        raise Exit(130)
