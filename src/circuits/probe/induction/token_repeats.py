"""What came before each token of a window. No model is asked."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Int

TOKEN_KINDS = {
    "repeat": "The token before it has come earlier with this same follower, so copying is right.",
    "misleading": "The token before it has come earlier, but only with other followers, so copying is wrong.",
    "new": "The token before it has not come earlier, so there is nothing to copy.",
}
REPEAT, MISLEADING, NEW = range(3)


class Recurrence(NamedTuple):
    """Of the prediction of each token. The earlier occurrences are those of the token before it: for a `repeat`, only
    those with the same follower. `distance` is to the nearest, and `match` counts the tokens that agree up to the one
    that agrees longest. Both are 0 for a `new` token."""

    kind: Int[np.ndarray, "pos"]
    distance: Int[np.ndarray, "pos"]
    match: Int[np.ndarray, "pos"]


def recurrence(tokens: Int[np.ndarray, "pos"]) -> Recurrence:
    kind, distance, match = np.zeros((3, len(tokens)), np.int32)
    kind[:] = NEW
    agreeing = np.zeros(len(tokens) + 1, np.int32)  # At j + 1, how many tokens up to j agree with those up to `at`.
    for at in range(1, len(tokens) - 1):
        same = tokens[:at] == tokens[at]
        agreeing[1 : at + 1] = (agreeing[:at] + 1) * same
        if len(earlier := same.nonzero()[0]):
            right = earlier[tokens[earlier + 1] == tokens[at + 1]]
            kind[at + 1], earlier = (REPEAT, right) if len(right) else (MISLEADING, earlier)
            distance[at + 1], match[at + 1] = at - earlier[-1], agreeing[earlier + 1].max()
    return Recurrence(kind, distance, match)
