"""Learns one ranking of edges whose top is a good circuit at every size, by gradients in gates on the edges.

Gates are learned much as in Edge Pruning (Bhaskar et al. 2024), but for many sizes at once. Each edge has a score, at
first minus the log of its rank. In each step:

1. Each example draws a size k, evenly on a log scale, and opens the top k edges by a sigmoid around the k-th score.
   Noise of its own opens and closes the edges near there, so that a step tries as many circuits as it has examples.
2. The loss is the KL from the whole model, with a pull on the mean metric towards the whole model's.
3. Each edge's *worth* is estimated from its gradients.
4. Adam raises the scores of edges that are worth more than their neighbours in the ranking, and lowers the others.

The host sends the scores to the model's device when a stage starts, and fetches them when it ends.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from circuits.probe.discovery import model_graph
from circuits.probe.discovery.edge_gradients import EdgeGradients, PerExample, to_host
from circuits.probe.discovery.graph import Ranking
from circuits.probe.discovery.search_settings import Settings

ByExample = Float[Tensor, "example edge"]
# An advantage is about 1 in size. With an epsilon of that size, an edge whose advantages are small moves little.
_ADAM = {"betas": (0.6, 0.9), "eps": 1.0}
_PULL_DECAY = 0.9  # In each step, so that the pull follows the ranking.
_PULL_GAIN = 4  # A distance that lasts counts so many times as much as that of one example.
_CURVATURE_FACTOR = 1.5  # A gradient shows the curvature only along the example's present error, and so too little.


def learn_ranking(
    gradients: EdgeGradients,
    ranking: Ranking,
    size: int,
    paces: Float[np.ndarray, "step"],
    settings: Settings,
    advance: Callable[[float], object],
) -> Ranking:
    """Makes one step for each pace, at sizes around `size`, and returns the new ranking. `advance` gets shares of them.

    A pace, from 1 down, scales the learning rate. Its square root scales the gates' width and the reach.
    """
    graph, rng = gradients.runner.graph, gradients.rng
    # Only the nodes of the edges that could come near the top are computed.
    nodes = graph.heads_and_mlps(graph.mask(ranking[: 2 * size]))
    subgraph, edges = model_graph.subgraph_of(gradients.runner.adapter, nodes)
    all_scores = np.empty(len(graph))
    all_scores[ranking] = -np.log(np.arange(len(graph)) + 2)
    scores = gradients.on_device(all_scores[edges])
    optimiser = torch.optim.Adam([scores], **_ADAM)  # type: ignore[arg-type]
    pull = scores.new_zeros(())

    samples = [gradients.next_sample() for _ in paces]
    counts = [len(sample) for sample in samples]
    smallest, largest = np.clip(size * np.array(settings.sizes), 1, len(edges))
    sizes = smallest * (largest / smallest) ** np.concatenate([(rng.permutation(n) + rng.random()) / n for n in counts])
    # Each example reads the noise from another start.
    noise = gradients.on_device(rng.logistic(size=2 * len(edges))).unfold(0, len(edges), 1)
    draws = torch.tensor(np.stack([sizes.round(), rng.integers(len(edges), size=len(sizes))])).long().to(scores.device)

    for sample, (k, noise_starts), pace in zip(samples, draws.split(counts, dim=1), paces.tolist(), strict=True):
        lead = (scores - scores.topk(round(largest)).values[k - 1, None]) / pace**0.5
        gates = torch.sigmoid(lead / settings.gate_width + noise[noise_starts])
        gates = torch.threshold(gates, 1e-4, 0)  # A CPU takes many times as long to multiply the tiniest numbers.
        loss = partial(_loss, settings.metric_weight, pull)
        gradient, distance, kl = gradients.per_example(sample, subgraph, gates, loss)
        is_large = k >= size / 2  # Smaller circuits may always fall short, and would push the others past 1.
        mean_distance = (is_large * distance).sum() / is_large.sum().clamp(min=1)
        pull = torch.lerp(settings.metric_weight * _PULL_GAIN * mean_distance, pull, _PULL_DECAY).clamp(-1, 1)

        worth = _worth(gradient, gates, _loss(settings.metric_weight, 0, distance, kl) + settings.negligible)
        nearness = torch.cosh((lead / settings.reach).clamp(-10, 10)) ** -2
        scores.grad = -_advantage(worth, gradient.abs(), nearness, floor=settings.negligible / k[:, None])
        optimiser.param_groups[0]["lr"] = pace * settings.learning_rate
        optimiser.step()
        advance(1 / len(paces))

    all_scores[edges] = to_host(scores)
    return graph.ranking(all_scores)


def _loss(metric_weight: float, pull: Float[Tensor, ""] | float, distance: PerExample, kl: PerExample) -> PerExample:
    """`pull` is a running mean of the metric's distance from the whole model's, which it brings back to zero."""
    return kl + (pull + metric_weight * distance) * distance


def _worth(gradient: ByExample, gates: ByExample, losses: PerExample) -> ByExample:
    """How much lower each example's loss is with an edge than without it.

    A closed edge is worth minus its gradient. An open one that the circuit needs sits near a minimum, and is worth half
    the curvature too. For a loss that is a squared error, that curvature is gradient² / (2 · loss).
    """
    curvature = _CURVATURE_FACTOR * gradient**2 / (2 * losses[:, None])
    return gates * curvature / 2 - gradient


def _advantage(
    worth: ByExample, scale: ByExample, nearness: ByExample, floor: Float[Tensor, "example 1"]
) -> Float[Tensor, "edge"]:
    """How much more each edge is worth than its neighbours, in the examples whose k-th place it is near."""
    nearest = nearness**4
    # Without the floor, the rounding in a circuit that is already faithful would be scaled up to full size.
    worth = worth / (_mean(scale, nearest) + floor)
    worth = worth - _mean(worth.clamp(-5, 5), nearest)
    worth, nearness = _mean(worth.T, nearness.T)[:, 0], nearness.amax(0)
    worth = torch.asinh(worth / (_mean(worth.abs(), nearness) + 0.01))  # Worths span orders of magnitude, as ranks do.
    return nearness * (worth - _mean(worth, nearness))


def _mean(values: Float[Tensor, "*row n"], weights: Float[Tensor, "*row n"]) -> Float[Tensor, "*row 1"]:
    return (weights * values).sum(-1, keepdim=True) / weights.sum(-1, keepdim=True)
