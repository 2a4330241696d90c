"""W_Q, W_K, W_V, W_O and W_U with the neighbouring norms folded in, much as TransformerLens's `fold_ln` does.

A LayerNorm or RMSNorm is a linear map (centring and a gain) and a division by one number per position. The linear map
is multiplied into the matrix beside it. The division cannot be folded; where it matters, `Norm.scale` gives it.
Constants by which a model multiplies its residual stream or its logits are folded in too. Biases are left out.

The results are new tensors: the model is never changed. `adapter` wraps the model, and `adapter.sites("z")` lists
("z", layer) for each layer that has attention. `residual_sum.multipliers` holds the model's constants.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from circuits.errors import require
from circuits.probe.model.anatomy import norms, residual_sum, weight_matrices
from circuits.probe.model.anatomy.norms import Norm
from circuits.probe.model.bridge import capabilities
from circuits.probe.model.bridge.adapter import Adapter, Site
from circuits.probe.model.pytorch import user_hooks
from circuits.probe.model.pytorch.temporary_hooks import wrap_forward

# What attention modules call their norms on queries, keys and values. The first letter says which.
_QKV_NORM_NAME = re.compile(r"(q|k|v|query|key|value)_\w*norm|(q|k)_ln")
_SMALL_LOGIT = 2.0**-10  # So small that a soft cap on the logits leaves it unchanged.
_TOKENS_AT_ONCE = 4096  # Rows of W_U that are converted to float32 together, so that it is never copied whole.


def why_not_foldable(adapter: Adapter, inputs: bool = False) -> str | None:
    """Say why W_O and W_U cannot be folded, or return None. With `inputs`, W_Q, W_K and W_V are checked too."""
    if adapter.quantisation:
        return f"its weights are quantised ({adapter.quantisation})"
    if reason := residual_sum.why_not_additive(adapter):
        return reason
    if residual_sum.multipliers(adapter).final is None:
        return "more than a norm lies between its residual stream and its unembedding"
    try:  # Each norm is measured here only to see whether that fails.
        norm(adapter, "final")
        for _, layer in adapter.sites("z"):
            norm(adapter, "post", layer)
            if inputs:
                if not _has_qkv_matrices(adapter, layer):
                    return f"the keys and values of layer {layer} are latent or shared, and no matrices of its own"
                norm(adapter, "pre", layer)
                qkv_norms(adapter)
    except norms.NotANorm:
        return "it has a norm that is no division followed by a gain"
    return None


def require_foldable(adapter: Adapter, purpose: str, inputs: bool = False) -> None:
    """Raise a `CircuitsError` that names the analysis `purpose`, if the weights cannot be folded."""
    reason = why_not_foldable(adapter, inputs)
    require(reason is None, f"{purpose} is not possible on {adapter.name}: {reason}")


def norm(adapter: Adapter, which: str, layer: int = -1) -> Norm:
    """Return the norm before a layer's attention ("pre"), after it ("post"), or before the unembedding ("final").

    Where the model has none, the result is the identity.
    """
    return norms.measure(adapter, adapter.norm(which, layer), shape=(1, 1, adapter.d_model))


@capabilities.once_per_call
def qkv_norms(adapter: Adapter) -> dict[Site, Norm]:
    """Return the norms on queries, keys and values, by ("q", layer) and so on."""
    return {site: norms.measure(adapter, call.module, call.shape) for site, call in _qkv_norm_calls(adapter).items()}


@contextmanager
def qk_norms_as_gains(adapter: Adapter, layer: int) -> Iterator[None]:
    """Inside the `with` block, a layer's norms on queries and keys only multiply by their gains."""

    def multiply(gain: Tensor, _forward: Callable[[Tensor], Tensor], activation: Tensor) -> Tensor:
        return activation * gain.to(activation)

    calls = _qkv_norm_calls(adapter)
    with ExitStack() as stack:
        for site in calls.keys() & {("q", layer), ("k", layer)}:
            gain = torch.as_tensor(qkv_norms(adapter)[site].gain).reshape(calls[site].shape)
            stack.enter_context(wrap_forward(calls[site].caller, partial(multiply, gain)))
        yield


class _NormCall(NamedTuple):
    caller: nn.Module  # What the attention calls: the norm, or TransformerLens's wrapper around it.
    module: nn.Module  # The norm itself.
    shape: tuple[int, ...]  # Of its input for one token.


@capabilities.once_per_call
def _qkv_norm_calls(adapter: Adapter) -> dict[Site, _NormCall]:
    """Run one token, to see which norms on queries, keys and values the model uses."""
    calls = {}

    def record_call(site: Site, caller: nn.Module, forward: Callable[[Tensor], Tensor], activation: Tensor) -> Tensor:
        calls[site] = _NormCall(caller, getattr(caller, "original_component", caller), tuple(activation.shape))
        return forward(activation)

    with user_hooks.suspended(adapter.bridge), ExitStack() as stack:
        for _, layer in adapter.sites("z"):
            for name, child in adapter.blocks[layer].attn.original_component.named_children():
                unwrapped = getattr(child, "original_component", child)
                if _QKV_NORM_NAME.fullmatch(name) and not isinstance(unwrapped, nn.Identity):
                    stack.enter_context(wrap_forward(child, partial(record_call, (name[0], layer), child)))
        adapter.run(capabilities.sample_tokens(adapter)[:, :1])
    return calls


def input_weights(
    adapter: Adapter, into: str, layer: int, head_norm_gain: bool = True
) -> Float[Tensor, "head d_head d_model"]:
    """Return the folded W_Q, W_K or W_V (`into` is "q", "k" or "v"), transposed.

    With grouped queries, a group's matrix is repeated for each of its heads. Without `head_norm_gain`, the gain of
    a norm on the queries, keys or values is left out, for a caller that applies it later.
    """
    attention = adapter.blocks[layer].attn
    layout = adapter.layers[layer].layouts[into]  # Its `width` is d_head. For "k" and "v", `n_heads` counts groups.
    linear = attention._modules.get(into)
    if linear is None:  # Some models make their values with the keys' matrix.
        linear = attention.k
    weight = weight_matrices.matrix(adapter, linear.original_component).T.to(adapter.device).float()
    # To [d_model, head, d_head]. The slice drops the gate that follows each head's query in gated attention.
    weight = weight.unflatten(1, (layout.n_heads, -1))[..., : layout.width]

    qkv_norm = qkv_norms(adapter).get((into, layer), Norm())
    spans_all_heads = qkv_norm.spans_more_than(layout.width)
    if not head_norm_gain:
        qkv_norm = replace(qkv_norm, gain=1.0)
    if spans_all_heads:
        weight = qkv_norm.fold_into_writer(weight.flatten(1)).reshape(weight.shape)
    else:
        weight = qkv_norm.fold_into_writer(weight)

    weight = norm(adapter, "pre", layer).fold_into_reader(weight.permute(1, 2, 0))
    # Some models multiply the norm's output by a constant before attention reads it.
    weight = weight * residual_sum.multipliers(adapter).attention_read[layer]
    return weight.repeat_interleave(adapter.layers[layer].n_heads // layout.n_heads, dim=0)


def output_weights(adapter: Adapter, layer: int) -> Float[Tensor, "head d_head d_model"]:
    """Return the folded W_O, scaled as the heads' outputs are when they reach the final norm."""
    W_O = weight_matrices.matrix(adapter, adapter.blocks[layer].attn.o.original_component).T.to(adapter.device)
    W_O = norm(adapter, "post", layer).fold_into_writer(W_O.unflatten(0, (adapter.layers[layer].n_heads, -1)))
    return W_O * residual_sum.multipliers(adapter).between(sender=("z", layer))


def post_norm_scale(
    adapter: Adapter, layer: int, z: Float[Tensor, "batch pos head d_head"]
) -> Float[Tensor, "batch pos"]:
    """Return what the norm after a layer's attention divides the heads' outputs by, or ones if it has no such norm."""
    post_norm = norm(adapter, "post", layer)
    if post_norm.is_identity:
        return torch.ones(z.shape[:-2], device=z.device)
    return post_norm.scale(adapter.apply_W_O(layer, z))


def token_directions(adapter: Adapter, tokens: Int[Tensor, "*any"]) -> Float[Tensor, "*any d_model"]:
    """Return the direction of the final residual stream that raises each token's logit above the average token's."""
    unembedding = weight_matrices.unembedding(adapter)
    centred = unembedding[tokens.to(unembedding.device)].float() - _mean_unembedding(adapter)
    return norm(adapter, "final").fold_into_reader(centred.to(adapter.device)) * _logit_scale(adapter)


def _has_qkv_matrices(adapter: Adapter, layer: int) -> bool:
    """Say whether a layer has its own W_Q, W_K and W_V: it neither uses MLA nor reuses an earlier layer's keys."""
    has_activations = all(name in adapter.layers[layer].layouts for name in "qkv")
    return has_activations and "k" in adapter.blocks[layer].attn._modules


@capabilities.once_per_call
def _mean_unembedding(adapter: Adapter) -> Float[Tensor, "d_model"]:
    unembedding = weight_matrices.unembedding(adapter)
    total = sum(rows.float().sum(0) for rows in unembedding.split(_TOKENS_AT_ONCE))
    return total / len(unembedding)  # type: ignore[return-value]


@capabilities.once_per_call
def _logit_scale(adapter: Adapter) -> float:
    """Measure the product of the constants by which the model multiplies the unembedding's input and its output."""
    d_vocab = len(weight_matrices.unembedding(adapter))
    # The logits that the model returns if its unembedding gives `_SMALL_LOGIT` for every token.
    logits = capabilities.final_logits_for(adapter, torch.full((d_vocab,), _SMALL_LOGIT))
    output_multiplier = float(logits.median()) / _SMALL_LOGIT
    input_multiplier = residual_sum.multipliers(adapter).final
    return output_multiplier if input_multiplier is None else output_multiplier * input_multiplier
