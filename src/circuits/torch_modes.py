"""Torch's modes, set for our work whatever the caller has switched on."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

_REDUCED_PRECISIONS = ("tf32", "bf16")


@contextmanager
def default_modes() -> Iterator[None]:
    """Torch's own defaults, without gradients: no autocast, new tensors in float32 on the CPU, and tensors that can
    later be written to and differentiated."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps")):
            stack.enter_context(torch.autocast(device, enabled=False))
        if torch.get_default_dtype() != torch.float32:
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float32)
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        yield


def has_reduced_matmul(device: torch.device) -> bool:
    """Whether the caller lets float32 matrix products on this device run in TF32 or bfloat16."""
    return getattr(_products(device.type), "fp32_precision", None) in _REDUCED_PRECISIONS


@contextmanager
def full_precision_matmul() -> Iterator[None]:
    """Float32 matrix products keep all their bits inside the block, for checks that rounding would fail."""
    with ExitStack() as stack:
        for device in ("cpu", "cuda"):
            if has_reduced_matmul(torch.device(device)):
                products = _products(device)
                stack.callback(setattr, products, "fp32_precision", products.fp32_precision)
                products.fp32_precision = "ieee"
        yield


def matmul_error(device: torch.device) -> float:
    """The relative error of a float32 matrix product there. A driver can force TF32, whatever torch is told."""
    matrix = torch.randn(128, 128, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    exact = matrix.double() @ matrix.double()
    return float(((matrix.to(device) @ matrix.to(device)).cpu() - exact).norm() / exact.norm())


def _products(device: str) -> Any:
    return torch.backends.cuda.matmul if device == "cuda" else torch.backends.mkldnn.matmul  # type: ignore[attr-defined]


def alias(tensor: Tensor) -> Tensor:
    """The same memory, outside any graph. Unlike a tensor made under `inference_mode`, autograd can read it."""
    if not tensor.is_inference():
        return tensor.data
    fresh = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return fresh.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
