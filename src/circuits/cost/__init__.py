"""FLOPs and memory of attention, as exact integers. Nothing here imports torch."""

from circuits.cost.architecture import from_sizes
from circuits.cost.formulas import (
    activation_bytes,
    attention_flops,
    attention_pair_count,
    core_flops,
    kv_cache_size_mb,
    score_bytes,
)
from circuits.cost.table import estimate

__all__ = [
    "activation_bytes",
    "attention_flops",
    "attention_pair_count",
    "core_flops",
    "estimate",
    "from_sizes",
    "kv_cache_size_mb",
    "score_bytes",
]
