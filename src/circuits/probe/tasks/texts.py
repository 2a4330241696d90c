"""Users' text, wherever they keep it, as a stream of pieces. A `str` is always the text itself, and a `Path` a file."""

import io
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from circuits.errors import CircuitsError, CircuitsWarning, require
from circuits.probe.tasks import tables, text_tables
from circuits.results import printable
from circuits.store import files

Whole = str | os.PathLike[str]
Text = Whole | Iterable[Any]
MAX_CHARACTERS = 10**6  # Of a text that is held whole.
_BLOCK, _LONGEST_NAME = 2**16, 1024


class Piece(NamedTuple):
    """A stretch of the document `name`, which it `opens` or continues."""

    name: str
    text: str
    opens: bool


def pieces(text: Text, column: str | None = None) -> Iterator[Piece]:
    """Each string, plain file or row is one document. Those of nothing but white space are left out."""
    require(column is None or isinstance(column, str), f"column must be a name, not {column!r}")
    found = _pieces(text, "text", text_tables.Column(column, "the table"))
    require(first := next(found, None), "the text is empty")
    return chain(filter(None, [first]), found)


def check_files(paths: Iterable[Path], column: str | None = None) -> None:
    """Refuses a bad file by its start, before any time is spent. A pipe can be read only once."""
    for path in paths:
        if path.is_file() or path.is_dir() or not path.exists():
            pieces(path, column)


def documents(text: Whole, column: str | None = None) -> list[str]:
    """Held whole. A file that is named like a table, and has no text column, is read as it is, unless one was named."""
    require(isinstance(text, str | os.PathLike), f"text must be the text itself or a Path, not a {type(text).__name__}")
    try:
        return _held(pieces(text, column))
    except text_tables.NoTextColumn:
        if column is not None:
            raise
        warnings.warn(f"{text} has no column named text, so all of it is read as text", CircuitsWarning, stacklevel=3)
        return _held(_document(str(text), files.read_parts(text, _BLOCK)))


def whole(text: Whole) -> str:
    return "\n\n".join(documents(text))


def _held(stream: Iterable[Piece]) -> list[str]:
    held: list[str] = []
    total = 0
    for piece in stream:
        total += len(piece.text)
        require(total <= MAX_CHARACTERS, f"the text is longer than the limit of {MAX_CHARACTERS:,} characters")
        held.append(piece.text if piece.opens else held.pop() + piece.text)
    return held


def _pieces(source: Any, name: str, column: text_tables.Column) -> Iterator[Piece]:
    if isinstance(source, os.PathLike):
        path = Path(source)
        stream = (_folder if path.is_dir() else _file)(path, column.wanted)
        require(first := next(stream, None), f"{path} {'is empty' if path.stat().st_size == 0 else 'holds no text'}")
        yield from chain(filter(None, [first]), stream)
    elif isinstance(source, io.TextIOBase):
        parts = files.parts_of(source, name := str(getattr(source, "name", name)), _BLOCK)
        yield from _document(name, chain([next(parts, "").removeprefix("\ufeff")], parts))
    elif hasattr(source, "columns") and hasattr(source, "itertuples"):
        if (found := text_tables.text_column(source.columns, column.wanted)) is None:
            raise text_tables.NoTextColumn("the table", source.columns, column.wanted)
        yield from _pieces(source[column.take(found, source.columns)].dropna().astype(str), name, column)
    elif isinstance(source, Iterable) and not isinstance(source, str | bytes | Mapping):
        for number, item in enumerate(source.dropna() if hasattr(source, "dropna") else source, 1):
            yield from _pieces(item, f"{name} {number}", column)
    else:
        if isinstance(source, str) and len(source) < _LONGEST_NAME and re.search(r"[./\\]\w", source):
            _warn_of_a_name(source)
        for own in text_tables.texts_in(source, "the text" if name == "text" else name, column):
            yield from _string(name, own)


def _warn_of_a_name(text: str) -> None:
    if os.path.exists(text):
        message = "a string that names a file is read as text itself: to read the file, pass a pathlib.Path"
        warnings.warn(message, CircuitsWarning, stacklevel=2)


def _string(name: str, text: str) -> Iterator[Piece]:
    return _document(name, (text[start : start + _BLOCK] for start in range(0, len(text), _BLOCK)))


def _document(name: str, blocks: Iterable[str]) -> Iterator[Piece]:
    opens = True
    for block in blocks:
        require(not re.search("[\ud800-\udfff]", block), f"{name} holds half of a character (a lone surrogate)")
        if block.strip() or not opens:
            yield Piece(printable(name), block, opens)
            opens = False


def _file(path: Path, column: str | None) -> Iterator[Piece]:
    if path.suffix.lower() not in tables.SUFFIXES + text_tables.JSON:
        return _document(str(path), files.read_parts(path, _BLOCK))
    return (piece for number, text in text_tables.rows(path, column) for piece in _string(f"{path}:{number}", text))


def _folder(folder: Path, column: str | None) -> Iterator[Piece]:
    """Every file below it, by name, except hidden ones and Python's caches."""
    refusals, read = list[CircuitsError](), False
    try:
        for parent, folders, names in os.walk(folder):
            folders[:] = sorted(name for name in folders if not name.startswith(".") and name != "__pycache__")
            for path in (Path(parent, name) for name in sorted(names) if not name.startswith(".")):
                try:
                    for piece in _file(path, column) if path.is_file() else ():
                        read = True
                        yield piece
                except CircuitsError as error:
                    refusals.append(error)
        if refusals and not read:
            raise CircuitsError(f"{folder} holds no text that can be read: {refusals[0]}")
    finally:
        if refusals and read:
            count = f"{len(refusals):,} file{'s' * (len(refusals) > 1)} in {folder}"
            warnings.warn(f"skipped what cannot be read of {count}: {refusals[0]}", CircuitsWarning, stacklevel=2)
