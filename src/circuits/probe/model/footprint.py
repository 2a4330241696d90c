"""What runs of a model take in memory, and how many examples may run at once."""

from collections.abc import Iterable

from circuits import memory
from circuits.errors import require_count
from circuits.probe.model.wiring import HEAD_SITES, Site, Wiring

CPU_BUDGET = 256 * 10**6  # Larger batches are no faster on a CPU.
_SHARE_OF_FREE = 0.5
_PATTERN_COPIES = 4  # Scores, masked scores, the softmax, and what is made of it.


def budget(wiring: Wiring, memory_mb: int | None = None) -> int:
    """The bytes of activations to hold at once."""
    most = int(_SHARE_OF_FREE * memory.free_bytes(wiring.device))
    if memory_mb is not None:
        return min(most, require_count("the memory budget in MB", memory_mb) * 10**6)
    return min(most, CPU_BUDGET) if wiring.device.type == "cpu" else most


def site_bytes(wiring: Wiring, site: Site, length: int) -> int:
    """One example's activations at a site."""
    if site[0] == "pattern":
        return wiring.n_heads * length**2 * wiring.dtype.itemsize
    heads = wiring.n_groups if site[0] in ("k", "v") else wiring.n_heads
    return length * (heads * wiring.d_head if site[0] in HEAD_SITES else wiring.d_model) * wiring.dtype.itemsize


def run_bytes(wiring: Wiring, length: int, queries: int | None = None) -> int:
    """The most that one example holds inside a block, when all its tokens run or only its last `queries`."""
    width = max(wiring.d_model, wiring.n_heads * wiring.d_head)
    numbers = 3 * wiring.d_mlp + 10 * width + (_PATTERN_COPIES * wiring.n_heads + 2) * length  # 2 are masks.
    return (queries or length) * numbers * max(4, wiring.dtype.itemsize)


def recording_bytes(wiring: Wiring, sites: Iterable[Site], length: int) -> int:
    """One example's run, and what is kept of it."""
    return run_bytes(wiring, length) + sum(site_bytes(wiring, site, length) for site in sites)


def logits_bytes(wiring: Wiring, positions: int) -> int:
    return positions * wiring.d_vocab * max(4, wiring.dtype.itemsize)


def require_room(wiring: Wiring, need: int, length: int) -> None:
    memory.require_room(need, f"a sequence of {length:,} tokens in {wiring.name}", wiring.device)
