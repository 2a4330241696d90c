"""Files of prompt pairs: CSV, TSV or JSON Lines, read as text and nothing else."""

import csv
import io
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from circuits.errors import CircuitsError, require
from circuits.store import files

REQUIRED = ("clean", "corrupt", "answer")
COLUMNS = (*REQUIRED, "wrong_answer")
MAX_MB, MAX_ROWS = 20, 100_000
_SEPARATORS = ",\t;|"


@dataclass(frozen=True)
class Row:
    """`number` is the row as a spreadsheet shows it, or the line of a JSON Lines file."""

    number: int
    cells: dict[str, str] = field(default_factory=dict)
    problem: str | None = None
    ignored: tuple[str, ...] = ()


Pairs = files.PathLike | Iterable[Mapping[str, str] | Row]


def read(pairs: Pairs) -> list[Row]:
    if isinstance(pairs, str) or not isinstance(pairs, Iterable):
        text = files.read_text(pairs, MAX_MB)
        require(not re.match(r"\s*\[\s*\{", text), f"{pairs} is a JSON list; JSON Lines has one object on each line")
        is_json = re.search(r'\A\s*\{\s*"|^\{.*"clean" *:', text, re.MULTILINE)
        rows = _json_lines(text) if is_json else _table(text, pairs)
    else:
        rows = [_record(number, record) for number, record in enumerate(pairs, 1)]
    require(rows, "there are no pairs of prompts")
    require(len(rows) <= MAX_ROWS, f"there are {len(rows):,} pairs; the limit is {MAX_ROWS:,}")
    if not any("wrong_answer" in row.cells for row in rows):
        # A wrong answer under another name would change the metric without a word.
        for name in dict.fromkeys(name for row in rows for name in row.ignored):
            meant = re.search("wrong|incorrect|distractor|corrupt.*answer", name, re.IGNORECASE)
            require(not meant, f"the column {name!r} would be ignored: call it wrong_answer")
    return rows


def _column(name: object) -> str:
    return re.sub(r"[\s_-]*answer$", "_answer", str(name).strip().lower()).lstrip("_")


def _named(number: int, cells: Iterable[tuple[object, Any]]) -> Row:
    filled = [(name, cell) for name, cell in cells if cell is not None]
    known = [(_column(name), cell) for name, cell in filled if _column(name) in COLUMNS]
    if len(dict(known)) < len(known):
        return Row(number, problem="a column is named twice")
    if wrong := [name for name, cell in known if not isinstance(cell, str)]:
        return Row(number, problem=f"{wrong[0]} must be text")
    return Row(number, dict(known), ignored=tuple(str(name) for name, _ in filled if _column(name) not in COLUMNS))


def _record(number: int, record: object) -> Row:
    if isinstance(record, Row):
        return record
    if not isinstance(record, Mapping):
        return Row(number, problem=f"expected an object with {', '.join(REQUIRED)}")
    return _named(number, record.items())


def _json_lines(text: str) -> list[Row]:
    rows = []
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                rows.append(_record(number, json.loads(line, parse_int=str, parse_float=str)))
            except (json.JSONDecodeError, RecursionError):
                rows.append(Row(number, problem="not valid JSON (each line must hold one whole object)"))
    return rows


def _table(text: str, path: object) -> list[Row]:
    """The header is the first line that names the columns, and it shows which separator the file uses."""
    lines = text.split("\n")
    for start, line in enumerate(lines[:100]):
        for separator in _SEPARATORS:
            header = next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True), [])
            if set(REQUIRED) <= set(map(_column, header)):
                return _records("\n".join(lines[start + 1 :]), start + 2, header, separator, f"{separator} " in line)
    raise CircuitsError(
        f"{path} has no header row with the columns {', '.join(REQUIRED)} (and optionally wrong_answer), "
        "separated by commas, tabs or semicolons"
    )


def _well_quoted(tab_separated: str, padded: bool) -> bool:
    try:
        list(csv.reader(io.StringIO(tab_separated), delimiter="\t", skipinitialspace=padded, strict=True))
    except csv.Error:
        return False
    return True


def _records(body: str, first: int, header: list[str], separator: str, padded: bool) -> list[Row]:
    named = [name for name in header if name.strip()]
    width = header.index(named[-1]) + 1
    heading = list(map(_column, header[:width]))  # Files that were joined repeat it.
    # Spreadsheets quote what needs it. Scripts and editors write tab-separated cells as they are, quotes and all.
    literal = separator == "\t" and not _well_quoted(body, padded)
    quoting = csv.QUOTE_NONE if literal else csv.QUOTE_MINIMAL
    reader = csv.reader(io.StringIO(body), delimiter=separator, skipinitialspace=padded, quoting=quoting, strict=True)  # type: ignore[arg-type]
    rows, number = [], first - 1
    try:
        for number, cells in enumerate(reader, first):
            if any(cell.strip() for cell in cells[width:]):
                rows.append(Row(number, problem=f"more cells than the header (quote a cell that holds {separator!r})"))
            elif any(cell.strip() for cell in cells) and list(map(_column, cells[:width])) != heading:
                rows.append(_named(number, zip(header, cells, strict=False)))
    except csv.Error as error:
        rows.append(Row(number + 1, problem=f"cannot be read, usually for a stray quotation mark ({error})"))
    return rows
