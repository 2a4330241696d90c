"""The same formulas in fewer passes over memory, for the length of a block."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformer_lens.model_bridge.generalized_components import NormalizationBridge
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from circuits.probe.model.pytorch.temporary_hooks import overridden, wrap_forward

_TANH_GELUS = ("NewGELUActivation", "FastGELUActivation", "BloomGelu")
_TWICE = 2 * math.sqrt(2 / math.pi)


def _plain_cpu(x: Tensor) -> bool:
    return not x.requires_grad and x.dtype == torch.float32 and x.device.type == "cpu"


def _tanh_gelu(_own: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """x (1 + tanh u) / 2 is x sigmoid(2u), and on a CPU the sigmoid takes half the time of the tanh."""
    if not _plain_cpu(x):
        return nn.functional.gelu(x, approximate="tanh")
    return torch.addcmul(x.new_tensor(_TWICE), x, x, value=0.044715 * _TWICE).mul_(x).sigmoid_().mul_(x)


def _rms_norm(norm: Any, own: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    if torch.is_grad_enabled() or not _plain_cpu(x):
        return own(x)
    scale = x.norm(dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(norm.variance_epsilon).rsqrt_()
    return (x * scale).mul_(norm.weight)


def _is_llamas_norm(module: nn.Module) -> bool:
    """Many families copy that code to the letter."""
    own, llamas = getattr(module.forward, "__code__", None), LlamaRMSNorm.forward.__code__
    return own is not None and all(
        getattr(own, part) == getattr(llamas, part) for part in ("co_code", "co_names", "co_consts")
    )


@contextmanager
def fused(modules: Iterable[Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for module in modules:
            if type(module).__name__ in _TANH_GELUS and "forward" not in vars(module):
                stack.enter_context(wrap_forward(module, _tanh_gelu))
            elif _is_llamas_norm(module):
                stack.enter_context(wrap_forward(module, partial(_rms_norm, module)))
            elif type(module) is NormalizationBridge and type(module.original_component) is nn.LayerNorm:
                stack.enter_context(overridden(vars(module), "use_native_layernorm_autograd", True))
        yield
