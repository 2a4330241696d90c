"""How much of a task's effect passes through each edge of a circuit at each span, estimated by gradients.

Each example gets a gate of its own on every edge at every span. The size of the gradient of its faithfulness in such a
gate is that edge's *flow* there. It is the mean of two sizes:

- That on the clean prompt.
- That on the way there, with the embedding between the corrupt prompt's and the clean one's, as in EAP-IG (Hanna et al.
  2024). So an edge that acts through a saturated softmax has a flow too (`path_points.py`).

Sizes are taken in each example, before the mean over examples. A head that moves every name it attends to helps with
one name and hurts with the other, so its mean gradient can be zero though the mechanism rests on it.
"""

from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from circuits import progress
from circuits.probe.discovery.edge_gradients import EdgeGradients, metric_loss, to_host
from circuits.probe.discovery.search_settings import SETTINGS
from circuits.probe.engine.edge_gates import EdgeGates
from circuits.probe.explanation.path_points import Points, draw_points
from circuits.probe.explanation.span_circuit import SpanCircuit
from circuits.probe.explanation.span_runner import SpanRunner

_MOST_EXAMPLES = 32  # In one sample.
_MOST_GATES = 10**7  # In one sample, whose examples each have all gates at all spans.


@dataclass(frozen=True)
class Flows:
    """Means over examples, as shares of the task's effect. `node` counts all nodes of the model's graph.

    Attributes:
        of_edges: The flow through each edge at each span.
        of_nodes: The flow through all edges out of a node at a span.
        node_gradients: To first order, the faithfulness that is lost when those edges are cut on the clean prompt. On
            the way there, a sign can mislead: attending to the right token hurts while its value is still corrupt.
        node_gradient_sizes: The mean of that gradient's size.
    """

    of_edges: Float[np.ndarray, "span edge"]
    of_nodes: Float[np.ndarray, "span node"]
    node_gradients: Float[np.ndarray, "span node"]
    node_gradient_sizes: Float[np.ndarray, "span node"]


def measure_flows(span_runner: SpanRunner, rng: np.random.Generator) -> Flows:
    """Estimate the flows in a circuit on a task."""
    circuit, runner = span_runner.circuit, span_runner.runner
    device = circuit.adapter.device
    gradients = EdgeGradients(runner, SETTINGS, rng)
    n_examples = len(runner.task)
    n_spans = len(circuit.span_names)
    open_gates = circuit.gate_values(circuit.everywhere())
    gate_of_edge = circuit.gate_of_edge.to(device)
    senders = torch.from_numpy(circuit.sender).to(device)
    with progress.step("Finding where the circuit switches on"):
        points = draw_points(runner, EdgeGates(circuit.subgraph, open_gates[0]), rng)

    def gradients_at(sample: range, point: Points | None) -> Float[Tensor, "example span edge"]:
        """The gradients at a point on the way, times its weight, or else those on the clean prompt."""
        in_task = runner.order[sample]
        rows_of_gates = (span_runner.spans.at[in_task] + n_spans * torch.arange(len(sample))[:, None]).to(device)
        scale = None if point is None else gradients.on_device(point.scale[in_task])
        gates = EdgeGates(circuit.subgraph, open_gates.repeat(len(sample), 1), rows_of_gates, scale)
        of_gates = gradients.on_sample(sample, gates, metric_loss).of_gates[:, gate_of_edge].unflatten(0, (-1, n_spans))
        if point is None:
            return of_gates
        return _conserved(circuit, of_gates * gradients.on_device(point.weight[in_task])[:, None, None])

    def by_sender(of_edges: Float[Tensor, "example span edge"]) -> Float[Tensor, "example span node"]:
        return of_edges.new_zeros(*of_edges.shape[:2], len(circuit.graph.nodes)).index_add_(2, senders, of_edges)

    edge_sums = torch.zeros(n_spans, len(circuit.edges), device=device)
    node_sums = torch.zeros(3, n_spans, len(circuit.graph.nodes), device=device)
    sample_size = int(np.clip(_MOST_GATES // open_gates.numel(), 1, _MOST_EXAMPLES))
    with progress.step("Placing the edges", n_examples) as advance:
        for start in range(0, n_examples, sample_size):
            sample = range(start, min(start + sample_size, n_examples))
            on_clean = gradients_at(sample, point=None)
            on_the_way = torch.stack([gradients_at(sample, point) for point in points]).sum(0)
            edge_sums += (on_clean.abs() + on_the_way.abs()).sum(0) / 2
            nodes_on_clean = by_sender(on_clean)
            node_flows = (nodes_on_clean.abs() + by_sender(on_the_way).abs()) / 2
            node_sums += torch.stack([node_flows, nodes_on_clean, nodes_on_clean.abs()]).sum(1)
            advance(len(sample))
    return Flows(to_host(edge_sums / n_examples), *to_host(node_sums / n_examples))


def _conserved(
    circuit: SpanCircuit, gradients: Float[Tensor, "example span edge"]
) -> Float[Tensor, "example span edge"]:
    """Scale the edges out of each node, so that as much leaves it as enters it.

    A gate's gradient is in proportion to how far its sender has moved so far. What passes through the edge on the way
    is in proportion to how fast it moves there, which is far more where a softmax switches. That is the conductance of
    Dhamdhere et al. 2019. It is conserved at each node, and for the embedding's edges the two agree.
    """
    by_edge = gradients.sum(1).cpu().double().numpy()
    factors = np.ones(len(circuit.edges))
    for node in circuit.nodes:  # In the order in which the model runs them.
        is_in, is_out = circuit.receiver == node, circuit.sender == node
        leaving = abs(by_edge[:, is_out].sum(1)).sum()
        if leaving > 0:
            factors[is_out] = abs(by_edge[:, is_in] @ factors[is_in]).sum() / leaving
    return gradients * torch.from_numpy(factors).to(gradients)
