"""Whether each head's OV circuit copies tokens, judged by the weights alone (Elhage et al. 2021).

The full OV circuit E W_V W_O W_U is a [vocab, vocab] matrix: how much attending to one token raises the logit of
another. E holds the tokens' embeddings, by default as the first layer leaves them. A head copies if attending to a
token raises that same token. There are two measures of this:

1. Σλ / Σ|λ| over the circuit's eigenvalues, which is 1 if all are positive. The nonzero eigenvalues of a product stay
   the same from AB to BA, so they are taken from W_O (W_U E) W_V, which is only [d_head, d_head].
2. On a random sample of tokens, how a token's own logit ranks among those of the sample, as in `ov_table`.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from circuits import memory, progress
from circuits.errors import require, require_choice, require_count, require_seed
from circuits.probe.engine.known_tokens import probe_vocabulary
from circuits.probe.model.anatomy import folding
from circuits.probe.model.bridge.adapter import Adapter
from circuits.probe.model.loading.any_model import ModelLike
from circuits.probe.model.running.open_model import open_model
from circuits.probe.nodes import Head, head_grid_shape
from circuits.probe.weights.effective_embedding import EMBEDDINGS, TokenEmbeddings, for_layer
from circuits.probe.weights.head_matrices import total_head_width
from circuits.probe.weights.token_circuits import DECIMALS, ov_weights, rank_own_token, unembeddings
from circuits.provenance import records_options
from circuits.results import Result

_TOKENS_AT_ONCE = 4096  # W_U E is summed over chunks of this many tokens, so that neither is copied whole.
_MAX_SAMPLE = 20_000  # Tokens. Ranking them takes a square matrix of this size for each head.
_HEADS_IN_SUMMARY = 5  # The copiers, and the suppressors, that the repr lists.
_MEASURES = ("eigenvalues", "top1", "bottom10")


@dataclass(frozen=True, eq=False, repr=False)
class OVCopying(Result):
    """For each head, whether attending to a token raises that token's logit. NaN where there is no head.

    Attributes:
        eigenvalues: Σλ / Σ|λ| over the eigenvalues of the full OV circuit, from −1 (suppresses) to 1 (copies).
        top1: The share of the sampled tokens that raise their own logit more than any other's in the sample.
        bottom10: The share whose own logit is among the ten of the sample that they lower most.
    """

    eigenvalues: Float[np.ndarray, "layer head"]
    top1: Float[np.ndarray, "layer head"]
    bottom10: Float[np.ndarray, "layer head"]
    provenance: dict[str, Any]

    def _rows(self) -> list[dict[str, Any]]:
        return [
            {"head": str(Head(layer, head))} | {name: float(getattr(self, name)[layer, head]) for name in _MEASURES}
            for layer, head in np.ndindex(self.eigenvalues.shape)
        ]

    def _json_fields(self) -> dict[str, Any]:
        return {"heads": self._rows(), "provenance": self.provenance}

    @classmethod
    def _fields_from_json(cls, content: dict[str, Any]) -> dict[str, Any]:
        rows = content["heads"]
        return {name: np.reshape([row[name] for row in rows], head_grid_shape(rows)) for name in _MEASURES}

    def _summary(self) -> str:
        lines = [
            f"Copying by the OV circuits of {self.provenance['model']}, on {self.provenance['embedding']} embeddings"
        ]
        for title, sign, measure, label in (
            ("Copiers", 1, "top1", "top-1"),
            ("Suppressors", -1, "bottom10", "bottom-10"),
        ):
            rows = [row for row in self._rows() if sign * row["eigenvalues"] > 0]
            rows.sort(key=lambda row: (-np.nan_to_num(row[measure]), -sign * row["eigenvalues"]))
            if rows:
                lines.append(f"  {title}:")
            for row in rows[:_HEADS_IN_SUMMARY]:
                share = "" if np.isnan(row[measure]) else f"  {label} {row[measure]:.0%}"
                lines.append(f"    {row['head']}  eigenvalues {row['eigenvalues']:+.2f}{share}")
        return "\n".join(lines)


@records_options
def ov_copying(model: ModelLike, *, n_tokens: int = 2000, embedding: str = "effective", seed: int = 0) -> OVCopying:
    """Score whether each head's full OV circuit raises the logit of the token that it attends to.

    It uses the weights, with the norms folded in, and no prompts. It takes the tokens that the model knows.

    Args:
        model: A name, a folder, or a loaded model.
        n_tokens: How many random tokens `top1` and `bottom10` rank against each other, from 2 to 20,000.
        embedding: "effective" for what the first layer made of a token, or "raw" for its row of W_E.
        seed: Chooses those tokens.

    Returns:
        An `OVCopying` with three [layer, head] arrays. `eigenvalues` is Σλ / Σ|λ| over the circuit's eigenvalues, from
        −1 to 1. `top1` is the share of the sampled tokens that raise their own logit more than any other's among them,
        and `bottom10` the share whose own logit is among the ten that they lower most.

    Caveats:
        Neither the size of a head's output nor where it attends plays a part. The shares fall as `n_tokens` grows.
        Raw embeddings can give the wrong sign, since heads read what the first layer made of them. A model is refused
        if it is quantised, or if its keys are latent (MLA) or shared between layers.

    Example:
        >>> import circuits
        >>> copying = circuits.ov_copying(circuits.load("toy"))
        >>> round(float(copying.eigenvalues[1, 0]), 2), float(copying.top1[1, 0])
        (1.0, 1.0)
    """
    seed = require_seed(seed)
    n_tokens = require_count("the number of tokens", n_tokens, 2, _MAX_SAMPLE)
    require_choice("embedding", embedding, EMBEDDINGS)
    with open_model(model) as adapter:
        folding.require_foldable(adapter, "copying from the weights", inputs=True)
        vocabulary = probe_vocabulary(adapter)
        tokens = torch.from_numpy(np.random.default_rng(seed).permutation(vocabulary.ordinary_ids))
        sample = tokens[:n_tokens]
        _require_memory(adapter, len(sample))
        embeddings = TokenEmbeddings(vocabulary, embedding)
        layers = [layer for _, layer in adapter.sites("z")]  # Those that have attention.
        W_U_E = _unembed_then_embed(embeddings, tokens)
        embedded = embeddings.of(sample)
        unembedded = unembeddings(embeddings, sample)

        eigenvalues, top1, bottom10 = np.full((3, adapter.n_layers, adapter.n_heads), np.nan)
        with progress.step("Reading OV circuits", len(layers)) as advance:
            for layer in layers:
                W_V, W_O = ov_weights(embeddings, layer)
                eigenvalues[layer, : len(W_V)] = _eigenvalue_scores(W_O @ for_layer(layer, W_U_E) @ W_V, layer)
                normalised = embeddings.normalised(layer, embedded)
                for head in range(len(W_V)):
                    table = (normalised @ W_V[head]) @ (W_O[head] @ unembedded.T)
                    own_token = rank_own_token(table.round_(decimals=DECIMALS))
                    top1[layer, head] = own_token.top1
                    bottom10[layer, head] = own_token.bottom10
                advance(1)
        provenance = adapter.provenance(seed=seed, n_tokens=len(sample), embedding=embedding, **vocabulary.settings)
        return OVCopying(eigenvalues, top1, bottom10, provenance)


def _require_memory(adapter: Adapter, n_sampled: int) -> None:
    """Refuse to start if the float32 matrices would not fit."""
    logits = 4 * n_sampled**2
    token_vectors = (6 * n_sampled + 10 * _TOKENS_AT_ONCE) * adapter.d_model
    weights = (5 * adapter.d_model + 6 * total_head_width(adapter)) * adapter.d_model
    purpose = f"ranking {n_sampled:,} tokens in {adapter.name}"
    memory.require_room(4 * (logits + token_vectors + weights), purpose, adapter.device)


def _unembed_then_embed(
    embeddings: TokenEmbeddings, tokens: Int[Tensor, "token"]
) -> Float[Tensor, "2 d_model d_model"]:
    """Return W_U E over these tokens, with the embeddings of layer 0 and with those of the later layers."""
    adapter = embeddings.adapter
    product = torch.zeros(2, adapter.d_model, adapter.d_model, device=adapter.device)
    with progress.step("Embedding the vocabulary", len(tokens)) as advance:
        for chunk in tokens.split(_TOKENS_AT_ONCE):
            product += unembeddings(embeddings, chunk).T @ embeddings.of(chunk)
            advance(len(chunk))
    return product


def _eigenvalue_scores(circuits: Float[Tensor, "head d_head d_head"], layer: int) -> Float[Tensor, "head"]:
    """Return Σλ / Σ|λ| for each head, or 0 for a head of zeros."""
    circuits = circuits.cpu()
    # LAPACK ends the whole process if it is given NaN or infinity.
    require(circuits.isfinite().all(), f"the OV circuits of layer {layer} are not finite")
    eigenvalues = torch.linalg.eigvals(circuits)
    return (eigenvalues.real.sum(-1) / eigenvalues.abs().sum(-1)).nan_to_num()
