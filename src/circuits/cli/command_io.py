"""The input and output that every command shares.

A command has three steps:

1. It lists the files that it was asked to write in an `OutputFiles`.
2. It does its work inside `running`, which refuses unsafe output files first, and keeps stdout clear.
3. It hands its result to `print_and_write`.
"""

import json
import logging
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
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

EXIT_INTERRUPTED = 130  # The shell's exit status for a program that Ctrl-C stopped.
_PIPE_WIDTH = 120  # Characters in a line when there is no terminal: enough that the rows of a table stay whole.


@dataclass(frozen=True)
class OutputFiles:
    """The files that a command was asked to write.

    Attributes:
        overwrite: Whether they may replace a file that this package did not write.
        csv: For the result's table.
        plot: For its figures: an image of the first, or an HTML page with all of them.
        page: For the result's own HTML page.
        export: For a circuit's graph, in the format of EAP-IG.
    """

    overwrite: bool = False
    csv: Path | None = None
    plot: Path | None = None
    page: Path | None = None
    export: Path | None = None

    def check(self, inputs: Iterable[Path | None]) -> None:
        """Refuse an output that cannot be written, or would replace an input, another output or a user's file."""
        paths = (self.csv, self.plot, self.page, self.export)
        outputs.require_distinct_from_inputs(filter(None, paths), filter(None, inputs))
        for path, kind in ((self.csv, outputs.TABLE), (self.page, outputs.PAGE), (self.export, outputs.GRAPH)):
            if path:
                outputs.check_output_path(path, kind, self.overwrite)
        if self.plot and _is_image(self.plot):
            from circuits.plots import image_export  # Plotly is slow to import.

            image_export.check(self.plot, self.overwrite)
        elif self.plot:
            outputs.check_output_path(self.plot, outputs.PAGE, self.overwrite, also=outputs.IMAGE.suffixes)


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in outputs.IMAGE.suffixes


def path_if_file(argument: str | None) -> Path | None:
    """Return the argument as a path if it names a file, and None if it names something else, such as a hub model."""
    if argument and Path(argument).is_file():
        return Path(argument)
    return None


@contextmanager
def running(files: OutputFiles | None = None, inputs: Iterable[Path | None] = ()) -> Iterator[None]:
    """Check the output `files` against the `inputs`, and then run the block quietly.

    Progress bars and stray prints go to stderr. Other libraries' logs and warnings are dropped. This package's
    warnings are shown when the block has ended, once each.
    """
    if files:
        files.check(inputs)
    logging.disable(logging.ERROR)
    try:
        with (
            warnings.catch_warnings(record=True) as caught,
            redirect_stdout(sys.stderr),
            progress.shown(_console(stderr=True)),
        ):
            warnings.simplefilter("ignore")
            warnings.simplefilter("always", CircuitsWarning)
            yield
    finally:
        logging.disable(logging.NOTSET)
    messages = [str(warning.message) for warning in caught if warning.category is CircuitsWarning]
    for message in dict.fromkeys(messages):
        print("warning:", message, file=sys.stderr)


def load_model(name: str, revision: str | None, device: str | None, device_map: str | None, dtype: str | None) -> Any:
    """Load a model as a bridge (TransformerLens's `TransformerBridge`), and show meanwhile that it is loading."""
    with progress.step(f"Loading {name}"):
        return circuits.load(name, revision=revision, device=device, dtype=dtype, device_map=device_map)


def print_and_write(
    result: R,
    format_result: Callable[[R], Iterator[RenderableType]],
    files: OutputFiles | None = None,
    *,
    as_json: bool,
    figure_kinds: Sequence[str | None] = (None,),
    draw: Callable[[], Sequence[Any]] | None = None,
    save_page: Callable[..., object] | None = None,
    extra_json: dict[str, Any] | None = None,
) -> None:
    """Write the result's data files, print the result, and only then draw its page and figures.

    No step is lost because another failed: all are tried, and the first failure is raised at the end. A closed pipe is
    raised only if nothing else failed.

    Args:
        result: What the command measured.
        format_result: Gives the paragraphs and tables that are printed.
        files: The files to write.
        as_json: Whether to print one JSON object in place of the paragraphs and tables.
        figure_kinds: The figures that go into `files.plot`. None stands for the result's default figure.
        draw: Makes the figures in place of `figure_kinds`, if some are of other results.
        save_page: Writes the result's own page, given a path and `overwrite=`. That page has all of its figures, so it
            also serves for `files.plot`, unless that is an image.
        extra_json: More keys for the JSON object.
    """
    if files is None:
        files = OutputFiles()
    failures: list[Exception] = []
    written: list[Path] = []

    @contextmanager
    def writing(path: Path) -> Iterator[None]:
        """Run a block that writes `path`, quietly, and record either that it was written or why it was not."""
        with _collecting_failures(failures), running():
            yield
            written.append(path)

    if files.csv:
        with writing(files.csv):
            outputs.check_output_path(files.csv, outputs.TABLE, files.overwrite)
            disk.write_csv(files.csv, result.to_frame())
    if files.export:
        with writing(files.export):
            result.export(files.export, overwrite=files.overwrite)  # type: ignore[attr-defined]

    # If the result was loaded from a JSON file, a missing or malformed value is reported as damage to that file.
    with _collecting_failures(failures), result._reporting_file_damage():
        if as_json:
            print(json.dumps(result.to_dict() | (extra_json or {}), allow_nan=False), flush=True)
        else:
            _print_blocks(format_result(result))

    if files.page:
        with writing(files.page):
            assert save_page is not None
            save_page(files.page, overwrite=files.overwrite)
    if files.plot:
        with writing(files.plot):
            if save_page and not _is_image(files.plot):
                save_page(files.plot, overwrite=files.overwrite)
            else:
                figures = draw() if draw else [result.plot(kind) for kind in figure_kinds]
                _write_figures(files.plot, figures, files.overwrite)

    for path in written:
        print(f"Wrote {path}", file=sys.stderr)
    # A closed pipe ends the program silently, so it must not hide that a file could not be written.
    for failure in failures:
        if not isinstance(failure, BrokenPipeError):
            raise failure
    if failures:
        raise failures[0]


def _write_figures(path: Path, figures: Sequence[Any], overwrite: bool) -> None:
    # Plotly is slow to import.
    from circuits.plots import image_export
    from circuits.reporting import figures_page

    if _is_image(path):
        image_export.save(path, figures[0], overwrite)
    else:
        figures_page.save(path, figures, overwrite)


@contextmanager
def _collecting_failures(failures: list[Exception]) -> Iterator[None]:
    """Append the block's exception to `failures`, for the caller to raise when the other outputs are safe."""
    try:
        yield
    except Exception as failure:
        failures.append(failure)


def _console(stderr: bool = False) -> Console:
    """Return a Rich console that prints names and tokens as they are, and never reads them as markup."""
    stream = sys.stderr if stderr else sys.stdout
    width = None if stream.isatty() else _PIPE_WIDTH
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, width=width)


def _print_blocks(blocks: Iterator[RenderableType]) -> None:
    """Print paragraphs and tables through `print`, since Rich itself would end the process on a closed pipe."""
    console = _console()
    with console.capture() as captured:
        for block in blocks:
            console.print(block)
    print(captured.get(), end="", flush=True)
