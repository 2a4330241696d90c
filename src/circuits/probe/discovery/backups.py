"""The edges that take over when a node of a circuit is knocked out. One rule finds them all:

1. Knock the node out of the circuit, and out of the whole model. The backups found so far are knocked out too.
2. If the model loses clearly less of the behaviour than the circuit does, gradients propose the edges that make up the
   difference.
3. Exact runs keep the new nodes and then the edges that do so, beyond what they add while the node is there. They are
   backups, and *replace* the node.
4. The circuit with these in the node's place works again. Their own nodes are now knocked out of it in the same way.

Last, only the edges by which each node sends are knocked out, since its signal may have another way to go.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from circuits.probe.discovery.edge_gradients import EdgeGradients
from circuits.probe.discovery.exact_runs import ExactRuns
from circuits.probe.discovery.graph import Mask, Ranking, Scores
from circuits.probe.discovery.search_settings import RUNS_FOR_A_KNOCK_OUT, Settings
from circuits.probe.nodes import AnyNode

_NEGLIGIBLE_SHARE = 0.01  # An edge whose gradient is under this share of the largest is unlikely to matter.


@dataclass(frozen=True)
class Backup:
    """Edges that take over when the nodes that they `replace` are out, and the `circuit` in which they do."""

    edges: Mask
    replaces: tuple[AnyNode, ...]
    circuit: Mask


@dataclass(frozen=True)
class _KnockOut:
    working: Mask  # A circuit that does the task.
    edges: Mask  # What is taken out of it.
    nodes: tuple[AnyNode, ...]  # The node whose edges these are, after those that `working` already does without.


@dataclass(frozen=True)
class _Damage:
    """What a knock-out costs a circuit, and how much of that other edges restore. Amounts are of faithfulness."""

    exact: ExactRuns
    working: Mask  # The circuit before it.
    model: Mask  # All edges of the model that are left.
    some_act_anyway: bool = False  # Whether proposed edges also help without the knock-out. They only did not fit in.

    @property
    def lost(self) -> float:
        return self.kept(self.working) - self._kept_by_the_rest

    def kept(self, circuit: Mask) -> float:
        return min(1.0, self.exact.score(circuit).faithfulness)

    def added_anyway(self, circuit: Mask) -> float:
        return self.exact.score(self.working | circuit).faithfulness - self.exact.score(self.working).faithfulness

    def restored(self, circuit: Mask) -> float:
        anyway = max(0.0, self.added_anyway(circuit)) if self.some_act_anyway else 0.0
        return self.kept(circuit) - self._kept_by_the_rest - anyway

    @cached_property
    def _kept_by_the_rest(self) -> float:
        return self.kept(self.exact.graph.connected(self.working & self.model))


class BackupSearch:
    """Looks for backups. The `exact` runs decide on their nodes, and those of `exact_on_edges` on their edges."""

    def __init__(
        self, exact: ExactRuns, exact_on_edges: ExactRuns, gradients: EdgeGradients, settings: Settings
    ) -> None:
        self.graph = exact.graph
        self.exact = exact
        self.exact_on_edges = exact_on_edges
        self.gradients = gradients
        self.settings = settings

    def knock_out_each(self, circuit: Mask, importance: Scores) -> Iterator[tuple[AnyNode, Backup | None]]:
        """Knocks out nodes while runs are left, the most important first, and yields each with any new backup."""
        graph = self.graph
        sent = np.bincount(graph.sender, importance * circuit, minlength=len(graph.nodes))
        nodes = sorted(graph.heads_and_mlps(circuit), key=lambda node: -sent[graph.index[node]])[: self.exact.left]
        waiting = [_KnockOut(circuit, graph.touching([node]), (node,)) for node in nodes]
        waiting += [_KnockOut(circuit, circuit & (graph.sender == graph.index[node]), (node,)) for node in nodes]
        known = circuit
        while waiting and self.exact.left >= RUNS_FOR_A_KNOCK_OUT:
            knock_out = waiting.pop(0)
            mended = self._mended(knock_out, known)
            new_edges, new_nodes = mended & ~known, self._nodes_beyond(mended, known)
            yield knock_out.nodes[-1], Backup(new_edges, knock_out.nodes, mended) if new_edges.any() else None
            known = known | mended
            if new_nodes:  # With these out too, others may take over in turn.
                further = [_KnockOut(mended, graph.touching([node]), (*knock_out.nodes, node)) for node in new_nodes]
                waiting = [knock_out, *further, *waiting]

    def _mended(self, knock_out: _KnockOut, known: Mask) -> Mask:
        """The circuit that does the task again after a knock-out. It is empty if there is none."""
        graph, settings = self.graph, self.settings
        working = knock_out.working
        model = graph.connected(~(knock_out.edges | graph.touching(self._nodes_beyond(known, working))))
        damage = _Damage(self.exact, working, model)
        if damage.kept(model) < settings.backup_share or damage.lost < settings.tolerance:
            return graph.nothing()
        if damage.lost - (1 - damage.kept(model)) < self._clear_gain(damage):
            return graph.nothing()

        attributions = self.gradients.attributions(model)
        ranking = graph.ranking(np.where(working & model, np.inf, abs(attributions)))
        outside = model & ~working
        likely = outside & (abs(attributions) >= _NEGLIGIBLE_SHARE * abs(attributions[outside]).max())
        mended = self._proposal(damage, likely, ranking)
        if abs(damage.added_anyway(mended)) > settings.tolerance:
            damage = replace(damage, some_act_anyway=True)
            take_over = attributions > 2 * np.maximum(0, self.gradients.effects(working | mended))
            mended = self._without_minor_parts(damage, mended, [~(working | take_over)], keep=0)
        if damage.restored(mended) < self._clear_gain(damage):
            return graph.nothing()

        mended = self._with_needed_nodes(damage, mended, ranking)
        least = max(settings.tolerance, self._clear_gain(damage))
        if damage.restored(mended) < least:
            return graph.nothing()
        least = max(least, damage.restored(mended) - settings.tolerance)
        damage = replace(damage, exact=self.exact_on_edges)
        new_edges = mended & ~known
        parts = [new_edges, new_edges & ~likely, *damage.exact.edges_as_parts(new_edges, ranking)]
        return damage.exact.trimmed(mended, parts, lambda _, smaller: damage.restored(smaller) > least, keep=0)

    def _clear_gain(self, damage: _Damage) -> float:
        return self.settings.backup_share / 2 * damage.lost

    def _proposal(self, damage: _Damage, likely: Mask, ranking: Ranking) -> Mask:
        """What is left of the working circuit, with the best other edges among its nodes and those of `likely`."""
        graph = self.graph
        working, model = damage.working, damage.model
        # Gradients choose the nodes. Among those, an edge through a sharp softmax may be needed and show hardly any.
        choices = model & ~working & graph.among(graph.heads_and_mlps(working | likely))
        chosen = graph.mask(ranking[choices[ranking]][: self.settings.backup_edges])
        proposal = graph.connected(working & model | chosen)
        # Each new node takes a run to try, or more.
        untried = self._new_nodes(proposal, working, ranking)[: -max(1, self.exact.left * 2 // 3 - 2)]
        return graph.connected(proposal & ~graph.touching(untried))

    def _with_needed_nodes(self, damage: _Damage, mended: Mask, ranking: Ranking) -> Mask:
        """Keeps the new nodes that each restore a share, if together they restore enough. Otherwise it keeps none."""
        new_nodes = self._new_nodes(mended, damage.working, ranking)
        among_own_nodes = self.graph.connected(mended & ~self.graph.touching(new_nodes))
        clearly_more = damage.restored(among_own_nodes) + self._clear_gain(damage)
        if damage.restored(mended) >= clearly_more:
            mended = self._without_minor_parts(damage, mended, self.exact.nodes_as_parts(new_nodes), keep=1)
        all_were_tried = self.exact.left > 1
        if all_were_tried and damage.restored(mended) >= max(clearly_more, self.settings.backup_share * damage.lost):
            return mended
        return among_own_nodes

    def _without_minor_parts(self, damage: _Damage, mended: Mask, parts: list[Mask], keep: int) -> Mask:
        little = max(self.settings.tolerance, self.settings.backup_node_share * damage.lost)
        return self.exact.trimmed(
            mended, parts, lambda larger, smaller: damage.restored(larger) - damage.restored(smaller) < little, keep
        )

    def _nodes_beyond(self, circuit: Mask, other: Mask) -> list[AnyNode]:
        """The circuit's heads and MLPs that the other one lacks."""
        in_other = set(self.graph.heads_and_mlps(other))
        return [node for node in self.graph.heads_and_mlps(circuit) if node not in in_other]

    def _new_nodes(self, circuit: Mask, working: Mask, ranking: Ranking) -> list[AnyNode]:
        """The circuit's heads and MLPs that `working` lacks, the weakest first."""
        beyond = self._nodes_beyond(circuit, working)
        return [node for node in self.exact.weakest_first(circuit, ranking) if node in beyond]
