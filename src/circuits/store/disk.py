"""Reading JSON files, and writing files so that a failure or a kill leaves the old file intact.

The content goes into a hidden temporary file in the target's folder, which is then renamed to the target. Errors of
the operating system become a `CircuitsError` of one line.
"""

from __future__ import annotations

import errno
import json
import os
import platform
import re
import shutil
import stat
import time
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from circuits.errors import CircuitsError, require

if TYPE_CHECKING:
    import pandas as pd

PathLike = str | os.PathLike[str]

_BYTES_PER_MB = 10**6
# Seconds. A process on another host cannot be looked up, so its temporary file counts as abandoned after a day.
_OTHER_HOST_TIMEOUT = 24 * 60 * 60
_TEMPORARY_NAME = re.compile(r"\.[0-9a-f]{32}\.(?P<host>[0-9a-f]{8})\.(?P<pid>[0-9]{1,9})\.part")
# A spreadsheet runs a cell that starts with one of these as a formula.
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def read_json(path: PathLike, limit_mb: int = 50) -> dict[str, Any]:
    """Read a file that holds one JSON object, such as a config or a stored result.

    Users' data sets are read by `probe/tasks/files` instead.
    """
    text = _read_text(path, limit_mb)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CircuitsError(f"{path} is not valid JSON: {error}") from error
    require(isinstance(content, dict), f"{path} must hold one JSON object")
    return content


def _read_text(path: PathLike, limit_mb: int) -> str:
    """Read UTF-8 text of limited size. A pipe has no size to look up, so the limit is also checked while reading."""
    too_large = f"{path} is larger than the limit of {limit_mb:,} MB"
    if os.path.isfile(path):
        require(os.path.getsize(path) <= limit_mb * _BYTES_PER_MB, too_large)
    chunks = []
    try:
        with open(path, encoding="utf-8-sig") as file:
            while chunk := file.read(_BYTES_PER_MB):
                chunks.append(chunk)
                require(len(chunks) <= limit_mb, too_large)
    except OSError as error:
        raise CircuitsError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise CircuitsError(f"{path} is not UTF-8 text: save it as UTF-8") from error
    return "".join(chunks)


def check_writable(path: PathLike) -> None:
    """Refuse an output file that cannot be written, before any time is spent on its content."""
    path = Path(path)
    require(not path.is_dir(), f"cannot write {path}: it is a folder")
    require(path.parent.is_dir(), f"cannot write {path}: there is no folder {path.parent}")
    require(not path.exists() or path.is_file(), f"cannot write {path}: it is not a regular file")
    require_not_read_only(path)
    try:
        with _temporary_file(path.resolve().parent):
            pass
    except OSError as error:
        raise CircuitsError(f"cannot write {path}: {error.strerror}") from error


def require_not_read_only(path: Path) -> None:
    """Refuse a read-only file. The system would not: a rename replaces it, and root may write to anything."""
    if path.is_file():
        has_write_bit = path.stat().st_mode & (stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH)
        require(has_write_bit and os.access(path, os.W_OK), f"cannot write {path}: it is read-only")


def require_free_space(folder: Path, n_bytes: int) -> None:
    """Refuse a run whose files would not fit on the folder's disk. This reserves nothing, and does not see quotas."""
    usage = shutil.disk_usage(folder)
    reports_no_sizes = usage.total == 0  # As some mounted cloud storage does.
    require(
        reports_no_sizes or usage.free >= n_bytes,
        f"{folder} has no room for the {n_bytes / _BYTES_PER_MB:.1f} MB of this run: {os.strerror(errno.ENOSPC)}",
    )


def make_folder(path: PathLike) -> Path:
    """Make a folder and its parents if they are missing, and check that files can be written in it."""
    path = Path(path)
    try:
        path.mkdir(parents=True, exist_ok=True)
        with _temporary_file(path):
            return path
    except OSError as error:
        raise CircuitsError(f"cannot make the folder {path}, or write in it: {error.strerror}") from error


def write(path: PathLike, content: str | bytes) -> None:
    """Write a file atomically: after a kill it is the old one or the new one. A replaced file keeps its mode."""
    check_writable(path)
    target = Path(path).resolve()
    if isinstance(content, str):
        content = content.encode(errors="backslashreplace")
    try:
        with _temporary_file(target.parent) as temporary:
            with open(temporary, "wb") as file:
                if target.exists():
                    shutil.copymode(target, temporary)
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(target)
    except OSError as error:
        raise CircuitsError(f"cannot write {path}: {error.strerror}") from error


def write_json(path: PathLike, content: dict[str, Any]) -> None:
    """Write indented, strict JSON atomically. The content must hold no NaN or infinity."""
    write(path, json.dumps(content, indent=1, allow_nan=False) + "\n")


def write_csv(path: PathLike, frame: pd.DataFrame) -> None:
    """Write a table atomically, with tabs if the name ends in .tsv and otherwise with commas.

    Text that starts like a spreadsheet's formula, such as the token "=", is written with an apostrophe before it.
    """
    separator = "\t" if Path(path).suffix.lower() == ".tsv" else ","
    # A line break in a cell is sure to be quoted only if it is part of `lineterminator`. "\r\n" covers both kinds.
    write(path, frame.map(_escape_formula).to_csv(index=False, sep=separator, lineterminator="\r\n"))


def _escape_formula(cell: object) -> object:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    if isinstance(cell, str) and cell.startswith(_FORMULA_PREFIXES):
        return f"'{cell}"
    return cell


@contextmanager
def _temporary_file(folder: Path) -> Iterator[Path]:
    """Yield a new empty file in the folder, and remove it afterwards unless it was renamed.

    Its name holds the host and the process, so that a later call can remove the files that a killed process left.
    """
    for leftover in folder.glob(".*.part"):
        if _is_abandoned(leftover):
            with suppress(OSError):  # It is another user's, or another process removed it first.
                leftover.unlink()
    temporary = folder / f".{uuid.uuid4().hex}.{_host_id()}.{os.getpid()}.part"
    temporary.touch()
    try:
        yield temporary
    finally:
        temporary.unlink(missing_ok=True)


def _is_abandoned(path: Path) -> bool:
    """Return whether `_temporary_file` made this file, in a process that has since ended."""
    name = _TEMPORARY_NAME.fullmatch(path.name)
    if name is None:
        return False
    if name["host"] == _host_id():
        return not psutil.pid_exists(int(name["pid"]))
    try:
        return time.time() - path.stat().st_mtime > _OTHER_HOST_TIMEOUT
    except FileNotFoundError:
        return False


def _host_id() -> str:
    """Return eight hexadecimal digits that stand for this machine's name."""
    return f"{zlib.crc32(platform.node().encode()):08x}"
