"""The edges that take over when a part of a circuit is knocked out.

A node is knocked out of the *whole* model. If the behaviour survives, and better than in the circuit without that
node, the edges that make up the difference are its backups. Their own nodes are then knocked out too.
"""

from collections.abc import Iterator

import numpy as np

from circuits import progress
from circuits.probe.discovery.graph import Graph, Mask, Scores
from circuits.probe.discovery.search import ENOUGH, Search
from circuits.probe.nodes import AnyNode, Head

SURVIVES = 1 / 3  # The faithfulness that the model must keep.
# Shares of what the circuit has lost: that backups make up, for one node and for several; and each part of them.
FOR_ONE, FOR_SEVERAL, PART = 1 / 2, 1 / 3, 1 / 12
TOGETHER = 3
_PROPOSED, _KEPT, _FEWEST = 1 / 2, 1 / 10, 8  # Shares of the circuit's size, and a number of edges.
_EVERY, _BATCHES = 3, 2  # In a large model: which parts decide, and how many batches propose.


def backups(search: Search, scored: bool = True) -> Iterator[tuple[Mask, Scores]]:
    """Each set of new edges, with their effects in the circuit that has lost those nodes."""
    graph, known, every = search.graph, search.best, 1 if search.small else _EVERY

    def kept(circuit: Mask) -> float:
        return min(1, search.runner.score(graph.connected(circuit), every).faithfulness)

    def trimmed(circuit: Mask, goal: float, spared: Mask) -> Mask:
        return search.trimmed(circuit, lambda one: kept(one) >= goal, spared=spared)

    def knockouts() -> Iterator[Mask]:
        if not search.small:
            yield from map(graph.touching, _strongest(graph, known, search.effects(known, known)))
            return
        # Each node; and only the edges that it sends by, since its signal may have another way to go.
        waiting = [graph.touching([node]) for node in graph.heads_and_mlps(known)]
        waiting += [known & (graph.sender == graph.index[node]) for node in graph.heads_and_mlps(known)]
        while waiting:
            before = graph.heads_and_mlps(known)
            yield (knocked := waiting.pop(0))
            waiting += [knocked | graph.touching([node]) for node in graph.heads_and_mlps(known) if node not in before]
        # A third of its kind shows only when two are out. So, from the logits down, as many as the behaviour survives.
        # That may end a whole route at its last node, so it is done again with the backups out first.
        for first in (set(), set(graph.heads_and_mlps(known)) - set(graph.heads_and_mlps(search.best))):
            knocked, tried = graph.nothing(), set()
            while left := sorted(
                (node for node in graph.heads_and_mlps(known) if node not in tried), key=first.__contains__
            ):
                tried.add(left[-1])
                if kept(~(more := knocked | graph.touching(left[-1:]))) >= SURVIVES:
                    yield (knocked := more)

    # What a circuit of limited size lacks anyway is no work for a backup.
    lacking = 1 - kept(known)
    slack = ENOUGH.tolerance + lacking * (lacking > ENOUGH.tolerance)
    with progress.step("Looking for backups"):
        for knocked in knockouts():
            whole = graph.connected(~knocked)
            own, goal = known & whole, kept(whole) - slack
            if kept(whole) < SURVIVES or kept(own) >= goal:
                continue
            mended = trimmed(whole, goal, own)
            if search.trimmable(mended & ~known):
                # With all their edges, the nodes that were needed may do better than the whole model, in which others
                # work against the answer. What only lifts the circuit a little takes over nothing.
                outside = set(graph.heads_and_mlps(whole)) - set(graph.heads_and_mlps(mended))
                mended, lost = graph.connected(whole & ~graph.touching(outside)), kept(known) - kept(own)
                # New nodes must make up a part themselves. Where two signals tie, even noise adds a little.
                among_known = mended & ~graph.touching(
                    set(graph.heads_and_mlps(mended)) - set(graph.heads_and_mlps(known))
                )
                if kept(mended) - kept(among_known) < FOR_SEVERAL * lost:
                    mended = graph.connected(among_known)
                several = sum(not (graph.touching([node]) & ~knocked).any() for node in graph.heads_and_mlps(known)) > 1
                if kept(mended) - kept(own) < (FOR_SEVERAL if several else FOR_ONE) * lost:
                    continue
                mended = trimmed(mended, kept(mended) - max(ENOUGH.tolerance, PART * lost), own)
                if not (new := mended & ~known).any():
                    continue
                scores = search.effects(mended, new) if scored else np.zeros(len(graph))
            else:
                new, scores = _proposed(search, own, mended)
                if kept(own | new) - kept(own) < max(0, kept(known | new) - kept(known)) + ENOUGH.tolerance:
                    continue
            known = known | new
            yield new, scores * new


def _strongest(graph: Graph, circuit: Mask, effects: Scores) -> list[list[AnyNode]]:
    """What is knocked out in a large model: the heads that write most to the logits, the first of them alone, and the
    head that writes most to other nodes."""
    heads, last = (
        [node for node in graph.heads_and_mlps(circuit) if isinstance(node, Head)],
        graph.receiver == len(graph.nodes) - 1,
    )

    def ranked(edges: Mask) -> list[AnyNode]:
        sums = np.bincount(graph.sender, effects * edges, len(graph.nodes))
        return sorted(
            (head for head in heads if sums[graph.index[head]] > 0), key=lambda head: -sums[graph.index[head]]
        )

    return [own for own in (ranked(last)[:TOGETHER], ranked(last)[:1], ranked(~last)[:1]) if own]


def _proposed(search: Search, own: Mask, whole: Mask) -> tuple[Mask, Scores]:
    """The edges that help in the model that has lost the nodes, and of those the ones that help the circuit most."""
    graph, circuit = search.graph, whole
    for share in (_PROPOSED, _KEPT):
        gains = search.gradients.effects(circuit, _BATCHES)
        most = int(own.sum()) + max(_FEWEST, round(share * own.sum()))
        circuit = graph.top_circuit(np.where(own, np.inf, np.where(gains > 0, gains, -np.inf)), most)
    return circuit & ~own, gains
