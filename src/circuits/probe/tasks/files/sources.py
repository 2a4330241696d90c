"""Opens a path, an open file or a pipe as a `Source`: a stream of decompressed bytes that is read once.

Compression is recognised by a file's first bytes, whatever its name. Pickles, workbooks, zip archives, and NumPy's
and Arrow's files are refused, each with advice.
"""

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

_PEEK_BYTES = 2**16  # So much of a file's start is looked at to recognise its format.


def _open_zstandard(stream: Any) -> Any:
    import pyarrow

    return pyarrow.CompressedInputStream(stream, "zstd")


# Each decompressor, under a regular expression for the magic bytes that start its files.
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9]1AY&SY": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"\x28\xb5\x2f\xfd": _open_zstandard,
}
_COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst")
_PICKLE_SUFFIXES = (".pt", ".pth", ".pkl", ".pickle", ".joblib")
_WORKBOOK_SUFFIXES = (".xlsx", ".xls", ".xlsm", ".ods", ".numbers")
_ARROW_SUFFIXES = (".arrow", ".feather")
# A plain pickle, or the zip archive around data.pkl that `torch.save` writes.
_PICKLE_MAGIC = re.compile(rb"\x80[\x02-\x05]|PK\x03\x04.{26}[^\x00]{1,255}?/data\.pkl", re.DOTALL)
_ZIP_MAGIC = b"PK\x03\x04"
_NUMPY_MAGIC = b"\x93NUMPY"
_PARQUET_MAGIC = b"PAR1\x15"


@dataclass
class Source:
    """A file or a pipe that is open for reading.

    Attributes:
        name: What messages call it, which is its path if it has one.
        suffix: The format's suffix in lower case, ignoring that of a compression: ".csv" for "a.CSV.gz". It is ""
            if there is none, as for a pipe.
        stream: Its bytes, decompressed.
        size: In bytes. None unless the file was given by its path, is not compressed, and is not empty.
        seekable_file: The same bytes as a file that can seek, which Parquet needs. None for a pipe or a compressed
            file.
    """

    name: str
    suffix: str
    stream: io.BufferedReader
    size: int | None
    seekable_file: Any = None

    @cached_property
    def first_bytes(self) -> bytes:
        """The start of the stream. Looking at it does not consume it."""
        return self.stream.peek(_PEEK_BYTES)

    @property
    def first_text(self) -> str:
        """The start of the stream as text, good enough to recognise a format by."""
        return self.first_bytes.decode("utf-8-sig", errors="ignore")

    @property
    def is_parquet(self) -> bool:
        return self.first_bytes.startswith(_PARQUET_MAGIC) or self.suffix == ".parquet"

    def read_blocks(self, max_characters: int) -> Iterator[str]:
        """Yield the text in blocks of at most `max_characters`."""
        return self._read_text(lambda text: text.read(max_characters))

    def read_lines(self, max_characters: int) -> Iterator[str]:
        """Yield the text line by line. A line of more than `max_characters` comes in several parts."""
        return self._read_text(lambda text: text.readline(max_characters))

    def _read_text(self, read_next: Callable[[io.TextIOWrapper], str]) -> Iterator[str]:
        with io.TextIOWrapper(self.stream, encoding="utf-8-sig") as text:
            while chunk := read_next(text):
                if "\0" in chunk:  # UTF-16 and binary data may decode as UTF-8, but they hold zero bytes.
                    raise _not_utf8_error(self.name)
                yield chunk


def is_file(data: Any) -> bool:
    """Tell whether `data` is a `Path` or an open file.

    A `str` does not count, since only the caller knows whether it is a path or the text itself.
    """
    return isinstance(data, os.PathLike) or hasattr(data, "read")


def name_of(data: Any) -> str:
    """Return what messages call a user's data: its path, "the open file", or "the table" for data in memory."""
    if isinstance(data, str | os.PathLike):
        return os.fspath(data)
    if not is_file(data):
        return "the table"
    name = getattr(data, "name", None)
    if isinstance(name, str | os.PathLike) and os.fspath(name):
        return os.fspath(name)
    return "the open file"


@contextmanager
def open_source(path_or_file: Any) -> Iterator[Source]:
    """Open a path as a `Source`, or wrap a file that is already open, which is then left open.

    A failure to read, decompress or decode inside the block is raised as a `CircuitsError` that names the file.
    """
    name = name_of(path_or_file)
    with ExitStack() as stack:
        stack.enter_context(_reporting_read_errors(name))
        if isinstance(path_or_file, str | os.PathLike):
            file = stack.enter_context(open(os.path.expanduser(path_or_file), "rb"))
            size = os.fstat(file.fileno()).st_size or None  # A named pipe reports a size of 0.
        else:
            file = _prepare_open_file(path_or_file)
            size = None
        stream = _peekable_bytes(file)
        seekable_file = file if isinstance(file, io.BufferedIOBase) and file.seekable() else None
        for magic, decompress in _DECOMPRESSORS.items():
            if re.match(magic, stream.peek(_PEEK_BYTES)):
                stream = _peekable_bytes(decompress(stream))
                size = None
                seekable_file = None
        source = Source(name, _format_suffix(name), stream, size, seekable_file)
        _require_supported_format(source)
        yield source


def _format_suffix(name: str) -> str:
    """Return a name's last suffix that is not a compression's, in lower case, or "" if there is none."""
    for suffix in reversed(PurePath(name).suffixes):
        if suffix.lower() not in _COMPRESSED_SUFFIXES:
            return suffix.lower()
    return ""


def _prepare_open_file(file: Any) -> Any:
    """Return the object from which to read a file that the user has opened.

    The file is read from its present position. If that is its end, it was just written or read, and is rewound.
    A file in text mode that stands at its start and is plain UTF-8 is read through its binary buffer, so that it may
    also be compressed, or Parquet.
    """
    require(not getattr(file, "closed", False), f"{name_of(file)} has been closed")
    try:
        position = file.tell()
        if not file.read(1):
            position = 0
    except UnicodeDecodeError:  # It was opened in text mode, and may be compressed.
        position = 0
    except (OSError, AttributeError):  # It is a pipe, which has no position.
        return file
    file.seek(position)
    is_utf8 = str(getattr(file, "encoding", "")).lower().replace("-", "") == "utf8"
    if position == 0 and is_utf8 and getattr(file, "errors", None) == "strict":
        return getattr(file, "buffer", file)
    return file


def _require_supported_format(source: Source) -> None:
    require(
        source.suffix not in _PICKLE_SUFFIXES and not _PICKLE_MAGIC.match(source.first_bytes),
        f"{source.name} is a pickle, which could run any code: load it yourself, and pass what it holds",
    )
    require(source.suffix not in _WORKBOOK_SUFFIXES, f"{source.name} is a workbook: save its sheet as CSV")
    require(
        not source.first_bytes.startswith(_NUMPY_MAGIC),
        f"{source.name} is a NumPy array: pass what numpy.load returns, or save it as JSON",
    )
    require(not source.first_bytes.startswith(_ZIP_MAGIC), f"{source.name} is a zip archive: unpack it")
    require(
        source.suffix not in _ARROW_SUFFIXES,
        f"{source.name} is an Arrow file: load it yourself and pass its rows, or save it as Parquet",
    )


def _not_utf8_error(name: str) -> CircuitsError:
    return CircuitsError(f"{name} is not UTF-8 text: save it as UTF-8")


@contextmanager
def _reporting_read_errors(name: str) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        raise _not_utf8_error(name) from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        reason = getattr(error, "strerror", None) or one_line(error)
        raise CircuitsError(f"cannot read {name}: {reason}") from error


def _peekable_bytes(file: Any) -> io.BufferedReader:
    return io.BufferedReader(_RawBytes(file), _PEEK_BYTES)


class _RawBytes(io.RawIOBase):
    """A stream of bytes over any object with a `read` method. If that returns text, it is encoded as UTF-8.

    Closing this stream leaves the underlying file open.
    """

    def __init__(self, file: Any) -> None:
        self._file = file
        self._unread = b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        """Fill the buffer, even from a pipe that delivers little at a time, so that `peek` sees enough."""
        while len(self._unread) < len(buffer):
            chunk = self._file.read(len(buffer))
            if not chunk:
                break
            self._unread += chunk.encode(errors="surrogatepass") if isinstance(chunk, str) else bytes(chunk)
        n_bytes = min(len(buffer), len(self._unread))
        buffer[:n_bytes] = self._unread[:n_bytes]
        self._unread = self._unread[n_bytes:]
        return n_bytes
