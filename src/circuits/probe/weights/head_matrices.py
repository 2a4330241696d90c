"""What the analyses of weights share: W_O with ablated heads zeroed, and the width of a layer's heads together."""

from jaxtyping import Float
from torch import Tensor

from circuits.probe.model.anatomy import folding
from circuits.probe.model.bridge.adapter import Adapter
from circuits.probe.nodes import Head


def effective_output_weights(adapter: Adapter, layer: int) -> Float[Tensor, "head d_head d_model"]:
    """Return W_O with the norms folded in, and with zeros for heads that an open `with circuits.ablated(...)` ablates.

    Such a head writes nothing that depends on its input.
    """
    W_O = folding.output_weights(adapter, layer)
    for ablation in adapter.ablations:
        ablated_heads = [node.head for node in ablation.nodes if isinstance(node, Head) and node.layer == layer]
        W_O[ablated_heads] = 0
    return W_O


def total_head_width(adapter: Adapter) -> int:
    """Return n_heads · d_head, with the largest of each if layers differ."""
    return adapter.n_heads * max(adapter.layers[layer].layouts["z"].width for _, layer in adapter.sites("z"))
