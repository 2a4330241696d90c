"""Commands for small models whose circuit is known or seen to form, and how their results are printed.

- `circuits selftest` checks that the analyses find the circuits that were planted in hand-built models.
- `circuits train` trains a small transformer, and records when its induction heads form.
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from rich.text import Text
from typer import Exit, Option

import circuits
from circuits.cli.command_io import EXIT_INTERRUPTED, OutputFiles, print_and_write, running
from circuits.cli.options import Json, Seed
from circuits.cli.terminal_tables import Blocks, make_table
from circuits.store import disk

if TYPE_CHECKING:
    from circuits.studies.planted_selftest import SelfTest
    from circuits.training.loop import TrainingRun

_HISTORY_ROWS = 13  # Roughly how many rows of a training history are printed. The JSON has them all.


def selftest(
    random: Annotated[
        int,
        Option(min=0, help="Also mark the verdict, `discover` and `explain` on so many random models.", metavar="N"),
    ] = 0,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Mark the probe against planted circuits and decoys, beside TransformerLens's head detector."""
    with running():
        result = circuits.selftest(seed=seed, random=random)
    print_and_write(result, _format_selftest, as_json=as_json)


def train(
    output: Annotated[Path, Option("--output", "-o", help="The folder to save the model in.", metavar="FOLDER")],
    steps: Annotated[int, Option(min=1, help="Batches of 32 sequences.")] = 800,
    layers: Annotated[int, Option(help="One layer does not learn induction at this size.")] = 2,
    heads: Annotated[int, Option(help="Heads in each layer.")] = 1,
    period: Annotated[int | None, Option(help="Always repeat at this distance, which teaches a shortcut.")] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace a model, or a training.json or training.html, that is in the folder.")
    ] = False,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Train a small model, and watch its induction circuit form. Ctrl-C keeps what was trained."""
    files = OutputFiles(overwrite, plot=disk.make_folder(output) / "training.html")
    with running(files):
        run = circuits.train(
            output, steps=steps, layers=layers, heads=heads, period=period, seed=seed, overwrite=overwrite
        )
    print_and_write(run, _format_training_run, files, as_json=as_json)
    if run.interrupted:
        raise Exit(EXIT_INTERRUPTED)


def _format_selftest(result: SelfTest) -> Blocks:
    """Yield a table of what was planted in each model and what was found, and then the mistakes on random models.

    A decoy is a planted head that looks like part of the circuit and is not. A random model is planted too, with a
    circuit that is drawn at random.
    """
    rows = []
    # Each model is followed by its disguised copy: the same circuit with shuffled heads, a rotated basis and noise.
    for model, disguised in zip(result.models[::2], result.models[1::2], strict=True):
        rows.append(_selftest_model_row(model, disguised))
        for head in model["heads"]:
            attends_evenly = head["true_label"] == "broad" and head["label"] == "broad"
            if not attends_evenly:
                rows.append(_selftest_head_row(head))
    headers = ("model", "planted", "found", "right", "and dis-\nguised", "fixed\nperiod", "detector\nind/prev/dup")
    yield make_table(headers, rows, left_aligned=3)
    yield Text(
        "'Fixed period' is the usual induction score, and 'detector' TransformerLens's, on one segment repeated once. "
        "Neither tells a circuit's head from a decoy. Heads that attend evenly are not listed.",
        "dim",
    )
    yield repr(result)
    for row in result.random:
        methods = [method for method in ("verdict", "discover", "explain") if method in row]
        mistakes = [f"{method} {row[method]}" for method in methods if row[method] != "right"]
        if mistakes:
            yield f"  {row['model']}, {' and '.join(mistakes)}: {row['description']}"


def _selftest_model_row(model: dict[str, Any], disguised: dict[str, Any]) -> list[Any]:
    """Return the row with a model's true and found verdicts, and whether it and its disguised copy came out right."""

    def verdict_cell(outcome: dict[str, Any]) -> Text:
        if outcome["route"]:  # Whether the induction heads are fed through their keys or their queries.
            return Text(f"{outcome['verdict']} {outcome['route']}", "bold")
        return Text(outcome["verdict"], "bold")

    def yes_or_no(correct: bool) -> Text:
        return Text("yes", "green") if correct else Text("NO", "bold red")

    return [
        Text(model["model"], "bold"),
        verdict_cell(model["truth"]),
        verdict_cell(model["found"]),
        yes_or_no(model["correct"]),
        yes_or_no(disguised["correct"]),
        "",
        "",
    ]


def _selftest_head_row(head: dict[str, Any]) -> list[Any]:
    """Return the row with a head's true and found labels, and the scores that the usual detectors give it.

    A label says where a head attends. Its role says what it does in the circuit, and is None for a head outside it.
    """

    def label_cell(head_label: str, role: str | None) -> str:
        short_label = head_label.replace("_token", "")
        if role == "suppressor":
            return f"{short_label} (suppressor)"
        if role:
            return f"{short_label} (circuit)"
        return short_label

    def in_three_characters(score: float) -> str:
        """Write 0.87 as ".87"."""
        return f"{score:.2f}"[-3:] if score < 0.995 else "1.0"

    detector_scores = [head[f"detector_{kind}"] for kind in ("induction", "previous_token", "duplicate_token")]
    return [
        f"  {head['head']}",
        label_cell(head["true_label"], head["true_role"]),
        label_cell(head["label"], head["role"]),
        "",
        "",
        head["fixed_period"],
        "/".join(map(in_three_characters, detector_scores)),
    ]


def _format_training_run(run: TrainingRun) -> Blocks:
    """Yield a table of evenly spaced training steps, the last among them, and the run's summary."""
    history = run._rows()
    stride = max(1, len(history) // _HISTORY_ROWS)
    shown = history[:-1:stride] + history[-1:]
    headers = [name.replace("_", " ") for name in history[0]]
    yield make_table(headers, [row.values() for row in shown], left_aligned=0)
    yield repr(run)
    yield f"Test it with: circuits confirm {run.folder}"
