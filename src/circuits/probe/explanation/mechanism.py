"""Steps 2 to 5 of `circuits.explain`: from a circuit's flows to its groups and links, and to their exact effects."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from circuits import progress
from circuits.probe.engine.driver import Driver
from circuits.probe.explanation import settings
from circuits.probe.explanation.cut_effects import Effects, measure_effects
from circuits.probe.explanation.flows import Flows, measure_flows
from circuits.probe.explanation.grouping import Group, Measurements, find_groups
from circuits.probe.explanation.links import Link, find_links
from circuits.probe.explanation.logit_writes import measure_logit_writes
from circuits.probe.explanation.overlooked import overlooked_nodes
from circuits.probe.explanation.placement import place_edges
from circuits.probe.explanation.signs import measure_signs
from circuits.probe.explanation.span_attention import measure_attention
from circuits.probe.explanation.span_circuit import Placement, SpanCircuit
from circuits.probe.explanation.span_runner import SpanRunner
from circuits.probe.nodes import EMBED, Head


@dataclass(frozen=True)
class Mechanism:
    """All that was found of a circuit."""

    circuit: SpanCircuit
    placement: Placement
    measured: Measurements
    groups: Sequence[Group]
    links: Sequence[Link]
    effects: Effects


def find_mechanism(
    choosing: SpanRunner, testing: SpanRunner, driver: Driver, shown_example: int, rng: np.random.Generator
) -> Mechanism:
    """`choosing` runs the examples on which everything is chosen, and `testing` the held-out ones."""
    circuit = choosing.circuit
    flows = measure_flows(choosing, sources=[circuit.graph.index[EMBED]], rng=rng)
    with progress.step("Making the groups"):
        measured = _measurements(flows, choosing, driver, shown_example)
        groups = find_groups(measured, choosing)
        if overlooked := overlooked_nodes(groups, choosing):
            flows = flows.or_larger(measure_flows(choosing, sources=overlooked, rng=rng))
            measured = _measurements(flows, choosing, driver, shown_example)
            groups = find_groups(measured, choosing)
        links = find_links(circuit, groups, measured)
        placement = place_edges(flows.of_edges, choosing)
    choosing.runner.free_records()
    return Mechanism(circuit, placement, measured, groups, links, measure_effects(placement, groups, links, testing))


def _measurements(flows: Flows, choosing: SpanRunner, driver: Driver, shown_example: int) -> Measurements:
    circuit = choosing.circuit
    task = choosing.runner.task
    spans = choosing.spans
    by_node = {circuit.graph.nodes[index]: flow for index, flow in flows.at_positions.items()}
    of_heads = {node: flow for node, flow in by_node.items() if isinstance(node, Head)}
    # The nodes whose rows may be at END: those with a job there, and those whose largest flow is there.
    least = np.maximum(np.minimum(flows.of_nodes.max(0), settings.WEAKEST_JOB), settings.NEGLIGIBLE_FLOW)
    at_end = [circuit.graph.nodes[node] for node in circuit.nodes if flows.of_nodes[circuit.end, node] >= least[node]]
    logit_writes = measure_logit_writes(driver, task, spans, at_end, shown_example)
    return Measurements(
        flows,
        attention=measure_attention(driver, task, "clean", spans, of_heads, shown_example),
        corrupt_attention=measure_attention(driver, task, "corrupt", spans, of_heads, shown_example),
        logit_writes=logit_writes,
        signs=measure_signs(flows, logit_writes, choosing),
    )
