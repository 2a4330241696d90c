"""Reads the user's pairs of words, such as dog and chien, from a file, a DataFrame, a dict or a list.

The pairs are used to test whether a head matches words by meaning. Every row of two words is a pair, except a header.
A header is optional, and would look like a pair, so it is recognised only if it names two columns `word` and
`translation`, names two languages such as `english` and `french`, or stands above a column of numbers. Columns that are
named in one of these ways are used even if the file has other columns too.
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

WordPairsLike = disk.PathLike | IO[Any] | Mapping[Any, Any] | Iterable[Any]
MAX_MB = 5  # Of the file, which is held in memory as a whole.
_STANDARD_NAMES = ["word", "translation"]
_NUMBER = re.compile(r"-?[\d.]+")
_TOKEN_ID = re.compile("[0-9]{1,9}")
# Two cells, joined by a space, that are as likely a header as a pair. The last pattern matches "word1 word2".
_MAY_BE_A_HEADER = re.compile(r"source target|src tgt|([^\W\d]+)1 \1[2]")
_EXPECTED_FORM = "must have two words in each row, such as dog,chien, or columns named word and translation"


def read(pairs: WordPairsLike) -> list[tuple[Any, Any]]:
    """Return the pairs in their order. An integer is a token id, and a file of nothing but digits gives integers."""
    file_name = sources.name_of(pairs)
    is_file = isinstance(pairs, str) or sources.is_file(pairs)
    if is_file or records.is_frame(pairs) or isinstance(pairs, Iterable):
        # `is_record` is always false, so a JSON object that wraps a list of objects is read as that list.
        layout = records.Layout(find_header=_find_header, is_record=lambda names: False, max_mb=MAX_MB)
        rows = list(records.read(pairs, layout))
    else:
        rows = [records.Record(number=1, value=pairs)]  # It is refused below, with an example of a pair.
    for row in rows:
        require(not row.problem, f"row {row.number} of {file_name}: {row.problem}")
    if len(rows) == 1 and _is_dictionary(rows[0]):
        return list(rows[0].value.items())

    column_names = _choose_columns([row.value for row in rows if isinstance(row.value, Mapping)], file_name)
    word_pairs = [_pair_of_row(row, column_names, file_name) for row in rows]
    require(word_pairs, f"{file_name} is empty: there are no pairs of words")
    if is_file and all(_TOKEN_ID.fullmatch(str(word)) for pair in word_pairs for word in pair):
        return [(int(first), int(second)) for first, second in word_pairs]
    return word_pairs


def _is_dictionary(only_row: records.Record) -> bool:
    """Tell whether a lone object maps words to translations, as {"dog": "chien"} does.

    The object {"word": "dog", "translation": "chien"} is a row instead. With more entries it is a dictionary again,
    which happens to translate those two words.
    """
    if only_row.from_table or not isinstance(only_row.value, Mapping):
        return False
    return len(only_row.value) > 2 or not _named_word_columns(only_row.value)


def _pair_of_row(row: records.Record, column_names: list[Any], file_name: str) -> tuple[Any, Any]:
    """Return the two words of a row, which is a dict of cells or a sequence such as ("dog", "chien")."""
    if not isinstance(row.value, Mapping):
        words = as_list(row.value)
        require(len(words) == 2, f"a pair is two words, such as ('dog', 'chien'), not {str(row.value)[:60]}")
        return words[0], words[1]

    if any(name in row.value for name in column_names):
        row_cells = [row.value.get(name) for name in column_names]
    else:  # In JSON, each row may have keys of its own.
        row_cells = list(row.value.values())
    stripped_cells = [cell.strip() if isinstance(cell, str) else cell for cell in row_cells]
    words = [cell for cell in stripped_cells if not cells.is_empty(cell)]
    count = "1 cell" if len(words) == 1 else f"{len(words)} cells"
    require(len(words) == 2, f"row {row.number} of {file_name} has {count}, and a pair has 2")
    return words[0], words[1]


def _choose_columns(rows: list[Mapping[Any, Any]], file_name: str) -> list[Any]:
    """Return the two columns of words: those that are named so, the only two, or the two that are not numbers."""
    if not rows:
        return []
    names = list(rows[0])
    named_columns = _named_word_columns(names)
    if named_columns:
        return named_columns
    if len(names) > 2:
        names = [name for name in names if any(_is_word(row.get(name)) for row in rows)]
    require(len(names) == 2, f"{file_name} {_EXPECTED_FORM}")
    return names


def _is_word(cell: Any) -> bool:
    return isinstance(cell, str) and bool(cell.strip()) and not _NUMBER.fullmatch(cell.strip())


def _named_word_columns(names: Iterable[Any]) -> list[Any]:
    """Return the names that spell `word` and `translation`, in that order, or else two languages, or else none.

    There must be exactly two, and different ones. `key` ignores letter case, spaces, hyphens and underscores.
    """
    names = list(names)
    standard_names = [name for name in names if key(name) in _STANDARD_NAMES]
    standard_names.sort(key=lambda name: _STANDARD_NAMES.index(key(name)))
    language_names = [name for name in names if key(name) in _languages().values()]
    for candidates in (standard_names, language_names):
        if len(candidates) == 2 and key(candidates[0]) != key(candidates[1]):
            return candidates
    return []


@cache
def _languages() -> dict[str, str]:
    """Return the English names of a hundred languages, in lower case, by their ISO codes."""
    from transformers.models.whisper.tokenization_whisper import LANGUAGES

    return LANGUAGES


def _find_header(table: tables.Table, file_name: str) -> tables.Header:
    """Return the header of a CSV-like file of word pairs, passing over titles.

    For a file without one, return a made-up header ("column 1", "column 2", ...) that stands just above the first pair.
    """
    lines = _split_first_lines(table)  # Each is a possible `Header`, so its cells are called `names`.
    wide_lines = [line for line in lines if _has_several_cells(line)]
    require(wide_lines, f"{file_name} {_EXPECTED_FORM}")
    first_line, *lines_below = _drop_titles(wide_lines)
    if _named_word_columns(first_line.names) or _stands_above_numbers(first_line, lines_below):
        return first_line

    if lines_below and _named_word_columns(lines_below[0].names):
        # "english,french" in the second line may be a pair. It is the header only if the first is plainly a title.
        second_line = lines_below[0]
        differs_in_width = len(tables.non_blank(first_line.names)) != len(tables.non_blank(second_line.names))
        has_spaces = any(" " in cell for cell in first_line.names)
        require(
            differs_in_width or has_spaces,
            f"row {second_line.line_index + 1} of {file_name} may be a header below a title, or a pair: remove the "
            "title, or add the header word,translation as the first row",
        )
        return second_line

    _require_plainly_a_pair(first_line, file_name)
    width = max(len(line.names) for line in lines)
    made_up_names = [f"column {number}" for number in range(1, width + 1)]
    return replace(first_line, line_index=first_line.line_index - 1, names=made_up_names)


def _has_several_cells(line: tables.Header) -> bool:
    return len(tables.non_blank(line.names)) > 1


def _split_first_lines(table: tables.Table) -> list[tables.Header]:
    """Split a table's first lines by the one separator that divides most of them.

    A space is the separator, as in "dog chien", only if it divides more than twice as many lines as any other does.
    """

    def count_divided_lines(separator: str) -> int:
        return len([line for line in table.possible_headers(separator) if _has_several_cells(line)])

    separator = max(tables.SEPARATORS, key=count_divided_lines)
    if count_divided_lines(" ") > 2 * count_divided_lines(separator):
        separator = " "
    return list(table.possible_headers(separator))


def _drop_titles(lines: list[tables.Header]) -> list[tables.Header]:
    """Drop the titles at the start that happen to hold the separator, as "Animals, pets, in French" does.

    Such a title has a cell of several words, and more or fewer cells than most lines. The last line is always kept.
    """
    if len(lines) == 1:
        return lines
    usual_width = mode(len(line.names) for line in lines[1:])
    for index, line in enumerate(lines[:-1]):
        has_several_words = any(" " in cell for cell in tables.non_blank(line.names))
        if len(line.names) == usual_width or not has_several_words:
            return lines[index:]
    return lines[-1:]


def _stands_above_numbers(line: tables.Header, lines_below: list[tables.Header]) -> bool:
    """Tell whether a line names columns of numbers, which shows that it is a header.

    Of two columns, both must be numbers, which are token ids. Of more, one is enough, such as an index of the rows.
    """
    n_numeric_columns = 0
    for index, name in enumerate(line.names):
        cells_below = [row.names[index].strip() if index < len(row.names) else "" for row in lines_below]
        if cells_below and all(map(_NUMBER.fullmatch, cells_below)) and not _NUMBER.fullmatch(name.strip()):
            n_numeric_columns += 1
    if len(line.names) == 2:
        return n_numeric_columns == 2
    return n_numeric_columns >= 1


def _require_plainly_a_pair(line: tables.Header, file_name: str) -> None:
    """Refuse a first row that is as likely a header as a pair, such as "de,en" or "source,target"."""
    words = [key(cell) for cell in tables.non_blank(line.names)]
    are_language_codes = len(set(words)) == len(words) and all(word in _languages() for word in words)
    if are_language_codes or _MAY_BE_A_HEADER.fullmatch(" ".join(words)):
        raise CircuitsError(
            f"row {line.line_index + 1} of {file_name} may be a header or a pair. If it is a header, write it as "
            "word,translation. If it is a pair, put that header above it"
        )
