"""Pairs of prompts with their answers, still as text: from a file's records to checked rows."""

import ast
import json
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from numbers import Integral
from typing import Any

from circuits.errors import CircuitsError, CircuitsWarning, require
from circuits.probe.tasks import layouts, records
from circuits.store import files

MAX_CHARACTERS, _ROWS_SHOWN = 10**6, 5
Prompt = str | list[dict[str, Any]]  # Text, or chat messages.
Answer = str | int  # Text, or a token's id.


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
    columns: layouts.Columns | None = None  # As they were given.


Pairs = files.PathLike | Iterable[Mapping[str, Any]] | Mapping[str, Any] | Table


def read(pairs: Pairs, columns: layouts.Columns | None = None) -> Table:
    if isinstance(pairs, Table):
        return pairs
    given, columns = columns, layouts.checked(columns)
    found = records.read(pairs, columns)
    bad = {record.number: BadRow(record.problem) for record in found if record.problem}
    if len(bad) == len(found):
        raise CircuitsError(complaint(bad, len(found), "cannot be used"))
    key = cache(layouts.key)
    names = list(dict.fromkeys(name for record in found for name, _ in record.cells))
    chosen = layouts.resolve(
        names, columns, str(pairs) if isinstance(pairs, str) or hasattr(pairs, "__fspath__") else "the table"
    )
    for wrong in {"wrong_answer", "wrong_answer_id"} & set(chosen):
        if all(_is_empty(cell) for record in found for name, cell in record.cells if key(name) == chosen[wrong]):
            names = [name for name in names if key(name) != chosen[wrong]]
            del chosen[wrong]
    notes, rows = layouts.mention_unused(names, chosen, columns), []
    for record in (record for record in found if not record.problem):
        try:
            rows.append(
                _row(record.number, [(key(name), cell) for name, cell in record.cells if cell is not None], chosen)
            )
        except BadRow as error:
            bad[record.number] = error.with_traceback(None)
    return Table(rows, bad, notes, given or None)


def complaint(bad: Mapping[int, BadRow], total: int, fate: str) -> str:
    """How many rows are bad for which reason, and the first of them."""
    first = "; ".join(f"row {number}: {bad[number]}" for number in sorted(bad)[:_ROWS_SHOWN])
    if len(bad) <= _ROWS_SHOWN:
        return f"{len(bad):,} of {total:,} pairs {fate}. {first}"
    kinds = "; ".join(f"{count:,}: {kind}" for kind, count in Counter(one.kind for one in bad.values()).most_common(8))
    return f"{len(bad):,} of {total:,} pairs {fate} ({kinds}). The first are {first}"


def settle(bad: Mapping[int, BadRow], total: int, skip: bool) -> list[str]:
    """Refuses bad rows, or reports that they are skipped."""
    if not bad:
        return []
    advice = ". skip_bad (--skip-bad) would drop them" * (len(bad) < total)
    require(skip and len(bad) < total, complaint(bad, total, "cannot be used") + advice)
    warnings.warn(note := complaint(bad, total, "were skipped"), CircuitsWarning, stacklevel=4)
    return [note]


def _row(number: int, cells: list[tuple[str, Any]], chosen: Mapping[str, str]) -> Row:
    named = dict(cells)
    if len(named) < len(cells) and any(sum(name == column for name, _ in cells) > 1 for column in chosen.values()):
        raise BadRow("a column is named twice")
    given = {ours: named.get(theirs) for ours, theirs in chosen.items()}
    if empty := [ours for ours in layouts.OURS if ours in given and _is_empty(given[ours])]:
        raise BadRow(f"{' and '.join(empty)} {'is' if len(empty) == 1 else 'are'} empty")
    right, wrong = (
        _ids(f"{name}_id", given[f"{name}_id"]) if f"{name}_id" in given else _answers(name, given.get(name, ()))
        for name in ("answer", "wrong_answer")
    )
    places = named.get("wordidxs") or {}
    if not isinstance(places, Mapping):
        raise BadRow("word_idxs must map names to positions")
    names = {str(name): _whole("word_idxs", place) for name, place in places.items()}
    return Row(number, _prompt("clean", given["clean"]), _prompt("corrupt", given["corrupt"]), right, wrong, names)


def _is_empty(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str | list | tuple) and not cell)


def _text(name: str, cell: Any) -> str:
    if not isinstance(cell, str):
        raise BadRow(
            f"{name} must be text" + f" (token ids go under {name}_id)" * (type(cell) is int and "answer" in name)
        )
    if len(cell) > MAX_CHARACTERS:
        raise BadRow(f"{name} is longer than the limit of {MAX_CHARACTERS:,} characters")
    if re.search("[\ud800-\udfff]", cell):
        raise BadRow(f"{name} holds half of a character (a lone surrogate)")
    return cell


def _literal(cell: Any) -> Any:
    """A list as JSON or Python writes it into a table's cell. Any other cell as it is."""
    if (
        isinstance(cell, str)
        and len(cell) <= MAX_CHARACTERS
        and re.fullmatch(r"\s*\[\s*[^\]\s].*\]\s*", cell, re.DOTALL)
    ):
        for parse in (json.loads, ast.literal_eval):
            with (
                suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError),
                warnings.catch_warnings(action="ignore"),
            ):
                if isinstance(items := parse(cell.strip()), list):
                    return [str(item) if type(item) is int else item for item in items]
    return cell


def _prompt(name: str, cell: Any) -> Prompt:
    messages = _literal(cell)
    if isinstance(messages, list | tuple) and all(isinstance(one, Mapping) and "role" in one for one in messages):
        return [{**one, "content": _text(f"a message of {name}", one.get("content"))} for one in messages]
    return _text(name, cell)


def _answers(name: str, cell: Any) -> tuple[str, ...]:
    items = _literal(cell)
    if isinstance(cell, str) and isinstance(items, list) and len(items) == 1 and re.search(r"['\"]\s+['\"]", cell):
        items = [text[1:-1] for text in re.findall(r"'[^']*'|\"[^\"]*\"", cell)]  # NumPy writes no commas.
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
