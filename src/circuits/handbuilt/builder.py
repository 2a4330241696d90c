"""A kit for models with every weight written down.

The residual stream is a row of named blocks. A head is a rule over those names: `Match` terms say
where it looks, and a `Copy` says what it moves. An `Mlp` moves a block within one position. A model is
a list of those per layer.

Vectors are rows, so a head computes  softmax(x W_Q (x W_K)ᵀ) x W_V W_O  under the causal mask.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from jaxtyping import Float
from transformer_lens.model_bridge import TransformerBridge

from circuits import memory, torch_modes
from circuits.errors import require, require_count
from circuits.store.manifest import Sizes
from circuits.store.native_model import blank, mlp_weights

TOKEN, POSITION = "token", "position"
Blocks = Mapping[str, int]
Part = TypeVar("Part")


@dataclass(frozen=True, eq=False)
class Match:
    """Adds `table[i, j]` to the score where the query's block holds i and the key's block holds j.

    A number stands for that number times the identity: the two blocks hold the same thing.
    """

    query: str
    key: str
    table: Float[np.ndarray, "query key"] | float
    not_at_start: bool = False  # Takes the term's reward away from position 0.


@dataclass(frozen=True)
class Copy:
    """Adds `gain` times the attended position's `source` block to the query's `target` block.

    A table in place of the number adds `gain[i, j]` to the target's j where the source holds i.
    """

    source: str
    target: str
    gain: Float[np.ndarray, "source target"] | float = 1.0


@dataclass(frozen=True, eq=False)
class Head:
    """With no terms it attends evenly, and with no copy it writes nothing."""

    looks: Sequence[Match] = ()
    copies: Copy | None = None


@dataclass(frozen=True, eq=False)
class Mlp:
    """Copies relu(source − threshold) within each position, after its layer's heads. Those of a layer are one MLP."""

    copies: Copy
    threshold: float = 0.0


Layer = Sequence[Head | Mlp]


class HeadWeights(NamedTuple):
    W_Q: Float[np.ndarray, "d_model d_qk"]
    W_K: Float[np.ndarray, "d_model d_qk"]
    W_V: Float[np.ndarray, "d_model d_v"]
    W_O: Float[np.ndarray, "d_v d_model"]


def reader(blocks: Blocks, name: str) -> Float[np.ndarray, "d_model width"]:
    """Picks one block out of the stream. Its transpose writes to that block."""
    require(name in blocks, f"there is no block {name!r}; the blocks are {', '.join(blocks)}")
    start = sum(list(blocks.values())[: list(blocks).index(name)])
    return np.eye(sum(blocks.values()), blocks[name], -start)


def head_weights(blocks: Blocks, head: Head) -> HeadWeights:
    nothing = np.zeros((sum(blocks.values()), 0))
    queries, keys = [nothing], [nothing]
    for term in head.looks:
        query, key = reader(blocks, term.query), reader(blocks, term.key)
        table = np.asarray(term.table) if np.ndim(term.table) else term.table * np.eye(query.shape[1])
        require(
            table.shape == (query.shape[1], key.shape[1]),
            f"a match of {term.query!r} with {term.key!r} needs a table of {query.shape[1]} by {key.shape[1]}",
        )
        queries.append(query @ table)
        keys.append(key - term.not_at_start * reader(blocks, POSITION)[:, :1])
    value, output = _copying(blocks, head.copies) if head.copies else (nothing, nothing.T)
    return HeadWeights(np.hstack(queries), np.hstack(keys), value, output)


def _copying(
    blocks: Blocks, copy: Copy
) -> tuple[Float[np.ndarray, "d_model width"], Float[np.ndarray, "width d_model"]]:
    source, target = reader(blocks, copy.source), reader(blocks, copy.target)
    widths, names = (source.shape[1], target.shape[1]), f"{copy.source!r} and {copy.target!r}"
    if not np.ndim(copy.gain):
        require(widths[0] == widths[1], f"the blocks {names} differ in width")
        return source, copy.gain * target.T
    require(np.shape(copy.gain) == widths, f"a copy between {names} needs a table of {widths[0]} by {widths[1]}")
    return source, np.asarray(copy.gain) @ target.T


@dataclass(frozen=True, eq=False)
class Weights:
    W_E: Float[np.ndarray, "vocab d_model"]
    W_pos: Float[np.ndarray, "pos d_model"]
    W_Q: Float[np.ndarray, "layer head d_model d_head"]
    W_K: Float[np.ndarray, "layer head d_model d_head"]
    W_V: Float[np.ndarray, "layer head d_model d_head"]
    W_O: Float[np.ndarray, "layer head d_head d_model"]
    W_U: Float[np.ndarray, "d_model vocab"]
    W_in: Float[np.ndarray, "layer d_model d_mlp"]
    b_in: Float[np.ndarray, "layer d_mlp"]
    W_out: Float[np.ndarray, "layer d_mlp d_model"]

    def rotated(self, rng: np.random.Generator) -> "Weights":
        """The same function, in a random orthonormal basis of the residual stream."""
        basis = np.linalg.qr(rng.normal(size=(len(self.W_U),) * 2)).Q
        writers = {name: getattr(self, name) @ basis for name in ("W_E", "W_pos", "W_O", "W_out")}
        return replace(
            self, **writers, **{name: basis.T @ getattr(self, name) for name in ("W_Q", "W_K", "W_V", "W_U", "W_in")}
        )

    def noisy(self, rng: np.random.Generator, deviation: float) -> "Weights":
        return Weights(**{name: rng.normal(weight, deviation) for name, weight in vars(self).items()})


def sizes_of(blocks: Blocks, layers: Sequence[Layer]) -> Sizes:
    require(TOKEN in blocks and POSITION in blocks, f"the blocks must include {TOKEN!r} and {POSITION!r}")
    blocks = {name: require_count(f"the width of {name!r}", width, 0) for name, width in blocks.items()}
    heads = [head for layer in layers for head in _of(Head, layer)]
    widths = [sum(blocks.get(term.key, 0) for term in head.looks) for head in heads]
    widths += [blocks.get(head.copies.source, 0) for head in heads if head.copies]
    n_heads = max((len(_of(Head, layer)) for layer in layers), default=0)
    d_mlp = max((sum(blocks.get(mlp.copies.source, 0) for mlp in _of(Mlp, layer)) for layer in layers), default=0)
    return Sizes(len(layers), n_heads, sum(blocks.values()), max([1, *widths]), blocks[TOKEN], blocks[POSITION], d_mlp)


def _of(kind: type[Part], layer: Layer) -> list[Part]:
    return [part for part in layer if isinstance(part, kind)]


def matrices_bytes(sizes: Sizes) -> int:
    """One head's four matrices in float64, and as much again while they are put together."""
    return 2 * 4 * 8 * sizes.d_model * sizes.d_head


def building_bytes(sizes: Sizes) -> int:
    """Every weight in float64, and the model in float32."""
    return (8 + 4) * sizes.numbers


def write_down(blocks: Blocks, layers: Sequence[Layer]) -> Weights:
    """Narrow heads, and layers with few heads, are filled up with zeros."""
    sizes = sizes_of(blocks, layers)
    memory.require_room(building_bytes(sizes) + matrices_bytes(sizes), "building this model")
    blocks = {name: int(width) for name, width in blocks.items()}
    W_Q, W_K, W_V, W_O = np.zeros((4, sizes.n_layers, sizes.n_heads, sizes.d_model, sizes.d_head))
    W_in, W_out = np.zeros((2, sizes.n_layers, sizes.d_model, sizes.d_mlp))
    b_in = np.zeros((sizes.n_layers, sizes.d_mlp))
    for layer, parts in enumerate(layers):
        units = slice(0)
        for mlp in _of(Mlp, parts):
            reads, writes = _copying(blocks, mlp.copies)
            units = slice(units.stop, units.stop + len(writes))
            W_in[layer, :, units], b_in[layer, units], W_out[layer, :, units] = reads, -mlp.threshold, writes.T
        for index, head in enumerate(_of(Head, parts)):
            own = head_weights(blocks, head)
            for whole, part in zip((W_Q, W_K, W_V, W_O), (*own[:3], own.W_O.T), strict=True):
                whole[layer, index, :, : part.shape[1]] = part
    token = reader(blocks, TOKEN)
    return Weights(token.T, reader(blocks, POSITION).T, W_Q, W_K, W_V, W_O.mT, token, W_in, b_in, W_out.mT)


def to_model(weights: Weights, name: str) -> TransformerBridge:
    n_layers, n_heads, d_model, d_head = weights.W_Q.shape
    d_mlp = weights.b_in.shape[1]
    model = blank(Sizes(n_layers, n_heads, d_model, d_head, len(weights.W_E), len(weights.W_pos), d_mlp), name)
    # The bridge always divides scores by the root of d_head. Only a block's own matrices are writable views.
    weights = replace(weights, W_Q=weights.W_Q * np.sqrt(d_head))
    with torch_modes.default_modes():
        for matrix in ("W_E", "W_pos", "W_U"):
            getattr(model, matrix).copy_(torch.from_numpy(getattr(weights, matrix)))
        for layer, block in enumerate(model.blocks):
            for matrix in HeadWeights._fields:
                getattr(block.attn, matrix).copy_(torch.from_numpy(getattr(weights, matrix)[layer]))
            for matrix in ("W_in", "b_in", "W_out") if d_mlp else ():
                mlp_weights(block)[matrix].copy_(torch.from_numpy(getattr(weights, matrix)[layer]))
    return model


def build(blocks: Blocks, layers: Sequence[Layer], *, name: str = "hand-built") -> TransformerBridge:
    """`blocks` maps names to widths. Tokens are embedded one-hot in "token", positions in "position", and the
    logits are the "token" block."""
    return to_model(write_down(blocks, layers), name)
