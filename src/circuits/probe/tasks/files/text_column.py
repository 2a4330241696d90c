"""Finds the column that holds the text, in a data set with one document in each row.

It is the column that the user names, or else `text`. Failing that, it is one with a usual name such as `content`, if no
other column holds prose, or else a column of token ids such as `input_ids`. Anything less certain raises
`NoTextColumn`, so that row numbers or metadata are never studied as text. Names are compared by their `key`, which is
in lower case and without spaces, hyphens and underscores.

An entry of a cell that is a dict or a list is a *nested* column, such as `review.body` in the *outer* column `review`.
`cells.flatten` lists a row's outer and nested columns. In a `tables.Header`, `names` are the cells of one line.
"""

from collections.abc import Iterable, Mapping
from functools import partial
from itertools import groupby, zip_longest
from typing import Any

from circuits.errors import CircuitsError, require
from circuits.probe.tasks.files import cells, records, tables, token_ids
from circuits.probe.tasks.files.cells import key

DEFAULT_COLUMN = "text"
_USUAL_NAMES = (
    "content",
    "contents",
    "body",
    "document",
    "article",
    "story",
    "passage",
    "sentence",
    "code",
    "messages",
    "conversation",
    "conversations",
)
_ID_NAMES = ("inputids", "tokenids", "tokens", "ids")  # The keys of columns of token ids, the most certain first.
_MAX_MB = tables.MAX_CELL_CHARACTERS // 10**6  # Of one row, or of one JSON document. The file may have any size.
_PROSE_SAMPLE_CHARACTERS = 200  # So much of a cell's start shows whether it is prose.
_ONE_WORD_NAME = r"[^\W\d][\w.:-]*"  # A column's name such as "review_text".
SHORT_NAME = _ONE_WORD_NAME + r"( [\w.]+){,2}"  # A column's name of up to three words, such as "review text".


class NoTextColumn(CircuitsError):
    """No column, or more than one, could be the text.

    `problem` is the message without its advice, for callers that take no `column` and must advise something else.
    """

    def __init__(self, file_name: str, names: Iterable[Any], column: str | None) -> None:
        shown = [str(name)[:30] for name in list(names)[:8]]
        first_names = ", ".join(map(repr, shown))
        lack = "no single column of text" if column is None else f"no single column {column!r}"
        self.problem = f"{file_name} has {lack}, among {first_names}"
        if sum(name.strip().isdigit() for name in shown) > len(shown) / 2:
            self.problem += " (for rows of token ids, give an array, or a file of only whole numbers with no title)"
        super().__init__(f"{self.problem}: name one with `column` (--column)")


def layout(column: str | None) -> records.Layout:
    """Describe a data set of texts to `records.read`. `column` is the user's choice, if there is one."""
    outer_name = (column or DEFAULT_COLUMN).partition(".")[0]  # "review" for the nested column "review.body".
    return records.Layout(
        find_header=partial(_find_header, column),
        is_record=lambda names: _match_name(names, outer_name) is not None,
        max_mb=_MAX_MB,
        streamed=True,
        is_one_record=partial(_is_one_row_of_ids, outer_name),
    )


def is_named_like_ids(name: str) -> bool:
    """Tell whether a column's name, or the last part of a nested one's, says that it holds token ids."""
    return key(name).rpartition(".")[2] in _ID_NAMES


def id_column(row: Mapping[Any, Any]) -> str | None:
    """Return the name of a row's column of token ids, such as `input_ids`, or None if it has none."""
    for id_name in _ID_NAMES:
        name = _match_name(row, id_name)
        if name is not None and _holds_ids(row[name]):
            return name
    return None


def attention_mask(row: Mapping[Any, Any], name: str) -> Any:
    """Return the mask that stands beside a row's column of token ids, or None if there is none."""
    outer_name, dot, _ = name.rpartition(".")
    return get_cell(row, f"{outer_name}{dot}{token_ids.MASK_COLUMN}")


def is_in_row(row: Mapping[Any, Any], column: str | None) -> bool:
    """Tell whether this row has the user's column, or `text` by default, so that no other row need be looked at."""
    return _match_name(dict(cells.flatten(row)), column or DEFAULT_COLUMN) is not None


def choose(sample_rows: list[Mapping[Any, Any]], column: str | None, file_name: str) -> str:
    """Return the name of the text column, judging by the first rows, or raise `NoTextColumn`."""
    cells_by_column: dict[str, list[Any]] = {}
    for row in sample_rows:
        for name, cell in cells.flatten(row):
            cells_by_column.setdefault(name, []).append(cell)
    matching_name = _match_name(cells_by_column, column or DEFAULT_COLUMN)
    if matching_name is not None:
        return matching_name

    outer_names = list(dict.fromkeys(str(name) for row in sample_rows for name in row))
    if column is None:
        candidates = outer_names if len(outer_names) == 1 else _columns_with_prose(cells_by_column)
        if len(candidates) == 1 and key(candidates[0]) in _USUAL_NAMES:
            return candidates[0]
        for row in sample_rows:
            if name_of_ids := id_column(row):
                return name_of_ids
        unmasked_names = [name for name in outer_names if key(name) != key(token_ids.MASK_COLUMN)]
        if len(unmasked_names) == 1 and any(map(token_ids.is_sequence, cells_by_column[unmasked_names[0]])):
            return unmasked_names[0]
    raise NoTextColumn(file_name, outer_names, column)


def get_cell(row: Mapping[Any, Any], name: str) -> Any:
    """Return a row's cell in a column that may be nested, or spelled otherwise in this row. None if there is none."""
    if name in row:
        return row[name]
    flat_row = dict(cells.flatten(row))
    matching_name = _match_name(flat_row, name)
    return None if matching_name is None else flat_row[matching_name]


def _match_name(names: Iterable[Any], target: str) -> Any:
    """Return the only one of the names that is `target` in some spelling, or None.

    Among several, such as "Text" and "text", the exact spelling wins, unless that is itself there twice.
    """
    matches = [name for name in names if key(name) == key(target)]
    if len(matches) == 1:
        return matches[0]
    stripped_matches = [str(name).strip() for name in matches]  # A repeated name was made distinct with spaces.
    if target in matches and stripped_matches.count(target) == 1:
        return target
    return None


def _holds_ids(cell: Any) -> bool:
    """Tell whether a cell holds token ids, perhaps written out. A lone number does not: it may be a count."""
    if isinstance(cell, str):
        return token_ids.is_written_out(cell) and len(cell.replace(",", " ").split()) > 1
    return token_ids.is_sequence(cell) or token_ids.is_batch(cell)


def _is_one_row_of_ids(column: str, document: Any) -> bool:
    """Tell whether a list or an object is the ids of one document, as [5, 7] and {"input_ids": [5, 7]} are."""
    if not isinstance(document, Mapping):
        return token_ids.is_sequence(document)
    name = _match_name(document, column)
    if name is not None:
        return token_ids.is_sequence(document[name])
    has_flat_input_ids = token_ids.is_sequence(document.get("input_ids"))
    return has_flat_input_ids or (bool(document) and all(map(token_ids.is_sequence, document.values())))


def _columns_with_prose(cells_by_column: Mapping[str, list[Any]]) -> list[str]:
    """Return the names of the columns, not counting nested ones, in which some cell holds prose."""
    return [name for name, column in cells_by_column.items() if "." not in name and any(map(_holds_prose, column))]


def _holds_prose(cell: Any) -> bool:
    """Tell whether a cell is a conversation, is prose, or is a list or dict with prose directly in it."""
    if cells.is_conversation(cell):
        return True
    if isinstance(cell, Mapping):
        items = list(cell.values())
    elif isinstance(cell, list | tuple):
        items = list(cell)
    else:
        items = [cell]
    return any(isinstance(item, str) and _is_prose(item) for item in items)


def _is_prose(text: str) -> bool:
    """Tell whether a string has several words, which an id, a date or a URL has not."""
    start = text[:_PROSE_SAMPLE_CHARACTERS]
    words = [word for word in start.split() if any(map(str.isalpha, word))]
    # This range of Unicode, from Thai to Chinese, holds the scripts that put no spaces between words.
    return len(words) > 1 or any("\u0e00" <= character <= "\u9fff" for character in start)


def _names_text_column(line: tables.Header, column: str | None) -> bool:
    """Tell whether a line names the user's column or the one that holds it, or by default `text` or a usual name."""
    if column:
        outer_key = key(column).partition(".")[0]
        accepted_keys = {key(column), outer_key}
    else:
        accepted_keys = {DEFAULT_COLUMN, *_USUAL_NAMES, *_ID_NAMES}
    return any(key(name) in accepted_keys for name in line.names)


def _find_header(column: str | None, table: tables.Table, file_name: str) -> tables.Header:
    """Return the header of a CSV-like table of texts, which is the first line that names the text column.

    There are two exceptions:

    - A line of one cell, such as "Text", is a title if the next line has several cells and names the column too.
    - Below a line that looks like a header and names no text column, such as "id,genre", a usual name may be a mere
      value, as in "7,story". Then only the user's column counts, or `text` in a line of one-word names.
    """
    lines = _split_first_lines(table, column)
    require(lines, f"{file_name} holds no text")
    header_without_text = None
    for line, next_line in zip_longest(lines, lines[1:]):
        if not _names_text_column(line, column):
            if header_without_text is None and _looks_like_header(line):
                header_without_text = line
            continue
        if header_without_text is not None and not column:
            has_one_word_names = tables.are_column_names(line.names, _ONE_WORD_NAME)
            if not (has_one_word_names and _names_text_column(line, DEFAULT_COLUMN)):
                continue
        has_one_cell = not tables.non_blank(line.names[1:])
        if has_one_cell and next_line and len(next_line.names) > 1 and _names_text_column(next_line, column):
            return next_line
        return line

    if header_without_text is None:  # The error then lists the first line that has several cells.
        header_without_text = next((line for line in lines if any(line.names[1:])), lines[0])
    raise NoTextColumn(file_name, header_without_text.names, column)


def _split_first_lines(table: tables.Table, column: str | None) -> list[tables.Header]:
    """Split each of a table's first lines by its best separator, or not at all.

    A split in which a cell names the text column is best. Among equals, the one with most cells wins.
    """
    all_splits = table.possible_headers(tables.NO_SEPARATOR + tables.SEPARATORS)
    lines = []
    for _, splits in groupby(all_splits, key=lambda split: split.line_index):
        lines.append(max(splits, key=lambda split: (_names_text_column(split, column), len(split.names))))
    return lines


def _looks_like_header(line: tables.Header) -> bool:
    """Tell whether a line is a list of short names. With spaces after its commas, each must be one word.

    That is because "Product reviews, second batch" is a title.
    """
    return tables.are_column_names(line.names, _ONE_WORD_NAME if line.space_after_separator else SHORT_NAME)
