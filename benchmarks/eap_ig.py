"""EAP-IG (Hanna et al. 2024) on this engine: one score for each edge, and the best of those.

An edge's score is its sender's whole change, from the corrupt run to the clean one, times the gradient at its receiver,
averaged over five embeddings on the way between the two.
"""

from unittest.mock import patch

import numpy as np
import torch

from circuits.probe.discovery import gating
from circuits.probe.discovery.bench import Bench
from circuits.probe.engine import gates
from circuits.probe.engine.ledger import Ledger
from circuits.probe.model.access import opened
from circuits.probe.tasks.metrics import choose_metric

POINTS = 5


class Remembering(Ledger):
    """After a run, its rows are overwritten with the clean run's, which the backward pass then multiplies."""

    latest: Ledger

    def __init__(self, *given):
        super().__init__(*given)
        Remembering.latest = self


def scores(bench: Bench, column: int) -> np.ndarray:
    whole, total = bench.graph.everything(), torch.zeros(len(bench.graph))
    for index, (examples, _) in enumerate(bench.parts):
        bench.measure(index, gating.gates(bench.wiring, whole))
        changes = Remembering.latest.rows
        for point in range(POINTS):
            values, strength = torch.ones(len(whole), requires_grad=True), torch.full((len(examples),), point / POINTS)
            with torch.enable_grad():
                found = bench.measure(index, gating.gates(bench.wiring, whole, values, strength))[:, column].sum()
            Remembering.latest.rows.data.copy_(changes)
            total += torch.autograd.grad(found, values)[0]
    return total.abs().numpy()


def circuit(model, task, edges: int, on_kl: bool) -> list[tuple[str, str, str]]:
    """The top edges by size of score, as many as leave `edges` once the dangling ones are dropped."""
    with opened(model) as wiring, patch.object(gates, "Ledger", Remembering):
        bench = Bench(wiring, task, choose_metric(None, task), None, rows=128)
        return [bench.graph.edge(edge) for edge in np.flatnonzero(bench.graph.best(scores(bench, int(on_kl)), edges))]
