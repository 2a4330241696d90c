"""Splits a long sequence into chunks that run one after another through the model's KV cache.

A chunk's attention pattern is [chunk length, keys so far], so memory grows linearly with the sequence and not with its
square. This is chunked prefill, and it gives the activations of one whole run. That is checked once for each model, and
a model that fails the check runs whole.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from circuits.probe.model.bridge import capabilities
from circuits.probe.model.bridge.adapter import Adapter
from circuits.probe.model.pytorch import user_hooks

CHUNK_LENGTH = 256  # Tokens.
# On a CPU, late chunks shrink to keep a sequence's pattern under so many numbers. The C allocator maps every block
# of over 32 MB afresh, which is slow.
_MAX_PATTERN_NUMBERS = 6_000_000
_MIN_CHUNK_LENGTH = 64


@dataclass(frozen=True)
class Chunk:
    """Some consecutive positions, and the cache of the keys and values before them. A whole sequence has no cache."""

    positions: slice
    cache: Any = None


def chunks(adapter: Adapter, length: int, chunk_length: int | None = None) -> Iterator[Chunk]:
    """Yields the chunks of a sequence, which must be run in this order. If it cannot be split, there is only one."""
    chunk_length = chunk_length or CHUNK_LENGTH
    if length <= chunk_length or not can_chunk(adapter, length):
        yield Chunk(slice(0, length))
        return
    cache = _empty_cache(adapter)
    start = 0
    while start < length:
        n_queries = chunk_length
        if adapter.device.type == "cpu":
            fitting = _MAX_PATTERN_NUMBERS // (adapter.n_heads * (start + chunk_length))
            n_queries = min(chunk_length, max(_MIN_CHUNK_LENGTH, fitting))
        stop = min(length, start + n_queries)
        yield Chunk(slice(start, stop), cache)
        start = stop


def longest_chunk(adapter: Adapter, length: int) -> int:
    """How many tokens of a sequence run at once: a chunk's, or all of them if the model must run whole."""
    if length > CHUNK_LENGTH and can_chunk(adapter, length):
        return CHUNK_LENGTH
    return length


def can_chunk(adapter: Adapter, length: int) -> bool:
    """Whether a sequence of this length can run in chunks. If not, the result's provenance will say why."""
    if capabilities.user_hooks_edit(adapter):
        reason = "a hook edits the model's activations, and may count positions"
    elif adapter.longrope_switch_length and length > adapter.longrope_switch_length:
        reason = "LongRoPE would leave the cached keys on other frequencies"
    elif not adapter.config:  # The model is not from transformers: it was built by hand, or trained here.
        reason = "the model has no KV cache"
    elif not _chunks_match_whole_run(adapter):
        reason = "a check of chunks did not give the numbers of a whole run"
    else:
        return True
    # `slow_paths` collects a sentence for each optimisation that could not be used. Results record them.
    adapter.slow_paths.add(f"Long sequences ran whole, in memory that grows with the square of their length: {reason}.")
    return False


@capabilities.once_per_model
@capabilities.false_if_the_model_raises
def _chunks_match_whole_run(adapter: Adapter) -> bool:
    """Runs a short sequence in chunks and whole. Recurrent layers that continue only one token at a time fail this."""
    tokens = capabilities.sample_tokens(adapter)
    cache = _empty_cache(adapter)
    n_keys_seen: list[int] = []
    hooks = [(site, lambda pattern: n_keys_seen.append(pattern.shape[-1])) for site in adapter.sites("pattern")]
    with user_hooks.suspended(adapter.bridge):
        chunked = [adapter.final_stream(chunk, hooks, cache=cache) for chunk in tokens.split(3, dim=1)]
        whole = adapter.final_stream(tokens)
    last_chunk_saw_every_key = set(n_keys_seen[-len(hooks) :]) == {tokens.shape[1]}
    return last_chunk_saw_every_key and capabilities.outputs_agree(adapter, whole, torch.cat(chunked, dim=1))


def _empty_cache(adapter: Adapter) -> Any:
    """A cache that keeps every key, also under a sliding window, so that a pattern's key axis starts at position 0."""
    if not any(layer.mixes_positions for layer in adapter.layers):  # No recurrent or convolutional layers.
        return DynamicCache()
    # A hybrid model needs the cache layers for its recurrent states, which only its config tells.
    cache = DynamicCache(config=adapter.bridge.original_model.config)
    cache.layers = [DynamicLayer() if type(layer) is DynamicSlidingWindowLayer else layer for layer in cache.layers]
    return cache
