"""Detect NaN and infinity in weights and activations, and name the place where they first appear.

The sum of a tensor is finite only if all of its entries are, so it is enough to keep each tensor's sum.
"""

import torch
from jaxtyping import Float
from torch import Tensor

from circuits.errors import CircuitsError


class NotFinite(CircuitsError):
    """A weight, an activation or a logit is NaN or infinite."""


class FiniteCheck:
    """Collects the sums of tensors, and then checks them all at once.

    Each sum stays on its device until `require_finite`, so a forward pass never waits for a GPU.
    """

    def __init__(self) -> None:
        self._places: list[str] = []
        self._sums: list[Float[Tensor, ""]] = []

    def add(self, place: str, values: Float[Tensor, "*any"]) -> None:
        """Add a tensor to the check. `place` names it in the error, as in "the attention of layer 3"."""
        at_least_float32 = torch.promote_types(values.dtype, torch.float32)
        self._places.append(place)
        self._sums.append(values.detach().sum(dtype=at_least_float32))

    def add_logits(self, place: str, logits: Float[Tensor, "*any vocab"]) -> None:
        """Add logits to the check, allowing minus infinity, with which a model bans a token."""
        if logits.numel():  # A position's largest logit shows any NaN or plus infinity. The clamp hides minus infinity.
            self.add(place, logits.detach().amax(-1).clamp(min=0))

    def require_finite(self, cause: str) -> None:
        """Raise `NotFinite` for the first tensor that is not finite. `cause` is the likely reason, for the message."""
        if not self._sums:
            return
        device = self._sums[0].device
        sums = torch.stack([total.float().to(device) for total in self._sums])
        for place, is_finite in zip(self._places, sums.isfinite().tolist(), strict=True):
            if not is_finite:
                raise NotFinite(f"{place} is not finite: {cause}")
