"""What some heads and MLPs write to the logits by themselves, in the whole model.

A node's *write* is what it adds to the residual stream at the position that is read. Its mean over the corrupt prompts
is subtracted, since that part says nothing of the prompt. The write is taken out of the final residual stream, and the
model's own final norm and unembedding are run on the rest. The change in the logits is the node's direct effect.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import one_hot

from circuits.probe.engine.driver import Driver
from circuits.probe.engine.gated_run import site_after
from circuits.probe.model.anatomy import per_head, residual_sum
from circuits.probe.model.bridge.adapter import Activations, Adapter, Site
from circuits.probe.model.running import memory_estimates, shortcuts
from circuits.probe.nodes import AnyNode, Head
from circuits.probe.tasks.spans import Spans
from circuits.probe.tasks.task import Prompts, Task

TOP_TOKENS = 5
_LOGITS_COPIES = 6  # With and without a node, their difference, and the masks of the answers.


@dataclass(frozen=True)
class LogitWrite:
    """One node's direct effect, in logits above those of the average token. All but the tokens are means over examples.

    Attributes:
        on_answer: On the answer's logit minus the wrong answer's, if there is one.
        raising: For each span, by how much it raises the token there that it raises most. An example that lacks the
            span counts as 0.
        lowering: The same for the token that it lowers most.
        spread: The standard deviation of its effect over the vocabulary.
        raised: The tokens that it raises most in one example, the first most of all.
        lowered: Those that it lowers most.
    """

    on_answer: float
    raising: Float[np.ndarray, "span"]
    lowering: Float[np.ndarray, "span"]
    spread: float
    raised: list[int]
    lowered: list[int]


def measure_logit_writes(
    driver: Driver, task: Task, spans: Spans, nodes: Sequence[AnyNode], shown_example: int
) -> dict[AnyNode, LogitWrite]:
    """Measure each node on the task's clean prompts. `shown_example` is the one whose top tokens are kept."""
    adapter = driver.adapter
    n_spans = len(spans.names)
    final_site = site_after(adapter, adapter.n_layers - 1)
    sites = [*adapter.sites("resid", "z", "attn_out"), final_site]

    def bytes_for(length: int) -> int:
        held = memory_estimates.activation_bytes(adapter, sites, 1)
        logits = _LOGITS_COPIES * memory_estimates.logits_bytes(adapter, 1)
        return memory_estimates.run_bytes(adapter, length) + held + logits

    mean_writes = torch.zeros(len(nodes), adapter.d_model, device=adapter.device)
    for _, batch in driver.task_batches(task, bytes_for):
        activations = _at_read_position(driver, batch, "corrupt", sites)
        for index, node in enumerate(nodes):
            mean_writes[index] += _write(adapter, node, activations).sum(0) / len(task)

    on_answer, spread = torch.zeros(2, len(nodes), device=adapter.device)
    raising, lowering = torch.zeros(2, len(nodes), n_spans, device=adapter.device)
    n_top = min(TOP_TOKENS, adapter.d_vocab)
    raised, lowered = torch.zeros(2, len(nodes), n_top, dtype=torch.long, device=adapter.device)
    for indices, batch in driver.task_batches(task, bytes_for):
        activations = _at_read_position(driver, batch, "clean", sites)
        stream = activations[final_site]
        logits = _logits_of(driver, batch, stream)
        is_possible = logits.isfinite()  # A token that the model bans has no logit to change.
        answer_weights = _answer_weights(batch, logits)
        in_span = one_hot(spans.at[indices, : batch.width], n_spans).to(adapter.device) * batch.unpadded[..., None]
        for index, node in enumerate(nodes):
            without = stream - (_write(adapter, node, activations) - mean_writes[index])
            change = (logits - _logits_of(driver, batch, without.to(stream))).where(is_possible, 0)
            change -= change.mean(-1, keepdim=True)
            on_answer[index] += (change * answer_weights).sum() / len(task)
            spread[index] += change.std(-1).sum() / len(task)
            on_prompt = change.gather(1, batch.clean)[..., None] * in_span
            raising[index] += on_prompt.amax(1).sum(0) / len(task)
            lowering[index] -= on_prompt.amin(1).sum(0) / len(task)
            for row in np.flatnonzero(indices == shown_example):
                raised[index] = change[row].topk(n_top).indices
                lowered[index] = change[row].topk(n_top, largest=False).indices

    by_field = (
        on_answer.tolist(),
        raising.cpu().numpy(),
        lowering.cpu().numpy(),
        spread.tolist(),
        raised.tolist(),
        lowered.tolist(),
    )
    return {node: LogitWrite(*fields) for node, *fields in zip(nodes, *by_field, strict=True)}


def _at_read_position(driver: Driver, batch: Task, prompts: Prompts, sites: Sequence[Site]) -> Activations:
    """Run a batch, and return its activations [example, ...] at each example's one read position."""
    read = torch.arange(len(batch), device=batch.clean.device), batch.positions[:, 0]
    activations: Activations = {}
    observers = [(site, lambda value, site=site: activations.update({site: value[read]})) for site in sites]
    driver.run(batch.prompts(prompts), observers=observers)
    return activations


def _write(adapter: Adapter, node: AnyNode, activations: Activations) -> Float[Tensor, "example d_model"]:
    """What a node adds to the residual stream, as that reaches the final norm.

    As in a circuit's graph, an MLP stands for all that its layer adds apart from its heads.
    """
    multipliers = residual_sum.multipliers(adapter)
    layer = node.layer
    if isinstance(node, Head):
        z = per_head.linear_z(adapter, layer, activations["z", layer])[:, node.head]
        (W_O,) = per_head.output_weights(adapter, layer, torch.tensor([node.head]))
        return multipliers.between(("z", layer)) * (z.to(W_O) @ W_O).to(adapter.device).float()
    added = activations[site_after(adapter, layer)].float()
    added = added - multipliers.skip_connection[layer] * activations["resid", layer].float()
    if adapter.layers[layer].n_heads:
        added = added - multipliers.written["z", layer] * activations["attn_out", layer].float()
    return multipliers.between(("resid", layer + 1)) * added


def _logits_of(
    driver: Driver, batch: Task, final_stream: Float[Tensor, "example d_model"]
) -> Float[Tensor, "example vocab"]:
    """The model's logits if this is what leaves its last layer. It runs on one token, whose own stream is dropped."""
    adapter = driver.adapter
    last = adapter.n_layers - 1
    can_skip = driver.shortcuts and shortcuts.can_skip_layers(adapter)
    first_position = torch.zeros_like(batch.positions)
    with driver.skipping(range(last)) if can_skip else nullcontext():
        logits = adapter.run(
            batch.clean[:, :1], [(("resid_post", last), lambda _: final_stream[:, None])], first_position
        )
    return logits[:, 0, : adapter.d_vocab].float()


def _answer_weights(batch: Task, logits: Float[Tensor, "example vocab"]) -> Float[Tensor, "example vocab"]:
    """1 at the answer and −1 at any wrong answer. The answers of a set share that by their probabilities."""

    def shares(first_tokens: Int[Tensor, "example 1"], kind: int) -> Float[Tensor, "example vocab"]:
        is_answer: Bool[Tensor, "example vocab"] = torch.zeros_like(logits, dtype=torch.bool)
        is_answer.scatter_(1, first_tokens, True)
        for example, answers in enumerate(batch.full_answers):
            is_answer[example, [tokens[0] for tokens in answers[kind]]] = True
        return logits.nan_to_num().where(is_answer, -torch.inf).softmax(-1)

    right = shares(batch.answers, kind=0)
    return right if batch.wrong_answers is None else right - shares(batch.wrong_answers, kind=1)
