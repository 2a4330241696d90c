"""The marks of a mechanism's figure, as plotly traces: boxes, arrows of attention, links, and their key.

A trace's `meta` names its group or its link for the script of the explanation's page.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from jaxtyping import Float

from circuits.plots import theme
from circuits.plots.edge_diagram import DOTTED, INPUTS
from circuits.plots.label_text import escape, wrap
from circuits.plots.mechanism_labels import FONT_SIZE, Label
from circuits.plots.mechanism_layout import LETTER_SIZE, Rectangle, Route, Spot
from circuits.probe.explanation.explanation import Explanation, Row
from circuits.probe.stats import estimate_from_row

Trace = dict[str, Any]

_FILLS = {"heads": "#DCEFE8", "against": "#FBE0D0", "MLPs": "#EEEFF1", "ends": "#FFFFFF"}
_BOX_KEY = {"heads": "heads", "MLPs": "MLPs", "against": "suppressing"}
_RIM = {"color": theme.INK, "width": 0.7}
_ATTENTION = {"color": theme.INK, "width": 1.2}


def box_trace(spot: Spot, label: Label, box: Rectangle, group: Row | None) -> Trace:
    """Return the box of a group, or without one that of a token or of the logits."""
    heading, *cells = label.cell_rectangles(box)
    texts = [(heading, f"<b>{escape(label.heading)}</b>"), *zip(cells, map(escape, label.cells), strict=True)]
    if label.footer:
        texts.append((box._replace(y=2 * box.y - heading.y), f"<i>{label.footer}</i>"))
    trace: Trace = _outline(box, _FILLS[_fill_of(group)], texts) | {"meta": {"owner": spot.owner, "box": box.sides}}
    if group is None:
        return trace
    trace["meta"]["group"] = spot.owner
    trace["meta"]["nodes"] = {
        name: cell.sides for name, cell in zip(label.cells, cells, strict=True) if name in group["nodes"]
    }
    hover = f"{' '.join(group['nodes'])}. {group['summary']} Effect {estimate_from_row(group, 'effect'):+z.2f}."
    return trace | {"hoveron": "points", "hoverinfo": "text", "hovertext": wrap(hover, 50)}


def attention_traces(explanation: Explanation, group: Row, rectangles: dict[Spot, Rectangle]) -> list[Trace]:
    """Return a group's pills with the attention that each gets, and the arrows that lead from them to its box."""
    name = group["group"]
    box = rectangles[Spot(name, group["writes"])]
    in_row = sorted((spot for spot in rectangles if spot.owner == name), key=lambda spot: rectangles[spot].x)
    traces = []
    for left, right in pairwise(rectangles[spot] for spot in in_row):
        leads_right = right.x <= box.x
        ends = [left.sides[2], right.sides[0] - 3] if leads_right else [right.sides[0], left.sides[2] + 3]
        head = {"symbol": "triangle-right" if leads_right else "triangle-left", "size": [0, 7], "opacity": 1}
        arrow = {"x": ends, "y": [box.y] * 2, "mode": "lines+markers", "line": _ATTENTION, "marker": head}
        traces.append(arrow | {"meta": {"owner": name}, "hoverinfo": "skip", "showlegend": False})
    for spot in in_row:
        if spot.span != group["writes"]:
            pill = rectangles[spot]
            attention = np.mean([node["attention"][spot.span] for node in explanation.nodes if node["group"] == name])
            meta = {"owner": name, "group": name, "box": pill.sides, "nodes": {}}
            traces.append(_outline(pill, _FILLS[_fill_of(group)], [(pill, f"{attention:.2f}")]) | {"meta": meta})
    return traces


def link_trace(links: Sequence[Row], points: Float[np.ndarray, "point xy"]) -> Trace:
    """Return the line that these links share, which looks as the strongest of them."""
    strongest = links[0]
    x, y = points.round(1).T.tolist()
    hover = [
        f"{link['sender']} → {link['receiver']}, {INPUTS[link['into']][0]}: {estimate_from_row(link, 'effect'):+z.2f}"
        for link in links
    ]
    return {
        "meta": {"link": [strongest["sender"], strongest["receiver"]]},
        "x": x,
        "y": y,
        "mode": "lines",
        "line": _line(strongest["effect"], INPUTS[strongest["into"]][1]),
        "hoverinfo": "text",
        "hovertext": "<br>".join(hover),
        "showlegend": False,
    }


def link_end_trace(links: Sequence[Row], points: Float[np.ndarray, "point xy"]) -> Trace:
    """Return the mark at which a link arrives: the letters of a head's inputs, or else an arrowhead."""
    strongest = links[0]
    colour = INPUTS[strongest["into"]][1]
    x, y = points[-1]
    outward = np.sign(points[-2, 1] - y)
    trace: Trace = {
        "meta": {"link": [strongest["sender"], strongest["receiver"]]},
        "x": [x],
        "hoverinfo": "skip",
        "showlegend": False,
    }
    if strongest["into"] == "in":
        marker = {"symbol": "triangle-up" if outward > 0 else "triangle-down", "size": 8, "color": colour}
        return trace | {"y": [y + 3 * outward], "mode": "markers", "marker": marker}
    letters = "".join(into for into in "qkv" if any(link["into"] == into for link in links))
    return trace | {
        "y": [y + outward * (LETTER_SIZE / 2 + 0.5)],
        "mode": "markers+text",
        "marker": {
            "size": LETTER_SIZE + 1.5 * (len(letters) - 1),
            "color": "white",
            "line": {"color": colour, "width": 1},
        },
        "text": [letters],
        "textfont": {"size": FONT_SIZE - len(letters)},
    }


def idle_trace(label: Label, x: float, y: float) -> Trace:
    """Return the tokens between two spans, in grey."""
    return {
        "x": [x],
        "y": [y],
        "mode": "text",
        "cliponaxis": False,
        "text": ["<br>".join(map(escape, label.cells))],
        "textfont": {"size": FONT_SIZE - 1, "color": "#59606A"},
        "hoverinfo": "skip",
        "showlegend": False,
    }


def key(explanation: Explanation, links_by_route: dict[Route, list[Row]]) -> list[Trace]:
    """Return an empty trace for each kind of box and line that is in use."""
    drawn = [links[0] for links in links_by_route.values()]
    fills = {_fill_of(group) for group in explanation.groups}
    entries: list[Trace] = [
        {
            "name": name,
            "mode": "markers",
            "marker": {"symbol": "square", "size": 11, "color": _FILLS[fill], "line": _RIM},
        }
        for fill, name in _BOX_KEY.items()
        if fill in fills
    ]
    lines = {"attention": _ATTENTION}
    for into, (name, colour) in INPUTS.items():
        if any(link["into"] == into for link in drawn):
            short_name = "MLP, logits" if into == "in" else f"{into}: {name.removeprefix('into ')}"
            lines[short_name] = {"color": colour, "width": 2}
    if any(link["effect"] < 0 for link in drawn):
        lines["negative"] = _line(-0.3, theme.GREY)
    entries += [{"name": name, "mode": "lines", "line": line} for name, line in lines.items()]
    return [entry | {"x": [None], "y": [None]} for entry in entries]


def _outline(rectangle: Rectangle, fill: str, texts: Sequence[tuple[Rectangle, str]]) -> Trace:
    """Return a rectangle, and after breaks in its line the points that carry its texts."""
    left, top, right, bottom = rectangle.sides
    x: list[float | None] = [left, right, right, left, left]
    y: list[float | None] = [top, top, bottom, bottom, top]
    for place, _ in texts:
        x += [None, place.x]
        y += [None, place.y]
    return {
        "x": x,
        "y": y,
        "text": [""] * 5 + [part for _, text in texts for part in ("", text)],
        "mode": "lines+text",
        "fill": "toself",
        "fillcolor": fill,
        "line": _RIM,
        "textfont": {"size": FONT_SIZE},
        "hoverinfo": "skip",
        "showlegend": False,
    }


def _fill_of(group: Row | None) -> str:
    if group is None:
        return "ends"
    return "against" if group["sign"] < 0 else group["kind"]


def _line(effect: float, colour: str) -> dict[str, Any]:
    """Return a link's line, whose width grows with the root of its effect up to 1."""
    width = 0.5 + 2.5 * np.sqrt(min(1, abs(effect)))
    return {"color": colour, "width": round(float(width), 2), "dash": DOTTED if effect < 0 else "solid"}
