"""Reading users' files, and writing ours so that a failure leaves the old one whole."""

from __future__ import annotations

import io
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from circuits.errors import CircuitsError, require

if TYPE_CHECKING:
    import pandas as pd

PathLike = str | os.PathLike[str]


def read_parts(path: PathLike, size: int, lines: bool = False) -> Iterator[str]:
    """Of at most `size` characters. With `lines`, each also ends where a line does."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            yield from parts_of(file, str(path), size, lines)
    except OSError as error:
        raise CircuitsError(f"cannot read {path}: {error.strerror}") from error


def parts_of(file: io.TextIOBase, name: str, size: int, lines: bool = False) -> Iterator[str]:
    refusal = f"{name} is not UTF-8 text: save it as UTF-8"
    try:
        while part := file.readline(size) if lines else file.read(size):
            require("\0" not in part, refusal)
            yield part
    except UnicodeDecodeError as error:
        raise CircuitsError(refusal) from error


def read_text(path: PathLike, limit_mb: int) -> str:
    limit, too_large = limit_mb * 10**6, f"{path} is larger than the limit of {limit_mb:,} MB"
    require(not os.path.isfile(path) or os.path.getsize(path) <= limit, too_large)
    parts = list(islice(read_parts(path, 10**6), limit_mb + 1))
    require(len(parts) <= limit_mb, too_large)
    return "".join(parts)


def read_any_json(path: PathLike, limit_mb: int) -> Any:
    text = read_text(path, limit_mb)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CircuitsError(f"{path} is not valid JSON: {error}") from error


def read_json(path: PathLike, limit_mb: int = 50) -> dict[str, Any]:
    content = read_any_json(path, limit_mb)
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
    trial = _beside(path)
    try:
        trial.touch()
        trial.unlink()
    except OSError as error:
        raise CircuitsError(f"cannot write {path}: {error.strerror}") from error


def make_folder(path: PathLike) -> Path:
    path = Path(path)
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise CircuitsError(f"cannot make the folder {path}: {error.strerror}") from error
    check_writable(path / "trial")
    return path


def write(path: PathLike, content: str | bytes) -> None:
    """Atomic: the file is the old one or the new one, even after a kill. A file that is replaced keeps its mode."""
    check_writable(path)
    target = Path(path).resolve()
    draft = _beside(target)
    try:
        with open(draft, "wb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            file.write(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise CircuitsError(f"cannot write {path}: {error.strerror}") from error
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: PathLike, content: dict[str, Any]) -> None:
    write(path, json.dumps(content, indent=1, allow_nan=False) + "\n")


def write_csv(path: PathLike, frame: pd.DataFrame) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def as_text(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell

    write(path, frame.map(as_text).to_csv(index=False, sep="\t" if Path(path).suffix.lower() == ".tsv" else ","))


def _beside(path: Path) -> Path:
    require(not path.exists() or path.is_file(), f"cannot write {path}: it is not a regular file")
    return path.with_name(f".{uuid.uuid4().hex}.part")
