"""Reads the user's text as documents, from a string, a file, a folder, a DataFrame or any iterable of those.

A document is one string, one sequence of token ids, one plain file, or one row of a data set (a CSV-like table, JSON
or Parquet). A `str` is always the text itself, and only a `Path` names a file.

`pieces` streams text of any size, in blocks that are called pieces. `read_short` returns a short text all at once.
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, groupby, islice
from pathlib import Path
from typing import IO, Any, NamedTuple

from circuits.errors import CircuitsError, require, warn
from circuits.probe.tasks.files import (
    cell_to_text,
    cells,
    records,
    sources,
    table_or_text,
    tables,
    text_column,
    token_ids,
)
from circuits.probe.tasks.files.records import Record
from circuits.results import escape_invalid_utf8
from circuits.store import outputs

TextOrFile = str | os.PathLike[str] | IO[Any]  # The text itself, a path or an open file.
TextLike = TextOrFile | Iterable[Any]  # Also token ids, a DataFrame, or an iterable of any of those or of rows.
MAX_CHARACTERS = 10**6  # Of a text that is held in memory all at once. A token id counts as one.
_PIECE_CHARACTERS = 2**16  # Few enough that little is read and tokenised past the tokens that are needed.
_PIECE_IDS = 2**14  # The same for token ids.
_SAMPLE_ROWS = 100  # So many further rows are looked at to find the text column, if the first row does not show it.
_MAX_PATH_CHARACTERS = 1024  # A longer string is not suspected of being a path.
_LIKE_A_FILE_NAME = re.compile(r"[\w~./\\:-]+\.(txt|md|csv|tsv|json|jsonl|ndjson|parquet|gz)", re.IGNORECASE)


class Piece(NamedTuple):
    """A block of one document: text, or else token ids. A document's pieces follow each other.

    A row with both, such as `text` and `input_ids`, has all of its ids in the first piece of its text.
    """

    name: str  # Of the document, such as "book.txt", "rows.csv:12" or "text 3".
    text: str
    starts_document: bool
    ids: Sequence[int] = ()


@dataclass(frozen=True)
class ShortText:
    """A text that is held in memory all at once."""

    documents: list[Piece]  # Each is a whole document.
    is_one_source: bool  # Whether they are the parts of one file, folder or table, and not the items of a list.


@dataclass
class LeftOut:
    """A running count of what was skipped: empty or unreadable rows, and a folder's unreadable files."""

    rows: int = 0
    files: int = 0
    first_row_reason: str = ""  # Why the first of those rows was skipped.
    first_file_reason: str = ""

    def add_row(self, reason: str) -> None:
        self.rows += 1
        if not self.first_row_reason:
            self.first_row_reason = reason

    def add_file(self, reason: str) -> None:
        self.files += 1
        if not self.first_file_reason:
            self.first_file_reason = reason

    def notes(self) -> tuple[str, ...]:
        """Return a note for the user on the skipped rows, and one on the skipped files, if there are any."""
        notes = []
        if self.rows:
            rows = "1 row was" if self.rows == 1 else f"{self.rows:,} rows were"
            notes.append(f"{rows} left out. The first: {self.first_row_reason}.")
        if self.files:
            files = "1 file was" if self.files == 1 else f"{self.files:,} files were"
            notes.append(f"{files} left out, wholly or from some point on. The first: {self.first_file_reason}.")
        return tuple(notes)

    def warn(self) -> None:
        for note in self.notes():
            warn(note)


def pieces(text: TextLike, column: str | None = None, left_out: LeftOut | None = None) -> Iterator[Piece]:
    """Return the pieces of a text's documents, which are read only as they are asked for.

    The first piece is read at once, so that an empty text or a bad file is refused by this call. `column` names the
    text column of a data set. What is skipped is counted in `left_out` as the reading goes on.
    """
    require(column is None or isinstance(column, str), f"column must be a name, not {column!r}")
    if isinstance(text, str):
        _require_not_a_path(text, in_list=False)
    reader = _TextReader(column, LeftOut() if left_out is None else left_out)
    return _require_first_piece(reader.read(text, name="text"), "the text is empty")


def by_document(all_pieces: Iterable[Piece]) -> Iterator[tuple[Piece, Iterator[Piece]]]:
    """Yield each document's first piece, and all of its pieces. Those are read only as they are asked for."""
    n_documents = 0

    def document_number(piece: Piece) -> int:
        nonlocal n_documents
        if piece.starts_document:
            n_documents += 1
        return n_documents

    for _, document in groupby(all_pieces, document_number):
        first_piece = next(document)
        yield first_piece, chain([first_piece], document)  # noqa: B031


def merged(all_pieces: Iterable[Piece]) -> list[Piece]:
    """Return one piece for each whole document."""
    documents = []
    for first_piece, document in by_document(all_pieces):
        parts = list(document)
        text = "".join(part.text for part in parts)
        documents.append(first_piece._replace(text=text, ids=[token for part in parts for token in part.ids]))
    return documents


def pieces_of_numbers(name: str, blocks: Iterable[str]) -> Iterator[Piece]:
    """Yield the pieces of token ids that are written out, with a document on each line."""
    n_pieces = 0
    n_ids = 0
    for number, line in enumerate(_lines_of_blocks(name, blocks), start=1):
        line_name = escape_invalid_utf8(f"{name}:{number}")
        ids = token_ids.parse(line_name, line)
        is_first = True
        while block := list(islice(ids, _PIECE_IDS)):
            yield Piece(line_name, "", is_first, block)
            is_first = False
            n_pieces += 1
            n_ids += len(block)
    require(
        n_pieces == 1 or n_ids > n_pieces,
        f"{name} has one id on each line, and a line is a document: put spaces between the ids of one",
    )


def check_files(paths: Iterable[Path], column: str | None = None) -> None:
    """Read the start of each file, to refuse a bad one early. A pipe is skipped, since it can be read only once."""
    for path in paths:
        if path.is_file() or path.is_dir() or not path.exists():
            pieces(path, column)


def read_short(text: TextLike, column: str | None = None, left_out: LeftOut | None = None) -> ShortText:
    """Return all documents of a text, which may have up to `MAX_CHARACTERS` together."""
    all_pieces = []
    size = 0
    for piece in pieces(text, column, left_out):
        size += len(piece.text or piece.ids)
        unit = "characters" if piece.text else "token ids"
        require(size <= MAX_CHARACTERS, f"the text is longer than the limit of {MAX_CHARACTERS:,} {unit}")
        all_pieces.append(piece)
    return ShortText(merged(all_pieces), is_one_source=sources.is_file(text) or records.is_frame(text))


def read_short_in_default_column(text: TextLike, left_out: LeftOut | None = None) -> ShortText:
    """Return all documents of a text, for a caller that has no `column` argument, and warn of any skipped.

    If the text column is not found, the error advises renaming it, since the user cannot pass its name.
    """
    if left_out is None:
        left_out = LeftOut()
    try:
        short_text = read_short(text, column=None, left_out=left_out)
    except text_column.NoTextColumn as error:
        raise CircuitsError(f"{error.problem}: call the one to read `text`") from error
    left_out.warn()
    return short_text


@dataclass(frozen=True)
class _TextReader:
    """Turns each kind of input into pieces, recursing into folders and lists."""

    column: str | None  # The user's name for the text column.
    left_out: LeftOut
    in_folder: bool = False  # In a folder, a row that cannot be read is counted and skipped. Elsewhere it is an error.

    def read(self, data: Any, name: str) -> Iterator[Piece]:
        """Return the pieces of any input. `name` is what to call it, unless it is a file with a name of its own."""
        if isinstance(data, str):
            return _pieces_of_string(name, data)
        if isinstance(data, os.PathLike) and Path(data).expanduser().is_dir():
            return self._read_folder(Path(data).expanduser())
        if sources.is_file(data):
            is_empty = isinstance(data, os.PathLike) and os.path.isfile(data) and os.path.getsize(data) == 0
            problem = "is empty" if is_empty else "holds no text"
            return _require_first_piece(self._read_file(data), f"{sources.name_of(data)} {problem}")
        if token_ids.is_sequence(data):
            return _pieces_of_ids(name, data)
        if hasattr(data, "to_frame"):  # A Series, which is one column of a DataFrame.
            data = data.to_frame(self.column or text_column.DEFAULT_COLUMN)
        is_iterable = isinstance(data, Iterable) and not isinstance(data, bytes) and getattr(data, "ndim", 1) > 0
        require(
            records.is_frame(data) or is_iterable,
            f"{name} is a value of type {type(data).__name__}, which is not text or a list of token ids",
        )
        token_ids.require_at_most_two_axes(data)
        # The layout tells `records` how to recognise a row of texts. Pandas may have read "1984" as a number.
        layout = replace(text_column.layout(self.column), numbers_as_text=True)
        return self._read_rows(records.read(data, layout), name, from_file=False)

    def _read_file(self, path_or_file: Any) -> Iterator[Piece]:
        with sources.open_source(path_or_file) as source:
            # In a folder, a table of numbers is more likely some other data.
            if not self.in_folder and self.column is None and table_or_text.is_table_of_ids(source):
                yield from pieces_of_numbers(source.name, source.read_blocks(_PIECE_CHARACTERS))
            elif table_or_text.has_rows(source, self.column, in_folder=self.in_folder):  # A data set, not plain text.
                rows = records.read_source(source, text_column.layout(self.column))
                yield from self._read_rows(rows, source.name, from_file=True)
            else:
                yield from _pieces_of_blocks(source.name, source.read_blocks(_PIECE_CHARACTERS))

    def _read_folder(self, folder: Path) -> Iterator[Piece]:
        """Yield the pieces of a folder's files. Unreadable files are skipped, unless no file gives any text."""
        reader = replace(self, in_folder=True)
        has_text = False
        first_error = None
        for path in _files_below(folder):
            try:
                for piece in reader._read_file(path):
                    has_text = True
                    yield piece
            except CircuitsError as error:
                if first_error is None:
                    first_error = error
                self.left_out.add_file(str(error).replace(f"{folder}{os.sep}", ""))
        if has_text:
            return
        if first_error is None:
            raise CircuitsError(f"{folder} holds no text")
        if isinstance(first_error, text_column.NoTextColumn):
            raise first_error
        raise CircuitsError(f"{folder} holds no text that can be read: {first_error}")

    def _read_rows(self, rows: Iterator[Record], source_name: str, *, from_file: bool) -> Iterator[Piece]:
        """Yield the pieces of each row of a data set, or of each item of a list.

        A row that is a dict gives the cell in its text column, which is chosen at the first such row. An item of a
        list in memory may be any input, such as a path, an open file or another list. A row's `problem`, if it has
        one, says why it could not be read.
        """
        column_name = None
        while True:
            row = next(rows, None)  # This is no `for` loop, since `rows` is replaced after a look ahead.
            if row is None:
                return
            document_name = f"{source_name}:{row.number}" if from_file else f"{source_name} {row.number}"
            if isinstance(row.value, Mapping) and not row.problem:
                if column_name is None:
                    column_name, rows = self._choose_column(row, rows, source_name if from_file else "the table")
                yield from self._read_row(row, column_name, document_name, source_name)
            elif from_file or cells.is_empty(row.value) or cells.is_conversation(row.value):
                yield from self._read_row(row, None, document_name, source_name)
            else:
                if isinstance(row.value, str):
                    _require_not_a_path(row.value, in_list=True)
                yield from self.read(row.value, document_name)

    def _choose_column(
        self, first_row: Record, later_rows: Iterator[Record], source_name: str
    ) -> tuple[str, Iterator[Record]]:
        """Return the text column's name, and the later rows again, including those that were read to choose it."""
        rows_ahead: list[Record] = []
        if not text_column.is_in_row(first_row.value, self.column):
            rows_ahead = list(islice(later_rows, _SAMPLE_ROWS))
        sample = [row.value for row in (first_row, *rows_ahead) if isinstance(row.value, Mapping) and row.value]
        return text_column.choose(sample, self.column, source_name), chain(rows_ahead, later_rows)

    def _read_row(self, row: Record, column_name: str | None, document_name: str, source_name: str) -> Iterator[Piece]:
        """Yield the pieces of one row, or count it as left out. Without `column_name`, the row is its own cell."""
        # Notes are shown in pages that may be shared, so they name no folder.
        location = f"row {row.number} of {os.path.basename(source_name)}"
        try:
            if row.problem:
                raise CircuitsError(row.problem)
            cell_pieces = self._pieces_of_row(row, column_name)
        except CircuitsError as error:
            if not self.in_folder:
                unit = "line" if "JSON" in str(error) else "row"
                raise CircuitsError(f"{unit} {row.number} of {source_name}: {error}") from error
            self.left_out.add_row(f"{location}: {error}")
            return
        if not cell_pieces:
            self.left_out.add_row(f"{location} has no text")
        for piece in cell_pieces:
            yield piece._replace(name=escape_invalid_utf8(document_name))

    def _pieces_of_row(self, row: Record, column_name: str | None) -> list[Piece]:
        """Return the pieces of a row's cell. They are called "it", so that an error reads "row 3 of a.csv: it ..."."""
        cell = row.value if column_name is None else text_column.get_cell(row.value, column_name)
        is_id_column = column_name is not None and text_column.is_named_like_ids(column_name)
        # In a folder, a list of numbers that nothing calls ids is more likely some other data.
        may_be_ids = is_id_column or self.column is not None or not self.in_folder
        is_list_of_ids = may_be_ids and (token_ids.is_sequence(cell) or token_ids.is_batch(cell))
        if is_list_of_ids or (is_id_column and token_ids.is_written_out(cell)):
            mask = None if column_name is None else text_column.attention_mask(row.value, column_name)
            return [Piece("it", "", True, ids) for ids in token_ids.documents_of_cell("it", cell, mask) if ids]

        text_pieces = list(_pieces_of_string("it", cell_to_text.document_text(cell, from_table=row.from_table)))
        if text_pieces and column_name is not None and self.column is None:
            text_pieces[0] = text_pieces[0]._replace(ids=_ids_beside_text(row.value))
        return text_pieces


def _ids_beside_text(row: Mapping[Any, Any]) -> list[int]:
    """Return the token ids that a row has as well as its text, if they are one valid document, and otherwise none."""
    with suppress(CircuitsError):  # A model with a tokenizer does not need them.
        if name := text_column.id_column(row):
            documents = token_ids.documents_of_cell(name, row[name], text_column.attention_mask(row, name))
            if len(documents) == 1:
                return documents[0]
    return []


def _files_below(folder: Path) -> Iterator[Path]:
    """Yield the files below a folder by name, except hidden ones, Python's caches and this package's own outputs."""
    for parent, subfolders, file_names in os.walk(folder):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith(".") and name != "__pycache__")
        for name in sorted(file_names):
            path = Path(parent, name)
            if not name.startswith(".") and path.is_file() and not outputs.is_written_by_package(path):
                yield path


def _require_first_piece(unread_pieces: Iterator[Piece], message: str) -> Iterator[Piece]:
    """Read the first piece now, raise an error with this message if there is none, and return all the pieces."""
    first_piece = next(unread_pieces, None)
    if first_piece is None:
        raise CircuitsError(message)
    return chain([first_piece], unread_pieces)


def _require_not_a_path(text: str, *, in_list: bool) -> None:
    """Refuse a string that was surely meant as a path, since it would be studied as text.

    A string on its own is refused if such a file exists, or if it reads like "book.txt". In a list of strings, a bare
    word such as "data" is text, so the file must exist and the string must have a dot or a slash next to a letter.
    """
    sign_of_path = r"\w[./\\]|[./\\]\w" if in_list else r"\w"
    if len(text) > _MAX_PATH_CHARACTERS or not re.search(sign_of_path, text):
        return
    if os.path.exists(os.path.expanduser(text)) or (not in_list and _LIKE_A_FILE_NAME.fullmatch(text)):
        raise CircuitsError(
            f"{text[:80]!r} names a file, and a string is the text itself: pass a pathlib.Path to read the file, or an "
            "io.StringIO to study these characters"
        )


def _pieces_of_ids(name: str, ids: Any) -> Iterator[Piece]:
    """Yield a sequence of ids in blocks, so that a huge range or a memory-mapped array is never copied whole."""
    by_position = getattr(ids, "iloc", ids)  # A Series is otherwise indexed by its labels.
    start = 0
    while block := token_ids.checked(name, by_position[start : start + _PIECE_IDS]):
        yield Piece(name, "", start == 0, block)
        start += _PIECE_IDS


def _lines_of_blocks(name: str, blocks: Iterable[str]) -> Iterator[str]:
    """Yield the lines of a text that comes in blocks. A line may be as long as a table's cell."""
    parts: list[str] = []
    line_length = 0
    for block in blocks:
        *line_ends, rest = block.split("\n")
        for line_end in line_ends:
            yield "".join([*parts, line_end])
            parts = []
            line_length = 0
        parts.append(rest)
        line_length += len(rest)
        limit = tables.MAX_CELL_CHARACTERS
        require(line_length <= limit, f"a line of {name} is longer than the limit of {limit:,} characters")
    yield "".join(parts)


def _pieces_of_string(name: str, text: str) -> Iterator[Piece]:
    blocks = (text[start : start + _PIECE_CHARACTERS] for start in range(0, len(text), _PIECE_CHARACTERS))
    return _pieces_of_blocks(name, blocks)


def _pieces_of_blocks(name: str, blocks: Iterable[str]) -> Iterator[Piece]:
    """Yield the blocks of one document as pieces, or nothing if it is only white space.

    So white space at the start is held back until some text follows, or until there are `MAX_CHARACTERS` of it.
    """
    is_first = True
    leading_space = ""
    for block in blocks:
        require(not cells.LONE_SURROGATE.search(block), f"{name} holds half of a character (a lone surrogate)")
        if is_first and not block.strip() and len(leading_space) < MAX_CHARACTERS:
            leading_space += block
        else:
            yield Piece(escape_invalid_utf8(name), leading_space + block, starts_document=is_first)
            is_first = False
            leading_space = ""
