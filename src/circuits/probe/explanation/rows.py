"""Writes what was measured of a mechanism as the tables of an `Explanation`: its groups, links, nodes and edges."""

from collections.abc import Mapping, Sequence

import numpy as np

from circuits.probe.explanation import sentences, settings
from circuits.probe.explanation.explanation import Row
from circuits.probe.explanation.grouping import Group, Job, job_at, ungrouped_nodes
from circuits.probe.explanation.links import edges_into, group_names
from circuits.probe.explanation.mechanism import Mechanism
from circuits.probe.model.anatomy.vocabulary import Vocabulary
from circuits.probe.nodes import Head
from circuits.probe.stats import Estimate, as_columns

_LISTED_FEEDERS = 4  # Of each input of a node.
_WEAKEST_FEEDER = 0.05  # Of the flow from the node's strongest feeder.
_SAME_TOKEN = 0.99  # Two spans that hold one token are raised alike, but for the examples that lack one of them.


class Tables:
    """The rows for a mechanism.

    `labels` has each head's attention pattern on repeated random tokens. `shown_spans` are those of the example, which
    has the index `shown_example` among the examples on which the groups were made.
    """

    def __init__(
        self, mechanism: Mechanism, labels: Mapping[str, str], shown_example: int, shown_spans: Sequence[str]
    ) -> None:
        self._mechanism = mechanism
        self._circuit = mechanism.circuit
        self._measured = mechanism.measured
        self._groups = dict(zip(group_names(mechanism.groups), mechanism.groups, strict=True))
        self._jobs = [job for group in mechanism.groups for job in group.jobs]
        self._labels = labels
        self._shown_example = shown_example
        self._shown_spans = np.array(shown_spans)

    def link_rows(self) -> list[Row]:
        return [
            {
                "sender": link.sender,
                "receiver": link.receiver,
                "into": link.into,
                "span": self._circuit.span_names[link.span],
                "flow": link.flow,
                **as_columns("effect", effect),
            }
            for link, effect in zip(self._mechanism.links, self._mechanism.effects.of_links, strict=True)
        ]

    def group_rows(self) -> list[Row]:
        effects = self._mechanism.effects
        link_rows = self.link_rows()
        rows = []
        for index, (name, group) in enumerate(self._groups.items()):
            attention, relation = self._attention_of(group)
            row = {
                "group": name,
                "nodes": [self._circuit.name_of(job.node) for job in group.jobs],
                "kind": "heads" if group.of_heads else "MLPs",
                **self._job_columns(group.jobs),
                "position_in_example": self._position_in_example(group),
                "sign": group.sign,
                "attention": attention,
                **as_columns("effect", effects.of_groups[index]),
                **as_columns("model_effect", effects.of_groups_in_model[index]),
            }
            rows.append(row | {"summary": sentences.describe_group(row, relation, link_rows)})
        return rows

    def node_rows(self) -> list[Row]:
        """The grouped nodes by their groups, and then the others, each at the span where its flow is largest."""
        flows = self._measured.flows
        rows = []
        for name, group in self._groups.items():
            for job in group.jobs:
                by_gradient = Estimate(float(flows.node_gradients[job.writes, job.node]), np.nan, np.nan)
                effect = self._mechanism.effects.of_jobs.get(job.place, by_gradient)
                is_exact = effect is not by_gradient
                rows.append(self._node_row(job.node, name, effect) | {"is_exact": is_exact} | self._evidence(job))
        for node in ungrouped_nodes(self._circuit, self._mechanism.groups):
            row = self._node_row(node, None, Estimate(float(flows.node_gradients[:, node].sum()), np.nan, np.nan))
            job = job_at(self._circuit, self._measured, node, int(flows.of_nodes[:, node].argmax()))
            rows.append(row | self._evidence(job) if job.flow >= settings.NEGLIGIBLE_FLOW else row)
        return rows

    def edge_rows(self) -> list[Row]:
        """The circuit's edges, the largest flow first."""
        circuit = self._circuit
        flows = self._measured.flows.of_edges.sum(0)
        return [
            circuit.graph.edge(circuit.edges[edge])._asdict()
            | {
                "spans": [circuit.span_names[span] for span in np.flatnonzero(self._mechanism.placement[:, edge])],
                "flow": float(flows[edge]),
            }
            for edge in np.argsort(-flows, kind="stable")
        ]

    def _node_row(self, node: int, group: str | None, effect: Estimate) -> Row:
        """The row of a node that has no job anywhere."""
        name = self._circuit.name_of(node)
        return {
            "node": name,
            "group": group,
            **dict.fromkeys(("reads", "writes", "promotes", "suppresses")),
            **as_columns("effect", effect),
            "is_exact": False,
            "attention": {},
            "attention_in_example": [],
            "direct_effect": np.nan,
            "top_tokens": [],
            "bottom_tokens": [],
            "feeders": [],
            "label_on_random_tokens": self._labels.get(name),
        }

    def _evidence(self, job: Job) -> Row:
        """What a job adds to its node's row."""
        circuit = self._circuit
        node = circuit.graph.nodes[job.node]
        row = self._job_columns([job]) | {"feeders": self._feeders(job)}
        if isinstance(node, Head):
            attention = self._measured.attention[node]
            row["attention"] = dict(zip(circuit.span_names, attention.to_span[job.writes].tolist(), strict=True))
            row["attention_in_example"] = [round(share, 3) for share in attention.in_example[job.writes].tolist()]
        if job.writes == circuit.end:  # From any other span, no output reaches the logits that are read.
            write = self._measured.logit_writes[node]
            texts = Vocabulary(circuit.adapter).token_texts
            row["direct_effect"] = write.on_answer
            row["top_tokens"] = [texts([token])[0] for token in write.raised]
            row["bottom_tokens"] = [texts([token])[0] for token in write.lowered]
        return row

    def _job_columns(self, jobs: Sequence[Job]) -> Row:
        """Where these jobs read and write, and the spans whose tokens they raise and lower together."""
        names = self._circuit.span_names
        reads, writes = jobs[0].reads, jobs[0].writes
        columns = {"reads": names[reads], "writes": names[writes], "promotes": None, "suppresses": None}
        if writes != self._circuit.end:
            return columns
        all_writes = self._measured.logit_writes
        of_jobs = [all_writes[self._circuit.graph.nodes[job.node]] for job in jobs]
        largest_change = max(max(write.raising.max(), write.lowering.max()) for write in all_writes.values())
        spread = np.linalg.norm([write.spread for write in of_jobs])
        least = max(settings.CLEAR_LOGIT_CHANGE * spread, settings.NOTABLE_LOGIT_CHANGE * largest_change)
        raising = np.sum([write.raising for write in of_jobs], axis=0)
        lowering = np.sum([write.lowering for write in of_jobs], axis=0)
        for column, change, opposite in (("promotes", raising, lowering), ("suppresses", lowering, raising)):
            change = np.where(change > opposite, change, 0)
            if change.max() > least:
                columns[column] = names[reads if change[reads] >= _SAME_TOKEN * change.max() else change.argmax()]
        return columns

    def _position_in_example(self, group: Group) -> int | None:
        """The token of its span at which the most flow leaves a group, or None if the example lacks that span."""
        (positions,) = np.nonzero(self._shown_spans == self._circuit.span_names[group.writes])
        flows = np.sum([self._measured.flows.at_positions[job.node][self._shown_example] for job in group.jobs], axis=0)
        return int(positions[flows[positions].argmax()]) if len(positions) else None

    def _attention_of(self, group: Group) -> tuple[float, str | None]:
        """The heads' mean attention to the span that a group reads, and any relation that holds for most of it."""
        nodes = [self._circuit.graph.nodes[job.node] for job in group.jobs]
        attention = [self._measured.attention[node] for node in nodes if isinstance(node, Head)]
        if not attention:
            return np.nan, None
        spans = group.writes, group.reads
        to_span = float(np.mean([of_head.to_span[spans] for of_head in attention]))
        to_relation = {
            relation: np.mean([of_head.to_relation[relation][spans] for of_head in attention])
            for relation in attention[0].to_relation
        }
        relation = max(to_relation, key=to_relation.__getitem__)
        return to_span, relation if to_relation[relation] > settings.MAINLY * to_span else None

    def _feeders(self, job: Job) -> list[Row]:
        """The senders with the largest flows into each input of a node, each with the span where it sends."""
        circuit = self._circuit
        flows = self._measured.flows.of_edges * edges_into(circuit, job, self._jobs, self._measured)
        feeders = []
        for into in ("q", "k", "v", "in"):
            (edges,) = np.nonzero((circuit.receiver == job.node) & (circuit.into == into))
            for place in np.argsort(-flows[:, edges], axis=None, kind="stable")[:_LISTED_FEEDERS]:
                span, index = divmod(int(place), len(edges))
                flow = float(flows[span, edges[index]])
                if flow > _WEAKEST_FEEDER * flows.max():
                    sender = circuit.name_of(circuit.sender[edges[index]])
                    feeders.append({"into": into, "sender": sender, "span": circuit.span_names[span], "flow": flow})
        return feeders
