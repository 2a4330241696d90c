"""The links of a mechanism: all edges from one group into one input of another, at the spans of their jobs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool

from circuits.probe.explanation import settings
from circuits.probe.explanation.grouping import Group, Job, Measurements
from circuits.probe.explanation.span_circuit import Placement, SpanCircuit
from circuits.probe.nodes import EMBED, LOGITS, Head


@dataclass(frozen=True, eq=False)
class Link:
    """Edges that join two groups, or "embed" or "logits". `span` is where most of their `flow` is."""

    sender: str
    receiver: str
    into: str
    span: int
    flow: float
    edges: Placement


def group_names(groups: Sequence[Group]) -> list[str]:
    return [f"G{number}" for number in range(1, len(groups) + 1)]


def find_links(circuit: SpanCircuit, groups: Sequence[Group], measured: Measurements) -> list[Link]:
    """Return the strong links, and the strongest into and out of each group. Edges inside a group are no link."""
    jobs = [job for group in groups for job in group.jobs]
    leaving = {str(EMBED): circuit.everywhere() & (circuit.sender == circuit.graph.index[EMBED])}
    entering = {str(LOGITS): circuit.everywhere() & (circuit.receiver == circuit.graph.index[LOGITS])}
    for name, group in zip(group_names(groups), groups, strict=True):
        leaving[name] = circuit.leaving(group.places)
        entering[name] = np.any([edges_into(circuit, job, jobs, measured) for job in group.jobs], axis=0)

    candidates = []
    for into in ("q", "k", "v", "in"):
        for receiver, of_receiver in entering.items():
            into_input = of_receiver & (circuit.into == into)
            for sender, of_sender in leaving.items():
                edges = of_sender & into_input
                by_span = (measured.flows.of_edges * edges).sum(1)
                if sender != receiver and by_span.any():
                    candidates.append(Link(sender, receiver, into, int(by_span.argmax()), float(by_span.sum()), edges))

    links: list[Link] = []
    senders, receivers = {str(EMBED)}, {str(LOGITS)}
    for rank, link in enumerate(sorted(candidates, key=lambda link: -link.flow)):
        is_strong = link.flow >= settings.WEAKEST_LINK and rank < settings.MOST_LINKS
        if is_strong or link.sender not in senders or link.receiver not in receivers:
            links.append(link)
            senders.add(link.sender)
            receivers.add(link.receiver)
    return links


def edges_into(circuit: SpanCircuit, job: Job, all_jobs: Sequence[Job], measured: Measurements) -> Placement:
    """Return the edges that feed a job: those into its query or its MLP where it writes, and those that it reads."""
    at_its_span = np.arange(len(circuit.span_names)) == job.writes
    is_read = _spans_that_feed(circuit, job, all_jobs, measured)
    return (circuit.receiver == job.node) & np.where(circuit.into == "q", at_its_span[:, None], is_read[:, None])


def _spans_that_feed(
    circuit: SpanCircuit, job: Job, all_jobs: Sequence[Job], measured: Measurements
) -> Bool[np.ndarray, "span"]:
    """A head's jobs share its keys and values. Each has the span that it reads, and those that it attends to most."""
    node = circuit.graph.nodes[job.node]
    is_read = np.arange(len(circuit.span_names)) == job.reads
    if not isinstance(node, Head):
        # In a layer with a convolution or a recurrence, "the MLP" reads other positions too.
        return is_read | circuit.adapter.layers[node.layer].mixes_positions

    def weights(of_job: Job) -> np.ndarray:
        return of_job.flow * measured.attention[node].to_span[of_job.writes]

    return is_read | (
        weights(job) >= np.max([weights(other) for other in (job, *all_jobs) if other.node == job.node], axis=0)
    )
