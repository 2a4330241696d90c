"""Sequences that have no answers to read off: text, and probes whose attention is scored."""

from dataclasses import dataclass

from jaxtyping import Int
from torch import Tensor


@dataclass(frozen=True)
class Corpus:
    """Sequences to run. Queries of the same `group` are not independent; padding has group -1."""

    tokens: Int[Tensor, "example pos"]
    group: Int[Tensor, "example pos"]
    repeats_of: Int[Tensor, "example pos"]  # The tokens that say where to look: `tokens`, except for a null.
