"""A pass in float32 through a model that is stored in 16 bits, widening one weight at a time."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from circuits.probe.model.pytorch.temporary_hooks import overridden

HALF_PRECISIONS = (torch.bfloat16, torch.float16)
_aten = torch.ops.aten


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALF_PRECISIONS else tensor


@contextmanager
def in_float32(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Every operation widens its inputs, and nothing is narrowed again. These modules' weights stay as they are,
    also those that accelerate reads from disk meanwhile."""

    def untouched(own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with overridden(vars(mode), "paused", True):
            return own(*args, **kwargs)

    mode, hooks = _Widening(), {vars(module).get("_hf_hook") for module in modules} - {None}
    with ExitStack() as stack:
        for hook, name in product(hooks, ("pre_forward", "post_forward")):
            stack.enter_context(overridden(vars(hook), name, partial(untouched, getattr(hook, name))))
        stack.enter_context(mode)
        yield


class _Widening(TorchDispatchMode):
    paused = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.paused:
            return op(*args, **kwargs)
        if op is _aten._to_copy.default:
            narrows = args[0].dtype == torch.float32 and kwargs.get("dtype") in HALF_PRECISIONS
            return op(*args, **kwargs | ({"dtype": torch.float32} if narrows else {}))
        if op is _aten.embedding.default:
            return _widened(op(*args, **kwargs))
        if op.is_view or (op._schema.is_mutable and getattr(args[0], "dtype", None) in HALF_PRECISIONS):
            return op(*args, **kwargs)
        return op(*tree_map_only(Tensor, _widened, args), **tree_map_only(Tensor, _widened, kwargs))
