"""Kinds of head, as rules. `c`, the sharpness, is the score by which the wanted key beats the others."""

import numpy as np
from jaxtyping import Bool

from circuits.handbuilt.builder import POSITION, TOKEN, Copy, Head, Match

PREVIOUS, EARLIER = "previous", "earlier_position"
SHARPNESS = 20.0
# The logits are the token block, where the current token already has 1. The copy must outvote it even when
# the attention is shared among several earlier occurrences.
GAIN = 20.0


def _by_position(wanted: Bool[np.ndarray, "query key"], c: float, copies: Copy | None) -> Head:
    return Head([Match(POSITION, POSITION, c * wanted)], copies)


def slot(steps: int) -> str:
    """The name of the block that holds the token `steps` back."""
    return {0: TOKEN, 1: PREVIOUS}.get(steps, f"{steps}_back")


def offset(T: int, steps: int, copies: Copy | None = None, c: float = SHARPNESS) -> Head:
    """Attends from t to t - steps, or to position 0 where there is no such position."""
    query, key = np.indices((T, T))
    return _by_position(key == np.maximum(query - steps, 0), c, copies)


def previous_token(T: int, target: str = PREVIOUS, c: float = SHARPNESS) -> Head:
    return offset(T, 1, Copy(TOKEN, target), c)


def local(T: int, width: int, c: float = SHARPNESS) -> Head:
    query, key = np.indices((T, T))
    return _by_position(query - key < width, c, None)


def sink(T: int, c: float = SHARPNESS) -> Head:
    return offset(T, T, None, c)


def duplicate_token(T: int, copies: Copy | None = None, c: float = SHARPNESS) -> Head:
    """An earlier equal token scores 2c. Position 0 scores c, as the place to rest; the query itself nothing."""
    query, key = np.indices((T, T))
    return Head(
        [Match(TOKEN, TOKEN, 2 * c), Match(POSITION, POSITION, c * (key == 0) - 2 * c * (key == query))], copies
    )


def induction(gain: float = GAIN, order: int = 1, c: float = SHARPNESS) -> Head:
    """K-composition: the query is "my token", and the key is "the token before me", which a head of an earlier
    layer wrote. They match one past the earlier occurrence, and the token there is the prediction.

    Position 0 has no predecessor. The previous-token head can only attend to position 0 itself, which thereby
    claims to follow its own token, and would tie with position 1. So its key is lowered by one.

    Higher orders also match the tokens before these. Each counts half as much as the one after it, so a nearer
    match outweighs all further ones together.
    """
    terms = [Match(slot(i), slot(i + 1), c * 2 ** (order - 1 - i), not_at_start=i == 0) for i in range(order)]
    return Head(terms, Copy(TOKEN, TOKEN, gain))


def one_past_earlier(T: int, c: float = SHARPNESS) -> Head:
    """Q-composition: the query is the position that a duplicate-token head found, plus one; the key is a position."""
    return Head([Match(EARLIER, POSITION, c * np.eye(T, k=1))], Copy(TOKEN, TOKEN, GAIN))
