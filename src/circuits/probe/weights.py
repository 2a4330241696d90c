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

from circuits import memory, progress
from circuits.errors import require, require_choice, require_count, require_seed
from circuits.probe.heads import Head, HeadLike, grid_of, parse_head, parse_heads
from circuits.probe.model import folding
from circuits.probe.model.access import opened
from circuits.probe.model.loading import ModelLike
from circuits.probe.model.vocabulary import Vocabulary
from circuits.probe.model.wiring import Wiring
from circuits.provenance import recorded
from circuits.results import Result

ROTARY_NOTE = (
    "With rotary positions, Q- and K-composition describe a query and a key at the same position; "
    "at other distances the rotation changes the QK circuit."
)
QK_NORM_NOTE = "The norm on queries and keys is folded in by its gain; its division is not linear and is left out."
GATE_NOTE = "The gate on each head's output depends on the input, and is left out."
_BASELINE_DRAWS, _TOKENS_AT_ONCE = 8, 4096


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


@dataclass(frozen=True, eq=False, repr=False)
class OVCopying(Result):
    """Whether attending to a token's embedding raises that token. Heads that read what an MLP made of it score low."""

    eigenvalues: Float[np.ndarray, "layer head"]
    top1: Float[np.ndarray, "layer head"]
    provenance: dict[str, Any]

    def _rows(self) -> list[dict[str, Any]]:
        return [
            {"head": str(Head(*at)), "eigenvalues": float(score), "top1": float(self.top1[at])}
            for at, score in np.ndenumerate(self.eigenvalues)
        ]

    def _content(self) -> dict[str, Any]:
        return {"heads": self._rows(), "provenance": self.provenance}

    @classmethod
    def _restored(cls, content: dict[str, Any]) -> dict[str, Any]:
        rows = content["heads"]
        return {name: np.reshape([row[name] for row in rows], grid_of(rows)) for name in ("eigenvalues", "top1")}

    def _summary(self) -> str:
        top = sorted(self._rows(), key=lambda row: -np.nan_to_num(row["eigenvalues"], nan=-2))[:5]
        lines = [
            f"  {row['head']}  eigenvalues {row['eigenvalues']:+.2f}  top-1 {row['top1']:.0%}"
            for row in top
            if not np.isnan(row["top1"])
        ]
        return "\n".join([f"Copying by the OV circuits of {self.provenance['model']}", *lines])


@recorded
def composition(model: ModelLike, into: str = "k") -> Composition:
    """Q-, K- or V-composition of every pair of heads. Biases are left out, and a head of zeros scores 0."""
    require_choice("into", into, "qkv")
    with opened(model) as wiring:
        folding.require_foldable(wiring, "composition from the weights", inputs=True)
        scores = _scores(wiring, into, {head.layer for head in wiring.heads})
        return Composition(into, scores, _baseline(wiring), _notes(wiring, into), wiring.provenance())


@recorded
def ov_copying(model: ModelLike, *, n_tokens: int = 2000, seed: int = 0) -> OVCopying:
    """For each head's full OV circuit W_E W_V W_O W_U: Σλ / Σ|λ| over its eigenvalues, on all ordinary tokens;
    and the share of `n_tokens` random ones that it ranks above all the others drawn."""
    seed = require_seed(seed)
    n_tokens = require_count("the number of tokens", n_tokens, 2, 20_000)
    with opened(model) as wiring:
        folding.require_foldable(wiring, "copying from the weights", inputs=True)
        tokens = torch.from_numpy(np.random.default_rng(seed).permutation(Vocabulary(wiring).ordinary))
        drawn, d_model = min(n_tokens, len(tokens)), wiring.d_model
        numbers = 2 * drawn**2 + d_model * (2 * drawn + 4 * _TOKENS_AT_ONCE + 3 * d_model + 6 * _width(wiring))
        memory.require_room(4 * numbers, f"ranking {drawn:,} tokens in {wiring.name}", wiring.device)

        def ends(ids: Tensor) -> tuple[Tensor, Tensor]:
            return wiring.embeddings(ids).float(), folding.token_directions(wiring, ids)

        # W_U W_E: eigenvalues do not change when a product is rotated, so the vocabulary is summed out first.
        loop = sum(unembed.T @ embed for embed, unembed in map(ends, tokens.split(_TOKENS_AT_ONCE)))
        embed, unembed = ends(tokens[:n_tokens])
        eigenvalues, top1 = np.full((2, wiring.n_layers, wiring.n_heads), np.nan)
        with progress.step("Reading OV circuits", len(wiring.everywhere("z"))) as advance:
            for _, layer in wiring.everywhere("z"):
                values, outputs = folding.reader(wiring, "v", layer), _writer(wiring, layer)
                circuits = (outputs @ loop @ values.mT).cpu()
                # LAPACK ends the whole process on such input.
                require(circuits.isfinite().all(), f"the OV circuits of layer {layer} are not finite")
                spectrum = torch.linalg.eigvals(circuits)
                eigenvalues[layer, : len(values)] = (spectrum.real.sum(-1) / spectrum.abs().sum(-1)).nan_to_num()
                for head, (value, output) in enumerate(zip(values, outputs, strict=True)):
                    logits = (embed @ value.T) @ (output @ unembed.T)
                    own = logits.diagonal().clone()
                    top1[layer, head] = (own > logits.fill_diagonal_(-torch.inf).amax(-1)).float().mean().item()
                advance(1)
        return OVCopying(eigenvalues, top1, wiring.provenance(seed=seed, n_tokens=len(embed)))


def evidence(wiring: Wiring, feeders: tuple[Head, ...], heads: tuple[Head, ...], into: str) -> dict[str, Any] | None:
    """How the main feeder ranks, by its weights, among all heads that could feed the same receivers."""
    if not feeders or folding.obstacle(wiring, inputs=True):
        return None
    sender = feeders[0]
    receivers = [head for head in heads if head.layer > sender.layer][:5]
    scores = _scores(wiring, into, {head.layer for head in receivers})
    baseline = _baseline(wiring)
    ranking = Composition(into, scores, baseline, (), {}).senders(receivers)
    score, rank = ranking[str(sender)], list(ranking).index(str(sender)) + 1
    summary = (
        f"From the weights alone, {sender} ranks {rank} of {len(ranking)} in {into.upper()}-composition with "
        f"{', '.join(map(str, receivers))}: {score:.3f}, where random matrices give {baseline:.3f}."
    )
    summary = " ".join([summary, *_notes(wiring, into)])
    return {"sender": str(sender), "score": score, "rank": rank, "baseline": baseline, "summary": summary}


def _scores(wiring: Wiring, into: str, receiver_layers: Iterable[int]) -> np.ndarray:
    width, what = _width(wiring), f"the composition scores of {wiring.name}"
    memory.require_room(8 * (wiring.n_layers * wiring.n_heads) ** 2, what)
    memory.require_room(4 * width * ((wiring.n_layers + 6) * wiring.d_model + 2 * width), what, wiring.device)
    scores = np.full((wiring.n_layers, wiring.n_heads) * 2, np.nan)
    written: dict[int, Tensor] = {}
    for layer in sorted(receiver_layers):
        for _, earlier in wiring.everywhere("z"):
            if earlier < layer and earlier not in written:
                written[earlier] = _shrunk(_writer(wiring, earlier), folding.reader(wiring, "v", earlier))
        partner = _writer(wiring, layer) if into == "v" else folding.reader(wiring, "qk".strip(into), layer)
        read = _shrunk(folding.reader(wiring, into, layer), partner)
        for earlier, sent in written.items():
            pairs = _pairs(sent, read).cpu().numpy()
            require(np.isfinite(pairs).all(), f"the weights of layer {earlier} or {layer} are not finite")
            scores[earlier, : len(sent), layer, : len(read)] = pairs
    return scores


def _writer(wiring: Wiring, layer: int) -> Float[Tensor, "head d_head d_model"]:
    """W_O. A head inside `circuits.ablated` writes nothing that depends on its input, so its rows are zero."""
    W_O = folding.writer(wiring, layer)
    for ablation in wiring.ablations:
        W_O[[node.head for node in ablation.nodes if isinstance(node, Head) and node.layer == layer]] = 0
    return W_O


def _shrunk(
    facing: Float[Tensor, "head d_head d_model"], far: Float[Tensor, "head d_head d_model"]
) -> Float[Tensor, "head rank d_model"]:
    """farᵀ facing at unit norm, less the orthonormal factor on its far side."""
    product = torch.linalg.qr(far.mT, mode="r").R @ facing
    return product / product.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-30)


def _pairs(written: Tensor, read: Tensor) -> Float[Tensor, "sender receiver"]:
    return einsum(written, read, "sender i d, receiver j d -> sender i receiver j").square().sum((1, 3)).sqrt()


def _width(wiring: Wiring) -> int:
    return wiring.n_heads * max(wiring.layers[layer].points["z"].width for _, layer in wiring.everywhere("z"))


def _baseline(wiring: Wiring) -> float:
    shape = (4, _BASELINE_DRAWS, _width(wiring) // wiring.n_heads, wiring.d_model)
    a, b, c, d = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return float(_pairs(_shrunk(a, b), _shrunk(c, d)).mean())


def _notes(wiring: Wiring, into: str) -> tuple[str, ...]:
    rotary, normed = (
        wiring.bridge.cfg.positional_embedding_type == "rotary",
        {site for site, _ in folding.head_norms(wiring)},
    )
    gated = any(
        wiring.layers[at].points["q"].gated or "gate" in wiring.blocks[at].attn._modules
        for _, at in wiring.everywhere("q")
    )
    notes = {ROTARY_NOTE: rotary and into != "v", QK_NORM_NOTE: "q" in normed and into != "v", GATE_NOTE: gated}
    return tuple(note for note, applies in notes.items() if applies)
