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
3. Scale these reduced circuits to unit norm, and turn them so that their rows are orthogonal. The rows' lengths are
   then the singular values, and the norm of the product of two circuits is the score.

A score is small even for a perfect pair: two circuits of rank r with equal singular values reach at most 1/√r. So
each pair gets two more numbers.

- Its *ceiling* is the score that it would have if each direction that the sender writes were one that the receiver
  reads, the strongest with the strongest. It is √Σ(sᵢ rᵢ)² over the two lists of singular values.
- Its *overlap* is the share of the sender's output, in squared norm, that lies in the subspace that the receiver reads.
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
_UNREAD = 1e-4  # A direction counts as not read if its singular value is under this share of the largest.
_FULL_OVERLAP = 0.95  # From here on, the repr calls a pair perfect or nearly so.
_PAIRS_IN_SUMMARY = 5  # The highest-scoring pairs that the repr lists.
_RECEIVERS_IN_EVIDENCE = 5  # The receivers that `weight_evidence` averages over and names in its sentence.
_COLUMNS = ("score", "ceiling", "overlap")  # Of a pair's row. The result has an array for each, named in the plural.
_INPUT_NAMES = {"q": "queries", "k": "keys", "v": "values"}

ByPair = Float[np.ndarray, "sender_layer sender_head receiver_layer receiver_head"]


@dataclass(frozen=True, eq=False, repr=False)
class Composition(Result):
    """The composition scores of every pair of heads.

    Attributes:
        into: The receivers' input: "q", "k" or "v".
        scores: From 0 to 1. NaN unless the sender's layer is before the receiver's.
        ceilings: The highest score that each pair could have, with its circuits' singular values.
        overlaps: The share of the sender's output that the receiver reads, from 0 to 1.
        baseline: The score of random matrices of the same shapes.
        baseline_overlap: Their overlap, which is d_head / d_model.
        notes: What the scores leave out on this model.
    """

    into: str
    scores: ByPair
    ceilings: ByPair
    overlaps: ByPair
    baseline: float
    baseline_overlap: float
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
            measures = {column: float(getattr(self, f"{column}s")[tuple(index)]) for column in _COLUMNS}
            rows.append({"sender": str(sender), "receiver": str(receiver), **measures})
        return rows

    def _json_fields(self) -> dict[str, Any]:
        scalars = {key: value for key, value in vars(self).items() if not isinstance(value, np.ndarray)}
        return scalars | {"pairs": self._rows()}

    @classmethod
    def _fields_from_json(cls, content: dict[str, Any]) -> dict[str, Any]:
        shape = content["provenance"]["shape"]
        arrays = {f"{column}s": np.full([*shape, *shape], np.nan) for column in _COLUMNS}
        for row in content["pairs"]:
            index = (*parse_head(row["sender"]), *parse_head(row["receiver"]))
            for column in _COLUMNS:
                arrays[f"{column}s"][index] = row[column]
        return arrays

    def _summary(self) -> str:
        lines = [f"{self.into.upper()}-composition in {self.provenance['model']}"]
        has_ceilings = not np.isnan(self.baseline_overlap)
        best_rows = sorted(self._rows(), key=lambda row: -row["score"])[:_PAIRS_IN_SUMMARY]
        for row in best_rows:
            score = f"{row['score']:.3f}"
            if has_ceilings:
                score = (
                    f"the {_INPUT_NAMES[self.into]} read {row['overlap']:.0%} of what it writes; "
                    f"score {score}, of at most {row['ceiling']:.3f} at these ranks"
                )
            lines.append(f"  {row['sender']} -> {row['receiver']}  {score}")
        reading = f"read {self.baseline_overlap:.0%}, and " if has_ceilings else ""
        lines.append(f"Random matrices {reading}score {self.baseline:.3f}.")
        if best_rows and best_rows[0]["overlap"] >= _FULL_OVERLAP > self.baseline_overlap:
            lines.append(self._describe_full_overlap(best_rows[0]))
        return "\n".join([*lines, *self.notes])

    def _describe_full_overlap(self, row: dict[str, Any]) -> str:
        sentence = f"{row['sender']} -> {row['receiver']} is a perfect pair, or nearly: what is written is read."
        if row["score"] < _FULL_OVERLAP * row["ceiling"]:
            sentence += (
                f" Its score stays under the ceiling because the {_INPUT_NAMES[self.into]} also weigh other "
                "directions, such as those of positions."
            )
        return sentence


@records_options
def composition(model: ModelLike, into: str = "k") -> Composition:
    """Score how much each head's queries, keys or values read from each earlier head's output.

    This is the Q-, K- or V-composition of Elhage et al. 2021. It uses the weights alone, with the norms folded in.

    Args:
        model: A name, a folder, or a loaded model.
        into: The input of the later head: "q", "k" or "v".

    Returns:
        A `Composition`. Its `scores` are [sender layer, sender head, receiver layer, receiver head], `baseline` is the
        score of random matrices, and `senders(receivers)` ranks the earlier heads. `ceilings` says how high each
        score could be at those ranks, and `overlaps` what share of the sender's output the receiver reads.

    Caveats:
        A high score shows that two heads can communicate, and not that they do on any input. Biases are left out, and
        a head of zeros scores 0. With rotary positions, Q- and K-composition describe a query and a key at the same
        position. A model is refused if it is quantised, or if its keys are latent (MLA) or shared between layers.

    Example:
        >>> import circuits
        >>> result = circuits.composition(circuits.load("toy"), into="k")
        >>> list(result.senders("L1H0"))[0], round(float(result.overlaps[0, 0, 1, 0]), 2)
        ('L0H0', 0.98)
    """
    require_choice("into", into, "qkv")
    with open_model(model) as adapter:
        folding.require_foldable(adapter, "composition from the weights", inputs=True)
        return _measure(adapter, into, receiver_layers={head.layer for head in adapter.heads})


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
    measured = _measure(adapter, into, receiver_layers={head.layer for head in receivers})
    ranking = measured.senders(receivers)
    score = ranking[str(sender)]
    rank = list(ranking).index(str(sender)) + 1
    ceiling = float(np.mean([measured.ceilings[(*sender, *receiver)] for receiver in receivers]))
    overlap = float(np.mean([measured.overlaps[(*sender, *receiver)] for receiver in receivers]))
    summary = (
        f"From the weights alone, {sender} ranks {rank} of {len(ranking)} in {into.upper()}-composition with "
        f"{', '.join(map(str, receivers))}, whose {_INPUT_NAMES[into]} read {overlap:.0%} of what it writes. "
        f"Its composition score is {score:.3f}, of at most {ceiling:.3f}. "
        f"Random matrices read {measured.baseline_overlap:.0%}, and score {measured.baseline:.3f}."
    )
    return {
        "sender": str(sender),
        "score": score,
        "ceiling": ceiling,
        "overlap": overlap,
        "rank": rank,
        "baseline": measured.baseline,
        "summary": " ".join([summary, *measured.notes]),
    }


def _measure(adapter: Adapter, into: str, receiver_layers: Iterable[int]) -> Composition:
    """Score the heads of `receiver_layers` against all earlier heads. Every other entry is NaN."""
    _require_memory(adapter)
    shape = (adapter.n_layers, adapter.n_heads)
    measures = np.full((len(_COLUMNS), *shape, *shape), np.nan)
    senders_by_layer: dict[int, Tensor] = {}
    for layer in sorted(receiver_layers):
        for _, earlier in adapter.sites("z"):  # The layers that have attention.
            if earlier < layer and earlier not in senders_by_layer:
                senders_by_layer[earlier] = _sender_circuits(adapter, earlier)
        receivers = _receiver_circuits(adapter, layer, into)
        for earlier, senders in senders_by_layer.items():
            pair_measures = _pair_measures(senders, receivers).cpu().numpy()
            measures[:, earlier, : len(senders), layer, : len(receivers)] = pair_measures
    scores, ceilings, overlaps = measures
    baseline, baseline_overlap = _baselines(adapter)
    return Composition(
        into, scores, ceilings, overlaps, baseline, baseline_overlap, _notes(adapter, into), adapter.provenance()
    )


def _require_memory(adapter: Adapter) -> None:
    """Refuse to start if the scores (float64) or the matrices (float32) would not fit."""
    purpose = f"the composition scores of {adapter.name}"
    memory.require_room(8 * len(_COLUMNS) * (adapter.n_layers * adapter.n_heads) ** 2, purpose)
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
    """Return each head's circuit outerᵀ · inner without its orthonormal factor, at unit norm. Zeros stay zeros.

    Its rows are orthogonal, and the longest comes first.
    """
    circuit = torch.linalg.qr(outer.mT, mode="r").R @ inner
    # LAPACK ends the whole process if it is given NaN or infinity.
    require(circuit.isfinite().all(), "the weights of the heads are not finite, or too large to multiply")
    in_float64 = circuit.cpu().double()
    singular_vectors = torch.linalg.eigh(in_float64 @ in_float64.mT).eigenvectors.flip(-1)
    circuit = singular_vectors.mT.to(circuit) @ circuit
    return circuit / circuit.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-30)


def _pair_measures(
    senders: Float[Tensor, "sender rank d_model"], receivers: Float[Tensor, "receiver rank d_model"]
) -> Float[Tensor, "3 sender receiver"]:
    """Return the score, the ceiling and the overlap of each pair of reduced circuits."""
    sender_spectra = senders.square().sum(-1)  # The squares of the singular values, the largest first.
    receiver_spectra = receivers.square().sum(-1)
    products = einsum(senders, receivers, "sender i d, receiver j d -> sender receiver i j")
    by_direction = products.square().sum(-2)  # What each of the receiver's directions takes in.
    scores = by_direction.sum(-1).sqrt()

    rank = min(senders.shape[1], receivers.shape[1])
    ceilings = (sender_spectra[:, :rank] @ receiver_spectra[:, :rank].T).sqrt()

    is_read = receiver_spectra > _UNREAD**2 * receiver_spectra[:, :1]
    overlaps = (by_direction / receiver_spectra).where(is_read, 0).sum(-1)
    return torch.stack([scores, ceilings, overlaps])


def _baselines(adapter: Adapter) -> tuple[float, float]:
    """Return the mean score of heads whose weights are Gaussian noise, and their expected overlap."""
    d_head = total_head_width(adapter) // adapter.n_heads
    shape = (4, _BASELINE_HEADS, d_head, adapter.d_model)
    W_O, W_V, W_K, W_Q = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    scores = _pair_measures(_reduced(inner=W_O, outer=W_V), _reduced(inner=W_K, outer=W_Q))[0]
    return float(scores.mean()), min(1.0, d_head / adapter.d_model)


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
