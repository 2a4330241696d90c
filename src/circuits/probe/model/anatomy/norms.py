"""A norm as a linear map (centring, then a gain) and a division by one number per position.

All three are read off what the module does to a few inputs, so they hold for any way of storing its weights.
"""

from contextlib import nullcontext
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor, nn

from circuits.probe.model.bridge.adapter import Adapter
from circuits.probe.model.pytorch.float32_pass import HALF_PRECISIONS, in_float32

_LARGE, _SMALL = 2.0**10, 2.0**-8  # Inputs beside which its epsilon is nothing, and beside which it shows.


class NotANorm(Exception):
    pass


@dataclass(frozen=True)
class Norm:
    """Along the last axis. The default does nothing."""

    gain: Float[Tensor, "*shape"] | float = 1.0
    centres: bool = False
    epsilon: float | None = None

    def reading(self, directions: Float[Tensor, "*any width"]) -> Float[Tensor, "*any width"]:
        """Directions that read its output, as directions that read its input."""
        return self._centred(directions.float() * self.gain)

    def writing(self, vectors: Float[Tensor, "*any width"]) -> Float[Tensor, "*any width"]:
        return self._centred(vectors.float()) * self.gain

    def scale(self, stream: Float[Tensor, "*any width"]) -> Float[Tensor, "*any"]:
        if self.epsilon is None:
            return torch.ones(stream.shape[:-1], device=stream.device)
        return (self._centred(stream.float()).square().mean(-1) + self.epsilon).sqrt()

    def _centred(self, vectors: Tensor) -> Tensor:
        return vectors - vectors.mean(-1, keepdim=True) if self.centres else vectors


def measured(adapter: Adapter, module: nn.Module | None, shape: tuple[int, ...]) -> Norm:
    """`shape` is that of its input for one token. The gain comes without the axes of length 1."""
    if module is None:
        return Norm()
    if module not in adapter.cache:
        adapter.cache[module] = _measure(adapter, module, shape)
    return adapter.cache[module]


def _measure(adapter: Adapter, module: nn.Module, shape: tuple[int, ...]) -> Norm:
    dtype = torch.promote_types(adapter.dtype, torch.float32)

    def call(value: Tensor) -> Tensor:
        with in_float32(module.modules()) if adapter.dtype in HALF_PRECISIONS else nullcontext():
            return adapter.call_module(module, value.to(dtype).expand(shape).contiguous()).float()

    signs = (-1.0) ** torch.arange(shape[-1], device=adapter.device)
    unit = (signs - signs.mean()) / signs.std(correction=0)
    # The bias cancels between an input and its negative.
    large, small = ((call(size * unit) - call(-size * unit)) / 2 for size in (_LARGE, _SMALL))
    kept = float((small * large).sum() / large.square().sum())
    epsilon = max(0.0, _SMALL**2 * (kept**-2 - 1)) if kept > 0 else 0.0
    other = 1 + torch.randn(shape[-1], generator=torch.Generator().manual_seed(0)).to(adapter.device)
    made = ((call(other) - call(-other)) / 2).squeeze()
    for centres in (False, True):
        norm = Norm((large / unit).squeeze(), centres, epsilon)
        if (norm.writing(other) / norm.scale(other) - made).norm() <= 1e-3 * made.norm():
            return norm
    raise NotANorm
