"""Weights with their norms folded in, as new tensors: the model is never touched.

A norm is a linear map (centring, then a gain) and a division by one number per position. The linear
map goes into the neighbouring matrix; where the number matters, `scale` gives it.
"""

from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from circuits.probe.model.wiring import Wiring


def _gain(norm: Any) -> Float[Tensor, "d_model"] | float:
    weight = None if norm is None else getattr(norm.original_component, "weight", None)
    return 1.0 if weight is None else weight.float() + getattr(norm, "uses_weight_offset", False)


def _centred(norm: Any, vectors: Float[Tensor, "*any d_model"]) -> Float[Tensor, "*any d_model"]:
    return vectors if norm.uses_rms_norm else vectors - vectors.mean(-1, keepdim=True)


def reading_through(norm: Any, directions: Float[Tensor, "*any d_model"]) -> Float[Tensor, "*any d_model"]:
    """Directions that read a norm's output, as directions that read its input."""
    return directions.float() if norm is None else _centred(norm, directions.float() * _gain(norm))


def writing_through(norm: Any, vectors: Float[Tensor, "*any d_model"]) -> Float[Tensor, "*any d_model"]:
    return vectors.float() if norm is None else _centred(norm, vectors.float()) * _gain(norm)


def scale(norm: Any, stream: Float[Tensor, "*any d_model"]) -> Float[Tensor, "*any"]:
    if norm is None:
        return torch.ones(stream.shape[:-1], device=stream.device)
    return (_centred(norm, stream.float()).square().mean(-1) + norm._eps()).sqrt()


def reader(wiring: Wiring, site: str, layer: int) -> Float[Tensor, "head d_head d_model"]:
    """W_Q, W_K or W_V, transposed, with a grouped key or value repeated for each of its query heads."""
    weight = getattr(wiring.blocks[layer].attn, f"W_{site.upper()}").mT
    if site != "v" and isinstance(gain := _gain(wiring.norm(site, layer)), Tensor):
        weight = weight * gain.view(-1, weight.shape[1], 1)  # One gain for all heads, or one for each.
    return reading_through(wiring.norm("pre", layer), weight).repeat_interleave(wiring.n_heads // len(weight), dim=0)


def writer(wiring: Wiring, layer: int) -> Float[Tensor, "head d_head d_model"]:
    return writing_through(wiring.norm("post", layer), wiring.blocks[layer].attn.W_O)


def post_scale(wiring: Wiring, layer: int, z: Float[Tensor, "batch pos head d_head"]) -> Float[Tensor, "batch pos"]:
    """What a post-norm block divides its heads' outputs by; 1 elsewhere."""
    norm = wiring.norm("post", layer)
    return scale(norm, z.flatten(-2) if norm is None else wiring.output(layer, z))


def token_directions(wiring: Wiring, tokens: Int[Tensor, "*any"]) -> Float[Tensor, "*any d_model"]:
    """The direction of the final residual stream that raises each token's logit above the average token's."""
    rows = wiring.bridge.W_U.T
    return reading_through(wiring.norm("final"), rows[tokens.to(rows.device)].float() - wiring.mean_unembedding)
