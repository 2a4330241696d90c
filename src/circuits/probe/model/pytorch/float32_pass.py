"""Run a model that is stored in 16 bits in float32, without making a float32 copy of it.

A torch dispatch mode sees every low-level operation, and casts its 16-bit inputs to float32 just before it runs. So
only the weights of one operation are in float32 at a time. Such a pass tells rounding error from a real difference.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from circuits.probe.model.pytorch.temporary_hooks import overridden

HALF_PRECISIONS = (torch.bfloat16, torch.float16)
_aten = torch.ops.aten


@contextmanager
def in_float32(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Compute in float32 inside the `with` block: 16-bit inputs are upcast, and casts back to 16 bits are ignored.

    The stored weights do not change. Pass all of the model's modules: upcasting pauses while accelerate reads their
    offloaded weights from disk, or puts them away, so that offloaded weights keep their dtype too.
    """
    mode = _UpcastMode()

    def without_upcasting(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with overridden(vars(mode), "paused", value=True):
            return method(*args, **kwargs)

    accelerate_hooks = {vars(module).get("_hf_hook") for module in modules} - {None}
    with ExitStack() as stack:
        for hook in accelerate_hooks:  # Until the block ends, the methods that move weights run with the mode paused.
            for name in ("pre_forward", "post_forward"):
                stack.enter_context(overridden(vars(hook), name, partial(without_upcasting, getattr(hook, name))))
        stack.enter_context(mode)
        yield


class _UpcastMode(TorchDispatchMode):
    """Casts the 16-bit inputs of each torch operation to float32, unless it is `paused`."""

    paused = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.paused:
            return op(*args, **kwargs)
        if op is _aten._to_copy.default:  # This is `tensor.to(...)`.
            if args[0].dtype == torch.float32 and kwargs.get("dtype") in HALF_PRECISIONS:
                kwargs = kwargs | {"dtype": torch.float32}
            return op(*args, **kwargs)
        if op is _aten.embedding.default:  # Upcast the rows that are looked up, and not the whole table.
            return _upcast(op(*args, **kwargs))
        # A view, or a write in place, must act on the tensor itself and not on a copy.
        if op.is_view or (op._schema.is_mutable and getattr(args[0], "dtype", None) in HALF_PRECISIONS):
            return op(*args, **kwargs)
        return op(*tree_map_only(Tensor, _upcast, args), **tree_map_only(Tensor, _upcast, kwargs))


def _upcast(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALF_PRECISIONS else tensor
