"""A norm as a linear map (centring, then a gain) and a division by one number per position.

All three are read off what the module does to a few inputs, so they hold for any way of storing its weights.
"""

from contextlib import nullcontext
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor, nn

from circuits.probe.model.precision import NARROW, in_float32
from circuits.probe.model.wiring import Wiring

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


def measured(wiring: Wiring, module: nn.Module | None, shape: tuple[int, ...]) -> Norm:
    """`shape` is that of its input for one token. The gain comes without the axes of length 1."""
    if module is None:
        return Norm()
    if module not in wiring.known:
        wiring.known[module] = _measure(wiring, module, shape)
    return wiring.known[module]


def _measure(wiring: Wiring, module: nn.Module, shape: tuple[int, ...]) -> Norm:
    dtype = torch.promote_types(wiring.dtype, torch.float32)

    def call(value: Tensor) -> Tensor:
        with in_float32(module.modules()) if wiring.dtype in NARROW else nullcontext():
            return wiring.call(module, value.to(dtype).expand(shape).contiguous()).float()

    signs = (-1.0) ** torch.arange(shape[-1], device=wiring.device)
    unit = (signs - signs.mean()) / signs.std(correction=0)
    # The bias cancels between an input and its negative.
    large, small = ((call(size * unit) - call(-size * unit)) / 2 for size in (_LARGE, _SMALL))
    kept = float((small * large).sum() / large.square().sum())
    epsilon = max(0.0, _SMALL**2 * (kept**-2 - 1)) if kept > 0 else 0.0
    other = 1 + torch.randn(shape[-1], generator=torch.Generator().manual_seed(0)).to(wiring.device)
    made = ((call(other) - call(-other)) / 2).squeeze()
    for centres in (False, True):
        norm = Norm((large / unit).squeeze(), centres, epsilon)
        if (norm.writing(other) / norm.scale(other) - made).norm() <= 1e-3 * made.norm():
            return norm
    raise NotANorm
