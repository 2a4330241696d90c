"""Draw the mechanism that `circuits.explain` found: an example's tokens from left to right, and depth upwards.

The figure has a fixed shape, 5.5 inches wide unless its columns need more, and its axes count pixels. Each box and each
link is a trace, whose `meta` names it for the script of the explanation's page.
"""

from collections.abc import Sequence
from itertools import groupby, pairwise
from math import ceil
from typing import Any, NamedTuple

import numpy as np
import plotly.graph_objects as go
from jaxtyping import Float
from rich.cells import cell_len

from circuits.plots import mechanism_layout, theme
from circuits.plots.edge_diagram import DOTTED, INPUTS, key_height, key_layout
from circuits.plots.label_text import ELLIPSIS, escape, shown_token, wrap
from circuits.plots.mechanism_layout import LETTER_SIZE, Rectangle, Route, Spot
from circuits.plots.token_columns import TokenColumn, token_columns
from circuits.probe.explanation.explanation import Explanation, Row
from circuits.probe.nodes import parse_node
from circuits.probe.stats import estimate_from_row
from circuits.probe.tasks.spans import END

Trace = dict[str, Any]

WEAKEST_DRAWN = 0.1  # The effect below which a link is drawn only if it is the strongest into a group, or out of one.
_MOST_DRAWN = 28  # Links, apart from those.
_FONT_SIZE = 10  # Pixels, which is 7.5 points on paper.
_CHARACTER_WIDTH = 6.0  # Of that font, for capitals and digits.
_LINE_HEIGHT = 11
_PADDING = 3  # Inside a box.
_AXIS_WIDTH = 14  # At the left, for the axis of depth.
_COLUMN_GAP = 4
_IDLE_CHARACTERS = 5  # In a line of the tokens between the spans.
_TOKEN_CHARACTERS = 13  # In a line of a span's tokens or name.
_TOKEN_LINES = 3
_FILLS = {"heads": "#DCEFE8", "against": "#FBE0D0", "MLPs": "#EEEFF1", "ends": "#FFFFFF"}
_BOX_KEY = {"heads": "heads", "MLPs": "MLPs", "against": "suppressing"}
_RIM = {"color": theme.INK, "width": 0.7}
_ATTENTION = {"color": theme.INK, "width": 1.2}
_KEY_COLUMNS = 5
_KEY_SYMBOL_WIDTH = 47
_CAPTION = (
    "A group stands where it writes, with its effect: the faithfulness lost without it. An arrow leads from what it "
    f"reads, with its attention. Wider links have larger effects, and most under {WEAKEST_DRAWN} are left out."
)
_STRIPE = "#F8F8F9"


class Label(NamedTuple):
    """The text of a box: a bold first line, a grid of cells below it, and perhaps a last line."""

    heading: str
    cells: Sequence[str]
    cells_per_line: int = 1
    footer: str = ""

    @property
    def cell_width(self) -> float:
        return _CHARACTER_WIDTH * max(map(cell_len, self.cells), default=0) + 3.5

    @property
    def size(self) -> tuple[float, float]:
        width = max(
            _CHARACTER_WIDTH * cell_len(self.heading), self.cell_width * min(self.cells_per_line, len(self.cells))
        )
        n_lines = 1 + ceil(len(self.cells) / self.cells_per_line) + bool(self.footer)
        return width + 2 * _PADDING, _LINE_HEIGHT * n_lines + 2 * _PADDING

    def cell_rectangles(self, box: Rectangle) -> list[Rectangle]:
        """Where the heading stands in the box, and then each cell. A short last line is centred."""
        top = box.y - box.height / 2 + _PADDING + _LINE_HEIGHT / 2
        rectangles = [Rectangle(box.x, top, box.width, _LINE_HEIGHT)]
        for index in range(len(self.cells)):
            line, place = divmod(index, self.cells_per_line)
            in_line = min(self.cells_per_line, len(self.cells) - line * self.cells_per_line)
            x = box.x + self.cell_width * (place - (in_line - 1) / 2)
            rectangles.append(Rectangle(x, top + _LINE_HEIGHT * (1 + line), self.cell_width, _LINE_HEIGHT))
        return rectangles


def draw_mechanism(explanation: Explanation) -> go.Figure:
    """Draw an explanation that has groups."""
    groups = explanation.groups
    links_by_route = _routes(explanation)
    used_spans = {END, *(spot.span for route in links_by_route for spot in route)}
    used_spans |= {group[key] for group in groups for key in ("reads", "writes")}
    columns = token_columns(explanation, used_spans)

    labels = {Spot(group["group"], group["writes"]): _group_label(group) for group in groups}
    labels |= {Spot("embed", column.span): _token_label(column) for column in columns if column.span is not None}
    labels[Spot("logits", END)] = Label("logits", _lines_of(explanation.example["predicted"], _TOKEN_CHARACTERS))
    sizes = {spot: label.size for spot, label in labels.items()}
    borders = _column_borders(columns, sizes)
    middles = (borders[:-1] + borders[1:]) / 2
    column_x = {column.span: x for column, x in zip(columns, middles, strict=True) if column.span is not None}
    layout = mechanism_layout.lay_out(groups, list(links_by_route), sizes, column_x, borders[-1])

    # Each trace is drawn above those before it.
    traces = [_link_trace(links, layout.lines[route]) for route, links in reversed(links_by_route.items())]
    groups_by_name = {group["group"]: group for group in groups}
    for group in groups:
        traces += _attention_traces(explanation, group, layout.rectangles)
    traces += [
        _box_trace(spot, label, layout.rectangles[spot], groups_by_name.get(spot.owner))
        for spot, label in labels.items()
    ]
    traces += [_link_end_trace(links, layout.lines[route]) for route, links in links_by_route.items()]
    tokens_y = layout.rectangles[Spot("embed", END)].y
    traces += [
        _idle_trace(column, x, tokens_y) for column, x in zip(columns, middles, strict=True) if column.span is None
    ]
    key = _key(explanation, links_by_route)

    figure = go.Figure(traces + key)
    for column, left, right in zip(columns, borders, borders[1:], strict=False):
        if column.span is not None:
            figure.add_shape(
                x0=left + 1, x1=right - 1, y0=0, y1=layout.height, fillcolor=_STRIPE, line_width=0, layer="below"
            )
    figure.add_annotation(
        x=-_AXIS_WIDTH / 2, y=layout.height / 2, text="depth →", textangle=-90, showarrow=False, font_size=_FONT_SIZE
    )
    figure.update_xaxes(visible=False, fixedrange=True, range=[-_AXIS_WIDTH, borders[-1]])
    figure.update_yaxes(visible=False, fixedrange=True, range=[layout.height, 0])
    return _framed(figure, explanation, round(borders[-1]) + _AXIS_WIDTH, ceil(layout.height), key)


def _routes(explanation: Explanation) -> dict[Route, list[Row]]:
    """Return the links that are drawn, the strongest first. Those that start and end alike share a line."""
    writes = {group["group"]: group["writes"] for group in explanation.groups} | {"logits": END}
    routes: dict[Route, list[Row]] = {}
    senders, receivers = {"embed"}, {"logits"}
    for rank, link in enumerate(sorted(explanation.links, key=lambda link: -abs(link["effect"]))):
        is_strong = abs(link["effect"]) >= WEAKEST_DRAWN and rank < _MOST_DRAWN
        if is_strong or link["sender"] not in senders or link["receiver"] not in receivers:
            arrives_at = link["span"] if link["into"] in ("k", "v") else writes[link["receiver"]]
            route = Spot(link["sender"], link["span"]), Spot(link["receiver"], arrives_at)
            routes.setdefault(route, []).append(link)
            senders.add(link["sender"])
            receivers.add(link["receiver"])
    return routes


def _group_label(group: Row) -> Label:
    heading = f"{group['group']} {group['effect']:+z.2f}".replace("-", "−")
    if group["kind"] == "heads":
        # A group that attends within its own span has no pill to say so.
        footer = f"within: {group['attention']:.2f}" if group["reads"] == group["writes"] else ""
        return Label(heading, group["nodes"], 2 if len(group["nodes"]) <= 12 else 3, footer)
    return Label(heading, _runs_of_mlps(group["nodes"]))


def _runs_of_mlps(names: Sequence[str]) -> list[str]:
    """Return MLPs' names with consecutive layers as a range, such as "MLP0–4"."""
    layers = [parse_node(name).layer for name in names]
    runs = [[layer for _, layer in run] for _, run in groupby(enumerate(layers), key=lambda pair: pair[1] - pair[0])]
    return [f"MLP{run[0]}" if len(run) == 1 else f"MLP{run[0]}–{run[-1]}" for run in runs]


def _token_label(column: TokenColumn) -> Label:
    return Label(shown_token(column.span or "", 2 * _TOKEN_CHARACTERS), _lines_of(column.tokens, _TOKEN_CHARACTERS))


def _lines_of(tokens: Sequence[str], n_characters: int) -> list[str]:
    """Return tokens on a few short lines. Of too many, the first are left out."""
    lines: list[str] = []
    for token in tokens:
        text = shown_token(token.strip(" ") or token, n_characters + 2)
        joint = " " if token.startswith(" ") else ""
        if lines and cell_len(lines[-1] + joint + text) <= n_characters + (0 if joint else 2):
            lines[-1] += joint + text
        else:
            lines.append(text)
    return lines if len(lines) <= _TOKEN_LINES else [ELLIPSIS, *lines[1 - _TOKEN_LINES :]]


def _column_borders(
    columns: Sequence[TokenColumn], sizes: dict[Spot, tuple[float, float]]
) -> Float[np.ndarray, "border"]:
    """Return where the columns meet. Each holds its boxes, and all are widened alike to the width of a paper."""
    widths = []
    for column in columns:
        if column.span is None:
            widths.append(Label("", _lines_of(column.tokens, _IDLE_CHARACTERS)).cell_width * 0.8)
        else:
            widths.append(max(size[0] for spot, size in sizes.items() if spot.span == column.span) + _COLUMN_GAP)
    borders = np.cumsum([0, *widths])
    return borders * max(1, (theme.PAPER_WIDTH - _AXIS_WIDTH - 2 * _PADDING) / borders[-1])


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
        "textfont": {"size": _FONT_SIZE},
        "hoverinfo": "skip",
        "showlegend": False,
    }


def _fill_of(group: Row | None) -> str:
    if group is None:
        return "ends"
    return "against" if group["sign"] < 0 else group["kind"]


def _box_trace(spot: Spot, label: Label, box: Rectangle, group: Row | None) -> Trace:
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


def _attention_traces(explanation: Explanation, group: Row, rectangles: dict[Spot, Rectangle]) -> list[Trace]:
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


def _line(effect: float, colour: str) -> dict[str, Any]:
    """Return a link's line, whose width grows with the root of its effect up to 1."""
    width = 0.5 + 2.5 * np.sqrt(min(1, abs(effect)))
    return {"color": colour, "width": round(float(width), 2), "dash": DOTTED if effect < 0 else "solid"}


def _link_trace(links: Sequence[Row], points: Float[np.ndarray, "point xy"]) -> Trace:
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


def _link_end_trace(links: Sequence[Row], points: Float[np.ndarray, "point xy"]) -> Trace:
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
        "textfont": {"size": _FONT_SIZE - len(letters)},
    }


def _idle_trace(column: TokenColumn, x: float, y: float) -> Trace:
    return {
        "x": [x],
        "y": [y],
        "mode": "text",
        "text": ["<br>".join(map(escape, _lines_of(column.tokens, _IDLE_CHARACTERS)))],
        "textfont": {"size": _FONT_SIZE - 1, "color": "#59606A"},
        "hoverinfo": "skip",
        "showlegend": False,
    }


def _key(explanation: Explanation, links_by_route: dict[Route, list[Row]]) -> list[Trace]:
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
            lines["MLP, logits" if into == "in" else f"{into}: {name.removeprefix('into ')}"] = {
                "color": colour,
                "width": 2,
            }
    if any(link["effect"] < 0 for link in drawn):
        lines["negative"] = _line(-0.3, theme.GREY)
    entries += [{"name": name, "mode": "lines", "line": line} for name, line in lines.items()]
    return [entry | {"x": [None], "y": [None]} for entry in entries]


def _framed(figure: go.Figure, explanation: Explanation, width: int, height: int, key: list[Trace]) -> go.Figure:
    """Give the drawing of this size its title and its legend."""
    title = f"<b>The mechanism in {escape(explanation.provenance['model'])}</b>"
    heading = (
        f"{title}<br><span style='font-size:{_FONT_SIZE}px'>{wrap(_subtitle(explanation), round(width / 4.5))}</span>"
    )
    key_title = wrap(_CAPTION, round(width / 4.5))
    top = 22 + 17 * heading.count("<br>")
    bottom = key_height(key, _KEY_COLUMNS) + 13 * key_title.count("<br>")
    figure = theme.styled(
        figure,
        title="",
        width=width + 2 * _PADDING,
        height=top + height + bottom,
        margin={"l": _PADDING, "r": _PADDING, "t": top, "b": bottom, "autoexpand": False},
        hovermode="closest",
        legend=key_layout(key_title, y=0) | {"entrywidth": width // _KEY_COLUMNS - _KEY_SYMBOL_WIDTH},
    )
    return figure.update_layout(title={"text": heading, "font_size": 13, "y": 1, "pad_t": 16})


def _subtitle(explanation: Explanation) -> str:
    """Say how faithful the circuit is, and how much of that the drawn groups leave out."""
    faithfulness = estimate_from_row(explanation.conditions["placed"], "faithfulness")
    examples = "" if explanation.provenance["held_out"] else ", with no pairs held out"
    subtitle = f"{len(explanation.edges):,} edges, with a faithfulness of {faithfulness:z.0%}{examples}."
    if explanation.remainder != 0 and not np.isnan(explanation.remainder):
        subtitle += f" Nodes that are not drawn hold {explanation.remainder:z.0%} of it."
    return subtitle
