"""A gate from 0 to 1 on every edge among some nodes of a model. `gated_run.py` runs the model under them.

An edge leads from a *sender* (the embedding, a head or an MLP) to a *receiver* (a head's query, key or value input, an
MLP's input, or the logits). An open edge carries what its sender writes now, and a closed one a *baseline*.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from circuits.probe.model.anatomy import residual_sum
from circuits.probe.model.bridge.adapter import Adapter
from circuits.probe.nodes import AnyNode, Head, OtherNode


@dataclass(frozen=True)
class SubgraphLayer:
    """One layer's nodes in a subgraph.

    Attributes:
        heads: Their indices in the layer, ascending.
        head_indices: The same, on the model's device.
        n_earlier: The number of senders before the layer.
        mlp_reads_heads: Whether there are edges from these heads to the MLP.
    """

    heads: tuple[int, ...]
    head_indices: Int[Tensor, "head"]
    has_mlp: bool
    n_earlier: int
    mlp_reads_heads: bool

    @property
    def n_receivers(self) -> int:
        return 3 * len(self.heads) + self.has_mlp


class Subgraph:
    """Some heads and MLPs, the embedding and the logits, with every edge among them. Other nodes are not computed.

    The edges are ordered by receiver and then by sender, both as the model runs them. A head's inputs come as q, k, v.

    Attributes:
        block_sizes: The edges fall into dense blocks, and these are their sizes. A layer has two: from earlier senders
            to all its receivers, and from its heads to its MLP. The last block leads to the logits.
        weights: Copies of the heads' weights, which runs with gradients leave here for the next.
    """

    def __init__(self, adapter: Adapter, nodes: Sequence[AnyNode]) -> None:
        heads_by_layer = defaultdict(list)
        for head in sorted(node for node in nodes if isinstance(node, Head)):
            heads_by_layer[head.layer].append(head.head)
        mlp_layers = {node.layer for node in nodes if isinstance(node, OtherNode)}
        heads = [tuple(heads_by_layer[layer]) for layer in range(adapter.n_layers)]
        all_indices = torch.tensor([head for of_layer in heads for head in of_layer], dtype=torch.long)
        indices = all_indices.to(adapter.device).split([len(of_layer) for of_layer in heads])

        self.layers: list[SubgraphLayer] = []
        self.block_sizes: list[int] = []
        self.n_senders = 1  # The embedding.
        for layer in range(adapter.n_layers):
            has_mlp = layer in mlp_layers
            in_series = has_mlp and bool(heads[layer]) and not residual_sum.multipliers(adapter).mlp_is_parallel(layer)
            nodes_of_layer = SubgraphLayer(heads[layer], indices[layer], has_mlp, self.n_senders, in_series)
            self.layers.append(nodes_of_layer)
            self.block_sizes += [nodes_of_layer.n_receivers * self.n_senders, len(heads[layer]) if in_series else 0]
            self.n_senders += len(heads[layer]) + has_mlp
        self.block_sizes.append(self.n_senders)
        self.weights: dict[tuple[str, int], object] = {}


@dataclass(frozen=True, eq=False)
class EdgeGates:
    """The gates on the edges of a subgraph. All other edges are closed.

    Attributes:
        values: In float32, on the model's device. They may require a gradient. Without `spans` they are [edge].
        spans: For gates that differ by position: which row of `values` holds at each position of each example. An
            edge is gated where its receiver reads. Later positions, as in an answer, count as the last.
        embed_scale: For each example, how far the embedding moves from the baseline to the clean prompt's. By default
            it moves all the way.
    """

    subgraph: Subgraph
    values: Float[Tensor, "*span edge"]
    spans: Int[Tensor, "example pos"] | None = None
    embed_scale: Float[Tensor, "example"] | None = None

    def for_examples(self, examples: slice | Int[Tensor, "index"]) -> "EdgeGates":
        spans = None if self.spans is None else self.spans[examples]
        embed_scale = None if self.embed_scale is None else self.embed_scale[examples]
        return EdgeGates(self.subgraph, self.values, spans, embed_scale)
