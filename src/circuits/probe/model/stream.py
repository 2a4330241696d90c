"""Long sequences in memory that is linear in their length: chunks of queries, through the KV cache."""

from collections.abc import Iterator
from typing import Any

from transformers import DynamicCache

from circuits.probe.model import footprint
from circuits.probe.model.wiring import Wiring

CHUNK = 256
BATCH_TOKENS = 1024
# The C allocator maps every block of over 32 MB afresh, so late chunks shrink to keep their patterns under that.
_REUSED_NUMBERS = 6_000_000


def chunks(wiring: Wiring, length: int, size: int = CHUNK) -> Iterator[tuple[slice, Any]]:
    """The positions of each chunk, and the cache to run it with. A model that cannot be chunked runs whole."""
    if length <= size or not wiring.can_chunk(length):
        yield slice(0, length), None
        return
    cache = DynamicCache()  # Without the config it keeps every key, so windows do not shift the key axis.
    start = 0
    while start < length:
        small = max(CHUNK // 4, _REUSED_NUMBERS // (wiring.n_heads * (start + size)))
        stop = min(length, start + (min(size, small) if wiring.device.type == "cpu" else size))
        yield slice(start, stop), cache
        start = stop


def batches(count: int, length: int) -> list[slice]:
    size = max(1, BATCH_TOKENS // length)
    return [slice(start, start + size) for start in range(0, count, size)]


def require_room(wiring: Wiring, length: int, per_pair: int = 0, extra: int = 0) -> None:
    """For a batch of such sequences, with `per_pair` more bytes for each query and key, and `extra` for each."""
    queries = min(length, CHUNK) if wiring.can_chunk(length) else length
    cache = sum(footprint.site_bytes(wiring, site, length) for site in wiring.everywhere("k", "v"))
    each = cache + footprint.run_bytes(wiring, length, queries) + per_pair * queries * length + extra
    footprint.require_room(wiring, each * max(1, BATCH_TOKENS // length), length)
