"""Measures how well the toy, a two-layer induction circuit with hand-set weights, predicts repeated random tokens.

Each sequence is a BOS, a segment of random tokens (the first pass), and the same segment again (the repeat).
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Float32, Int
from torch import Tensor

from circuits import memory, torch_modes
from circuits.errors import require, require_count, require_seed
from circuits.handbuilt import rules
from circuits.handbuilt.builder import build, bytes_to_build_model, sizes_of
from circuits.handbuilt.nonzero_weights import NonzeroWeights, weights
from circuits.handbuilt.toy_model import MAX_ORDER, VOCAB_SIZE, induction_model, toy_blocks_and_layers
from circuits.results import Result, versions
from circuits.store.native_model import logits_and_patterns

_ACTIVATIONS_PER_BATCH = 10**7  # Numbers, counted as a residual stream for each head of a layer: 40 MB.
_MAX_BUILD_BYTES = 6 * 10**9  # Even if more is free, since the figure of the weights builds the model again.


@dataclass(frozen=True, eq=False, repr=False)
class ToyRun(Result):
    """The toy's next-token accuracy on repeated random sequences.

    Attributes:
        accuracy: The mean over the predictable positions.
        accuracy_by_position: Entry t is for the prediction made at position t, of token t + 1.
        predictable: Whether position t is in the repeat, where induction gives the next token.
        chance: The accuracy of a uniform guess among the tokens other than the BOS.
    """

    accuracy: float
    accuracy_by_position: Float[np.ndarray, "pos"]
    predictable: Bool[np.ndarray, "pos"]
    chance: float
    provenance: dict[str, Any]
    # For the figures: one example sequence, the pattern of each layer's first head on it, and the predicted tokens.
    _tokens: Int[np.ndarray, "pos"]
    _patterns: Float32[np.ndarray, "layer query key"]
    _predictions: Int[np.ndarray, "pos"]

    def _weights(self) -> NonzeroWeights:
        """Build the model that was run again, and read its weights."""
        model = induction_model(
            vocab_size=self.provenance["vocab_size"],
            n_ctx=len(self._tokens),
            sharpness=self.provenance["sharpness"],
            order=self.provenance["order"],
        )
        return weights(model)

    def _top_level_json_fields(self) -> dict[str, Any]:
        """Return the private fields, as the JSON stores them."""
        return {"example": {"tokens": self._tokens, "patterns": self._patterns, "predictions": self._predictions}}

    @classmethod
    def _fields_from_json(cls, content: dict[str, Any]) -> dict[str, Any]:
        """Read the private fields back from the JSON."""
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


@torch_modes.default_modes()  # No gradients, and none of the caller's autocast or default dtype and device.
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
    """Build the toy induction model, and measure its accuracy on random tokens that are shown twice.

    Args:
        vocab_size: The number of tokens. Token 0 is kept for the BOS, and is never drawn.
        length: The number of random tokens in the segment that is repeated.
        sharpness: The attention score by which the intended key beats the others.
        order: How many of the last tokens the induction head matches.
        bos: Whether each sequence starts with the BOS.
        replacement: Whether a token can occur more than once in a segment.
        n_sequences: How many sequences are drawn.
        seed: The seed of the draw.

    Returns:
        A `ToyRun` with `accuracy` on the repeat, `accuracy_by_position`, `predictable` and `chance`. Its figures are
        "accuracy", "weights" and "sequence".

    Caveats:
        With `replacement`, a token can have had several different tokens after it, so even a perfect circuit
        misses some. Without it, the first pass is below chance: the toy guesses among the tokens so far, which never
        come next.

    Example:
        >>> import circuits
        >>> circuits.handbuilt.run_toy()
        The toy predicts 100.0% of the repeat and 0.0% of the first pass (chance is 1.6%).
    """
    seed = require_seed(seed)
    length = require_count("length", length, low=2)
    n_sequences = require_count("the number of sequences", n_sequences, low=1, high=100_000)
    vocab_size = require_count("the vocabulary size", vocab_size, low=2)
    order = require_count("order", order, low=1, high=MAX_ORDER)
    n_bos = 1 if bos else 0
    n_ctx = n_bos + 2 * length
    # The widths of the residual stream's named blocks, and each layer's heads as rules over those blocks.
    blocks, layers = toy_blocks_and_layers(vocab_size, n_ctx, sharpness, order)
    require(
        replacement or length < vocab_size,
        f"{length} different tokens do not fit a vocabulary of {vocab_size}, one of which is the BOS: "
        "enlarge it, or draw with replacement",
    )
    sizes = sizes_of(blocks, layers)
    memory.require_room(bytes_to_build_model(sizes), f"the toy with {vocab_size:,} tokens", limit=_MAX_BUILD_BYTES)
    model = build(blocks, layers, name="toy")

    rng = np.random.default_rng(seed)
    batch_size = max(1, _ACTIVATIONS_PER_BATCH // (n_ctx * sizes.n_heads * sizes.d_model))
    n_correct = np.zeros(n_ctx - 1)
    for start in range(0, n_sequences, batch_size):
        n_rows = min(batch_size, n_sequences - start)
        tokens = _draw_sequences(rng, n_rows, vocab_size, length, n_bos=n_bos, replacement=replacement)
        predictions = model(tokens).argmax(-1)
        n_correct += (predictions[:, :-1] == tokens[:, 1:]).sum(0).numpy()
    accuracy_by_position = n_correct / n_sequences
    predictable = np.arange(n_ctx - 1) >= n_bos + length

    example_tokens = tokens[0]
    example_logits, example_patterns = logits_and_patterns(model, example_tokens)
    return ToyRun(
        accuracy=float(accuracy_by_position[predictable].mean()),
        accuracy_by_position=accuracy_by_position,
        predictable=predictable,
        chance=1 / (vocab_size - 1),
        provenance={
            "model": "toy",
            "vocab_size": vocab_size,
            "length": length,
            "sharpness": sharpness,
            "order": order,
            "bos": bos,
            "replacement": replacement,
            "sequences": n_sequences,
            "seed": seed,
            "versions": versions(),
        },
        _tokens=example_tokens.numpy(),
        _patterns=np.array([layer_patterns[0].numpy() for layer_patterns in example_patterns]),
        _predictions=example_logits.argmax(-1).numpy(),
    )


def _draw_sequences(
    rng: np.random.Generator, n_rows: int, vocab_size: int, length: int, *, n_bos: int, replacement: bool
) -> Int[Tensor, "batch pos"]:
    """Draw rows of `n_bos` zeros, then `length` random tokens other than zero, then the same tokens again."""
    segments = 1 + np.array([rng.choice(vocab_size - 1, length, replace=replacement) for _ in range(n_rows)])
    bos_column = np.zeros((n_rows, n_bos), dtype=np.int64)
    return torch.from_numpy(np.hstack([bos_column, segments, segments]))
