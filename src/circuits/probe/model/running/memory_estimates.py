"""Estimates of the bytes that a run of a model takes for one sequence, and the budget that a batch must keep to.

The estimates err on the high side. Tests compare them with the memory that torch really allocates.
"""

from collections.abc import Iterable
from math import ceil

import numpy as np

from circuits import memory
from circuits.errors import require_count
from circuits.probe.model.bridge.adapter import Adapter, Site

CPU_BUDGET = 256 * 10**6  # Bytes. Larger batches are no faster on a CPU.
_SHARE_OF_FREE_MEMORY = 0.5  # The rest is left for what the estimates miss, and for other processes.
# How many tensors of each kind are alive at once inside a block.
_MLP_COPIES = 3  # Of the hidden layer: before the activation, after it, and gated.
_STREAM_COPIES = 10  # As wide as the residual stream: its norms, queries, keys, values and their rotations.
_PATTERN_COPIES = 4  # Scores, masked scores, the softmax, and what is made of it.
_MASK_COPIES = 2
_LINEAR_ATTENTION_CHUNK = 64  # Tokens that a Mamba or linear-attention layer takes at once, unless its config says.


def budget(adapter: Adapter, memory_mb: int | None = None) -> int:
    """The bytes of activations to hold at once: what the user allows, or a default, within what is free."""
    available = int(_SHARE_OF_FREE_MEMORY * min(map(memory.free_bytes, adapter.devices)))
    if memory_mb is not None:
        return min(available, require_count("the memory budget in MB", memory_mb) * 10**6)
    if adapter.device.type == "cpu":
        return min(available, CPU_BUDGET)
    return available


def require_room(adapter: Adapter, n_bytes: int, length: int) -> None:
    """Refuses a sequence of this length unless so many bytes are free on each of the model's devices."""
    for device in adapter.devices:
        memory.require_room(n_bytes, f"a sequence of {length:,} tokens in {adapter.name}", device)


def bytes_per_number(adapter: Adapter) -> int:
    """The size of an intermediate number. A model in 16 bits computes its norms and softmaxes in float32."""
    return max(4, adapter.dtype.itemsize)


def activation_bytes(adapter: Adapter, sites: Iterable[Site], length: int) -> int:
    """The size of one sequence's activations at these sites. A site is a hook point's name and its layer."""
    numbers_per_token = 0
    for name, layer_index in sites:
        layer = adapter.layers[layer_index]
        if name == "pattern":
            numbers_per_token += layer.n_heads * length
        else:
            layout = layer.layouts[name]  # `width` is d_head, or d_model at a site without heads (`n_heads` is 0).
            numbers_per_token += max(1, layout.n_heads) * layout.width
    return length * numbers_per_token * adapter.dtype.itemsize


def kv_cache_bytes(adapter: Adapter, length: int) -> int:
    return activation_bytes(adapter, adapter.sites("k", "v"), length)


def logits_bytes(adapter: Adapter, n_positions: int) -> int:
    return n_positions * adapter.d_vocab * bytes_per_number(adapter)


def run_bytes(adapter: Adapter, length: int, n_queries: int | None = None) -> int:
    """The peak bytes inside a block for one sequence. With `n_queries`, only so many tokens run, on cached keys."""
    config = adapter.config
    n_queries = n_queries or length
    numbers_per_query = (
        _MLP_COPIES * _widest_mlp(adapter)
        + _STREAM_COPIES * max(adapter.d_model, _widest_attention(adapter))
        + (_PATTERN_COPIES * adapter.n_heads + _MASK_COPIES) * length
    )
    # A Mamba or linear-attention layer keeps a fixed amount of scratch memory for each chunk of its input.
    # Every layer's `scratch_bytes` holds that amount, which is 0 in a model without such layers.
    chunk_size = config.get("mamba_chunk_size") or config.get("chunk_size") or _LINEAR_ATTENTION_CHUNK
    scratch_bytes = _PATTERN_COPIES * ceil(n_queries / chunk_size) * adapter.layers[0].scratch_bytes
    return n_queries * numbers_per_query * bytes_per_number(adapter) + scratch_bytes


def _widest_attention(adapter: Adapter) -> int:
    """The most numbers per token in the queries, keys, values or outputs of all heads of a layer."""
    head_widths = [layout.width for layer in adapter.layers for layout in layer.layouts.values() if layout.n_heads]
    return adapter.n_heads * max(head_widths)


def _widest_mlp(adapter: Adapter) -> int:
    """The most numbers per token in a linear layer's output, or in all the experts that a token is routed to."""
    config = adapter.config
    expert_width = int(np.max(config.get("moe_intermediate_size") or config.get("intermediate_size") or 0))
    experts_per_token = config.get("num_experts_per_tok") or 0
    return max(
        experts_per_token * (expert_width + adapter.d_model), *(layer.widest_linear_output for layer in adapter.layers)
    )
