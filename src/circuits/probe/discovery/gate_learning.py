"""Learned gates, after Bhaskar et al. 2024 (Edge Pruning).

Each edge has a ranking, at first minus the log of its rank. Gates are nearly binary around the ranking of the last
edge that fits in the circuit, and noisy, so that no edge is kept for the sake of a few examples. The gradient
passes through a wider sigmoid. Adam lowers the KL, and holds the mean metric to the whole model's.
"""

from collections.abc import Iterator

import numpy as np
from scipy.special import expit

from circuits.probe.discovery.edge_gradients import EdgeGradients
from circuits.probe.discovery.graph import Mask, Scores

RATE, NOISE = 0.25, 0.15
SHARP, WIDE = 0.15, 0.6  # The widths of the two sigmoids.
CANDIDATES = 4  # For each edge of the circuit. The others are dropped for good, which makes runs sparse.
METRIC_WEIGHT, INSISTENCE = 4.0, 0.3  # On the metric's distance, and on the sum of that over the steps.
_LEVEL, _BATCHES, _TRIES, _MANY_EDGES = 0.02, 4, 3, 500
_MOMENTUM, _MEMORY, _HEAD_START, _NEGLIGIBLE = 0.7, 0.95, 2, 1e-5


class Learner:
    def __init__(self, gradients: EdgeGradients, initial_scores: Scores, within: Mask) -> None:
        self.gradients, self.graph = gradients, gradients.runner.graph
        ranks = np.argsort(np.argsort(-np.where(within, initial_scores, -np.inf), kind="stable"))
        self.ranking = np.where(within, -np.log(ranks + _HEAD_START), -np.inf)
        self.mean, self.square = np.zeros((2, len(initial_scores)))
        self.steps, self.distance, self.pull = 0, 0.0, 0.0

    def circuit(self, size: int) -> Mask:
        return self.graph.top_circuit(self.ranking, size)

    def raise_metric_weight(self, distance: float) -> None:
        """An exact run has found the metric this far from the whole model's: it is pulled back harder from now on."""
        self.distance, self.pull = distance, float(np.clip(self.pull + METRIC_WEIGHT * distance, -1, 1))

    def calibrated(self, size: int) -> Iterator[Mask]:
        """The circuit, and others that come nearer the whole model's metric by exact runs. Each edge's ranking is
        tilted by its gradient in the metric, so that those near the last place go in or out."""
        fit, kept = self.gradients.runner.score, np.isfinite(self.ranking)
        yield (chosen := self.circuit(size))
        if not chosen.any() or abs(lacking := 1 - fit(chosen).faithfulness) < _LEVEL:
            return
        gradient = self.gradients.effects(kept, _BATCHES, chosen[kept])
        tilts = np.sign(lacking) * np.geomspace(0.03, 100, 40) / (np.abs(gradient).max() or 1)
        circuits = [self.graph.top_circuit(self.ranking + tilt * gradient, size) for tilt in tilts]
        gains, wanted = np.array([gradient[one].sum() - gradient[chosen].sum() for one in circuits]), lacking
        for _ in range(_TRIES):
            yield (circuit := circuits[np.abs(gains - wanted).argmin()])
            if abs(left := 1 - fit(circuit).faithfulness) < _LEVEL:
                return
            wanted /= np.clip(1 - left / lacking, 1 / 3, 3)

    def step(self, size: int, pace: float = 1.0) -> None:
        """`pace` scales both the rate and the noise."""
        kept = self.circuit(CANDIDATES * size)
        if not kept.any():
            return
        self.ranking[~kept] = -np.inf
        chosen = self.circuit(size)
        lead = self.ranking[kept] - self.ranking[chosen if chosen.any() else kept].min()
        noise = pace * NOISE * min(1, size / _MANY_EDGES)  # A few edges cannot fit much, and each is missed more.
        gates = expit((lead + noise * self.gradients.rng.logistic(size=len(lead))) / SHARP)
        gradient, distance = self.gradients.of(
            kept,
            lambda away, kl: kl + (self.pull + METRIC_WEIGHT * (self.distance + away.mean().detach()) / 2) * away,
            gates,
        )
        gradient = gradient[kept] * expit(lead / WIDE) * expit(-lead / WIDE)
        self.steps, self.distance = self.steps + 1, _MOMENTUM * self.distance + (1 - _MOMENTUM) * distance
        self.pull = float(np.clip(self.pull + INSISTENCE * distance, -1, 1))
        self.mean[kept] += (1 - _MOMENTUM) * (gradient - self.mean[kept])
        self.square[kept] += (1 - _MEMORY) * (gradient**2 - self.square[kept])
        spread = np.sqrt(self.square[kept] / (1 - _MEMORY**self.steps))
        # With the median as Adam's epsilon, an edge that hardly matters hardly moves.
        moves = self.mean[kept] / (1 - _MOMENTUM**self.steps) / (spread + np.median(spread) + _NEGLIGIBLE)
        self.ranking[kept] -= pace * RATE * moves
