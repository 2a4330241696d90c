"""Draws points on the way from each example's corrupt embedding to its clean one, at which to take gradients.

The mean gradient over that way is the integral of EAP-IG. Two sharp softmaxes in a row can put all of it on a hundredth
of the way, which evenly spread points would miss. So each example's stretch is halved for as long as the metric changes
mostly in one half, and a half is drawn by its share of the change. A weight makes up for the uneven chances.
"""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import torch
from jaxtyping import Float

from circuits.probe.discovery.circuit_runner import METRIC, CircuitRunner
from circuits.probe.engine.edge_gates import EdgeGates

PerExample = Float[np.ndarray, "example"]
_STRETCHES = 2  # Of equal length. Each example has a point in each.
_MOST_HALVINGS = 8
_UNEVEN_SHARE = 0.6  # Of the change. Halving goes on while the steeper halves have more than this,
_NEGLIGIBLE_CHANGE = 0.01  # and while the change is more than this share of the task's effect.
_LEAST_CHANCE = 0.05  # Of the flatter half, where edges may still have a gradient.


@dataclass(frozen=True)
class Points:
    """For each example, how far its embedding has come, from 0 to 1, and the weight of its gradient there."""

    scale: PerExample
    weight: PerExample


def draw_points(runner: CircuitRunner, gates: EdgeGates, rng: np.random.Generator) -> list[Points]:
    """Return points for the circuit that these gates open. The weighted sum of their gradients estimates the mean."""
    n_examples = len(runner.task)
    gap = abs((runner.clean - runner.empty)[:, METRIC].mean())

    def metric_at(scale: PerExample) -> PerExample:
        scaled = replace(gates, embed_scale=torch.tensor(scale, dtype=torch.float32).to(gates.values.device))
        return runner.run_gates({"scaled": lambda: scaled})["scaled"][:, METRIC]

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
    metrics = [runner.empty[:, METRIC], *map(metric_at, ends[1:])]
    return [point_between(start, *at_ends) for start, at_ends in zip(ends, pairwise(metrics), strict=False)]
