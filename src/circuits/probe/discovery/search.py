"""From the whole graph to a small circuit. Gradients propose, and exact runs decide as much as can be afforded.

What can be afforded depends only on the model's size, and never on the clock, so that a search repeats.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from math import ceil, log

import numpy as np

from circuits import progress
from circuits.probe.discovery import model_graph, trimming
from circuits.probe.discovery.circuit_runner import CircuitRunner, CircuitScore
from circuits.probe.discovery.edge_gradients import BATCH_ROWS, EdgeGradients
from circuits.probe.discovery.gate_learning import METRIC_WEIGHT, Learner
from circuits.probe.discovery.graph import Mask, Scores
from circuits.probe.model.bridge import capabilities
from circuits.probe.model.bridge.adapter import Adapter
from circuits.probe.nodes import EMBED, LOGITS
from circuits.probe.tasks.metrics import Metric
from circuits.probe.tasks.task import Task

FIRST_SHARE, FIRST_SIZE = 1 / 14, 1000  # Learning starts from this share of all edges, and from at least so many.
SHRINK, STEPS = 0.7, 6  # From one stage's size to the next, in so many steps.
SETTLING, FEWEST_STEPS = 18, 48  # At a size that was asked for, and in all.
SCORING_BATCHES = 8
_WORK, _OVERHEAD, _MOST_NODES, _EDGES_PER_RUN = 2e9, 5e6, 96, 4  # Work is runs times weights.
_CLOSE, _RETRIES = 0.4, 2
_WHOLE_ROWS, _FEW_EDGES = 2048, 24


@dataclass(frozen=True)
class Goal:
    """How far faithfulness may be from 1, and the KL's limit as a share of the empty circuit's."""

    tolerance: float
    kl: float

    def met(self, fit: CircuitScore) -> bool:
        return abs(fit.faithfulness - 1) <= self.tolerance and fit.kl < self.kl


ENOUGH, UNCHANGED = Goal(0.03, 0.25), Goal(0.002, 0.002)


@capabilities.once_per_call
def affordable_runs(adapter: Adapter) -> float:
    return _WORK / (_OVERHEAD + adapter.n_weights)


def is_small(adapter: Adapter) -> bool:
    """Whether every head and MLP can have exact runs of its own."""
    return len(adapter.senders()) <= min(_MOST_NODES, affordable_runs(adapter))


class Search:
    """`best` is at every moment the best circuit so far, and `seen` holds the circuits on the way to it."""

    def __init__(
        self, adapter: Adapter, task: Task, metric: Metric, rng: np.random.Generator, memory_mb: int | None = None
    ) -> None:
        self.graph, self.small, self.rng = model_graph.graph_of(adapter), is_small(adapter), rng
        self.runner = CircuitRunner(adapter, task, metric, memory_mb, _WHOLE_ROWS if self.small else BATCH_ROWS)
        self.best, self.seen = self.graph.nothing(), list[Mask]()
        self.initial_scores: Scores = np.zeros(len(self.graph))
        self._tried: list[Mask] = []
        self._effects: dict[bytes, Scores] = {}
        self.ranking = self.initial_scores  # The latest ranking of the edges.

    def start(self) -> None:
        with progress.step("Running the task"):
            self.runner.run({})
        self.gradients = EdgeGradients(self.runner, self.rng)

    def smallest(self) -> bool:
        """Whether some circuit meets the goal. If none does, `best` is the one that came nearest."""
        self._score()
        self.best = self.graph.top_circuit(self.initial_scores, min(FIRST_SIZE, len(self.graph) // 2))
        circuit = self.trimmed(self.graph.everything(), self._meeting(ENOUGH), self._keep)
        if not self.trimmable(circuit):
            circuit = self._descend(circuit)
            self.trimmed(circuit, self._meeting(ENOUGH), self._keep)
        if circuit.all():
            self.best = min(
                (one for one in self.seen + self._tried if not one.all()),
                key=lambda one: _loss(self.runner.score(one)),
                default=self.best,
            )
            return False
        self.best = min([circuit, *filter(self._meeting(ENOUGH), self.seen)], key=np.count_nonzero)
        return True

    def at_most(self, size: int) -> None:
        self._score()
        self.best = self.graph.top_circuit(self.initial_scores, size)
        within = self.trimmed(self.graph.everything(), self._meeting(UNCHANGED), self.seen.append)
        if within.sum() <= size:
            self.best = within
            return
        learner, sizes = Learner(self.gradients, self.initial_scores, within), self._sizes(within, size)
        options = [learner.circuit(size), self.graph.mask([self.graph.find(EMBED, LOGITS, "in")])]
        settling = max(SETTLING, FEWEST_STEPS - STEPS * (len(sizes) - 1))
        with progress.step("Learning the gates", STEPS * (len(sizes) - 1) + settling) as advance:
            for larger, smaller in pairwise(sizes):
                self._stage(learner, larger, smaller, advance)
                self.seen.append(learner.circuit(smaller))
                self.best = learner.circuit(size)
            for pace in np.linspace(1, 0.2, settling):
                learner.step(size, pace)
                self.best = learner.circuit(size)
                advance(1)
            options += learner.calibrated(size)
        if self.small:
            self.trimmed(within, self._meeting(ENOUGH), self.seen.append)
            options += [one for one in self.seen if one.sum() <= size]
        self.best = min(filter(np.any, options), key=lambda one: _loss(self.runner.score(one)))

    def trimmed(
        self, circuit: Mask, passes: trimming.Test, note: Callable[[Mask], object] = id, spared: Mask | None = None
    ) -> Mask:
        """By nodes and then by edges, as far as each can be afforded. `note` is told of every smaller circuit."""
        spared = self.graph.nothing() if spared is None else spared
        with progress.step("Trimming by exact runs"):
            for way in (trimming.by_nodes, trimming.by_edges):
                if self.small if way is trimming.by_nodes else self.trimmable(circuit & ~spared):
                    for circuit in way(self.graph, circuit, self.initial_scores, passes, spared):  # noqa: B020
                        note(circuit)
        return circuit

    def effects(self, circuit: Mask, edges: Mask) -> Scores:
        """The faithfulness that the circuit loses when each of these edges is cut: exact if affordable."""
        if not self.trimmable(edges):
            if (key := circuit.tobytes()) not in self._effects:
                self._effects[key] = self.gradients.effects(circuit, SCORING_BATCHES // 2)
            return self._effects[key] * edges
        effects, whole = np.zeros(len(circuit)), self.runner.score(circuit).faithfulness
        for edge in np.flatnonzero(edges).tolist():
            effects[edge] = (
                whole - self.runner.score(self.graph.connected(circuit & ~self.graph.mask([edge]))).faithfulness
            )
        return effects

    def _score(self) -> None:
        batches = 2 if self.small else SCORING_BATCHES
        with progress.step("Scoring edges", batches) as advance:
            self.initial_scores = self.ranking = self.gradients.initial_scores(
                self.graph.everything(), batches, advance
            )

    def _descend(self, within: Mask) -> Mask:
        """The smallest learned circuit that meets the goal. If there is none, learning starts again from higher up."""
        sizes = self._sizes(within, 1)
        with progress.step("Learning the gates") as advance:
            while (found := self._stages(Learner(self.gradients, self.initial_scores, within), sizes, advance)) is None:
                if sizes[0] == within.sum():
                    return within
                sizes = self._sizes(within, sizes[0])
        return found

    def _stages(self, learner: Learner, sizes: list[int], advance: Callable[[float], None]) -> Mask | None:
        """Down these sizes, until the goal is out of reach. Gives the last circuit that met it."""
        met, misses = None, 0
        for larger, smaller in pairwise(sizes):
            self._stage(learner, larger, smaller, advance)
            fit = self.runner.score(found := learner.circuit(smaller))
            # While the KL is far below its limit, a smaller circuit will come, so a miss is not worth mending.
            close = fit.kl > _CLOSE * ENOUGH.kl or smaller == sizes[-1]
            for _ in range(_RETRIES * close):
                if not ENOUGH.met(fit) and fit.kl < ENOUGH.kl / SHRINK:
                    learner.raise_metric_weight(fit.faithfulness - 1)
                    self._stage(learner, smaller, smaller, advance, pace=0.5)
                    fit = self.runner.score(found := learner.circuit(smaller))
            self.seen.append(found)
            met, misses = (found, 0) if ENOUGH.met(fit) else (met, misses + close)
            self.best = found if met is None else met
            if misses > (fit.kl < ENOUGH.kl):
                break
        return met

    def _stage(
        self, learner: Learner, larger: int, smaller: int, advance: Callable[[float], None], pace: float = 1.0
    ) -> None:
        for size in np.geomspace(larger, smaller, STEPS + 1)[1:]:
            learner.step(round(size), pace)
            self.ranking = learner.ranking
            advance(1)

    def _sizes(self, within: Mask, last: int) -> list[int]:
        first = min(int(within.sum()), max(FIRST_SIZE, round(FIRST_SHARE * len(self.graph)), 2 * last))
        sizes = np.geomspace(first, last, 1 + ceil(log(last / first, SHRINK)))
        return list(dict.fromkeys(map(round, sizes)))

    def trimmable(self, edges: Mask) -> bool:
        return edges.sum() <= max(
            _FEW_EDGES, affordable_runs(self.runner.adapter) * (_EDGES_PER_RUN if self.small else 1)
        )

    def _meeting(self, goal: Goal) -> trimming.Test:
        def passes(circuit: Mask) -> bool:
            self._tried.append(circuit)
            return goal.met(self.runner.score(circuit))

        return passes

    def _keep(self, circuit: Mask) -> None:
        self.best = circuit
        self.seen.append(circuit)


def _loss(fit: CircuitScore) -> float:
    return fit.kl + METRIC_WEIGHT * (fit.faithfulness - 1) ** 2
