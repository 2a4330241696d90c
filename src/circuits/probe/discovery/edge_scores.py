"""An edge's *score*: the faithfulness that a circuit loses when that edge alone is cut, on the search's examples.

A cut takes an exact run, so only the best-ranked edges of a large circuit get one. The others' scores are first-order
estimates. Those are close for an edge that changes little, and far too small for one that saturates a softmax.
"""

import numpy as np

from circuits import progress
from circuits.probe.discovery.circuit_runner import METRIC
from circuits.probe.discovery.graph import Mask, Scores
from circuits.probe.discovery.search import Search


class EdgeScores:
    """The scores of a search's edges. An edge that has not been measured keeps the size of its first gradient."""

    def __init__(self, search: Search) -> None:
        self._search = search
        self._measured: Scores = np.zeros(len(search.graph))
        self._is_measured: Mask = search.graph.nothing()
        self._is_exact: Mask = search.graph.nothing()

    @property
    def values(self) -> Scores:
        return np.where(self._is_measured, self._measured, self._search.importance)

    @property
    def are_exact(self) -> bool:
        return bool(self._is_exact.any() and self._is_exact[self._search.circuit_with_backups].all())

    def measure_circuit(self) -> None:
        circuit = self._search.circuit
        with progress.step("Measuring the edges"):
            self._measure(circuit, circuit, keep=self._search.exact_on_edges.reserve)

    def measure_backups(self) -> None:
        """A backup's edges are cut from the circuit in which they have taken over."""
        for backup in self._search.backups:
            self._measure(backup.circuit, backup.edges, keep=0)

    def notes(self) -> list[str]:
        """What a reader must know of scores that are not from exact runs."""
        runner, edges = self._search.runner, self._search.circuit_with_backups
        if self.are_exact or not edges.any():
            return []
        if not self._is_measured[edges].all():
            whose = "backups'" if self._is_measured[self._search.circuit].all() else "edges'"
            return [f"The {whose} effects were not measured, so their scores only rank them."]
        note = (
            f"Of {edges.sum():,} scores, {self._is_exact.sum():,} are from exact runs, the best-ranked edges' first. "
            "The others are estimates from gradients, and can be too small."
        )
        if runner.smooth_column != METRIC:
            note += (
                f" The metric has no gradient, so they are estimated on {runner.metrics[runner.smooth_column].name}."
            )
        return [note]

    def _measure(self, circuit: Mask, edges: Mask, keep: int) -> None:
        ranking = self._search.ranking
        effects = self._search.exact_on_edges.effects(circuit, ranking[edges[ranking]], keep)
        if len(effects) < edges.sum():
            self._measured[edges] = self._search.gradients.effects(circuit)[edges]
        self._measured[list(effects)] = list(effects.values())
        self._is_exact[list(effects)] = True
        self._is_measured |= edges
