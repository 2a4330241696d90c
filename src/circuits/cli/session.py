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
from circuits.errors import CircuitsWarning
from circuits.results import Result
from circuits.store import files, outputs

R = TypeVar("R", bound=Result)


def console(stderr: bool = False) -> Console:
    """Names and tokens are printed as they are, never as markup. A pipe gets whole lines."""
    terminal = (sys.stderr if stderr else sys.stdout).isatty()
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, width=None if terminal else 120)


@contextmanager
def working(
    csv: Path | None = None,
    plot: Path | None = None,
    page: Path | None = None,
    export: Path | None = None,
    inputs: tuple[Path | None, ...] = (),
) -> Iterator[None]:
    """Refuses bad outputs first. Libraries are silenced; our own warnings are shown when the work is done."""
    said = outputs.require_apart(filter(None, (csv, plot, page, export)), filter(None, inputs))
    for path, suffixes in ((csv, outputs.TABLES), (page, outputs.PAGES), (export, (".json",))):
        if path:
            outputs.check(path, *suffixes)
    if plot:
        _figures().check(plot)
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(record=True) as caught, redirect_stdout(sys.stderr), progress.shown(console(True)):
            warnings.simplefilter("ignore")
            warnings.simplefilter("always", CircuitsWarning)
            yield
    finally:
        logging.disable(logging.NOTSET)
    for message in dict.fromkeys([*(str(w.message) for w in caught if w.category is CircuitsWarning), *said]):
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
    kinds: tuple[str | None, ...] = (None,),
    **more_json: Any,
) -> None:
    if csv:
        files.write_csv(csv, result._whole_frame())
    if plot:
        with working():
            _figures().save(plot, *map(result.plot, kinds))
    if as_json:
        print(json.dumps(result.to_dict() | more_json, allow_nan=False))
    else:
        out = console()
        for part in view(result):
            out.print(part)
    wrote(csv, plot)


def _figures() -> Any:
    """Plotly is slow to import."""
    from circuits.plots import export

    return export


def wrote(*paths: Path | None) -> None:
    for path in filter(None, paths):
        print(f"Wrote {path}", file=sys.stderr)
