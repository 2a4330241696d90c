"""Heads apart from each other: their queries, keys and values for inputs that only they read, and their outputs.

A model gives all heads of a layer one input, and sums their outputs. To run a circuit, each head needs its separate
input and output, like TransformerLens's `hook_q_input` and `hook_result`. A "row" is one position of one example.
"""

from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from circuits.probe.model.anatomy import folding, weight_matrices
from circuits.probe.model.bridge.adapter import Adapter
from circuits.probe.model.pytorch import weight_storage


def is_sliceable(adapter: Adapter, layer: int) -> bool:
    """Say whether each head's W_Q, W_K and W_V are slices of plain matrices that are in memory."""
    if not adapter.layers[layer].has_qkv_projections:
        return False
    linears = [getattr(adapter.blocks[layer].attn, into).original_component for into in "qkv"]
    return all(
        weight_matrices.is_plain_linear(linear) and not weight_storage.is_offloaded(linear) for linear in linears
    )


class HeadWeights(NamedTuple):
    """The weights of some heads of a layer, copied into the shapes that one batched product takes."""

    W_QKV: Float[Tensor, "head_input d_model d_head"]  # Each head's W_Q, W_K and W_V in turn.
    b_QKV: Float[Tensor, "head_input 1 d_head"] | None

    def project(self, normed: Float[Tensor, "head_input row d_model"]) -> Float[Tensor, "head_input row d_head"]:
        """Compute each head's queries, keys and values, each from an input of its own."""
        inputs = normed.to(self.W_QKV.device)
        if self.b_QKV is None:
            return (inputs @ self.W_QKV).to(normed.device)
        return torch.baddbmm(self.b_QKV, inputs, self.W_QKV).to(normed.device)


@torch.no_grad()
def input_weights(adapter: Adapter, layer: int, heads: Int[Tensor, "head"]) -> HeadWeights:
    """Return the W_Q, W_K and W_V of some heads, in a layer that `is_sliceable`. Grouped heads get their group's."""
    info = adapter.layers[layer]
    heads = heads.to(info.device)
    linears = {into: getattr(adapter.blocks[layer].attn, into).original_component for into in "qkv"}
    has_bias = any(linear.bias is not None for linear in linears.values())
    weights, biases = [], []
    for into, linear in linears.items():
        n_groups, d_head = info.layouts[into].n_heads, info.layouts[into].width
        groups = heads if n_groups == info.n_heads else heads // (info.n_heads // n_groups)
        weight = weight_matrices.matrix(adapter, linear)
        # With gated attention, as in Qwen3-Next, W_Q gives d_head numbers of a gate after each head's query.
        weights.append(weight.unflatten(0, (n_groups, -1))[groups, :d_head])
        if has_bias:
            bias = weight.new_zeros(len(weight)) if linear.bias is None else linear.bias
            biases.append(bias.view(n_groups, 1, -1)[groups, :, :d_head])
    b_QKV = torch.stack(biases, dim=1).flatten(0, 1) if has_bias else None
    return HeadWeights(torch.stack(weights, dim=1).flatten(0, 1).mT, b_QKV)


def linear_z(adapter: Adapter, layer: int, z: Float[Tensor, "*any head d_head"]) -> Float[Tensor, "*any head width"]:
    """Return `z` in the form that `output_weights` turns into what each head writes. Usually that is `z` itself.

    If a norm follows the attention, as in Gemma 2, `z` is divided by that norm's scale. The bias b_O is divided too,
    and each head of the layer gets an equal share of it, so each gets one more number: 1 / scale.
    """
    if not has_post_norm(adapter, layer):
        return z
    scale = folding.post_norm_scale(adapter, layer, z.reshape(1, -1, *z.shape[-2:])).view(*z.shape[:-2], 1, 1)
    return nn.functional.pad(z, (0, 1), value=1) / scale


@torch.no_grad()
def output_weights(adapter: Adapter, layer: int, heads: Int[Tensor, "head"]) -> Float[Tensor, "head width d_model"]:
    """Return the matrices that turn the `linear_z` of some heads into what they add to attention's output."""
    info = adapter.layers[layer]
    W_O = _output_matrix(adapter, layer).T.unflatten(0, (info.n_heads, -1))
    if len(heads) < info.n_heads:
        W_O = W_O[heads.to(W_O.device)]
    if not has_post_norm(adapter, layer):
        return W_O
    b_O = adapter.apply_W_O(layer, W_O.new_zeros(1, 1, info.n_heads, W_O.shape[1]))
    with_bias = torch.cat([W_O.to(b_O.device), (b_O / info.n_heads).expand(len(heads), 1, -1)], dim=1)
    return folding.norm(adapter, "post", layer).fold_into_writer(with_bias)


def has_post_norm(adapter: Adapter, layer: int) -> bool:
    return not folding.norm(adapter, "post", layer).is_identity


def _output_matrix(adapter: Adapter, layer: int) -> Float[Tensor, "d_model all_heads"]:
    """Return the layer's W_O. One that has to be measured, as under LoRA, is kept for the rest of the analysis."""
    linear = adapter.blocks[layer].attn.o.original_component
    if weight_matrices.is_plain_linear(linear):
        return weight_matrices.matrix(adapter, linear)
    if ("W_O", layer) not in adapter.cache:
        with torch.no_grad():
            adapter.cache["W_O", layer] = weight_matrices.matrix(adapter, linear)
    return adapter.cache["W_O", layer]
