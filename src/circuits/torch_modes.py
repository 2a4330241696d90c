"""Shields this package's computations from the global modes of torch that a caller may have switched on.

Those are inference mode, autocast, a default dtype or device, and float32 matrix products at reduced precision.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from jaxtyping import Shaped
from torch import Tensor

_REDUCED_PRECISIONS = ("tf32", "bf16")


@contextmanager
def default_modes() -> Iterator[None]:
    """Run the block under torch's default modes, with gradients off, and restore the caller's modes afterwards.

    Autocast is off, and new tensors are float32 and on the CPU. Inference mode is off too, so that tensors made here
    can later be written to and differentiated.
    """
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        for device_type in ("cpu", "cuda", "mps"):
            if torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        if torch.get_default_dtype() != torch.float32:
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float32)
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        yield


def has_reduced_matmul(device: torch.device) -> bool:
    """Tell whether the caller lets float32 matrix products on this device run in TF32 or bfloat16."""
    return getattr(_matmul_settings(device.type), "fp32_precision", None) in _REDUCED_PRECISIONS


@contextmanager
def full_precision_matmul() -> Iterator[None]:
    """Run float32 matrix products at full precision inside the block, for checks that TF32's rounding would fail."""
    with ExitStack() as stack:
        for device_type in ("cpu", "cuda"):
            if has_reduced_matmul(torch.device(device_type)):
                settings = _matmul_settings(device_type)
                stack.callback(setattr, settings, "fp32_precision", settings.fp32_precision)
                settings.fp32_precision = "ieee"
        yield


def matmul_error(device: torch.device) -> float:
    """Measure the relative error of a float32 matrix product on the device, against one in float64.

    It has to be measured, because a GPU's driver can force TF32 whatever torch's settings say.
    """
    matrix = torch.randn(128, 128, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    exact = matrix.double() @ matrix.double()
    on_device = (matrix.to(device) @ matrix.to(device)).cpu()
    return float((on_device - exact).norm() / exact.norm())


def _matmul_settings(device_type: str) -> Any:
    if device_type == "cuda":
        return torch.backends.cuda.matmul
    return torch.backends.mkldnn.matmul  # type: ignore[attr-defined]


def detached_view(tensor: Shaped[Tensor, "*shape"]) -> Shaped[Tensor, "*shape"]:
    """Return a tensor that shares this one's memory and belongs to no autograd graph.

    Autograd can use it even if the original was made under `inference_mode`, which `detach` does not achieve.
    """
    if not tensor.is_inference():
        return tensor.data
    view = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return view.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
