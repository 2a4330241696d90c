"""Gradients in the gates, on one batch of examples after another."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from circuits.errors import require
from circuits.probe.discovery import model_graph
from circuits.probe.discovery.circuit_runner import CircuitRunner
from circuits.probe.discovery.graph import Mask, Scores

# Of each example: the metric's distance from the whole model's, as a share of the gap, and the KL as a share of the
# empty circuit's.
Loss = Callable[[Float[Tensor, "example"], Float[Tensor, "example"]], Float[Tensor, "example"]]
BATCH_ROWS = 128
_WEAKEST = 0.1  # Keeps the weight of the examples that are nearest the corrupt run in bounds.


class EdgeGradients:
    def __init__(self, runner: CircuitRunner, rng: np.random.Generator) -> None:
        self.runner, self.rng, self._order = runner, rng, self._shuffled(rng)
        self.gap, self.kl = (runner.clean - runner.corrupt)[:, 0].mean(), max(runner.corrupt[:, 1].mean(), 1e-12)

    def of(
        self, circuit: Mask, loss: Loss, values: Float[np.ndarray, "edge"] | None = None, offset: float | None = None
    ) -> tuple[Scores, float]:
        """On the next batch: the gradient of the mean loss, and the metric's mean distance. `values` are the circuit's
        gates. With an `offset` from 0 to 1, the embeddings lie evenly along the way from the corrupt to the clean."""
        runner, batch = self.runner, [next(self._order)]
        while len(batch) < len(runner.batches) and sum(self._rows(index) for index in batch) < BATCH_ROWS * 2 // 3:
            batch.append(next(self._order))
        sizes = [len(runner.batches[index][0]) for index in batch]
        along = ((torch.arange(sum(sizes)) + (offset or 0)) / sum(sizes)).split(sizes)
        given = torch.tensor(np.ones(circuit.sum()) if values is None else values, dtype=torch.float32)
        gradient, distance = np.zeros(len(circuit)), 0.0
        for index, strength in zip(batch, along, strict=True):
            with torch.enable_grad():
                spread = None if offset is None else runner.by_row(index, strength)
                found = runner.measure(
                    index, model_graph.gates_for(runner.adapter, circuit, given.requires_grad_(), spread)
                ).cpu()
                away = (found[:, 0] - torch.tensor(runner.clean[runner.batches[index][0], 0])) / self.gap
                # A sender's change shrinks with the embedding's, and the gradient in its gates with that.
                each = loss(away, found[:, 1] / self.kl) / (1 if offset is None else strength + _WEAKEST)
                gradient[circuit] += torch.autograd.grad(each.sum() / sum(sizes), given)[0].numpy()
            distance += float(away.detach().sum()) / sum(sizes)
        require(np.isfinite(gradient).all(), "a gradient is not finite: the numbers overflow in this dtype")
        return gradient, distance

    def initial_scores(self, circuit: Mask, batches: int, advance: Callable[[float], object] = id) -> Scores:
        """How much each edge may matter: the size of its gradient between the two runs (after Hanna et al. 2024), in
        the metric and in the KL alike."""
        total = np.zeros(len(circuit))
        for batch in range(batches):
            loss: Loss = (lambda away, kl: kl) if batch % 2 else (lambda away, kl: away)
            gradient = np.abs(self.of(circuit, loss, offset=self.rng.random())[0])
            total += gradient / (gradient.sum() or 1)
            advance(1)
        return total

    def effects(self, circuit: Mask, batches: int, values: Float[np.ndarray, "edge"] | None = None) -> Scores:
        """To first order, the faithfulness that is lost when each edge is cut."""
        return sum(self.of(circuit, lambda away, kl: away, values)[0] for _ in range(batches)) / batches  # type: ignore[return-value]

    def _rows(self, index: int) -> int:
        return int(self.runner.computed_positions[self.runner.batches[index][0]].sum())

    def _shuffled(self, rng: np.random.Generator) -> Iterator[int]:
        while True:
            yield from rng.permutation(len(self.runner.batches)).tolist()
