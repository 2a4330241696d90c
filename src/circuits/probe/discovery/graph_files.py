"""Circuits as others give them, and EAP-IG's graph file (Hanna et al. 2024), which the MIB benchmark also takes."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from circuits.errors import CircuitsError, require
from circuits.probe.discovery import edge_names
from circuits.probe.discovery.graph import Graph, Mask
from circuits.probe.nodes import LOGITS, AnyNode, Edge, OtherNode, as_node_list
from circuits.probe.tasks.files import records, sources, tables
from circuits.probe.tasks.files.cells import key
from circuits.results import to_json_value
from circuits.store import disk, outputs

MAX_MB = 250  # The whole graph of a model of 32 layers of 32 heads takes 110.
_YES = ("true", "yes", "1", "1.0")
_NO = ("false", "no", "0", "0.0")
_NONE_CHOSEN = (
    "no edge of this graph is marked in_graph, so it holds scores and no circuit: choose its edges, as with EAP-IG's "
    "apply_topn, and pass those"
)
_EMBEDDING_IMPLIED = (
    "This list of Edge Pruning's names no embedding, so every node in it reads the embedding, as it did there."
)


def write(path: disk.PathLike, graph: Graph, scores: Mapping[Edge, float]) -> None:
    """Every node and edge of the model is listed. Those that have a score are in the circuit."""
    theirs = {str(node): edge_names.eap_name(node) for node in graph.nodes}
    used = {name for edge in scores for name in edge[:2]} | {str(LOGITS)}
    content = {
        **outputs.GRAPH_MARK,
        "cfg": _config(graph),
        "nodes": {name: {"in_graph": ours in used} for ours, name in theirs.items()},
        "edges": {
            f"{theirs[edge.sender]}->{theirs[edge.receiver]}{f'<{edge.into}>' * (edge.into != 'in')}": {
                "score": scores.get(edge, 0.0),
                "in_graph": edge in scores,
            }
            for edge in map(graph.edge, range(len(graph)))
        },
    }
    disk.write(path, json.dumps(content, allow_nan=False))


def read(graph: Graph, given: Any) -> tuple[Mask, tuple[str, ...]]:
    """The circuit in a file, a table, a list of edges or a list of nodes to keep; and notes on how it was read."""
    items = _items(given)
    if len(items) == 1 and isinstance(items[0], Mapping) and not _is_row(items[0]):
        items = _edges_of_object(graph, items[0])
    elif items and any(map(edge_names.is_node, as_node_list(items))):
        return _keeping(graph, [edge_names.node(item) for item in as_node_list(items)])
    items = [_by_column(item) if isinstance(item, Mapping) else item for item in items]
    chosen = [item for item in items if _is_in_graph(item)]
    require(chosen or not items, _NONE_CHOSEN)

    edges = [edge for item in chosen for edge in edge_names.edges(item, len(graph.shape.heads))]
    mask = graph.mask(graph.find(sender, receiver, into or "in") for sender, receiver, into in edges)
    if _lacks_embedding_nodes(chosen, edges):
        used_nodes = [*graph.sender[mask], *graph.receiver[mask]]
        from_embedding = (graph.sender == 0) & np.isin(graph.receiver, used_nodes)
        return mask | from_embedding, (_EMBEDDING_IMPLIED,)
    return mask, ()


def _items(given: Any) -> list[Any]:
    if isinstance(given, Mapping) or (isinstance(given, str) and edge_names.is_node(given)):
        return [given]
    given = given.tolist() if hasattr(given, "tolist") else given
    require(
        isinstance(given, Iterable) or sources.is_file(given) or records.is_frame(given),
        f"a circuit is a Circuit, a file, edges or heads, not {given!r}",
    )
    layout = records.Layout(_find_header, lambda names: "edges" in names, MAX_MB)
    found = list(records.read(given, layout))
    name = sources.name_of(given)
    for record in found:
        require(not record.problem, f"row {record.number} of {name}: {record.problem}")
    require(found or not sources.is_file(given), f"{name} is empty: it names no edge and no node")
    return [record.value for record in found]


def _find_header(table: tables.Table, name: str) -> tables.Header:
    for header in table.headers():
        if _is_row(header.names):
            return header
    raise CircuitsError(f"{name} has no header with the columns sender, receiver and into")


def _is_row(names: Iterable[Any]) -> bool:
    return {"sender", "receiver"} <= set(map(key, names))


def _edges_of_object(graph: Graph, content: Mapping[Any, Any]) -> list[Any]:
    """The edges of a graph file, of a saved circuit, or of ACDC's dict from each edge to whether it is present."""
    presence = {edge: getattr(value, "present", value) for edge, value in content.items()}
    if presence and all(isinstance(present, bool) for present in presence.values()):
        require(any(presence.values()), _NONE_CHOSEN)
        return [edge for edge, present in presence.items() if present]
    require(
        isinstance(content.get("edges"), Mapping | list | tuple),
        "a graph file holds `edges`, as EAP-IG and `circuits discover --json` write them",
    )
    _require_same_model(graph, content)
    if not isinstance(content["edges"], Mapping):
        return list(content["edges"])
    chosen = []
    for name, edge in content["edges"].items():
        in_graph = edge.get("in_graph") if isinstance(edge, Mapping) else None
        require(in_graph in (True, False), f"the edge {name[:60]} does not say whether it is `in_graph`")
        if in_graph:
            chosen.append(name)
    require(chosen, _NONE_CHOSEN)
    if any(graph.shape.mlps):
        return chosen
    # EAP-IG's graph gives every layer an MLP, and these write nothing in a model that has none.
    ends = {
        name: [node for edge in edge_names.edges(name, len(graph.shape.heads)) for node in edge[:2]] for name in chosen
    }
    return [name for name in chosen if not any(map(_is_mlp, ends[name]))]


def _lacks_embedding_nodes(items: list[Any], edges: list[edge_names.NamedEdge]) -> bool:
    """Whether this is a circuit of Edge Pruning's that was found without `with_embedding_nodes`."""
    pairs = [item for item in items if isinstance(item, list | tuple) and len(item) == 2]
    names = [name for pair in pairs for name in pair if isinstance(name, str)]
    is_theirs = "resid_post" in names and not any(name.endswith("_embeds") for name in names)
    return is_theirs and all(edge.sender.layer >= 0 for edge in edges)


def _keeping(graph: Graph, nodes: list[AnyNode]) -> tuple[Mask, tuple[str, ...]]:
    for node in nodes:
        require(node in graph.index, f"the model has no {node}")
    all_mlps = not any(map(_is_mlp, nodes))
    others = [node for node in graph.nodes[1:-1] if node not in nodes and not (all_mlps and _is_mlp(node))]
    kept = "the nodes given and all MLPs" if all_mlps and any(graph.shape.mlps) else "the nodes given"
    return ~graph.touching(others), (f"The circuit is every edge among the embedding, the logits, {kept}.",)


def _require_same_model(graph: Graph, content: Mapping[str, Any]) -> None:
    shape = graph.shape
    require(
        content.get("shape", to_json_value(shape)) == to_json_value(shape),
        "this circuit is of another model, whose shape differs",
    )
    config, nodes = content.get("cfg"), content.get("nodes")
    if isinstance(config, Mapping):
        for name, ours in _config(graph).items():
            theirs = config.get(name, ours)
            require(
                str(theirs).lower() == str(ours).lower() or (name == "parallel_attn_mlp" and not any(shape.mlps)),
                f"the graph is of another model: its {name} is {str(theirs)[:20]}, and this one's {ours}",
            )
    for name, node in nodes.items() if isinstance(nodes, Mapping) else ():
        neurons = node.get("neurons") if isinstance(node, Mapping) and node.get("in_graph") else None
        require(not isinstance(neurons, list) or all(neurons), f"the graph keeps only some neurons of {name[:40]}")


def _config(graph: Graph) -> dict[str, Any]:
    shape = graph.shape
    return {
        "n_layers": len(shape.heads),
        "n_heads": max(shape.heads),
        "parallel_attn_mlp": all(shape.parallel),
        "d_model": shape.d_model,
    }


def _by_column(row: Mapping[Any, Any]) -> dict[str, Any]:
    return {key(name): value for name, value in row.items()}


def _is_in_graph(row: Any) -> bool:
    """A list of a whole graph says which of its rows are in the circuit: in a column, or after each edge."""
    if not isinstance(row, Mapping):
        last = row[-1] if isinstance(row, list | tuple) and row else None
        present = getattr(last, "present", last)
        return bool(present) if isinstance(present, bool | np.bool_) else True
    word = str(row.get("ingraph", True)).strip().lower()
    require(word in _YES + _NO, f"in_graph is true or false, not {word[:20]!r}")
    return word in _YES


def _is_mlp(node: AnyNode) -> bool:
    return isinstance(node, OtherNode) and node.kind == "mlp"
