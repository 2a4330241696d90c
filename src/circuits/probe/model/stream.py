"""Long sequences in memory that is linear in their length: chunks of queries, through the KV cache."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from jaxtyping import Int
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from circuits import memory
from circuits.probe.model import callers, footprint, trials
from circuits.probe.model.wiring import Wiring

CHUNK = 256
BATCH_TOKENS = 1024
_PADDING, _PADDING_SHARE = 8, 1 / 3  # A row is padded by at most this many tokens, or this share of its batch's length.
# The C allocator maps every block of over 32 MB afresh, so late chunks shrink to keep their patterns under that.
_REUSED_NUMBERS = 6_000_000


def chunks(wiring: Wiring, length: int, size: int = CHUNK) -> Iterator[tuple[slice, Any]]:
    """The positions of each chunk, and the cache to run it with. A model that cannot be chunked runs whole."""
    if length <= size or not can_chunk(wiring, length):
        yield slice(0, length), None
        return
    cache = _empty_cache(wiring)
    start = 0
    while start < length:
        small = max(CHUNK // 4, _REUSED_NUMBERS // (wiring.n_heads * (start + size)))
        stop = min(length, start + (min(size, small) if wiring.device.type == "cpu" else size))
        yield slice(start, stop), cache
        start = stop


def can_chunk(wiring: Wiring, length: int) -> bool:
    """Whether a sequence of this length can run in chunks. If not, the result's provenance will say why."""
    if trials.hooks_edit(wiring):
        reason = "a hook edits the model's activations, and may count positions"
    elif wiring.rope_switch and length > wiring.rope_switch:
        reason = "LongRoPE would leave the cached keys on other frequencies"
    elif not wiring.config:
        reason = "the model has no KV cache"
    elif not _cache_holds(wiring):
        reason = "a trial of chunks did not give the numbers of a whole run"
    else:
        return True
    wiring.slow_paths.add(f"Long sequences ran whole, in memory that grows with the square of their length: {reason}.")
    return False


@trials.remembered
@trials.false_if_the_model_raises
def _cache_holds(wiring: Wiring) -> bool:
    """Whether chunks give a whole run's numbers. Some recurrent layers take only one token at a time."""
    tokens = trials.sample_tokens(wiring)
    cache, keys = _empty_cache(wiring), []
    hooks = [(site, lambda pattern: keys.append(pattern.shape[-1])) for site in wiring.everywhere("pattern")]
    with callers.suspended(wiring.bridge):
        parts = [wiring.final_stream(part, hooks, cache=cache) for part in tokens.split(3, dim=1)]
        whole = wiring.final_stream(tokens)
    return set(keys[-len(hooks) :]) == {tokens.shape[1]} and trials.agree(wiring, whole, torch.cat(parts, dim=1))


def _empty_cache(wiring: Wiring) -> Any:
    """It keeps every key, so that windows do not shift the key axis."""
    if not any(layer.mixes for layer in wiring.layers):
        return DynamicCache()
    cache = DynamicCache(config=wiring.bridge.original_model.config)
    cache.layers = [DynamicLayer() if type(layer) is DynamicSlidingWindowLayer else layer for layer in cache.layers]
    return cache


def by_length(
    wiring: Wiring, lengths: Int[np.ndarray, "example"], most: Callable[[int], int], mixed: bool = False
) -> Iterator[Int[np.ndarray, "index"]]:
    """Yields batches of like length, the longest first, of at most `most(length)` examples in their own order.

    No row is padded where that would change its numbers. If `mixed`, examples of like length are dealt out in turn,
    so that each of their batches is a fair sample.
    """
    left = np.argsort(-lengths, kind="stable")
    while len(left):
        longest = int(lengths[left[0]])
        alike = int((lengths[left] >= _shortest_beside(wiring, longest)).sum())
        count = -(-alike // memory.batch_size(min(alike, most(longest))))
        dealt = [left[first:alike:count] for first in range(count)] if mixed else np.array_split(left[:alike], count)
        yield from map(np.sort, dealt)
        left = left[alike:]


def _shortest_beside(wiring: Wiring, longest: int) -> float:
    """The length of the shortest row that may be padded to `longest`."""
    if not trials.causal(wiring):
        return longest
    shortest = longest - max(_PADDING, _PADDING_SHARE * longest)
    if wiring.rope_switch and longest > wiring.rope_switch:
        return max(shortest, wiring.rope_switch + 1)
    return shortest


def batches(wiring: Wiring, lengths: Int[np.ndarray, "example"]) -> Iterator[Int[np.ndarray, "index"]]:
    """Yields batches of about `BATCH_TOKENS` tokens."""
    return by_length(wiring, lengths, lambda length: BATCH_TOKENS // length)


def require_room(wiring: Wiring, length: int, per_pair: int = 0, extra: int = 0) -> None:
    """For a batch of such sequences, with `per_pair` more bytes for each query and key, and `extra` for each."""
    if trials.hooks_edit(wiring):
        trials.cover(wiring, length)
    queries = min(length, CHUNK) if length > CHUNK and can_chunk(wiring, length) else length
    cache = sum(footprint.site_bytes(wiring, site, length) for site in wiring.everywhere("k", "v"))
    each = cache + footprint.run_bytes(wiring, length, queries) + per_pair * queries * length + extra
    footprint.require_room(wiring, each * max(1, BATCH_TOKENS // length), length)
