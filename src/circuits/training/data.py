"""Training sequences: BOS, a passage of distinct random tokens, then stretches copied from anywhere in it.

The passage's length and each stretch's source vary, so only matching tokens predicts a copy.
"""

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

VOCABULARY, CONTEXT = 64, 48
PASSAGE, STRETCH = (8, 32), (8, 20)  # Least and most tokens.
EARLY, LATE = slice(2, 8), slice(-8, None)  # Predictions that the in-context score compares.


def batch(
    rng: np.random.Generator, size: int, period: int | None
) -> tuple[Int[Tensor, "size pos"], Bool[Tensor, "size pos-1"]]:
    """Tokens, and which predictions earlier tokens determine. With `period`, the passage always has that length
    and simply repeats, so that a fixed offset predicts it too."""
    tokens, predictable = np.zeros((size, CONTEXT), np.int64), np.zeros((size, CONTEXT), bool)
    for row in range(size):
        length = period or int(rng.integers(*PASSAGE, endpoint=True))
        passage = 1 + rng.permutation(VOCABULARY - 1)[:length]
        sources, known = list(range(length)), [False] * length
        while len(sources) < CONTEXT:
            stretch = length if period else min(length, int(rng.integers(*STRETCH, endpoint=True)))
            start = int(rng.integers(length - stretch + 1))
            sources += range(start, start + stretch)
            known += [False] + [True] * (stretch - 1)
        tokens[row, 1:], predictable[row, 1:] = passage[sources[: CONTEXT - 1]], known[: CONTEXT - 1]
    return torch.from_numpy(tokens), torch.from_numpy(predictable[:, 1:])
