"""Writes what was measured of a mechanism as the tables of an `Explanation`: its groups, links, nodes and edges."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from circuits.probe.explanation import links as linking
from circuits.probe.explanation import sentences, settings
from circuits.probe.explanation.effects import Effects
from circuits.probe.explanation.explanation import Row
from circuits.probe.explanation.grouping import Group, Job, Measurements, job_at
from circuits.probe.explanation.links import Link
from circuits.probe.explanation.span_attention import RELATIONS
from circuits.probe.explanation.span_circuit import Placement, SpanCircuit
from circuits.probe.model.anatomy.vocabulary import Vocabulary
from circuits.probe.nodes import Head
from circuits.probe.stats import Estimate, as_columns

_LISTED_FEEDERS = 4  # Of each input of a node.
_WEAKEST_FEEDER = 0.1  # Of the flow from the node's strongest feeder.
_SAME_TOKEN = 0.99  # Two spans that hold one token are raised alike, but for the examples that lack one of them.


@dataclass(frozen=True)
class Mechanism:
    """All that `explain` found. `labels` has each head's attention pattern on repeated random tokens."""

    circuit: SpanCircuit
    placement: Placement
    measured: Measurements
    groups: Sequence[Group]
    links: Sequence[Link]
    effects: Effects
    labels: Mapping[str, str]

    def link_rows(self) -> list[Row]:
        return [
            {
                "sender": _name_of_group(link.sender),
                "receiver": _name_of_group(link.receiver),
                "into": link.into,
                "span": self.circuit.span_names[link.span],
                "flow": link.flow,
                **as_columns("effect", effect),
            }
            for link, effect in zip(self.links, self.effects.of_links, strict=True)
        ]

    def group_rows(self) -> list[Row]:
        link_rows = self.link_rows()
        rows = []
        for index, group in enumerate(self.groups):
            attention, relation = self._attention_of(group)
            row = {
                "group": _name_of_group(index),
                "nodes": [self.circuit.name_of(job.node) for job in group.jobs],
                "kind": "heads" if group.of_heads else "MLPs",
                **self._job_columns(group.jobs),
                "sign": group.sign,
                "attention": attention,
                **as_columns("effect", self.effects.of_groups[index]),
                **as_columns("model_effect", self.effects.of_groups_in_model[index]),
            }
            rows.append(row | {"summary": sentences.describe_group(row, relation, link_rows)})
        return rows

    def node_rows(self) -> list[Row]:
        """The grouped nodes by their groups, and then the others, each at the span where its flow is largest."""
        flows = self.measured.flows
        rows = [
            self._node_row(job, index, self.effects.of_jobs[job.place])
            for index, group in enumerate(self.groups)
            for job in group.jobs
        ]
        grouped = {job.node for group in self.groups for job in group.jobs}
        for node in self.circuit.nodes:
            if node not in grouped:
                job = job_at(self.circuit, self.measured, node, int(flows.of_nodes[:, node].argmax()))
                estimate = Estimate(float(flows.node_gradients[:, node].sum()), np.nan, np.nan)
                rows.append(self._node_row(job, linking.NO_GROUP, estimate))
        return rows

    def edge_rows(self) -> list[Row]:
        """The circuit's edges, the largest flow first."""
        circuit = self.circuit
        flows = self.measured.flows.of_edges.sum(0)
        return [
            circuit.graph.edge(circuit.edges[edge])._asdict()
            | {
                "spans": [circuit.span_names[span] for span in np.flatnonzero(self.placement[:, edge])],
                "flow": float(flows[edge]),
            }
            for edge in np.argsort(-flows, kind="stable")
        ]

    def _node_row(self, job: Job, group: int, effect: Estimate) -> Row:
        circuit = self.circuit
        node = circuit.graph.nodes[job.node]
        write = self.measured.logit_writes[node]
        texts = Vocabulary(circuit.adapter).token_texts
        row: dict[str, Any] = {
            "node": str(node),
            "group": None if group == linking.NO_GROUP else _name_of_group(group),
            **self._job_columns([job]),
            **as_columns("effect", effect),
            "attention": {},
            "attention_in_example": [],
            "direct_effect": np.nan,
            "top_tokens": [],
            "bottom_tokens": [],
            "feeders": self._feeders(job, group),
            "label_on_random_tokens": self.labels.get(str(node)),
        }
        if isinstance(node, Head):
            attention = self.measured.attention[node]
            row["attention"] = dict(zip(circuit.span_names, attention.to_span[job.writes].tolist(), strict=True))
            row["attention_in_example"] = [round(share, 3) for share in attention.in_example[job.writes].tolist()]
        if job.writes == circuit.end:  # From any other span, no output reaches the logits that are read.
            row["direct_effect"] = write.on_answer
            row["top_tokens"] = [texts([token])[0] for token in write.raised]
            row["bottom_tokens"] = [texts([token])[0] for token in write.lowered]
        return row

    def _job_columns(self, jobs: Sequence[Job]) -> Row:
        """Where these jobs read and write, and the spans whose tokens they raise and lower together."""
        names = self.circuit.span_names
        reads, writes = jobs[0].reads, jobs[0].writes
        columns = {"reads": names[reads], "writes": names[writes], "promotes": None, "suppresses": None}
        if writes != self.circuit.end:
            return columns
        logit_writes = [self.measured.logit_writes[self.circuit.graph.nodes[job.node]] for job in jobs]
        on_span = np.sum([write.on_span for write in logit_writes], axis=0)
        spread = np.linalg.norm([write.spread for write in logit_writes])
        least = max(settings.CLEAR_LOGIT_CHANGE * spread, settings.NOTABLE_LOGIT_CHANGE * self._largest_logit_change)
        for column, change in (("promotes", on_span), ("suppresses", -on_span)):
            if change.max() > least:
                columns[column] = names[reads if change[reads] >= _SAME_TOKEN * change.max() else change.argmax()]
        return columns

    @cached_property
    def _largest_logit_change(self) -> float:
        return max(abs(write.on_span).max() for write in self.measured.logit_writes.values())

    def _attention_of(self, group: Group) -> tuple[float, str | None]:
        """The heads' mean attention to the span that a group reads, and any relation that holds for most of it."""
        heads = [self.circuit.graph.nodes[job.node] for job in group.jobs]
        attention = [self.measured.attention[head] for head in heads if isinstance(head, Head)]
        if not attention:
            return np.nan, None
        to_span = float(np.mean([of_head.to_span[group.writes, group.reads] for of_head in attention]))
        to_relation = np.mean([of_head.to_relation[group.writes, group.reads] for of_head in attention], axis=0)
        return to_span, RELATIONS[to_relation.argmax()] if to_relation.max() > settings.MAINLY * to_span else None

    def _feeders(self, job: Job, group: int) -> list[Row]:
        """The senders with the largest flows into each input of a node, each with the span where it sends."""
        circuit = self.circuit
        sizes: Float[np.ndarray, "span edge"] = self.measured.flows.of_edges * (circuit.receiver == job.node)
        sizes = sizes * (self._receiving_groups == group)
        feeders = []
        for into in ("q", "k", "v", "in"):
            into_input = sizes * (circuit.into == into)
            for place in np.argsort(-into_input, axis=None, kind="stable")[:_LISTED_FEEDERS]:
                span, edge = np.unravel_index(place, sizes.shape)
                if into_input[span, edge] > _WEAKEST_FEEDER * sizes.max():
                    sender = circuit.name_of(circuit.sender[edge])
                    flow = float(sizes[span, edge])
                    feeders.append({"into": into, "sender": sender, "span": circuit.span_names[span], "flow": flow})
        return feeders

    @cached_property
    def _receiving_groups(self) -> Int[np.ndarray, "span edge"]:
        return linking.receiving_groups(self.circuit, self.groups, self.measured)


def _name_of_group(index: int) -> str:
    return {linking.EMBEDDING: "embed", linking.OUTPUT: "logits"}.get(index, f"G{index + 1}")
