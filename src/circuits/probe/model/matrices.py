"""The matrix of a linear layer, wherever and however the layer keeps it."""

import torch
from accelerate.utils import align_module_device
from jaxtyping import Float
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from circuits.probe.model import storing, trials
from circuits.probe.model.wiring import Wiring


def matrix(wiring: Wiring, module: nn.Module) -> Float[Tensor, "out in"]:
    """On the layer's own device. One that is more than its weight, as under an adapter, is fed a basis."""
    if type(module) in (nn.Linear, Conv1D):
        with align_module_device(module):
            weight = module.get_parameter("weight").detach()
        return weight.T if isinstance(module, Conv1D) else weight
    width: int = module.in_features  # type: ignore[assignment]
    made = wiring.call(module, torch.eye(width + 1, width, dtype=wiring.dtype)[None])[0]
    return (made[:-1] - made[-1]).T


@trials.once
def unembedding(wiring: Wiring) -> Float[Tensor, "vocab d_model"]:
    return matrix(wiring, wiring.head)


@trials.once
def logit_bias(wiring: Wiring) -> Float[Tensor, "vocab"] | None:
    """None where it is zero."""
    if type(wiring.head) is not nn.Linear or storing.is_offloaded(wiring.head):
        bias = wiring.call(wiring.head, torch.zeros(1, 1, wiring.head.in_features, dtype=wiring.dtype))[0, 0]
    else:
        bias = wiring.head.bias
    return bias.detach() if bias is not None and bias.any() else None


def embedding_table(wiring: Wiring) -> Float[Tensor, "vocab d_model"]:
    module = wiring.bridge.embed.original_component
    if not isinstance(module, nn.Embedding):
        return wiring.call(module, torch.arange(wiring.d_vocab))
    with align_module_device(module):
        return module.weight.detach()
