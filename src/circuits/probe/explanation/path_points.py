"""Draws, for each example, points on a way from 0 to 1 at which to take gradients, so that their mean is the integral.

Two sharp softmaxes in a row can put all of the integral on a hundredth of the way, which evenly spread points would
miss. So each example's stretch is halved for as long as the metric changes mostly in one half, and a half is drawn by
its share of the change. A weight makes up for the uneven chances.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from jaxtyping import Float

PerExample = Float[np.ndarray, "example"]
_STRETCHES = 2  # Of equal length. Each example has a point in each.
_MOST_HALVINGS = 8
_UNEVEN_SHARE = 0.6  # Of the change. Halving stops once the steeper halves have no more than this.
_NEGLIGIBLE_CHANGE = 0.01  # Of the task's effect. A stretch on which the metric changes less is not halved.
_LEAST_CHANCE = 0.05  # Of the flatter half, where edges may still have a gradient.


@dataclass(frozen=True)
class Points:
    """For each example, how far it is along the way, from 0 to 1, and the weight of its gradient there."""

    scale: PerExample
    weight: PerExample


def draw_points(
    metric_at: Callable[[PerExample], PerExample], n_examples: int, gap: float, rng: np.random.Generator
) -> list[Points]:
    """Return the points. `metric_at` runs each example at a point of its own, and `gap` is the task's effect."""

    def point_between(start: PerExample, at_start: PerExample, at_end: PerExample) -> Points:
        length = 1 / _STRETCHES
        weight = np.full(n_examples, length)
        for _ in range(_MOST_HALVINGS):
            at_middle = metric_at(start + length / 2)
            first, second = abs(at_middle - at_start), abs(at_end - at_middle)
            is_negligible = (weight / length * (first + second)).mean() <= _NEGLIGIBLE_CHANGE * gap
            is_even = np.maximum(first, second).sum() <= _UNEVEN_SHARE * (first + second).sum()
            if is_negligible or is_even:
                break
            chance = np.divide(second, first + second, out=np.full(n_examples, 0.5), where=first + second > 0)
            chance = chance.clip(_LEAST_CHANCE, 1 - _LEAST_CHANCE)
            takes_second = rng.random(n_examples) < chance
            length /= 2
            start = start + length * takes_second
            weight = weight / (2 * np.where(takes_second, chance, 1 - chance))
            at_start = np.where(takes_second, at_middle, at_start)
            at_end = np.where(takes_second, at_end, at_middle)
        evenly_spread = (rng.permutation(n_examples) + rng.random()) / n_examples
        return Points(start + length * evenly_spread, weight)

    ends = [np.full(n_examples, index / _STRETCHES) for index in range(_STRETCHES + 1)]
    metrics = list(map(metric_at, ends))
    return [point_between(start, *at_ends) for start, at_ends in zip(ends, pairwise(metrics), strict=False)]
