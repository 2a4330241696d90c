"""Classify each token of a text by whether induction could predict it. This reads token ids, and runs no model.

Induction predicts that the current token will be followed by whatever followed it before. In `A B ... A ?`, the token
at `?` is a "repeat" if it is B, and "misleading" if it is not. If A has not come before, it is "new".
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Int

TOKEN_KINDS = {
    "repeat": "The token before it has come earlier with this same follower, so copying is right.",
    "misleading": "The token before it has come earlier, but only with other followers, so copying is wrong.",
    "new": "The token before it has not come earlier, so there is nothing to copy.",
}
# Arrays hold a kind as its index in TOKEN_KINDS.
REPEAT = 0
MISLEADING = 1
NEW = 2


class TokenRepeats(NamedTuple):
    """For each token, what came earlier that could help to predict it.

    The *occurrences* that count are the earlier ones of the token before it. For a repeat, only those count that were
    followed by this same token.

    Attributes:
        kind: `REPEAT`, `MISLEADING` or `NEW`.
        distance: How many tokens back the nearest occurrence is. 0 for a new token.
        match: The longest run of tokens that ends both at the token before it and at an occurrence. In
            `X A B ... X A B`, the last B has a match of 2. 0 for a new token.
    """

    kind: Int[np.ndarray, "pos"]
    distance: Int[np.ndarray, "pos"]
    match: Int[np.ndarray, "pos"]


def find_repeats(tokens: Int[np.ndarray, "pos"]) -> TokenRepeats:
    """Classify every token of one sequence, in time quadratic in its length."""
    kind = np.full(len(tokens), NEW, np.int32)
    distance = np.zeros(len(tokens), np.int32)
    match = np.zeros(len(tokens), np.int32)
    # At index j + 1: how many tokens agree, counting backwards from position j and from position `current`.
    match_lengths = np.zeros(len(tokens) + 1, np.int32)
    for current in range(1, len(tokens) - 1):
        predicted = current + 1
        is_same_token = tokens[:current] == tokens[current]
        # A match that ended one token earlier grows by one where the tokens agree, and breaks off elsewhere.
        match_lengths[1 : current + 1] = (match_lengths[:current] + 1) * is_same_token
        occurrences = is_same_token.nonzero()[0]
        if not len(occurrences):
            continue
        with_same_follower = occurrences[tokens[occurrences + 1] == tokens[predicted]]
        if len(with_same_follower):
            kind[predicted] = REPEAT
            occurrences = with_same_follower
        else:
            kind[predicted] = MISLEADING
        distance[predicted] = current - occurrences[-1]
        match[predicted] = match_lengths[occurrences + 1].max()
    return TokenRepeats(kind, distance, match)
