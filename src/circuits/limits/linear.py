"""Linear attention (Katharopoulos et al. 2020) keeps a state of fixed size, which holds only so many pairs."""

from collections.abc import Iterable

import numpy as np
from scipy.special import softmax

from circuits.errors import require_count, require_seed
from circuits.limits.curves import Curves, counts
from circuits.results import versions

_VALUES, _TRIALS, _SHARPNESS = 64, 8, 1e4


def linear_attention(
    pairs: Iterable[int] = (4, 8, 16, 32, 64, 128, 256, 512), *, width: int = 32, seed: int = 0
) -> Curves:
    """The toy's lookup: store pairs [A][B], then ask for each A. Both methods get the same keys and values.

    Keys are unit vectors of `width` numbers, orthogonal while they fit, and values are one-hot. Linear attention
    adds key ⊗ value to its state at each step and reads query · state; softmax keeps every key.
    """
    seed = require_seed(seed)
    width = require_count("width", width, 4, 1024)
    stored, rng = counts("the number of pairs", pairs, 1, 4096), np.random.default_rng(seed)

    def accuracy(count: int) -> tuple[float, float]:
        bases = [np.linalg.qr(rng.normal(size=(width, width))).Q for _ in range(-(-count // width))]
        keys, answers = np.vstack(bases)[:count], rng.integers(_VALUES, size=count)
        values, state = np.eye(_VALUES)[answers], np.zeros((width, _VALUES))
        for key, value in zip(keys, values, strict=True):
            state += np.outer(key, value)
        exact = softmax(_SHARPNESS * keys @ keys.T, axis=-1) @ values
        return (exact.argmax(-1) == answers).mean(), ((keys @ state).argmax(-1) == answers).mean()

    exact, linear = np.array([np.mean([accuracy(count) for _ in range(_TRIALS)], axis=0) for count in stored]).T
    return Curves(
        f"A state of width {width} overflows",
        "stored pairs",
        "accuracy of the lookup",
        stored,
        {"softmax attention": exact, "linear attention": linear},
        {},
        {"width": width, "seed": seed, "versions": versions(())},
    )
