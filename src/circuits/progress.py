"""Progress of long steps. The library is silent; the command line shows bars on stderr."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

_display: ContextVar[Progress | None] = ContextVar("display", default=None)


@contextmanager
def _displayed(display: Progress | None) -> Iterator[None]:
    token = _display.set(display)
    try:
        yield
    finally:
        _display.reset(token)


@contextmanager
def shown(console: Console) -> Iterator[None]:
    bars = Progress(console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal)
    with bars, _displayed(bars):
        yield


def hidden() -> AbstractContextManager[None]:
    return _displayed(None)


@contextmanager
def step(description: str, total: float | None = None) -> Iterator[Callable[[float], None]]:
    """Yields a function to call with each amount of work done."""
    display = _display.get()
    if display is None:
        yield lambda amount: None
        return
    task = display.add_task(escape(description), total=total)
    try:
        yield lambda amount: display.advance(task, amount)
    finally:
        display.remove_task(task)
