"""The hand-built circuit at work on random repeated sequences."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Float32, Int

from circuits import memory, torch_modes
from circuits.errors import require, require_count, require_seed
from circuits.handbuilt import rules
from circuits.handbuilt.builder import HeadWeights, build, building_bytes, head_weights, matrices_bytes, sizes_of
from circuits.handbuilt.toy_model import MAX_ORDER, VOCAB_SIZE, blueprint
from circuits.results import Result, versions

_BATCH_NUMBERS = 10**7
_MOST_BYTES = 6 * 10**9  # A figure needs both heads' whole matrices.


@dataclass(frozen=True, eq=False, repr=False)
class ToyRun(Result):
    """Entry t of `accuracy_by_position` is for the prediction made at position t, of token t + 1."""

    accuracy: float
    accuracy_by_position: Float[np.ndarray, "pos"]
    predictable: Bool[np.ndarray, "pos"]
    chance: float
    provenance: dict[str, Any]
    # For the figures: one sequence on its way through.
    _tokens: Int[np.ndarray, "pos"]
    _patterns: Float32[np.ndarray, "layer query key"]
    _predictions: Int[np.ndarray, "pos"]

    def _weights(self) -> tuple[dict[str, int], list[HeadWeights]]:
        """The named blocks, and the matrices of each layer's first head."""
        about = self.provenance
        blocks, layers = blueprint(about["vocab_size"], len(self._tokens), about["sharpness"], about["order"])
        return blocks, [head_weights(blocks, layer[0]) for layer in layers]

    def _also(self) -> dict[str, Any]:
        return {"example": {"tokens": self._tokens, "patterns": self._patterns, "predictions": self._predictions}}

    @classmethod
    def _restored(cls, content: dict[str, Any]) -> dict[str, Any]:
        return {f"_{name}": value for name, value in content["example"].items()}

    def _rows(self) -> list[dict[str, Any]]:
        return [
            {"position": position, "accuracy": float(accuracy), "predictable": bool(self.predictable[position])}
            for position, accuracy in enumerate(self.accuracy_by_position)
        ]

    def _summary(self) -> str:
        first_pass = self.accuracy_by_position[~self.predictable].mean()
        return (
            f"The toy predicts {self.accuracy:.1%} of the repeat and {first_pass:.1%} of the first pass "
            f"(chance is {self.chance:.1%})."
        )


@torch_modes.default_modes()
def run_toy(
    *,
    vocab_size: int = VOCAB_SIZE,
    length: int = 24,
    sharpness: float = rules.SHARPNESS,
    order: int = 1,
    bos: bool = True,
    replacement: bool = False,
    n_sequences: int = 200,
    seed: int = 0,
) -> ToyRun:
    """Builds the toy and runs it on `length` random tokens, twice over. Token 0 is kept for the BOS."""
    seed = require_seed(seed)
    length = require_count("length", length, 2)
    n_sequences = require_count("the number of sequences", n_sequences, 1, 100_000)
    vocab_size, order = require_count("the vocabulary size", vocab_size, 2), require_count("order", order, 1, MAX_ORDER)
    blocks, layers = blueprint(vocab_size, bos + 2 * length, sharpness, order)
    require(
        replacement or length < vocab_size,
        f"{length} different tokens do not fit a vocabulary of {vocab_size}, one of which is the BOS: "
        "enlarge it, or draw with replacement",
    )
    sizes = sizes_of(blocks, layers)
    need = building_bytes(sizes) + matrices_bytes(sizes)
    memory.require_room(need, f"the toy with {vocab_size:,} tokens", most=_MOST_BYTES)
    model, rng = build(blocks, layers, name="toy"), np.random.default_rng(seed)
    size = max(1, _BATCH_NUMBERS // (blocks["position"] * order * sum(blocks.values())))
    hits = np.zeros(blocks["position"] - 1)
    for start in range(0, n_sequences, size):
        count = min(size, n_sequences - start)
        segment = 1 + np.array([rng.choice(vocab_size - 1, length, replace=replacement) for _ in range(count)])
        tokens = torch.from_numpy(np.hstack([np.zeros((count, int(bos)), dtype=np.int64), segment, segment]))
        hits += (model(tokens).argmax(-1)[:, :-1] == tokens[:, 1:]).sum(0).numpy()
    logits, cache = model.run_with_cache(tokens[:1], names_filter=lambda name: name.endswith("hook_pattern"))

    accuracy, predictable = hits / n_sequences, np.arange(len(hits)) >= bos + length
    settings = {"vocab_size": vocab_size, "length": length, "sharpness": sharpness, "order": order, "bos": bos}
    settings |= {"replacement": replacement, "sequences": n_sequences, "seed": seed}
    return ToyRun(
        float(accuracy[predictable].mean()),
        accuracy,
        predictable,
        1 / (vocab_size - 1),
        {"model": "toy", **settings, "versions": versions()},
        tokens[0].numpy(),
        np.array([cache["pattern", layer][0, 0].numpy() for layer in range(2)]),
        logits[0].argmax(-1).numpy(),
    )
