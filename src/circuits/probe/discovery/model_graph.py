"""Connects the graph of nodes and edges to a real model: makes its graph, and turns a circuit into an intervention.

That intervention puts a *gate* on each edge: at 1 the edge carries its sender's present output, and at 0 the output
from the corrupt run. This is exact only if the residual stream is a plain sum of what the nodes write, which is checked
here for each model. The *adapter* is the interface to the model, and a layer's `layouts` has a key for each of its
hook points.
"""

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from circuits import memory
from circuits.errors import require
from circuits.probe.discovery.graph import Graph, Mask, ModelShape
from circuits.probe.engine import path_patching
from circuits.probe.engine.driver import Driver
from circuits.probe.engine.edge_gates import EdgeGates
from circuits.probe.engine.shortcut_check import sample_runs
from circuits.probe.model.anatomy import folding, norms, residual_sum
from circuits.probe.model.bridge import capabilities
from circuits.probe.model.bridge.adapter import Adapter

_BYTES_PER_EDGE = 100  # Its two ends, its scores, and their sorted order.


@capabilities.once_per_call
def graph_of(adapter: Adapter) -> Graph:
    """The model's graph. A layer's MLP node stands for all that the layer adds apart from its heads."""
    # At ("z", layer), the factor with which attention's output enters the layer's MLP.
    mlp_input_multipliers = residual_sum.multipliers(adapter).mlp_read
    heads = []
    mlps = []
    parallel = []
    for index, layer in enumerate(adapter.layers):
        heads.append(layer.n_heads)
        mlps.append(layer.mixes_positions or "mlp" in layer.layouts or "mlp_in" in layer.layouts)
        mlp_ignores_heads = mlp_input_multipliers.get(("z", index)) == 0
        parallel.append(layer.n_heads > 0 and mlp_ignores_heads)
    most_edges = 2 * (sum(heads) + sum(mlps)) ** 2
    memory.require_room(_BYTES_PER_EDGE * most_edges, f"the graph of {adapter.name}")
    return Graph(ModelShape(tuple(heads), tuple(mlps), tuple(parallel), adapter.d_model))


def gates_for(
    adapter: Adapter,
    circuit: Mask,
    values: Float[Tensor, "edge"] | None = None,
    embed_scale: Float[Tensor, "example"] | None = None,
    sliced: bool | None = None,
) -> EdgeGates:
    """The intervention that runs a circuit.

    Args:
        adapter: The model.
        circuit: Its edges. The gates of all others are 0.
        values: A gate for each of the circuit's edges; by default 1.
        embed_scale: For each example, how far the embedding moves from the corrupt prompt's to the clean one's.
        sliced: Whether each head's input is projected by its own slice of the weights, which is faster than extra
            passes of attention. By default it is, if the model allows that.
    """
    graph = graph_of(adapter)
    inputs, input_of_edge = np.unique(graph.input[circuit], return_inverse=True)
    senders, sender_of_edge = np.unique(graph.sender[circuit], return_inverse=True)
    if values is None:
        values = torch.ones(len(input_of_edge))
    cells = (torch.tensor(input_of_edge), torch.tensor(sender_of_edge))
    matrix = values.new_zeros(len(inputs), len(senders)).index_put(cells, values)
    return EdgeGates(
        adapter,
        tuple(graph.nodes[index] for index in senders),
        tuple(graph.inputs[index] for index in inputs),
        matrix,
        _slices_match_extra_passes(adapter) if sliced is None else sliced,
        embed_scale,
    )


def require_possible(adapter: Adapter) -> None:
    reason = why_edges_unsupported(adapter)
    require(reason is None, f"circuits of edges are not possible on {adapter.name}: {reason}")


@capabilities.once_per_call
def why_edges_unsupported(adapter: Adapter) -> str | None:
    """The reason why circuits of edges cannot be run exactly on this model, or None if they can."""
    reason = path_patching.why_path_unsupported(adapter, receivers=adapter.heads, inputs="qkv")
    if reason:
        return reason
    try:
        for _, layer in adapter.sites("z"):
            folding.norm(adapter, "post", layer)  # Measures any norm on attention's output, only to see if that fails.
    except norms.NotANorm:
        return "it has a norm that is no division followed by a gain"
    if not _all_edges_give_the_whole_model(adapter):
        return (
            "all edges together do not give its own output, as when layers read the tokens by a way of their own, "
            "or round their inputs"
        )
    return None


@capabilities.once_per_model
def _slices_match_extra_passes(adapter: Adapter) -> bool:
    """Runs the second and the last head of each layer under random gates, sliced and not, and compares the logits."""
    if adapter.has_user_hooks:  # A user's hook on a projection would not see its slices.
        return False
    graph = graph_of(adapter)
    left_out = []
    for head in adapter.heads:
        n_heads = adapter.layers[head.layer].n_heads
        if head.head not in (1 % n_heads, n_heads - 1):
            left_out.append(head)
    circuit = ~graph.touching(left_out)
    values = torch.rand(int(circuit.sum()), generator=torch.Generator().manual_seed(0))
    both_ways = [gates_for(adapter, circuit, values, sliced=sliced) for sliced in (False, True)]
    runs = sample_runs(Driver(adapter), both_ways)
    by_extra_passes, by_slices = (runs.patched([gates])[0].values.nan_to_num(neginf=0) for gates in both_ways)
    return capabilities.outputs_agree(adapter, by_extra_passes, by_slices)


@capabilities.once_per_model
def _all_edges_give_the_whole_model(adapter: Adapter) -> bool:
    """Whether, on a sample pair, opening every gate gives the logits of the prompt that supplies the embedding."""
    gates = gates_for(adapter, graph_of(adapter).everything())
    runs = sample_runs(Driver(adapter), [gates], score_source=True)
    assert runs.source is not None
    gated = runs.patched([gates])[0].values
    return capabilities.outputs_agree(adapter, runs.source.nan_to_num(neginf=0), gated.nan_to_num(neginf=0))
