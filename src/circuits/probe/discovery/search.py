"""The search for a circuit. Every model takes these steps: gradients rank the edges, and exact runs decide.

1. Score every edge by its gradients between the corrupt and the clean prompts, after EAP-IG (Hanna et al. 2024).
2. Find by exact runs how many of the top edges are enough, unless a size is given.
3. Learn a better ranking for sizes around that one (`gate_learning.py`). Steps 2 and 3 are repeated in a few stages.
4. Take the fewest top edges that are enough, and drop the nodes and then the edges that exact runs show to be
   needless, much as in ACDC (Conmy et al. 2023). What is left is the circuit, and moves to the top of the ranking.
   If a given size is not more than enough, a few of its last edges are first swapped (`balancing.py`).
5. Look for backups (`backups.py`).

A *ranking* lists the numbers of all edges, the best first. A circuit is a mask over the edges.
"""

from functools import cached_property
from itertools import pairwise
from math import ceil

import numpy as np

from circuits import progress
from circuits.probe.discovery.backups import Backup, BackupSearch
from circuits.probe.discovery.balancing import balanced
from circuits.probe.discovery.circuit_runner import CircuitRunner
from circuits.probe.discovery.edge_gradients import EdgeGradients
from circuits.probe.discovery.exact_runs import ExactRuns
from circuits.probe.discovery.gate_learning import learn_ranking
from circuits.probe.discovery.graph import Mask, Ranking, Scores
from circuits.probe.discovery.search_settings import SETTINGS, Settings, exact_run_budget
from circuits.probe.nodes import EMBED, LOGITS, AnyNode

_STAGES = 4  # Of learning. Between them the host sorts the edges, and chooses the size and the nodes to compute.
_LAST_PACE = 0.1


class Search:
    """A search on a runner's task. Its attributes always hold the best so far, so that it can be interrupted.

    Attributes:
        ranking: All edges, the circuit's first.
        circuit: The best of at most `max_edges` edges. Without that bound, the smallest faithful one that was found.
        importance: The sizes of the edges' gradients, from step 1.
        is_found: Whether the circuit is final and, unless its size was given, faithful.
        is_minimal: Whether exact runs have shown each of its nodes to matter.
        backups: Those that were found.
        knocked_out: The nodes whose backups were looked for.
        exact: The exact runs that decide which nodes take part.
        exact_on_edges: Half as many more, for single edges: the circuit's scores, and which edges a backup needs.
    """

    def __init__(
        self,
        runner: CircuitRunner,
        rng: np.random.Generator,
        max_edges: int | None = None,
        settings: Settings = SETTINGS,
    ) -> None:
        self.runner, self.graph = runner, runner.graph
        self._rng = rng
        self._settings = settings
        self._size_is_given = max_edges is not None
        # The goal. If the size is given, fewer edges do only if they are as good as the whole model.
        self._tolerance = settings.negligible if self._size_is_given else settings.tolerance
        self._max_kl = settings.negligible if self._size_is_given else settings.max_kl
        self._at_most = min(len(self.graph), max_edges or len(self.graph))
        self.ranking: Ranking = np.arange(0)
        self.circuit: Mask = self.graph.nothing()
        self.importance: Scores = np.zeros(len(self.graph))
        self.is_found = False
        self.is_minimal = False
        self.backups: list[Backup] = []
        self.knocked_out: set[AnyNode] = set()
        self.exact = ExactRuns(runner, exact_run_budget(runner.adapter.n_weights, max_edges, settings))
        self.exact_on_edges = self.exact.with_budget(self.exact.budget // 2)

    @cached_property
    def gradients(self) -> EdgeGradients:
        return EdgeGradients(self.runner, self._settings, self._rng)

    @property
    def circuit_with_backups(self) -> Mask:
        return np.any([self.circuit, *(backup.edges for backup in self.backups)], axis=0)

    def find_circuit(self) -> None:
        """Steps 1 to 4."""
        self.runner.run({})
        with progress.step("Scoring edges", 1) as advance:
            self.importance = self.gradients.importance(advance)
        ranking = self.graph.ranking(self.importance)
        size_is_open = self._is_enough(self.graph.top_circuit(ranking, self._at_most))  # Fewer edges may do.
        ranking, size = self._learn(ranking, size_is_open)
        with progress.step("Trimming by exact runs"):
            if not size_is_open:
                ranking = balanced(ranking, size, self.exact, self.gradients, self._settings)
            self._trim(ranking, size)

    def find_backups(self) -> None:
        """Step 5."""
        backups = BackupSearch(self.exact, self.exact_on_edges, self.gradients, self._settings)
        with progress.step("Looking for backups"):
            for node, backup in backups.knock_out_each(self.circuit, self.importance):
                self.knocked_out.add(node)
                if backup is not None:
                    self.backups.append(backup)

    def _is_enough(self, circuit: Mask) -> bool:
        score = self.exact.score(circuit)
        return abs(score.faithfulness - 1) <= self._tolerance and score.kl < self._max_kl

    def _fewest(self, ranking: Ranking, last_size: int, precision: float = 1.0) -> int:
        start = last_size // 4 if last_size < self._at_most else 1
        return self.exact.fewest(ranking, self._is_enough, start, self._at_most, precision)

    def _learn(self, ranking: Ranking, size_is_open: bool) -> tuple[Ranking, int]:
        """Steps 2 and 3. Returns the new ranking, and the size that it was last learned for."""
        size = self._at_most
        with progress.step("Learning the ranking", _STAGES) as advance:
            for first_pace, last_pace in pairwise(np.linspace(1, _LAST_PACE, _STAGES + 1)):
                n_steps = ceil(self.gradients.learning_steps / _STAGES)
                if size_is_open:
                    if self.exact.used < self.exact.reserve / 2:  # Most runs are kept for later.
                        size = self._fewest(ranking, size)
                    n_steps = min(n_steps, ceil(size / 4))  # If a few edges do, there is little to learn.
                self.ranking, self.circuit = ranking, self.graph.top_circuit(ranking, size)
                paces = np.linspace(first_pace, last_pace, n_steps)
                ranking = learn_ranking(self.gradients, ranking, size, paces, self._settings, advance)
        return ranking, size

    def _trim(self, ranking: Ranking, size: int) -> None:
        """Step 4."""
        graph = self.graph
        size = self._fewest(ranking, size, precision=1 / 4)
        little = self._tolerance / 6
        circuit, self.is_minimal = self.exact.smallest_circuit(ranking, self._is_enough, size, self._at_most, little)
        is_found = self._size_is_given or not circuit.all()
        if not is_found:  # Only the whole graph is enough.
            circuit = graph.top_circuit(ranking, len(graph) // 2)
        if not circuit.any():  # No path of the top edges fits, so the only path of one edge is taken.
            circuit = graph.mask([graph.find(EMBED, LOGITS, "in")])
        self.ranking = np.concatenate([ranking[circuit[ranking]], ranking[~circuit[ranking]]])
        self.circuit = circuit
        self.is_found = is_found
