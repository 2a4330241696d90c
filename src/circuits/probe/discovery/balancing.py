"""Brings the faithfulness of a circuit of a given size to 1, by swapping a few of its last edges for the next ones.

Learning leaves it up to a tenth off, since one edge near the end of a circuit can move the metric by that much.
A *ranking* lists the numbers of all edges, the best first.
"""

import numpy as np

from circuits.probe.discovery.edge_gradients import EdgeGradients
from circuits.probe.discovery.exact_runs import ExactRuns
from circuits.probe.discovery.graph import Ranking
from circuits.probe.discovery.search_settings import Settings

_TILTS = np.geomspace(0.1, 1000, 60)  # How far an edge moves for each unit of its effect, in logs of its rank.


def balanced(ranking: Ranking, size: int, exact: ExactRuns, gradients: EdgeGradients, settings: Settings) -> Ranking:
    """The ranking with the swaps that gradients propose, if an exact run shows that they make a better circuit."""
    graph = exact.graph
    circuit = graph.top_circuit(ranking, size)
    lacking = 1 - exact.score(circuit).faithfulness
    if abs(lacking) <= settings.tolerance or not circuit.any():
        return ranking

    near_top = ranking[: 2 * size]
    effects = gradients.effects(circuit)[near_top]
    log_ranks = np.log(np.arange(len(near_top)) + 2)
    choices = [np.argsort(log_ranks - np.sign(lacking) * tilt * effects, kind="stable")[:size] for tilt in _TILTS]
    misses = np.array([abs(effects[choice].sum() - effects[:size].sum() - lacking) for choice in choices])
    gentlest = np.argmax(misses <= max(misses.min(), settings.tolerance / 3))
    is_chosen = graph.mask(near_top[choices[gentlest]])
    scores = np.empty(len(graph))
    scores[ranking] = -np.arange(len(graph))
    swapped = graph.ranking(scores + len(graph) * is_chosen)

    before, after = exact.score(circuit), exact.score(graph.top_circuit(swapped, size))
    gain = settings.metric_weight * (lacking**2 - (1 - after.faithfulness) ** 2)  # In the loss of learning.
    return swapped if gain > max(0, after.kl - before.kl - settings.negligible) else ranking
