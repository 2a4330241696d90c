"""Softmax spreads its attention over every key, so what one key can get shrinks with the context."""

from collections.abc import Iterable

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
from scipy.special import expit, logit, softmax

from circuits.errors import require, require_count, require_seed
from circuits.limits.curves import Curves, counts
from circuits.results import versions


def weight_for_gap(T: ArrayLike, gap: ArrayLike) -> Float[np.ndarray, "..."]:
    """The attention on one key whose score is `gap` above those of T - 1 others: e^gap / (e^gap + T - 1)."""
    others = np.asarray(T, float) - 1
    require(np.all(others >= 0), "T counts the keys, and must be at least 1")
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(others == 0, 1.0, expit(np.asarray(gap, float) - np.log(others)))[()]


def gap_for_weight(T: ArrayLike, p: ArrayLike) -> Float[np.ndarray, "..."]:
    """The gap that gives one of T keys the attention p: log(p / (1 - p)) + log(T - 1). Infinite at 0 and 1."""
    others, p = np.asarray(T, float) - 1, np.asarray(p, float)
    require(np.all(others > 0), "T must be above 1: a single key gets all the attention, whatever its score")
    require(np.all((p >= 0) & (p <= 1)), "p is a share of the attention, from 0 to 1")
    return logit(p) + np.log(others)


def dilution(lengths: Iterable[int] = (8, 16, 32, 64, 128, 256, 512), *, sharpness: float = 5.0) -> Curves:
    """The toy's previous-token head at the last of T positions, where one key leads T - 1 others by its sharpness.

    Raising the sharpness by log(T - 1) from its value at the first length holds the attention steady.
    """
    import torch

    from circuits import torch_modes
    from circuits.handbuilt import induction_model

    T = counts("a length", lengths, 3, 4096)

    def attention(length: int, gap: float) -> float:
        model, name = induction_model(2, length, sharpness=gap), "blocks.0.attn.hook_pattern"
        with torch_modes.default_modes():
            _, cache = model.run_with_cache(torch.ones(1, length, dtype=torch.long), names_filter=name)
        return cache[name][0, 0, -1, -2].item()

    gaps = {
        "fixed sharpness": np.full(len(T), sharpness),
        "growing with log T": sharpness + np.log((T - 1) / (T[0] - 1)),
    }
    return Curves(
        "Softmax dilutes a fixed lead",
        "keys",
        "attention on the wanted key",
        T,
        {name: np.array([attention(int(n), c) for n, c in zip(T, gap, strict=True)]) for name, gap in gaps.items()},
        {name: weight_for_gap(T, gap) for name, gap in gaps.items()},
        {"sharpness": sharpness, "versions": versions()},
    )


def sensitivity(
    lengths: Iterable[int] = (16, 64, 256, 1024, 4096), *, bound: float = 1.0, width: int = 16, seed: int = 0
) -> Curves:
    """How far the last position's output moves when one other token is replaced (Hahn 2020), at most over 64 trials.

    Tokens are random unit vectors and serve as queries, keys and values; scores lie within ±`bound`. No key
    then gets more than `weight_for_gap(T, 2 * bound)`, and the output moves by at most twice that: O(1/T).
    """
    seed = require_seed(seed)
    width = require_count("width", width, 2, 256)
    require(0 <= bound < np.inf, f"bound must be zero or more, not {bound}")
    T, rng = counts("a length", lengths, 2, 65_536), np.random.default_rng(seed)

    def moved(length: int) -> float:
        tokens = rng.normal(size=(length + 1, width))
        tokens /= np.linalg.norm(tokens, axis=-1, keepdims=True)
        before, after = (softmax(bound * x @ x[-1]) @ x for x in (tokens[1:], np.delete(tokens, 1, axis=0)))
        return float(np.linalg.norm(before - after))

    return Curves(
        "One token's influence fades as 1/T, under its bound",
        "tokens",
        "change of the output",
        T,
        {"largest change": np.array([max(moved(length) for _ in range(64)) for length in T])},
        {"largest change": 2 * weight_for_gap(T, 2 * bound)},
        {"bound": bound, "width": width, "seed": seed, "versions": versions(())},
        _log_y=True,
    )
