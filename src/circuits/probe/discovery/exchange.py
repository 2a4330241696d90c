"""Circuits as others give them, and EAP-IG's graph file (Hanna et al. 2024), which the MIB benchmark also takes."""

import io
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from circuits.errors import CircuitsError, require
from circuits.probe.discovery.graph import Edge, Graph, Mask
from circuits.probe.heads import EMBED, LOGITS, AnyNode, Head, Node, listed, parse_node
from circuits.probe.tasks import tables
from circuits.results import plain
from circuits.store import files, outputs

MAX_MB = 250  # The whole graph of a model of 32 layers of 32 heads takes 110.
_THEIR_EDGE = re.compile(r"\s*(\S+?)\s*->\s*([^\s<]+)\s*(?:<(\w)>)?\s*")
_THEIR_HEAD = re.compile(r"a(\d{1,9})\.h(\d{1,9})")
_YES, _NO = ("true", "yes", "1", "1.0"), ("false", "no", "0", "0.0")
_INPUTS = {"query": "q", "key": "k", "value": "v", "": "in", "none": "in", "nan": "in"}


def write(path: files.PathLike, graph: Graph, scores: Mapping[Edge, float]) -> None:
    """Every node and edge of the model is listed. Those that have a score are in the circuit."""
    shape, theirs = graph.shape, {str(node): _their_name(node) for node in graph.nodes}
    used = {name for edge in scores for name in edge[:2]} | {str(LOGITS)}
    content = {
        **outputs.GRAPH_MARK,
        "cfg": {
            "n_layers": len(shape.heads),
            "n_heads": max(shape.heads),
            "parallel_attn_mlp": all(shape.parallel),
            "d_model": shape.d_model,
        },
        "nodes": {name: {"in_graph": ours in used} for ours, name in theirs.items()},
        "edges": {
            f"{theirs[edge.sender]}->{theirs[edge.receiver]}{f'<{edge.into}>' * (edge.into != 'in')}": {
                "score": scores.get(edge, 0.0),
                "in_graph": edge in scores,
            }
            for edge in map(graph.edge, range(len(graph)))
        },
    }
    files.write(path, json.dumps(content, allow_nan=False))


def read(graph: Graph, given: Any) -> tuple[Mask, tuple[str, ...]]:
    """A file, its content, edges, or nodes to keep. Gives the circuit, and notes on how it was read."""
    if isinstance(given, os.PathLike) or (isinstance(given, str) and not _is_node(given)):
        given = _table(given) if Path(given).suffix.lower() in tables.SUFFIXES else files.read_any_json(given, MAX_MB)
    if isinstance(given, Mapping):
        require("edges" in given, "a graph file holds `edges`, as EAP-IG and `circuits discover --json` write them")
        _require_same_model(graph, given)
        given = given["edges"]
        if isinstance(given, Mapping):
            given = [_edge(name) for name, edge in given.items() if _in_graph(name, edge)]
            # EAP-IG's graph gives every layer an MLP, and these write nothing in a model that has none.
            edges = (edge for edge in given if any(graph.shape.mlps) or not any(map(_is_mlp, edge)))
            return graph.mask(graph.find(*edge) for edge in edges), ()
    if hasattr(given, "columns"):
        given = given.to_dict("records")
    given = given.tolist() if isinstance(given, np.ndarray) else given
    require(isinstance(given, Iterable), f"a circuit is a Circuit, a file, edges or heads, not {given!r}")
    items = given if isinstance(given, str) else list(given)
    items = listed(items) if items else []
    if any(map(_is_node, items)):
        return _keeping(graph, [_node(item) for item in items])
    return graph.mask(graph.find(*_edge(item)) for item in items if not _left_out(item)), ()


def _table(path: files.PathLike) -> Iterator[dict[str, str]]:
    """As `--csv` writes it."""
    table = tables.Table(io.StringIO(files.read_text(path, MAX_MB)))
    named = (one for one in table.headers() if {"sender", "receiver"} <= {name.strip().lower() for name in one.names})
    if (header := next(named, None)) is None:
        raise CircuitsError(f"{path} has no header with the columns sender, receiver and into")
    for row in table.sound_rows(header, path):
        yield dict(zip(header.names, row.cells, strict=False))


def _keeping(graph: Graph, nodes: list[AnyNode]) -> tuple[Mask, tuple[str, ...]]:
    for node in nodes:
        require(node in graph.index, f"the model has no {node}")
    all_mlps = not any(map(_is_mlp, nodes))
    others = [node for node in graph.nodes[1:-1] if node not in nodes and not (all_mlps and _is_mlp(node))]
    mlps = " and all MLPs" * (all_mlps and any(graph.shape.mlps))
    return ~graph.touching(others), (
        f"The circuit is every edge among the embedding, the logits, the nodes given{mlps}.",
    )


def _require_same_model(graph: Graph, content: Mapping[str, Any]) -> None:
    shape = plain(graph.shape)
    require(content.get("shape", shape) == shape, "this circuit is of another model, whose shape differs")
    config, nodes = content.get("cfg"), content.get("nodes")
    own = {"n_layers": len(graph.shape.heads), "n_heads": max(graph.shape.heads), "d_model": graph.shape.d_model}
    for name, size in own.items() if isinstance(config, Mapping) else ():
        theirs = config.get(name, size)  # type: ignore[union-attr]
        require(
            str(theirs) == str(size),
            f"the graph is of another model: its {name} is {str(theirs)[:20]}, and this one's {size}",
        )
    for name, node in nodes.items() if isinstance(nodes, Mapping) else ():
        neurons = node.get("neurons") if isinstance(node, Mapping) and node.get("in_graph") else None
        require(not isinstance(neurons, list) or all(neurons), f"the graph keeps only some neurons of {name[:40]}")


def _in_graph(name: str, edge: Any) -> bool:
    chosen = edge.get("in_graph") if isinstance(edge, Mapping) else None
    require(chosen in (True, False), f"the edge {name[:60]} does not say whether it is `in_graph`")
    return bool(chosen)


def _by_column(row: Mapping[Any, Any]) -> dict[str, Any]:
    return {str(key).strip().lower(): value for key, value in row.items()}


def _left_out(item: Any) -> bool:
    """A table of a whole graph says which rows are in the circuit."""
    row = _by_column(item) if isinstance(item, Mapping) else {}
    word = str(row.get("in_graph", True)).strip().lower()
    require(word in _YES + _NO, f"in_graph is true or false, not {word[:20]!r}")
    return word in _NO


def _edge(item: Any) -> tuple[AnyNode, AnyNode, str]:
    parts = item
    if isinstance(item, str) and (match := _THEIR_EDGE.fullmatch(item[:100])):
        parts = match.groups()
    elif isinstance(item, Mapping):
        parts = list(map(_by_column(item).get, Edge._fields))
    require(
        isinstance(parts, tuple | list) and len(parts) >= 2 and None not in parts[:2],
        f'an edge is (sender, receiver, into), such as ("L4H11", "L5H5", "k"), not {str(item)[:80]}',
    )
    into = str(parts[2]).strip().lower() if parts[2:] else ""
    return _node(parts[0]), _node(parts[1]), _INPUTS.get(into, into[:20])


def _node(name: Any) -> AnyNode:
    word = name.strip().lower() if isinstance(name, str) else ""
    if match := _THEIR_HEAD.fullmatch(word):
        return Head(int(match[1]), int(match[2]))
    return EMBED if word == "input" else parse_node(name)


def _is_node(name: Any) -> bool:
    try:
        return bool(_node(name))
    except CircuitsError:
        return False


def _is_mlp(node: Any) -> bool:
    return isinstance(node, Node) and node.kind == "mlp"


def _their_name(node: AnyNode) -> str:
    if isinstance(node, Head):
        return f"a{node.layer}.h{node.head}"
    return "input" if node == EMBED else f"m{node.layer}" if _is_mlp(node) else str(node)
