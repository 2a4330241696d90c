"""Synthetic training sequences, on which a small transformer learns induction.

A sequence is BOS (token 0), then a passage of distinct random tokens, then spans copied from anywhere in that passage.
The passage's length and each span's start vary. So a fixed offset does not predict a copy: the model must find the
current token's earlier occurrence, and predict the token that followed it.
"""

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

D_VOCAB = 64  # Tokens, including BOS.
N_CTX = 48  # Tokens in a sequence, including BOS.
MIN_PASSAGE_LENGTH = 8  # Tokens. The predictions before this position have no repeat to use.
MAX_PASSAGE_LENGTH = 32  # Tokens. This leaves a third of the sequence for copies.
MIN_SPAN_LENGTH = 8  # Tokens. All but the first token of a span can be predicted.
MAX_SPAN_LENGTH = 20  # Tokens.


def sample_batch(
    rng: np.random.Generator, batch_size: int, period: int | None
) -> tuple[Int[Tensor, "batch pos"], Bool[Tensor, "batch pos-1"]]:
    """Return random sequences, and for each position whether induction can predict the next token.

    With `period`, the passage always has that length and simply repeats, so that a fixed offset predicts it too.
    """
    tokens = np.zeros((batch_size, N_CTX), np.int64)
    predictable = np.zeros((batch_size, N_CTX - 1), bool)
    for row in range(batch_size):
        tokens[row, 1:], predictable[row] = _sample_sequence(rng, period)
    return torch.from_numpy(tokens), torch.from_numpy(predictable)


def _sample_sequence(rng: np.random.Generator, period: int | None) -> tuple[Int[np.ndarray, "pos-1"], list[bool]]:
    """Return the tokens after BOS, and for each whether it continues a copied span."""
    if period is None:
        passage_length = int(rng.integers(MIN_PASSAGE_LENGTH, MAX_PASSAGE_LENGTH, endpoint=True))
    else:
        passage_length = period
    passage = 1 + rng.permutation(D_VOCAB - 1)[:passage_length]

    passage_indices = list(range(passage_length))  # For each token of the sequence, its place in the passage.
    predictable = [False] * passage_length
    while len(passage_indices) < N_CTX:
        if period is None:
            span_length = min(passage_length, int(rng.integers(MIN_SPAN_LENGTH, MAX_SPAN_LENGTH, endpoint=True)))
        else:
            span_length = passage_length
        start = int(rng.integers(passage_length - span_length + 1))
        passage_indices += range(start, start + span_length)
        predictable += [False] + [True] * (span_length - 1)  # Nothing tells where a span starts.
    return passage[passage_indices[: N_CTX - 1]], predictable[: N_CTX - 1]
