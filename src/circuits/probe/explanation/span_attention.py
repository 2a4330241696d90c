"""Where some heads attend on a task, from each span to each span, in the whole model."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import one_hot

from circuits.probe.engine.driver import Driver
from circuits.probe.model.running import memory_estimates
from circuits.probe.nodes import Head
from circuits.probe.tasks.spans import OTHER, Spans
from circuits.probe.tasks.task import Prompts, Task

# Keys that are told by where they stand, whatever their span.
RELATIONS = ("its own position", "the token before", "an earlier copy of the token", "the first token")


@dataclass(frozen=True)
class SpanAttention:
    """Shares of one head's attention. Each is a mean over a span's queries, and then over the examples that have it.

    Attributes:
        to_span: From the queries of a span, to all keys of a span.
        to_relation: The part of that which goes to the keys of each of `RELATIONS`.
        to_top_key: From the queries of a span, to the one key of a span that gets most. The first token is left out if
            it is in `other`, since idle heads rest there.
        in_example: From the queries of a span, to each position, in one example.
    """

    to_span: Float[np.ndarray, "query_span key_span"]
    to_relation: Float[np.ndarray, "query_span key_span relation"]
    to_top_key: Float[np.ndarray, "query_span key_span"]
    in_example: Float[np.ndarray, "query_span pos"]


def measure_attention(
    driver: Driver, task: Task, prompts: Prompts, spans: Spans, heads: Sequence[Head], shown_example: int
) -> dict[Head, SpanAttention]:
    """Run the task's clean or corrupt prompts. `shown_example` is the one whose positions are kept apart."""
    adapter = driver.adapter
    n_spans = len(spans.names)
    heads_by_layer: dict[int, list[int]] = {}
    for head in heads:
        heads_by_layer.setdefault(head.layer, []).append(head.head)
    totals = {
        layer: torch.zeros(len(indices), n_spans, n_spans, 2 + len(RELATIONS), device=adapter.device)
        for layer, indices in heads_by_layer.items()
    }
    in_example: dict[int, Float[Tensor, "head query_span pos"]] = {}

    def observe(layer: int, batch: Task, indices: np.ndarray, pattern: Float[Tensor, "example head query key"]) -> None:
        pattern = pattern[:, heads_by_layer[layer]].float()
        in_span = one_hot(spans.at[indices, : batch.width], n_spans).to(pattern) * batch.unpadded[..., None]
        mean_of_span = in_span / in_span.sum(1, keepdim=True).clamp(min=1)
        for index, keys in enumerate(_keys_of_relations(batch.prompts(prompts))):
            totals[layer][..., index] += (mean_of_span.mT[:, None] @ (pattern * keys[:, None]) @ in_span[:, None]).sum(
                0
            )
        span_of_key = spans.at[indices, : batch.width].to(adapter.device)
        pattern_off_start = pattern.clone()
        pattern_off_start[..., 0] *= (span_of_key[:, 0] != spans.names.index(OTHER))[:, None, None]
        to_top_key = pattern.new_zeros(*pattern.shape[:-1], n_spans)
        to_top_key.scatter_reduce_(-1, span_of_key[:, None, None].expand_as(pattern), pattern_off_start, "amax")
        totals[layer][..., -1] += (mean_of_span.mT[:, None] @ to_top_key).sum(0)
        for row in np.flatnonzero(indices == shown_example):
            in_example[layer] = mean_of_span[row].T @ pattern[row, :, :, : int(task.lengths[shown_example])]

    # The pattern's copy and the masks of the relations take about as much as the run.
    for indices, batch in driver.task_batches(task, lambda length: 2 * memory_estimates.run_bytes(adapter, length)):
        observers = [(("pattern", layer), partial(observe, layer, batch, indices)) for layer in heads_by_layer]
        driver.run(batch.prompts(prompts), observers=observers)

    n_examples = (one_hot(spans.at, n_spans) * task.unpadded[..., None]).any(1).sum(0).clamp(min=1).numpy()
    measured = {}
    for layer, indices_in_layer in heads_by_layer.items():
        means = totals[layer].cpu().numpy() / n_examples[:, None, None]
        for index, mean, shown in zip(indices_in_layer, means, in_example[layer].cpu().numpy(), strict=True):
            measured[Head(layer, index)] = SpanAttention(mean[..., 0], mean[..., 1:-1], mean[..., -1], shown)
    return measured


def _keys_of_relations(tokens: Int[Tensor, "example pos"]) -> list[Bool[Tensor, "#example #query key"]]:
    """All keys, and then those of each of `RELATIONS`."""
    positions = torch.arange(tokens.shape[1], device=tokens.device)
    steps_back = (positions[:, None] - positions)[None]
    is_copy = tokens[:, :, None] == tokens[:, None, :]
    return [steps_back >= 0, steps_back == 0, steps_back == 1, is_copy & (steps_back > 0), positions[None, None] == 0]
