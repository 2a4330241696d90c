"""`circuits toy`, which runs a two-layer induction circuit whose weights are written by hand, and shows its tables."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, Annotated

from typer import Option

import circuits
from circuits.cli.command_io import OutputFiles, load_model, print_and_write, running
from circuits.cli.options import Json, Overwrite, Plot, Seed
from circuits.cli.terminal_tables import Blocks, make_table
from circuits.errors import warn

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

    from circuits.handbuilt.toy_run import ToyRun
    from circuits.probe.weights.table_result import CircuitTable

_BAR_WIDTH = 25  # Characters in the bar of an accuracy of 100%.
_MAX_TABLE_TOKENS = 100  # As many as in a report's tables.


def toy(
    vocab_size: Annotated[int, Option(help="Tokens, of which one is the BOS.")] = 64,
    length: Annotated[int, Option(help="Tokens in the segment that repeats.")] = 24,
    sharpness: Annotated[float, Option(help="The score by which the wanted key leads.")] = 20.0,
    order: Annotated[int, Option(help="How many of the last tokens the circuit matches.")] = 1,
    bos: Annotated[bool, Option(help="Open each sequence with a BOS.")] = True,
    replacement: Annotated[bool, Option("--replacement", help="Draw tokens with replacement.")] = False,
    beside: Annotated[
        str | None, Option(help="Also find this model's circuit, such as gpt2's, and show its tables.", metavar="MODEL")
    ] = None,
    plot: Plot = None,
    overwrite: Overwrite = False,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Run the hand-weighted two-layer circuit on 200 repeated sequences, and show its QK and OV circuits."""
    files = OutputFiles(overwrite, plot=plot)
    with running(files):
        run = circuits.handbuilt.run_toy(
            vocab_size=vocab_size,
            length=length,
            sharpness=sharpness,
            order=order,
            bos=bos,
            replacement=replacement,
            seed=seed,
        )
        tables = _toy_tables(vocab_size, sharpness, order)
        if beside is not None:
            tables += _main_pair_tables(beside, seed)

    def draw() -> list[Figure]:
        of_run = [run.plot(kind) for kind in ("accuracy", "sequence", "weights")]
        of_tables = tables[0].plot_beside(*tables[1:])
        # An image holds only the first figure.
        return [*of_run, of_tables] if beside is None else [of_tables, *of_run]

    print_and_write(
        run,
        partial(_format_toy_run, tables=tables, has_other_model=beside is not None),
        files,
        as_json=as_json,
        draw=draw,
        extra_json={"tables": [table.to_dict() for table in tables]},
    )


def _toy_tables(vocab_size: int, sharpness: float, order: int) -> list[CircuitTable]:
    """Return the composed QK table and the OV table of the toy's two heads, which do not depend on its context."""
    model = circuits.handbuilt.induction_model(vocab_size, n_ctx=8, sharpness=sharpness, order=order)
    first_id = 1 if vocab_size > 2 else 0  # Id 0 is the BOS, which counts only where a table would lack a second token.
    tokens = range(first_id, vocab_size)[:_MAX_TABLE_TOKENS]
    return [circuits.qk_table(model, "L1H0", through="L0H0", tokens=tokens), circuits.ov_table(model, "L1H0", tokens)]


def _main_pair_tables(name: str, seed: int) -> Sequence[CircuitTable]:
    """Find a model's induction circuit, and return the tables of its main pair of heads."""
    model = load_model(name, revision=None, device=None, device_map=None, dtype=None)
    report = circuits.report(model, seed=seed, search=False)
    if report.circuit.verdict != "confirmed":
        warn(report.circuit.summary)
    if report.circuit.induction_heads and not report.tables:
        warn(f"the weights of {name} cannot be made into tables; circuits.ov_table says why")
    return report.tables


def _format_toy_run(run: ToyRun, tables: Sequence[CircuitTable], has_other_model: bool) -> Blocks:
    """Yield a bar chart of the accuracy by position, and then the tables' figures."""
    yield f"Accuracy by position, over {run.provenance['sequences']} random sequences that repeat:"
    rows = []
    # Neighbouring positions with the same accuracy share a bar.
    stretches = groupby(run._rows(), key=lambda row: (row["predictable"], round(row["accuracy"] * 100)))
    for (predictable, percent), stretch in stretches:
        positions = [row["position"] for row in stretch]
        span = f"{positions[0]} to {positions[-1]}" if len(positions) > 1 else positions[0]
        bar = "#" * (percent * _BAR_WIDTH // 100)
        rows.append((span, "the repeat" if predictable else "first pass", bar.ljust(_BAR_WIDTH), f"{percent}%"))
    yield make_table(("position", "part", "", "accuracy"), rows, left_aligned=3)
    yield repr(run)

    yield (
        "\nThe weights say why. In the QK circuit, the query of A matches the key that an earlier head wrote after A "
        "(K-composition). In the OV circuit, attending to B raises B."
    )
    table_rows = [
        (table.provenance["model"], table._name, len(table.tokens), f"{table.top1:.0%}", f"{table.lead:+z.1f}")
        for table in tables
    ]
    yield make_table(
        ("model", "table", "tokens", "own token\nranks first", "lead,\nin logits"), table_rows, left_aligned=2
    )
    if not has_other_model:
        yield "To see GPT-2's circuit beside it: circuits toy --beside gpt2 --plot toy.html"
