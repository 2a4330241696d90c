"""Weights with their norms and multipliers folded in, as new tensors: the model is never touched.

A norm's linear map goes into the neighbouring matrix. Where its division matters, `Norm.scale` gives it.
"""

import re
from contextlib import ExitStack
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from circuits.errors import require
from circuits.probe.model.anatomy import norms, residual_sum, weight_matrices
from circuits.probe.model.anatomy.norms import Norm
from circuits.probe.model.bridge import capabilities
from circuits.probe.model.bridge.adapter import Adapter
from circuits.probe.model.pytorch import user_hooks
from circuits.probe.model.pytorch.temporary_hooks import wrap_forward

_HEAD_NORM = re.compile(r"(q|k|v|query|key|value)_\w*norm|(q|k)_ln")
_SLIGHT = 2.0**-10  # A soft cap leaves such a logit as it is.


def why_not_foldable(adapter: Adapter, inputs: bool = False) -> str | None:
    """Why what heads write cannot be read from the weights; with `inputs`, also why what they read cannot."""
    if adapter.quantisation:
        return f"its weights are quantised ({adapter.quantisation})"
    if found := residual_sum.why_not_additive(adapter):
        return found
    if residual_sum.multipliers(adapter).final is None:
        return "more than a norm lies between its residual stream and its unembedding"
    try:
        norm(adapter, "final")
        for _, at in adapter.sites("z"):
            norm(adapter, "post", at)
            if inputs:
                if not adapter.layers[at].layouts.keys() >= set("qkv") or "k" not in adapter.blocks[at].attn._modules:
                    return f"the keys and values of layer {at} are latent or shared, and no matrices of its own"
                norm(adapter, "pre", at)
                head_norms(adapter)
    except norms.NotANorm:
        return "it has a norm that is no division followed by a gain"
    return None


def require_foldable(adapter: Adapter, purpose: str, inputs: bool = False) -> None:
    found = why_not_foldable(adapter, inputs)
    require(found is None, f"{purpose} is not possible on {adapter.name}: {found}")


def norm(adapter: Adapter, which: str, layer: int = -1) -> Norm:
    return norms.measured(adapter, adapter.norm(which, layer), (1, 1, adapter.d_model))


@capabilities.once_per_call
def head_norms(adapter: Adapter) -> dict[tuple[str, int], Norm]:
    """The norms on queries, keys and values. A run of one token shows which are used, and on what shape."""
    used: dict[tuple[str, int], tuple[nn.Module, tuple[int, ...]]] = {}

    def noting(site: tuple[str, int], module: nn.Module) -> Any:
        def note(own: Any, value: Tensor) -> Tensor:
            used[site] = getattr(module, "original_component", module), tuple(value.shape)
            return own(value)

        return wrap_forward(module, note)

    with user_hooks.suspended(adapter.bridge), ExitStack() as stack:
        for _, at in adapter.sites("z"):
            for name, module in adapter.blocks[at].attn.original_component.named_children():
                if _HEAD_NORM.fullmatch(name) and not isinstance(
                    getattr(module, "original_component", module), nn.Identity
                ):
                    stack.enter_context(noting((name[0], at), module))
        adapter.run(capabilities.sample_tokens(adapter)[:, :1])
    return {site: norms.measured(adapter, *found) for site, found in used.items()}


def input_weights(adapter: Adapter, site: str, layer: int) -> Float[Tensor, "head width d_model"]:
    """W_Q, W_K or W_V, transposed, with a grouped key or value repeated for each of its query heads."""
    attention, point = adapter.blocks[layer].attn, adapter.layers[layer].layouts[site]
    linear = attention._modules.get(site) or attention.k  # Values can be made by the keys' matrix.
    columns = weight_matrices.matrix(adapter, linear.original_component).T.to(adapter.device).float()
    columns = columns.unflatten(1, (point.count, -1))[..., : point.width]
    own = head_norms(adapter).get((site, layer), Norm())
    across_heads = isinstance(own.gain, Tensor) and own.gain.shape[-1] > point.width
    columns = own.writing(columns.flatten(1) if across_heads else columns).reshape(columns.shape)
    weight = (
        norm(adapter, "pre", layer).reading(columns.permute(1, 2, 0)) * residual_sum.multipliers(adapter).read[layer]
    )
    return weight.repeat_interleave(adapter.layers[layer].heads // point.count, dim=0)


def output_weights(adapter: Adapter, layer: int) -> Float[Tensor, "head width d_model"]:
    """W_O, as its output arrives at the last norm."""
    rows = weight_matrices.matrix(adapter, adapter.blocks[layer].attn.o.original_component).T.to(adapter.device)
    written = norm(adapter, "post", layer).writing(rows.unflatten(0, (adapter.layers[layer].heads, -1)))
    return written * residual_sum.multipliers(adapter).between(("z", layer))


def post_scale(adapter: Adapter, layer: int, z: Float[Tensor, "batch pos head width"]) -> Float[Tensor, "batch pos"]:
    """What a post-norm block divides its heads' outputs by; 1 elsewhere."""
    post = norm(adapter, "post", layer)
    return post.scale(z.flatten(-2) if post.epsilon is None else adapter.apply_W_O(layer, z))


def token_directions(adapter: Adapter, tokens: Int[Tensor, "*any"]) -> Float[Tensor, "*any d_model"]:
    """The direction of the final residual stream that raises each token's logit above the average token's."""
    rows = weight_matrices.unembedding(adapter)
    above = (rows[tokens.to(rows.device)].float() - _average_token(adapter)).to(adapter.device)
    return norm(adapter, "final").reading(above) * _logit_scale(adapter)


@capabilities.once_per_call
def _average_token(adapter: Adapter) -> Float[Tensor, "d_model"]:
    rows = weight_matrices.unembedding(adapter)
    return sum(part.float().sum(0) for part in rows.split(4096)) / len(rows)  # type: ignore[return-value]


@capabilities.once_per_call
def _logit_scale(adapter: Adapter) -> float:
    made = capabilities.final_logits_for(adapter, torch.full((len(weight_matrices.unembedding(adapter)),), _SLIGHT))
    return float(made.median()) / _SLIGHT * (residual_sum.multipliers(adapter).final or 1)
