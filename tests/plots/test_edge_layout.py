"""The drawing of a circuit, on random sets of edges."""

import itertools

import numpy as np
import pytest

from circuits.plots.edge_diagram import main_paths
from circuits.plots.edge_layout import BOX_HEIGHT, WIDTH, lay_out
from circuits.probe.nodes import Edge, depth, parse_node


def random_edges(n_layers, n_heads, n_edges, seed):
    names = ["embed"]
    for layer in range(n_layers):
        names += [*(f"L{layer}H{head}" for head in range(n_heads)), f"MLP{layer}"]
    edges = [
        Edge(sender, receiver, into)
        for sender, receiver in itertools.combinations([*names, "logits"], 2)
        if depth(parse_node(sender)) < depth(parse_node(receiver))
        for into in ("qkv" if receiver.startswith("L") else ["in"])
    ]
    return [edges[index] for index in np.random.default_rng(seed).permutation(len(edges))[:n_edges]]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 2, 40), (12, 3, 100), (3, 32, 300), (30, 2, 150)])
def test_a_line_joins_its_own_two_nodes_and_touches_no_other(shape, seed):
    edges = random_edges(*shape, seed)
    layout = lay_out(edges)
    assert set(layout.lines) == set(edges) and set(layout.boxes) == {name for edge in edges for name in edge[:2]}
    names = np.array(list(layout.boxes))
    x, y, widths = np.array(list(layout.boxes.values())).T

    def boxes_within(margin, points):
        inside = (abs(points[:, :1] - x) < widths / 2 + margin) & (abs(points[:, 1:] - y) < BOX_HEIGHT / 2 + margin)
        return set(names[inside.any(0)])

    for edge, points in layout.lines.items():
        assert boxes_within(0.01, points[:1]) == {edge.sender} and boxes_within(0.01, points[-1:]) == {edge.receiver}
        dense = np.linspace(points[:-1], points[1:], 5).reshape(-1, 2)
        assert boxes_within(2, dense) == {edge.sender, edge.receiver}  # Half of the thickest line.
        assert (np.diff(points[:, 1]) < 0).all() and 0 <= points[:, 0].min() <= points[:, 0].max() <= WIDTH
    overlap = (abs(x[:, None] - x) < (widths[:, None] + widths) / 2) & (abs(y[:, None] - y) < BOX_HEIGHT)
    assert overlap.sum() == len(names) and (x > widths / 2).all() and (x + widths / 2 < WIDTH).all()
    assert len({points.tobytes() for points in layout.lines.values()}) == len(edges)


def test_two_chains_are_untangled():
    chains = [("L0H0", "L1H1", "L2H0"), ("L0H1", "L1H0", "L2H1")]
    boxes = lay_out([Edge(*pair, "k") for chain in chains for pair in itertools.pairwise(chain)]).boxes
    assert len({boxes[left].x < boxes[right].x for left, right in zip(*chains, strict=True)}) == 1


@pytest.mark.parametrize("max_edges", [10, 25, 60])
def test_a_part_of_a_circuit_has_its_strongest_edges_and_no_loose_node(max_edges):
    edges = tuple(random_edges(4, 3, 10_000, seed=max_edges))
    part = main_paths(edges, max_edges)
    assert max_edges - 2 <= len(part) <= max_edges and set(edges[: max_edges // 5]) <= set(part)
    assert {edge.sender for edge in part} ^ {edge.receiver for edge in part} == {"embed", "logits"}
