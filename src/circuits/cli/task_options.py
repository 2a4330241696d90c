"""The options of the commands that take a task: the user's file of clean and corrupt prompts, with their answers."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from circuits.errors import require
from circuits.probe.tasks.files.prompt_pairs import PairTable, read, refuse_or_skip_bad_rows

Pairs = Annotated[
    Path,
    Argument(help="A table, JSON or Parquet: clean, corrupt, answer and optionally wrong_answer.", metavar="PAIRS"),
]
Columns = Annotated[
    list[str] | None,
    Option(
        "--column", help="The file's name for a standard column, such as answer_id=country_idx.", metavar="OURS=THEIRS"
    ),
]
SkipBad = Annotated[bool, Option("--skip-bad", help="Drop unusable rows, and say how many and why.")]
Verbatim = Annotated[bool, Option("--verbatim", help="Take cells exactly as typed: add and drop no spaces.")]
Metric = Annotated[
    Literal["logprob", "logit_diff", "prob_diff", "accuracy", "kl"] | None,
    Option(help="What to measure.", show_default="logit_diff with wrong answers, else logprob"),
]


def parse_columns(values: list[str] | None) -> dict[str, str]:
    """Turn values of `--column`, such as "answer=capital", into a map from standard column names to the file's."""
    column_names = {}
    for value in values or ():
        standard_name, equals_sign, name_in_file = value.partition("=")
        require(equals_sign, "--column takes OURS=THEIRS, such as answer=capital")
        column_names[standard_name] = name_in_file
    return column_names


def read_pairs(path: Path, column_names: dict[str, str]) -> PairTable:
    """Read a file of prompt pairs, and refuse it if no row is usable.

    This needs no model, so commands call it before they spend time on loading one.
    """
    table = read(path, column_names)
    if not table.rows:
        # This raises the error that says what is wrong with the rows.
        refuse_or_skip_bad_rows(table.bad_rows, n_rows=len(table.bad_rows), skip=False)
    return table
