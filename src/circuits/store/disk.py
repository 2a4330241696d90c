"""Reading JSON objects, and writing files so that a failure leaves the old one whole."""

from __future__ import annotations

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
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from circuits.errors import CircuitsError, require

if TYPE_CHECKING:
    import pandas as pd

PathLike = str | os.PathLike[str]
_SECONDS_IN_A_DAY = 24 * 60 * 60


def _read_text(path: PathLike, limit_mb: int) -> str:
    limit, too_large = limit_mb * 10**6, f"{path} is larger than the limit of {limit_mb:,} MB"
    require(not os.path.isfile(path) or os.path.getsize(path) <= limit, too_large)
    try:
        with open(path, encoding="utf-8-sig") as file:
            parts = list(islice(iter(lambda: file.read(10**6), ""), limit_mb + 1))
    except OSError as error:
        raise CircuitsError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise CircuitsError(f"{path} is not UTF-8 text: save it as UTF-8") from error
    require(len(parts) <= limit_mb, too_large)
    return "".join(parts)


def read_json(path: PathLike, limit_mb: int = 50) -> dict[str, Any]:
    """One JSON object, such as a config or a stored result. Users' data is read through `probe/tasks/files`."""
    text = _read_text(path, limit_mb)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CircuitsError(f"{path} is not valid JSON: {error}") from error
    require(isinstance(content, dict), f"{path} must hold one JSON object")
    return content


def read_stored(path: PathLike, name: str, version: int) -> dict[str, Any]:
    """A JSON file of ours, in the format `name` up to `version`."""
    content = read_json(path)
    require(content.get("format") == name, f"{path} is not in the format {name!r}")
    require_version(content, path, version)
    return content


def require_version(content: dict[str, Any], path: PathLike, version: int) -> None:
    found = content.get("version")
    require(
        isinstance(found, int) and 1 <= found <= version,
        f"{path} has format version {found!r}, and this release reads up to {version}: upgrade induction-circuits",
    )


def check_writable(path: PathLike) -> None:
    """Refuses an output file before any time is spent on its content."""
    path = Path(path)
    require(not path.is_dir(), f"cannot write {path}: it is a folder")
    require(path.parent.is_dir(), f"cannot write {path}: there is no folder {path.parent}")
    require(not path.exists() or path.is_file(), f"cannot write {path}: it is not a regular file")
    require_not_read_only(path)
    try:
        with _draft(path.resolve().parent):
            pass
    except OSError as error:
        raise CircuitsError(f"cannot write {path}: {error.strerror}") from error


def require_not_read_only(path: Path) -> None:
    """Refuses a read-only file. A rename would replace it all the same, and root may write to anything."""
    if path.is_file():
        has_write_bit = path.stat().st_mode & (stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH)
        require(has_write_bit and os.access(path, os.W_OK), f"cannot write {path}: it is read-only")


def make_folder(path: PathLike) -> Path:
    path = Path(path)
    try:
        path.mkdir(parents=True, exist_ok=True)
        with _draft(path):
            return path
    except OSError as error:
        raise CircuitsError(f"cannot make the folder {path}, or write in it: {error.strerror}") from error


def write(path: PathLike, content: str | bytes) -> None:
    """Writes a file atomically: after a kill it is the old one or the new one. A replaced file keeps its mode."""
    check_writable(path)
    target = Path(path).resolve()
    try:
        with _draft(target.parent) as draft:
            with open(draft, "wb") as file:
                if target.exists():
                    shutil.copymode(target, draft)
                file.write(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
    except OSError as error:
        raise CircuitsError(f"cannot write {path}: {error.strerror}") from error


def write_json(path: PathLike, content: dict[str, Any]) -> None:
    write(path, json.dumps(content, indent=1, allow_nan=False) + "\n")


def write_csv(path: PathLike, frame: pd.DataFrame) -> None:
    """Writes a table. Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def as_text(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell

    separator = "\t" if Path(path).suffix.lower() == ".tsv" else ","
    # Python's writer quotes a cell for the characters of the line ending, so a cell with "\r" needs both in it.
    write(path, frame.map(as_text).to_csv(index=False, sep=separator, lineterminator="\r\n"))


@contextmanager
def _draft(folder: Path) -> Iterator[Path]:
    """Yields a new empty file in the folder, and removes it afterwards unless it was renamed.

    Its name holds the host and the process, so that a later run can remove the drafts that a killed one left.
    """
    for old in folder.glob(".*.part"):
        if _was_abandoned(old):
            with suppress(OSError):  # Another user's, or another process was quicker.
                old.unlink()
    draft = folder / f".{uuid.uuid4().hex}.{_host()}.{os.getpid()}.part"
    draft.touch()
    try:
        yield draft
    finally:
        draft.unlink(missing_ok=True)


def _was_abandoned(draft: Path) -> bool:
    """Whether this is a draft of ours whose writer is gone. One from another host gets a day to finish."""
    match = re.fullmatch(r"\.[0-9a-f]{32}(?:\.([0-9a-f]{8})\.([0-9]{1,9}))?\.part", draft.name)
    if not match:
        return False
    host, process = match.groups()
    if host is None:
        return True
    if host == _host():
        return not psutil.pid_exists(int(process))
    with suppress(FileNotFoundError):
        return time.time() - draft.stat().st_mtime > _SECONDS_IN_A_DAY
    return False


def _host() -> str:
    return f"{zlib.crc32(platform.node().encode()):08x}"
