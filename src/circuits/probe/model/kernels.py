"""Torch's fused kernels in place of the same formulas spelled out in many passes, for the length of a block."""

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformer_lens.model_bridge.generalized_components import NormalizationBridge

from circuits.probe.model.hooks import overridden, wrapped

_TANH_GELUS = ("NewGELUActivation", "FastGELUActivation", "BloomGelu")
_TWICE = 2 * math.sqrt(2 / math.pi)


def _tanh_gelu(x: Tensor) -> Tensor:
    """x (1 + tanh u) / 2 is x sigmoid(2u), and on a CPU the sigmoid takes half the time of the tanh."""
    if x.requires_grad or x.dtype != torch.float32 or x.device.type != "cpu":
        return nn.functional.gelu(x, approximate="tanh")
    return torch.addcmul(x.new_tensor(_TWICE), x, x, value=0.044715 * _TWICE).mul_(x).sigmoid_().mul_(x)


@contextmanager
def fused(modules: Iterable[Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for module in modules:
            if type(module).__name__ in _TANH_GELUS:
                stack.enter_context(wrapped(module, lambda _own, x: _tanh_gelu(x)))
            elif type(module) is NormalizationBridge and type(module.original_component) is nn.LayerNorm:
                stack.enter_context(overridden(vars(module), "use_native_layernorm_autograd", True))
        yield
