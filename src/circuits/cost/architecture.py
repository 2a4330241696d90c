"""The sizes of a transformer's blocks, and the FLOPs and bytes that follow from them."""

from collections.abc import Iterable
from dataclasses import dataclass

from circuits.cost.attention_windows import AttentionWindow
from circuits.cost.formulas import attention_pair_count
from circuits.errors import require, require_count
from circuits.store.manifest import MAX_LAYERS, Sizes

LATENT = (
    "Latent attention: the cache is counted in its compressed layout (the latent and the rotary key), "
    "and the FLOPs with keys and values expanded."
)
EXPERTS = "Mixture of experts: the router and the experts that a token is sent to are counted."


@dataclass(frozen=True)
class Layer:
    """`weights` are those that one token is multiplied by: of a mixture, only the experts it is sent to.

    None stands for what is not known. A layer without attention has no heads.
    """

    attention_weights: int | None
    mlp_weights: int | None
    heads: int
    head_width: int  # Of a key and a value together.
    cached: int  # Numbers per token.
    sight: AttentionWindow = AttentionWindow()  # noqa: RUF009
    state: int | None = 0  # Numbers that a convolution or a linear recurrence keeps, however long the context.

    def pairs(self, T: int, causal: bool) -> int:
        """Query-key pairs of one head."""
        if self.sight.chunked and (size := self.sight.window):
            return T // size * attention_pair_count(size, causal=True) + attention_pair_count(T % size, causal=True)
        return attention_pair_count(T, causal=causal, window=self.sight.window)


@dataclass(frozen=True)
class Architecture:
    name: str
    width: int
    layers: tuple[Layer, ...]
    context: int | None = None
    notes: tuple[str, ...] = ()
    sparse: bool = False  # Each query picks its keys, at a cost that is not known.

    @property
    def heads(self) -> int:
        return max(layer.heads for layer in self.layers)

    @property
    def classic(self) -> bool:
        """Plain multi-head attention and an MLP of 4 times the width, in every layer."""
        kinds = {(one.attention_weights, one.mlp_weights, one.cached, one.sight) for one in self.layers}
        return kinds == {(4 * self.width**2, 8 * self.width**2, 2 * self.width, AttentionWindow())}

    def projection_flops(self, T: int) -> int | None:
        return total((layer.attention_weights for layer in self.layers), times=2 * T)

    def mlp_flops(self, T: int) -> int | None:
        return total((layer.mlp_weights for layer in self.layers), times=2 * T)

    def core_flops(self, T: int, causal: bool) -> int | None:
        return (
            None if self.sparse else sum(2 * one.heads * one.head_width * one.pairs(T, causal) for one in self.layers)
        )

    def cache_numbers(self, T: int) -> int:
        return sum(layer.cached * min(T, layer.sight.window or T) for layer in self.layers)

    def crossover(self, causal: bool) -> int | None:
        """The first length at which the core costs as much as all the rest; None if windows keep it below for good,
        or if either is not known."""

        def crossed(T: int) -> bool:
            core, rest = self.core_flops(T, causal), total([self.projection_flops(T), self.mlp_flops(T)])
            return core is not None and rest is not None and core >= rest

        low, high = 0, 2**60
        if not crossed(high):
            return None
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if crossed(middle) else (middle, high)
        return high


def total(counts: Iterable[int | None], times: int = 1) -> int | None:
    """Not known if any part is not."""
    counts = list(counts)
    return None if None in counts else times * sum(filter(None, counts))


def grouped_attention_weights(width: int, heads: int, kv_heads: int, head_dim: int) -> int:
    require(heads % kv_heads == 0, f"{heads} heads do not divide into groups over {kv_heads} key-value heads")
    return 2 * width * head_dim * (heads + kv_heads)


def default_head_dim(width: int, heads: int) -> int:
    require(width % heads == 0, f"a width of {width} does not divide into {heads} heads: give the head width")
    return width // heads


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
    """Like layers. By default each head has its own keys and values, and the MLP is 4 times the width."""
    layers = require_count("layers", layers, 1, MAX_LAYERS)
    width, heads = require_count("width", width), require_count("heads", heads)
    optional = {
        "kv_heads": kv_heads,
        "head_dim": head_dim,
        "mlp_width": mlp_width,
        "window": window,
        "context": context,
    }
    kv_heads, head_dim, mlp_width, window, context = (
        None if value is None else require_count(key, value) for key, value in optional.items()
    )
    require(mlp_width or not gated, "a gated MLP has no usual width: give it")
    kv_heads, head_dim = kv_heads or heads, head_dim or default_head_dim(width, heads)
    layer = Layer(
        grouped_attention_weights(width, heads, kv_heads, head_dim),
        (2 + gated) * width * (mlp_width or 4 * width),
        heads,
        2 * head_dim,
        2 * kv_heads * head_dim,
        AttentionWindow(window),
    )
    return Architecture(name, width, (layer,) * layers, context)


def attention_only(sizes: Sizes, name: str) -> Architecture:
    heads, width = sizes.n_heads, sizes.d_head
    layers = (
        Layer(grouped_attention_weights(sizes.d_model, heads, heads, width), 0, heads, 2 * width, 2 * heads * width),
    ) * sizes.n_layers
    return Architecture(name, sizes.d_model, layers, sizes.n_ctx)


PRESETS = {
    "toy": attention_only(Sizes(n_layers=2, n_heads=1, d_model=192, d_head=64, d_vocab=64, n_ctx=64), "toy"),
    "gpt3": from_sizes(layers=96, width=12288, heads=96, name="gpt3", context=2048),
    "llama3-8b": from_sizes(
        layers=32, width=4096, heads=32, kv_heads=8, mlp_width=14336, gated=True, name="llama3-8b", context=8192
    ),
}
