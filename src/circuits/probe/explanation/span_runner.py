"""Runs a circuit on one task, with its edges open at some spans and closed at others."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import cached_property, partial
from typing import TypeVar

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from circuits.probe.discovery.circuit_runner import METRIC, CircuitRunner, Measured
from circuits.probe.engine.edge_gates import EdgeGates, Subgraph
from circuits.probe.explanation.span_circuit import Place, Placement, SpanCircuit
from circuits.probe.stats import Estimate, estimate
from circuits.probe.tasks.spans import Spans

Name = TypeVar("Name", bound=Hashable)
Advance = Callable[[float], object]


class SpanRunner:
    """A circuit and the runner of a task, whose `spans` have the circuit's names. All its runs are exact."""

    def __init__(self, circuit: SpanCircuit, runner: CircuitRunner, spans: Spans) -> None:
        self.circuit = circuit
        self.runner = runner
        self.spans = spans
        self._span_at = spans.at.to(circuit.adapter.device)
        self._effects: dict[bytes, Estimate] = {}

    @cached_property
    def whole_circuit(self) -> Measured:
        """The run of the circuit as it was given."""
        return self.run({"whole": self.circuit.everywhere()})["whole"]

    def run(self, placements: Mapping[Name, Placement], advance: Advance | None = None) -> dict[Name, Measured]:
        """Run the task under each placement."""

        def gates_of(placement: Placement) -> EdgeGates:
            return EdgeGates(self.circuit.subgraph, self.circuit.gate_values(placement), self._span_at)

        gates = {name: partial(gates_of, placement) for name, placement in placements.items()}
        return self.runner.run_gates(gates, advance, reference=gates_of(self.circuit.everywhere()))

    def effects(self, cuts: Sequence[Placement], advance: Advance | None = None) -> list[Estimate]:
        """The faithfulness that the circuit loses without each of these sets of edges. No set is run twice."""
        keys = [np.packbits(cut).tobytes() for cut in cuts]
        new_cuts = {key: ~cut for key, cut in zip(keys, cuts, strict=True) if key not in self._effects}
        for key, measured in self.run(new_cuts, advance).items():
            self._effects[key] = self.loss(self.whole_circuit, measured)
        if advance is not None:
            advance((len(cuts) - len(new_cuts)) * len(self.runner.task))
        return [self._effects[key] for key in keys]

    def effects_in_model(self, ablated: Sequence[Collection[Place]], advance: Advance) -> list[Estimate]:
        """What the whole model loses if some nodes write at some spans what they wrote on the corrupt prompt."""

        def gates_of(places: Collection[Place]) -> EdgeGates:
            subgraph, senders = self._whole_graph
            is_open = torch.from_numpy(~self.circuit.at_places(places)).float().to(senders.device)
            return EdgeGates(subgraph, is_open[:, senders], self._span_at)

        gates = {index: partial(gates_of, places) for index, places in enumerate(ablated)}
        runs = self.runner.run_gates(gates, advance, reference=gates_of(()))
        return [self.loss(self.runner.clean, measured) for measured in runs.values()]

    def loss(self, before: Measured, after: Measured) -> Estimate:
        """The drop in the metric from one run to another, as a share of the task's effect. It is paired by example."""
        return estimate(before[:, METRIC] - after[:, METRIC], self.runner.gaps)

    @cached_property
    def _whole_graph(self) -> tuple[Subgraph, Int[Tensor, "edge_of_model"]]:
        """The subgraph of all nodes, and the sender of each of its edges."""
        adapter, graph = self.circuit.adapter, self.circuit.graph
        return Subgraph(adapter, graph.nodes[1:-1]), torch.from_numpy(graph.sender).to(adapter.device)
