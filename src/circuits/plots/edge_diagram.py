"""Draw a circuit as a graph of its edges, from the embedding at the bottom to the logits on top.

An edge runs from a sender's output to one input of a receiver. Its colour is that input. Its width is its score: the
faithfulness that is lost when it alone is cut. It is dotted if that score is negative. Backups, the edges outside the
circuit that take over when one of its nodes is ablated, are dashed.

The figure has a fixed shape, 5.5 inches wide, and its axes count pixels. Each edge and each node is a trace, whose
`meta` names it for the script of the circuit's page.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import ceil
from typing import Any

import numpy as np
import plotly.graph_objects as go
from jaxtyping import Float

from circuits.plots import edge_layout, theme
from circuits.plots.edge_layout import BOX_HEIGHT, Box
from circuits.plots.label_text import with_spaces
from circuits.probe.attention.head_kinds import KINDS, kinds_by_rank
from circuits.probe.discovery.circuit import Circuit
from circuits.probe.explanation.explanation import Explanation
from circuits.probe.nodes import Edge
from circuits.probe.stats import estimate_from_row

Trace = dict[str, Any]

MAX_EDGES = 500  # More cannot be told apart at this width.

# For each input of a receiver, its entry in the key and its edges' colour.
INPUTS = {
    "q": ("into queries", theme.PURPLE),
    "k": ("into keys", theme.ORANGE),
    "v": ("into values", "#3B5BA5"),
    "in": ("into an MLP or the logits", "#6E747D"),
}
_THINNEST = 0.5  # Pixels, for a score of zero.
_THICKEST = 4.0  # Pixels, for the strongest score.
_NEGATIVE_SHARE = -1e-3  # Of the strongest score. An edge nearer to zero does not count as negative.
_BACKUP_LINE = {"color": theme.GREEN, "width": 1.2, "dash": "5px,3px"}
_RIM = {"color": theme.INK, "width": 0.7}
_BACKUP_RIM = {"color": theme.GREEN, "width": 2}
DOTTED = "2px,2px"
_FONT_SIZE = 10  # Pixels, which is 7.5 points on paper.
_KEY_COLUMNS = 3
_KEY_ENTRY_WIDTH = 125  # Pixels, without its symbol.
_KEY_LINE_HEIGHT = 19  # Pixels.
_EDGE_KEY_TITLE = "An edge's score is the faithfulness that is lost when it is cut."
_RANK_KEY_TITLE = "The search was interrupted, so the scores may only rank the edges."
_FLOW_KEY_TITLE = "An edge's flow is the share of the task's effect that passes through it, as gradients estimate."
_NODE_KEY_TITLE = "L1H2 is layer 1, head 2. A colour is a head's attention on random tokens."


@dataclass(frozen=True)
class _Drawing:
    """Edges to draw, the strongest first, with what the figure says of them. `measure` names their scores."""

    edges: tuple[Edge, ...]
    scores: Mapping[Edge, float]
    measure: str
    key_title: str
    labels: Mapping[str, str | None]
    title: str
    subtitle: str
    backups: Mapping[Edge, tuple[str, ...]] = field(default_factory=dict)  # Each with the nodes that it replaces.


def draw_circuit_graph(circuit: Circuit, max_edges: int = MAX_EDGES) -> go.Figure:
    """Draw a circuit that has edges, with its backups. Of a larger one than `max_edges`, draw the main paths alone."""
    edges = main_paths(circuit.edges, max_edges)
    backups = {edge: circuit.replaces[edge] for edge in circuit.backups if len(edges) == circuit.size}
    key_title = _RANK_KEY_TITLE if circuit.interrupted else _EDGE_KEY_TITLE
    titles = _titles(circuit, len(edges))
    return _draw(_Drawing(edges, circuit.scores, "score", key_title, circuit.labels, *titles, backups))


def draw_explained_edges(explanation: Explanation, max_edges: int = MAX_EDGES) -> go.Figure:
    """Draw the circuit of an explanation in the same way, with each edge as wide as its flow."""
    flows = {Edge(row["sender"], row["receiver"], row["into"]): row["flow"] for row in explanation.edges}
    edges = main_paths(tuple(flows), max_edges)
    labels = {row["node"]: row["label_on_random_tokens"] for row in explanation.nodes}
    title = f"{len(flows):,} edges of {explanation.provenance['model']}"
    if len(edges) < len(flows):
        return _draw(
            _Drawing(
                edges, flows, "flow", _FLOW_KEY_TITLE, labels, f"{len(edges):,} of the {title}", "Its strongest paths."
            )
        )
    return _draw(_Drawing(edges, flows, "flow", _FLOW_KEY_TITLE, labels, title, ""))


def _draw(drawing: _Drawing) -> go.Figure:
    edges, backups = drawing.edges, tuple(drawing.backups)
    layout = edge_layout.lay_out(edges + backups)
    strongest = max(abs(drawing.scores[edge]) for edge in edges) or 1.0
    lines = dict.fromkeys(backups, _BACKUP_LINE)
    lines |= {edge: _line(drawing.scores[edge] / strongest, INPUTS[edge.into][1]) for edge in reversed(edges)}
    backup_nodes = set(layout.boxes) - {"embed", "logits", *(node for edge in edges for node in edge[:2])}

    # Each trace is drawn above those before it.
    traces = [_edge_trace(drawing, edge, line, layout.lines[edge]) for edge, line in lines.items()]
    traces += [
        _node_trace(node, drawing.labels.get(node), box, node in backup_nodes) for node, box in layout.boxes.items()
    ]
    edge_key = _edge_key(lines, drawing.measure, strongest)
    node_key = _node_key({drawing.labels.get(node) for node in layout.boxes}, bool(backup_nodes))
    figure = go.Figure(traces + edge_key + node_key)

    figure.update_xaxes(visible=False, fixedrange=True, range=[0, edge_layout.WIDTH])
    figure.update_yaxes(visible=False, fixedrange=True, range=[layout.height, 0])
    top, side = 44, (theme.PAPER_WIDTH - edge_layout.WIDTH) // 2
    bottom = key_height(edge_key) + key_height(node_key)
    return theme.styled(
        figure,
        drawing.title,
        subtitle=drawing.subtitle,
        width=theme.PAPER_WIDTH,
        height=top + layout.height + bottom,
        margin={"l": side, "r": side, "t": top, "b": bottom, "autoexpand": False},
        hovermode="closest",
        legend=key_layout(drawing.key_title, y=0),
        legend2=key_layout(_NODE_KEY_TITLE, y=-key_height(edge_key) / layout.height),
    )


def main_paths(edges: tuple[Edge, ...], max_edges: int) -> tuple[Edge, ...]:
    """Return at most so many of these edges, which come strongest first, such that none ends at a loose node.

    Each edge in turn is taken if it fits, together with the strongest edges that join it to those that are taken
    already, or else to the embedding and the logits. The first is always taken.
    """
    if len(edges) <= max_edges:
        return edges
    strongest_input = {edge.receiver: edge for edge in reversed(edges)}
    strongest_output = {edge.sender: edge for edge in reversed(edges)}
    taken: set[Edge] = set()
    joined_nodes: set[str] = set()
    for edge in edges:
        path = [edge]
        while path[0].sender not in joined_nodes and path[0].sender in strongest_input:
            path.insert(0, strongest_input[path[0].sender])
        while path[-1].receiver not in joined_nodes and path[-1].receiver in strongest_output:
            path.append(strongest_output[path[-1].receiver])
        if not taken or len(taken) + len(set(path) - taken) <= max_edges:
            taken.update(path)
            joined_nodes.update(node for step in path for node in (step.sender, step.receiver))
    return tuple(edge for edge in edges if edge in taken)


def _describe_edge(drawing: _Drawing, edge: Edge) -> str:
    """Return an edge and its score in words, such as "L8H6 → L9H9, into queries: score +0.120"."""
    into = "" if edge.into == "in" else f", {INPUTS[edge.into][0]}"
    text = f"{edge.sender} → {edge.receiver}{into}: {drawing.measure} {drawing.scores[edge]:+z.3f}"
    return f"{text}, as a {describe_backup(drawing.backups[edge])}" if edge in drawing.backups else text


def describe_backup(replaced: tuple[str, ...]) -> str:
    """Return words such as "backup for L9H9". An old result does not say what its backups replace."""
    return f"backup for {' and '.join(replaced)}" if replaced else "backup"


def _titles(circuit: Circuit, n_edges: int) -> tuple[str, str]:
    """Return a title and a subtitle that say how much of the circuit is drawn, and how faithful all of it is."""
    title = f"{circuit.size:,} edges of {circuit.provenance['model']}"
    backups = f"{len(circuit.backups)} backup{'s' if len(circuit.backups) > 1 else ''}"
    sentences = []
    if n_edges < circuit.size:
        title = f"{n_edges:,} of the {title}"
        sentences.append(f"Its strongest paths, without its {backups}." if circuit.backups else "Its strongest paths.")
    elif circuit.backups:
        replaced = list(dict.fromkeys(node for nodes in circuit.replaces.values() for node in nodes))
        sentences.append(
            f"With {backups}, for {' and '.join(replaced)}." if 0 < len(replaced) < 3 else f"With {backups}."
        )
    if not np.isnan(circuit.faithfulness):
        faithfulness = estimate_from_row(circuit.conditions["circuit"], "faithfulness")
        sentences.append(f"Faithfulness of all {circuit.size:,} edges: {faithfulness:z.0%}.")
    return title, " ".join(sentences)


def _line(share_of_strongest: float, colour: str) -> dict[str, Any]:
    """Return an edge's line. Its width grows with the root of its score, so that weak edges differ too."""
    width = _THINNEST + (_THICKEST - _THINNEST) * np.sqrt(abs(np.nan_to_num(share_of_strongest)))
    dash = DOTTED if share_of_strongest < _NEGATIVE_SHARE else "solid"
    return {"color": colour, "width": round(float(width), 2), "dash": dash}


def _edge_trace(drawing: _Drawing, edge: Edge, line: dict[str, Any], points: Float[np.ndarray, "point xy"]) -> Trace:
    x, y = points.round(1).T.tolist()
    return {
        "meta": {"edge": [edge.sender, edge.receiver, *drawing.backups.get(edge, ())]},
        "x": x,
        "y": y,
        "mode": "lines",
        "line": line,
        "opacity": 0.8,
        "hoverinfo": "text",
        "hovertext": _describe_edge(drawing, edge),
        "showlegend": False,
    }


def _node_trace(node: str, label: str | None, box: Box, is_backup: bool) -> Trace:
    """Return a box with the node's name, in the colour of a head's label. A node of backups alone has a green rim."""
    colour = "#FFFFFF" if label is None else KINDS[label].colour
    left, right = box.x - box.width / 2, box.x + box.width / 2
    top, bottom = box.y - BOX_HEIGHT / 2, box.y + BOX_HEIGHT / 2
    return {
        "meta": {"node": node, "box": [left, top, right, bottom]},
        # The outline, and after a break the centre, which carries the name.
        "x": [left, right, right, left, left, None, box.x],
        "y": [top, top, bottom, bottom, top, None, box.y],
        "text": [""] * 6 + [node],
        "mode": "lines+text",
        "fill": "toself",
        "fillcolor": colour,
        "line": _BACKUP_RIM if is_backup else _RIM,
        "textfont": {"size": _FONT_SIZE, "color": "white" if theme.is_dark(colour) else theme.INK},
        "hoveron": "points",
        "hoverinfo": "text",
        "hovertext": node if label is None else f"{node}: {with_spaces(label)}",
        "showlegend": False,
    }


def _edge_key(lines: dict[Edge, dict[str, Any]], measure: str, strongest: float) -> list[Trace]:
    """Return an empty trace for each colour and style of line that is in use, and for two widths."""
    colours = {line["color"] for line in lines.values()}
    entries = {name: {"color": colour, "width": 2} for name, colour in INPUTS.values() if colour in colours}
    for share in (1, 0.03):
        entries[f"{measure} {share * strongest:.2g}"] = _line(share, theme.INK)
    if any(line["dash"] == DOTTED for line in lines.values()):
        entries["negative score"] = _line(-0.1, theme.INK)
    if _BACKUP_LINE in lines.values():
        entries["backup"] = _BACKUP_LINE
    return [{"x": [None], "y": [None], "mode": "lines", "name": name, "line": line} for name, line in entries.items()]


def _node_key(labels: set[str | None], has_backup_nodes: bool) -> list[Trace]:
    """Return an empty trace for each of these labels of heads, and one for the rim of a backup."""
    entries = {with_spaces(label): (KINDS[label].colour, _RIM) for label in kinds_by_rank() if label in labels}
    if has_backup_nodes:
        entries["only a backup"] = ("white", _BACKUP_RIM)
    return [
        {
            "x": [None],
            "y": [None],
            "mode": "markers",
            "name": name,
            "marker": {"symbol": "square", "size": 11, "color": colour, "line": line},
            "legend": "legend2",
        }
        for name, (colour, line) in entries.items()
    ]


def key_height(entries: list[Trace], n_columns: int = _KEY_COLUMNS) -> int:
    """Return the pixels that a legend of these entries takes, with a title of one line."""
    return _KEY_LINE_HEIGHT * (1 + ceil(len(entries) / n_columns)) + 8 if entries else 0


def key_layout(title: str, y: float) -> dict[str, Any]:
    """Return the settings of a legend whose top is at `y`, in heights of the graph above its bottom."""
    font = {"size": _FONT_SIZE}
    return {
        "title": {"text": title, "side": "top", "font": font},
        "font": font,
        "orientation": "h",
        "entrywidth": _KEY_ENTRY_WIDTH,
        "x": 0,
        "yref": "paper",
        "y": y,
        "yanchor": "top",
        "itemclick": False,
        "itemdoubleclick": False,
        "traceorder": "normal",
    }
