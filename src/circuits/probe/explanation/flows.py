"""How much of a task's effect passes through each edge of a circuit at each span, estimated by gradients.

Each example gets a gate of its own on every edge at every position. The size of the gradient of its faithfulness in a
span's gates is that edge's *flow* there. It is the mean of two sizes:

- That on the clean prompt.
- That on the way there, while the edges out of some *sources* open from 0 to 1. So an edge that acts through a
  saturated softmax has a flow too. With the embedding as the source, this is the way of EAP-IG (Hanna et al. 2024).

Sizes are taken in each example, before the mean over examples. A head that moves every name it attends to helps with
one name and hurts with the other, so its mean gradient can be zero though the mechanism rests on it.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from einops import einsum, rearrange, repeat
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import one_hot

from circuits import progress
from circuits.probe.discovery.circuit_runner import METRIC
from circuits.probe.discovery.edge_gradients import EdgeGradients, metric_loss, to_host
from circuits.probe.discovery.search_settings import SETTINGS
from circuits.probe.engine.edge_gates import EdgeGates
from circuits.probe.explanation import settings
from circuits.probe.explanation.path_points import PerExample, draw_points
from circuits.probe.explanation.span_circuit import Place, SpanCircuit
from circuits.probe.explanation.span_runner import SpanRunner

Gradients = Float[Tensor, "example pos edge"]
_MOST_EXAMPLES = 32  # In one sample.
_MOST_GATES = 10**7  # In one sample, whose examples each have all gates at all positions.
_SMALLEST_FLOW = 1e-20  # Less is rounding, and a division by it could overflow.


@dataclass(frozen=True)
class Flows:
    """Means over examples, as shares of the task's effect. `node` counts all nodes of the model's graph.

    Attributes:
        of_edges: The flow through each edge at each span.
        of_nodes: The flow through all edges out of a node at a span.
        at_positions: For each of the circuit's nodes, that flow at each position of each example.
        node_gradients: To first order, the faithfulness that is lost when those edges are cut on the clean prompt. On
            the way there, a sign can mislead: attending to the right token hurts while its value is still corrupt.
        node_gradient_sizes: The mean of that gradient's size.
    """

    of_edges: Float[np.ndarray, "span edge"]
    of_nodes: Float[np.ndarray, "span node"]
    at_positions: dict[int, Float[np.ndarray, "example pos"]]
    node_gradients: Float[np.ndarray, "span node"]
    node_gradient_sizes: Float[np.ndarray, "span node"]

    def or_larger(self, other: "Flows") -> "Flows":
        """The larger of two estimates of each flow. One way can be blind to an edge that another sees."""
        return replace(
            self,
            of_edges=np.maximum(self.of_edges, other.of_edges),
            of_nodes=np.maximum(self.of_nodes, other.of_nodes),
            at_positions={node: np.maximum(flow, other.at_positions[node]) for node, flow in self.at_positions.items()},
        )


def mainly_feeds(circuit: SpanCircuit, flows: Flows, place: Place, receivers: Collection[int]) -> bool:
    """Whether most of the flow that leaves a node at a span goes into these nodes."""
    node, span = place
    leaving = flows.of_edges[span] * (circuit.sender == node)
    return bool(leaving[np.isin(circuit.receiver, list(receivers))].sum() > settings.MAINLY * leaving.sum())


def measure_flows(span_runner: SpanRunner, sources: Collection[int], rng: np.random.Generator) -> Flows:
    """Estimate the flows in a circuit on a task, on the way on which the edges out of these nodes open."""
    circuit, runner = span_runner.circuit, span_runner.runner
    device = circuit.adapter.device
    n_examples, width = runner.task.clean.shape
    n_spans = len(circuit.span_names)
    senders = torch.from_numpy(circuit.sender).to(device)

    def by_sender(gradients: Float[Tensor, "example place edge"]) -> Float[Tensor, "example place node"]:
        return gradients.new_zeros(*gradients.shape[:2], len(circuit.graph.nodes)).index_add_(2, senders, gradients)

    def flow(on_clean: Tensor, on_the_way: Tensor) -> Tensor:
        return (on_clean.abs() + on_the_way.abs()) / 2

    of_edges = torch.zeros(n_spans, len(circuit.edges), device=device)
    of_nodes, node_gradients, node_gradient_sizes = torch.zeros(3, n_spans, len(circuit.graph.nodes), device=device)
    at_positions = np.zeros((n_examples, width, len(circuit.nodes)), np.float32)
    for examples, *by_position in _Way(span_runner, sources, rng).gradients():
        in_span = one_hot(span_runner.spans.at[examples], n_spans).to(of_edges)
        by_span = [
            einsum(in_span, edges, "example pos span, example pos edge -> example span edge") for edges in by_position
        ]
        nodes_on_clean, nodes_on_the_way = map(by_sender, by_span)
        of_edges += flow(*by_span).sum(0)
        of_nodes += flow(nodes_on_clean, nodes_on_the_way).sum(0)
        node_gradients += nodes_on_clean.sum(0)
        node_gradient_sizes += nodes_on_clean.abs().sum(0)
        at_positions[examples] = to_host(flow(*map(by_sender, by_position))[..., circuit.nodes])
    return Flows(
        of_edges=to_host(of_edges / n_examples),
        of_nodes=to_host(of_nodes / n_examples),
        at_positions={node: at_positions[..., index] for index, node in enumerate(circuit.nodes)},
        node_gradients=to_host(node_gradients / n_examples),
        node_gradient_sizes=to_host(node_gradient_sizes / n_examples),
    )


class _Way:
    """A circuit whose edges out of some sources are open only so far, by a *scale* from 0 to 1 for each example."""

    def __init__(self, span_runner: SpanRunner, sources: Collection[int], rng: np.random.Generator) -> None:
        self._span_runner = span_runner
        self._circuit = span_runner.circuit
        self._runner = span_runner.runner
        self._sources = sources
        self._rng = rng
        self._gradients = EdgeGradients(self._runner, SETTINGS, rng)
        is_moving = np.isin(self._circuit.sender, list(sources))
        self._fixed_gates, self._moving_gates = self._circuit.gate_values(np.stack([~is_moving, is_moving]))

    def gradients(self) -> Iterator[tuple[np.ndarray, Gradients, Gradients]]:
        """Yield some examples' indices in the task, with their gradients on the clean prompt and on the way."""
        runner = self._runner
        n_examples, width = runner.task.clean.shape
        gap = abs(runner.gaps.mean())
        sample_size = int(np.clip(_MOST_GATES // (width * self._circuit.n_gates), 1, _MOST_EXAMPLES))
        with progress.step("Following the effect through the edges", n_examples) as advance:
            points = draw_points(self._metric_at, n_examples, gap, self._rng)
            for start in range(0, n_examples, sample_size):
                sample = range(start, min(start + sample_size, n_examples))
                examples = runner.order[sample]
                on_clean = self._gradients_at(sample, np.ones(len(sample)))
                on_the_way = torch.zeros_like(on_clean)
                for point in points:
                    weights = self._gradients.on_device(point.weight[examples])[:, None, None]
                    on_the_way += self._conserved(weights * self._gradients_at(sample, point.scale[examples]))
                yield examples, on_clean, on_the_way
                advance(len(sample))

    def _gates_at(self, scale: PerExample) -> Float[Tensor, "example gate"]:
        return self._fixed_gates + self._gradients.on_device(scale)[:, None] * self._moving_gates

    def _metric_at(self, scale: PerExample) -> PerExample:
        if (scale == 1).all():
            return self._span_runner.whole_circuit[:, METRIC]
        values = self._gates_at(scale)
        gates = EdgeGates(self._circuit.subgraph, values, torch.arange(len(scale), device=values.device)[:, None])
        return self._runner.run_gates({"scaled": lambda: gates})["scaled"][:, METRIC]

    def _gradients_at(self, sample: range, scale: PerExample) -> Gradients:
        width = self._runner.task.width
        values = repeat(self._gates_at(scale), "example gate -> (example pos) gate", pos=width)
        gates = EdgeGates(
            self._circuit.subgraph, values, torch.arange(len(values), device=values.device).view(-1, width)
        )
        gradients = self._gradients.on_sample(sample, gates, metric_loss).of_gates
        of_edges = gradients[:, self._circuit.gate_of_edge.to(values.device)]
        return rearrange(of_edges, "(example pos) edge -> example pos edge", pos=width)

    def _conserved(self, gradients: Gradients) -> Gradients:
        """Scale the edges out of each node, so that as much leaves it as enters it. A source may send more.

        A gate's gradient is in proportion to how far its sender has moved so far. What passes through the edge on the
        way is in proportion to how fast it moves there, which is far more where a softmax switches. That is the
        conductance of Dhamdhere et al. 2019. It is conserved at each node, and for a source's edges the two agree.
        """
        circuit = self._circuit
        by_edge = to_host(gradients.sum(1)).astype(float)
        factors = np.ones(len(circuit.edges))
        for node in circuit.nodes:  # In the order in which the model runs them.
            is_in, is_out = circuit.receiver == node, circuit.sender == node
            entering = abs(by_edge[:, is_in] @ factors[is_in]).sum()
            leaving = abs(by_edge[:, is_out].sum(1)).sum()
            if leaving > _SMALLEST_FLOW and (node not in self._sources or entering > leaving):
                factors[is_out] = entering / leaving
        return gradients * torch.from_numpy(factors).to(gradients)
