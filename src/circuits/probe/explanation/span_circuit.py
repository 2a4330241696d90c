"""A circuit whose edges can be opened at some spans and closed at others.

An edge is at the span where its receiver reads it. So an edge into a head's queries is at the span where that head
writes, and an edge into its keys or values is at the span that it attends to. In shapes, `edge` counts only the
circuit's own edges.
"""

from collections.abc import Collection

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from circuits.probe.discovery import model_graph
from circuits.probe.discovery.graph import Mask
from circuits.probe.model.bridge.adapter import Adapter
from circuits.probe.tasks.spans import END

Placement = Bool[np.ndarray, "span edge"]  # Where each edge is open.
Place = tuple[int, int]  # A node's index in the model's graph, and a span's.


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
        return self.at_places(places)[:, self.sender]

    def gate_values(self, is_open: Bool[np.ndarray, "row edge"]) -> Float[Tensor, "row gate"]:
        """Gates on all edges of the circuit's subgraph, on the model's device."""
        values = torch.zeros(len(is_open), self.n_gates)
        values[:, self.gate_of_edge] = torch.from_numpy(is_open).float()
        return values.to(self.adapter.device)

    def at_places(self, places: Collection[Place]) -> Bool[np.ndarray, "span node"]:
        """Marks these places among all nodes of the model."""
        is_given = np.zeros((len(self.span_names), len(self.graph.nodes)), bool)
        for node, span in places:
            is_given[span, node] = True
        return is_given
