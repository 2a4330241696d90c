"""Tests a mechanism by exact runs: its placed edges, and what is lost without each group, link and node.

An *effect* is the faithfulness that the circuit loses when some of its edges are cut at some spans, and so carry what
their senders gave on the corrupt prompt. An effect of 1 is the task's whole effect. Each is paired by example.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from circuits import progress
from circuits.probe.discovery import faithfulness
from circuits.probe.discovery.circuit import Figures
from circuits.probe.discovery.circuit_runner import METRIC, CircuitRunner, Measured
from circuits.probe.explanation.grouping import Group
from circuits.probe.explanation.links import Link
from circuits.probe.explanation.span_circuit import Place, Placement, SpanCircuit
from circuits.probe.stats import Estimate, estimate
from circuits.probe.tasks.spans import Spans


@dataclass(frozen=True)
class Effects:
    """What the exact runs gave.

    Attributes:
        conditions: The faithfulness and the KL of the "circuit" as it was given, of the "placed" one, and of the
            circuit with only the nodes that are "grouped".
        remainder: The share of the circuit's faithfulness that is lost with the other nodes.
        of_groups: The effect of each group's output, at the span where it writes.
        of_groups_in_model: The same, with the whole model in the circuit's place.
        of_links: The effect of each link.
        of_jobs: The effect of each grouped node's output at its group's span.
    """

    conditions: dict[str, Figures]
    remainder: Estimate
    of_groups: list[Estimate]
    of_groups_in_model: list[Estimate]
    of_links: list[Estimate]
    of_jobs: dict[Place, Estimate]


def measure_effects(
    circuit: SpanCircuit,
    placement: Placement,
    groups: Sequence[Group],
    links: Sequence[Link],
    runner: CircuitRunner,
    spans: Spans,
) -> Effects:
    """Make all runs on the runner's task, whose spans these are."""
    places = [place for group in groups for place in group.places]
    ungrouped = list(set(circuit.nodes) - {node for node, _ in places})
    to_run: dict[Hashable, Placement] = {
        "circuit": circuit.everywhere(),
        "placed": placement,
        "grouped": circuit.everywhere() & ~np.isin(circuit.sender, ungrouped),
    }
    # A run is named by the places that it cuts, so a group of one node shares its run with that node.
    for cut in [*(tuple(group.places) for group in groups), *((place,) for place in places)]:
        to_run[cut] = ~circuit.leaving(cut)
    to_run |= {link: ~link.edges for link in links}

    with progress.step("Testing groups and links", (len(to_run) + len(groups)) * len(runner.task)) as advance:
        runs = circuit.run(runner, spans, to_run, advance)
        model_runs = circuit.run_model_without(runner, spans, {group: group.places for group in groups}, advance)

    def loss(measured: Measured, reference: Measured = runs["circuit"], whole: Measured = runner.clean) -> Estimate:
        """What a run loses against the reference, as a share of what `whole` gains over the empty circuit."""
        return estimate(reference[:, METRIC] - measured[:, METRIC], whole[:, METRIC] - runner.empty[:, METRIC])

    return Effects(
        conditions={name: faithfulness.figures_of(runner, [runs[name]]) for name in ("circuit", "placed", "grouped")},
        remainder=loss(runs["grouped"], whole=runs["circuit"]),
        of_groups=[loss(runs[tuple(group.places)]) for group in groups],
        of_groups_in_model=[loss(model_runs[group], reference=runner.clean) for group in groups],
        of_links=[loss(runs[link]) for link in links],
        of_jobs={place: loss(runs[place,]) for place in places},
    )
