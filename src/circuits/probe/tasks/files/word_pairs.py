"""The user's own pairs of words, from a file, a table, a dict or a list.

Every row of two words is a pair, except a header. A header names two columns `word` and `translation`, or after two
languages, such as `english` and `french`. It also picks those two among further columns.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache
from statistics import mode
from typing import IO, Any

from circuits.errors import CircuitsError, as_list, require
from circuits.probe.tasks.files import cells, records, sources, tables
from circuits.probe.tasks.files.cells import key
from circuits.store import disk

Pairs = disk.PathLike | IO[Any] | Mapping[Any, Any] | Iterable[Any]
MAX_MB = 5
_OUR_NAMES = ["word", "translation"]
_NUMBER = re.compile(r"-?[\d.]+")
_MAY_BE_A_HEADER = re.compile(r"source target|src tgt|([^\W\d]+)1 \1[2]")
_SHAPE = "must have two words in each row, such as dog,chien, or columns named word and translation"


def read(pairs: Pairs) -> list[tuple[Any, Any]]:
    """The pairs in their order. A number is a token id."""
    source = sources.name_of(pairs)
    if isinstance(pairs, str) or sources.is_file(pairs) or records.is_frame(pairs) or isinstance(pairs, Iterable):
        found = list(records.read(pairs, records.Layout(_find_header, lambda _: False, MAX_MB)))
    else:
        found = [records.Record(1, pairs)]
    for record in found:
        require(not record.problem, f"row {record.number} of {source}: {record.problem}")
    if len(found) == 1 and _is_dictionary(found[0]):
        return list(found[0].value.items())

    names = _columns([record.value for record in found if isinstance(record.value, Mapping)], source)
    words: list[tuple[Any, Any]] = []
    for record in found:
        if isinstance(record.value, Mapping):
            row = (
                [record.value.get(name) for name in names] if set(names) & set(record.value) else record.value.values()
            )
            pair = [cell.strip() if isinstance(cell, str) else cell for cell in row]
            pair = [cell for cell in pair if not cells.is_empty(cell)]
            count = "1 cell" if len(pair) == 1 else f"{len(pair)} cells"
            require(len(pair) == 2, f"row {record.number} of {source} has {count}, and a pair has 2")
        else:
            pair = as_list(record.value)
            require(len(pair) == 2, f"a pair is two words, such as ('dog', 'chien'), not {str(record.value)[:60]}")
        words.append((pair[0], pair[1]))
    require(words, f"{source} is empty: there are no pairs of words")
    is_file = isinstance(pairs, str) or sources.is_file(pairs)
    if is_file and all(re.fullmatch("[0-9]{1,9}", str(word)) for pair in words for word in pair):
        return [(int(first), int(second)) for first, second in words]
    return words


def _is_dictionary(only: records.Record) -> bool:
    """Whether the only record maps each word to its translation, and is no row of a table."""
    if only.from_table or not isinstance(only.value, Mapping):
        return False
    return len(only.value) > 2 or not _word_columns(only.value)


def _columns(rows: list[Mapping[Any, Any]], source: str) -> list[Any]:
    """The two columns that hold the words: those that are named so, the only two, or all that are not numbers."""
    if not rows:
        return []
    names = list(rows[0])
    if _word_columns(names):
        return _word_columns(names)
    if len(names) > 2:
        names = [name for name in names if any(_is_word(row.get(name)) for row in rows)]
    require(len(names) == 2, f"{source} {_SHAPE}")
    return names


def _is_word(cell: Any) -> bool:
    return isinstance(cell, str) and bool(cell.strip()) and not _NUMBER.fullmatch(cell.strip())


def _word_columns(names: Iterable[Any]) -> list[Any]:
    """The two of these names that make a header, if there are just two."""
    names = list(names)
    ours = [name for name in names if key(name) in _OUR_NAMES]
    languages = [name for name in names if key(name) in _languages().values()]
    ours.sort(key=lambda name: _OUR_NAMES.index(key(name)))
    for chosen in (ours, languages):
        if len({key(name) for name in chosen}) == len(chosen) == 2:
            return chosen
    return []


@cache
def _languages() -> dict[str, str]:
    """The English names of a hundred languages, by their ISO codes."""
    from transformers.models.whisper.tokenization_whisper import LANGUAGES

    return LANGUAGES


def _find_header(table: tables.Table, source: str) -> tables.Header:
    """The header, or one that numbers the columns just above the first pair. Titles are passed over."""
    lines = _split_alike(table)
    full = [line for line in lines if len(tables.filled(line.names)) > 1]
    require(full, f"{source} {_SHAPE}")
    usual_width = mode(len(line.names) for line in full[1:] or full)
    # A title may have a separator in it, but it has several words and not the table's width.
    while full[1:] and len(full[0].names) != usual_width and any(" " in cell for cell in tables.filled(full[0].names)):
        full.pop(0)
    first, below = full[0], full[1:]
    if _word_columns(first.names) or _stands_above_numbers(first, below):
        return first
    if below and _word_columns(below[0].names):
        is_title = len(tables.filled(first.names)) != len(tables.filled(below[0].names)) or " " in "".join(first.names)
        require(
            is_title,
            f"row {below[0].index + 1} of {source} may be a header below a title, or a pair: remove the title, or add "
            "the header word,translation as the first row",
        )
        return below[0]
    _require_no_doubt(first, source)
    count = max(len(line.names) for line in lines)
    return replace(first, index=first.index - 1, names=[f"column {number}" for number in range(1, count + 1)])


def _split_alike(table: tables.Table) -> list[tables.Header]:
    """The table's first lines, split by the separator that most of them hold. Spaces count only if no other does."""

    def lines_of_several_cells(separator: str) -> int:
        return sum(len(tables.filled(line.names)) > 1 for line in table.headers(separator))

    best = max(tables.SEPARATORS, key=lines_of_several_cells)
    mostly_held = 2 * lines_of_several_cells(best) >= lines_of_several_cells(" ")
    return list(table.headers(best if mostly_held else " "))


def _stands_above_numbers(line: tables.Header, below: list[tables.Header]) -> bool:
    """Whether it names columns of numbers: two of token ids, or an index beside the words."""
    named = 0
    for column, cell in enumerate(line.names):
        cells_below = [row.names[column].strip() if column < len(row.names) else "" for row in below]
        if cells_below and all(map(_NUMBER.fullmatch, cells_below)) and not _NUMBER.fullmatch(cell.strip()):
            named += 1
    return named >= (2 if len(line.names) == 2 else 1)


def _require_no_doubt(line: tables.Header, source: str) -> None:
    """Refuses a first row that is as likely a header as a pair, such as `de,en`."""
    words = [key(cell) for cell in tables.filled(line.names)]
    are_codes = len(set(words)) == len(words) and all(word in _languages() for word in words)
    if are_codes or _MAY_BE_A_HEADER.fullmatch(" ".join(words)):
        raise CircuitsError(
            f"row {line.index + 1} of {source} may be a header or a pair. If it is a header, write it as "
            "word,translation. If it is a pair, put that header above it"
        )
