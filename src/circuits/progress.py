"""Progress bars for long steps.

Library code reports its progress through `step`, which by default shows nothing. The command line runs inside `shown`,
where each step gets a bar on stderr.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

_display: ContextVar[Progress | None] = ContextVar("display", default=None)


@contextmanager
def _using_display(display: Progress | None) -> Iterator[None]:
    reset_token = _display.set(display)
    try:
        yield
    finally:
        _display.reset(reset_token)


@contextmanager
def shown(console: Console) -> Iterator[None]:
    """Show a bar for each step inside the block, if the console is a terminal."""
    display = Progress(console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal)
    with display, _using_display(display):
        yield


def hidden() -> AbstractContextManager[None]:
    """Show no bars for the steps inside the block, even within `shown`."""
    return _using_display(None)


@contextmanager
def step(description: str, total: float | None = None) -> Iterator[Callable[[float], None]]:
    """Report the block as one step of `total` units of work, and yield a function that advances it by some units."""
    display = _display.get()
    if display is None:
        yield lambda amount: None
        return
    bar = display.add_task(escape(description), total=total)
    try:
        yield lambda amount: display.advance(bar, amount)
    finally:
        display.remove_task(bar)
