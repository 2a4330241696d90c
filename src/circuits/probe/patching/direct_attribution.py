"""Direct logit attribution (Elhage et al. 2021): what each head and MLP adds to the answer's logit by itself.

The final residual stream is the sum of what all of them wrote, and the logit is that sum's dot product with the
answer's direction in the unembedding. So each has a share of the logit: the dot product of what it wrote with that
direction. The final norm is held at the scale that it has in the run, which makes it linear. Effects that pass through
later layers are not counted.
"""

from dataclasses import dataclass

import numpy as np
import torch
from einops import einsum
from jaxtyping import Float, Int
from torch import Tensor

from circuits import memory
from circuits.errors import require
from circuits.probe.engine.driver import Driver
from circuits.probe.engine.experiment import Experiment
from circuits.probe.model.anatomy import folding, residual_sum
from circuits.probe.model.bridge.adapter import Adapter, Site, output_site
from circuits.probe.nodes import Head
from circuits.probe.tasks.answers import NO_TOKEN
from circuits.probe.tasks.metrics import choose_metric
from circuits.probe.tasks.task import Task

_DIRECTION_BYTES = 12  # For each number of a token's direction: three copies in float32.


@dataclass(frozen=True)
class _Target:
    """The weighted sum of logits that is attributed. An example has several rows if its answers have several tokens."""

    rows: Task
    first_row_of_example: Int[np.ndarray, "example"]
    tokens: Int[Tensor, "row n answer"]
    weights: Float[Tensor, "row n answer"]


@memory.retried_in_smaller_batches
def direct_logits(
    adapter: Adapter, task: Task
) -> tuple[Float[np.ndarray, "layer head example"], dict[str, Float[np.ndarray, "example"]]]:
    """Returns the logits that each head adds on the clean prompts, and by name those of the embedding and each MLP.

    They are the answer's logit over the wrong answer's, or over the average token's if the task has no wrong answers.
    The shares add up to that difference, apart from biases and any soft cap on the logits.
    """
    folding.require_foldable(adapter, "direct logit attribution")
    multipliers = residual_sum.multipliers(adapter)
    other_sites: dict[str, Site] = {}
    for node in adapter.senders():
        site = output_site(node)
        is_added_to_stream = site[0] == "resid" or site in multipliers.written
        if not isinstance(node, Head) and is_added_to_stream:
            other_sites[str(node)] = site
    final_site = ("resid_post", adapter.n_layers - 1)
    sites = [*adapter.sites("z"), *other_sites.values(), final_site]

    target = _target_of(adapter, task)
    heads = np.zeros((adapter.n_layers, adapter.n_heads, len(target.rows)))
    others = {name: np.zeros(len(target.rows)) for name in other_sites}
    direction_bytes = _DIRECTION_BYTES * target.tokens[0].numel() * adapter.d_model
    for indices, batch, activations in Driver(adapter).record(target.rows, "clean", sites, extra_bytes=direction_bytes):
        read = (torch.arange(len(batch), device=adapter.device)[:, None], batch.positions)
        token_directions = folding.token_directions(adapter, target.tokens[indices])
        weights = target.weights[indices].to(token_directions)
        direction = einsum(weights, token_directions, "batch n answer, batch n answer d_model -> batch n d_model")
        direction /= folding.norm(adapter, "final").scale(activations[final_site][read])[..., None]

        for _, layer in adapter.sites("z"):
            by_head = _head_logits(adapter, layer, activations["z", layer][read], direction)
            heads[layer][: len(by_head), indices] = by_head.cpu().numpy()
        for name, site in other_sites.items():
            logits = (direction * activations[site][read]).sum((1, 2))
            others[name][indices] = multipliers.between(site) * logits.cpu().numpy()

    require(np.isfinite(heads).all(), f"the weights of {adapter.name} are damaged")
    for index, layer_description in enumerate(adapter.layers):
        heads[index, layer_description.n_heads :] = np.nan

    def sum_by_example(by_row: Float[np.ndarray, "*any row"]) -> Float[np.ndarray, "*any example"]:
        return np.add.reduceat(by_row, target.first_row_of_example, axis=-1)

    return sum_by_example(heads), {name: sum_by_example(by_row) for name, by_row in others.items()}


def _head_logits(
    adapter: Adapter,
    layer: int,
    z: Float[Tensor, "batch n head d_head"],
    direction: Float[Tensor, "batch n d_model"],
) -> Float[Tensor, "head batch"]:
    """Each head's output along the direction. The direction is pulled back through W_O, so no output is formed."""
    scaled = (
        direction / folding.post_norm_scale(adapter, layer, z)[..., None]
    )  # Some models normalise attention's output.
    W_O = folding.output_weights(adapter, layer)
    direction_in_z = einsum(scaled, W_O, "batch n d_model, head d_head d_model -> batch n head d_head")
    return (direction_in_z * z).sum((1, 3)).T


def _target_of(adapter: Adapter, task: Task) -> _Target:
    """For single tokens, the mean over positions of the answer's logit less the wrong answer's.

    In a set, an answer counts by its share of the set's probability, and each of its tokens counts in full.
    """
    unfolded = Experiment(adapter, task, choose_metric(None, task), "noise", score_source=False).unfolded()
    if unfolded is not None:
        experiment, unfolding = unfolded
        logprobs = experiment.run({}, "Weighing the answers").base.values
        tokens = unfolding.rows.tokens
        weights = unfolding.fold_gradient(logprobs)[:, None] * (tokens != NO_TOKEN)
        first_rows = np.flatnonzero(unfolding.task.is_first_row.numpy())
        return _Target(unfolding.task, first_rows, tokens.clamp(min=0), weights)

    if task.wrong_answers is None:
        tokens, signs = task.answers[..., None], torch.tensor([1.0])
    else:
        tokens, signs = torch.stack([task.answers, task.wrong_answers], dim=-1), torch.tensor([1.0, -1.0])
    n_positions = tokens.shape[1]
    return _Target(task, np.arange(len(task)), tokens, signs.expand(tokens.shape) / n_positions)
