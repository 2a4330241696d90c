"""A model's graph, the gates for a circuit in it, and the models on which those are not exact."""

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from circuits import memory
from circuits.errors import require
from circuits.probe.discovery.graph import Graph, Mask, ModelShape
from circuits.probe.engine import path_patching
from circuits.probe.engine.edge_gates import EdgeGates
from circuits.probe.engine.shortcut_check import sample_part
from circuits.probe.model.anatomy import folding, norms, residual_sum
from circuits.probe.model.bridge import capabilities
from circuits.probe.model.bridge.adapter import Adapter

_EDGE_BYTES = 100  # Its ends, its scores, and the order of those.


@capabilities.once_per_call
def graph_of(adapter: Adapter) -> Graph:
    """A layer's MLP stands for all that it adds beside its heads."""
    reads = residual_sum.multipliers(adapter).mlp_read
    heads = [layer.heads for layer in adapter.layers]
    mlps = [layer.mixes_positions or "mlp" in layer.layouts or "mlp_in" in layer.layouts for layer in adapter.layers]
    memory.require_room(_EDGE_BYTES * 2 * (sum(heads) + sum(mlps)) ** 2, f"the graph of {adapter.name}")
    return Graph(
        ModelShape(
            tuple(heads),
            tuple(mlps),
            tuple(reads.get(("z", at)) == 0 < count for at, count in enumerate(heads)),
            adapter.d_model,
        )
    )


def gates_for(
    adapter: Adapter,
    circuit: Mask,
    values: Float[Tensor, "edge"] | None = None,
    strength: Float[Tensor, "example"] | None = None,
    sliced: bool | None = None,
) -> EdgeGates:
    """`values` are for the circuit's own edges, and 1 by default."""
    graph = graph_of(adapter)
    (slots, rows), (senders, columns) = (
        np.unique(ends[circuit], return_inverse=True) for ends in (graph.slot, graph.sender)
    )
    given = torch.ones(len(rows)) if values is None else values
    matrix = given.new_zeros(len(slots), len(senders)).index_put((torch.tensor(rows), torch.tensor(columns)), given)
    return EdgeGates(
        adapter,
        tuple(graph.nodes[index] for index in senders),
        tuple(graph.slots[index] for index in slots),
        matrix,
        _slices_hold(adapter) if sliced is None else sliced,
        strength,
    )


@capabilities.once_per_call
def why_edges_unsupported(adapter: Adapter) -> str | None:
    """Why circuits of edges cannot be run exactly on this model."""
    if found := path_patching.why_path_unsupported(adapter, adapter.heads, "qkv"):
        return found
    try:
        for _, at in adapter.sites("z"):
            folding.norm(adapter, "post", at)
    except norms.NotANorm:
        return "it has a norm that is no division followed by a gain"
    if not _adds_up(adapter):
        return (
            "all edges together do not give its own output, as when layers read the tokens by a way of their own, "
            "or round their inputs"
        )
    return None


def require_possible(adapter: Adapter) -> None:
    found = why_edges_unsupported(adapter)
    require(found is None, f"circuits of edges are not possible on {adapter.name}: {found}")


@capabilities.once_per_model
def _slices_hold(adapter: Adapter) -> bool:
    """Two heads in each layer, under random gates. A caller's hook on a projection would not see its slices."""
    if adapter.has_user_hooks:
        return False
    graph = graph_of(adapter)
    others = [head for head in adapter.heads if head.head not in (1 % (n := adapter.layers[head.layer].heads), n - 1)]
    circuit = ~graph.touching(others)
    values = torch.rand(int(circuit.sum()), generator=torch.Generator().manual_seed(0))
    both = [gates_for(adapter, circuit, values, sliced=sliced) for sliced in (False, True)]
    part = sample_part(adapter, both, fast=False)
    return capabilities.outputs_agree(adapter, *(part.patched([one])[0].values.nan_to_num(neginf=0) for one in both))


@capabilities.once_per_model
def _adds_up(adapter: Adapter) -> bool:
    whole = gates_for(adapter, graph_of(adapter).everything())
    part = sample_part(adapter, [whole], fast=False, score_source=True)
    assert part.source is not None
    return capabilities.outputs_agree(
        adapter, *(one.nan_to_num(neginf=0) for one in (part.source, part.patched([whole])[0].values))
    )
