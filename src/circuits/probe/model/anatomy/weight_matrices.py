"""The matrix of a linear layer, wherever and however the layer keeps it."""

import torch
from accelerate.utils import align_module_device
from jaxtyping import Float
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from circuits.probe.model.bridge import capabilities
from circuits.probe.model.bridge.adapter import Adapter
from circuits.probe.model.pytorch import weight_storage


def matrix(adapter: Adapter, module: nn.Module) -> Float[Tensor, "out in"]:
    """On the layer's own device. One that is more than its weight, as under an adapter, is fed a basis."""
    if type(module) in (nn.Linear, Conv1D):
        with align_module_device(module):
            weight = module.get_parameter("weight").detach()
        return weight.T if isinstance(module, Conv1D) else weight
    width: int = module.in_features  # type: ignore[assignment]
    made = adapter.call_module(module, torch.eye(width + 1, width, dtype=adapter.dtype)[None])[0]
    return (made[:-1] - made[-1]).T


@capabilities.once_per_call
def unembedding(adapter: Adapter) -> Float[Tensor, "vocab d_model"]:
    return matrix(adapter, adapter.unembedding)


@capabilities.once_per_call
def logit_bias(adapter: Adapter) -> Float[Tensor, "vocab"] | None:
    """None where it is zero."""
    if type(adapter.unembedding) is not nn.Linear or weight_storage.is_offloaded(adapter.unembedding):
        bias = adapter.call_module(
            adapter.unembedding, torch.zeros(1, 1, adapter.unembedding.in_features, dtype=adapter.dtype)
        )[0, 0]
    else:
        bias = adapter.unembedding.bias
    return bias.detach() if bias is not None and bias.any() else None


def embedding_table(adapter: Adapter) -> Float[Tensor, "vocab d_model"]:
    module = adapter.bridge.embed.original_component
    if not isinstance(module, nn.Embedding):
        return adapter.call_module(module, torch.arange(adapter.d_vocab))
    with align_module_device(module):
        return module.weight.detach()
