"""Hook a module, or replace its `forward`, for the length of a `with` block.

Hooks and wrappers act only in the thread that adds them, so the user's passes in other threads are not patched. They
are plain torch hooks, which never enter TransformerLens's hook lists: removing them cannot disturb the user's hooks.
"""

from collections.abc import Callable, Iterable, Iterator, MutableMapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from threading import get_ident
from typing import Any

from torch import Tensor, nn

# Gets an activation, and returns its replacement, or None to leave it as it is.
Hook = Callable[[Tensor], Tensor | None]


def output_hook(module: nn.Module, hook: Callable[[Any], Any]) -> AbstractContextManager[Any]:
    """Call `hook` on each output of the module, from now until the returned context exits.

    Whatever the hook returns, other than None, replaces the output.
    """
    thread = get_ident()

    def torch_hook(_module: nn.Module, _inputs: Any, output: Any) -> Any:
        return hook(output) if get_ident() == thread else None

    return module.register_forward_hook(torch_hook)


def wrap_forward(module: nn.Module, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Return a context in which the module calls `wrapper(forward, *args, **kwargs)` in place of its `forward`."""
    thread = get_ident()
    inner_forward = module.forward

    def forward(*args: Any, **kwargs: Any) -> Any:
        if get_ident() == thread:
            return wrapper(inner_forward, *args, **kwargs)
        return inner_forward(*args, **kwargs)

    vars(forward)["circuits_inner_forward"] = inner_forward  # For `original_forward`.
    # Not `module.forward = ...`: a TransformerLens component passes an assignment on to the module that it wraps.
    return overridden(vars(module), "forward", forward)


def original_forward(module: nn.Module) -> Callable[..., Any]:
    """Return the module's `forward`, without its hooks and without what `wrap_forward` has put around it."""
    forward = module.forward
    while hasattr(forward, "circuits_inner_forward"):
        forward = forward.circuits_inner_forward
    return forward


@contextmanager
def uncalled_modules(modules: Iterable[nn.Module]) -> Iterator[set[nn.Module]]:
    """Yield a set of these modules, from which each is removed when it is called inside the `with` block."""
    uncalled = set(modules)

    def mark_called(module: nn.Module, _output: Any) -> None:
        uncalled.discard(module)

    with ExitStack() as stack:
        for module in uncalled:
            stack.enter_context(output_hook(module, partial(mark_called, module)))
        yield uncalled


@contextmanager
def overridden(entries: MutableMapping[Any, Any], name: Any, value: Any) -> Iterator[None]:
    """Set `entries[name]` to `value` inside the `with` block, and then restore or remove it. All threads see it."""
    existed = name in entries
    previous = entries.get(name)
    try:
        entries[name] = value
        yield
    finally:
        if existed:
            entries[name] = previous
        else:
            entries.pop(name, None)
