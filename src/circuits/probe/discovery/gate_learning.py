"""Learns one ranking of edges whose top is a good circuit at every size, by gradients in gates on the edges.

Gates are learned much as in Edge Pruning (Bhaskar et al. 2024), but for a size that changes. Each edge has a score, at
first minus the log of its rank. One *sweep* lowers the size k step by step. In each step:

1. The top k edges are opened, by a sigmoid around the k-th score. Noise keeps an edge from fitting a few examples.
2. The loss is the KL from the whole model, with a pull on the mean metric towards the whole model's.
3. Each edge's *worth* is estimated from its gradient.
4. Adam raises the scores of edges near the k-th that are worth more than their neighbours, and lowers the others.

The host sends the scores to the model's device when a sweep starts, and fetches them when it ends.
"""

from collections.abc import Callable
from functools import partial
from math import ceil

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from circuits.probe.discovery import model_graph
from circuits.probe.discovery.edge_gradients import EdgeGradients, PerExample, to_host
from circuits.probe.discovery.graph import Ranking
from circuits.probe.discovery.search_settings import Settings, Sweep
from circuits.probe.engine.edge_gates import EdgeGates

PerEdge = Float[Tensor, "edge"]
# The loss changes with every step's size, so momentum would mislead. An advantage is about 1 in size, and with an
# epsilon of that size, an edge whose advantages are small moves little.
_ADAM = {"betas": (0.0, 0.9), "eps": 1.0}
_PULL_DECAY = 0.9  # In each step, so that the pull follows the size.
_PULL_GAIN = 3  # A distance that lasts counts so many times as much as that of one example.


def learn_ranking(
    gradients: EdgeGradients,
    ranking: Ranking,
    size: int,
    sweep: Sweep,
    settings: Settings,
    advance: Callable[[float], object],
) -> Ranking:
    """Makes one sweep over sizes around `size`, and returns the new ranking. `advance` gets shares of the sweep."""
    graph, rng = gradients.runner.graph, gradients.rng
    # Only the nodes of the edges that could come near the top are computed.
    nodes = graph.heads_and_mlps(graph.mask(ranking[: ceil(2 * size * max(2, sweep.sizes[0]))]))
    subgraph, edges = model_graph.subgraph_of(gradients.runner.adapter, nodes)
    all_scores = np.empty(len(graph))
    all_scores[ranking] = -np.log(np.arange(len(graph)) + 2)
    scores = gradients.on_device(all_scores[edges])
    noise = gradients.on_device(rng.logistic(size=2 * len(edges)))  # Each step reads it from another start.
    optimiser = torch.optim.Adam([scores], **_ADAM)  # type: ignore[arg-type]
    pull = scores.new_zeros(())

    sizes = (size * np.geomspace(*sweep.sizes, sweep.steps)).round().clip(1, len(edges)).astype(int)
    for k, pace in zip(sizes.tolist(), np.geomspace(*sweep.paces, sweep.steps).tolist(), strict=True):
        lead = (scores - scores.topk(k, sorted=False).values.min()) / pace
        start = rng.integers(len(edges))
        gates = torch.sigmoid(lead / settings.gate_width + noise[start : start + len(edges)])
        gates = torch.threshold(gates, 1e-4, 0)  # A CPU takes many times as long to multiply the tiniest numbers.
        gradient, distance = gradients.of(EdgeGates(subgraph, gates), partial(_loss, pull, settings.metric_weight))
        pull = (_PULL_DECAY * pull + settings.metric_weight * (1 - _PULL_DECAY) * _PULL_GAIN * distance).clamp(-1, 1)
        scores.grad = -_advantage(gradient, gates, lead / settings.reach, floor=settings.negligible / k)
        optimiser.param_groups[0]["lr"] = pace * settings.learning_rate
        optimiser.step()
        advance(1 / sweep.steps)

    all_scores[edges] = to_host(scores)
    return graph.ranking(all_scores)


def _loss(pull: Float[Tensor, ""], metric_weight: float, distance: PerExample, kl: PerExample) -> PerExample:
    """`pull` is a running sum of the metric's mean distance from the whole model's, which it brings back to zero."""
    return kl + (pull + metric_weight * distance) * distance


def _advantage(gradient: PerEdge, gates: PerEdge, lead: PerEdge, floor: float) -> PerEdge:
    """How much more each edge is worth than those near the k-th place, fading as its `lead` over that place grows.

    A closed edge is worth minus its gradient. An open one that the circuit needs sits near a minimum of the loss, where
    its gradient is large and of either sign, so half the size of that counts for it too.
    """
    worth = gates * gradient.abs() / 2 - gradient
    nearness = torch.cosh(lead.clamp(-20, 20)) ** -2
    nearest = nearness**4
    # Without the floor, the rounding in a circuit that is already faithful would be scaled up to full size.
    typical = (nearest * gradient.abs()).sum() / nearest.sum() + floor
    worth = torch.asinh(worth / typical)  # Gradients span orders of magnitude, as ranks do.
    return nearness * (worth - (nearness * worth).sum() / nearness.sum())
