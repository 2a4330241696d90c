"""Tables for a terminal."""

from collections.abc import Iterable, Iterator
from typing import Any

from rich import box
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

View = Iterator[RenderableType]


def table(columns: Iterable[str], rows: Iterable[Iterable[Any]], left: int = 1) -> Table:
    """The first `left` columns are aligned to the left."""
    made = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for index, column in enumerate(columns):
        made.add_column(column, justify="left" if index < left else "right", overflow="fold")
    for row in rows:
        made.add_row(*(one if isinstance(one, Text) else Text(cell(one)) for one in row))
    return made


def cell(value: Any, spec: str = ".2f") -> str:
    if value is None or value != value:
        return "-"
    return format(value, f"z{spec}" if spec[0] == "." else spec) if isinstance(value, float) else str(value)


def span(low: float, high: float, spec: str = "z.2f") -> str:
    return "-" if low != low else f"{low:{spec}} to {high:{spec}}"


def ranged(row: dict[str, Any], name: str, spec: str = "z.2f") -> str:
    """With its interval, where it has one."""
    ends = span(row[f"{name}_low"], row[f"{name}_high"], spec)
    return cell(row[name], spec) + f" ({ends})" * (ends != "-")
