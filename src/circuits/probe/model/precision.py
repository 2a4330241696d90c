"""A pass in float32 through a model that is stored in 16 bits, widening one weight at a time."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

NARROW = (torch.bfloat16, torch.float16)
_aten = torch.ops.aten


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in NARROW else tensor


class InFloat32(TorchDispatchMode):
    """Every operation widens its inputs, and nothing is narrowed again. The model itself is not touched."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is _aten._to_copy.default:
            narrows = args[0].dtype == torch.float32 and kwargs.get("dtype") in NARROW
            return op(*args, **kwargs | ({"dtype": torch.float32} if narrows else {}))
        if op is _aten.embedding.default:
            return _widened(op(*args, **kwargs))
        if op.is_view or (op._schema.is_mutable and getattr(args[0], "dtype", None) in NARROW):
            return op(*args, **kwargs)
        return op(*tree_map_only(Tensor, _widened, args), **tree_map_only(Tensor, _widened, kwargs))
