"""What surrounds every command: checked outputs, progress and warnings on stderr, and the result on stdout."""

import json
import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from rich.console import Console, RenderableType

import circuits
from circuits import progress
from circuits.errors import CircuitsWarning
from circuits.results import Result
from circuits.store import disk, outputs

R = TypeVar("R", bound=Result)


@dataclass(frozen=True)
class Outputs:
    """The files that a command was asked to write, and whether they may replace files of the user's."""

    overwrite: bool = False
    csv: Path | None = None
    plot: Path | None = None
    page: Path | None = None
    export: Path | None = None

    def check(self, inputs: tuple[Path | None, ...]) -> None:
        outputs.require_apart(filter(None, (self.csv, self.plot, self.page, self.export)), filter(None, inputs))
        for path, kind in ((self.csv, outputs.TABLE), (self.page, outputs.PAGE), (self.export, outputs.GRAPH)):
            if path:
                outputs.check(path, kind, self.overwrite)
        if self.plot:
            _figures().check(self.plot, self.overwrite)


def console(stderr: bool = False) -> Console:
    """Names and tokens are printed as they are, never as markup. A pipe gets whole lines."""
    terminal = (sys.stderr if stderr else sys.stdout).isatty()
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, width=None if terminal else 120)


@contextmanager
def working(out: Outputs | None = None, inputs: tuple[Path | None, ...] = ()) -> Iterator[None]:
    """Refuses bad outputs first. Libraries are silenced; our own warnings are shown when the work is done."""
    if out:
        out.check(inputs)
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(record=True) as caught, redirect_stdout(sys.stderr), progress.shown(console(True)):
            warnings.simplefilter("ignore")
            warnings.simplefilter("always", CircuitsWarning)
            yield
    finally:
        logging.disable(logging.NOTSET)
    for message in dict.fromkeys(str(warning.message) for warning in caught if warning.category is CircuitsWarning):
        print("warning:", message, file=sys.stderr)


def load(model: str, revision: str | None, device: str | None, device_map: str | None, dtype: str | None) -> Any:
    with progress.step(f"Loading {model}"):
        return circuits.load(model, revision=revision, device=device, dtype=dtype, device_map=device_map)


def finish(
    result: R,
    as_json: bool,
    view: Callable[[R], Iterator[RenderableType]],
    out: Outputs | None = None,
    kinds: tuple[str | None, ...] = (None,),
    save_page: Callable[..., object] | None = None,
    **more_json: Any,
) -> None:
    """Writes the data, prints the result, and only then draws the page and the figures of these `kinds`.

    No step is lost because another failed: all are tried, and the first failure is raised at the end.
    """
    out = out or Outputs()

    def write_table(path: Path) -> None:
        outputs.check(path, outputs.TABLE, out.overwrite)
        disk.write_csv(path, result._whole_frame())

    def write_graph(path: Path) -> None:
        result.export(path, overwrite=out.overwrite)  # type: ignore[attr-defined]

    def write_page(path: Path) -> None:
        assert save_page is not None
        save_page(path, overwrite=out.overwrite)

    def write_figures(path: Path) -> None:
        _figures().save(path, *map(result.plot, kinds), overwrite=out.overwrite)

    failures: list[Exception] = []
    written: list[Path] = []

    def attempt(path: Path | None, write: Callable[[Path], None]) -> None:
        if path:
            with _collecting(failures), working():
                write(path)
                written.append(path)

    attempt(out.csv, write_table)
    attempt(out.export, write_graph)
    with _collecting(failures), result._blaming_its_file():
        if as_json:
            print(json.dumps(result.to_dict() | more_json, allow_nan=False), flush=True)
        else:
            _print(view(result))
    attempt(out.page, write_page)
    attempt(out.plot, write_figures)
    for path in written:
        print(f"Wrote {path}", file=sys.stderr)
    if failures:  # A reader who closed the pipe is no reason to keep quiet about a file.
        raise min(failures, key=lambda failure: isinstance(failure, BrokenPipeError))


@contextmanager
def _collecting(failures: list[Exception]) -> Iterator[None]:
    try:
        yield
    except Exception as failure:  # It is raised again, unchanged, when the other outputs are safe.
        failures.append(failure)


def _print(parts: Iterator[RenderableType]) -> None:
    """Rich would end the process on a closed pipe, so its text goes through `print`."""
    terminal = console()
    with terminal.capture() as captured:
        for part in parts:
            terminal.print(part)
    print(captured.get(), end="", flush=True)


def _figures() -> Any:
    """Plotly is slow to import."""
    from circuits.plots import image_export

    return image_export
