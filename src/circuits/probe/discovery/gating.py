"""A model's graph, the gates for a circuit in it, and the models on which those are not exact."""

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from circuits import memory
from circuits.errors import require
from circuits.probe.discovery.graph import Graph, Mask, Shape
from circuits.probe.engine import paths
from circuits.probe.engine.gates import Gates
from circuits.probe.engine.trial import sample_part
from circuits.probe.model import additivity, folding, norms, trials
from circuits.probe.model.wiring import Wiring

_EDGE_BYTES = 100  # Its ends, its scores, and the order of those.


@trials.once
def graph_of(wiring: Wiring) -> Graph:
    """A layer's MLP stands for all that it adds beside its heads."""
    reads = additivity.known_gains(wiring).mlp_read
    heads = [layer.heads for layer in wiring.layers]
    mlps = [layer.mixes or "mlp" in layer.points or "mlp_in" in layer.points for layer in wiring.layers]
    memory.require_room(_EDGE_BYTES * 2 * (sum(heads) + sum(mlps)) ** 2, f"the graph of {wiring.name}")
    return Graph(
        Shape(
            tuple(heads),
            tuple(mlps),
            tuple(reads.get(("z", at)) == 0 < count for at, count in enumerate(heads)),
            wiring.d_model,
        )
    )


def gates(
    wiring: Wiring,
    circuit: Mask,
    values: Float[Tensor, "edge"] | None = None,
    strength: Float[Tensor, "example"] | None = None,
    sliced: bool | None = None,
) -> Gates:
    """`values` are for the circuit's own edges, and 1 by default."""
    graph = graph_of(wiring)
    (slots, rows), (senders, columns) = (
        np.unique(ends[circuit], return_inverse=True) for ends in (graph.slot, graph.sender)
    )
    given = torch.ones(len(rows)) if values is None else values
    matrix = given.new_zeros(len(slots), len(senders)).index_put((torch.tensor(rows), torch.tensor(columns)), given)
    return Gates(
        wiring,
        tuple(graph.nodes[index] for index in senders),
        tuple(graph.slots[index] for index in slots),
        matrix,
        _slices_hold(wiring) if sliced is None else sliced,
        strength,
    )


@trials.once
def obstacle(wiring: Wiring) -> str | None:
    """Why circuits of edges cannot be run exactly on this model."""
    if found := paths.obstacle(wiring, wiring.heads, "qkv"):
        return found
    try:
        for _, at in wiring.everywhere("z"):
            folding.norm(wiring, "post", at)
    except norms.NotANorm:
        return "it has a norm that is no division followed by a gain"
    if not _adds_up(wiring):
        return (
            "all edges together do not give its own output, as when layers read the tokens by a way of their own, "
            "or round their inputs"
        )
    return None


def require_possible(wiring: Wiring) -> None:
    found = obstacle(wiring)
    require(found is None, f"circuits of edges are not possible on {wiring.name}: {found}")


@trials.remembered
def _slices_hold(wiring: Wiring) -> bool:
    """Two heads in each layer, under random gates. A caller's hook on a projection would not see its slices."""
    if wiring.watched:
        return False
    graph = graph_of(wiring)
    others = [head for head in wiring.heads if head.head not in (1 % (n := wiring.layers[head.layer].heads), n - 1)]
    circuit = ~graph.touching(others)
    values = torch.rand(int(circuit.sum()), generator=torch.Generator().manual_seed(0))
    both = [gates(wiring, circuit, values, sliced=sliced) for sliced in (False, True)]
    part = sample_part(wiring, both, fast=False)
    return trials.agree(wiring, *(part.patched([one])[0].values.nan_to_num(neginf=0) for one in both))


@trials.remembered
def _adds_up(wiring: Wiring) -> bool:
    whole = gates(wiring, graph_of(wiring).everything())
    part = sample_part(wiring, [whole], fast=False, score_source=True)
    assert part.source is not None
    return trials.agree(wiring, *(one.nan_to_num(neginf=0) for one in (part.source, part.patched([whole])[0].values)))
