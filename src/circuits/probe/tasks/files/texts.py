"""Users' text, wherever they keep it, as a stream of pieces. A `str` is always the text itself, and a `Path` a file."""

import json
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, NamedTuple

from circuits.errors import CircuitsError, CircuitsWarning, require
from circuits.probe.tasks.files import cells, records, sources, tables, text_column
from circuits.probe.tasks.files.records import Record
from circuits.results import printable
from circuits.store import outputs

Whole = str | os.PathLike[str] | IO[Any]
Text = Whole | Iterable[Any]
MAX_CHARACTERS = 10**6  # Of a text that is held whole.
_BLOCK = 2**16
_LONGEST_NAME = 1024
_LIKE_A_FILE = re.compile(r"[\w~./\\:-]+\.(txt|md|csv|tsv|json|jsonl|ndjson|parquet|gz)", re.IGNORECASE)


class Piece(NamedTuple):
    """A stretch of the document `name`, which it `opens` or continues."""

    name: str
    text: str
    opens: bool


@dataclass
class LeftOut:
    """What has been passed over so far: rows that have no text or cannot be read, and a folder's unreadable files."""

    rows: int = 0
    files: int = 0
    first_row: str = ""
    first_file: str = ""

    def add_row(self, reason: str) -> None:
        self.rows += 1
        self.first_row = self.first_row or reason

    def add_file(self, reason: str) -> None:
        self.files += 1
        self.first_file = self.first_file or reason

    def notes(self) -> tuple[str, ...]:
        notes = []
        if self.rows:
            rows = "1 row was" if self.rows == 1 else f"{self.rows:,} rows were"
            notes.append(f"{rows} left out. The first: {self.first_row}.")
        if self.files:
            files = "1 file was" if self.files == 1 else f"{self.files:,} files were"
            notes.append(f"{files} left out, wholly or from some point on. The first: {self.first_file}.")
        return tuple(notes)

    def warn(self) -> None:
        for note in self.notes():
            warnings.warn(note, CircuitsWarning, stacklevel=4)


def pieces(text: Text, column: str | None = None, left_out: LeftOut | None = None) -> Iterator[Piece]:
    """Reads text lazily. Each string, plain file or row is one document, and `left_out` counts what gives none."""
    require(column is None or isinstance(column, str), f"column must be a name, not {column!r}")
    if isinstance(text, str):
        _require_no_file_name(text, alone=True)
    found = _Reader(column, left_out or LeftOut()).anything(text, "text")
    return _at_least_one(found, "the text is empty")


def of_documents(documents: Iterable[str]) -> Iterator[Piece]:
    """The pieces of documents that have been read already."""
    for number, document in enumerate(documents, 1):
        yield from _of_string(f"text {number}", document)


def check_files(paths: Iterable[Path], column: str | None = None) -> None:
    """Refuses a bad file by its start, before any time is spent. A pipe can be read only once."""
    for path in paths:
        if path.is_file() or path.is_dir() or not path.exists():
            pieces(path, column)


def documents(text: Whole, column: str | None = None, left_out: LeftOut | None = None) -> list[str]:
    """The documents of a text that is short enough to be held whole."""
    require(
        isinstance(text, str) or sources.is_file(text),
        f"text must be the text itself, a Path or an open file, not a {type(text).__name__}",
    )
    held: list[str] = []
    total = 0
    for piece in pieces(text, column, left_out):
        total += len(piece.text)
        require(total <= MAX_CHARACTERS, f"the text is longer than the limit of {MAX_CHARACTERS:,} characters")
        held.append(piece.text if piece.opens else held.pop() + piece.text)
    return held


def documents_by_default(text: Whole, left_out: LeftOut | None = None) -> list[str]:
    """`documents`, for a function that takes no `column`. What is left out is warned of."""
    left_out = left_out or LeftOut()
    try:
        found = documents(text, None, left_out)
    except text_column.NoTextColumn as error:
        raise CircuitsError(f"{error.problem}: call the one to read `text`") from error
    left_out.warn()
    return found


def whole(text: Whole, left_out: LeftOut | None = None) -> str:
    """All documents as one text, with an empty line between them."""
    return "\n\n".join(documents_by_default(text, left_out))


@dataclass(frozen=True)
class _Reader:
    """In a folder, a row that cannot be read is counted and passed over. Elsewhere it is an error."""

    column: str | None
    left_out: LeftOut
    in_a_folder: bool = False

    def anything(self, given: Any, name: str) -> Iterator[Piece]:
        if isinstance(given, str):
            return _of_string(name, given)
        if isinstance(given, os.PathLike) and (folder := Path(given).expanduser()).is_dir():
            return self.folder(folder)
        if sources.is_file(given):
            is_empty = isinstance(given, os.PathLike) and os.path.isfile(given) and not os.path.getsize(given)
            return _at_least_one(
                self.file(given), f"{sources.name_of(given)} {'is empty' if is_empty else 'holds no text'}"
            )
        if hasattr(given, "to_frame"):  # A column of a DataFrame.
            given = given.to_frame(self.column or "text")
        require(
            records.is_frame(given) or (isinstance(given, Iterable) and not isinstance(given, bytes)),
            f"{name} is a value of type {type(given).__name__}, which is not text",
        )
        layout = replace(text_column.layout(self.column), numbers_as_text=True)  # As pandas may have read a cell.
        return self.rows(records.read(given, layout), name, in_a_file=False)

    def file(self, given: Any) -> Iterator[Piece]:
        with sources.opened(given) as source:
            if self._is_table(source):
                found = records.of_source(source, text_column.layout(self.column))
                yield from self.rows(found, source.name, in_a_file=True)
            else:
                yield from _of_blocks(source.name, source.parts(_BLOCK))

    def folder(self, folder: Path) -> Iterator[Piece]:
        """Yields every file below it by name, except hidden ones, Python's caches and this package's own outputs."""
        reader = _Reader(self.column, self.left_out, in_a_folder=True)
        found_text = False
        refusal = None
        for parent, folders, names in os.walk(folder):
            folders[:] = sorted(name for name in folders if not name.startswith(".") and name != "__pycache__")
            for path in (Path(parent, name) for name in sorted(names) if not name.startswith(".")):
                if not path.is_file() or outputs.is_ours(path):
                    continue
                try:
                    for piece in reader.file(path):
                        found_text = True
                        yield piece
                except CircuitsError as error:
                    refusal = refusal or error
                    self.left_out.add_file(str(error).replace(f"{folder}{os.sep}", ""))
        if not found_text and isinstance(refusal, text_column.NoTextColumn):
            raise refusal
        require(found_text, f"{folder} holds no text" + (f" that can be read: {refusal}" if refusal else ""))

    def rows(self, found: Iterator[Record], source: str, in_a_file: bool) -> Iterator[Piece]:
        """Yields the text of each record. Outside a file, an item may also be a path, an open file or another list."""
        chosen = None
        while (record := next(found, None)) is not None:
            name = f"{source}:{record.number}" if in_a_file else f"{source} {record.number}"
            value = record.value
            if isinstance(value, Mapping) and not record.problem:
                if chosen is None:
                    chosen, found = self._choose_column(record, found, source if in_a_file else "the table")
                value = text_column.cell_of(value, chosen)
            elif not in_a_file and not cells.is_empty(value) and not cells.is_conversation(value):
                if isinstance(value, str):
                    _require_no_file_name(value, alone=False)
                yield from self.anything(value, name)
                continue
            yield from self._row(record, value, name, source)

    def _row(self, record: Record, cell: Any, name: str, source: str) -> Iterator[Piece]:
        where = f"row {record.number} of {os.path.basename(source)}"  # A note may come to stand in a page.
        try:
            require(not record.problem, str(record.problem))
            found = list(_of_string("it", text_column.text_of(cell, record.from_table)))
        except CircuitsError as error:
            unit = "line" if "JSON" in str(error) else "row"
            require(self.in_a_folder, f"{unit} {record.number} of {source}: {error}")
            self.left_out.add_row(f"{where}: {error}")
            return
        if not found:
            self.left_out.add_row(f"{where} has no text")
        yield from (piece._replace(name=printable(name)) for piece in found)

    def _choose_column(self, first: Record, rest: Iterator[Record], source: str) -> tuple[str, Iterator[Record]]:
        """The text column, and the records after the first, of which some may have been looked at."""
        ahead = [] if text_column.is_certain(first.value, self.column) else list(islice(rest, text_column.SAMPLE_ROWS))
        sample = [record.value for record in (first, *ahead) if isinstance(record.value, Mapping) and record.value]
        return text_column.choose(sample, self.column, source), chain(ahead, rest)

    def _is_table(self, source: sources.Source) -> bool:
        """Whether a file holds records: by its suffix, or because it opens as only a table or JSON Lines does."""
        if source.suffix in records.SUFFIXES or source.is_parquet:
            return True
        opening = source.opening.decode("utf-8-sig", errors="ignore").lstrip()
        first_line = opening.partition("\n")[0].strip()
        with suppress(ValueError, RecursionError):
            if first_line.startswith("{") and json.loads(first_line):
                return True
        json_opening = re.match(r'(\[\s*)?\{\s*"[^"\n]+"\s*:', opening)
        if json_opening and (json_opening[1] or not source.suffix):
            return True
        if self.column and not source.suffix and not self.in_a_folder:
            return True
        return any(text_column.opens_as_table(opening, separator, self.column) for separator in tables.SEPARATORS)


def _at_least_one(found: Iterator[Piece], refusal: str) -> Iterator[Piece]:
    first = next(found, None)
    if first is None:
        raise CircuitsError(refusal)
    return chain([first], found)


def _require_no_file_name(text: str, alone: bool) -> None:
    """Refuses a string that was surely meant as a path. Among other strings, a bare word is taken for text."""
    if len(text) > _LONGEST_NAME or not re.search(r"\w" if alone else r"\w[./\\]|[./\\]\w", text):
        return
    if os.path.exists(os.path.expanduser(text)) or (alone and _LIKE_A_FILE.fullmatch(text)):
        raise CircuitsError(
            f"{text[:80]!r} names a file, and a string is the text itself: pass a pathlib.Path to read the file, or an "
            "io.StringIO to study these characters"
        )


def _of_string(name: str, text: str) -> Iterator[Piece]:
    return _of_blocks(name, (text[start : start + _BLOCK] for start in range(0, len(text), _BLOCK)))


def _of_blocks(name: str, blocks: Iterable[str]) -> Iterator[Piece]:
    """Yields one document. One of nothing but white space is none."""
    opens = True
    blank = ""
    for block in blocks:
        require(not re.search("[\ud800-\udfff]", block), f"{name} holds half of a character (a lone surrogate)")
        if opens and not block.strip() and len(blank) < MAX_CHARACTERS:
            blank += block
        else:
            yield Piece(printable(name), blank + block, opens)
            opens = False
            blank = ""
