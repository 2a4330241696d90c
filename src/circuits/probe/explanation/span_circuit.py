"""A circuit whose edges can be opened at some spans and closed at others, and its exact runs on a task.

An edge is at the span where its receiver reads it. So an edge into a head's queries is at the span where that head
writes, and an edge into its keys or values is at the span that it attends to. In shapes, `edge` counts only the
circuit's own edges.
"""

from collections.abc import Callable, Collection, Hashable, Mapping
from functools import cached_property, partial
from typing import TypeVar

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from circuits.probe.discovery import model_graph
from circuits.probe.discovery.circuit_runner import CircuitRunner, Measured
from circuits.probe.discovery.graph import Mask
from circuits.probe.engine.edge_gates import EdgeGates, Subgraph
from circuits.probe.model.bridge.adapter import Adapter
from circuits.probe.tasks.spans import END, Spans

Name = TypeVar("Name", bound=Hashable)
Placement = Bool[np.ndarray, "span edge"]  # Where each edge is open.
Place = tuple[int, int]  # A node's index in the model's graph, and a span's.
Advance = Callable[[float], object]


class SpanCircuit:
    """A circuit's edges, and the spans at which they may be placed.

    Attributes:
        graph: The model's nodes and edges.
        edges: The number in that graph of each of the circuit's edges.
        sender: For each of them, its sender's index in `graph.nodes`.
        receiver: The same for its receiver.
        into: For each, the receiver's input: "q", "k", "v" or "in".
        nodes: The indices of the circuit's heads and MLPs.
        end: The index of the span `END`.
    """

    def __init__(self, adapter: Adapter, circuit: Mask, span_names: tuple[str, ...]) -> None:
        self.adapter = adapter
        self.graph = model_graph.graph_of(adapter)
        self.span_names = span_names
        self.end = span_names.index(END)
        self.edges = np.flatnonzero(circuit)
        self.sender = self.graph.sender[self.edges]
        self.receiver = self.graph.receiver[self.edges]
        self.into = np.array([into for _, into in self.graph.inputs])[self.graph.input[self.edges]]
        heads_and_mlps = self.graph.heads_and_mlps(circuit)
        self.nodes = [self.graph.index[node] for node in heads_and_mlps]
        self.subgraph, edges_of_subgraph = model_graph.subgraph_of(adapter, heads_and_mlps)
        self.n_gates = len(edges_of_subgraph)
        self.gate_of_edge: Int[Tensor, "edge"] = torch.from_numpy(np.flatnonzero(circuit[edges_of_subgraph]))

    def name_of(self, node: int) -> str:
        return str(self.graph.nodes[node])

    def everywhere(self) -> Placement:
        """The circuit as it was given: each edge at every span."""
        return np.ones((len(self.span_names), len(self.edges)), bool)

    def leaving(self, places: Collection[Place]) -> Placement:
        """The edges out of these nodes, each at its span."""
        return self._from_places(places)[:, self.sender]

    def gate_values(self, placement: Placement) -> Float[Tensor, "span gate"]:
        """Gates on all edges of the circuit's subgraph, on the model's device."""
        values = torch.zeros(len(self.span_names), self.n_gates)
        values[:, self.gate_of_edge] = torch.from_numpy(placement).float()
        return values.to(self.adapter.device)

    def run(
        self, runner: CircuitRunner, spans: Spans, placements: Mapping[Name, Placement], advance: Advance | None = None
    ) -> dict[Name, Measured]:
        """Run the runner's task, whose spans these are, under each placement."""
        at = spans.at.to(self.adapter.device)

        def gates_of(placement: Placement) -> EdgeGates:
            return EdgeGates(self.subgraph, self.gate_values(placement), at)

        return runner.run_gates({name: partial(gates_of, placement) for name, placement in placements.items()}, advance)

    def run_model_without(
        self, runner: CircuitRunner, spans: Spans, ablated: Mapping[Name, Collection[Place]], advance: Advance
    ) -> dict[Name, Measured]:
        """Run the whole model, except that some nodes write at some spans what they wrote on the corrupt prompt."""
        at = spans.at.to(self.adapter.device)

        def gates_of(places: Collection[Place]) -> EdgeGates:
            is_open = torch.from_numpy(~self._from_places(places)).float().to(self.adapter.device)
            subgraph, senders = self._whole_graph
            return EdgeGates(subgraph, is_open[:, senders], at)

        return runner.run_gates({name: partial(gates_of, places) for name, places in ablated.items()}, advance)

    @cached_property
    def _whole_graph(self) -> tuple[Subgraph, Int[Tensor, "edge_of_model"]]:
        """The subgraph of all nodes, and the sender of each of its edges."""
        senders = torch.from_numpy(self.graph.sender).to(self.adapter.device)
        return Subgraph(self.adapter, self.graph.nodes[1:-1]), senders

    def _from_places(self, places: Collection[Place]) -> Bool[np.ndarray, "span node"]:
        is_given = np.zeros((len(self.span_names), len(self.graph.nodes)), bool)
        for node, span in places:
            is_given[span, node] = True
        return is_given
