"""The edges that take over when a node of a circuit is knocked out. One rule finds them all:

1. Knock the node out of the circuit, and out of the whole model. The backups found so far are knocked out too.
2. If the model loses clearly less of the behaviour than the circuit does, gradients propose the edges that make up the
   difference. Exact runs keep those that do, beyond what they add while the node is there. They are backups, and
   *replace* the node.
3. The circuit with these in the node's place works again. Their own nodes are now knocked out of it in the same way.

Last, only the edges by which each node sends are knocked out, since its signal may have another way to go.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from circuits.probe.discovery.edge_gradients import EdgeGradients
from circuits.probe.discovery.exact_runs import ExactRuns, edge_effects
from circuits.probe.discovery.graph import Mask, Ranking, Scores
from circuits.probe.discovery.search_settings import RUNS_FOR_A_KNOCK_OUT, Settings
from circuits.probe.nodes import AnyNode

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
    while waiting and exact.left >= RUNS_FOR_A_KNOCK_OUT:
        knock_out = waiting.pop(0)
        known_nodes = set(graph.heads_and_mlps(known))
        other_backups = graph.touching(known_nodes - set(graph.heads_and_mlps(knock_out.working)))
        model = graph.connected(~(knock_out.edges | other_backups))
        mended = _mended(knock_out.working, model, exact, gradients, settings)
        if mended is None:
            continue
        if (new_edges := mended & ~known).any():
            yield Backup(new_edges, knock_out.nodes, *edge_effects(mended, new_edges, exact, gradients))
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
    clear_gain = settings.backup_share / 2 * lost
    if lost < settings.tolerance or lost - (1 - kept(model)) < clear_gain:
        return None

    attributions = gradients.attributions(model)
    ranking = graph.ranking(np.where(working & model, np.inf, abs(attributions)))
    mended = _proposal(working, model, abs(attributions), ranking, exact, settings)

    def added_anyway(circuit: Mask) -> float:
        return exact.score(working | circuit).faithfulness - exact.score(working).faithfulness

    some_act_anyway = abs(added_anyway(mended)) > settings.tolerance  # They only did not fit in the circuit.

    def restored(circuit: Mask) -> float:
        return kept(circuit) - kept(damaged) - (max(0.0, added_anyway(circuit)) if some_act_anyway else 0.0)

    def loses_little(larger: Mask, smaller: Mask) -> bool:
        return restored(larger) - restored(smaller) < max(settings.tolerance, settings.backup_node_share * lost)

    if some_act_anyway:
        take_over = attributions > 2 * np.maximum(0, gradients.effects(working | mended))
        mended = exact.trimmed(mended, [~(working | take_over)], loses_little, keep=0)
    if restored(mended) < clear_gain:
        return None
    new_nodes = _new_nodes(mended, working, ranking, exact)
    among_own_nodes = graph.connected(mended & ~graph.touching(new_nodes))
    if restored(mended) - restored(among_own_nodes) >= clear_gain:
        mended = exact.trimmed(mended, exact.nodes_as_parts(new_nodes), loses_little, keep=1)
    least_with_new_nodes = max(restored(among_own_nodes) + clear_gain, settings.backup_share * lost)
    if exact.left <= 1 or restored(mended) < least_with_new_nodes:  # No node is named that was not tried.
        mended = among_own_nodes
    if restored(mended) < max(settings.tolerance, clear_gain):
        return None

    least = max(settings.tolerance, clear_gain, restored(mended) - settings.tolerance)
    new_edges = exact.edges_as_parts(mended & ~working, ranking)
    return exact.trimmed(mended, new_edges, lambda _, smaller: restored(smaller) > least, keep=exact.reserve)


def _proposal(
    working: Mask, model: Mask, importance: Scores, ranking: Ranking, exact: ExactRuns, settings: Settings
) -> Mask:
    """What is left of `working` in `model`, with the most important of the other edges of `model`."""
    graph = exact.graph
    outside = model & ~working
    # Gradients choose the nodes. Among those, an edge through a sharp softmax may be needed and show hardly any.
    likely = outside & (importance >= _NEGLIGIBLE_SHARE * importance[outside].max())
    among_likely = outside & graph.among(graph.heads_and_mlps(working | likely))
    proposal = graph.connected(working & model | graph.mask(ranking[among_likely[ranking]][: settings.backup_edges]))
    # Each new node takes a run to try, or more.
    untried = _new_nodes(proposal, working, ranking, exact)[: -max(1, exact.left * 2 // 3 - 2)]
    return graph.connected(proposal & ~graph.touching(untried))


def _new_nodes(circuit: Mask, working: Mask, ranking: Ranking, exact: ExactRuns) -> list[AnyNode]:
    """The circuit's heads and MLPs that are not in `working`, the weakest first."""
    old_nodes = set(exact.graph.heads_and_mlps(working))
    return [node for node in exact.weakest_first(circuit, ranking) if node not in old_nodes]
