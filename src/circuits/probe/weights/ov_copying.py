"""Whether each head's OV circuit copies tokens, judged by the weights alone (Elhage et al. 2021).

The full OV circuit W_E W_V W_O W_U is a [vocab, vocab] matrix: how much attending to one token raises the logit of
another. A head copies if attending to a token raises that same token. There are two measures of this:

1. Σλ / Σ|λ| over the circuit's eigenvalues, which is 1 if all are positive. The nonzero eigenvalues of a product stay
   the same from AB to BA, so they are taken from W_O (W_U W_E) W_V, which is only [d_head, d_head].
2. On a random sample of tokens, the share whose own logit is raised more than that of any other in the sample.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from circuits import memory, progress
from circuits.errors import require, require_count, require_seed
from circuits.probe.model.anatomy import folding
from circuits.probe.model.anatomy.vocabulary import Vocabulary
from circuits.probe.model.bridge.adapter import Adapter
from circuits.probe.model.loading.any_model import ModelLike
from circuits.probe.model.running.open_model import open_model
from circuits.probe.nodes import Head, head_grid_shape
from circuits.probe.weights.head_matrices import effective_output_weights, total_head_width
from circuits.provenance import records_options
from circuits.results import Result

_TOKENS_AT_ONCE = 4096  # W_U W_E is summed over chunks of this many tokens, so that neither is copied whole.
_MAX_SAMPLE = 20_000  # Tokens. Ranking them takes a square matrix of this size for each head.
_HEADS_IN_SUMMARY = 5  # The highest-scoring heads that the repr lists.


@dataclass(frozen=True, eq=False, repr=False)
class OVCopying(Result):
    """For each head, whether attending to a token's embedding raises that token's logit. NaN where there is no head.

    Attributes:
        eigenvalues: Σλ / Σ|λ| over the eigenvalues of the full OV circuit, from −1 (suppresses) to 1 (copies).
        top1: The share of the sampled tokens that raise their own logit more than any other's in the sample.
    """

    eigenvalues: Float[np.ndarray, "layer head"]
    top1: Float[np.ndarray, "layer head"]
    provenance: dict[str, Any]

    def _rows(self) -> list[dict[str, Any]]:
        return [
            {"head": str(Head(layer, head)), "eigenvalues": float(score), "top1": float(self.top1[layer, head])}
            for (layer, head), score in np.ndenumerate(self.eigenvalues)
        ]

    def _json_fields(self) -> dict[str, Any]:
        return {"heads": self._rows(), "provenance": self.provenance}

    @classmethod
    def _fields_from_json(cls, content: dict[str, Any]) -> dict[str, Any]:
        rows = content["heads"]
        shape = head_grid_shape(rows)
        return {
            "eigenvalues": np.reshape([row["eigenvalues"] for row in rows], shape),
            "top1": np.reshape([row["top1"] for row in rows], shape),
        }

    def _summary(self) -> str:
        rows = [row for row in self._rows() if not np.isnan(row["top1"])]
        best_rows = sorted(rows, key=lambda row: -row["eigenvalues"])[:_HEADS_IN_SUMMARY]
        lines = [
            f"  {row['head']}  eigenvalues {row['eigenvalues']:+.2f}  top-1 {row['top1']:.0%}" for row in best_rows
        ]
        return "\n".join([f"Copying by the OV circuits of {self.provenance['model']}", *lines])


@records_options
def ov_copying(model: ModelLike, *, n_tokens: int = 2000, seed: int = 0) -> OVCopying:
    """Score whether each head's full OV circuit, W_E W_V W_O W_U, raises the logit of the token that it attends to.

    It uses the weights alone, with the norms folded in. Special, banned and untrained tokens are left out.

    Args:
        model: A name, a folder, or a loaded model.
        n_tokens: How many random tokens `top1` ranks against each other, from 2 to 20,000.
        seed: Chooses those tokens.

    Returns:
        An `OVCopying` with two [layer, head] arrays. `eigenvalues` is Σλ / Σ|λ| over the circuit's eigenvalues, from
        −1 to 1. `top1` is the share of the sampled tokens that raise their own logit more than any other's among them.

    Caveats:
        The circuit starts from the raw embedding, so a head that copies what an MLP made of it scores low. Where a head
        attends plays no part. `top1` falls as `n_tokens` grows. A model is refused if it is quantised, or if its keys
        are latent (MLA) or shared between layers.

    Example:
        >>> import circuits
        >>> copying = circuits.ov_copying(circuits.load("toy"))
        >>> round(float(copying.eigenvalues[1, 0]), 2), float(copying.top1[1, 0])
        (1.0, 1.0)
    """
    seed = require_seed(seed)
    n_tokens = require_count("the number of tokens", n_tokens, 2, _MAX_SAMPLE)
    with open_model(model) as adapter:
        folding.require_foldable(adapter, "copying from the weights", inputs=True)
        tokens = torch.from_numpy(np.random.default_rng(seed).permutation(Vocabulary(adapter).ordinary_ids))
        sample = tokens[:n_tokens]
        _require_memory(adapter, len(sample))
        W_U_W_E = _unembed_then_embed(adapter, tokens)
        embeddings = adapter.embeddings(sample).float()
        # [token, d_model]: columns of W_U, centred over the vocabulary and with the final norm folded in.
        unembeddings = folding.token_directions(adapter, sample)

        eigenvalues, top1 = np.full((2, adapter.n_layers, adapter.n_heads), np.nan)
        with progress.step("Reading OV circuits", len(adapter.sites("z"))) as advance:
            for _, layer in adapter.sites("z"):  # The layers that have attention.
                W_V = folding.input_weights(adapter, "v", layer).mT  # [head, d_model, d_head]
                W_O = effective_output_weights(adapter, layer)  # [head, d_head, d_model], zero for an ablated head.
                n_heads = len(W_V)
                eigenvalues[layer, :n_heads] = _eigenvalue_scores(W_O @ W_U_W_E @ W_V, layer)
                for head in range(n_heads):
                    top1[layer, head] = _top1_share((embeddings @ W_V[head]) @ (W_O[head] @ unembeddings.T))
                advance(1)
        return OVCopying(eigenvalues, top1, adapter.provenance(seed=seed, n_tokens=len(sample)))


def _require_memory(adapter: Adapter, n_sampled: int) -> None:
    """Refuse to start if the float32 matrices would not fit."""
    logits = 2 * n_sampled**2
    token_vectors = (2 * n_sampled + 4 * _TOKENS_AT_ONCE) * adapter.d_model
    weights = (3 * adapter.d_model + 6 * total_head_width(adapter)) * adapter.d_model
    purpose = f"ranking {n_sampled:,} tokens in {adapter.name}"
    memory.require_room(4 * (logits + token_vectors + weights), purpose, adapter.device)


def _unembed_then_embed(adapter: Adapter, tokens: Int[Tensor, "token"]) -> Float[Tensor, "d_model d_model"]:
    """Return W_U W_E over these tokens."""
    chunks = tokens.split(_TOKENS_AT_ONCE)
    products = (folding.token_directions(adapter, chunk).T @ adapter.embeddings(chunk).float() for chunk in chunks)
    return sum(products)  # type: ignore[return-value]


def _eigenvalue_scores(circuits: Float[Tensor, "head d_head d_head"], layer: int) -> Float[Tensor, "head"]:
    """Return Σλ / Σ|λ| for each head, or 0 for a head of zeros."""
    circuits = circuits.cpu()
    # LAPACK ends the whole process if it is given NaN or infinity.
    require(circuits.isfinite().all(), f"the OV circuits of layer {layer} are not finite")
    eigenvalues = torch.linalg.eigvals(circuits)
    return (eigenvalues.real.sum(-1) / eigenvalues.abs().sum(-1)).nan_to_num()


def _top1_share(logits: Float[Tensor, "attended_token predicted_token"]) -> float:
    """Return the share of rows whose diagonal entry is greater than all their others. The diagonal is overwritten."""
    same_token = logits.diagonal().clone()
    best_other_token = logits.fill_diagonal_(-torch.inf).amax(-1)
    return (same_token > best_other_token).float().mean().item()
