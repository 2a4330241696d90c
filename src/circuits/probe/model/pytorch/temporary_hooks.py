"""Changes to a module for the length of a block, seen only by the thread that makes them.

They are plain torch hooks. They never enter TransformerLens's own lists, so removing them cannot disturb the caller's.
"""

from collections.abc import Callable, Iterable, Iterator, MutableMapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from threading import get_ident
from typing import Any

from torch import Tensor, nn

Hook = Callable[[Tensor], Tensor | None]


def output_hook(module: nn.Module, hook: Callable[[Any], Any]) -> AbstractContextManager[Any]:
    """`hook` gets the module's output, and may return another."""
    owner = get_ident()
    return module.register_forward_hook(lambda _module, _inputs, output: hook(output) if get_ident() == owner else None)


def wrap_forward(module: nn.Module, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """`wrapper` is called in place of the module's `forward`, which it gets as its first argument."""
    owner, own = get_ident(), module.forward

    def forward(*args: Any, **kwargs: Any) -> Any:
        return wrapper(own, *args, **kwargs) if get_ident() == owner else own(*args, **kwargs)

    forward.__dict__["ours_around"] = own
    # Not by assignment, which a bridge component passes on to the module that it wraps.
    return overridden(vars(module), "forward", forward)


def original_forward(module: nn.Module) -> Callable[..., Any]:
    """The module's `forward`, without its hooks and without what `wrapped` has put around it."""
    forward = module.forward
    while hasattr(forward, "ours_around"):
        forward = forward.ours_around
    return forward


@contextmanager
def uncalled_modules(modules: Iterable[nn.Module]) -> Iterator[set[nn.Module]]:
    """Those of these modules that have not yet been called in the block."""
    left = set(modules)
    with ExitStack() as stack:
        for module in left:
            stack.enter_context(output_hook(module, lambda _, module=module: left.discard(module)))  # type: ignore[misc]
        yield left


@contextmanager
def overridden(entries: MutableMapping[Any, Any], name: Any, value: Any) -> Iterator[None]:
    """For all threads."""
    before = {name: entries[name]} if name in entries else {}
    try:
        entries[name] = value
        yield
    finally:
        if before:
            entries.update(before)
        else:
            entries.pop(name, None)
