"""Formats numbers, confidence intervals and tables for a terminal, with Rich."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

from rich import box
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

# A result as it is printed: paragraphs and tables, in order.
Blocks = Iterator[RenderableType]

_MISSING = "-"  # Stands for a value that was not measured.
_STATUS_COLOURS = {"pass": "green", "confirmed": "green", "fail": "red", "unconfirmed": "yellow"}


def make_table(headers: Iterable[str], rows: Iterable[Iterable[Any]], left_aligned: int = 1) -> Table:
    """Return a table whose first `left_aligned` columns are aligned to the left, and the others to the right."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for index, header in enumerate(headers):
        table.add_column(header, justify="left" if index < left_aligned else "right", overflow="fold")
    for row in rows:
        cells = [value if isinstance(value, Text) else Text(format_cell(value)) for value in row]
        table.add_row(*cells)
    return table


def format_cell(value: Any, spec: str = ".2f") -> str:
    """Format a float by the format `spec`, None and NaN as a dash, and anything else with `str`."""
    if value is None or value != value:  # Only NaN differs from itself.
        return _MISSING
    if not isinstance(value, float):
        return str(value)
    if spec.startswith("."):
        spec = f"z{spec}"  # "z" prints -0.00 as 0.00.
    return format(value, spec)


def format_interval(low: float, high: float, spec: str = "z.2f") -> str:
    """Format a confidence interval as "low to high", or as a dash if it is NaN."""
    if math.isnan(low):
        return _MISSING
    return f"{low:{spec}} to {high:{spec}}"


def format_with_interval(row: dict[str, Any], column: str, spec: str = "z.2f") -> str:
    """Format `row[column]`, followed by its confidence interval in brackets if it has one."""
    value = format_cell(row[column], spec)
    interval = format_interval(row[f"{column}_low"], row[f"{column}_high"], spec)
    if interval == _MISSING:
        return value
    return f"{value} ({interval})"


def format_first(names: list[str], limit: int) -> str:
    """Join the first `limit` names with commas, and say how many more there are."""
    shown = ", ".join(names[:limit])
    if len(names) > limit:
        shown += f" and {len(names) - limit:,} more"
    return shown


def format_status(status: str) -> Text:
    """Return a status such as "pass" or "unconfirmed" in bold, and in its colour."""
    return Text(status.replace("_", " "), style=f"bold {_STATUS_COLOURS.get(status, 'dim')}")
