"""What the weights alone say about heads (Elhage et al. 2021, "A Mathematical Framework for Transformer Circuits").

With row vectors, a head's circuits are OV = W_V W_O and QK = W_Q W_Kᵀ, each [d_model, d_model] and of rank
d_head. An earlier head composes with a later one by ‖OV · B‖ / (‖OV‖ ‖B‖) in Frobenius norm, where B is the
later head's QK for queries, QKᵀ for keys and OV for values. Neither product is ever formed: an orthonormal
factor does not change a norm, so each shrinks to [d_head, d_model].
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor

from circuits import memory
from circuits.errors import require, require_choice
from circuits.probe.model.anatomy import folding
from circuits.probe.model.bridge.adapter import Adapter
from circuits.probe.model.loading.any_model import ModelLike
from circuits.probe.model.running.access import open_model
from circuits.probe.nodes import Head, HeadLike, grid_of, parse_head, parse_heads
from circuits.probe.weights.head_matrices import effective_output_weights, total_head_width
from circuits.provenance import records_options
from circuits.results import Result

ROTARY_NOTE = (
    "With rotary positions, Q- and K-composition describe a query and a key at the same position; "
    "at other distances the rotation changes the QK circuit."
)
QK_NORM_NOTE = "The norm on queries and keys is folded in by its gain; its division is not linear and is left out."
GATE_NOTE = "The gate on each head's output depends on the input, and is left out."
_BASELINE_DRAWS = 8


@dataclass(frozen=True, eq=False, repr=False)
class Composition(Result):
    """`scores[l1, h1, l2, h2]` is NaN unless l1 < l2. `baseline` is the score of random matrices of these shapes."""

    into: str
    scores: Float[np.ndarray, "sender_layer sender_head receiver_layer receiver_head"]
    baseline: float
    notes: tuple[str, ...]
    provenance: dict[str, Any]

    def senders(self, receivers: HeadLike | Iterable[HeadLike]) -> dict[str, float]:
        """The heads before all of `receivers`, by their mean score into them, the highest first."""
        heads = parse_heads(receivers, *self.scores.shape[:2])
        mean = np.mean([self.scores[:, :, layer, head] for layer, head in heads], axis=0)
        found = {str(Head(*at)): float(score) for at, score in np.ndenumerate(mean) if not np.isnan(score)}
        return dict(sorted(found.items(), key=lambda item: -item[1]))

    def _rows(self) -> list[dict[str, Any]]:
        return [
            {"sender": str(Head(*at[:2])), "receiver": str(Head(*at[2:])), "score": float(self.scores[tuple(at)])}
            for at in np.argwhere(~np.isnan(self.scores))
        ]

    def _content(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "scores"} | {"pairs": self._rows()}

    @classmethod
    def _restored(cls, content: dict[str, Any]) -> dict[str, Any]:
        shape = content["provenance"].get("shape") or grid_of([{"head": content["pairs"][-1]["receiver"]}])
        scores = np.full([*shape, *shape], np.nan)
        for row in content["pairs"]:
            scores[(*parse_head(row["sender"]), *parse_head(row["receiver"]))] = row["score"]
        return {"scores": scores}

    def _summary(self) -> str:
        top = sorted(self._rows(), key=lambda row: -row["score"])[:5]
        title = f"{self.into.upper()}-composition in {self.provenance['model']} (random matrices: {self.baseline:.3f})"
        return "\n".join([title, *(f"  {r['sender']} -> {r['receiver']}  {r['score']:.3f}" for r in top), *self.notes])


@records_options
def composition(model: ModelLike, into: str = "k") -> Composition:
    """Q-, K- or V-composition of every pair of heads. Biases are left out, and a head of zeros scores 0."""
    require_choice("into", into, "qkv")
    with open_model(model) as adapter:
        folding.require_foldable(adapter, "composition from the weights", inputs=True)
        scores = _scores(adapter, into, {head.layer for head in adapter.heads})
        return Composition(into, scores, _baseline(adapter), _notes(adapter, into), adapter.provenance())


def weight_evidence(
    adapter: Adapter, feeders: tuple[Head, ...], heads: tuple[Head, ...], into: str
) -> dict[str, Any] | None:
    """How the main feeder ranks, by its weights, among all heads that could feed the same receivers."""
    if not feeders or folding.why_not_foldable(adapter, inputs=True):
        return None
    sender = feeders[0]
    receivers = [head for head in heads if head.layer > sender.layer][:5]
    scores = _scores(adapter, into, {head.layer for head in receivers})
    baseline = _baseline(adapter)
    ranking = Composition(into, scores, baseline, (), {}).senders(receivers)
    score, rank = ranking[str(sender)], list(ranking).index(str(sender)) + 1
    summary = (
        f"From the weights alone, {sender} ranks {rank} of {len(ranking)} in {into.upper()}-composition with "
        f"{', '.join(map(str, receivers))}: {score:.3f}, where random matrices give {baseline:.3f}."
    )
    summary = " ".join([summary, *_notes(adapter, into)])
    return {"sender": str(sender), "score": score, "rank": rank, "baseline": baseline, "summary": summary}


def _scores(adapter: Adapter, into: str, receiver_layers: Iterable[int]) -> np.ndarray:
    width, what = total_head_width(adapter), f"the composition scores of {adapter.name}"
    memory.require_room(8 * (adapter.n_layers * adapter.n_heads) ** 2, what)
    memory.require_room(4 * width * ((adapter.n_layers + 6) * adapter.d_model + 2 * width), what, adapter.device)
    scores = np.full((adapter.n_layers, adapter.n_heads) * 2, np.nan)
    written: dict[int, Tensor] = {}
    for layer in sorted(receiver_layers):
        for _, earlier in adapter.sites("z"):
            if earlier < layer and earlier not in written:
                written[earlier] = _shrunk(
                    effective_output_weights(adapter, earlier), folding.input_weights(adapter, "v", earlier)
                )
        partner = (
            effective_output_weights(adapter, layer)
            if into == "v"
            else folding.input_weights(adapter, "qk".strip(into), layer)
        )
        read = _shrunk(folding.input_weights(adapter, into, layer), partner)
        for earlier, sent in written.items():
            pairs = _pairs(sent, read).cpu().numpy()
            require(np.isfinite(pairs).all(), f"the weights of layer {earlier} or {layer} are not finite")
            scores[earlier, : len(sent), layer, : len(read)] = pairs
    return scores


def _shrunk(
    facing: Float[Tensor, "head d_head d_model"], far: Float[Tensor, "head d_head d_model"]
) -> Float[Tensor, "head rank d_model"]:
    """farᵀ facing at unit norm, less the orthonormal factor on its far side."""
    product = torch.linalg.qr(far.mT, mode="r").R @ facing
    return product / product.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-30)


def _pairs(written: Tensor, read: Tensor) -> Float[Tensor, "sender receiver"]:
    return einsum(written, read, "sender i d, receiver j d -> sender i receiver j").square().sum((1, 3)).sqrt()


def _baseline(adapter: Adapter) -> float:
    shape = (4, _BASELINE_DRAWS, total_head_width(adapter) // adapter.n_heads, adapter.d_model)
    a, b, c, d = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return float(_pairs(_shrunk(a, b), _shrunk(c, d)).mean())


def _notes(adapter: Adapter, into: str) -> tuple[str, ...]:
    rotary, normed = (
        adapter.has_rotary_positions,
        {site for site, _ in folding.head_norms(adapter)},
    )
    gated = adapter.has_gated_heads
    notes = {ROTARY_NOTE: rotary and into != "v", QK_NORM_NOTE: "q" in normed and into != "v", GATE_NOTE: gated}
    return tuple(note for note, applies in notes.items() if applies)
