"""The graph file of EAP-IG (Hanna et al. 2024), which the MIB benchmark also takes: written, and read.

    {"cfg": {"n_layers": 2, ...},
     "nodes": {"a0.h0": {"in_graph": true}, ...},
     "edges": {"a0.h0->a1.h0<k>": {"score": 12, "in_graph": true}, ...}}

It lists every node and edge of the model, and marks those of the circuit as `in_graph`.
"""

import io
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from circuits.errors import require
from circuits.probe.discovery import edge_names
from circuits.probe.discovery.graph import Graph, Mask, Ranking
from circuits.probe.nodes import EMBED, LOGITS
from circuits.store import disk, outputs

NO_EDGE_IS_MARKED = (
    "no edge of this graph is marked in_graph, so it holds scores and no circuit: say how many of its top edges to "
    "take, with `edges`"
)


def write_graph_file(path: disk.PathLike, graph: Graph, ranking: Ranking, circuit: Mask) -> None:
    """Writes a circuit, with scores that count down a ranking to 1. Edges that are not in the ranking get 0.

    Whole numbers keep the file small, and stay distinct in EAP-IG's float32 in a graph of up to 16 million edges.
    """
    scores = np.zeros(len(graph), int)
    scores[ranking] = np.arange(len(ranking), 0, -1)
    names = [edge_names.eap_name(node) for node in graph.nodes]
    input_names = [names[graph.index[node]] + ("" if into == "in" else f"<{into}>") for node, into in graph.inputs]
    used_nodes = {EMBED, LOGITS, *graph.heads_and_mlps(circuit)}
    nodes = {name: {"in_graph": node in used_nodes} for node, name in zip(graph.nodes, names, strict=True)}

    # Millions of edges are written as text, since dicts of them would take ten times the memory.
    text = io.StringIO()
    text.write(json.dumps({**outputs.GRAPH_MARK, "cfg": _config(graph), "nodes": nodes}).removesuffix("}"))
    separator = ', "edges": {'
    for sender, into, score, in_graph in zip(graph.sender, graph.input, scores, circuit, strict=True):
        flag = "true" if in_graph else "false"
        text.write(f'{separator}"{names[sender]}->{input_names[into]}":{{"score":{score},"in_graph":{flag}}}')
        separator = ","
    text.write("}}")
    disk.write(path, text.getvalue())


def top_of_stored_ranking(graph: Graph, ranking: Ranking, size: int) -> Ranking:
    """The first `size` edges of the ranking in a result of `discover`. One that holds too few is refused."""
    require(len(ranking), "this result holds no ranking of the edges: search again, or use its own edges")
    require(
        len(ranking) >= min(size, len(graph)),
        f"this result was saved with only its top {len(ranking):,} edges: for more, search again, and export that",
    )
    top = ranking[:size]
    require(((top >= 0) & (top < len(graph))).all(), "this result's ranking holds an edge that its model lacks")
    return top


def marked_edges(graph: Graph, edges: Mapping[str, Any]) -> list[str]:
    """The names of the circuit's edges, from the `edges` of a graph file."""
    marked = []
    for name, edge in edges.items():
        in_graph = edge.get("in_graph") if isinstance(edge, Mapping) else None
        require(in_graph in (True, False), f"the edge {name[:60]} does not say whether it is `in_graph`")
        if in_graph:
            marked.append(name)
    require(marked, NO_EDGE_IS_MARKED)
    return [name for name in marked if is_in_model(graph, name)]


def is_in_model(graph: Graph, edge_name: str) -> bool:
    """EAP-IG's graph gives every layer an MLP, also in a model that has none. Their edges carry nothing."""
    return any(graph.shape.mlps) or not _touches_mlp(edge_name, len(graph.shape.heads))


def require_same_model(graph: Graph, content: Mapping[str, Any]) -> None:
    """Refuses a graph file whose `cfg` is another model's, or whose nodes are finer than heads and MLPs."""
    config = content.get("cfg")
    if isinstance(config, Mapping):
        for name, expected in _config(graph).items():
            if name == "parallel_attn_mlp" and not any(graph.shape.mlps):
                continue
            stated = str(config.get(name, expected))
            require(
                stated.lower() == str(expected).lower(),
                f"the graph is of another model: its {name} is {stated[:20]}, and this one's {expected}",
            )
    nodes = content.get("nodes")
    if isinstance(nodes, Mapping):
        for name, node in nodes.items():
            if isinstance(node, Mapping) and node.get("in_graph") and isinstance(node.get("neurons"), list):
                require(all(node["neurons"]), f"the graph keeps only some neurons of {name[:40]}")


def _config(graph: Graph) -> dict[str, Any]:
    shape = graph.shape
    return {
        "n_layers": len(shape.heads),
        "n_heads": max(shape.heads),
        "parallel_attn_mlp": all(shape.parallel),
        "d_model": shape.d_model,
    }


def _touches_mlp(edge_name: str, n_layers: int) -> bool:
    edges = edge_names.parse_edges(edge_name, n_layers)
    return any(edge.sender.startswith("MLP") or edge.receiver.startswith("MLP") for edge in edges)
