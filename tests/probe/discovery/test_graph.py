"""The graph, against plain sets and a count by hand."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from circuits.probe.discovery.graph import Graph, ModelShape
from circuits.probe.nodes import parse_node

SMALL = Graph(ModelShape([2, 0, 3], [True, True, False], [False] * 3, 8))


def on_a_path(edges):
    def reaches(start, goal):
        return start == goal or any(reaches(edge.receiver, goal) for edge in edges if edge.sender == start)

    return {edge for edge in edges if reaches("embed", edge.sender) and reaches(edge.receiver, "logits")}


def edges_of(mask):
    return {SMALL.edge(index) for index in np.flatnonzero(mask)}


def test_gpt2s_graph():
    graph = Graph(ModelShape([12] * 12, [True] * 12, [False] * 12, 768))
    assert (len(graph.nodes) - 1, len(graph.inputs), len(graph)) == (157, 445, 32_491)


def test_every_edge_is_found_by_its_name():
    found = [SMALL.find(parse_node(s), parse_node(r), into) for s, r, into in map(SMALL.edge, range(len(SMALL)))]
    assert found == list(range(len(SMALL)))


@given(st.integers(0, 999), st.floats(0.05, 0.6))
def test_dangling_edges_are_dropped_and_no_others(seed, share):
    mask = np.random.default_rng(seed).random(len(SMALL)) < share
    assert edges_of(SMALL.connected(mask)) == on_a_path(edges_of(mask))


@given(st.integers(0, 999))
def test_a_ranking_starts_with_whatever_circuit_a_threshold_leaves(seed):
    scores = np.random.default_rng(seed).random(len(SMALL))
    ranking = SMALL.ranking(scores)
    assert sorted(ranking) == list(range(len(SMALL)))
    for least in scores:
        expected = on_a_path(edges_of(scores >= least))
        assert set(map(SMALL.edge, ranking[: len(expected)])) == expected


@given(st.integers(0, 999), st.integers(0, len(SMALL)) | st.integers(0, 6))
def test_a_random_circuit_has_the_size_asked_for_and_nothing_dangles(seed, size):
    drawn = edges_of(SMALL.random_circuit(size, np.random.default_rng(seed)))
    assert len(drawn) == size and on_a_path(drawn) == drawn
