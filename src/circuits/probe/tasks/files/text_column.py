"""Which column of a table holds the text, and the text of each record."""

import csv
import io
import re
from collections.abc import Iterable, Mapping
from functools import partial
from itertools import groupby, islice
from typing import Any

from circuits.errors import CircuitsError, require
from circuits.probe.tasks.files import cells, records, tables
from circuits.probe.tasks.files.cells import key

MAX_MB = tables.MAX_CELL // 10**6  # Of one row, or of one JSON document.
SAMPLE_ROWS = 100  # That are looked at, if the first record has no column `text`.
_ROWS_TO_TELL = 20  # A table from plain text.
_USUAL = (
    *("content", "contents", "body", "document", "article", "story", "passage", "sentence", "code"),
    *("messages", "conversation", "conversations"),
)
_WORD = r"[^\W\d][\w.:-]*"
_WORDS = _WORD + r"( [\w.]+){,2}"


class NoTextColumn(CircuitsError):
    """`problem` is the message without its advice."""

    def __init__(self, source: str, names: Iterable[Any], column: str | None) -> None:
        shown = ", ".join(repr(str(name)[:30]) for name in list(names)[:8])
        wanted = "no single column of text" if column is None else f"no single column {column!r}"
        self.problem = f"{source} has {wanted}, among {shown}"
        super().__init__(f"{self.problem}: name one with `column` (--column)")


def layout(column: str | None) -> records.Layout:
    def is_record(names: list[str]) -> bool:
        return _named(names, (column or "text").partition(".")[0]) is not None

    return records.Layout(partial(_find_header, column), is_record, MAX_MB, streamed=True)


def opens_as_table(opening: str, separator: str, column: str | None) -> bool:
    """Whether a file whose name does not tell opens with a header, and so is no plain text.

    A header names the `column`, or stands above rows of its own width. Prose has spaces after its commas.
    """
    first_line = re.split("[\r\n]", opening, maxsplit=1)[0]
    names = tables.split(first_line, separator)
    if len(names) < 2 or first_line.startswith("|"):  # A table in Markdown is text.
        return False
    shows_column = key(column or "text") in map(key, names)
    is_padded = f"{separator} " in first_line
    if shows_column and (column or (not is_padded and tables.are_names(names, _WORDS))):
        return True
    if not tables.are_names(names, _WORDS) or (is_padded and not shows_column):
        return False
    lines = io.StringIO(opening, newline=None)
    rows = list(islice(filter(None, csv.reader(lines, delimiter=separator, skipinitialspace=True)), _ROWS_TO_TELL))
    whole_rows = rows[1:-1] or rows[1:]  # The opening may end inside the last.
    return bool(whole_rows) and all(len(row) == len(names) for row in whole_rows)


def is_certain(record: Mapping[Any, Any], column: str | None) -> bool:
    """Whether this record alone shows the column."""
    return _named(dict(cells.flattened(record)), column or "text") is not None


def choose(sample: list[Mapping[Any, Any]], column: str | None, source: str) -> str:
    """The name of the text column: `column`, or `text`. Else a usual name, if no other column holds several words."""
    values: dict[str, list[Any]] = {}
    for record in sample:
        for name, cell in cells.flattened(record):
            values.setdefault(name, []).append(cell)
    if (name := _named(values, column or "text")) is not None:
        return name
    outermost = list(dict.fromkeys(str(name) for record in sample for name in record))
    wordy = [name for name in values if "." not in name and any(map(_has_words, values[name]))]
    candidates = outermost if len(outermost) == 1 else wordy
    if column is None and len(candidates) == 1 and key(candidates[0]) in _USUAL:
        return candidates[0]
    raise NoTextColumn(source, outermost, column)


def cell_of(record: Mapping[Any, Any], name: str) -> Any:
    """The record's cell in that column, however it spells the name; None if it has none."""
    if name in record:
        return record[name]
    flat = dict(cells.flattened(record))
    found = _named(flat, name)
    return None if found is None else flat[found]


def text_of(cell: Any, from_table: bool) -> str:
    """A cell as one document. The turns of a conversation, or the strings of a list, stand on a line each."""
    if cells.is_empty(cell):
        return ""
    items = cells.parsed(cell.tolist() if hasattr(cell, "tolist") else cell)
    if cells.is_conversation(items):
        return "\n".join(_words(cells.words_of(message)) for message in items)
    if isinstance(cell, str):
        is_written_list = from_table and isinstance(items, list) and re.match(r"""[\s\[]*\[\s*(None, )*['"]""", cell)
        if not is_written_list or not all(isinstance(item, str | None) for item in _leaves(items)):
            return cell
    strings = _leaves(items)
    for item in strings:
        require(isinstance(item, str | None), f"a value of type {type(item).__name__}, which is not text")
    return "\n".join(filter(None, strings))


def _leaves(value: Any) -> list[Any]:
    """The items of a list, and of the lists in it."""
    items = value if isinstance(value, list | tuple) else [value]
    return [leaf for item in items for leaf in (item if isinstance(item, list | tuple) else [item])]


def _words(content: Any) -> str:
    """A message's words. They may come in parts, among pictures."""
    parts = content if isinstance(content, list) else [content]
    texts = [part.get("text") if isinstance(part, Mapping) else part for part in parts]
    return "".join(text for text in texts if isinstance(text, str))


def _has_words(cell: Any) -> bool:
    if isinstance(cell, Mapping):
        cell = [value for value in cell.values() if isinstance(value, str)]
    items = cell if isinstance(cell, list | tuple) else [cell]
    return cells.is_conversation(cell) or any(isinstance(item, str) and _is_prose(item) for item in items)


def _is_prose(text: str) -> bool:
    """Whether it has several words, as an id, a date or an address has not. Some scripts have no spaces."""
    words = [word for word in text[:200].split() if any(map(str.isalpha, word))]
    return len(words) > 1 or any("\u0e00" <= character <= "\u9fff" for character in text[:200])


def _named(names: Iterable[Any], wanted: str) -> Any:
    """The one of `names` that is `wanted`, exactly or else in any spelling. None if there is none, or several."""
    alike = [name for name in names if key(name) == key(wanted)]
    if len(alike) == 1:
        return alike[0]
    is_exact_and_alone = [str(name).strip() for name in alike].count(wanted) == 1 and wanted in alike
    return wanted if is_exact_and_alone else None


def _shows_column(names: list[str], column: str | None) -> bool:
    wanted = (key(column), key(column).partition(".")[0]) if column else ("text", *_USUAL)
    return any(key(name) in wanted for name in names)


def _find_header(column: str | None, table: tables.Table, source: str) -> tables.Header:
    """The first line that names the column, unless it is a title and the next one does so too."""
    # Each line is split by the separator that shows the column, or else by the one that gives most cells.
    lines = [
        max(ways, key=lambda header: (_shows_column(header.names, column), len(header.names)))
        for _, ways in groupby(table.headers(tables.NO_SEPARATOR + tables.SEPARATORS), lambda header: header.index)
    ]
    require(lines, f"{source} holds no text")
    above = None  # A line that may be the header, and has no text column. Below it, such a name may be a value.
    for line, following in zip(lines, [*lines[1:], None], strict=True):
        if not _shows_column(line.names, column):
            # With spaces after its commas, a line of longer names is a title.
            if not above and tables.are_names(line.names, _WORD if line.padded else _WORDS):
                above = line.names
        elif column or not above or (tables.are_names(line.names, _WORD) and _shows_column(line.names, "text")):
            is_alone = not "".join(line.names[1:]).strip()
            if is_alone and following and following.names[1:] and _shows_column(following.names, column):
                return following
            return line
    first = next((line.names for line in lines if "".join(line.names[1:])), lines[0].names)
    raise NoTextColumn(source, above or first, column)
