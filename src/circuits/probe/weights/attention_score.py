"""How a head turns a query and a key into an attention score: the matrix M in  score = q M kᵀ.

In GPT-2, M is the identity over √d_head. With rotary positions it also rotates, by angles that depend on the distance
from the query back to the key, and families differ in their angles, in which dimensions they pair, and in their scale.
So M is measured on the model's own attention:

1. Give the head each basis vector as its query, and zeros as all its keys. No other layer is run.
2. Take the gradient of the log of its attention p to one key, with respect to that key. It is (1 − p) q M.
3. One more query, of another length and direction, checks that the score is indeed linear in the query.

A norm on queries and keys is replaced by its gain, which is thereby part of M, whether it acts before or after the
rotation. A soft cap on the scores has a slope of 1 at zero, and is left out.
"""

from contextlib import ExitStack

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from circuits import memory
from circuits.errors import require
from circuits.probe.engine.driver import Driver
from circuits.probe.model.anatomy import folding
from circuits.probe.model.bridge import capabilities
from circuits.probe.model.bridge.adapter import Adapter
from circuits.probe.model.pytorch import user_hooks
from circuits.probe.model.running import memory_estimates
from circuits.probe.model.running.open_model import differentiable
from circuits.probe.nodes import Head

_BACKWARD_COPIES = 3  # Of a forward pass's memory: its activations, those that autograd keeps, and their gradients.


def longest_distance(adapter: Adapter, layer: int) -> int:
    """Return the furthest that a query of this layer can look back, in positions."""
    window = adapter.layers[layer].window.window
    return min(adapter.n_ctx, window or adapter.n_ctx) - 1


@memory.retried_in_smaller_batches
def score_matrix(adapter: Adapter, head: Head, distance: int) -> Float[Tensor, "d_head d_head"]:
    """Return M for a key that stands `distance` positions before the query."""
    d_head = adapter.layers[head.layer].layouts["q"].width
    test_query = torch.linspace(-1, 2, d_head)
    queries = torch.cat([torch.eye(d_head), test_query[None]]).to(adapter.device)
    length = max(distance, 1) + 1  # A softmax over a single key would have no gradient.

    def bytes_for(length: int) -> int:
        return _BACKWARD_COPIES * memory_estimates.run_bytes(adapter, length)

    batches = Driver(adapter).batches(np.full(len(queries), length), bytes_for)
    measured = torch.cat([_score_gradients(adapter, head, queries[indices], length, distance) for indices in batches])
    require(
        measured.isfinite().all(), f"{head} gives a key {distance:,} positions back too little attention to measure"
    )
    M = measured[:-1]
    require(
        capabilities.vectors_agree(adapter, measured[-1], queries[-1] @ M),
        f"the QK circuit is not possible on {adapter.name}: the attention scores of {head} are not linear in its query",
    )
    return M


def _score_gradients(
    adapter: Adapter, head: Head, queries: Float[Tensor, "batch d_head"], length: int, distance: int
) -> Float[Tensor, "batch d_head"]:
    """Return q M for each query: the gradient of its score with respect to the key."""
    layer = adapter.layers[head.layer]
    key_position = length - 1 - distance
    key_group = head.head * layer.layouts["k"].n_heads // layer.n_heads
    keys = torch.zeros(len(queries), length, layer.layouts["k"].n_heads, queries.shape[1])
    keys = keys.to(adapter.device, adapter.dtype).requires_grad_()
    attention = []

    def keep_attention(pattern: Float[Tensor, "batch head query key"]) -> None:
        if pattern.requires_grad:  # Only in the extra pass, which alone has gradients on.
            attention.append(pattern[:, head.head, -1, key_position].float())

    hooks = [
        (("q", head.layer), lambda q: queries.to(q)[:, None, None].expand_as(q).clone()),
        (("k", head.layer), lambda k: keys.to(k).clone()),
        (("pattern", head.layer), keep_attention),
    ]
    with ExitStack() as stack:
        stack.enter_context(Driver(adapter).skipping(set(range(adapter.n_layers)) - {head.layer}))
        stack.enter_context(folding.qk_norms_as_gains(adapter, head.layer))
        stack.enter_context(user_hooks.suspended(adapter.bridge))
        stack.enter_context(differentiable(adapter))
        stack.enter_context(adapter.extra_attention_passes(head.layer, [torch.enable_grad]))
        adapter.run(torch.zeros(len(queries), length, dtype=torch.long), hooks)
    require(attention, f"the QK circuit is not possible on {adapter.name}: its attention has no gradient")
    with torch.enable_grad():
        (gradient,) = torch.autograd.grad(attention[0].log().sum(), keys)
    return gradient[:, key_position, key_group].float() / (1 - attention[0].detach()[:, None])
