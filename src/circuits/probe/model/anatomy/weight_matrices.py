"""The weights of a linear layer or an embedding as a plain tensor, even if offloaded, quantised or under LoRA."""

import torch
from accelerate.utils import align_module_device
from jaxtyping import Float
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from circuits.probe.model.bridge import capabilities
from circuits.probe.model.bridge.adapter import Adapter
from circuits.probe.model.pytorch import weight_storage


def is_plain_linear(module: nn.Module) -> bool:
    """Say whether a module is an `nn.Linear` or GPT-2's `Conv1D`. A subclass may do more than apply its weight."""
    return type(module) in (nn.Linear, Conv1D)


def matrix(adapter: Adapter, module: nn.Module) -> Float[Tensor, "d_out d_in"]:
    """Return the matrix that a linear layer applies.

    A plain layer gives its weight, on the device where it runs. Any other, such as one with LoRA, is measured by
    running it on each basis vector. (`adapter` is this package's wrapper of the model, and is no LoRA adapter.)
    """
    if is_plain_linear(module):
        with align_module_device(module):
            weight = module.get_parameter("weight").detach()
        return weight.T if isinstance(module, Conv1D) else weight
    d_in: int = module.in_features  # type: ignore[assignment]
    basis_and_zero = torch.eye(d_in + 1, d_in, dtype=adapter.dtype)
    outputs = adapter.call_module(module, basis_and_zero[None])[0]
    bias = outputs[-1]
    return (outputs[:-1] - bias).T


@capabilities.once_per_call
def unembedding(adapter: Adapter) -> Float[Tensor, "vocab d_model"]:
    """Return W_U, transposed: a row for each token."""
    return matrix(adapter, adapter.unembedding)


@capabilities.once_per_call
def logit_bias(adapter: Adapter) -> Float[Tensor, "vocab"] | None:
    """Return b_U, or None if it is missing or zero."""
    module = adapter.unembedding
    if type(module) is nn.Linear and not weight_storage.is_offloaded(module):
        bias: Tensor | None = module.bias
    else:
        bias = adapter.call_module(module, torch.zeros(1, 1, module.in_features, dtype=adapter.dtype))[0, 0]
    return bias.detach() if bias is not None and bias.any() else None


def embedding_table(adapter: Adapter) -> Float[Tensor, "vocab d_model"]:
    """Return W_E."""
    module = adapter.bridge.embed.original_component
    if not isinstance(module, nn.Embedding):
        return adapter.call_module(module, torch.arange(adapter.d_vocab))
    with align_module_device(module):
        return module.weight.detach()
