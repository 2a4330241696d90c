"""Faster stand-ins for GELU, RMSNorm and LayerNorm: the same formulas, in fewer passes over memory."""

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

_TANH_GELUS = ("NewGELUActivation", "FastGELUActivation", "BloomGelu")  # The classes that compute GELU by a tanh.
_GELU_SCALE = 2 * math.sqrt(2 / math.pi)  # Twice the factor in u = √(2/π) (x + 0.044715 x³).


def _is_cpu_float32_without_grad(x: Tensor) -> bool:
    return not x.requires_grad and x.dtype == torch.float32 and x.device.type == "cpu"


def _tanh_gelu(_forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Compute GELU, x (1 + tanh u) / 2, as x sigmoid(2u). On a CPU the sigmoid takes half the time of the tanh."""
    if not _is_cpu_float32_without_grad(x):
        return nn.functional.gelu(x, approximate="tanh")
    return torch.addcmul(x.new_tensor(_GELU_SCALE), x, x, value=0.044715 * _GELU_SCALE).mul_(x).sigmoid_().mul_(x)


def _rms_norm(norm: Any, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    if torch.is_grad_enabled() or not _is_cpu_float32_without_grad(x):
        return forward(x)
    scale = x.norm(dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(norm.variance_epsilon).rsqrt_()
    return (x * scale).mul_(norm.weight)


def _is_llama_rms_norm(module: nn.Module) -> bool:
    """Say whether a module's `forward` has the same bytecode as Llama's RMSNorm, which many families copy."""
    code = getattr(module.forward, "__code__", None)
    if code is None:
        return False
    llama_code = LlamaRMSNorm.forward.__code__
    return all(getattr(code, name) == getattr(llama_code, name) for name in ("co_code", "co_names", "co_consts"))


@contextmanager
def fused(modules: Iterable[Any]) -> Iterator[None]:
    """Use the stand-ins for these modules inside the `with` block."""
    with ExitStack() as stack:
        for module in modules:
            if type(module).__name__ in _TANH_GELUS and "forward" not in vars(module):
                stack.enter_context(wrap_forward(module, _tanh_gelu))
            elif _is_llama_rms_norm(module):
                stack.enter_context(wrap_forward(module, partial(_rms_norm, module)))
            elif type(module) is NormalizationBridge and type(module.original_component) is nn.LayerNorm:
                stack.enter_context(overridden(vars(module), "use_native_layernorm_autograd", True))
        yield
