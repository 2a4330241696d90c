"""Sorts a circuit's nodes into groups, each of which does one job.

1. A node has a *job* at each span from which enough flow leaves it. That is where it *writes*.
2. A head *reads* the span that it attends to from there and through which most flow enters it. An MLP reads where it
   writes.
3. A job has a sign. For one that works on the logits, that is the sign of its direct effect in the whole model: inside
   a circuit, a head that suppresses the answer can seem to help. For any other, it is the sign of its gradient.
4. Jobs of one kind, heads or MLPs, with the same spans and sign are a group. Those that mainly feed the others of
   their group are split off.
5. Weak groups are dropped.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from circuits.probe.explanation import settings
from circuits.probe.explanation.flows import Flows
from circuits.probe.explanation.logit_writes import LogitWrite
from circuits.probe.explanation.span_attention import SpanAttention
from circuits.probe.explanation.span_circuit import Place, SpanCircuit
from circuits.probe.nodes import LOGITS, AnyNode, Head, depth


@dataclass(frozen=True)
class Measurements:
    """All that was measured of a circuit's nodes on the examples that placed its edges."""

    flows: Flows
    attention: Mapping[Head, SpanAttention]  # On the clean prompts.
    corrupt_attention: Mapping[Head, SpanAttention]
    logit_writes: Mapping[AnyNode, LogitWrite]


@dataclass(frozen=True)
class Job:
    """What one node does at one span. The node and the spans are given by their indices."""

    node: int
    reads: int
    writes: int
    sign: int
    flow: float  # The size of the flow that leaves it there.

    @property
    def place(self) -> Place:
        return self.node, self.writes


@dataclass(frozen=True)
class Group:
    """Jobs with the same spans and sign, in the order in which the model runs their nodes."""

    jobs: tuple[Job, ...]
    of_heads: bool

    @property
    def reads(self) -> int:
        return self.jobs[0].reads

    @property
    def writes(self) -> int:
        return self.jobs[0].writes

    @property
    def sign(self) -> int:
        return self.jobs[0].sign

    @property
    def flow(self) -> float:
        return sum(job.flow for job in self.jobs)

    @property
    def places(self) -> list[Place]:
        return [job.place for job in self.jobs]


def find_groups(circuit: SpanCircuit, measured: Measurements) -> list[Group]:
    """Return the groups, from the earliest layers to the last."""
    alike = defaultdict(list)
    for job in _jobs(circuit, measured):
        alike[isinstance(circuit.graph.nodes[job.node], Head), job.reads, job.writes, job.sign].append(job)
    candidates = [
        Group(stage, of_heads)
        for (of_heads, *_), jobs in alike.items()
        for stage in _in_stages(circuit, measured.flows, jobs)
    ]
    groups: list[Group] = []
    for group in sorted(candidates, key=lambda group: -group.flow):
        n_of_its_kind = sum(kept.of_heads == group.of_heads for kept in groups)
        if group.flow >= settings.WEAKEST_GROUP and n_of_its_kind < settings.MOST_GROUPS:
            groups.append(group)

    def mean_depth(group: Group) -> float:
        depths = [depth(circuit.graph.nodes[job.node]) for job in group.jobs]
        layers = [layer + after_heads / 2 for layer, after_heads in depths]
        return float(np.average(layers, weights=[job.flow for job in group.jobs]))

    return sorted(groups, key=lambda group: (round(mean_depth(group), 6), group.writes))


def job_at(circuit: SpanCircuit, measured: Measurements, node: int, span: int) -> Job:
    """Return what a node does at a span, however weak that is."""
    reads = _span_that_is_read(circuit, measured, node, span)
    return Job(node, reads, span, _sign(circuit, measured, node, span), float(measured.flows.of_nodes[span, node]))


def _jobs(circuit: SpanCircuit, measured: Measurements) -> Iterator[Job]:
    for node in circuit.nodes:
        for span in np.flatnonzero(measured.flows.of_nodes[:, node] >= settings.WEAKEST_JOB).tolist():
            yield job_at(circuit, measured, node, span)


def _span_that_is_read(circuit: SpanCircuit, measured: Measurements, node: int, writes: int) -> int:
    """The span with the largest product of the head's attention and the flow that enters the head through it.

    Flow into its keys and values enters at their span. Flow into its queries acts by moving the attention, so it counts
    for the spans that get more attention on the clean prompts than on the corrupt ones.
    """
    head = circuit.graph.nodes[node]
    if not isinstance(head, Head):
        return writes
    attention = measured.attention[head].to_span[writes]
    gained = (attention - measured.corrupt_attention[head].to_span[writes]).clip(0)
    into_head = measured.flows.of_edges * (circuit.receiver == node)
    is_query = circuit.into == "q"
    entering = into_head[:, ~is_query].sum(1) + gained * into_head[writes, is_query].sum()
    return int((attention * entering if entering.any() else attention).argmax())


def _sign(circuit: SpanCircuit, measured: Measurements, node: int, writes: int) -> int:
    flows = measured.flows
    direct_effect = measured.logit_writes[circuit.graph.nodes[node]].on_answer
    if writes == circuit.end and direct_effect != 0:
        leaving = flows.of_edges[writes] * (circuit.sender == node)
        mainly_feeds_logits = (
            leaving[circuit.receiver == circuit.graph.index[LOGITS]].sum() > settings.MAINLY * leaving.sum()
        )
        largest_effect = max(abs(write.on_answer) for write in measured.logit_writes.values())
        if mainly_feeds_logits or abs(direct_effect) >= settings.STRONG_DIRECT_EFFECT * largest_effect:
            return 1 if direct_effect > 0 else -1
    # A gradient that is tiny, or whose sign changes from one example to the next, has none to tell the job by.
    least = max(settings.WEAKEST_JOB, settings.MAINLY * flows.node_gradient_sizes[writes, node])
    is_mostly_negative = flows.node_gradients[writes, node] < -least
    return -1 if is_mostly_negative else 1


def _in_stages(circuit: SpanCircuit, flows: Flows, jobs: list[Job]) -> list[tuple[Job, ...]]:
    """Split jobs into those that mainly feed the others and those others, and the former again."""
    into_members = np.isin(circuit.receiver, [job.node for job in jobs])

    def mainly_feeds_members(job: Job) -> bool:
        leaving = flows.of_edges[job.writes] * (circuit.sender == job.node)
        return bool(leaving[into_members].sum() > settings.MAINLY * leaving.sum())

    feeders = [job for job in jobs if mainly_feeds_members(job)]
    last_stage = tuple(job for job in jobs if job not in feeders)  # The last node can feed none, so it is in here.
    return [*_in_stages(circuit, flows, feeders), last_stage] if feeders else [last_stage]
