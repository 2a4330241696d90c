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
from circuits.probe.model import additivity, callers, matrices, norms, trials
from circuits.probe.model.hooks import wrapped
from circuits.probe.model.norms import Norm
from circuits.probe.model.wiring import Wiring

_HEAD_NORM = re.compile(r"(q|k|v|query|key|value)_\w*norm|(q|k)_ln")
_SLIGHT = 2.0**-10  # A soft cap leaves such a logit as it is.


def obstacle(wiring: Wiring, inputs: bool = False) -> str | None:
    """Why what heads write cannot be read from the weights; with `inputs`, also why what they read cannot."""
    if wiring.quantisation:
        return f"its weights are quantised ({wiring.quantisation})"
    if found := additivity.obstacle(wiring):
        return found
    if additivity.known_gains(wiring).final is None:
        return "more than a norm lies between its residual stream and its unembedding"
    try:
        norm(wiring, "final")
        for _, at in wiring.everywhere("z"):
            norm(wiring, "post", at)
            if inputs:
                if not wiring.layers[at].points.keys() >= set("qkv") or "k" not in wiring.blocks[at].attn._modules:
                    return f"the keys and values of layer {at} are latent or shared, and no matrices of its own"
                norm(wiring, "pre", at)
                head_norms(wiring)
    except norms.NotANorm:
        return "it has a norm that is no division followed by a gain"
    return None


def require_foldable(wiring: Wiring, purpose: str, inputs: bool = False) -> None:
    found = obstacle(wiring, inputs)
    require(found is None, f"{purpose} is not possible on {wiring.name}: {found}")


def norm(wiring: Wiring, which: str, layer: int = -1) -> Norm:
    return norms.measured(wiring, wiring.norm(which, layer), (1, 1, wiring.d_model))


@trials.once
def head_norms(wiring: Wiring) -> dict[tuple[str, int], Norm]:
    """The norms on queries, keys and values. A run of one token shows which are used, and on what shape."""
    used: dict[tuple[str, int], tuple[nn.Module, tuple[int, ...]]] = {}

    def noting(site: tuple[str, int], module: nn.Module) -> Any:
        def note(own: Any, value: Tensor) -> Tensor:
            used[site] = getattr(module, "original_component", module), tuple(value.shape)
            return own(value)

        return wrapped(module, note)

    with callers.suspended(wiring.bridge), ExitStack() as stack:
        for _, at in wiring.everywhere("z"):
            for name, module in wiring.blocks[at].attn.original_component.named_children():
                if _HEAD_NORM.fullmatch(name) and not isinstance(
                    getattr(module, "original_component", module), nn.Identity
                ):
                    stack.enter_context(noting((name[0], at), module))
        wiring.run(trials.sample_tokens(wiring)[:, :1])
    return {site: norms.measured(wiring, *found) for site, found in used.items()}


def reader(wiring: Wiring, site: str, layer: int) -> Float[Tensor, "head width d_model"]:
    """W_Q, W_K or W_V, transposed, with a grouped key or value repeated for each of its query heads."""
    attention, point = wiring.blocks[layer].attn, wiring.layers[layer].points[site]
    linear = attention._modules.get(site) or attention.k  # Values can be made by the keys' matrix.
    columns = matrices.matrix(wiring, linear.original_component).T.to(wiring.device).float()
    columns = columns.unflatten(1, (point.count, -1))[..., : point.width]
    own = head_norms(wiring).get((site, layer), Norm())
    across_heads = isinstance(own.gain, Tensor) and own.gain.shape[-1] > point.width
    columns = own.writing(columns.flatten(1) if across_heads else columns).reshape(columns.shape)
    weight = norm(wiring, "pre", layer).reading(columns.permute(1, 2, 0)) * additivity.known_gains(wiring).read[layer]
    return weight.repeat_interleave(wiring.layers[layer].heads // point.count, dim=0)


def writer(wiring: Wiring, layer: int) -> Float[Tensor, "head width d_model"]:
    """W_O, as its output arrives at the last norm."""
    rows = matrices.matrix(wiring, wiring.blocks[layer].attn.o.original_component).T.to(wiring.device)
    written = norm(wiring, "post", layer).writing(rows.unflatten(0, (wiring.layers[layer].heads, -1)))
    return written * additivity.known_gains(wiring).between(("z", layer))


def post_scale(wiring: Wiring, layer: int, z: Float[Tensor, "batch pos head width"]) -> Float[Tensor, "batch pos"]:
    """What a post-norm block divides its heads' outputs by; 1 elsewhere."""
    post = norm(wiring, "post", layer)
    return post.scale(z.flatten(-2) if post.epsilon is None else wiring.output(layer, z))


def token_directions(wiring: Wiring, tokens: Int[Tensor, "*any"]) -> Float[Tensor, "*any d_model"]:
    """The direction of the final residual stream that raises each token's logit above the average token's."""
    rows = matrices.unembedding(wiring)
    above = (rows[tokens.to(rows.device)].float() - _average_token(wiring)).to(wiring.device)
    return norm(wiring, "final").reading(above) * _logit_scale(wiring)


@trials.once
def _average_token(wiring: Wiring) -> Float[Tensor, "d_model"]:
    rows = matrices.unembedding(wiring)
    return sum(part.float().sum(0) for part in rows.split(4096)) / len(rows)  # type: ignore[return-value]


@trials.once
def _logit_scale(wiring: Wiring) -> float:
    made = trials.logits_made_of(wiring, torch.full((len(matrices.unembedding(wiring)),), _SLIGHT))
    return float(made.median()) / _SLIGHT * (additivity.known_gains(wiring).final or 1)
