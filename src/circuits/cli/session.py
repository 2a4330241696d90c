"""What surrounds every command: checked outputs, progress and warnings on stderr, and the result on stdout."""

import json
import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, TypeVar

from rich.console import Console, RenderableType

import circuits
from circuits import progress
from circuits.errors import CircuitsWarning, require
from circuits.results import Result
from circuits.store import files

R = TypeVar("R", bound=Result)


def console(stderr: bool = False) -> Console:
    """Names and tokens are printed as they are, never as markup. A pipe gets whole lines."""
    terminal = (sys.stderr if stderr else sys.stdout).isatty()
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, width=None if terminal else 120)


@contextmanager
def working(*outputs: Path | None, inputs: tuple[Path | None, ...] = ()) -> Iterator[None]:
    """Refuses bad outputs first. Libraries are silenced; our own warnings are shown when the work is done."""
    taken = {path.resolve() for path in inputs if path}
    for path in filter(None, outputs):
        require(path.resolve() not in taken, f"cannot write {path}: this command already reads or writes it")
        taken.add(path.resolve())
        files.check_writable(path)
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(record=True) as caught, redirect_stdout(sys.stderr), progress.shown(console(True)):
            warnings.simplefilter("ignore")
            warnings.simplefilter("always", CircuitsWarning)
            yield
    finally:
        logging.disable(logging.NOTSET)
    for message in dict.fromkeys(str(w.message) for w in caught if w.category is CircuitsWarning):
        print("warning:", message, file=sys.stderr)


def load(model: str, revision: str | None, device: str | None, device_map: str | None, dtype: str | None) -> Any:
    with progress.step(f"Loading {model}"):
        return circuits.load(model, revision=revision, device=device, dtype=dtype, device_map=device_map)


def finish(
    result: R,
    as_json: bool,
    view: Callable[[R], Iterator[RenderableType]],
    csv: Path | None = None,
    plot: Path | None = None,
    **more_json: Any,
) -> None:
    if csv:
        files.write_csv(csv, result._whole_frame())
    if plot:
        from circuits.plots import figures

        figures.save(plot, result.plot())
    if as_json:
        print(json.dumps(result.to_dict() | more_json, allow_nan=False))
    else:
        out = console()
        for part in view(result):
            out.print(part)
    wrote(csv, plot)


def wrote(*paths: Path | None) -> None:
    for path in filter(None, paths):
        print(f"Wrote {path}", file=sys.stderr)
