"""EAP-IG (Hanna et al. 2024) on this engine: one score for each edge, and the best of those.

An edge's score is its sender's whole change, from the corrupt run to the clean one, times the gradient at its receiver,
averaged over five embeddings on the way between the two.
"""

from unittest.mock import patch

import numpy as np
import torch

from circuits.probe.discovery import model_graph
from circuits.probe.discovery.circuit_runner import CircuitRunner
from circuits.probe.engine import edge_gates
from circuits.probe.engine.sender_outputs import SenderOutputs
from circuits.probe.model.running.open_model import open_model
from circuits.probe.tasks.metrics import choose_metric

POINTS = 5


class Remembering(SenderOutputs):
    """After a run, its outputs are overwritten with the clean run's, which the backward pass then multiplies."""

    latest: SenderOutputs

    def __init__(self, *given):
        super().__init__(*given)
        Remembering.latest = self


def scores(runner: CircuitRunner, column: int) -> np.ndarray:
    whole, total = runner.graph.everything(), torch.zeros(len(runner.graph))
    for index, (examples, _) in enumerate(runner.batches):
        runner.measure(index, model_graph.gates_for(runner.adapter, whole))
        changes = Remembering.latest.outputs
        for point in range(POINTS):
            values, strength = torch.ones(len(whole), requires_grad=True), torch.full((len(examples),), point / POINTS)
            with torch.enable_grad():
                found = runner.measure(index, model_graph.gates_for(runner.adapter, whole, values, strength))[
                    :, column
                ].sum()
            Remembering.latest.outputs.data.copy_(changes)
            total += torch.autograd.grad(found, values)[0]
    return total.abs().numpy()


def circuit(model, task, edges: int, on_kl: bool) -> list[tuple[str, str, str]]:
    """The top edges by size of score, as many as leave `edges` once the dangling ones are dropped."""
    with open_model(model) as adapter, patch.object(edge_gates, "SenderOutputs", Remembering):
        runner = CircuitRunner(adapter, task, choose_metric(None, task), None, search_batch_positions=128)
        return [
            runner.graph.edge(edge)
            for edge in np.flatnonzero(runner.graph.top_circuit(scores(runner, int(on_kl)), edges))
        ]
