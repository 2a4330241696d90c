"""Pairs of prompts with their answers, still as text: from a file's records to checked rows."""

import re
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from numbers import Integral
from typing import IO, Any

from circuits.errors import CircuitsError, CircuitsWarning, require
from circuits.probe.tasks.files import cells, pair_columns, records, sources, tables
from circuits.probe.tasks.files.cells import MAX_CHARACTERS, key
from circuits.probe.tasks.files.pair_columns import Columns
from circuits.store import disk

MAX_MB = 20
MAX_ROWS = 100_000
_ROWS_SHOWN = 5
Prompt = str | list[dict[str, Any]]  # Text, or chat messages.
Answer = str | int  # Text, or a token's id.
Cells = list[tuple[str, Any]]  # A row's cells by column name, nested ones included.


class BadRow(CircuitsError):
    """`kind` is what it shares with other bad rows."""

    def __init__(self, message: str, kind: str | None = None) -> None:
        super().__init__(message)
        self.kind = kind or message


@dataclass(frozen=True)
class Row:
    number: int
    clean: Prompt
    corrupt: Prompt
    right: tuple[Answer, ...]
    wrong: tuple[Answer, ...]
    names: dict[str, int]  # Of positions, counted without BOS.


@dataclass(frozen=True)
class Table:
    rows: list[Row]
    bad: dict[int, BadRow]
    notes: list[str] = field(default_factory=list)
    columns: Columns | None = None  # As they were given.


Pairs = disk.PathLike | IO[Any] | Iterable[Mapping[str, Any]] | Mapping[str, Any] | Table


def read(pairs: Pairs, columns: Columns | None = None) -> Table:
    """The usable rows of a file, a DataFrame or a list of dicts, and what is wrong with the others."""
    if isinstance(pairs, Table):
        return pairs
    mapping = pair_columns.checked(columns)
    found, bad = _cells_by_row(pairs, mapping)
    values: dict[str, list[Any]] = {}
    for row in found.values():
        for name, cell in row:
            column = values.setdefault(name, [])
            if not cells.is_empty(cell):
                column.append(cell)
    if len(bad) >= len(found) and not pair_columns.has_every_role(values, mapping):
        raise CircuitsError(complaint(bad, len(bad) + len(found), "cannot be used"))
    chosen = pair_columns.resolve(values, mapping, sources.name_of(pairs))
    notes, rows = pair_columns.mention_unused(values, chosen), []
    for number, row in found.items():
        try:
            rows.append(_row(number, [(key(name), cell) for name, cell in row if cell is not None], chosen))
        except BadRow as error:
            bad[number] = error.with_traceback(None)
    return Table(rows, bad, notes, columns or None)


def _cells_by_row(pairs: Any, columns: Columns) -> tuple[dict[int, Cells], dict[int, BadRow]]:
    layout = records.Layout(
        find_header=partial(_find_header, columns),
        is_record=lambda names: pair_columns.has_every_role(names, columns),
        max_mb=MAX_MB,
        numbers_as_text=True,
    )
    listed = list(islice(records.read(pairs, layout), MAX_ROWS + 1))
    require(listed, f"{sources.name_of(pairs)} is empty: it has no header row, or no pairs of prompts")
    require(len(listed) <= MAX_ROWS, f"there are more pairs than the limit of {MAX_ROWS:,}")
    found, bad = {}, {}
    for record in listed:
        if record.problem or not isinstance(record.value, Mapping):
            bad[record.number] = BadRow(record.problem or "expected an object with clean, corrupt and answer")
        else:
            positions = {name: value for name, value in record.beside.items() if key(name) == "wordidxs"}
            found[record.number] = list(cells.flattened({**positions, **record.value}))
    return found, bad


def _find_header(columns: Columns, table: tables.Table, name: str) -> tables.Header:
    """The first line that names the columns, with the separator that shows them. Else the one most like a header."""
    headers = list(table.headers())
    require(headers, f"{name} has no header row")

    def likeness(header: tables.Header) -> tuple[int, bool, bool]:
        are_names = tables.are_names(header.names, r"[^\W\d][\w.]*")
        return pair_columns.count_known(header.names), are_names, len(header.names) > 1

    complete = (header for header in headers if pair_columns.has_every_role(header.names, columns))
    header = next(complete, None) or max(headers, key=likeness)
    require(tables.filled(header.names), f"{name} has no header row")
    return header


def complaint(bad: Mapping[int, BadRow], total: int, fate: str) -> str:
    """How many rows are bad for which reason, and the first of them."""
    first = "; ".join(f"row {number}: {bad[number]}" for number in sorted(bad)[:_ROWS_SHOWN])
    if len(bad) <= _ROWS_SHOWN:
        return f"{len(bad):,} of {total:,} pairs {fate}. {first}"
    kinds = "; ".join(f"{count:,}: {kind}" for kind, count in Counter(row.kind for row in bad.values()).most_common(8))
    return f"{len(bad):,} of {total:,} pairs {fate} ({kinds}). The first are {first}"


def settle(bad: Mapping[int, BadRow], total: int, skip: bool) -> list[str]:
    """Refuses bad rows, or reports that they are skipped."""
    if not bad:
        return []
    advice = ". skip_bad (--skip-bad) would drop them" if len(bad) < total else ""
    require(skip and len(bad) < total, complaint(bad, total, "cannot be used") + advice)
    warnings.warn(note := complaint(bad, total, "were skipped"), CircuitsWarning, stacklevel=4)
    return [note]


def _row(number: int, row: Cells, chosen: Mapping[str, str]) -> Row:
    named = dict(row)
    if len(named) < len(row) and any(sum(name == column for name, _ in row) > 1 for column in chosen.values()):
        raise BadRow("a column is named twice")
    given = {ours: named.get(theirs) for ours, theirs in chosen.items()}
    if empty := [ours for ours in pair_columns.OURS if ours in given and cells.is_empty(given[ours])]:
        raise BadRow(f"{' and '.join(empty)} {'is' if len(empty) == 1 else 'are'} empty")
    right, wrong = (
        _ids(f"{name}_id", given[f"{name}_id"]) if f"{name}_id" in given else _answers(name, given.get(name, ()))
        for name in ("answer", "wrong_answer")
    )
    places = cells.parsed(named.get("wordidxs")) or {}
    if not isinstance(places, Mapping):
        raise BadRow("word_idxs must map names to positions")
    names = {str(name): _whole("word_idxs", place) for name, place in places.items() if place is not None}
    return Row(number, _prompt("clean", given["clean"]), _prompt("corrupt", given["corrupt"]), right, wrong, names)


def _text(name: str, cell: Any) -> str:
    if type(cell) is int and "answer" in name:
        raise BadRow(f"{name} must be text (token ids go under {name}_id)")
    if not isinstance(cell, str):
        raise BadRow(f"{name} must be text")
    if len(cell) > MAX_CHARACTERS:
        raise BadRow(f"{name} is longer than the limit of {MAX_CHARACTERS:,} characters")
    if re.search("[\ud800-\udfff]", cell):
        raise BadRow(f"{name} holds half of a character (a lone surrogate)")
    return cell


def _prompt(name: str, cell: Any) -> Prompt:
    messages = cells.parsed(cell)
    if isinstance(messages, list | tuple) and all(isinstance(item, Mapping) and "role" in item for item in messages):
        return [{**message, "content": _text(f"a message of {name}", message.get("content"))} for message in messages]
    return _text(name, cell)


def _answers(name: str, cell: Any) -> tuple[str, ...]:
    items = cells.parsed(cell)
    return tuple(_text(name, item) for item in (items if isinstance(items, list | tuple | set) else [items]))


def _ids(name: str, cell: Any) -> tuple[int, ...]:
    cell = cell.tolist() if hasattr(cell, "tolist") else cell
    if isinstance(cell, str):
        if re.fullmatch(r"[1-9]\d{0,2}[, \xa0\u202f]\d{3}|[1-9]\d{0,2}\.000", cell.strip()):
            raise BadRow(
                f"{name} {cell.strip()!r} may have a thousands separator: write one id without it, and a set in [ ]",
                "an id may have a thousands separator",
            )
        cell = re.sub(r"tensor|array|np\.int\d\d|[\[\](){},;]", " ", cell).split() or [cell]
    return tuple(_whole(name, item) for item in (cell if isinstance(cell, list | tuple | set) else [cell]))


def _whole(name: str, item: Any) -> int:
    if isinstance(item, Integral) and not isinstance(item, bool) and abs(int(item)) < 10**9:
        return int(item)
    if not isinstance(item, str | float) or not re.fullmatch(r"-?[0-9]{1,9}(\.0*)?", str(item).strip()):
        shown = f", not {item[:20]!r}" if isinstance(item, str) else ""
        raise BadRow(f"{name} must be whole numbers of up to 9 digits{shown}", f"{name} must be whole numbers")
    return int(float(item))
