"""The user's own pairs of words, from a file, a table, a dict or a list."""

import io
import json
import os
import re
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from circuits.errors import CircuitsWarning, require, several
from circuits.probe.tasks import tables
from circuits.probe.tasks.text_tables import JSON
from circuits.store import files

Pairs = files.PathLike | Mapping[Any, Any] | Iterable[Any]
Rows = list[tuple[int, list[str]]]  # Each with its number.
MAX_MB = 5
_NUMBER = re.compile(r"-?[\d.]+")
_HEADING = re.compile(
    r"[abxy]|en|eng|fr|fra|de|deu|es|spa|it|ita|pt|nl|ru|zh|ja|to|"
    r"(word|token|term|lang|language|source|target|first|second|original|translation|synonym|variant|from|src|tgt|"
    r"english|french|german|spanish|italian|portuguese|dutch|russian|chinese|japanese)([ _]?\w)?"
)


def read(pairs: Pairs) -> list[tuple[Any, Any]]:
    if isinstance(pairs, str | os.PathLike):
        rows: Iterable[Any] = _json(pairs) if Path(pairs).suffix.lower() in JSON else _file(pairs)
    elif hasattr(pairs, "itertuples"):
        rows = pairs.iloc[:, _two(pairs.columns) or slice(None)].dropna().itertuples(index=False, name=None)  # type: ignore[union-attr]
    else:
        rows = pairs.items() if isinstance(pairs, Mapping) else several(pairs)
    found, keys = [], list[Any]()
    for row in rows:
        if isinstance(row, Mapping):  # In the first record's order, whatever their own.
            keys = keys if keys and set(keys) <= set(row) else [list(row)[at] for at in _two(row) or range(len(row))]
            row = [row[key] for key in keys]
        own = several(row)
        require(len(own) == 2, f"a pair is two words, such as ('dog', 'chien'), not {str(row)[:60]}")
        found.append((own[0], own[1]))
    require(found, "there are no pairs of words")
    return found


def _json(path: files.PathLike) -> Iterable[Any]:
    """One list or object, or a pair on each line."""
    lines = [line for line in files.read_text(path, MAX_MB).split("\n") if line.strip()]
    with suppress(ValueError, RecursionError):
        if lines[1:]:
            return list(map(json.loads, lines))
    content = files.read_any_json(path, MAX_MB)
    return content.items() if isinstance(content, Mapping) else several(content)


def _two(names: Iterable[Any]) -> list[int]:
    """The places of the two columns that are named for words, if there are just two."""
    chosen = [index for index, name in enumerate(names) if _HEADING.fullmatch(str(name).strip().lower())]
    return chosen if len(chosen) == 2 else []


def _is_header(cells: list[str]) -> bool:
    words = [cell.lower() for cell in cells]
    return "english" in words or (words[0] != words[1] and all(map(_HEADING.fullmatch, words)))


def _file(path: files.PathLike) -> list[list[Any]]:
    text = files.read_text(path, MAX_MB)
    require(text.strip(), f"{path} is empty")
    rows = _among_others(path, tables.Table(io.StringIO(text))) or _alone(path, text.split("\n"))
    for number, own in rows:
        require(len(own) == 2, f"row {number} of {path} has {len(own)} cell{'s' * (len(own) != 1)}, and a pair has 2")
    ids = all(re.fullmatch("[0-9]{1,9}", cell) for _, own in rows for cell in own)
    return [[int(cell) if ids else cell for cell in own] for _, own in rows]


def _among_others(path: files.PathLike, table: tables.Table) -> Rows:
    """Of a table that has further columns, if its header shows which two hold the words."""
    for header in table.headers():
        names, chosen = tables.filled(header.names), _two(header.names)
        if chosen and len(names) > 2 and not any(map(_NUMBER.fullmatch, names)):
            rows = [
                (row.number, tables.filled(row.cells[index] for index in chosen))
                for row in table.sound_rows(header, path)
            ]
            titled = rows and len(rows[0][1]) == 2 and _is_header(rows[0][1])
            return rows[1:] if titled else rows
        if len(names) > 2 and not header.padded:  # Below this line, such names are words.
            break
    return []


def _alone(path: files.PathLike, lines: list[str]) -> Rows:
    """Two words a row, apart by whichever separator most rows have. A title, a usual header and further
    columns of numbers are passed over."""

    def split(line: str, separator: str) -> list[str]:
        cells = tables.filled(tables.split(line.strip(), separator))
        return cells if len(cells) <= 2 else [cell for cell in cells if not _NUMBER.fullmatch(cell)]

    separator = max(tables.SEPARATORS + " ", key=lambda one: sum(len(split(line, one)) == 2 for line in lines[:1000]))
    rows = [(number, own) for number, line in enumerate(lines, 1) if (own := split(line, separator))]
    pairs = [index for index, (_, own) in enumerate(rows) if len(own) == 2]
    require(pairs, f"{path} must have two words in each row, such as dog,chien, or columns named word and translation")
    first, second = (rows[index][1] for index in (pairs * 2)[:2])
    if _is_header(first):
        return rows[pairs[0] + 1 :]
    if _is_header(second) and (" " in "".join(first) or (_two(second) and min(map(len, second)) > 1)):
        message = f"row {rows[pairs[1]][0]} of {path} is taken for its header, and what is above it for a title"
        warnings.warn(message, CircuitsWarning, stacklevel=2)
        return rows[pairs[1] + 1 :]
    return rows[pairs[0] :]
