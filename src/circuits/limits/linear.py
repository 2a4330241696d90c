"""Shows that linear attention (Katharopoulos et al. 2020), whose state has a fixed size, recalls only so many pairs."""

import math
from collections.abc import Iterable

import numpy as np
from scipy.special import softmax

from circuits.errors import require_count, require_seed
from circuits.limits.curves import Curves, sorted_counts
from circuits.results import versions

_N_VALUE_TOKENS = 64  # The tokens from which each pair's value is drawn, so that chance is 1/64.
_N_DRAWS = 8  # The sets of pairs over which each accuracy is averaged.
_SCORE_SCALE = 1e4  # Multiplies the dot products, so that the softmax attends to the best key alone.


def linear_attention(
    pairs: Iterable[int] = (4, 8, 16, 32, 64, 128, 256, 512), *, width: int = 32, seed: int = 0
) -> Curves:
    """Compare linear with softmax attention on an induction head's lookup: store pairs [A][B], then ask for each A.

    Both get the same keys and values. Keys are unit vectors, orthogonal as long as they fit, and values are one-hot.
    Linear attention adds key ⊗ value to its state at each step and reads query · state. Softmax keeps every key.

    Args:
        pairs: The numbers of stored pairs to try, each at most 4,096.
        width: The width of a key, and so the number of orthogonal keys that fit.
        seed: The seed of the keys and the values.

    Returns:
        `Curves` over the number of pairs. `measured` has the accuracy of "softmax attention" and "linear attention".

    Caveats:
        Nothing is trained, and this is the plainest linear attention: it has no feature map, gate or delta rule.

    Example:
        >>> import circuits
        >>> accuracy = circuits.limits.linear_attention([16, 512], width=16).measured
        >>> accuracy["softmax attention"].tolist(), (accuracy["linear attention"] > 0.5).tolist()
        ([1.0, 1.0], [True, False])
    """
    seed = require_seed(seed)
    width = require_count("width", width, low=4, high=1024)
    pair_counts = sorted_counts("the number of pairs", pairs, low=1, high=4096)
    rng = np.random.default_rng(seed)
    mean_accuracies = []
    for n_pairs in pair_counts:
        draws = [_lookup_accuracies(rng, n_pairs, width) for _ in range(_N_DRAWS)]
        mean_accuracies.append(np.mean(draws, axis=0))
    softmax_accuracy, linear_accuracy = np.array(mean_accuracies).T
    return Curves(
        title=f"A state of width {width} overflows",
        x_label="stored pairs",
        y_label="accuracy of the lookup",
        x=pair_counts,
        measured={"softmax attention": softmax_accuracy, "linear attention": linear_accuracy},
        predicted={},
        provenance={"width": width, "seed": seed, "versions": versions(packages=())},
    )


def _lookup_accuracies(rng: np.random.Generator, n_pairs: int, width: int) -> tuple[float, float]:
    """Draw pairs, query each with its own key, and return the accuracy of softmax and of linear attention."""
    n_bases = math.ceil(n_pairs / width)
    orthonormal_bases = [np.linalg.qr(rng.normal(size=(width, width))).Q for _ in range(n_bases)]
    keys = np.vstack(orthonormal_bases)[:n_pairs]
    answers = rng.integers(_N_VALUE_TOKENS, size=n_pairs)
    values = np.eye(_N_VALUE_TOKENS)[answers]

    softmax_output = softmax(_SCORE_SCALE * keys @ keys.T, axis=-1) @ values

    state = np.zeros((width, _N_VALUE_TOKENS))
    for key, value in zip(keys, values, strict=True):
        state += np.outer(key, value)
    linear_output = keys @ state

    return (softmax_output.argmax(-1) == answers).mean(), (linear_output.argmax(-1) == answers).mean()
