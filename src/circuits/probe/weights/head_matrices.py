"""The matrices of a layer's heads, as the analyses of weights see them."""

from jaxtyping import Float
from torch import Tensor

from circuits.probe.model.anatomy import folding
from circuits.probe.model.bridge.adapter import Adapter
from circuits.probe.nodes import Head


def effective_output_weights(adapter: Adapter, layer: int) -> Float[Tensor, "head d_head d_model"]:
    """W_O. A head inside `circuits.ablated` writes nothing that depends on its input, so its rows are zero."""
    W_O = folding.output_weights(adapter, layer)
    for ablation in adapter.ablations:
        W_O[[node.head for node in ablation.nodes if isinstance(node, Head) and node.layer == layer]] = 0
    return W_O


def total_head_width(adapter: Adapter) -> int:
    return adapter.n_heads * max(adapter.layers[layer].layouts["z"].width for _, layer in adapter.sites("z"))
