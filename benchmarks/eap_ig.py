"""EAP-IG (Hanna et al. 2024) on this engine: one score for each edge, and the edges ranked by it.

An edge's score is its sender's whole change, from the corrupt run to the clean one, times the gradient at its receiver,
averaged over five embeddings on the way between the two.
"""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import torch

from circuits.probe.discovery import model_graph
from circuits.probe.discovery.circuit_runner import KL, METRIC, CircuitRunner
from circuits.probe.engine import sender_outputs
from circuits.probe.model.running.open_model import open_model
from circuits.probe.tasks.metrics import choose_metric

POINTS = 5
EXAMPLES_AT_ONCE = 4


class Remembering(sender_outputs.StoredWrites):
    """After a run, its writes are overwritten with the clean run's, which the backward pass then multiplies."""

    latest: sender_outputs.StoredWrites

    def __init__(self, *given, **options):
        super().__init__(*given, **options)
        Remembering.latest = self


def scores(runner: CircuitRunner, column: int) -> np.ndarray:
    gates = model_graph.gates_for(runner.adapter, runner.graph.everything())
    values, total = gates.values.requires_grad_(), torch.zeros(len(runner.graph))
    size = max(EXAMPLES_AT_ONCE, 100 * len(runner.task) // runner.changing_positions.sum())
    samples = [batch[start : start + size] for batch in runner.batches for start in range(0, len(batch), size)]
    for sample in samples:
        (_,) = runner.differentiate(sample, gates, [column])
        changes = Remembering.latest.writes
        for point in range(POINTS):
            between = replace(gates, embed_scale=torch.full((len(sample),), point / POINTS))
            ((_, measured),) = runner.differentiate(sample, between, [column])
            Remembering.latest.writes.data.copy_(changes)
            total += torch.autograd.grad(measured, values, torch.ones_like(measured))[0]
    return total.abs().numpy()


def circuits_at(model, task, sizes: list[int], on_kl: bool) -> dict[int, list[tuple[str, str, str]]]:
    """The top edges by size of score, less those that dangle, as MIB takes them."""
    with open_model(model) as adapter, patch.object(sender_outputs, "StoredWrites", Remembering):
        runner = CircuitRunner(adapter, task, choose_metric(None, task), search_rng=np.random.default_rng(0))
        ranking = np.argsort(-scores(runner, KL if on_kl else METRIC), kind="stable")
        graph = runner.graph
        return {size: [*map(graph.edge, np.flatnonzero(graph.top_circuit(ranking, size)))] for size in sizes}
