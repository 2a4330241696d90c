"""The links of a mechanism: all edges from one group into one input of another, at the spans of their jobs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from circuits.probe.explanation import settings
from circuits.probe.explanation.grouping import Group, Measurements
from circuits.probe.explanation.span_circuit import Placement, SpanCircuit
from circuits.probe.nodes import EMBED, LOGITS, Head

# Groups are given by their index. These stand for the ends of the graph, and for a node that is in no group.
EMBEDDING = -1
OUTPUT = -2
NO_GROUP = -3


@dataclass(frozen=True, eq=False)
class Link:
    """Edges that join two groups. `span` is where most of their flow is, and `flow` is its size."""

    sender: int
    receiver: int
    into: str
    span: int
    flow: float
    edges: Placement


def find_links(circuit: SpanCircuit, groups: Sequence[Group], measured: Measurements) -> list[Link]:
    """Return the strong links, and the strongest into and out of each group. Edges inside a group are no link."""
    sizes = measured.flows.of_edges
    senders = _writing_groups(circuit, groups)[:, circuit.sender]
    receivers = receiving_groups(circuit, groups, measured)
    joins_groups = (senders != NO_GROUP) & (receivers != NO_GROUP) & (senders != receivers) & (sizes > 0)

    flows: dict[tuple[int, int, str], Float[np.ndarray, "span"]] = {}
    for span, edge in np.argwhere(joins_groups):
        ends = int(senders[span, edge]), int(receivers[span, edge]), str(circuit.into[edge])
        flows.setdefault(ends, np.zeros(len(sizes)))[span] += sizes[span, edge]

    links: list[Link] = []
    for rank, (ends, by_span) in enumerate(sorted(flows.items(), key=lambda item: -item[1].sum())):
        sender, receiver, into = ends
        is_strong = by_span.sum() >= settings.WEAKEST_LINK and rank < settings.MOST_LINKS
        is_first_out = sender >= 0 and all(link.sender != sender for link in links)
        is_first_in = receiver >= 0 and all(link.receiver != receiver for link in links)
        if is_strong or is_first_out or is_first_in:
            edges = (senders == sender) & (receivers == receiver) & (circuit.into == into)
            links.append(Link(sender, receiver, into, int(by_span.argmax()), float(by_span.sum()), edges))
    return links


def receiving_groups(
    circuit: SpanCircuit, groups: Sequence[Group], measured: Measurements
) -> Int[np.ndarray, "span edge"]:
    """For each edge at each span, the group that it feeds.

    An edge into a query or an MLP feeds the job at that span. One into keys or values feeds the head's job that attends
    most to that span, if the head has several.
    """
    writing = _writing_groups(circuit, groups)
    attending = np.full_like(writing, NO_GROUP)
    best_weight = np.zeros(writing.shape)
    for index, group in enumerate(groups):
        for job in group.jobs:
            head = circuit.graph.nodes[job.node]
            if isinstance(head, Head):
                weight = job.flow * measured.attention[head].to_span[job.writes]
                attending[weight >= best_weight[:, job.node], job.node] = index
                best_weight[:, job.node] = np.maximum(best_weight[:, job.node], weight)
    return np.where(np.isin(circuit.into, ("k", "v")), attending[:, circuit.receiver], writing[:, circuit.receiver])


def _writing_groups(circuit: SpanCircuit, groups: Sequence[Group]) -> Int[np.ndarray, "span node"]:
    """For each node of the model at each span, the group of its job there."""
    writing = np.full((len(circuit.span_names), len(circuit.graph.nodes)), NO_GROUP)
    writing[:, circuit.graph.index[EMBED]] = EMBEDDING
    writing[:, circuit.graph.index[LOGITS]] = OUTPUT
    for index, group in enumerate(groups):
        for node, span in group.places:
            writing[span, node] = index
    return writing
