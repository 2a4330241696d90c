"""Gradients in the gates on a model's edges, on one sample of a task's examples after another.

Everything here stays on the model's device. A loss is a function of two numbers for each example:

    distance    (the metric − the whole model's) / the mean gap between the whole model and the empty circuit
    kl          the KL from the whole model / the empty circuit's mean KL

So the empty circuit has a mean distance of −1 and a mean `kl` of 1, and the whole model has 0 and 0.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from circuits.errors import require
from circuits.probe.discovery import model_graph
from circuits.probe.discovery.circuit_runner import KL, CircuitRunner
from circuits.probe.discovery.graph import Mask, Scores
from circuits.probe.discovery.search_settings import Settings
from circuits.probe.engine.edge_gates import EdgeGates

PerExample = Float[Tensor, "example"]
Loss = Callable[[PerExample, PerExample], PerExample]  # From the distance and the KL.
SMALLEST_KL = 1e-12  # Nats. Keeps a share of the empty circuit's KL finite.
_WEAKEST_SCALE = 0.1  # Bounds the weight of the examples that are nearest the corrupt run.
_FEWEST_POINTS = 24  # From corrupt to clean. Two sharp softmaxes in a row have a gradient on a twentieth of the way.


class EdgeGradients:
    """Takes gradients on a runner's task. The settings, and never memory, decide which examples make a sample."""

    def __init__(self, runner: CircuitRunner, settings: Settings, rng: np.random.Generator) -> None:
        self.runner = runner
        self.rng = rng
        self._column = runner.smooth_column
        self._clean = self.on_device(runner.clean[runner.order, self._column])
        self._gap = float((runner.clean - runner.empty)[:, self._column].mean())
        self._empty_kl = max(float(runner.empty[:, KL].mean()), SMALLEST_KL)
        self._samples = self._samples_in_turn(settings.step_positions)
        self._scoring_samples = self._samples_in_turn(2 * settings.step_positions)

    def of(self, gates: EdgeGates, loss: Loss) -> tuple[Float[Tensor, "edge"], Float[Tensor, ""]]:
        """On the next sample: the gradient of the mean loss, and the mean distance."""
        return self._on(next(self._samples), gates, loss)

    def importance(self, circuit: Mask, n_steps: int, advance: Callable[[float], object] | None = None) -> Scores:
        """How much each edge of a circuit may matter: the size of its gradient, in the metric and the KL by turns.

        As in EAP-IG (Hanna et al. 2024), the embeddings lie evenly along the way from the corrupt prompt's to the clean
        one's. So it also sees edges that act through a softmax which is saturated at both ends.
        """
        gates = model_graph.gates_for(self.runner.adapter, circuit)
        total = torch.zeros_like(gates.values)
        samples = [next(self._scoring_samples) for _ in range(n_steps)]
        while sum(map(len, samples)) < _FEWEST_POINTS:  # Long prompts make samples of few examples.
            samples.append(next(self._scoring_samples))
        phase = self.rng.random()
        for step, sample in enumerate(samples):
            scale = self.on_device((self.rng.permutation(len(sample)) + (step + phase) / len(samples)) / len(sample))
            gradient, _ = self._on(sample, replace(gates, embed_scale=scale), _kl if step % 2 else _distance)
            sizes = gradient.abs() * gates.values
            total += sizes / sizes.sum().clamp(min=torch.finfo(sizes.dtype).tiny)
            if advance is not None:
                advance(n_steps / len(samples))
        return self._by_edge(total, circuit)

    def effects(self, circuit: Mask, n_steps: int) -> Scores:
        """To first order, the faithfulness that a circuit loses when each of its edges is cut."""
        gates = model_graph.gates_for(self.runner.adapter, circuit)
        total = sum(self._on(next(self._scoring_samples), gates, _distance)[0] for _ in range(n_steps))
        return self._by_edge(total * gates.values / n_steps, circuit)

    def on_device(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array, dtype=torch.float32).to(self.runner.adapter.device)

    def _by_edge(self, values: Float[Tensor, "edge"], circuit: Mask) -> Scores:
        """From a value for each edge of the circuit's subgraph to one for each edge of the model."""
        graph = self.runner.graph
        scores = np.zeros(len(graph))
        scores[graph.among(graph.heads_and_mlps(circuit))] = to_host(values)
        return scores

    def _on(self, sample: range, gates: EdgeGates, loss: Loss) -> tuple[Float[Tensor, "edge"], Float[Tensor, ""]]:
        values = gates.values.detach().requires_grad_()
        weights = values.new_full((len(sample),), 1 / len(sample))
        if gates.embed_scale is not None:  # A sender's change shrinks with the embedding's, and its gradient too.
            weights /= gates.embed_scale + _WEAKEST_SCALE

        gradient, mean_distance = torch.zeros_like(values), values.new_zeros(())
        for part, measured in self.runner.differentiate(sample, replace(gates, values=values), (self._column, KL)):
            with torch.enable_grad():
                distance = (measured[:, 0] - self._clean[part.start : part.stop]) / self._gap
                losses = loss(distance, measured[:, 1] / self._empty_kl)
                weights_of_part = weights[part.start - sample.start : part.stop - sample.start]
                gradient += torch.autograd.grad((weights_of_part * losses).sum(), values)[0]
            mean_distance += distance.detach().sum() / len(sample)
        return gradient, mean_distance

    def _samples_in_turn(self, n_positions: int) -> Iterator[range]:
        """Cuts the examples into samples that compute about so many positions, and yields them in random turns."""
        n_examples = len(self.runner.task)
        n_samples = int(np.clip(round(self.runner.changing_positions.sum() / n_positions), 1, n_examples))
        ends = np.linspace(0, n_examples, n_samples + 1).round().astype(int).tolist()
        samples = [range(*pair) for pair in pairwise(ends)]
        while True:
            yield from (samples[index] for index in self.rng.permutation(n_samples))


def to_host(values: Float[Tensor, "edge"]) -> Scores:
    """Fetches what was computed from gradients. No run with gradients checks its own numbers, so this does."""
    array = values.detach().cpu().numpy()
    require(np.isfinite(array).all(), "a gradient is not finite: the numbers overflow in this dtype")
    return array


def _distance(distance: PerExample, _kl: PerExample) -> PerExample:
    return distance


def _kl(_distance: PerExample, kl: PerExample) -> PerExample:
    return kl
