"""Torch's modes, set for our work whatever the caller has switched on."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor


@contextmanager
def ordinary() -> Iterator[None]:
    """No gradients, no autocast, and tensors that can later be written to and differentiated."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps")):
            stack.enter_context(torch.autocast(device, enabled=False))
        yield


def alias(tensor: Tensor) -> Tensor:
    """The same memory, outside any graph. Unlike a tensor made under `inference_mode`, autograd can read it."""
    if not tensor.is_inference():
        return tensor.data
    fresh = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return fresh.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
