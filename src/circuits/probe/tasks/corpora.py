"""Sequences that have no answers to read off: text, and probes whose attention is scored."""

from dataclasses import dataclass

from jaxtyping import Int
from torch import Tensor

from circuits.errors import require

MAX_TEXT_CHARACTERS = 10**6


@dataclass(frozen=True)
class Corpus:
    """Sequences to run. Queries of the same `group` are not independent; padding has group -1."""

    tokens: Int[Tensor, "example pos"]
    group: Int[Tensor, "example pos"]
    repeats_of: Int[Tensor, "example pos"]  # The tokens that say where to look: `tokens`, except for a null.


def require_text(text: str) -> None:
    require(isinstance(text, str), f"text must be the text itself, not a {type(text).__name__}")
    require(
        len(text) <= MAX_TEXT_CHARACTERS, f"the text is longer than the limit of {MAX_TEXT_CHARACTERS:,} characters"
    )
    require(text.strip(), "the text is empty")
