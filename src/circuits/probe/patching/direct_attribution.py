"""Direct logit attribution (Elhage et al. 2021): what each head and MLP adds to the answer's logit by itself.

The final residual stream is the sum of what all of them wrote, and the logit is that sum's dot product with the
answer's direction in the unembedding. So each has a share of the logit: the dot product of what it wrote with that
direction. The final norm is held at the scale that it has in the run, which makes it linear. Effects that pass through
later layers are not counted.

`folding` multiplies constants and the linear parts of norms into the weights, as TransformerLens's `fold_ln` does. Some
models scale a layer's output or the residual stream by constants, the *multipliers*, and each share includes those.
In shapes, `n` counts the positions at which a row's predictions are read.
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
    """The weighted sum of logits that is attributed: Σ weights · (the logits of `tokens`), over `n` and `answer`.

    A row is one sequence that is run. An example has one, or several if its answers differ before their last token.
    """

    rows: Task
    first_row_of_example: Int[np.ndarray, "example"]
    tokens: Int[Tensor, "row n answer"]
    weights: Float[Tensor, "row n answer"]


@memory.retried_in_smaller_batches
def direct_logits(
    adapter: Adapter, task: Task
) -> tuple[Float[np.ndarray, "layer head example"], dict[str, Float[np.ndarray, "example"]]]:
    """Returns the logits that each head adds on the clean prompts, and by name those of the embedding and each MLP.

    Each is a share of the answer's logit minus the wrong answer's, or minus the vocabulary's mean logit if the task has
    no wrong answers. The shares add up to that difference, apart from biases and any soft cap on the logits. They are
    NaN where a layer has no such head.
    """
    folding.require_foldable(adapter, "direct logit attribution")
    multipliers = residual_sum.multipliers(adapter)
    other_sites: dict[str, Site] = {}  # Where the embedding's and each MLP's output is, as (hook name, layer).
    for node in adapter.senders():
        site = output_site(node)
        is_embedding = site == ("resid", 0)
        is_added_to_stream = is_embedding or site in multipliers.written
        if not isinstance(node, Head) and is_added_to_stream:
            other_sites[str(node)] = site
    final_site = ("resid_post", adapter.n_layers - 1)
    sites = [*adapter.sites("z"), *other_sites.values(), final_site]

    target = _target_of(adapter, task)
    heads = np.zeros((adapter.n_layers, adapter.n_heads, len(target.rows)))
    others = {name: np.zeros(len(target.rows)) for name in other_sites}
    direction_bytes = _DIRECTION_BYTES * target.tokens[0].numel() * adapter.d_model
    for indices, batch, activations in Driver(adapter).record(
        target.rows, "clean", sites, extra_bytes=lambda _length: direction_bytes
    ):
        read = (torch.arange(len(batch), device=adapter.device)[:, None], batch.positions)
        # Columns of W_U, centred by subtracting their mean over the vocabulary, with the final norm's gain in them.
        token_directions = folding.token_directions(adapter, target.tokens[indices])
        weights = target.weights[indices].to(token_directions)
        direction = einsum(weights, token_directions, "batch n answer, batch n answer d_model -> batch n d_model")
        direction /= folding.norm(adapter, "final").scale(activations[final_site][read])[..., None]

        for _, layer in adapter.sites("z"):
            by_head = _head_logits(adapter, layer, activations["z", layer][read], direction)
            heads[layer][: len(by_head), indices] = by_head.cpu().numpy()
        for name, site in other_sites.items():
            logits = (direction * activations[site][read]).sum((1, 2))
            multiplier_to_final_norm = multipliers.between(site)
            others[name][indices] = multiplier_to_final_norm * logits.cpu().numpy()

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
    # Some models normalise attention's output. In the others this divides by 1.
    scaled = direction / folding.post_norm_scale(adapter, layer, z)[..., None]
    W_O = folding.output_weights(adapter, layer)  # It includes the heads' multiplier, from here to the final norm.
    direction_in_z = einsum(scaled, W_O, "batch n d_model, head d_head d_model -> batch n head d_head")
    return (direction_in_z * z).sum((1, 3)).T


def _target_of(adapter: Adapter, task: Task) -> _Target:
    """Chooses the logits to attribute, and their weights.

    If each answer is one token, the target is the mean over positions of the answer's logit minus any wrong answer's.

    Otherwise the task is *unfolded* into rows: the prompt, followed by an answer without its last token. For the answer
    " New York", the row is the prompt + " New", and the target is the logit of " New" at the prompt's last position
    plus that of " York" at the next. If several answers are right, each is weighted by its share of their total
    probability. Wrong answers are weighted in the same way, with a minus sign.
    """
    default_metric = choose_metric(metric=None, task=task)  # The logit difference, or the log-probability.
    on_clean_prompts = Experiment(adapter, task, default_metric, direction="noise", score_source=False)
    unfolded = on_clean_prompts.unfolded()
    if unfolded is not None:
        experiment, unfolding = unfolded
        logprobs = experiment.run({}, "Weighing the answers").base.values  # [row, answer], with nothing patched.
        # The gradient of log Σp(right) − log Σp(wrong) in each answer's log-probability is that signed share.
        answer_weights = unfolding.fold_gradient(logprobs)
        tokens = unfolding.rows.tokens  # Padded with NO_TOKEN, which is negative.
        weights = answer_weights[:, None] * (tokens != NO_TOKEN)
        first_rows = np.flatnonzero(unfolding.task.is_first_row.numpy())
        return _Target(unfolding.task, first_rows, tokens.clamp(min=0), weights)

    if task.wrong_answers is None:
        tokens, signs = task.answers[..., None], torch.tensor([1.0])
    else:
        tokens, signs = torch.stack([task.answers, task.wrong_answers], dim=-1), torch.tensor([1.0, -1.0])
    n_positions = tokens.shape[1]
    return _Target(task, np.arange(len(task)), tokens, signs.expand(tokens.shape) / n_positions)
