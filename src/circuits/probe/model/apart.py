"""A layer's attention, head by head: what one head makes of an input of its own, and what one head writes."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from circuits.probe.model import folding, matrices, storing
from circuits.probe.model.wiring import Wiring


def sliceable(wiring: Wiring, layer: int) -> bool:
    """Whether each head's queries, keys and values are some rows of a plain matrix."""
    own, attention = wiring.layers[layer], wiring.blocks[layer].attn
    return own.projected and all(_plain(getattr(attention, site).original_component) for site in "qkv")


def projected(
    wiring: Wiring, site: str, layer: int, head: int, normed: Float[Tensor, "row d_model"]
) -> Float[Tensor, "row width"]:
    """With grouped queries, by the rows of the head's group."""
    point, linear = wiring.layers[layer].points[site], getattr(wiring.blocks[layer].attn, site).original_component
    start = head * point.count // wiring.layers[layer].heads * point.width * (1 + point.gated)
    rows = slice(start, start + point.width)
    weight = (linear.weight.T if isinstance(linear, Conv1D) else linear.weight).detach()[rows]
    bias = None if linear.bias is None else linear.bias.detach()[rows]
    return nn.functional.linear(normed.to(weight.device), weight, bias).to(wiring.device)


def changes(
    wiring: Wiring,
    layer: int,
    heads: Sequence[int],
    now: Float[Tensor, "row head width"],
    before: Float[Tensor, "row head width"],
) -> list[Float[Tensor, "row d_model"]]:
    """How each of these heads' writes differs between two runs.

    Under a post-norm, each write is scaled as its own run's norm scaled it, and has an equal share of the bias.
    """
    columns, post = _writer(wiring, layer).unflatten(1, (now.shape[1], -1)), folding.norm(wiring, "post", layer)

    def written(z: Tensor) -> list[Tensor]:
        each = z.to(columns).unbind(1)
        return [nn.functional.linear(each[head], columns[:, head]).to(wiring.device) for head in heads]

    if post.epsilon is None:
        return written(now - before)
    new, old = (1 / folding.post_scale(wiring, layer, z[None]).T for z in (now, before))
    bias = (new - old) * wiring.output(layer, torch.zeros_like(before[None, :1]))[0] / now.shape[1]
    return [post.writing(write + bias) for write in written(now * new[..., None] - before * old[..., None])]


def _writer(wiring: Wiring, layer: int) -> Float[Tensor, "d_model z"]:
    module = wiring.blocks[layer].attn.o.original_component
    if type(module) in (nn.Linear, Conv1D):
        return matrices.matrix(wiring, module)
    if ("writer", layer) not in wiring.known:
        with torch.no_grad():
            wiring.known["writer", layer] = matrices.matrix(wiring, module)
    return wiring.known["writer", layer]


def _plain(module: nn.Module) -> bool:
    return type(module) in (nn.Linear, Conv1D) and not storing.is_offloaded(module)
