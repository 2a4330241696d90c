"""Gradients in the gates on a model's edges, on one sample of a task's examples after another.

Everything here stays on the model's device. A loss is a function of two numbers for each example:

    distance    (the metric − the whole model's) / the mean gap between the whole model and the empty circuit
    kl          the KL from the whole model / the empty circuit's mean KL

So the empty circuit has a mean distance of −1 and a mean `kl` of 1, and the whole model has 0 and 0.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from itertools import cycle, islice, pairwise
from math import ceil
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from circuits.errors import require
from circuits.probe.discovery import model_graph
from circuits.probe.discovery.circuit_runner import KL, CircuitRunner
from circuits.probe.discovery.graph import Mask, Scores
from circuits.probe.discovery.search_settings import Settings
from circuits.probe.engine.edge_gates import EdgeGates, Subgraph

PerExample = Float[Tensor, "example"]
Loss = Callable[[PerExample, PerExample], PerExample]  # From the distance and the KL.
SMALLEST_KL = 1e-12  # Nats. Keeps a share of the empty circuit's KL finite.
_WEAKEST_SCALE = 0.1  # Bounds the weight of the examples that are nearest the corrupt run.
_FEWEST_POINTS = 24  # From corrupt to clean. Two sharp softmaxes in a row have a gradient on a twentieth of the way.
_LEARNING_PASSES = (
    8  # Over the task's tokens. With more, a search costs over 60 plain passes where all positions change.
)
_MOST_EXAMPLES = 18  # In a step of learning, where each has a gate of its own on every edge.


class Gradient(NamedTuple):
    """What one step gives: the gradient of the sum of its examples' losses, and what those were made from."""

    of_gates: Float[Tensor, "*example edge"]
    distance: PerExample
    kl: PerExample


class EdgeGradients:
    """Takes gradients on a runner's task. The settings, and never memory, decide which examples make a sample."""

    def __init__(self, runner: CircuitRunner, settings: Settings, rng: np.random.Generator) -> None:
        self.runner = runner
        self.rng = rng
        self._column = runner.smooth_column
        self._clean = self.on_device(runner.clean[runner.order, self._column])
        self._gap = float((runner.clean - runner.empty)[:, self._column].mean())
        self._empty_kl = max(float(runner.empty[:, KL].mean()), SMALLEST_KL)
        # Learning computes about a fixed multiple of the task's tokens: in more steps, and then in larger ones.
        n_positions = _LEARNING_PASSES * runner.n_tokens
        step_positions = max(settings.step_positions, n_positions // settings.learning_steps)
        self.learning_steps = min(
            max(n_positions // step_positions, settings.learning_steps // 2), settings.learning_steps
        )
        self._samples = self._samples_in_turn(step_positions, _MOST_EXAMPLES)
        self._scoring_samples = self._samples_in_turn(2 * settings.step_positions, 2 * _MOST_EXAMPLES)
        self._scoring_steps = settings.scoring_steps

    def next_sample(self) -> range:
        """The examples for the next step of learning."""
        return next(self._samples)

    def per_example(
        self, sample: range, subgraph: Subgraph, gates: Float[Tensor, "example edge"], loss: Loss
    ) -> Gradient:
        """Runs each example of a sample under gates of its own, and returns the gradient of each one's loss."""
        spans = torch.arange(len(sample), device=gates.device)[:, None]
        return self.on_sample(sample, EdgeGates(subgraph, gates, spans), loss)

    def importance(self, advance: Callable[[float], object]) -> Scores:
        """How much each edge may matter: the size of its integrated gradient, in the metric and the KL by turns."""
        graph = self.runner.graph
        total = torch.zeros(len(graph), device=self.runner.adapter.device)
        for gradient, share in self._integrated(graph.everything(), self._scoring_steps, (metric_loss, _kl_loss)):
            total += gradient.abs() / gradient.abs().sum().clamp(min=torch.finfo(gradient.dtype).tiny)
            advance(share)
        return to_host(total)

    def attributions(self, circuit: Mask) -> Scores:
        """The faithfulness that each edge of a circuit gives it, by its integrated gradient."""
        steps = self._integrated(circuit, self._scoring_steps // 2, (metric_loss,))
        return circuit * self._by_edge(reduce(torch.add, (share * gradient for gradient, share in steps)), circuit)

    def effects(self, circuit: Mask) -> Scores:
        """To first order, the faithfulness that a circuit loses when each of its edges is cut.

        For another edge among its nodes, it is what the circuit would gain by that edge.
        """
        gates = model_graph.gates_for(self.runner.adapter, circuit)
        samples = list(islice(self._scoring_samples, self._scoring_steps // 2))
        total = reduce(torch.add, (self.on_sample(sample, gates, metric_loss).of_gates for sample in samples))
        return self._by_edge(total / sum(map(len, samples)), circuit)

    def on_device(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array, dtype=torch.float32).to(self.runner.adapter.device)

    def _integrated(
        self, circuit: Mask, n_steps: int, losses: Sequence[Loss]
    ) -> Iterator[tuple[Float[Tensor, "edge"], float]]:
        """Yields each step's mean gradient, with its share of the steps. The losses take turns.

        As in EAP-IG (Hanna et al. 2024), the embeddings lie evenly along the way from the corrupt prompt's to the clean
        one's. So it also sees edges that act through a softmax which is saturated at both ends.
        """
        gates = model_graph.gates_for(self.runner.adapter, circuit)
        samples = list(islice(self._scoring_samples, n_steps))
        while sum(map(len, samples)) < _FEWEST_POINTS:  # Long prompts make samples of few examples.
            samples.append(next(self._scoring_samples))
        phase = self.rng.random()
        for step, (sample, loss) in enumerate(zip(samples, cycle(losses))):
            scale = self.on_device((self.rng.permutation(len(sample)) + (step + phase) / len(samples)) / len(sample))
            yield (
                self.on_sample(sample, replace(gates, embed_scale=scale), loss).of_gates / len(sample),
                1 / len(samples),
            )

    def _by_edge(self, values: Float[Tensor, "edge"], circuit: Mask) -> Scores:
        """From a value for each edge of the circuit's subgraph to one for each edge of the model."""
        graph = self.runner.graph
        scores = np.zeros(len(graph))
        scores[graph.among(graph.heads_and_mlps(circuit))] = to_host(values)
        return scores

    def on_sample(self, sample: range, gates: EdgeGates, loss: Loss) -> Gradient:
        """Runs a sample under these gates, and returns the gradient of the sum of its examples' losses."""
        values = gates.values.detach().requires_grad_()
        gradient = torch.zeros_like(values)
        distances = []
        kls = []
        for part, measured in self.runner.differentiate(sample, replace(gates, values=values), (self._column, KL)):
            with torch.enable_grad():
                distance = (measured[:, 0] - self._clean[part.start : part.stop]) / self._gap
                kl = measured[:, 1] / self._empty_kl
                losses = loss(distance, kl)
                # A sender's change shrinks with the embedding's, and its gradient too.
                if gates.embed_scale is not None:
                    scale = gates.embed_scale[part.start - sample.start : part.stop - sample.start]
                    losses = losses / (scale + _WEAKEST_SCALE)
                gradient += torch.autograd.grad(losses.sum(), values)[0]
            distances.append(distance.detach().float())
            kls.append(kl.detach().float().clamp(min=0))  # Rounding can leave it below zero.
        return Gradient(gradient, torch.cat(distances), torch.cat(kls))

    def _samples_in_turn(self, n_positions: int, most_examples: int) -> Iterator[range]:
        """Cuts the examples into samples that compute about so many positions, and yields them in random turns."""
        n_examples = len(self.runner.task)
        n_samples = round(self.runner.changing_positions.sum() / n_positions)
        n_samples = int(np.clip(n_samples, ceil(n_examples / most_examples), n_examples))
        ends = np.linspace(0, n_examples, n_samples + 1).round().astype(int).tolist()
        samples = [range(*pair) for pair in pairwise(ends)]
        while True:
            yield from (samples[index] for index in self.rng.permutation(n_samples))


def to_host(values: Float[Tensor, "edge"]) -> Scores:
    """Fetches what was computed from gradients. No run with gradients checks its own numbers, so this does."""
    array = values.detach().cpu().numpy()
    require(np.isfinite(array).all(), "a gradient is not finite: the numbers overflow in this dtype")
    return array


def metric_loss(distance: PerExample, _kl: PerExample) -> PerExample:
    return distance


def _kl_loss(_distance: PerExample, kl: PerExample) -> PerExample:
    return kl
