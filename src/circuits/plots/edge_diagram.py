"""Draw the circuit that `circuits.discover` found as a graph, from the embedding at the bottom to the logits on top.

An edge runs from a sender's output to one input of a receiver. Its colour is that input. Its width is its score: the
faithfulness that is lost when it alone is cut. It is dotted if that score is negative. Backups, the edges outside the
circuit that take over when one of its nodes is ablated, are dashed.

There are two controls. Both are plotly's own, so they work in a notebook and in a saved figure alike, and they never
set the same attribute:

- A slider sets how many of the strongest edges are shown, by hiding traces.
- A menu highlights one node's edges. It fills in a translucent overlay that fades all edges, and redraws that node's
  in traces above the overlay, which are otherwise empty.
"""

from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np
import plotly.graph_objects as go

from circuits.plots import theme
from circuits.plots.label_text import with_spaces
from circuits.probe.attention.head_kinds import KINDS
from circuits.probe.discovery.circuit import Circuit
from circuits.probe.nodes import Edge, Head, parse_node


class _Input(NamedTuple):
    """How the edges into one kind of input are drawn."""

    legend: str
    colour: str
    bend: float  # Sideways, in units of x, so that a sender's three edges into one head lie apart.


class _LineStyle(NamedTuple):
    """A plotly trace has one line style, so edges are grouped into traces by this."""

    into: str
    width: float
    is_negative: bool


_INPUTS = {
    "q": _Input("into queries", theme.PURPLE, bend=-0.05),
    "k": _Input("into keys", theme.ORANGE, bend=0.0),
    "v": _Input("into values", "#3B5BA5", bend=0.05),
    "in": _Input("into MLPs, logits", "#6E747D", bend=0.0),
}
# Each key is the least share of the strongest score that gets its width in pixels.
_LINE_WIDTHS = {0.3: 4.5, 0.1: 2.6, 0.03: 1.4, 0.0: 0.7}
_NEGATIVE_SHARE = -1e-3  # Of the strongest score. An edge nearer to zero does not count as negative.
_ALL_STYLES = [_LineStyle(*style) for style in product(_INPUTS, _LINE_WIDTHS.values(), (False, True))]
_SLIDER_COUNTS = (10, 25, 50, 100, 250, 500, 1000)  # The slider's stops, in edges. A last one shows all.
_MAX_EDGES_AT_FIRST = 50  # More than this are hard to tell apart.
_MAX_BACKUPS_AT_FIRST = 25  # More stay hidden until their entry in the legend is clicked.
_MLP_X = 0.92  # MLPs stand at the right margin, clear of the heads.
_ALONG_EDGE = np.linspace(0, 1, 5)  # The points of an edge's spline, as shares of the way from sender to receiver.


def draw_circuit_graph(circuit: Circuit) -> go.Figure:
    """Draw a circuit that has at least one edge."""
    layout = _GraphLayout(circuit)
    figure = go.Figure()
    # Each trace is drawn above those before it.
    sliders = _add_edges(figure, layout)
    _add_backups(figure, layout)
    menu = _add_highlighting(figure, layout)
    _add_legend_of_inputs(figure, circuit)
    _add_nodes(figure, layout)

    n_layers = layout.n_layers
    figure.update_xaxes(visible=False, range=[-1.15, 1.15], fixedrange=True)
    figure.update_yaxes(
        title="layer", tickvals=list(range(n_layers)), range=[-1.4, n_layers + 0.5], zeroline=False, fixedrange=True
    )
    return theme.styled(
        figure,
        f"{circuit.size:,} edges of {circuit.provenance['model']}",
        height=290 + int(np.clip(60 * (n_layers + 2), 280, 1500)),
        margin_t=120,
        hovermode="closest",
        legend={"itemclick": "toggle", "itemdoubleclick": False, "font_size": 11},
        sliders=sliders,
        updatemenus=[menu],
    )


class _GraphLayout:
    """Where each node of a circuit stands, and how each edge runs between them. y is the layer."""

    def __init__(self, circuit: Circuit) -> None:
        self.circuit = circuit
        self.n_layers = len(circuit._shape.heads)  # `heads` has each layer's number of heads.
        strongest_score = max((abs(circuit.scores[edge]) for edge in circuit.edges), default=0)
        self.score_scale = strongest_score if strongest_score else 1

        # The heads and MLPs that the edges touch, without "embed" and "logits".
        nodes = {name: parse_node(name) for name in circuit._nodes_of(circuit.edges + circuit.backups)}
        heads_by_layer: dict[int, list[str]] = defaultdict(list)
        for name, node in nodes.items():
            if isinstance(node, Head):
                heads_by_layer[node.layer].append(name)
        self.max_heads_in_a_layer = max(map(len, heads_by_layer.values()), default=1)

        self.positions = {"embed": (0.0, -1.0)}
        for name, node in nodes.items():
            if isinstance(node, Head):
                heads = heads_by_layer[node.layer]
                offset_from_middle = heads.index(name) - (len(heads) - 1) / 2
                x = offset_from_middle * 1.9 / max(4, self.max_heads_in_a_layer) - 0.1
                self.positions[name] = (x, float(node.layer))
            else:
                self.positions[name] = (_MLP_X, node.layer + 0.5)
        self.positions["logits"] = (0.0, self.n_layers + 0.1)

    def group_by_style(self, edges: Iterable[Edge]) -> dict[_LineStyle, list[Edge]]:
        groups: dict[_LineStyle, list[Edge]] = defaultdict(list)
        for edge in edges:
            share = self.circuit.scores[edge] / self.score_scale
            width = next(width for min_share, width in _LINE_WIDTHS.items() if abs(share) >= min_share)
            groups[_LineStyle(edge.into, width, is_negative=share < _NEGATIVE_SHARE)].append(edge)
        return groups

    def trace(self, style: _LineStyle, edges: Iterable[Edge]) -> go.Scatter:
        """Return one trace that draws all of these edges."""
        dash = "dot" if style.is_negative else "solid"
        line = {"color": _INPUTS[style.into].colour, "width": style.width, "dash": dash, "shape": "spline"}
        return go.Scatter(**self.points(edges), mode="lines", line=line, hoverinfo="text", showlegend=False)

    def points(self, edges: Iterable[Edge]) -> dict[str, list[Any]]:
        """Return a trace's `x`, `y` and `hovertext` for these edges. A None breaks the line after each edge."""
        points: dict[str, list[Any]] = {"x": [], "y": [], "hovertext": []}
        for edge in edges:
            x0, y0 = self.positions[edge.sender]
            x1, y1 = self.positions[edge.receiver]
            # A long edge bows outwards, so that it does not hide behind the nodes on a straight line.
            bow = min(0.2, 0.04 * max(0, y1 - y0 - 1))
            bend = _INPUTS[edge.into].bend + (bow if x0 + x1 >= 0 else -bow)
            x = x0 + (x1 - x0) * _ALONG_EDGE + 4 * bend * _ALONG_EDGE * (1 - _ALONG_EDGE)
            y = y0 + (y1 - y0) * _ALONG_EDGE
            receiver = edge.receiver if edge.into == "in" else f"{edge.receiver} ({edge.into})"
            text = f"{edge.sender} → {receiver}: {self.circuit.scores[edge]:+z.3f}"
            points["x"] += [*np.round(x, 3).tolist(), None]
            points["y"] += [*np.round(y, 3).tolist(), None]
            points["hovertext"] += ["", "", text, "", "", ""]  # Only the middle point has a text.
        return points


def _add_edges(figure: go.Figure, layout: _GraphLayout) -> list[dict[str, Any]]:
    """Draw the edges as the figure's first traces, and return their slider in a list: empty if there are too few."""
    edges = layout.circuit.edges  # The strongest come first.
    counts = [*(count for count in _SLIDER_COUNTS if count < len(edges)), len(edges)]
    first_count = max(count for count in counts if count <= _MAX_EDGES_AT_FIRST)
    visible_from = []  # For each trace, the slider's lowest count at which it is shown.
    for start, stop in reversed(list(pairwise([0, *counts]))):
        for style, group in layout.group_by_style(edges[start:stop]).items():
            figure.add_trace(layout.trace(style, group).update(visible=stop <= first_count, opacity=0.7))
            visible_from.append(stop)
    if len(counts) == 1:
        return []

    trace_indices = list(range(len(visible_from)))
    steps = []
    for count in counts:
        visible = [lowest_count <= count for lowest_count in visible_from]
        steps.append({"label": f"{count:,}", "method": "restyle", "args": [{"visible": visible}, trace_indices]})
    slider = {
        "steps": steps,
        "active": counts.index(first_count),
        "x": 1,
        "xanchor": "right",
        "y": 1,
        "yanchor": "bottom",
        "len": 0.6,
        "pad": {"b": 6, "t": 0},
        "currentvalue": {"prefix": "edges shown: ", "xanchor": "right"},
        "font": {"size": 11},
    }
    return [slider]


def _add_backups(figure: go.Figure, layout: _GraphLayout) -> None:
    backups = layout.circuit.backups
    if not backups:
        return
    trace = layout.trace(_LineStyle("in", width=1, is_negative=False), backups).update(
        line={"color": theme.GREEN, "width": 1.2, "dash": "dash"},
        name="backups",
        showlegend=True,
        visible=True if len(backups) <= _MAX_BACKUPS_AT_FIRST else "legendonly",
    )
    figure.add_trace(trace)


def _add_highlighting(figure: go.Figure, layout: _GraphLayout) -> dict[str, Any]:
    """Add the empty overlay and an empty trace of each line style, and return the menu that fills them."""
    first_index = len(figure.data)
    figure.add_scatter(
        x=[], y=[], showlegend=False, fill="toself", fillcolor="rgba(255,255,255,0.88)", mode="none", hoverinfo="skip"
    )
    figure.add_traces([layout.trace(style, edges=()) for style in _ALL_STYLES])
    trace_indices = list(range(first_index, len(figure.data)))
    buttons = []
    for node in (None, *layout.positions):
        label = "all nodes" if node is None else node
        buttons.append({"label": label, "method": "restyle", "args": [_highlight(layout, node), trace_indices]})
    return {"buttons": buttons, "active": 0, "x": 0, "xanchor": "left", "y": 1, "yanchor": "bottom", "pad": {"b": 30}}


def _highlight(layout: _GraphLayout, node: str | None) -> dict[str, list[Any]]:
    """Return the points that highlight a node: the overlay's, then each line style's. For None, all are empty."""
    if node is None:
        overlay = layout.points(edges=())
    else:
        top = layout.n_layers + 2
        overlay = {"x": [-2, 2, 2, -2], "y": [-2, -2, top, top], "hovertext": []}
    all_edges = layout.circuit.edges + layout.circuit.backups
    groups = layout.group_by_style(edge for edge in all_edges if node in (edge.sender, edge.receiver))
    traces = [overlay, *(layout.points(groups.get(style, ())) for style in _ALL_STYLES)]
    return {attribute: [trace[attribute] for trace in traces] for attribute in ("x", "y", "hovertext")}


def _add_legend_of_inputs(figure: go.Figure, circuit: Circuit) -> None:
    """Add an empty trace for each kind of input that the circuit uses, so that the legend explains its colour."""
    used_inputs = {edge.into for edge in circuit.edges}
    for into, look in _INPUTS.items():
        if into in used_inputs:
            line = {"color": look.colour, "width": 3}
            figure.add_scatter(x=[None], y=[None], mode="lines", name=look.legend, line=line)


def _add_nodes(figure: go.Figure, layout: _GraphLayout) -> None:
    """Add a trace for the heads of each label, such as "induction", and one for all nodes that are no heads."""
    circuit = layout.circuit
    backup_nodes = set(layout.positions) - {"embed", "logits", *circuit.nodes}
    names_by_label: dict[str | None, list[str]] = defaultdict(list)
    # Nodes that only backup edges touch go last, since the legend shows the marker of a trace's first node.
    for name in sorted(layout.positions, key=lambda name: name in backup_nodes):
        label = circuit.labels.get(name, "other") if name.startswith("L") else None
        names_by_label[label].append(name)
    for label, names in names_by_label.items():
        figure.add_trace(_node_trace(layout, label, names, backup_nodes))


def _node_trace(layout: _GraphLayout, label: str | None, names: list[str], backup_nodes: set[str]) -> go.Scatter:
    """Return circles in the colour of the heads' `label`, or white squares if it is None. Backups get a green rim."""
    if label is None:
        legend = ""
        symbol = "square"
        colour = "white"
        text_colour = theme.INK
        texts = [name.replace("MLP", "M") for name in names]
    else:
        legend = with_spaces(label)
        symbol = "circle"
        colour = KINDS[label].colour
        text_colour = "white" if theme.is_dark(colour) else theme.INK
        texts = [name.partition("H")[2] for name in names]  # The head's index in its layer.
    return go.Scatter(
        x=[layout.positions[name][0] for name in names],
        y=[layout.positions[name][1] for name in names],
        mode="markers+text",
        name=legend,
        showlegend=label is not None,
        customdata=names,
        text=texts,
        textposition=["middle right" if name in ("embed", "logits") else "middle center" for name in names],
        textfont={"size": 10, "color": text_colour},
        hoverinfo="text",
        hovertext=[f"{name} {legend} (a backup)" if name in backup_nodes else f"{name} {legend}" for name in names],
        marker={
            "symbol": symbol,
            "size": 20 if layout.max_heads_in_a_layer <= 14 else 14,
            "color": colour,
            "line": {
                "color": [theme.GREEN if name in backup_nodes else theme.INK for name in names],
                "width": [2.5 if name in backup_nodes else 1 for name in names],
            },
        },
    )
