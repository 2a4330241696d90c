"""The options of commands that take the user's own pairs of prompts, and the model and task that they give."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

import circuits
from circuits.cli import session
from circuits.errors import require
from circuits.probe.tasks.files.prompt_pairs import Table, read, settle

Pairs = Annotated[
    Path,
    Argument(help="A table, JSON or Parquet: clean, corrupt, answer and optionally wrong_answer.", metavar="PAIRS"),
]
Columns = Annotated[
    list[str] | None,
    Option("--column", help="The file's name for one of ours, such as answer_id=country_idx.", metavar="OURS=THEIRS"),
]
SkipBad = Annotated[bool, Option("--skip-bad", help="Drop unusable rows, and say how many and why.")]
Verbatim = Annotated[bool, Option("--verbatim", help="Take cells exactly as typed: add and drop no spaces.")]
Metric = Annotated[
    Literal["logprob", "logit_diff", "prob_diff", "accuracy", "kl"] | None,
    Option(help="What to measure.", show_default="logit_diff with wrong answers, else logprob"),
]


def table_of(pairs: Path | None, columns: list[str] | None) -> Table | None:
    """An unusable file is refused here, before a model loads."""
    mapping = [text.partition("=") for text in columns or ()]
    require(all(sign for _, sign, _ in mapping), "--column takes OURS=THEIRS, such as answer=capital")
    table = read(pairs, {ours: theirs for ours, _, theirs in mapping}) if pairs else None
    if table and not table.rows:
        settle(table.bad, len(table.bad), skip=False)
    return table


@contextmanager
def working(given: dict[str, Any], out: session.Outputs) -> Iterator[tuple[Any, Any]]:
    """Yields the model and the task that a command's arguments name. Without a file of pairs, the task is None."""
    with session.working(out, inputs=(given["pairs"],)):
        table = table_of(given["pairs"], given["columns"])
        model = session.load(*(given[name] for name in ("model", "revision", "device", "device_map", "dtype")))
        options = {name: given[name] for name in ("verbatim", "skip_bad")}
        yield model, table and circuits.Task.from_prompts(model, table, **options)
