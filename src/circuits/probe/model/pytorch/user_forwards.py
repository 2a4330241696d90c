"""Tell whether a module runs code that the user wrote, in place of a library's `forward`."""

from collections.abc import Callable
from typing import Any

from torch import nn

_LIBRARIES = {"torch", "transformers", "transformer_lens", "accelerate", "peft", "bitsandbytes", "circuits"}


def has_user_forward(module: nn.Module) -> bool:
    """Return whether the module's `forward`, or any function that it decorates, comes from none of the libraries.

    It may have been assigned to the module or to its class, or the class may be the user's.
    """
    forward: Callable[..., Any] | None = module.forward
    while forward is not None:
        function = getattr(forward, "func", forward)  # Looks inside a `functools.partial`.
        defined_in = getattr(function, "__globals__", {}).get("__name__", "")  # Decorators copy `__module__`.
        if defined_in.partition(".")[0] not in _LIBRARIES:
            return True
        forward = getattr(forward, "__wrapped__", None)
    return False
