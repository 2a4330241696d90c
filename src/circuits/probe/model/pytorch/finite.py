"""NaN and infinity are refused, in the weights and in every run, with the place where they first appear."""

import torch
from jaxtyping import Float
from torch import Tensor

from circuits.errors import CircuitsError


class NotFinite(CircuitsError):
    pass


class FiniteCheck:
    """One sum for each part, kept on its device until all are looked at together."""

    def __init__(self) -> None:
        self.parts: list[tuple[str, Tensor]] = []

    def note(self, part: str, values: Tensor) -> None:
        self.parts.append((part, values.detach().sum(dtype=torch.promote_types(values.dtype, torch.float32))))

    def note_logits(self, part: str, logits: Float[Tensor, "*any vocab"]) -> None:
        """A logit of minus infinity bans a token, and is no damage."""
        if logits.numel():
            self.note(part, logits.detach().amax(-1).clamp(min=0))

    def require_finite(self, cause: str) -> None:
        if self.parts:
            device = self.parts[0][1].device
            finite = torch.stack([total.float().to(device) for _, total in self.parts]).isfinite().tolist()
            if not all(finite):
                raise NotFinite(f"{self.parts[finite.index(False)][0]} is not finite: {cause}")
