"""Sorts a circuit's nodes into groups, each of which does one job.

1. A node has a *job* at each span from which enough flow leaves it. That is where it *writes*.
2. A head *reads* the span that it attends to from there and through which most flow enters it. An MLP reads where it
   writes.
3. Jobs of one kind, heads or MLPs, with the same spans and sign (`signs.py`) are a group. Those that mainly feed the
   others of their group are split off.
4. Weak members and weak groups are dropped. Where a group's flow leaves doubt, an exact run decides.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Int

from circuits.probe.explanation import settings
from circuits.probe.explanation.flows import Flows, mainly_feeds
from circuits.probe.explanation.logit_writes import LogitWrite
from circuits.probe.explanation.signs import with_strong_direct_effect
from circuits.probe.explanation.span_attention import SpanAttention
from circuits.probe.explanation.span_circuit import Place, SpanCircuit
from circuits.probe.explanation.span_runner import SpanRunner
from circuits.probe.nodes import AnyNode, Head, depth


@dataclass(frozen=True)
class Measurements:
    """All that was measured of a circuit's nodes on the examples that placed its edges."""

    flows: Flows
    attention: Mapping[Head, SpanAttention]  # On the clean prompts.
    corrupt_attention: Mapping[Head, SpanAttention]
    logit_writes: Mapping[AnyNode, LogitWrite]  # Of the nodes that write at END.
    signs: Int[np.ndarray, "span node"]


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
    def places(self) -> tuple[Place, ...]:
        return tuple(job.place for job in self.jobs)


def find_groups(measured: Measurements, span_runner: SpanRunner) -> list[Group]:
    """Return the groups, from the earliest layers to the last."""
    circuit = span_runner.circuit
    alike = defaultdict(list)
    for job in _jobs(circuit, measured):
        alike[isinstance(circuit.graph.nodes[job.node], Head), job.reads, job.writes, job.sign].append(job)
    candidates = []
    for (of_heads, *_), jobs in alike.items():
        least = min(settings.WEAKEST_MEMBER * max(job.flow for job in jobs), settings.SURE_MEMBER)
        members = [job for job in jobs if job.flow >= least]
        candidates += [Group(stage, of_heads) for stage in _in_stages(circuit, measured.flows, members)]

    groups: list[Group] = []
    for group in _those_that_matter(sorted(candidates, key=lambda group: -group.flow), measured, span_runner):
        if sum(kept.of_heads == group.of_heads for kept in groups) < settings.MOST_GROUPS:
            groups.append(group)

    def mean_depth(group: Group) -> float:
        depths = [depth(circuit.graph.nodes[job.node]) for job in group.jobs]
        layers = [layer + after_heads / 2 for layer, after_heads in depths]
        return float(np.average(layers, weights=[job.flow for job in group.jobs]))

    return sorted(groups, key=lambda group: (round(mean_depth(group), 6), group.writes))


def ungrouped_nodes(circuit: SpanCircuit, groups: Sequence[Group]) -> list[int]:
    """Return the circuit's heads and MLPs that are in no group, in the order in which the model runs them."""
    return sorted(set(circuit.nodes) - {job.node for group in groups for job in group.jobs})


def job_at(circuit: SpanCircuit, measured: Measurements, node: int, span: int) -> Job:
    """Return what a node does at a span, however weak that is."""
    reads = _span_that_is_read(circuit, measured, node, span)
    return Job(node, reads, span, int(measured.signs[span, node]), float(measured.flows.of_nodes[span, node]))


def _those_that_matter(by_flow: list[Group], measured: Measurements, span_runner: SpanRunner) -> list[Group]:
    """A strong direct effect is enough, and for the first few groups a clear flow. Otherwise an exact run decides."""
    circuit = span_runner.circuit
    strong_nodes = {circuit.graph.index[node] for node in with_strong_direct_effect(measured.logit_writes)}
    kept = set()
    doubtful = {}
    for rank, group in enumerate(by_flow):
        works_on_logits = group.writes == circuit.end and any(job.node in strong_nodes for job in group.jobs)
        if works_on_logits or (rank < settings.FEW_GROUPS and group.flow >= settings.SURE_FLOW):
            kept.add(group)
        elif group.flow >= settings.weakest_effect(rank):
            doubtful[group] = settings.weakest_effect(rank)
    effects = span_runner.effects([circuit.leaving(group.places) for group in doubtful])
    kept |= {group for group, effect in zip(doubtful, effects, strict=True) if abs(effect.value) >= doubtful[group]}
    return [group for group in by_flow if group in kept]


def _jobs(circuit: SpanCircuit, measured: Measurements) -> Iterator[Job]:
    for node in circuit.nodes:
        for span in np.flatnonzero(measured.flows.of_nodes[:, node] >= settings.WEAKEST_JOB).tolist():
            yield job_at(circuit, measured, node, span)


def _span_that_is_read(circuit: SpanCircuit, measured: Measurements, node: int, writes: int) -> int:
    """The span with the largest product of the head's attention and the flow that enters the head through it.

    Flow into its keys and values enters at their span. Flow into its queries acts by moving the attention, so it counts
    for the spans that get more attention on the clean prompts than on the corrupt ones. A span counts with the
    attention to its most attended token, or else a long one would win by its length.
    """
    head = circuit.graph.nodes[node]
    if not isinstance(head, Head):
        return writes
    attention = measured.attention[head].to_top_key[writes]
    gained = (attention - measured.corrupt_attention[head].to_top_key[writes]).clip(0)
    into_head = measured.flows.of_edges * (circuit.receiver == node)
    is_query = circuit.into == "q"
    entering = into_head[:, ~is_query].sum(1) + gained * into_head[writes, is_query].sum()
    return int((attention * entering if entering.any() else attention).argmax())


def _in_stages(circuit: SpanCircuit, flows: Flows, jobs: list[Job]) -> list[tuple[Job, ...]]:
    """Split jobs into those that mainly feed the others and those others, and the former again."""
    members = [job.node for job in jobs]
    feeders = [job for job in jobs if mainly_feeds(circuit, flows, job.place, members)]
    last_stage = tuple(job for job in jobs if job not in feeders)  # The last node can feed none, so it is in here.
    return [*_in_stages(circuit, flows, feeders), last_stage] if feeders else [last_stage]
