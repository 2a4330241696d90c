"""A path, an open file or a pipe, as one kind of object: a stream that is read once, from its start, decompressed."""

import bz2
import gzip
import io
import lzma
import os
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath
from typing import Any

from circuits.errors import CircuitsError, one_line, require

_OPENING_BYTES = 2**16


def _open_zstandard(stream: Any) -> Any:
    import pyarrow

    return pyarrow.CompressedInputStream(stream, "zstd")


# Each compression, by the bytes that open its files.
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9]1AY&SY": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"\x28\xb5\x2f\xfd": _open_zstandard,
}
_COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst")
_PICKLE_SUFFIXES = (".pt", ".pth", ".pkl", ".pickle", ".joblib")
_PICKLE = re.compile(rb"\x80[\x02-\x05]|PK\x03\x04.{26}[^\x00]{1,255}?/data\.pkl", re.DOTALL)
_SPREADSHEET_SUFFIXES = (".xlsx", ".xls", ".xlsm", ".ods", ".numbers")


@dataclass
class Source:
    """An open file. `suffix` is that of its name, without any for compression; a pipe has none."""

    name: str
    suffix: str
    stream: io.BufferedReader
    size: int | None  # Known for a file on disk that is not compressed.
    seekable: Any = None  # The same bytes for a reader that must jump, if they can be had so.

    @cached_property
    def opening(self) -> bytes:
        """Its first bytes, which stay unread."""
        return self.stream.peek(_OPENING_BYTES)

    @property
    def is_parquet(self) -> bool:
        return self.opening.startswith(b"PAR1\x15") or self.suffix == ".parquet"

    def parts(self, size: int, lines: bool = False) -> Iterator[str]:
        """Yields its text in parts of at most `size` characters. With `lines`, each also ends where a line does."""
        refusal = f"{self.name} is not UTF-8 text: save it as UTF-8"
        with io.TextIOWrapper(self.stream, encoding="utf-8-sig") as text:
            while part := text.readline(size) if lines else text.read(size):
                require("\0" not in part, refusal)
                yield part


def is_file(given: Any) -> bool:
    """Whether it is a path or an open file. A string may be either text or a path, which its reader knows."""
    return isinstance(given, os.PathLike) or hasattr(given, "read")


def name_of(given: Any) -> str:
    if isinstance(given, str | os.PathLike):
        return os.fspath(given)
    name = getattr(given, "name", None) if is_file(given) else None
    if isinstance(name, str | os.PathLike) and os.fspath(name):
        return os.fspath(name)
    return "the open file" if is_file(given) else "the table"


@contextmanager
def opened(given: Any) -> Iterator[Source]:
    """Opens a path, or takes an open file and leaves it open. Failures to read inside the block become one line."""
    name = name_of(given)
    suffixes = [suffix.lower() for suffix in PurePath(name).suffixes if suffix.lower() not in _COMPRESSED_SUFFIXES]
    suffix = suffixes[-1] if suffixes else ""
    with ExitStack() as stack:
        stack.enter_context(_reporting_failures(name))
        if isinstance(given, str | os.PathLike):
            file = stack.enter_context(open(os.path.expanduser(given), "rb"))
            size = os.fstat(file.fileno()).st_size or None
        else:
            file, size = _at_its_start(given), None
        stream = _buffered(file)
        seekable = file if isinstance(file, io.BufferedIOBase) and file.seekable() else None
        for opening, decompress in _DECOMPRESSORS.items():
            if re.match(opening, stream.peek(_OPENING_BYTES)):
                stream = _buffered(decompress(stream))
                size = seekable = None
        source = Source(name, suffix, stream, size, seekable)
        _require_readable(source)
        yield source


def _at_its_start(file: Any) -> Any:
    """An open file, rewound if it was just written or read whole. One in UTF-8 that is untouched gives its bytes."""
    require(not getattr(file, "closed", False), f"{name_of(file)} has been closed")
    try:
        position = file.tell()
        if not file.read(1):
            position = 0
    except UnicodeDecodeError:  # It was opened as text, and may be compressed.
        position = 0
    except (OSError, AttributeError):  # A pipe.
        return file
    file.seek(position)
    is_utf8 = str(getattr(file, "encoding", "")).lower().replace("-", "") == "utf8"
    if position == 0 and is_utf8 and getattr(file, "errors", None) == "strict":
        return getattr(file, "buffer", file)
    return file


def _require_readable(source: Source) -> None:
    require(
        source.suffix not in _PICKLE_SUFFIXES and not _PICKLE.match(source.opening),
        f"{source.name} is a pickle, which could run any code: load it yourself, and pass what it holds",
    )
    require(source.suffix not in _SPREADSHEET_SUFFIXES, f"{source.name} is a workbook: save its sheet as CSV")
    require(not source.opening.startswith(b"PK\x03\x04"), f"{source.name} is a zip archive: unpack it")
    require(
        source.suffix not in (".arrow", ".feather"),
        f"{source.name} is an Arrow file: load it yourself and pass its rows, or save it as Parquet",
    )


@contextmanager
def _reporting_failures(name: str) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        raise CircuitsError(f"{name} is not UTF-8 text: save it as UTF-8") from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise CircuitsError(f"cannot read {name}: {getattr(error, 'strerror', None) or one_line(error)}") from error


def _buffered(file: Any) -> io.BufferedReader:
    return io.BufferedReader(_Bytes(file), _OPENING_BYTES)


class _Bytes(io.RawIOBase):
    """Anything with a `read` method, as bytes. Text becomes UTF-8. Closing it leaves the caller's file open."""

    def __init__(self, file: Any) -> None:
        self._file, self._unread = file, b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while len(self._unread) < len(buffer) and (part := self._file.read(len(buffer))):
            self._unread += part.encode(errors="surrogatepass") if isinstance(part, str) else bytes(part)
        taken, self._unread = self._unread[: len(buffer)], self._unread[len(buffer) :]
        buffer[: len(taken)] = taken
        return len(taken)
