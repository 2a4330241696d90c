"""NaN and infinity are refused, in the weights and in every run, with the place where they first appear."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from jaxtyping import Float
from torch import Tensor

from circuits.errors import CircuitsError
from circuits.probe.model.storing import is_packed

if TYPE_CHECKING:
    from circuits.probe.model.wiring import Wiring


class NotFinite(CircuitsError):
    pass


class Totals:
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


def require_finite_weights(wiring: Wiring) -> None:
    """On every call: weights can be written to in ways that leave no trace, and one sum costs less than a run."""
    owners = {"the embedding": wiring.bridge.embed}
    for layer, block in enumerate(wiring.blocks):
        owners |= {f"the attention of layer {layer}": block._modules.get("attn"), f"layer {layer}": block}
    owners |= {"the unembedding": wiring.bridge.unembed, "the model": wiring.bridge}
    totals, bias, seen = Totals(), getattr(wiring.head, "bias", None), set()
    for part, module in owners.items():
        for weight in (*module.parameters(), *[bias] * (part == "the unembedding")) if module else ():
            # Offloaded and quantised weights show their damage in a run.
            if isinstance(weight, Tensor) and id(weight) not in seen and not (weight.is_meta or is_packed(weight)):
                seen.add(id(weight))
                (totals.note_logits if weight is bias else totals.note)(part, weight)
    totals.require_finite(f"the weights of {wiring.name} are damaged")
