"""A layer's attention, head by head: what one head makes of an input of its own, and what one head writes."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from circuits.probe.model.anatomy import folding, weight_matrices
from circuits.probe.model.bridge.adapter import Adapter
from circuits.probe.model.pytorch import weight_storage


def is_sliceable(adapter: Adapter, layer: int) -> bool:
    """Whether each head's queries, keys and values are some rows of a plain matrix."""
    own, attention = adapter.layers[layer], adapter.blocks[layer].attn
    return own.has_qkv_projections and all(_plain(getattr(attention, site).original_component) for site in "qkv")


def project_head(
    adapter: Adapter, site: str, layer: int, head: int, normed: Float[Tensor, "row d_model"]
) -> Float[Tensor, "row width"]:
    """With grouped queries, by the rows of the head's group."""
    point, linear = adapter.layers[layer].layouts[site], getattr(adapter.blocks[layer].attn, site).original_component
    start = head * point.count // adapter.layers[layer].heads * point.width * (1 + point.gated)
    rows = slice(start, start + point.width)
    weight = (linear.weight.T if isinstance(linear, Conv1D) else linear.weight).detach()[rows]
    bias = None if linear.bias is None else linear.bias.detach()[rows]
    return nn.functional.linear(normed.to(weight.device), weight, bias).to(adapter.device)


def output_changes(
    adapter: Adapter,
    layer: int,
    heads: Sequence[int],
    now: Float[Tensor, "row head width"],
    before: Float[Tensor, "row head width"],
) -> list[Float[Tensor, "row d_model"]]:
    """How each of these heads' writes differs between two runs.

    Under a post-norm, each write is scaled as its own run's norm scaled it, and has an equal share of the bias.
    """
    columns, post = _writer(adapter, layer).unflatten(1, (now.shape[1], -1)), folding.norm(adapter, "post", layer)

    def written(z: Tensor) -> list[Tensor]:
        each = z.to(columns).unbind(1)
        return [nn.functional.linear(each[head], columns[:, head]).to(adapter.device) for head in heads]

    if post.epsilon is None:
        return written(now - before)
    new, old = (1 / folding.post_scale(adapter, layer, z[None]).T for z in (now, before))
    bias = (new - old) * adapter.apply_W_O(layer, torch.zeros_like(before[None, :1]))[0] / now.shape[1]
    return [post.writing(write + bias) for write in written(now * new[..., None] - before * old[..., None])]


def _writer(adapter: Adapter, layer: int) -> Float[Tensor, "d_model z"]:
    module = adapter.blocks[layer].attn.o.original_component
    if type(module) in (nn.Linear, Conv1D):
        return weight_matrices.matrix(adapter, module)
    if ("writer", layer) not in adapter.cache:
        with torch.no_grad():
            adapter.cache["writer", layer] = weight_matrices.matrix(adapter, module)
    return adapter.cache["writer", layer]


def _plain(module: nn.Module) -> bool:
    return type(module) in (nn.Linear, Conv1D) and not weight_storage.is_offloaded(module)
