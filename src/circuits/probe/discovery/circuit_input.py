"""Reads a circuit in any of the forms in which a user may have it.

- A list of nodes to keep, such as ["L4H11", "L5H5"]. The circuit is then every edge among them.
- A list or a table of edges, in this package's names or another tool's. A column or a last element may say which of
  them are in the circuit.
- One object: a graph file of EAP-IG, a saved result of `discover`, or ACDC's dict from each edge to its presence.

Each may be a Python value or a file. Given a size, edges are read as a *ranking*, whose top is the circuit.
"""

import math
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

import numpy as np

from circuits.errors import CircuitsError, require
from circuits.probe.discovery import edge_names, graph_files
from circuits.probe.discovery.graph import Graph, Mask
from circuits.probe.nodes import EMBED, AnyNode, Edge, OtherNode, as_node_list, parse_node
from circuits.probe.tasks.files import records, sources, tables
from circuits.probe.tasks.files.cells import key
from circuits.results import to_json_value

MAX_MB = 250  # For a file, unless the model's graph could need more:
_MAX_BYTES_PER_EDGE = 150  # An edge takes 60 in our own graph files, and 110 in an indented one.
_SCORE_KEYS = ("score", "effect", "weight", "attribution")  # What a column of scores may be called.
_TRUE_WORDS = ("true", "yes", "1", "1.0")
_FALSE_WORDS = ("false", "no", "0", "0.0")
_EMBEDDING_IMPLIED = (
    "This list of Edge Pruning's names no embedding, so every node in it reads the embedding, as it did there."
)


def read_circuit(graph: Graph, given: Any, size: int | None = None) -> tuple[Mask, tuple[str, ...]]:
    """Returns the circuit as a mask over the graph's edges, and notes on how it was read.

    With a `size`, the circuit is so many of the top edges, less those that dangle.
    """
    items = _as_items(given, max_mb=max(MAX_MB, _MAX_BYTES_PER_EDGE * len(graph) // 10**6))
    if len(items) == 1 and isinstance(items[0], Mapping) and not _has_edge_columns(items[0]):
        if size is not None:
            return _top_of_object(graph, items[0], size)
        items = _edges_of_object(graph, items[0])
    elif items and any(map(edge_names.is_node, as_node_list(items))):
        require(size is None, "`edges` takes the top of a ranking of edges, and this is a list of nodes")
        return _circuit_of_nodes(graph, [edge_names.parse_any_node(item) for item in as_node_list(items)])
    items = [_with_plain_keys(item) if isinstance(item, Mapping) else item for item in items]
    if size is not None:
        return _top_edges(graph, items, [_score_of(item) for item in items], size)
    return _circuit_of_edges(graph, items)


def _as_items(given: Any, max_mb: int) -> list[Any]:
    """The elements of a list, the rows of a table, or the records of a file. A lone object or node is one item."""
    if isinstance(given, Mapping) or (isinstance(given, str) and edge_names.is_node(given)):
        return [given]
    if hasattr(given, "tolist"):  # An array.
        given = given.tolist()
    require(
        isinstance(given, Iterable) or sources.is_file(given) or records.is_frame(given),
        f"a circuit is a Circuit, a file, edges or heads, not {given!r}",
    )
    # An object with the key "edges" is a whole graph, and is kept as one record.
    layout = records.Layout(find_header=_find_header, is_record=lambda names: "edges" in names, max_mb=max_mb)
    all_records = list(records.read(given, layout))
    name = sources.name_of(given)
    for record in all_records:
        require(not record.problem, f"row {record.number} of {name}: {record.problem}")
    require(all_records or not sources.is_file(given), f"{name} is empty: it names no edge and no node")
    return [record.value for record in all_records]


def _find_header(table: tables.Table, name: str) -> tables.Header:
    for header in table.possible_headers():
        if _has_edge_columns(header.names):
            return header
    raise CircuitsError(f"{name} has no header with the columns sender, receiver and into")


def _has_edge_columns(names: Iterable[Any]) -> bool:
    return {"sender", "receiver"} <= set(map(key, names))


def _edges_of_object(graph: Graph, content: Mapping[Any, Any]) -> list[Any]:
    """The edges in ACDC's dict, in a graph file, or in a saved result of `discover`."""
    presence = {edge: getattr(value, "present", value) for edge, value in content.items()}
    is_acdc_dict = bool(presence) and all(isinstance(present, bool) for present in presence.values())
    if is_acdc_dict:
        require(any(presence.values()), graph_files.NO_EDGE_IS_MARKED)
        return [edge for edge, present in presence.items() if present]

    edges = _edges_field(graph, content)
    if isinstance(edges, Mapping):
        return graph_files.marked_edges(graph, edges)
    return list(edges)


def _edges_field(graph: Graph, content: Mapping[Any, Any]) -> Any:
    """The `edges` of a graph file or of a saved result, once that is known to be of this model."""
    edges = content.get("edges")
    require(
        isinstance(edges, Mapping | list | tuple),
        "a graph file holds `edges`, as EAP-IG and `circuits discover --json` write them",
    )
    if "shape" in content:
        require(content["shape"] == to_json_value(graph.shape), "this circuit is of another model, whose shape differs")
    graph_files.require_same_model(graph, content)
    return edges


def _top_of_object(graph: Graph, content: Mapping[Any, Any], size: int) -> tuple[Mask, tuple[str, ...]]:
    """The top of a saved result of `discover`, of a graph file, or of a dict from each edge to its score."""
    edges = _edges_field(graph, content) if "edges" in content else content
    if content.get("result") == "Circuit":  # Its edges' scores are effects inside one circuit, and no ranking.
        ranking = content.get("ranking", [])
        require(isinstance(ranking, list) and all(type(edge) is int for edge in ranking), "its ranking is damaged")
        return graph.top_circuit(graph_files.top_of_stored_ranking(graph, np.array(ranking), size), size), ()
    if not isinstance(edges, Mapping):
        return read_circuit(graph, edges, size)
    names = [name for name in edges if graph_files.is_in_model(graph, name)]
    scores = [edges[name].get("score") if isinstance(edges[name], Mapping) else edges[name] for name in names]
    require(not any(map(_is_missing, scores)), "`edges` takes the top edges by score, and some of these have no score")
    return _top_edges(graph, names, scores, size)


def _top_edges(graph: Graph, items: list[Any], scores: list[Any], size: int) -> tuple[Mask, tuple[str, ...]]:
    """The top of these edges by the size of their scores, or in their order if none has a score."""
    if all(map(_is_missing, scores)):
        order, by = np.arange(len(items)), "in the order given"
    else:
        order, by = np.argsort(-np.abs([_as_number(score) for score in scores]), kind="stable"), "by absolute score"
        if size < len(items) and size and _as_number(scores[order[size - 1]]) == 0:
            raise CircuitsError(
                f"fewer than {size:,} of these edges have a score other than 0, so the rest have no order"
            )
    ranking: dict[int, None] = {}  # A set that keeps its order.
    for index in order:  # Only the top is parsed, of what may be millions of names.
        if len(ranking) >= size:
            break
        ranking |= dict.fromkeys(_numbers(graph, edge_names.parse_edges(items[index], len(graph.shape.heads))))
    top = np.array(list(ranking)[:size], int)
    circuit = graph.top_circuit(top, size)
    note = f"These are the top {len(top):,} edges {by}"
    if n_dangling := len(top) - int(circuit.sum()):
        note += f", less {n_dangling:,} that lie on no path from the embedding to the logits"
    return circuit, (f"{note}.",)


def _score_of(item: Any) -> Any:
    """An edge's score: a column of its row, or a number after its names. None if it has none."""
    if isinstance(item, Mapping):
        return next((item[name] for name in _SCORE_KEYS if name in item), None)
    if isinstance(item, list | tuple) and item and isinstance(item[-1], Real) and not isinstance(item[-1], bool):
        return item[-1]
    return None


def _is_missing(score: Any) -> bool:
    return score is None or isinstance(score, bool) or hasattr(score, "present")


def _as_number(score: Any) -> float:
    """A score as a number. Text may have a decimal comma, as a spreadsheet writes it in many languages."""
    try:
        number = float(score.replace(",", ".") if isinstance(score, str) else score)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if math.isnan(number):
        raise CircuitsError(f"an edge's score must be a number, not {str(score)[:20]!r}")
    return number


def _numbers(graph: Graph, edges: Iterable[Edge]) -> list[int]:
    return [graph.find(parse_node(edge.sender), parse_node(edge.receiver), edge.into) for edge in edges]


def _circuit_of_nodes(graph: Graph, nodes: list[AnyNode]) -> tuple[Mask, tuple[str, ...]]:
    """Every edge among these nodes, the embedding and the logits. If no MLP is named, all of them are kept."""
    for node in nodes:
        require(node in graph.index, f"the model has no {node}")
    kept = set(nodes)
    description = "the nodes given"
    if any(graph.shape.mlps) and not any(map(_is_mlp, nodes)):
        kept.update(filter(_is_mlp, graph.nodes))
        description += " and all MLPs"
    return graph.among(kept), (f"The circuit is every edge among the embedding, the logits, {description}.",)


def _circuit_of_edges(graph: Graph, items: list[Any]) -> tuple[Mask, tuple[str, ...]]:
    included = [item for item in items if _is_in_circuit(item)]
    require(included or not items, graph_files.NO_EDGE_IS_MARKED)

    n_layers = len(graph.shape.heads)
    edges = [edge for item in included for edge in edge_names.parse_edges(item, n_layers)]
    circuit = graph.mask(_numbers(graph, edges))
    if _is_edge_pruning_without_embedding(included, edges):
        used_nodes = [*graph.sender[circuit], *graph.receiver[circuit]]
        from_embedding = (graph.sender == graph.index[EMBED]) & np.isin(graph.receiver, used_nodes)
        return circuit | from_embedding, (_EMBEDDING_IMPLIED,)
    return circuit, ()


def _is_edge_pruning_without_embedding(items: list[Any], edges: list[Edge]) -> bool:
    """Whether Edge Pruning found this circuit without `with_embedding_nodes`, and so kept the embedding's edges."""
    pairs = [item for item in items if isinstance(item, list | tuple) and len(item) == 2]
    names = [name for pair in pairs for name in pair if isinstance(name, str)]
    names_an_embedding = any(name.endswith("_embeds") for name in names)
    embedding_sends = any(edge.sender == str(EMBED) for edge in edges)
    return "resid_post" in names and not names_an_embedding and not embedding_sends


def _is_in_circuit(item: Any) -> bool:
    """A list of a whole graph says which edges are in the circuit: in a column `in_graph`, or after each edge."""
    if isinstance(item, Mapping):
        word = str(item.get("ingraph", True)).strip().lower()
        require(word in _TRUE_WORDS + _FALSE_WORDS, f"in_graph is true or false, not {word[:20]!r}")
        return word in _TRUE_WORDS
    if isinstance(item, list | tuple) and item:
        present = getattr(item[-1], "present", item[-1])
        if isinstance(present, bool | np.bool_):
            return bool(present)
    return True


def _with_plain_keys(row: Mapping[Any, Any]) -> dict[str, Any]:
    """The row with its columns' names in lower case and without separators, so that `In Graph` is `ingraph`."""
    return {key(name): value for name, value in row.items()}


def _is_mlp(node: AnyNode) -> bool:
    return isinstance(node, OtherNode) and node.kind == "mlp"
