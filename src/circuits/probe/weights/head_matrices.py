"""What the analyses of weights share: W_O with ablated heads zeroed, and the width of a layer's heads together."""

from jaxtyping import Float
from torch import Tensor

from circuits.probe.model.anatomy import folding
from circuits.probe.model.bridge.adapter import Adapter
from circuits.probe.nodes import Head


def effective_output_weights(adapter: Adapter, layer: int) -> Float[Tensor, "head d_head d_model"]:
    """Return a copy of W_O, with zeros for the heads that an open `with circuits.ablated(...)` ablates.

    Such a head writes nothing that depends on its input. If the model has a norm between attention and the residual
    stream, as Gemma 2 has, its gain is folded in.
    """
    W_O = folding.output_weights(adapter, layer)
    for ablation in adapter.ablations:
        ablated_heads = [node.head for node in ablation.nodes if isinstance(node, Head) and node.layer == layer]
        W_O[ablated_heads] = 0
    return W_O


def total_head_width(adapter: Adapter) -> int:
    """Return n_heads · d_head, with the largest of each if layers differ."""
    d_head = max(adapter.layers[layer].layouts["z"].width for _, layer in adapter.sites("z"))
    return adapter.n_heads * d_head
