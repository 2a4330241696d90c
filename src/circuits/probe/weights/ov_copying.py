"""Whether a head's OV circuit copies tokens, from the weights alone (Elhage et al. 2021)."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from circuits import memory, progress
from circuits.errors import require, require_count, require_seed
from circuits.probe.model.anatomy import folding
from circuits.probe.model.anatomy.vocabulary import Vocabulary
from circuits.probe.model.loading.any_model import ModelLike
from circuits.probe.model.running.access import open_model
from circuits.probe.nodes import Head, grid_of
from circuits.probe.weights.head_matrices import effective_output_weights, total_head_width
from circuits.provenance import records_options
from circuits.results import Result

_TOKENS_AT_ONCE = 4096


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


@records_options
def ov_copying(model: ModelLike, *, n_tokens: int = 2000, seed: int = 0) -> OVCopying:
    """For each head's full OV circuit W_E W_V W_O W_U: Σλ / Σ|λ| over its eigenvalues, on all ordinary tokens;
    and the share of `n_tokens` random ones that it ranks above all the others drawn."""
    seed = require_seed(seed)
    n_tokens = require_count("the number of tokens", n_tokens, 2, 20_000)
    with open_model(model) as adapter:
        folding.require_foldable(adapter, "copying from the weights", inputs=True)
        tokens = torch.from_numpy(np.random.default_rng(seed).permutation(Vocabulary(adapter).ordinary))
        drawn, d_model = min(n_tokens, len(tokens)), adapter.d_model
        numbers = 2 * drawn**2 + d_model * (
            2 * drawn + 4 * _TOKENS_AT_ONCE + 3 * d_model + 6 * total_head_width(adapter)
        )
        memory.require_room(4 * numbers, f"ranking {drawn:,} tokens in {adapter.name}", adapter.device)

        def ends(ids: Tensor) -> tuple[Tensor, Tensor]:
            return adapter.embeddings(ids).float(), folding.token_directions(adapter, ids)

        # W_U W_E: eigenvalues do not change when a product is rotated, so the vocabulary is summed out first.
        loop = sum(unembed.T @ embed for embed, unembed in map(ends, tokens.split(_TOKENS_AT_ONCE)))
        embed, unembed = ends(tokens[:n_tokens])
        eigenvalues, top1 = np.full((2, adapter.n_layers, adapter.n_heads), np.nan)
        with progress.step("Reading OV circuits", len(adapter.sites("z"))) as advance:
            for _, layer in adapter.sites("z"):
                values, outputs = folding.input_weights(adapter, "v", layer), effective_output_weights(adapter, layer)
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
        return OVCopying(eigenvalues, top1, adapter.provenance(seed=seed, n_tokens=len(embed)))
