"""Replacing several files of a folder at once, so that after a kill they are all the old ones or all the new.

1. The new files are written into a hidden draft folder inside the folder, with a list of the old files to delete.
2. One rename commits the draft. Before it the old files count, and after it the new ones.
3. The listed files are deleted, and the new ones are moved into place.

If step 3 is cut short, whoever opens the folder next completes it by calling `finish`.
"""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from circuits.errors import CircuitsError
from circuits.store import disk

_DRAFT = ".circuits-draft"  # The folder of the new files while they are written.
_COMMITTED = ".circuits-next"  # The same folder once it is complete.
_STALE_LIST = ".stale.json"  # Inside it: the paths to delete, each as a list of its components.


@contextmanager
def replacing(folder: Path, stale: Iterable[Path] = ()) -> Iterator[Path]:
    """Yield a draft folder, whose files replace those of `folder` if the block ends without an error.

    The files and folders in `stale` are deleted at the same time. Other files of `folder` stay.
    """
    finish(folder)
    draft = folder / _DRAFT
    shutil.rmtree(draft, ignore_errors=True)
    try:
        disk.make_folder(draft)
        disk.write(draft / _STALE_LIST, json.dumps([path.relative_to(folder).parts for path in stale]))
        yield draft
        draft.rename(folder / _COMMITTED)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    finish(folder)


def finish(folder: Path) -> None:
    """Put the files of a committed draft in place, if the folder has one. It is safe to call this again."""
    committed = folder / _COMMITTED
    if not os.path.isdir(committed):
        return
    try:
        with suppress(FileNotFoundError):  # No list means that an earlier call finished the deletions.
            _delete_stale_paths(committed / _STALE_LIST, folder)
        _move_files(committed, folder)
    except (OSError, ValueError) as error:
        raise CircuitsError(f"the saving of {folder} was cut short, and cannot be finished: {error}") from error
    shutil.rmtree(committed, ignore_errors=True)


def _delete_stale_paths(stale_list: Path, folder: Path) -> None:
    """Delete the listed paths that lie inside `folder`, and then the list."""
    for components in json.loads(stale_list.read_text()):
        path = folder.joinpath(*components)
        if path.resolve().parent.is_relative_to(folder.resolve()):
            _delete_with_empty_parents(path, folder)
    stale_list.unlink()


def _delete_with_empty_parents(path: Path, folder: Path) -> None:
    """Delete a file or a folder, and the folders between it and `folder` that this leaves empty."""
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
    for parent in path.relative_to(folder).parents[:-1]:
        with suppress(OSError):  # It is not empty.
            (folder / parent).rmdir()


def _move_files(source: Path, destination: Path) -> None:
    """Move every file to the same place under `destination`. A replaced file keeps its mode."""
    files = sorted(path for path in source.rglob("*") if path.is_file())
    for file in files:
        target = destination / file.relative_to(source)
        target.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):  # There is no file to replace.
            shutil.copymode(target, file)
        with suppress(FileNotFoundError):  # Another process moved it first.
            file.replace(target)
