"""Long sequences in memory that is linear in their length: chunks of queries, through the KV cache."""

from collections.abc import Iterator
from typing import Any

import psutil
import torch
from transformers import DynamicCache

from circuits.cost.formulas import kv_cache_bytes, score_bytes
from circuits.errors import require
from circuits.probe.model.wiring import Wiring

CHUNK = 256
BATCH_TOKENS = 1024
# The C allocator maps every block of over 32 MB afresh, so late chunks shrink to keep their patterns under that.
_REUSED_NUMBERS = 6_000_000
_PATTERN_COPIES = 5  # Scores, masked scores, the softmax, and what is reduced from it.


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


def free_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available


def require_room(wiring: Wiring, length: int, extra_bytes: int = 0, whole: bool = False) -> None:
    """Refuses, before any is taken, a sequence that needs more memory than is free."""
    width = wiring.dtype.itemsize
    queries = min(length, CHUNK) if wiring.can_chunk(length) and not whole else length
    cache = kv_cache_bytes(length, wiring.n_layers, wiring.n_groups, wiring.d_head, width)
    patterns = _PATTERN_COPIES * score_bytes(length, wiring.n_heads, 4, queries=queries)
    need, free = cache + patterns + extra_bytes, free_bytes(wiring.device)
    require(
        need <= free,
        f"{length:,} tokens need about {need / 1e9:.2f} GB ({cache / 1e9:.2f} for keys and values, "
        f"{patterns / 1e9:.2f} for attention), and {free / 1e9:.2f} GB is free",
    )
