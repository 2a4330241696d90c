"""What runs of a model take in memory, and how many examples may run at once."""

from collections.abc import Iterable

import numpy as np

from circuits import memory
from circuits.errors import require_count
from circuits.probe.model.bridge.adapter import Adapter, Site

CPU_BUDGET = 256 * 10**6  # Larger batches are no faster on a CPU.
_SHARE_OF_FREE = 0.5
_MIXER_CHUNK = 64  # Linear attention works through its input in such chunks, unless the config says otherwise.
_PATTERN_COPIES = 4  # Scores, masked scores, the softmax, and what is made of it.


def budget(adapter: Adapter, memory_mb: int | None = None) -> int:
    """The bytes of activations to hold at once."""
    most = int(_SHARE_OF_FREE * min(map(memory.free_bytes, adapter.devices)))
    if memory_mb is not None:
        return min(most, require_count("the memory budget in MB", memory_mb) * 10**6)
    return min(most, CPU_BUDGET) if adapter.device.type == "cpu" else most


def site_bytes(adapter: Adapter, site: Site, length: int) -> int:
    """One example's activations at a site."""
    layer = adapter.layers[site[1]]
    point = layer.layouts[site[0]]
    each = layer.heads * length if site[0] == "pattern" else max(1, point.count) * point.width
    return length * each * adapter.dtype.itemsize


def run_bytes(adapter: Adapter, length: int, queries: int | None = None) -> int:
    """The most that one example holds inside a block, when all its tokens run or only its last `queries`."""
    config, queries = adapter.config, queries or length
    heads = max(
        adapter.n_heads * point.width for layer in adapter.layers for point in layer.layouts.values() if point.count
    )
    expert = config.get("moe_intermediate_size") or config.get("intermediate_size") or 0
    experts = (config.get("num_experts_per_tok") or 0) * (int(np.max(expert)) + adapter.d_model)
    widest = max(experts, *(layer.widest for layer in adapter.layers))
    numbers = (
        3 * widest + 10 * max(adapter.d_model, heads) + (_PATTERN_COPIES * adapter.n_heads + 2) * length
    )  # 2 are masks.
    chunks = -(-queries // (config.get("mamba_chunk_size") or config.get("chunk_size") or _MIXER_CHUNK))
    return queries * numbers * max(4, adapter.dtype.itemsize) + _PATTERN_COPIES * chunks * adapter.layers[0].scratch


def recording_bytes(adapter: Adapter, sites: Iterable[Site], length: int) -> int:
    """One example's run, and what is kept of it."""
    return run_bytes(adapter, length) + sum(site_bytes(adapter, site, length) for site in sites)


def logits_bytes(adapter: Adapter, positions: int) -> int:
    return positions * adapter.d_vocab * max(4, adapter.dtype.itemsize)


def require_room(adapter: Adapter, need: int, length: int) -> None:
    for device in adapter.devices:
        memory.require_room(need, f"a sequence of {length:,} tokens in {adapter.name}", device)
