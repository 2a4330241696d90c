"""Shrinking a circuit by exact runs, which see through a saturated softmax where gradients vanish."""

from collections.abc import Callable, Iterator

import numpy as np

from circuits.probe.discovery.graph import Graph, Mask, Scores

Test = Callable[[Mask], bool]


def by_nodes(graph: Graph, circuit: Mask, initial_scores: Scores, passes: Test, spared: Mask) -> Iterator[Mask]:
    """Ever smaller circuits that pass. The nodes of the `spared` edges stay."""
    kept = graph.heads_and_mlps(spared)
    nodes = [graph.touching([node]) for node in graph.heads_and_mlps(circuit) if node not in kept]
    return _dropping(graph, circuit, sorted(nodes, key=lambda edges: initial_scores[edges].sum()), passes)


def by_edges(graph: Graph, circuit: Mask, initial_scores: Scores, passes: Test, spared: Mask) -> Iterator[Mask]:
    edges = np.flatnonzero(circuit & ~spared)
    return _dropping(graph, circuit, [graph.mask([edge]) for edge in edges[np.argsort(initial_scores[edges])]], passes)


def _dropping(graph: Graph, circuit: Mask, groups: list[Mask], passes: Test) -> Iterator[Mask]:
    """Several groups are tried at once: twice as many after a success, and half as many after a failure."""
    count = max(1, len(groups) // 2)
    while groups := [group for group in groups if (group & circuit).any()]:
        count = min(count, len(groups))
        smaller = graph.connected(circuit & ~np.any(groups[:count], axis=0))
        if smaller.any() and passes(smaller):
            circuit, count = smaller, 2 * count
            yield circuit
        elif count > 1:
            count //= 2
        else:
            groups = groups[1:]
