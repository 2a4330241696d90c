"""What runs of a model take in memory, and how many examples may run at once."""

from collections.abc import Iterable

import numpy as np

from circuits import memory
from circuits.errors import require_count
from circuits.probe.model.wiring import Site, Wiring

CPU_BUDGET = 256 * 10**6  # Larger batches are no faster on a CPU.
_SHARE_OF_FREE = 0.5
_MIXER_CHUNK = 64  # Linear attention works through its input in such chunks, unless the config says otherwise.
_PATTERN_COPIES = 4  # Scores, masked scores, the softmax, and what is made of it.


def budget(wiring: Wiring, memory_mb: int | None = None) -> int:
    """The bytes of activations to hold at once."""
    most = int(_SHARE_OF_FREE * min(map(memory.free_bytes, wiring.devices)))
    if memory_mb is not None:
        return min(most, require_count("the memory budget in MB", memory_mb) * 10**6)
    return min(most, CPU_BUDGET) if wiring.device.type == "cpu" else most


def site_bytes(wiring: Wiring, site: Site, length: int) -> int:
    """One example's activations at a site."""
    layer = wiring.layers[site[1]]
    point = layer.points[site[0]]
    each = layer.heads * length if site[0] == "pattern" else max(1, point.count) * point.width
    return length * each * wiring.dtype.itemsize


def run_bytes(wiring: Wiring, length: int, queries: int | None = None) -> int:
    """The most that one example holds inside a block, when all its tokens run or only its last `queries`."""
    config, queries = wiring.config, queries or length
    heads = max(
        wiring.n_heads * point.width for layer in wiring.layers for point in layer.points.values() if point.count
    )
    expert = config.get("moe_intermediate_size") or config.get("intermediate_size") or 0
    experts = (config.get("num_experts_per_tok") or 0) * (int(np.max(expert)) + wiring.d_model)
    widest = max(experts, *(layer.widest for layer in wiring.layers))
    numbers = (
        3 * widest + 10 * max(wiring.d_model, heads) + (_PATTERN_COPIES * wiring.n_heads + 2) * length
    )  # 2 are masks.
    chunks = -(-queries // (config.get("mamba_chunk_size") or config.get("chunk_size") or _MIXER_CHUNK))
    return queries * numbers * max(4, wiring.dtype.itemsize) + _PATTERN_COPIES * chunks * wiring.layers[0].scratch


def recording_bytes(wiring: Wiring, sites: Iterable[Site], length: int) -> int:
    """One example's run, and what is kept of it."""
    return run_bytes(wiring, length) + sum(site_bytes(wiring, site, length) for site in sites)


def logits_bytes(wiring: Wiring, positions: int) -> int:
    return positions * wiring.d_vocab * max(4, wiring.dtype.itemsize)


def require_room(wiring: Wiring, need: int, length: int) -> None:
    for device in wiring.devices:
        memory.require_room(need, f"a sequence of {length:,} tokens in {wiring.name}", device)
