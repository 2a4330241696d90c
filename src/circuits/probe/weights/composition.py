"""Q-, K- and V-composition: how much each head reads from each earlier head's output, judged by the weights alone.

The score is from Elhage et al. 2021, "A Mathematical Framework for Transformer Circuits". With row vectors, a head's
circuits are OV = W_V W_O and QK = W_Q W_Kᵀ, each [d_model, d_model] and of rank d_head. An earlier head (the sender)
composes with a later one (the receiver) by

    ‖OV · B‖ / (‖OV‖ ‖B‖)

in Frobenius norm, where OV is the sender's, and B is the receiver's QK for queries, QKᵀ for keys and OV for values.
No [d_model, d_model] matrix is ever formed:

1. Each circuit is a product of two matrices. The inner one meets the other head, and the outer one does not. In
   K-composition, W_V (W_O W_K) W_Qᵀ, the inner ones are W_O and W_K.
2. Take the outer one's QR decomposition. Its orthonormal factor changes no norm and is dropped, which leaves a circuit
   of [d_head, d_model].
3. Scale these reduced circuits to unit norm. The norm of the product of two is then the score.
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
from circuits.probe.model.running.open_model import open_model
from circuits.probe.nodes import Head, HeadLike, parse_head, parse_heads
from circuits.probe.weights.head_matrices import effective_output_weights, total_head_width
from circuits.provenance import records_options
from circuits.results import Result

ROTARY_NOTE = (
    "With rotary positions, Q- and K-composition describe a query and a key at the same position; "
    "at other distances the rotation changes the QK circuit."
)
QK_NORM_NOTE = "The norm on queries and keys is folded in by its gain; its division is not linear and is left out."
GATE_NOTE = "The gate on each head's output depends on the input, and is left out."
_BASELINE_HEADS = 8  # Random senders, and as many receivers. The baseline is the mean over all their pairs.
_PAIRS_IN_SUMMARY = 5  # The highest-scoring pairs that the repr lists.
_RECEIVERS_IN_EVIDENCE = 5  # The receivers that `weight_evidence` averages over and names in its sentence.


@dataclass(frozen=True, eq=False, repr=False)
class Composition(Result):
    """The composition scores of every pair of heads.

    Attributes:
        into: The receivers' input: "q", "k" or "v".
        scores: From 0 to 1. NaN unless the sender's layer is before the receiver's.
        baseline: The score of random matrices of the same shapes.
        notes: What the scores leave out on this model.
    """

    into: str
    scores: Float[np.ndarray, "sender_layer sender_head receiver_layer receiver_head"]
    baseline: float
    notes: tuple[str, ...]
    provenance: dict[str, Any]

    def senders(self, receivers: HeadLike | Iterable[HeadLike]) -> dict[str, float]:
        """Return the heads that come before all of `receivers`, with their mean score into them, the highest first."""
        heads = parse_heads(receivers, *self.scores.shape[:2])
        mean_scores = np.mean([self.scores[:, :, layer, head] for layer, head in heads], axis=0)
        by_sender = {}
        for (layer, head), score in np.ndenumerate(mean_scores):
            if not np.isnan(score):
                by_sender[str(Head(layer, head))] = float(score)
        return dict(sorted(by_sender.items(), key=lambda item: -item[1]))

    def _rows(self) -> list[dict[str, Any]]:
        rows = []
        for index in np.argwhere(~np.isnan(self.scores)):
            sender, receiver = Head(*index[:2]), Head(*index[2:])
            rows.append({"sender": str(sender), "receiver": str(receiver), "score": float(self.scores[tuple(index)])})
        return rows

    def _json_fields(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "scores"} | {"pairs": self._rows()}

    @classmethod
    def _fields_from_json(cls, content: dict[str, Any]) -> dict[str, Any]:
        shape = content["provenance"]["shape"]
        scores = np.full([*shape, *shape], np.nan)
        for row in content["pairs"]:
            scores[(*parse_head(row["sender"]), *parse_head(row["receiver"]))] = row["score"]
        return {"scores": scores}

    def _summary(self) -> str:
        best_rows = sorted(self._rows(), key=lambda row: -row["score"])[:_PAIRS_IN_SUMMARY]
        title = f"{self.into.upper()}-composition in {self.provenance['model']} (random matrices: {self.baseline:.3f})"
        lines = [f"  {row['sender']} -> {row['receiver']}  {row['score']:.3f}" for row in best_rows]
        return "\n".join([title, *lines, *self.notes])


@records_options
def composition(model: ModelLike, into: str = "k") -> Composition:
    """Score how much each head's queries, keys or values read from each earlier head's output.

    This is the Q-, K- or V-composition of Elhage et al. 2021. It uses the weights alone, with the norms folded in.

    Args:
        model: A name, a folder, or a loaded model.
        into: The input of the later head: "q", "k" or "v".

    Returns:
        A `Composition`. Its `scores` are [sender layer, sender head, receiver layer, receiver head], `baseline` is the
        score of random matrices, and `senders(receivers)` ranks the earlier heads.

    Caveats:
        A high score shows that two heads can communicate, and not that they do on any input. Biases are left out, and
        a head of zeros scores 0. With rotary positions, Q- and K-composition describe a query and a key at the same
        position. A model is refused if it is quantised, or if its keys are latent (MLA) or shared between layers.

    Example:
        >>> import circuits
        >>> result = circuits.composition(circuits.load("toy"), into="k")
        >>> list(result.senders("L1H0"))[0]
        'L0H0'
    """
    require_choice("into", into, "qkv")
    with open_model(model) as adapter:
        folding.require_foldable(adapter, "composition from the weights", inputs=True)
        scores = _scores(adapter, into, receiver_layers={head.layer for head in adapter.heads})
        return Composition(into, scores, _baseline(adapter), _notes(adapter, into), adapter.provenance())


def weight_evidence(
    adapter: Adapter, feeders: tuple[Head, ...], heads: tuple[Head, ...], into: str
) -> dict[str, Any] | None:
    """Check a causal finding against the weights: rank a sender among all heads that could feed the same receivers.

    `feeders` are earlier heads that patching showed to feed the input `into` of `heads`, such as the previous-token
    heads of some induction heads. They come in order of importance, and only the first is ranked. Returns None if there
    are no feeders, or if this model's norms cannot be folded into its weights.
    """
    if not feeders or folding.why_not_foldable(adapter, inputs=True):
        return None
    sender = feeders[0]
    receivers = [head for head in heads if head.layer > sender.layer][:_RECEIVERS_IN_EVIDENCE]
    scores = _scores(adapter, into, receiver_layers={head.layer for head in receivers})
    baseline = _baseline(adapter)
    ranking = Composition(into, scores, baseline, notes=(), provenance={}).senders(receivers)
    score = ranking[str(sender)]
    rank = list(ranking).index(str(sender)) + 1
    summary = (
        f"From the weights alone, {sender} ranks {rank} of {len(ranking)} in {into.upper()}-composition with "
        f"{', '.join(map(str, receivers))}: {score:.3f}, where random matrices give {baseline:.3f}."
    )
    summary = " ".join([summary, *_notes(adapter, into)])
    return {"sender": str(sender), "score": score, "rank": rank, "baseline": baseline, "summary": summary}


def _scores(
    adapter: Adapter, into: str, receiver_layers: Iterable[int]
) -> Float[np.ndarray, "sender_layer sender_head receiver_layer receiver_head"]:
    """Score the heads of `receiver_layers` against all earlier heads. Every other entry is NaN."""
    _require_memory(adapter)
    scores = np.full((adapter.n_layers, adapter.n_heads, adapter.n_layers, adapter.n_heads), np.nan)
    senders_by_layer: dict[int, Tensor] = {}
    for layer in sorted(receiver_layers):
        for _, earlier in adapter.sites("z"):  # The layers that have attention.
            if earlier < layer and earlier not in senders_by_layer:
                senders_by_layer[earlier] = _sender_circuits(adapter, earlier)
        receivers = _receiver_circuits(adapter, layer, into)
        for earlier, senders in senders_by_layer.items():
            pair_scores = _pair_scores(senders, receivers).cpu().numpy()
            require(np.isfinite(pair_scores).all(), f"the weights of layer {earlier} or {layer} are not finite")
            scores[earlier, : len(senders), layer, : len(receivers)] = pair_scores
    return scores


def _require_memory(adapter: Adapter) -> None:
    """Refuse to start if the scores (float64) or the matrices (float32) would not fit."""
    purpose = f"the composition scores of {adapter.name}"
    memory.require_room(8 * (adapter.n_layers * adapter.n_heads) ** 2, purpose)
    width = total_head_width(adapter)  # n_heads · d_head
    n_matrices = adapter.n_layers + 6  # One for each layer's senders, and working copies.
    n_floats = n_matrices * width * adapter.d_model + 2 * width**2
    memory.require_room(4 * n_floats, purpose, adapter.device)


def _sender_circuits(adapter: Adapter, layer: int) -> Float[Tensor, "head rank d_model"]:
    """Return each head's reduced OV circuit. Norms are folded in, and a head under `circuits.ablated` is all zeros."""
    return _reduced(inner=effective_output_weights(adapter, layer), outer=folding.input_weights(adapter, "v", layer))


def _receiver_circuits(adapter: Adapter, layer: int, into: str) -> Float[Tensor, "head rank d_model"]:
    if into == "v":
        outer = effective_output_weights(adapter, layer)
    else:
        outer = folding.input_weights(adapter, "k" if into == "q" else "q", layer)
    return _reduced(inner=folding.input_weights(adapter, into, layer), outer=outer)


def _reduced(
    inner: Float[Tensor, "head d_head d_model"], outer: Float[Tensor, "head d_head d_model"]
) -> Float[Tensor, "head rank d_model"]:
    """Return each head's circuit outerᵀ · inner without its orthonormal factor, at unit norm. Zeros stay zeros."""
    circuit = torch.linalg.qr(outer.mT, mode="r").R @ inner
    return circuit / circuit.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-30)


def _pair_scores(
    senders: Float[Tensor, "sender rank d_model"], receivers: Float[Tensor, "receiver rank d_model"]
) -> Float[Tensor, "sender receiver"]:
    """Return the Frobenius norm of the product of each pair of reduced circuits."""
    products = einsum(senders, receivers, "sender i d, receiver j d -> sender i receiver j")
    return products.square().sum((1, 3)).sqrt()


def _baseline(adapter: Adapter) -> float:
    """Return the mean score of heads whose weights are Gaussian noise."""
    d_head = total_head_width(adapter) // adapter.n_heads
    shape = (4, _BASELINE_HEADS, d_head, adapter.d_model)
    W_O, W_V, W_K, W_Q = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return float(_pair_scores(_reduced(inner=W_O, outer=W_V), _reduced(inner=W_K, outer=W_Q)).mean())


def _notes(adapter: Adapter, into: str) -> tuple[str, ...]:
    """Say what the scores leave out on this model."""
    notes = []
    if into != "v" and adapter.has_rotary_positions:
        notes.append(ROTARY_NOTE)
    if into != "v" and any(name == "q" for name, _ in folding.qkv_norms(adapter)):
        notes.append(QK_NORM_NOTE)
    if adapter.has_gated_heads:
        notes.append(GATE_NOTE)
    return tuple(notes)
