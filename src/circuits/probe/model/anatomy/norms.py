"""A LayerNorm or RMSNorm, taken apart into its centring, its gain and its division by one number per position.

Model families store a norm's weights in different ways (some keep gain − 1), so the weights are never read. The parts
are measured from what the module does to a few inputs:

1. On a very large input epsilon is negligible, so the output gives the gain.
2. On a very small input epsilon shrinks the output, by a factor from which epsilon follows.
3. A random input shows whether the norm centres, and checks that these parts explain the module.
"""

from contextlib import nullcontext
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor, nn

from circuits.probe.model.bridge.adapter import Adapter
from circuits.probe.model.pytorch.float32_pass import HALF_PRECISIONS, in_float32

_LARGE_RMS = 2.0**10  # The root mean square of an input beside which epsilon is negligible.
_SMALL_RMS = 2.0**-8  # The root mean square of an input on which epsilon has a measurable effect.
_TOLERANCE = 1e-3  # The share of its length by which the module's output may differ from the predicted one.


class NotANorm(Exception):
    """The module does something other than centre, divide by the root mean square, and apply a gain and a bias."""


@dataclass(frozen=True)
class Norm:
    """The map x -> gain · centred(x) / scale(x) along the last axis, without a bias. The default is the identity."""

    gain: Float[Tensor, "*shape"] | float = 1.0
    centres: bool = False  # Whether it subtracts the mean, as LayerNorm does and RMSNorm does not.
    epsilon: float | None = None  # None for the identity, which does not divide.

    @property
    def is_identity(self) -> bool:
        return self.epsilon is None

    def spans_more_than(self, width: int) -> bool:
        """Say whether it normalises more than `width` numbers together, as a norm across all heads does."""
        return isinstance(self.gain, Tensor) and self.gain.shape[-1] > width

    def fold_into_reader(self, directions: Float[Tensor, "*any width"]) -> Float[Tensor, "*any width"]:
        """Turn directions that read the norm's output into directions that read its input, up to the division."""
        return self._centred(directions.float() * self.gain)

    def fold_into_writer(self, vectors: Float[Tensor, "*any width"]) -> Float[Tensor, "*any width"]:
        """Turn vectors that are written to the norm's input into what they add to its output, up to the division."""
        return self._centred(vectors.float()) * self.gain

    def scale(self, inputs: Float[Tensor, "*any width"]) -> Float[Tensor, "*any"]:
        """Return what the norm divides each input by: TransformerLens's `hook_scale`."""
        if self.epsilon is None:
            return torch.ones(inputs.shape[:-1], device=inputs.device)
        return (self._centred(inputs.float()).square().mean(-1) + self.epsilon).sqrt()

    def _centred(self, vectors: Float[Tensor, "*any width"]) -> Float[Tensor, "*any width"]:
        return vectors - vectors.mean(-1, keepdim=True) if self.centres else vectors


def measure(adapter: Adapter, module: nn.Module | None, shape: tuple[int, ...]) -> Norm:
    """Measure a norm module, once in each analysis, or raise `NotANorm`. None gives the identity.

    `shape` is that of the module's input for one token. The gain comes without the axes of length 1.
    """
    if module is None:
        return Norm()
    if module not in adapter.cache:
        adapter.cache[module] = _measure(adapter, module, shape)
    return adapter.cache[module]


def _measure(adapter: Adapter, module: nn.Module, shape: tuple[int, ...]) -> Norm:
    dtype = torch.promote_types(adapter.dtype, torch.float32)

    def output(vector: Float[Tensor, "width"]) -> Tensor:
        with in_float32(module.modules()) if adapter.dtype in HALF_PRECISIONS else nullcontext():
            return adapter.call_module(module, vector.to(dtype).expand(shape).contiguous()).float()

    def output_without_bias(vector: Float[Tensor, "width"]) -> Tensor:
        return (output(vector) - output(-vector)) / 2  # Apart from its bias, a norm is an odd function.

    alternating = (-1.0) ** torch.arange(shape[-1], device=adapter.device)
    standardised = (alternating - alternating.mean()) / alternating.std(correction=0)  # Mean 0, variance 1, no zeros.
    large_output = output_without_bias(_LARGE_RMS * standardised)
    gain = (large_output / standardised).squeeze()

    # shrinkage = rms / √(rms² + epsilon), which is solved for epsilon.
    small_output = output_without_bias(_SMALL_RMS * standardised)
    shrinkage = float((small_output * large_output).sum() / large_output.square().sum())
    epsilon = max(0.0, _SMALL_RMS**2 * (shrinkage**-2 - 1)) if shrinkage > 0 else 0.0

    off_centre = 1 + torch.randn(shape[-1], generator=torch.Generator().manual_seed(0)).to(adapter.device)
    actual = output_without_bias(off_centre).squeeze()
    for centres in (False, True):
        norm = Norm(gain, centres, epsilon)
        predicted = norm.fold_into_writer(off_centre) / norm.scale(off_centre)
        if (predicted - actual).norm() <= _TOLERANCE * actual.norm():
            return norm
    raise NotANorm
