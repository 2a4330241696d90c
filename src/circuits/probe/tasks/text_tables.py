"""The text column of a table or of JSON, read row by row."""

import json
import warnings
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from circuits.errors import CircuitsError, CircuitsWarning, require
from circuits.probe.tasks import tables
from circuits.probe.tasks.tables import Header
from circuits.store import files

Row = tuple[int, str]  # Its number, as a spreadsheet or an editor shows it, and its text.
JSON = (".json", ".jsonl", ".ndjson")
MAX_MB = tables.MAX_CELL // 10**6  # Of one row, or of one JSON document.
_USUAL = ("content", "contents", "body", "document", "article", "story", "passage", "sentence", "code")
_WORD = r"[^\W\d][\w.:-]*"
_WORDS = _WORD + r"( [\w.]+){,2}"


class NoTextColumn(CircuitsError):
    def __init__(self, where: str, names: Iterable[Any], column: str | None) -> None:
        shown = ", ".join(repr(str(name)[:30]) for name in islice(names, 8))
        wanted = "no single column of text" if column is None else f"no single column {column!r}"
        super().__init__(f"{where} has {wanted}, among {shown}: name one with `column`")


def text_column(names: Iterable[Any], column: str | None) -> Any:
    """The one of `names` that is `column` in any letter case; by default `text`, or else a usual name for it."""
    names = list(names)
    for wanted in (("text",), _USUAL) if column is None else ((column.strip().lower(),),):
        if found := [name for name in names if str(name).strip().lower() in wanted]:
            return found[0] if len(found) == 1 else column if found.count(column) == 1 else None
    return None


class Column:
    """The text column of one source. If it had to be guessed, that is said once."""

    def __init__(self, wanted: str | None, source: str) -> None:
        self.wanted, self.source, self.seen = wanted, source, False
        self._announced: set[Any] = set()

    def take(self, name: Any, among: Iterable[Any]) -> Any:
        self.seen = True
        guessed = self.wanted is None and str(name).strip().lower() != "text"
        if guessed and name not in self._announced and any(str(one).strip() for one in among if one != name):
            self._announced.add(name)
            message = f"{self.source} has no column named text, so its text is taken from {str(name)[:30]!r}"
            warnings.warn(message, CircuitsWarning, stacklevel=2)
        return name


def texts_in(value: Any, where: str, column: Column) -> Iterator[str]:
    """Of a string, a record with a text column, or a list of those. A missing value is an empty text."""
    if isinstance(value, Mapping) and all(str(key).isdigit() for key in value):  # As pandas writes a column.
        value = list(value.values())
    if isinstance(value, Mapping):
        lists = [key for key, own in value.items() if isinstance(own, list)]
        if (name := text_column(value, column.wanted)) is not None:
            yield from texts_in(value[column.take(name, value)], where, column)
        elif len(lists) == 1 and any(isinstance(one, Mapping) for one in value[lists[0]][:1]):
            if any(isinstance(own, str) and " " in own for own in value.values()):  # That may be the text as well.
                column.take(lists[0], value)
            yield from texts_in(value[lists[0]], where, column)
        elif not column.seen:  # Once it has been seen, a record may lack it.
            raise NoTextColumn(where, value, column.wanted)
    elif isinstance(value, list | tuple):
        yield from (text for item in value for text in texts_in(item, where, column))
    elif value is None or (isinstance(value, float) and value != value):
        yield ""
    else:
        require(isinstance(value, str), f"{where} holds a value of type {type(value).__name__}, which is not text")
        yield value


def rows(path: Path, column: str | None) -> Iterator[Row]:
    return (_table if path.suffix.lower() in tables.SUFFIXES else _json)(path, _lines(path), Column(column, str(path)))


def _lines(path: Path) -> Iterator[str]:
    for line in files.read_parts(path, MAX_MB * 10**6, lines=True):
        require(len(line) < MAX_MB * 10**6, f"{path} has a line that is longer than the limit of {MAX_MB} MB")
        yield line


def _json(path: Path, lines: Iterator[str], column: Column) -> Iterator[Row]:
    """JSON Lines, or one document if its first line is no whole value."""
    filled = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    for index, (number, line) in enumerate(filled):
        try:
            value = json.loads(line)
        except (ValueError, RecursionError) as error:
            if index:
                raise CircuitsError(f"line {number} of {path} is not valid JSON") from error
            yield from enumerate(texts_in(files.read_any_json(path, MAX_MB), str(path), column), 1)
            return
        yield from enumerate(texts_in(value, f"line {number} of {path}", column), number)


def _table(path: Path, lines: Iterator[str], column: Column) -> Iterator[Row]:
    table = tables.Table(lines)
    if not (headers := _likeliest(table, column.wanted)):
        return
    header = _header(path, headers, column.wanted)
    at = header.names.index(column.take(text_column(header.names, column.wanted), header.names))
    for row in table.sound_rows(header, path):
        yield row.number, row.cells[at]


def _likeliest(table: tables.Table, column: str | None) -> list[Header]:
    """Each line by the separator that shows the column, or else by the one that gives most cells."""
    return [
        max(ways, key=lambda one: (text_column(one.names, column) is not None, len(one.names)))
        for _, ways in groupby(table.headers(tables.NO_SEPARATOR + tables.SEPARATORS), lambda one: one.index)
    ]


def _header(path: Path, lines: list[Header], column: str | None) -> Header:
    """The first line that names the column, unless it is a title and the next one does so too."""
    above = None  # A line that may be the header, and has no text column. Below it, such a name may be a value.
    for line, following in zip(lines, [*lines[1:], None], strict=True):
        if text_column(line.names, column) is None:
            # With spaces after its commas, a line of longer names is a title.
            if not above and tables.are_names(line.names, _WORD if line.padded else _WORDS):
                above = line.names
        elif (
            column or not above or (tables.are_names(line.names, _WORD) and text_column(line.names, "text") is not None)
        ):
            titled = following and following.names[1:] and text_column(following.names, column) is not None
            return following if following and titled and not "".join(line.names[1:]).strip() else line
    first = next((line.names for line in lines if "".join(line.names[1:])), lines[0].names)
    raise NoTextColumn(str(path), above or first, column)
