"""The search for a circuit. Every model takes these steps: gradients rank the edges, and exact runs decide.

1. Score every edge by its gradients between the corrupt and the clean prompts, after EAP-IG (Hanna et al. 2024).
2. Find by exact runs how many of the top edges are enough, unless a size is given.
3. Learn a better ranking for sizes around that one (`gate_learning.py`). Steps 2 and 3 are repeated in a few stages.
4. Take the fewest top edges that are enough, and drop the nodes and then the edges that exact runs show to be
   needless, much as in ACDC (Conmy et al. 2023). What is left is the circuit, and moves to the top of the ranking.
   If a given size is not more than enough, a few of its last edges are first swapped (`balancing.py`).
5. Measure the effect of each of its edges.
6. Look for backups (`backups.py`).

A *ranking* lists the numbers of all edges, the best first. A circuit is a mask over the edges.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from math import ceil

import numpy as np

from circuits import progress
from circuits.probe.discovery.backups import Backup, find_backups
from circuits.probe.discovery.balancing import balanced
from circuits.probe.discovery.circuit_runner import CircuitRunner
from circuits.probe.discovery.edge_gradients import EdgeGradients
from circuits.probe.discovery.exact_runs import ExactRuns, edge_effects
from circuits.probe.discovery.gate_learning import learn_ranking
from circuits.probe.discovery.graph import Mask, Ranking, Scores
from circuits.probe.discovery.search_settings import SETTINGS, Settings, exact_run_budget
from circuits.probe.nodes import EMBED, LOGITS

_STAGES = 4  # Of learning. Between them the host sorts the edges, and chooses the size and the nodes to compute.
_LAST_PACE = 0.1


@dataclass(frozen=True)
class Findings:
    """What a search has found so far.

    Attributes:
        scores: The faithfulness that the circuit loses when each of its edges is cut. Until that is measured, they are
            the sizes of gradients, and only rank the edges.
        is_final: Whether the ranking and the circuit will stay as they are.
        is_found: Whether the circuit is final and, unless its size was given, faithful.
        is_minimal: Whether exact runs have shown each of its nodes to matter.
        has_effects: Whether the scores have been measured.
        exact_scores: Whether all scores, the backups' too, are from exact runs, and not first-order estimates.
        exact_runs: How many were made.
    """

    ranking: Ranking
    circuit: Mask
    scores: Scores
    backups: tuple[Backup, ...] = ()
    is_final: bool = False
    is_found: bool = False
    is_minimal: bool = False
    has_effects: bool = False
    exact_scores: bool = False
    exact_runs: int = 0


def search(
    runner: CircuitRunner, rng: np.random.Generator, max_edges: int | None = None, settings: Settings = SETTINGS
) -> Iterator[Findings]:
    """Searches on a runner's task, and yields the findings as they improve. The last are the result.

    Without `max_edges`, the circuit is the smallest faithful one that it finds.
    """
    graph = runner.graph
    runner.run({})
    gradients = EdgeGradients(runner, settings, rng)
    changing_share = runner.changing_positions.sum() / runner.n_tokens
    budget = exact_run_budget(runner.adapter.n_weights, changing_share, max_edges is not None, settings)
    exact = ExactRuns(runner, budget)
    at_most = min(len(graph), max_edges or len(graph))
    tolerance, max_kl = (settings.tolerance, settings.max_kl) if max_edges is None else (settings.negligible,) * 2

    def is_enough(circuit: Mask) -> bool:
        score = exact.score(circuit)
        return abs(score.faithfulness - 1) <= tolerance and score.kl < max_kl

    with progress.step("Scoring edges", 1) as advance:
        importance = gradients.importance(advance)
    ranking = graph.ranking(importance)
    with progress.step("Learning the ranking", _STAGES) as advance:
        size, size_is_open = at_most, is_enough(graph.top_circuit(ranking, at_most))
        for first_pace, last_pace in pairwise(np.linspace(1, _LAST_PACE, _STAGES + 1)):
            n_steps = ceil(gradients.learning_steps / _STAGES)
            if size_is_open and exact.used < exact.reserve / 2:  # Fewer edges may do. Most runs are kept for later.
                size = exact.fewest(ranking, is_enough, size // 4 if size < at_most else 1, at_most)
            if size_is_open:  # If a few edges do, there is little to learn.
                n_steps = min(n_steps, ceil(size / 4))
            yield Findings(ranking, graph.top_circuit(ranking, size), importance, exact_runs=exact.used)
            paces = np.linspace(first_pace, last_pace, n_steps)
            ranking = learn_ranking(gradients, ranking, size, paces, settings, advance)

    with progress.step("Trimming by exact runs"):
        if not size_is_open:
            ranking = balanced(ranking, size, exact, gradients, settings)
        size = exact.fewest(ranking, is_enough, size // 4 if size < at_most else 1, at_most, precision=1 / 4)
        circuit, is_minimal = exact.smallest_circuit(ranking, is_enough, size, at_most, little=tolerance / 6)
    is_found = max_edges is not None or not circuit.all()
    if not is_found:  # Only the whole graph is enough.
        circuit = graph.top_circuit(ranking, len(graph) // 2)
    if not circuit.any():  # No path of the top edges fits, so the only path of one edge is taken.
        circuit = graph.mask([graph.find(EMBED, LOGITS, "in")])
    ranking = np.concatenate([ranking[circuit[ranking]], ranking[~circuit[ranking]]])
    found = Findings(ranking, circuit, importance, is_final=True, is_found=is_found, is_minimal=is_minimal)
    yield replace(found, exact_runs=exact.used)

    with progress.step("Measuring the edges"):
        scores, are_exact = edge_effects(circuit, circuit, exact, gradients)
    yield (found := replace(found, scores=scores, has_effects=True, exact_scores=are_exact, exact_runs=exact.used))

    with progress.step("Looking for backups"):
        for backup in find_backups(circuit, importance, exact, gradients, settings) if is_found else ():
            are_exact = are_exact and backup.exact_scores
            found = replace(found, backups=(*found.backups, backup), exact_scores=are_exact, exact_runs=exact.used)
            yield found
    yield replace(found, exact_runs=exact.used)
