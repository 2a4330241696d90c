"""The edges that take over when a node of a circuit is knocked out. One rule finds them all:

1. Knock the node out of the circuit, and out of the whole model. The backups found so far are knocked out too.
2. If the model keeps clearly more of the behaviour than the circuit does, gradients propose the edges that make up the
   difference. Exact runs keep those that do. They are backups, and *replace* the node.
3. The circuit with these in the node's place works again. Their own nodes are now knocked out of it in the same way.

Last, only the edges by which each node sends are knocked out, since its signal may have another way to go.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from circuits.probe.discovery.edge_gradients import EdgeGradients
from circuits.probe.discovery.exact_runs import ExactRuns, edge_effects
from circuits.probe.discovery.graph import Mask, Scores
from circuits.probe.discovery.search_settings import Settings
from circuits.probe.nodes import EMBED, AnyNode

_NEGLIGIBLE_SHARE = 0.01  # A node with no gradient above this share of the largest is not worth an exact run.


@dataclass(frozen=True)
class Backup:
    """Edges that take over when the nodes that they `replace` are out. `scores` are their effects then."""

    edges: Mask
    replaces: tuple[AnyNode, ...]
    scores: Scores
    exact_scores: bool


@dataclass(frozen=True)
class _KnockOut:
    working: Mask  # A circuit that does the task.
    edges: Mask  # What is taken out of it.
    nodes: tuple[AnyNode, ...]  # The node whose edges these are, after those that `working` already does without.


def find_backups(
    circuit: Mask, importance: Scores, exact: ExactRuns, gradients: EdgeGradients, settings: Settings
) -> Iterator[Backup]:
    """Knocks out the circuit's nodes, the most important first, for as long as exact runs are left."""
    graph = exact.graph
    sent = np.bincount(graph.sender, importance * circuit, minlength=len(graph.nodes))
    nodes = sorted(graph.heads_and_mlps(circuit), key=lambda node: -sent[graph.index[node]])[: exact.left]
    waiting = [_KnockOut(circuit, graph.touching([node]), (node,)) for node in nodes]
    waiting += [_KnockOut(circuit, circuit & (graph.sender == graph.index[node]), (node,)) for node in nodes]
    known = circuit
    while waiting and exact.left >= 4:  # The model twice, the circuit, and the circuit with backups.
        knock_out = waiting.pop(0)
        known_nodes = set(graph.heads_and_mlps(known))
        other_backups = graph.touching(known_nodes - set(graph.heads_and_mlps(knock_out.working)))
        model = graph.connected(~(knock_out.edges | other_backups))
        mended = _mended(knock_out.working, model, exact, gradients, settings)
        if mended is None:
            continue
        scores, are_exact = edge_effects(mended, mended & ~knock_out.working, exact, gradients, settings)
        if (mended & ~known).any():
            yield Backup(mended & ~known, knock_out.nodes, scores, are_exact)
        known = known | mended
        if new_nodes := [node for node in graph.heads_and_mlps(mended) if node not in known_nodes]:
            of_backups = [_KnockOut(mended, graph.touching([node]), (*knock_out.nodes, node)) for node in new_nodes]
            waiting = [knock_out, *of_backups, *waiting]  # With the new nodes out, others may take over in turn.


def _mended(working: Mask, model: Mask, exact: ExactRuns, gradients: EdgeGradients, settings: Settings) -> Mask | None:
    """The circuit that does the task again with only the edges in `model`, or None if there is none."""
    graph = exact.graph

    def kept(circuit: Mask) -> float:
        return min(1.0, exact.score(circuit).faithfulness)

    if kept(model) < settings.backup_share:
        return None
    damaged = graph.connected(working & model)
    lost = kept(working) - kept(damaged)
    goal = kept(damaged) + max(settings.tolerance, settings.backup_share * lost)
    if (lacking := 1 - kept(working)) > settings.tolerance:
        goal += lacking  # What did not fit in the circuit would help anyway, and takes over nothing.
    if kept(model) < goal <= 1:  # Nodes that work against the answer can hide a backup, so it is tried without them.
        effects = np.bincount(graph.sender, gradients.effects(model, n_steps=1), minlength=len(graph.nodes))
        opposing = {graph.nodes[index] for index in np.flatnonzero(effects < -settings.tolerance / 2)} - {EMBED}
        model = graph.connected(model & (working | ~graph.touching(opposing)))
    if kept(model) < goal:
        return None

    least_worth = max(settings.tolerance, settings.backup_node_share * lost)
    importance = gradients.importance(model, settings.scoring_steps // 2)
    ranking = graph.ranking(np.where(working & model, np.inf, importance))
    outside = model & ~working
    old_nodes = set(graph.heads_and_mlps(working))
    # Gradients choose the nodes. Among those, an edge through a sharp softmax may be needed and show hardly any.
    likely_nodes = graph.heads_and_mlps(outside & (importance >= _NEGLIGIBLE_SHARE * importance[outside].max()))
    proposed = ranking[(outside & graph.among([*old_nodes, *likely_nodes]))[ranking]][: settings.backup_edges]
    mended = graph.connected(working & model | graph.mask(proposed))
    new_nodes = [node for node in exact.weakest_first(mended, ranking) if node not in old_nodes]
    untried = new_nodes[: -max(1, exact.left * 2 // 3)]  # No node is proposed that the remaining runs could not try.
    mended = graph.connected(mended & ~graph.touching(untried))
    if kept(mended) < goal:
        return None

    def loses_little(larger: Mask, smaller: Mask) -> bool:
        return kept(larger) - kept(smaller) < least_worth

    def loses_nothing(_larger: Mask, smaller: Mask) -> bool:
        return kept(smaller) > max(goal, with_all_edges - settings.tolerance)

    mended = exact.trimmed(mended, exact.nodes_as_parts(new_nodes[len(untried) :]), loses_little, keep=0)
    if (with_all_edges := kept(mended)) < goal:
        return None
    return exact.trimmed(mended, exact.edges_as_parts(mended & ~working, ranking), loses_nothing, exact.reserve)
