"""FLOPs and bytes of attention, as exact integers. A product of m x k by k x n counts 2mkn FLOPs."""

from circuits.errors import require, require_count


def _counts(**values: int) -> list[int]:
    return [require_count(name, value, low=0 if name in ("T", "seq_len") else 1) for name, value in values.items()]


def attention_pair_count(seq_len: int, *, causal: bool = False, window: int | None = None) -> int:
    """Query-key pairs of one head: T², or T(T+1)/2 when causal. A window counts the query itself, and is causal."""
    (length,) = _counts(seq_len=seq_len)
    if window is None and not causal:
        return length**2
    seen = length if window is None else min(length, *_counts(window=window))
    return seen * (seen + 1) // 2 + (length - seen) * seen


def core_flops(T: int, d: int, *, causal: bool = False, window: int | None = None) -> int:
    """QKᵀ and the weighted sum of values, for heads of total width d: 4T²d, or 2T(T+1)d when causal."""
    T, d = _counts(T=T, d=d)
    return 4 * d * attention_pair_count(T, causal=causal, window=window)


def attention_flops(T: int, d: int, h: int, causal: bool = False) -> int:
    """One attention layer of width d on T tokens: 8Td² in projections, plus its core.

    The number of heads h only divides the width, so it does not change the count.
    """
    T, d, h = _counts(T=T, d=d, h=h)
    require(d % h == 0, f"a width of {d} does not divide into {h} heads")
    return 8 * T * d**2 + core_flops(T, d, causal=causal)


def score_bytes(T: int, h: int, bytes_per_val: int = 2, *, queries: int | None = None) -> int:
    """One layer's score matrices, hT² numbers; or only some `queries` rows of each."""
    T, h, bytes_per_val = _counts(T=T, h=h, bytes_per_val=bytes_per_val)
    return h * T * (T if queries is None else require_count("queries", queries, 0)) * bytes_per_val


def tiled_bytes(T: int, h: int) -> int:
    """What a tiled kernel keeps in place of the scores: one float32 log-sum-exp per head and query."""
    T, h = _counts(T=T, h=h)
    return 4 * h * T


def activation_bytes(T: int, d: int, h: int, batch: int = 1) -> int:
    """What one classic layer stores for the backward pass in 16-bit training.

    This is sbh(34 + 5as/h) of Korthikanti et al. 2022, whose s, h and a are T, d and h here.
    """
    T, d, h, batch = _counts(T=T, d=d, h=h, batch=batch)
    return T * batch * (34 * d + 5 * h * T)


def kv_cache_bytes(seq_len: int, num_layers: int, num_kv_heads: int, head_dim: int, bytes_per_val: int) -> int:
    length, layers, heads, width, size = _counts(
        seq_len=seq_len,
        num_layers=num_layers,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        bytes_per_val=bytes_per_val,
    )
    return 2 * length * layers * heads * width * size


def kv_cache_size_mb(
    seq_len: int, num_layers: int = 32, num_kv_heads: int = 8, head_dim: int = 128, bytes_per_val: int = 2
) -> float:
    """Keys and values of one sequence, in megabytes of 10⁶ bytes. The defaults are Llama 3 8B in bf16."""
    return kv_cache_bytes(seq_len, num_layers, num_kv_heads, head_dim, bytes_per_val) / 10**6
