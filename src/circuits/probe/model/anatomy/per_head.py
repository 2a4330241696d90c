"""One head at a time: its query, key or value for an input that only it reads, and its output.

A model computes all heads of a layer with one matrix product. To run a circuit, each head needs its separate input and
output, like TransformerLens's `hook_q_input` and `hook_result`. A "row" here is one position of one example.
"""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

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


def project_head(
    adapter: Adapter, into: str, layer: int, head: int, normed: Float[Tensor, "row d_model"]
) -> Float[Tensor, "row d_head"]:
    """Compute a head's queries, keys or values (`into` is "q", "k" or "v"), in a layer that `is_sliceable`.

    With grouped queries, the keys and values are those of the head's group.
    """
    layout = adapter.layers[layer].layouts[into]  # Its `width` is d_head. For "k" and "v", `n_heads` counts groups.
    linear = getattr(adapter.blocks[layer].attn, into).original_component
    group = head * layout.n_heads // adapter.layers[layer].n_heads
    # With gated attention, as in Qwen3-Next, W_Q gives d_head numbers of a gate after each head's query.
    stride = 2 * layout.width if layout.gated else layout.width
    features = slice(group * stride, group * stride + layout.width)
    weight = linear.weight.T if isinstance(linear, Conv1D) else linear.weight
    bias = None if linear.bias is None else linear.bias.detach()[features]
    return nn.functional.linear(normed.to(weight.device), weight.detach()[features], bias).to(adapter.device)


def output_changes(
    adapter: Adapter,
    layer: int,
    heads: Sequence[int],
    new_z: Float[Tensor, "row head d_head"],
    old_z: Float[Tensor, "row head d_head"],
) -> list[Float[Tensor, "row d_model"]]:
    """Return what each of `heads` writes in the run that gave `new_z`, minus what it writes in the run of `old_z`.

    If a norm follows the attention, as in Gemma 2, each run's output is divided by that norm's scale in that run. The
    bias b_O then no longer cancels, and each head of the layer gets an equal share of it.
    """
    n_heads = new_z.shape[1]
    W_O = _output_matrix(adapter, layer).unflatten(1, (n_heads, -1))
    post_norm = folding.norm(adapter, "post", layer)

    def head_outputs(z: Float[Tensor, "row head d_head"]) -> list[Float[Tensor, "row d_model"]]:
        z_by_head = z.to(W_O).unbind(1)
        return [nn.functional.linear(z_by_head[head], W_O[:, head]).to(adapter.device) for head in heads]

    if post_norm.is_identity:  # No norm follows the attention.
        return head_outputs(new_z - old_z)
    new_factor = 1 / folding.post_norm_scale(adapter, layer, new_z[None]).T  # [row, 1]
    old_factor = 1 / folding.post_norm_scale(adapter, layer, old_z[None]).T
    b_O = adapter.apply_W_O(layer, torch.zeros_like(old_z[None, :1]))[0]
    bias_change = (new_factor - old_factor) * b_O / n_heads
    z_change = new_z * new_factor[..., None] - old_z * old_factor[..., None]
    # `fold_into_writer` applies the rest of the norm: its centring and its gain.
    return [post_norm.fold_into_writer(change + bias_change) for change in head_outputs(z_change)]


def _output_matrix(adapter: Adapter, layer: int) -> Float[Tensor, "d_model all_heads"]:
    """Return the layer's W_O. One that has to be measured, as under LoRA, is kept for the rest of the analysis."""
    linear = adapter.blocks[layer].attn.o.original_component
    if weight_matrices.is_plain_linear(linear):
        return weight_matrices.matrix(adapter, linear)
    if ("W_O", layer) not in adapter.cache:
        with torch.no_grad():
            adapter.cache["W_O", layer] = weight_matrices.matrix(adapter, linear)
    return adapter.cache["W_O", layer]
