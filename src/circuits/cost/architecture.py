"""The sizes of a transformer's layers, and the FLOPs and cache size that follow from them at a context of T tokens.

A forward pass is counted in three parts: attention's projections, the MLPs, and attention's *core*, which is the
scores QKᵀ and the weighted sum of the values. Each weight costs 2 FLOPs per token, and only the core grows with T².
A count of None means that it is not known.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from circuits.cost.attention_windows import AttentionWindow
from circuits.cost.formulas import attention_pair_count
from circuits.errors import require, require_count
from circuits.store.manifest import MAX_LAYERS, Sizes

LATENT_ATTENTION_NOTE = (
    "Latent attention: the cache is counted in its compressed layout (the latent and the rotary key), "
    "and the FLOPs with keys and values expanded."
)
EXPERTS_NOTE = "Mixture of experts: the router and the experts that a token is sent to are counted."
_MAX_CROSSOVER = 2**60  # Tokens. A core that is still the cheaper part at this length is taken to stay so.


@dataclass(frozen=True)
class Layer:
    """The sizes that decide one layer's cost. None stands for a size that is not known.

    Attributes:
        attention_weights: The number of weights in its attention, or in whatever else mixes its positions.
        mlp_weights: The number of MLP weights that one token is multiplied by. Of a mixture of experts, these are
            the router and the experts that the token is sent to.
        n_heads: The number of query heads, which is 0 in a layer without attention.
        key_value_width: The width of one head's key and value together.
        cached_per_token: The numbers that each token adds to the KV cache.
        attention_window: The keys that a query sees: all earlier ones, a sliding window, or, if it is `chunked`, the
            earlier ones in the query's own chunk, where the sequence is cut into chunks of the window's size.
        state_size: The numbers that a convolution or a linear recurrence keeps, however long the context.
    """

    attention_weights: int | None
    mlp_weights: int | None
    n_heads: int
    key_value_width: int
    cached_per_token: int
    attention_window: AttentionWindow = field(default_factory=AttentionWindow)
    state_size: int | None = 0

    @property
    def window_size(self) -> int | None:
        """The most keys that a query sees, or None without a window."""
        return self.attention_window.window

    def pair_count(self, T: int, causal: bool) -> int:
        """Count the query-key pairs of one head.

        A layer with a sliding window or chunks ignores `causal`, since both are defined only under the causal mask.
        """
        if self.attention_window.chunked and self.window_size is not None:
            n_chunks, remainder = divmod(T, self.window_size)
            pairs_per_chunk = attention_pair_count(self.window_size, causal=True)
            return n_chunks * pairs_per_chunk + attention_pair_count(remainder, causal=True)
        return attention_pair_count(T, causal=causal, window=self.window_size)

    def cache_size(self, T: int) -> int:
        """Count the numbers in this layer's KV cache, which keeps no more tokens than its window."""
        n_tokens = T if self.window_size is None else min(T, self.window_size)
        return self.cached_per_token * n_tokens


@dataclass(frozen=True)
class Architecture:
    """The sizes of a model's layers, without its embedding and unembedding.

    Attributes:
        width: The width of the residual stream, d_model.
        context: The model's own context length, if it is known.
        notes: Sentences for the user on how this model is counted.
        sparse: Whether each query picks its keys, as in DeepSeek Sparse Attention. The core's cost is then not known.
    """

    name: str
    width: int
    layers: tuple[Layer, ...]
    context: int | None = None
    notes: tuple[str, ...] = ()
    sparse: bool = False

    @property
    def heads(self) -> int:
        """The largest number of heads in a layer."""
        return max(layer.n_heads for layer in self.layers)

    @property
    def is_classic(self) -> bool:
        """Whether every layer has plain multi-head attention, no window, and an MLP of 4 times the width."""
        return all(
            layer.attention_weights == 4 * self.width**2
            and layer.mlp_weights == 8 * self.width**2
            and layer.cached_per_token == 2 * self.width
            and layer.window_size is None
            for layer in self.layers
        )

    def projection_flops(self, T: int) -> int | None:
        return sum_if_known((layer.attention_weights for layer in self.layers), times=2 * T)

    def mlp_flops(self, T: int) -> int | None:
        return sum_if_known((layer.mlp_weights for layer in self.layers), times=2 * T)

    def core_flops(self, T: int, causal: bool) -> int | None:
        if self.sparse:
            return None
        return sum(2 * layer.n_heads * layer.key_value_width * layer.pair_count(T, causal) for layer in self.layers)

    def cache_size(self, T: int) -> int:
        """Count the numbers in the KV cache."""
        return sum(layer.cache_size(T) for layer in self.layers)

    def crossover(self, causal: bool) -> int | None:
        """Find, by bisection, the first length at which the core costs as much as the projections and MLPs together.

        It is None if windows keep the core cheaper at every length, or if one of the counts is not known.
        """

        def core_dominates(T: int) -> bool:
            core = self.core_flops(T, causal)
            rest = sum_if_known([self.projection_flops(T), self.mlp_flops(T)])
            return core is not None and rest is not None and core >= rest

        if not core_dominates(_MAX_CROSSOVER):
            return None
        low, high = 0, _MAX_CROSSOVER
        while high - low > 1:
            middle = (low + high) // 2
            if core_dominates(middle):
                high = middle
            else:
                low = middle
        return high


def sum_if_known(counts: Iterable[int | None], times: int = 1) -> int | None:
    """Return `times` the sum of the counts, or None if any of them is None."""
    total = 0
    for count in counts:
        if count is None:
            return None
        total += count
    return times * total


def require_equal_groups(n_heads: int, n_kv_heads: int) -> None:
    """Refuse query heads that cannot be shared out equally among the key-value heads."""
    require(n_heads % n_kv_heads == 0, f"{n_heads} heads do not divide into groups over {n_kv_heads} key-value heads")


def grouped_attention_weights(width: int, n_heads: int, n_kv_heads: int, key_value_width: int) -> int:
    """Count the weights of grouped-query attention, for a key and a value that are `key_value_width` wide together.

    W_Q and W_O together hold `width * key_value_width` weights for each query head. W_K and W_V together hold as many
    for each key-value head.
    """
    require_equal_groups(n_heads, n_kv_heads)
    return width * key_value_width * (n_heads + n_kv_heads)


def default_head_dim(width: int, n_heads: int) -> int:
    require(width % n_heads == 0, f"a width of {width} does not divide into {n_heads} heads: give the head width")
    return width // n_heads


def mlp_weight_count(width: int, mlp_width: int, *, gated: bool) -> int:
    """Count the weights of W_in and W_out, and of W_gate if the MLP is gated."""
    n_matrices = 3 if gated else 2
    return n_matrices * width * mlp_width


def from_sizes(
    *,
    layers: int,
    width: int,
    heads: int,
    kv_heads: int | None = None,
    head_dim: int | None = None,
    mlp_width: int | None = None,
    gated: bool = False,
    window: int | None = None,
    name: str = "the given sizes",
    context: int | None = None,
) -> Architecture:
    """Describe a model of equal layers by its sizes, for `estimate`.

    Args:
        layers: The number of layers.
        width: The width of the residual stream, d_model.
        heads: The number of query heads in a layer.
        kv_heads: The number of key-value heads. By default each head has its own keys and values.
        head_dim: The width of a head. By default it is `width / heads`.
        mlp_width: The number of neurons in an MLP. By default it is 4 times the width.
        gated: Whether the MLP has a third matrix for a gate, as in Llama. Then `mlp_width` must be given.
        window: The size of a sliding attention window.
        name: What the result calls the model.
        context: The model's context length, which `estimate` uses by default.

    Returns:
        An `Architecture`, which `estimate` takes in place of a model's name.

    Caveats:
        The window holds in every layer. For layers that differ, experts or latent attention, give `estimate` a config.

    Example:
        >>> import circuits
        >>> gpt2 = circuits.cost.from_sizes(layers=12, width=768, heads=12)
        >>> circuits.cost.estimate(gpt2, 1024).crossover_tokens
        9215
    """
    layers = require_count("layers", layers, low=1, high=MAX_LAYERS)
    width = require_count("width", width)
    heads = require_count("heads", heads)
    kv_heads = _optional_count("kv_heads", kv_heads)
    head_dim = _optional_count("head_dim", head_dim)
    mlp_width = _optional_count("mlp_width", mlp_width)
    window = _optional_count("window", window)
    context = _optional_count("context", context)
    if mlp_width is None:
        require(not gated, "a gated MLP has no usual width: give it")
        mlp_width = 4 * width
    if kv_heads is None:
        kv_heads = heads
    if head_dim is None:
        head_dim = default_head_dim(width, heads)

    key_value_width = 2 * head_dim
    layer = Layer(
        attention_weights=grouped_attention_weights(width, heads, kv_heads, key_value_width),
        mlp_weights=mlp_weight_count(width, mlp_width, gated=gated),
        n_heads=heads,
        key_value_width=key_value_width,
        cached_per_token=kv_heads * key_value_width,
        attention_window=AttentionWindow(window),
    )
    return Architecture(name, width, (layer,) * layers, context)


def _optional_count(name: str, value: int | None) -> int | None:
    return None if value is None else require_count(name, value)


def attention_only(sizes: Sizes, name: str) -> Architecture:
    """Describe a model that was hand-built or trained by this package. Any MLPs that it has are not counted."""
    key_value_width = 2 * sizes.d_head
    layer = Layer(
        attention_weights=grouped_attention_weights(
            sizes.d_model, sizes.n_heads, n_kv_heads=sizes.n_heads, key_value_width=key_value_width
        ),
        mlp_weights=0,
        n_heads=sizes.n_heads,
        key_value_width=key_value_width,
        cached_per_token=sizes.n_heads * key_value_width,
    )
    return Architecture(name, width=sizes.d_model, layers=(layer,) * sizes.n_layers, context=sizes.n_ctx)


# The models whose cost needs no config file.
PRESETS = {
    "toy": attention_only(Sizes(n_layers=2, n_heads=1, d_model=192, d_head=64, d_vocab=64, n_ctx=64), "toy"),
    "gpt3": from_sizes(layers=96, width=12288, heads=96, name="gpt3", context=2048),
    "llama3-8b": from_sizes(
        layers=32, width=4096, heads=32, kv_heads=8, mlp_width=14336, gated=True, name="llama3-8b", context=8192
    ),
}
