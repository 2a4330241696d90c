"""Long sequences in memory that is linear in their length: chunks of queries, through the KV cache."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from jaxtyping import Int
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from circuits.probe.model.bridge import capabilities
from circuits.probe.model.bridge.adapter import Adapter
from circuits.probe.model.pytorch import user_hooks
from circuits.probe.model.running import memory_estimates
from circuits.probe.model.running.batching import by_length

CHUNK = 256
BATCH_TOKENS = 1024
# The C allocator maps every block of over 32 MB afresh, so late chunks shrink to keep their patterns under that.
_REUSED_NUMBERS = 6_000_000


def chunks(adapter: Adapter, length: int, size: int = CHUNK) -> Iterator[tuple[slice, Any]]:
    """The positions of each chunk, and the cache to run it with. A model that cannot be chunked runs whole."""
    if length <= size or not can_chunk(adapter, length):
        yield slice(0, length), None
        return
    cache = _empty_cache(adapter)
    start = 0
    while start < length:
        small = max(CHUNK // 4, _REUSED_NUMBERS // (adapter.n_heads * (start + size)))
        stop = min(length, start + (min(size, small) if adapter.device.type == "cpu" else size))
        yield slice(start, stop), cache
        start = stop


def can_chunk(adapter: Adapter, length: int) -> bool:
    """Whether a sequence of this length can run in chunks. If not, the result's provenance will say why."""
    if capabilities.hooks_edit(adapter):
        reason = "a hook edits the model's activations, and may count positions"
    elif adapter.rope_switch and length > adapter.rope_switch:
        reason = "LongRoPE would leave the cached keys on other frequencies"
    elif not adapter.config:
        reason = "the model has no KV cache"
    elif not _cache_holds(adapter):
        reason = "a trial of chunks did not give the numbers of a whole run"
    else:
        return True
    adapter.slow_paths.add(f"Long sequences ran whole, in memory that grows with the square of their length: {reason}.")
    return False


@capabilities.once_per_model
@capabilities.false_if_the_model_raises
def _cache_holds(adapter: Adapter) -> bool:
    """Whether chunks give a whole run's numbers. Some recurrent layers take only one token at a time."""
    tokens = capabilities.sample_tokens(adapter)
    cache, keys = _empty_cache(adapter), []
    hooks = [(site, lambda pattern: keys.append(pattern.shape[-1])) for site in adapter.sites("pattern")]
    with user_hooks.suspended(adapter.bridge):
        parts = [adapter.final_stream(part, hooks, cache=cache) for part in tokens.split(3, dim=1)]
        whole = adapter.final_stream(tokens)
    return set(keys[-len(hooks) :]) == {tokens.shape[1]} and capabilities.outputs_agree(
        adapter, whole, torch.cat(parts, dim=1)
    )


def _empty_cache(adapter: Adapter) -> Any:
    """It keeps every key, so that windows do not shift the key axis."""
    if not any(layer.mixes_positions for layer in adapter.layers):
        return DynamicCache()
    cache = DynamicCache(config=adapter.bridge.original_model.config)
    cache.layers = [DynamicLayer() if type(layer) is DynamicSlidingWindowLayer else layer for layer in cache.layers]
    return cache


def batches(adapter: Adapter, lengths: Int[np.ndarray, "example"]) -> Iterator[Int[np.ndarray, "index"]]:
    """Yields batches of about `BATCH_TOKENS` tokens."""
    return by_length(adapter, lengths, lambda length: BATCH_TOKENS // length)


def require_room(adapter: Adapter, length: int, per_pair: int = 0, extra: int = 0) -> None:
    """For a batch of such sequences, with `per_pair` more bytes for each query and key, and `extra` for each."""
    if capabilities.hooks_edit(adapter):
        capabilities.extend_to_length(adapter, length)
    queries = min(length, CHUNK) if length > CHUNK and can_chunk(adapter, length) else length
    cache = sum(memory_estimates.site_bytes(adapter, site, length) for site in adapter.sites("k", "v"))
    each = cache + memory_estimates.run_bytes(adapter, length, queries) + per_pair * queries * length + extra
    memory_estimates.require_room(adapter, each * max(1, BATCH_TOKENS // length), length)
