"""Ready-made rules for the usual kinds of attention head: previous-token, induction, duplicate-token, sink and others.

Each function returns a `Head`, a rule over *blocks*: named ranges of the residual stream, each of which holds one
thing one-hot. `Match(query block, key block, table)` adds `table[i, j]` to the attention score where the two blocks
hold i and j. `Copy(source, target, gain)` adds the attended position's source block to the query's target block.

`sharpness` is the attention score by which the intended key beats the others. The model masks later positions, so a
rule's table may say anything about them.
"""

import numpy as np
from jaxtyping import Bool

from circuits.handbuilt.components import POSITION, TOKEN, Copy, Head, Match

PREVIOUS = "previous"  # The block into which a previous-token head writes the token before.
EARLIER_POSITION = "earlier_position"  # The block into which a duplicate-token head writes where the token stood.
SHARPNESS = 20.0  # Before the softmax: each other key gets e^-20 of the intended key's attention.
# What an induction head adds to the copied token's logit. The logits are the token block, where the current token
# already has 1. A copied token must outweigh that even when the attention is shared among several earlier occurrences.
GAIN = 20.0


def token_block(steps_back: int) -> str:
    """Return the name of the block that holds the token from `steps_back` positions earlier."""
    if steps_back == 0:
        return TOKEN
    if steps_back == 1:
        return PREVIOUS
    return f"{steps_back}_back"


def _positional_head(attended: Bool[np.ndarray, "query key"], sharpness: float, copies: Copy | None) -> Head:
    """Return a head that attends by position alone, evenly to the keys that `attended` marks."""
    return Head([Match(POSITION, POSITION, sharpness * attended)], copies)


def offset(n_ctx: int, steps_back: int, copies: Copy | None = None, sharpness: float = SHARPNESS) -> Head:
    """Return a head that attends from t to t - steps_back, or to position 0 where there is no such position."""
    query, key = np.indices((n_ctx, n_ctx))
    return _positional_head(key == np.maximum(query - steps_back, 0), sharpness, copies)


def previous_token(n_ctx: int, target: str = PREVIOUS, sharpness: float = SHARPNESS) -> Head:
    """Return a head that copies the token before into the block `target`."""
    return offset(n_ctx, 1, Copy(TOKEN, target), sharpness)


def local(n_ctx: int, width: int, sharpness: float = SHARPNESS) -> Head:
    """Return a head that attends evenly to the last `width` positions, and writes nothing."""
    query, key = np.indices((n_ctx, n_ctx))
    return _positional_head(query - key < width, sharpness, copies=None)


def sink(n_ctx: int, sharpness: float = SHARPNESS) -> Head:
    """Return a head that always attends to position 0, and writes nothing."""
    return offset(n_ctx, steps_back=n_ctx, sharpness=sharpness)


def duplicate_token(n_ctx: int, copies: Copy | None = None, sharpness: float = SHARPNESS) -> Head:
    """Return a head that attends to earlier occurrences of the current token, or to position 0 if there are none.

    An earlier occurrence scores 2 × sharpness, and position 0 scores 1 × sharpness. The query's own position holds the
    current token too, so 2 × sharpness is subtracted from its score.
    """
    query, key = np.indices((n_ctx, n_ctx))
    is_first = key == 0
    is_self = key == query
    same_token = Match(TOKEN, TOKEN, 2 * sharpness)
    by_position = Match(POSITION, POSITION, sharpness * is_first - 2 * sharpness * is_self)
    return Head([same_token, by_position], copies)


def induction(gain: float = GAIN, order: int = 1, sharpness: float = SHARPNESS) -> Head:
    """Return an induction head that works by K-composition, and matches the last `order` tokens.

    The query is "my token", and the key is "the token before me", which a head of an earlier layer wrote. They match
    one past the earlier occurrence, and the token there is the prediction.

    Position 0 has no predecessor. There the previous-token head can only attend to position 0 itself, which thereby
    seems to follow its own token, and would tie with position 1. `not_at_start` subtracts 1 from every dimension
    of that key, so that it scores 0 for its own token, like any key that does not match, and less for other tokens.

    Higher orders also match the tokens before these. Each counts half as much as the one after it, so a nearer
    match outweighs all further ones together.
    """
    matches = []
    for steps_back in range(order):
        score = sharpness * 2 ** (order - 1 - steps_back)
        is_nearest = steps_back == 0
        matches.append(Match(token_block(steps_back), token_block(steps_back + 1), score, not_at_start=is_nearest))
    return Head(matches, Copy(TOKEN, TOKEN, gain))


def one_past_earlier(n_ctx: int, sharpness: float = SHARPNESS) -> Head:
    """Return an induction head that works by Q-composition.

    A duplicate-token head of an earlier layer wrote the position at which the current token stood before. This head
    attends to the position after that one, and predicts the token there. For a token that is new, that head wrote
    position 0, so this one predicts the token at position 1.
    """
    next_position = np.eye(n_ctx, k=1)
    return Head([Match(EARLIER_POSITION, POSITION, sharpness * next_position)], Copy(TOKEN, TOKEN, GAIN))
