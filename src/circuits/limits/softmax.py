"""Shows that softmax spreads attention over every key, so that what one key can get shrinks as the context grows.

T is the number of keys. A key's *gap* is the amount by which its attention score exceeds that of all the others.
"""

from collections.abc import Iterable

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
from scipy.special import expit, logit, softmax

from circuits.errors import require, require_count, require_seed
from circuits.limits.curves import Curves, sorted_counts
from circuits.results import versions

_N_DRAWS = 64  # The random sequences of each length over which `sensitivity` takes the largest change.


def weight_for_gap(T: ArrayLike, gap: ArrayLike) -> Float[np.ndarray, "..."]:
    """Compute the attention on one key whose score is `gap` above those of T - 1 others: e^gap / (e^gap + T - 1).

    Args:
        T: The number of keys, at least 1.
        gap: The key's lead in attention score, before the softmax.

    Returns:
        The attention weight. Arrays broadcast, and two numbers give a number.

    Caveats:
        The other keys are taken to score alike. If `gap` is the lead over the best of them, this is a lower bound.

    Example:
        >>> import circuits
        >>> circuits.limits.weight_for_gap([10, 1000], gap=5).round(2).tolist()
        [0.94, 0.13]
    """
    n_other_keys = np.asarray(T, float) - 1
    require(np.all(n_other_keys >= 0), "T counts the keys, and must be at least 1")
    with np.errstate(divide="ignore", invalid="ignore"):
        weight = expit(np.asarray(gap, float) - np.log(n_other_keys))
    # A single key gets all the attention, even with a gap of -inf. Indexing by () makes a 0-d array a number.
    return np.where(n_other_keys == 0, 1.0, weight)[()]


def gap_for_weight(T: ArrayLike, p: ArrayLike) -> Float[np.ndarray, "..."]:
    """Compute the lead in attention score that gives one of T keys the attention p: log(p / (1 - p)) + log(T - 1).

    Args:
        T: The number of keys, above 1.
        p: The key's attention weight, from 0 to 1.

    Returns:
        The gap, so that this is the inverse of `weight_for_gap`. Arrays broadcast, and two numbers give a number.

    Caveats:
        The other keys are taken to score alike. The gap is infinite where p is 0 or 1.

    Example:
        >>> import circuits
        >>> circuits.limits.gap_for_weight([10, 1000], p=0.9).round(2).tolist()
        [4.39, 9.1]
    """
    n_other_keys = np.asarray(T, float) - 1
    p = np.asarray(p, float)
    require(np.all(n_other_keys > 0), "T must be above 1: a single key gets all the attention, whatever its score")
    require(np.all((p >= 0) & (p <= 1)), "p is a share of the attention, from 0 to 1")
    return logit(p) + np.log(n_other_keys)


def dilution(lengths: Iterable[int] = (8, 16, 32, 64, 128, 256, 512), *, sharpness: float = 5.0) -> Curves:
    """Measure how a hand-built previous-token head's attention on the previous token falls as the context grows.

    At the last of T positions, that key leads the T - 1 others by the head's sharpness. A sharpness that grows with
    log(T - 1) holds the attention steady.

    Args:
        lengths: The context lengths, from 3 to 4,096.
        sharpness: The attention score by which the previous token leads. The growing sharpness starts from this
            value at the shortest length.

    Returns:
        `Curves` over the lengths. `measured` has "fixed sharpness" and "growing with log T", and `predicted` has
        `weight_for_gap` for both.

    Caveats:
        In this head all other keys score alike, as they do not in a trained one. Two models are built for each
        length, and their size grows with its square.

    Example:
        >>> import circuits
        >>> curves = circuits.limits.dilution([8, 128], sharpness=3)
        >>> {name: attention.round(2).tolist() for name, attention in curves.measured.items()}
        {'fixed sharpness': [0.74, 0.14], 'growing with log T': [0.74, 0.74]}
    """
    T = sorted_counts("a length", lengths, low=3, high=4096)
    gaps_by_curve = {
        "fixed sharpness": np.full(len(T), sharpness),
        "growing with log T": sharpness + np.log((T - 1) / (T[0] - 1)),
    }
    measured = {}
    for name, gaps in gaps_by_curve.items():
        attention = [_attention_on_previous_token(int(length), gap) for length, gap in zip(T, gaps, strict=True)]
        measured[name] = np.array(attention)
    return Curves(
        title="Softmax dilutes a fixed lead",
        x_label="keys",
        y_label="attention on the wanted key",
        x=T,
        measured=measured,
        predicted={name: weight_for_gap(T, gaps) for name, gaps in gaps_by_curve.items()},
        provenance={"sharpness": sharpness, "versions": versions()},
    )


def _attention_on_previous_token(length: int, gap: float) -> float:
    """Build the toy induction model, and return its previous-token head's attention from the last position."""
    # Imported here, so that the rest of this module works without loading torch.
    import torch

    from circuits.handbuilt import induction_model
    from circuits.probe.model.running.open_model import open_model

    # The adapter runs the model with hooks. These ones store the attention pattern of layer 0 in `cache`.
    with open_model(induction_model(vocab_size=2, n_ctx=length, sharpness=gap)) as adapter:
        cache, hooks = adapter.recording([("pattern", 0)])
        adapter.run(torch.ones(1, length, dtype=torch.long), hooks)
    pattern = cache["pattern", 0][0, 0]  # Of the only sequence and the only head in layer 0.
    return pattern[-1, -2].item()


def sensitivity(
    lengths: Iterable[int] = (16, 64, 256, 1024, 4096), *, bound: float = 1.0, width: int = 16, seed: int = 0
) -> Curves:
    """Measure how far attention's output at the last position moves when one other token is replaced (Hahn 2020).

    Tokens are random unit vectors, and serve as queries, keys and values. With scores within ±`bound`, no key gets
    more than `weight_for_gap(T, 2 * bound)`, and the output moves by at most twice that weight: O(1/T).

    Args:
        lengths: The context lengths T, from 2 to 65,536.
        bound: The largest size of an attention score.
        width: The width of a token's vector.
        seed: The seed of the tokens.

    Returns:
        `Curves` over the lengths. Under "largest change", `measured` has the largest of 64 random draws, and
        `predicted` has the upper limit.

    Caveats:
        Random draws stay well below the worst case. The limit needs bounded scores: a head whose scores grow with
        log T escapes it.

    Example:
        >>> import circuits
        >>> curves = circuits.limits.sensitivity([16, 256])
        >>> curves.measured["largest change"].round(2).tolist(), curves.predicted["largest change"].round(2).tolist()
        ([0.12, 0.01], [0.66, 0.06])
    """
    seed = require_seed(seed)
    width = require_count("width", width, low=2, high=256)
    require(0 <= bound < np.inf, f"bound must be zero or more, not {bound}")
    T = sorted_counts("a length", lengths, low=2, high=65_536)
    rng = np.random.default_rng(seed)
    largest_changes = []
    for length in T:
        largest_changes.append(max(_output_change(rng, length, width, bound) for _ in range(_N_DRAWS)))
    return Curves(
        title="One token's influence fades as 1/T, under its bound",
        x_label="tokens",
        y_label="change of the output",
        x=T,
        measured={"largest change": np.array(largest_changes)},
        predicted={"largest change": 2 * weight_for_gap(T, 2 * bound)},
        provenance={"bound": bound, "width": width, "seed": seed, "versions": versions(packages=())},
        _log_y=True,
    )


def _output_change(rng: np.random.Generator, length: int, width: int, bound: float) -> float:
    """Draw two sequences that differ in their first token, and return the distance between their last outputs."""
    vectors = rng.normal(size=(length + 1, width))
    vectors /= np.linalg.norm(vectors, axis=-1, keepdims=True)
    original = vectors[1:]
    replaced = np.delete(vectors, 1, axis=0)

    def last_output(x: Float[np.ndarray, "pos width"]) -> Float[np.ndarray, "width"]:
        return softmax(bound * x @ x[-1]) @ x

    return float(np.linalg.norm(last_output(original) - last_output(replaced)))
