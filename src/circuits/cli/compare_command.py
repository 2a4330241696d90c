"""The command that sets two models or results side by side."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from rich.text import Text
from typer import Argument

import circuits
from circuits.cli import session
from circuits.cli.options import Csv, Device, DeviceMap, Dtype, Json, Overwrite, Plot, Search, Seed, Sequences
from circuits.cli.task_options import Columns, Metric, SkipBad, Verbatim, table_of
from circuits.cli.terminal_tables import View, cell, span, table
from circuits.store.manifest import split_revision
from circuits.store.saved_results import as_result

if TYPE_CHECKING:
    from circuits.studies.comparison.changes import Comparison

_SIDE = "MODEL, MODEL@REVISION, or a result that was saved or printed with --json."
_MOST_ROWS, _MOST_NAMES = 6, 12


def compare(
    a: Annotated[str, Argument(help=_SIDE, metavar="A")],
    b: Annotated[str, Argument(help="The same, to be set beside it.", metavar="B")],
    pairs: Annotated[
        Path | None, Argument(help="Compare each head's effect on this task, not the verdicts.", metavar="[PAIRS]")
    ] = None,
    metric: Metric = None,
    columns: Columns = None,
    skip_bad: SkipBad = False,
    verbatim: Verbatim = False,
    sequences: Sequences = 16,
    search: Search = True,
    csv: Csv = None,
    plot: Plot = None,
    overwrite: Overwrite = False,
    device: Device = None,
    device_map: DeviceMap = None,
    dtype: Dtype = None,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Show what changed between two models, checkpoints or saved results."""
    out = session.Outputs(overwrite, csv, plot)
    with session.working(out, inputs=(pairs, *(Path(one) for one in (a, b) if Path(one).is_file()))):
        task = table_of(pairs, columns)
        sides: list[Any] = [as_result(one) for one in (a, b)]
        for index, name in enumerate((a, b)):
            sides[index] = sides[index] or session.load(*split_revision(name), device, device_map, dtype)
        result = circuits.compare(
            sides[0],
            sides[1],
            task,
            seed=seed,
            n_sequences=sequences,
            search=search,
            metric=metric,
            verbatim=verbatim,
            skip_bad=skip_bad,
        )
    session.finish(result, as_json, _view, out)


def _view(result: Comparison) -> View:
    from circuits.studies.comparison.changes import label

    yield result.summary
    for (section, unit), (rows, count) in result._groups(_MOST_ROWS).items():
        spec = "z.0f" if unit in ("heads", "edges") else "z.3f"
        cells = (
            (
                label(row),
                *(" ".join(filter(None, (row[f"{side}_head"], cell(row[side], spec)))) for side in "ab"),
                Text(cell(float(row["change"]), f"+{spec}"), "bold" if row["clear"] else ""),
                span(row["low"], row["high"], f"+{spec}"),
            )
            for row in rows
        )
        cut = f": the largest {len(rows)} of {count:,}" * (count > len(rows))
        yield table((f"{section} ({unit.replace('_', ' ')}){cut}", "A", "B", "change", "95% interval"), cells)
    for name, own in result.members.items():
        moves = [f"{len(own['kept']):,} kept"]
        for way in (way for way in ("lost", "gained") if own[way]):
            more = f" and {len(own[way]) - _MOST_NAMES:,} more" * (len(own[way]) > _MOST_NAMES)
            moves.append(f"{way} {', '.join(own[way][:_MOST_NAMES])}{more}")
        yield f"{name.replace('_', ' ')}: {'; '.join(moves)}"
    yield from result.notes
    yield Text(f"{'Intervals are paired on the same examples. ' * result.paired}--csv writes every row.", "dim")
