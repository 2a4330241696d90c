"""Direct logit attribution: what each node writes straight to the logits, through no later layer."""

from functools import partial

import numpy as np
import torch
from einops import einsum
from jaxtyping import Float, Int
from torch import Tensor

from circuits import memory
from circuits.errors import require
from circuits.probe.engine.experiment import Experiment, Outcome
from circuits.probe.model.anatomy import folding, residual_sum
from circuits.probe.model.bridge.adapter import Adapter, output_site
from circuits.probe.model.running import memory_estimates
from circuits.probe.nodes import Head
from circuits.probe.tasks import batching
from circuits.probe.tasks.metrics import choose_metric
from circuits.probe.tasks.task import Task


@memory.retried_in_smaller_batches
def direct_logits(
    adapter: Adapter, task: Task
) -> tuple[Float[np.ndarray, "layer head example"], dict[str, Float[np.ndarray, "example"]]]:
    """On the clean prompts, the logits added to the answer over the wrong answer, or else over the average token:
    by each head, and by the embedding and each MLP.

    Norms divide by what they divide by in that run, so the parts add up to the logits before any soft cap.
    """
    folding.require_foldable(adapter, "direct logit attribution")
    gains, last = residual_sum.multipliers(adapter), ("resid_post", adapter.n_layers - 1)
    nodes = {str(node): output_site(node) for node in adapter.senders() if not isinstance(node, Head)}
    nodes = {name: site for name, site in nodes.items() if site[0] == "resid" or site in gains.written}
    sites = [*adapter.sites("z"), *nodes.values(), last]
    rows, owner, tokens, weights = _weighted_tokens(adapter, task)
    heads, others = np.zeros((adapter.n_layers, adapter.n_heads, len(rows))), np.zeros((len(nodes), len(rows)))

    def bytes_for(length: int) -> int:
        return memory_estimates.recording_bytes(adapter, sites, length) + 12 * tokens[0].numel() * adapter.d_model

    for indices, part in batching.parts(adapter, rows, bytes_for, memory_estimates.budget(adapter)):
        record, hooks = adapter.recording(sites)
        adapter.run(part.clean, hooks)
        read = torch.arange(len(part), device=adapter.device)[:, None], part.positions
        each = folding.token_directions(adapter, tokens[indices])
        direction = einsum(weights[indices].to(each), each, "batch n answer, batch n answer d -> batch n d")
        direction /= folding.norm(adapter, "final").scale(record[last][read])[..., None]

        for _, layer in adapter.sites("z"):
            z = record["z", layer][read]
            scaled = direction / folding.post_scale(adapter, layer, z)[..., None]
            wanted = einsum(
                scaled, folding.output_weights(adapter, layer), "batch n d, head d_head d -> batch n head d_head"
            )
            heads[layer, : z.shape[2]][:, indices] = (wanted * z).sum((1, 3)).T.cpu().numpy()
        for index, site in enumerate(nodes.values()):
            others[index, indices] = gains.between(site) * (direction * record[site][read]).sum((1, 2)).cpu().numpy()
    require(np.isfinite(heads).all(), f"the weights of {adapter.name} are damaged")
    for at, block in enumerate(adapter.layers):
        heads[at, block.heads :] = np.nan
    by_example = partial(np.add.reduceat, indices=np.unique(owner, return_index=True)[1], axis=-1)
    return by_example(heads), dict(zip(nodes, by_example(others), strict=True))


def _weighted_tokens(
    adapter: Adapter, task: Task
) -> tuple[Task, Int[np.ndarray, "row"], Int[Tensor, "row n answer"], Float[Tensor, "row n answer"]]:
    """The rows to run, their examples, and how much each token's logit counts. In a set, an answer counts by its
    share of the set's probability, and each of its tokens counts in full."""
    if unfolded := Experiment(adapter, task, choose_metric(None, task), "noise", score_source=False).unfolded():
        experiment, unfolding = unfolded
        outcome: Outcome = experiment.run({}, "Weighing the answers")
        tokens, weights = unfolding.rows.tokens, unfolding.slopes(outcome.base.values)
        return unfolding.task, unfolding.rows.owner.numpy(), tokens.clamp(min=0), weights[:, None] * (tokens >= 0)
    tokens = torch.stack([ids for ids in (task.answers, task.wrong_answers) if ids is not None], dim=-1)
    weights = torch.tensor([1.0, -1.0])[: tokens.shape[-1]].expand(tokens.shape) / tokens.shape[1]
    return task, np.arange(len(task)), tokens, weights
