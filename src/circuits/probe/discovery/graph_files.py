"""The graph file of EAP-IG (Hanna et al. 2024), which the MIB benchmark also takes: written, and read.

    {"cfg": {"n_layers": 2, ...},
     "nodes": {"a0.h0": {"in_graph": true}, ...},
     "edges": {"a0.h0->a1.h0<k>": {"score": 0.9, "in_graph": true}, ...}}

It lists every node and edge of the model, and marks those of the circuit as `in_graph`.
"""

import json
from collections.abc import Mapping
from typing import Any

from circuits.errors import require
from circuits.probe.discovery import edge_names
from circuits.probe.discovery.graph import Graph
from circuits.probe.nodes import LOGITS, Edge
from circuits.store import disk, outputs

NO_EDGE_IS_MARKED = (
    "no edge of this graph is marked in_graph, so it holds scores and no circuit: choose its edges, as with EAP-IG's "
    "apply_topn, and pass those"
)


def write_graph_file(path: disk.PathLike, graph: Graph, scores: Mapping[Edge, float]) -> None:
    """Writes the circuit whose edges are the keys of `scores`."""
    eap_names = {str(node): edge_names.eap_name(node) for node in graph.nodes}
    used_nodes = {name for edge in scores for name in (edge.sender, edge.receiver)} | {str(LOGITS)}
    edges = {}
    for edge in map(graph.edge, range(len(graph))):
        name = f"{eap_names[edge.sender]}->{eap_names[edge.receiver]}"
        if edge.into != "in":
            name += f"<{edge.into}>"
        edges[name] = {"score": scores.get(edge, 0.0), "in_graph": edge in scores}
    content = {
        **outputs.GRAPH_MARK,
        "cfg": _config(graph),
        "nodes": {eap_name: {"in_graph": name in used_nodes} for name, eap_name in eap_names.items()},
        "edges": edges,
    }
    disk.write(path, json.dumps(content, allow_nan=False))


def marked_edges(graph: Graph, edges: Mapping[str, Any]) -> list[str]:
    """The names of the circuit's edges, from the `edges` of a graph file."""
    marked = []
    for name, edge in edges.items():
        in_graph = edge.get("in_graph") if isinstance(edge, Mapping) else None
        require(in_graph in (True, False), f"the edge {name[:60]} does not say whether it is `in_graph`")
        if in_graph:
            marked.append(name)
    require(marked, NO_EDGE_IS_MARKED)
    if any(graph.shape.mlps):
        return marked
    # EAP-IG's graph gives every layer an MLP, also in a model that has none. Their edges carry nothing.
    return [name for name in marked if not _touches_mlp(name, len(graph.shape.heads))]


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
