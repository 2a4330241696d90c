"""Replacing several files of a folder at once: after a kill, all are the old ones or all the new.

The new files are written into a draft inside the folder. One rename makes that draft count. Its files are then
moved into place, and whoever opens the folder next finishes the moving if it was cut short.
"""

import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from circuits.errors import CircuitsError
from circuits.store import disk

_DRAFT, _READY, _STALE = ".circuits-draft", ".circuits-next", ".stale.json"


@contextmanager
def replacing(folder: Path, stale: Iterable[Path] = ()) -> Iterator[Path]:
    """Yields the folder to write into. The `stale` files and folders go when the new ones come."""
    finish(folder)
    shutil.rmtree(draft := folder / _DRAFT, ignore_errors=True)
    try:
        disk.write(disk.make_folder(draft) / _STALE, json.dumps([path.relative_to(folder).parts for path in stale]))
        yield draft
        draft.rename(folder / _READY)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    finish(folder)


def finish(folder: Path) -> None:
    if not os.path.isdir(ready := folder / _READY):
        return
    try:
        with suppress(FileNotFoundError):  # That step is done already.
            for parts in json.loads((ready / _STALE).read_text()):
                if (path := folder.joinpath(*parts)).resolve().parent.is_relative_to(folder.resolve()):
                    _remove(path, folder)
            (ready / _STALE).unlink()
        for path in sorted(path for path in ready.rglob("*") if path.is_file()):
            (target := folder / path.relative_to(ready)).parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError):
                shutil.copymode(target, path)
            with suppress(FileNotFoundError):
                path.replace(target)
    except (OSError, ValueError) as error:
        raise CircuitsError(f"the saving of {folder} was cut short, and cannot be finished: {error}") from error
    shutil.rmtree(ready, ignore_errors=True)


def _remove(path: Path, folder: Path) -> None:
    """Removes a stale file or folder, and the folders between it and `folder` that this leaves empty."""
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
    for parent in path.relative_to(folder).parents[:-1]:
        with suppress(OSError):  # It holds more.
            (folder / parent).rmdir()


@contextmanager
def reserving(folder: Path, size: int) -> Iterator[None]:
    """Holds so many bytes of the folder's disk for the length of the block."""
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        try:
            while file.tell() < size:
                file.write(os.urandom(min(2**20, size - file.tell())))  # Zeros would take no room on some disks.
            os.fsync(file.fileno())
        except OSError as error:
            raise CircuitsError(
                f"{folder} has no room for the {size / 1e6:.1f} MB of this run: {error.strerror}"
            ) from error
        yield
