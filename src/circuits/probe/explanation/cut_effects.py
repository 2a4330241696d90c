"""Tests a mechanism by exact runs: its placed edges, and what is lost without each group, link and node.

An *effect* is the faithfulness that the circuit loses when some of its edges are cut at some spans, and so carry what
their senders gave on the corrupt prompt. An effect of 1 is the task's whole effect. Each is paired by example.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from circuits import progress
from circuits.probe.discovery import faithfulness
from circuits.probe.discovery.circuit import Figures
from circuits.probe.discovery.circuit_runner import METRIC
from circuits.probe.explanation.grouping import Group, ungrouped_nodes
from circuits.probe.explanation.links import Link
from circuits.probe.explanation.span_circuit import Place, Placement
from circuits.probe.explanation.span_runner import SpanRunner
from circuits.probe.stats import Estimate, estimate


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
        of_jobs: The effect of a grouped node's output at its group's span: of each head, and of an MLP that is alone.
    """

    conditions: dict[str, Figures]
    remainder: Estimate
    of_groups: list[Estimate]
    of_groups_in_model: list[Estimate]
    of_links: list[Estimate]
    of_jobs: dict[Place, Estimate]


def measure_effects(
    placement: Placement, groups: Sequence[Group], links: Sequence[Link], span_runner: SpanRunner
) -> Effects:
    """Make all runs on the runner's task."""
    circuit, runner = span_runner.circuit, span_runner.runner
    ungrouped = ungrouped_nodes(circuit, groups)
    # Most MLPs have a job at each span, and a run for each of those would cost as much as all groups and links do.
    places = [place for group in groups if group.of_heads or len(group.jobs) == 1 for place in group.places]
    simplified = {"placed": placement, "grouped": circuit.everywhere() & ~np.isin(circuit.sender, ungrouped)}

    n_runs = len(simplified) + 2 * len(groups) + len(links) + len(places)
    with progress.step("Testing groups and links", n_runs * len(runner.task)) as advance:
        runs = {"circuit": span_runner.whole_circuit, **span_runner.run(simplified, advance)}
        of_groups = span_runner.effects([circuit.leaving(group.places) for group in groups], advance)
        of_groups_in_model = span_runner.effects_in_model([group.places for group in groups], advance)
        of_links = span_runner.effects([link.edges for link in links], advance)
        of_jobs = span_runner.effects([circuit.leaving([place]) for place in places], advance)

    metric = {name: measured[:, METRIC] for name, measured in runs.items()}
    return Effects(
        conditions={name: faithfulness.figures_of(runner, [measured]) for name, measured in runs.items()},
        remainder=estimate(metric["circuit"] - metric["grouped"], metric["circuit"] - runner.empty[:, METRIC]),
        of_groups=of_groups,
        of_groups_in_model=of_groups_in_model,
        of_links=of_links,
        of_jobs=dict(zip(places, of_jobs, strict=True)),
    )
