"""A circuit's edges by layer. A slider sets how many are shown, and a menu brings one node's own forward.

Both are plotly's own controls, so they work in a notebook and in a saved figure alike. They never set the same
attribute: the slider hides traces, and the menu fills spare ones that lie above a veil.
"""

from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise, product
from typing import Any

import numpy as np
import plotly.graph_objects as go

from circuits.plots import theme
from circuits.probe.attention.head_kinds import KINDS
from circuits.probe.discovery.circuit import Circuit
from circuits.probe.nodes import Edge, Head, parse_node

INPUTS = {
    "q": ("into queries", theme.PURPLE),
    "k": ("into keys", theme.ORANGE),
    "v": ("into values", "#3B5BA5"),
    "in": ("into MLPs, logits", "#6E747D"),
}
_BENDS = {"q": -0.05, "k": 0.0, "v": 0.05, "in": 0.0}  # So that a sender's edges into one head lie apart.
_WIDTHS = {0.3: 4.5, 0.1: 2.6, 0.03: 1.4, 0.0: 0.7}  # From this share of the strongest score on.
_COUNTS, _FIRST_SHOWN = (10, 25, 50, 100, 250, 500, 1000), 50
_ALONG = np.linspace(0, 1, 5)
_Style = tuple[str, float, bool]  # The input, the width, and whether the edge works against the answer.


def graph(circuit: Circuit) -> go.Figure:
    drawing, figure = _Drawing(circuit), go.Figure()
    counts = [*(count for count in _COUNTS if count < len(circuit.edges)), len(circuit.edges)]
    shown = max(count for count in counts if count <= _FIRST_SHOWN)
    tiers = []  # For each trace of edges, how many must be shown for it to be.
    for start, stop in reversed(list(pairwise([0, *counts]))):
        for style, edges in drawing.grouped(circuit.edges[start:stop]).items():
            figure.add_trace(drawing.trace(style, edges).update(visible=stop <= shown, opacity=0.7))
            tiers.append(stop)
    if circuit.backups:
        line, visible = {"color": theme.GREEN, "width": 1.2, "dash": "dash"}, len(circuit.backups) <= _FIRST_SHOWN // 2
        backups = drawing.trace(("in", 1, False), circuit.backups)
        figure.add_trace(backups.update(line=line, name="backups", showlegend=True, visible=visible or "legendonly"))

    first_spare, styles = len(figure.data), list(product(INPUTS, _WIDTHS.values(), (False, True)))
    veil = {"fill": "toself", "fillcolor": "rgba(255,255,255,0.88)", "mode": "none", "hoverinfo": "skip"}
    figure.add_scatter(x=[], y=[], showlegend=False, **veil).add_traces([drawing.trace(style, ()) for style in styles])
    spares = list(range(first_spare, len(figure.data)))
    buttons = [
        {"label": node or "all nodes", "method": "restyle", "args": [drawing.forward(node, styles), spares]}
        for node in (None, *drawing.places)
    ]
    steps = [
        {
            "label": f"{count:,}",
            "method": "restyle",
            "args": [{"visible": [one <= count for one in tiers]}, list(range(len(tiers)))],
        }
        for count in counts
    ]
    for into in (into for into in INPUTS if any(edge.into == into for edge in circuit.edges)):
        figure.add_scatter(
            x=[None], y=[None], mode="lines", name=INPUTS[into][0], line={"color": INPUTS[into][1], "width": 3}
        )
    figure.add_traces(list(drawing.nodes()))

    above, layers = {"y": 1, "yanchor": "bottom"}, range(drawing.top)
    slider = {
        "steps": steps,
        "active": counts.index(shown),
        "x": 1,
        "xanchor": "right",
        "len": 0.6,
        "pad": {"b": 6, "t": 0},
    }
    slider |= {"currentvalue": {"prefix": "edges shown: ", "xanchor": "right"}, "font": {"size": 11}, **above}
    figure.update_xaxes(visible=False, range=[-1.15, 1.15], fixedrange=True)
    figure.update_yaxes(
        title="layer", tickvals=list(layers), range=[-1.4, drawing.top + 0.5], zeroline=False, fixedrange=True
    )
    return theme.styled(
        figure,
        f"{circuit.size:,} edges of {circuit.provenance['model']}",
        height=290 + int(np.clip(60 * (drawing.top + 2), 280, 1500)),
        margin_t=120,
        hovermode="closest",
        legend={"itemclick": "toggle", "itemdoubleclick": False, "font_size": 11},
        sliders=[slider] * (len(counts) > 1),
        updatemenus=[{"buttons": buttons, "active": 0, "x": 0, "xanchor": "left", "pad": {"b": 30}, **above}],
    )


class _Drawing:
    def __init__(self, circuit: Circuit) -> None:
        self.circuit, self.top = circuit, len(circuit._shape.heads)
        self.strongest = max((abs(circuit.scores[edge]) for edge in circuit.edges), default=0) or 1
        nodes = {name: parse_node(name) for name in circuit._among(circuit.edges + circuit.backups)}
        rows: dict[int, list[str]] = defaultdict(list)
        for name, node in nodes.items():
            rows[node.layer] += [name] * isinstance(node, Head)
        self.widest = max([1, *map(len, rows.values())])
        self.places = {"embed": (0.0, -1.0)}
        for name, node in nodes.items():
            row = rows[node.layer]
            x = (row.index(name) - (len(row) - 1) / 2) * 1.9 / max(4, self.widest) - 0.1 if name in row else 0.92
            self.places[name] = x, node.layer + 0.5 * (name not in row)
        self.places["logits"] = 0.0, self.top + 0.1

    def grouped(self, edges: Iterable[Edge]) -> dict[_Style, list[Edge]]:
        groups: dict[_Style, list[Edge]] = defaultdict(list)
        for edge in edges:
            share = self.circuit.scores[edge] / self.strongest
            width = next(width for least, width in _WIDTHS.items() if abs(share) >= least)
            groups[edge.into, width, share < -1e-3].append(edge)
        return groups

    def trace(self, style: _Style, edges: Iterable[Edge]) -> go.Scatter:
        into, width, against = style
        line = {"color": INPUTS[into][1], "width": width, "dash": "dot" if against else "solid", "shape": "spline"}
        return go.Scatter(**self._points(edges), mode="lines", line=line, hoverinfo="text", showlegend=False)

    def forward(self, node: str | None, styles: list[_Style]) -> dict[str, list[Any]]:
        """The content of the veil and the spare traces."""
        own = self.grouped(edge for edge in self.circuit.edges + self.circuit.backups if node in edge[:2])
        corners = {"x": [-2, 2, 2, -2], "y": [-2, -2, self.top + 2, self.top + 2], "hovertext": []}
        each = [corners if node else self._points(()), *(self._points(own.get(style, ())) for style in styles)]
        return {key: [one[key] for one in each] for key in corners}

    def nodes(self) -> Iterable[go.Scatter]:
        groups: dict[str, list[str]] = defaultdict(list)
        inside = {"embed", "logits", *self.circuit.nodes}
        for name in sorted(self.places, key=lambda name: name not in inside):  # The legend shows the first of a group.
            groups[self.circuit.labels.get(name, "other") if name.startswith("L") else ""].append(name)
        for label, names in groups.items():
            colour = KINDS[label].colour if label else "white"
            ours = [name in inside for name in names]
            dark = bool(label) and theme.is_dark(colour)
            yield go.Scatter(
                x=[self.places[name][0] for name in names],
                y=[self.places[name][1] for name in names],
                mode="markers+text",
                name=theme.words(label),
                showlegend=bool(label),
                customdata=names,
                text=[name.partition("H")[2] if label else name.replace("MLP", "M") for name in names],
                textposition=["middle right" if name in ("embed", "logits") else "middle center" for name in names],
                textfont={"size": 10, "color": "white" if dark else theme.INK},
                hoverinfo="text",
                hovertext=[
                    f"{name} {theme.words(label)}{'' if own else ' (a backup)'}"
                    for name, own in zip(names, ours, strict=True)
                ],
                marker={
                    "symbol": "circle" if label else "square",
                    "size": 20 if self.widest <= 14 else 14,
                    "color": colour,
                    "line": {
                        "color": [theme.INK if own else theme.GREEN for own in ours],
                        "width": [1 if own else 2.5 for own in ours],
                    },
                },
            )

    def _points(self, edges: Iterable[Edge]) -> dict[str, list[Any]]:
        points: dict[str, list[Any]] = {"x": [], "y": [], "hovertext": []}
        for edge in edges:
            (x0, y0), (x1, y1) = self.places[edge.sender], self.places[edge.receiver]
            # A long edge bows, so that it does not hide behind the nodes of a straight line.
            bend = _BENDS[edge.into] + min(0.2, 0.04 * max(0, y1 - y0 - 1)) * (1 if x0 + x1 >= 0 else -1)
            into = f" ({edge.into})" * (edge.into != "in")
            text = f"{edge.sender} → {edge.receiver}{into}: {self.circuit.scores[edge]:+z.3f}"
            points["x"] += [*np.round(x0 + (x1 - x0) * _ALONG + 4 * bend * _ALONG * (1 - _ALONG), 3).tolist(), None]
            points["y"] += [*np.round(y0 + (y1 - y0) * _ALONG, 3).tolist(), None]
            points["hovertext"] += ["", "", text, "", "", ""]
        return points
