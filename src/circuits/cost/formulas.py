"""Closed formulas for the FLOPs and bytes of attention, as exact integers.

T is the number of tokens, d the model's width (d_model) and h the number of heads. A product of an m × k by a k × n
matrix counts 2mkn FLOPs. Attention's *core* is the part that grows with T²: the scores QKᵀ and the weighted sum of
the values, without the projections.
"""

from circuits.errors import require, require_count


def attention_pair_count(seq_len: int, *, causal: bool = False, window: int | None = None) -> int:
    """Count the query-key pairs of one head: T² for T tokens, or T(T+1)/2 when causal.

    Args:
        seq_len: The number of tokens.
        causal: Whether a query sees only itself and earlier keys.
        window: The most keys that a query sees, itself included.

    Returns:
        The number of pairs.

    Caveats:
        A window is always causal, whatever `causal` says.

    Example:
        >>> from circuits.cost import attention_pair_count
        >>> attention_pair_count(4), attention_pair_count(4, causal=True), attention_pair_count(4, window=2)
        (16, 10, 7)
    """
    seq_len = require_count("seq_len", seq_len, low=0)
    if window is None and not causal:
        return seq_len**2
    max_keys = seq_len if window is None else min(seq_len, require_count("window", window))
    # The first queries see 1, 2, ..., max_keys keys, and every later one sees max_keys.
    return max_keys * (max_keys + 1) // 2 + (seq_len - max_keys) * max_keys


def core_flops(T: int, d: int, *, causal: bool = False, window: int | None = None) -> int:
    """Count the FLOPs of one layer's scores QKᵀ and weighted sum of values: 4T²d, or 2T(T+1)d when causal.

    Args:
        T: The number of tokens.
        d: The total width of the heads, n_heads × d_head.
        causal: Whether a query sees only itself and earlier keys.
        window: The most keys that a query sees, itself included. A window is always causal.

    Returns:
        The FLOPs of a forward pass on one sequence, with a multiplication and an addition counted as two.

    Caveats:
        The softmax is not counted. A naive kernel computes the masked pairs too, and so pays the count without a mask.

    Example:
        >>> from circuits.cost import core_flops
        >>> core_flops(10, 64), core_flops(10, 64, causal=True)
        (25600, 14080)
    """
    T = require_count("T", T, low=0)
    d = require_count("d", d)
    return 4 * d * attention_pair_count(T, causal=causal, window=window)


def attention_flops(T: int, d: int, h: int, causal: bool = False) -> int:
    """Count the FLOPs of one attention layer: 8Td² in its four projections, plus `core_flops`.

    Args:
        T: The number of tokens.
        d: The model's width.
        h: The number of heads. It only divides the width, so it does not change the count.
        causal: Whether a query sees only itself and earlier keys.

    Returns:
        The FLOPs of a forward pass on one sequence, with a multiplication and an addition counted as two.

    Caveats:
        This is for plain multi-head attention. For grouped queries, windows or the MLP, use `estimate`.

    Example:
        >>> from circuits.cost import attention_flops
        >>> attention_flops(T=1024, d=768, h=12)
        8053063680
    """
    T = require_count("T", T, low=0)
    d = require_count("d", d)
    h = require_count("h", h)
    require(d % h == 0, f"a width of {d} does not divide into {h} heads")
    return 8 * T * d**2 + core_flops(T, d, causal=causal)


def score_bytes(T: int, h: int, bytes_per_val: int = 2, *, queries: int | None = None) -> int:
    """Count the bytes of one layer's attention scores: hT² numbers.

    Args:
        T: The number of tokens.
        h: The number of heads.
        bytes_per_val: The size of one number: 2 for 16 bits.
        queries: The number of rows of each head's matrix, if only some queries are scored at a time.

    Returns:
        The bytes for one sequence.

    Caveats:
        A tiled kernel such as FlashAttention never holds these matrices. Code that reads attention patterns does.

    Example:
        >>> from circuits.cost import score_bytes
        >>> score_bytes(8192, 32) / 2**30
        4.0
    """
    T = require_count("T", T, low=0)
    h = require_count("h", h)
    bytes_per_val = require_count("bytes_per_val", bytes_per_val)
    n_queries = T if queries is None else require_count("queries", queries, low=0)
    return h * T * n_queries * bytes_per_val


def tiled_bytes(T: int, h: int) -> int:
    """Count the bytes that FlashAttention keeps in place of the scores: a float32 log-sum-exp per head and query."""
    T = require_count("T", T, low=0)
    h = require_count("h", h)
    return 4 * h * T


def activation_bytes(T: int, d: int, h: int, batch: int = 1) -> int:
    """Count the bytes that one transformer layer stores for the backward pass in 16-bit training.

    This is sbh(34 + 5as/h) of Korthikanti et al. 2022, whose s, h and a are T, d and h here.

    Args:
        T: The number of tokens.
        d: The model's width.
        h: The number of heads.
        batch: The number of sequences.

    Returns:
        The bytes, without weights, gradients or the optimiser's state.

    Caveats:
        It holds only for the classic layer: plain multi-head attention that keeps its scores, an MLP of 4 times the
        width, dropout, and no recomputation.

    Example:
        >>> from circuits.cost import activation_bytes
        >>> activation_bytes(T=1024, d=768, h=12) / 2**20
        85.5
    """
    T = require_count("T", T, low=0)
    d = require_count("d", d)
    h = require_count("h", h)
    batch = require_count("batch", batch)
    return T * batch * (34 * d + 5 * h * T)


def kv_cache_size_mb(
    seq_len: int, num_layers: int = 32, num_kv_heads: int = 8, head_dim: int = 128, bytes_per_val: int = 2
) -> float:
    """Compute the size of one sequence's KV cache in megabytes. The defaults are those of Llama 3 8B in bf16.

    Args:
        seq_len: The number of tokens.
        num_layers: The number of layers.
        num_kv_heads: The number of key-value heads in a layer.
        head_dim: The width of one key, and of one value.
        bytes_per_val: The size of one number: 2 for 16 bits.

    Returns:
        The size of all keys and values.

    Caveats:
        A megabyte here is 10⁶ bytes, while `estimate` prints powers of 1,024. Every layer is taken to keep every
        token: for windows, latent attention or hybrids, use `estimate`.

    Example:
        >>> from circuits.cost import kv_cache_size_mb
        >>> kv_cache_size_mb(1000)
        131.072
    """
    seq_len = require_count("seq_len", seq_len, low=0)
    num_layers = require_count("num_layers", num_layers)
    num_kv_heads = require_count("num_kv_heads", num_kv_heads)
    head_dim = require_count("head_dim", head_dim)
    bytes_per_val = require_count("bytes_per_val", bytes_per_val)
    return 2 * seq_len * num_layers * num_kv_heads * head_dim * bytes_per_val / 10**6
