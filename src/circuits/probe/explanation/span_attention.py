"""Where some heads attend on a task, from each span to each span, in the whole model.

A span may have many tokens, and a head's output may matter at only one of them. So each query counts by the flow that
leaves the head at its position.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from einops import einsum
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import one_hot

from circuits.probe.engine.driver import Driver
from circuits.probe.model.running import memory_estimates
from circuits.probe.nodes import Head
from circuits.probe.tasks.spans import OTHER, Spans
from circuits.probe.tasks.task import Prompts, Task

_NO_FLOW = 1e-12  # Added to each query's, so that a span without any flow counts its queries alike.


@dataclass(frozen=True)
class SpanAttention:
    """Shares of one head's attention. Each is a mean over a span's queries, and then over the examples that have it.

    Attributes:
        to_span: From the queries of a span, to all keys of a span.
        to_relation: The part of that which goes to keys that are told by where they stand, such as "the token before".
        to_top_key: From the queries of a span, to the one key of a span that gets most. The first token is left out if
            it is in `other`, since idle heads rest there.
        in_example: From the queries of a span, to each position, in one example.
    """

    to_span: Float[np.ndarray, "query_span key_span"]
    to_relation: dict[str, Float[np.ndarray, "query_span key_span"]]
    to_top_key: Float[np.ndarray, "query_span key_span"]
    in_example: Float[np.ndarray, "query_span pos"]


def measure_attention(
    driver: Driver,
    task: Task,
    prompts: Prompts,
    spans: Spans,
    flows: Mapping[Head, Float[np.ndarray, "example pos"]],
    shown_example: int,
) -> dict[Head, SpanAttention]:
    """Run the task's clean or corrupt prompts, for the heads of `flows`. `shown_example` is kept by position."""
    adapter = driver.adapter
    n_spans = len(spans.names)
    heads_by_layer = defaultdict(list)
    for head in flows:
        heads_by_layer[head.layer].append(head)
    # By layer and then by the name of the keys. Each is [head, query_span, key_span].
    totals: dict[int, dict[str, Tensor]] = {layer: defaultdict(lambda: torch.zeros(())) for layer in heads_by_layer}
    in_example: dict[int, Float[Tensor, "head query_span pos"]] = {}

    def observe(
        layer: int, batch: Task, indices: np.ndarray, all_heads: Float[Tensor, "example head query key"]
    ) -> None:
        pattern = all_heads[:, [head.head for head in heads_by_layer[layer]]].float()
        span_at = spans.at[indices, : batch.width].to(adapter.device)
        in_span = one_hot(span_at, n_spans).to(pattern) * batch.unpadded[..., None]
        query_flows = np.stack([flows[head][indices, : batch.width] for head in heads_by_layer[layer]], axis=1)
        weights = (torch.from_numpy(query_flows).to(pattern) + _NO_FLOW)[..., None] * in_span[:, None]
        weights /= weights.sum(2, keepdim=True).clamp(min=_NO_FLOW)

        to_spans = {
            name: (pattern * keys[:, None]) @ in_span[:, None] for name, keys in _keys(batch.prompts(prompts)).items()
        }
        to_spans["top"] = _to_top_keys(pattern, span_at, spans)
        for name, shares in to_spans.items():
            total = einsum(
                weights, shares, "example head query span, example head query key_span -> head span key_span"
            )
            totals[layer][name] = totals[layer][name] + total
        for row in np.flatnonzero(indices == shown_example):
            in_example[layer] = weights[row].mT @ pattern[row, :, :, : int(task.lengths[shown_example])]

    # The pattern's copies and the masks of the keys take about as much as the run.
    for indices, batch in driver.task_batches(task, lambda length: 2 * memory_estimates.run_bytes(adapter, length)):
        observers = [(("pattern", layer), partial(observe, layer, batch, indices)) for layer in heads_by_layer]
        driver.run(batch.prompts(prompts), observers=observers)

    n_examples = (one_hot(spans.at, n_spans) * task.unpadded[..., None]).any(1).sum(0).clamp(min=1).numpy()
    measured = {}
    for layer, heads in heads_by_layer.items():
        means = {name: total.cpu().numpy() / n_examples[:, None] for name, total in totals[layer].items()}
        for index, (head, shown) in enumerate(zip(heads, in_example[layer].cpu().numpy(), strict=True)):
            of_head = {name: mean[index] for name, mean in means.items()}
            to_span, to_top_key = of_head.pop("all"), of_head.pop("top")
            measured[head] = SpanAttention(to_span, of_head, to_top_key, shown)
    return measured


def _keys(tokens: Int[Tensor, "example pos"]) -> dict[str, Bool[Tensor, "#example #query key"]]:
    """All keys, and those of each relation by the words for it."""
    positions = torch.arange(tokens.shape[1], device=tokens.device)
    steps_back = (positions[:, None] - positions)[None]
    return {
        "all": steps_back >= 0,
        "its own position": steps_back == 0,
        "the token before": steps_back == 1,
        "an earlier copy of the token": (tokens[:, :, None] == tokens[:, None, :]) & (steps_back > 0),
        "the first token": positions[None, None] == 0,
    }


def _to_top_keys(
    pattern: Float[Tensor, "example head query key"], span_at: Int[Tensor, "example key"], spans: Spans
) -> Float[Tensor, "example head query key_span"]:
    off_the_start = pattern.clone()
    off_the_start[..., 0] *= (span_at[:, 0] != spans.names.index(OTHER))[:, None, None]
    largest = pattern.new_zeros(*pattern.shape[:-1], len(spans.names))
    return largest.scatter_reduce_(-1, span_at[:, None, None].expand_as(pattern), off_the_start, "amax")
