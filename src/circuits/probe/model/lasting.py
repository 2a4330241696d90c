"""A hook at one of our sites in the caller's own model, for all threads and for any shape of input."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor

from circuits.errors import CircuitsError
from circuits.probe.model import adopting
from circuits.probe.model.wiring import Site, Wiring


def hooked(model: Any, wiring: Wiring, site: Site, change: Callable[[Tensor], Tensor]) -> AbstractContextManager[Any]:
    """`change` gets the activation with its heads side by side in the last axis."""

    def after(_module: Any, _inputs: Any, output: Any) -> Any:
        return (change(output[0]), *output[1:]) if isinstance(output, tuple) else change(output)

    def before(_module: Any, args: Any, kwargs: Any) -> Any:
        if args:
            return (change(args[0]), *args[1:]), kwargs
        return args, kwargs | {"hidden_states": change(kwargs["hidden_states"])}

    point = wiring.point(*site)
    if model is wiring.bridge:
        return point.register_forward_hook(after)
    # The bridge wraps a twin of the model, whose modules have the same names apart from the wrappers' own.
    owner = next(one for one in wiring.modules if point in (one._modules.get("hook_in"), one._modules.get("hook_out")))
    theirs = dict(adopting.unwrapped(model).named_modules(remove_duplicate=False))
    names = (
        name.replace("._original_component", "")
        for name, one in wiring.bridge.original_model.named_modules(remove_duplicate=False)
        if one is owner.original_component
    )
    module = next((theirs[name] for name in names if name in theirs), None)
    if module is None:
        raise CircuitsError(f"in {wiring.name}, only what circuits.load returns can stay ablated")
    if point is owner._modules.get("hook_in"):
        return module.register_forward_pre_hook(before, with_kwargs=True)
    return module.register_forward_hook(after)
