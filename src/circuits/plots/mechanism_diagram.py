"""Draw the mechanism that `circuits.explain` found: an example's tokens from left to right, and depth upwards.

The figure has a fixed shape, 5.5 inches wide unless its columns need more, and its axes count pixels.
"""

from collections.abc import Sequence
from math import ceil

import numpy as np
import plotly.graph_objects as go
from jaxtyping import Float

from circuits.plots import mechanism_layout, theme
from circuits.plots import mechanism_marks as marks
from circuits.plots.edge_diagram import key_height, key_layout
from circuits.plots.label_text import escape, wrap
from circuits.plots.mechanism_labels import FONT_SIZE, group_label, idle_label, logits_label, token_label
from circuits.plots.mechanism_layout import Route, Spot
from circuits.plots.mechanism_marks import Trace
from circuits.plots.token_columns import TokenColumn, token_columns
from circuits.probe.explanation.explanation import Explanation, Row
from circuits.probe.stats import estimate_from_row
from circuits.probe.tasks.spans import END

_WEAKEST_DRAWN = 0.1  # The effect below which a link is drawn only if it is the strongest into a group, or out of one.
_MOST_DRAWN = 28  # Links, apart from those.
_MARGIN = 3
_AXIS_WIDTH = 14  # At the left, for the axis of depth.
_COLUMN_GAP = 4
_IDLE_WIDTH = 0.8  # Of a box's cell. The tokens between the spans have a smaller font.
_KEY_COLUMNS = 5
_KEY_SYMBOL_WIDTH = 47
_CAPTION = (
    "A group stands where it writes, with its effect: the faithfulness lost without it. An arrow leads from what it "
    f"reads, with its attention. Wider links have larger effects, and most under {_WEAKEST_DRAWN} are left out."
)
_STRIPE = "#F8F8F9"


def draw_mechanism(explanation: Explanation) -> go.Figure:
    """Draw an explanation that has groups."""
    groups = explanation.groups
    links_by_route = _routes(explanation)
    used_spans = {END, *(spot.span for route in links_by_route for spot in route)}
    used_spans |= {group[key] for group in groups for key in ("reads", "writes")}
    columns = token_columns(explanation, used_spans)

    labels = {Spot(group["group"], group["writes"]): group_label(group) for group in groups}
    labels |= {Spot("embed", column.span): token_label(column) for column in columns if column.span is not None}
    labels[Spot("logits", END)] = logits_label(explanation)
    sizes = {spot: label.size for spot, label in labels.items()}
    borders = _column_borders(columns, sizes)
    middles = (borders[:-1] + borders[1:]) / 2
    column_x = {column.span: x for column, x in zip(columns, middles, strict=True) if column.span is not None}
    layout = mechanism_layout.lay_out(groups, list(links_by_route), sizes, column_x, borders[-1])

    # Each trace is drawn above those before it.
    traces = [marks.link_trace(links, layout.lines[route]) for route, links in reversed(links_by_route.items())]
    groups_by_name = {group["group"]: group for group in groups}
    for group in groups:
        traces += marks.attention_traces(explanation, group, layout.rectangles)
    traces += [
        marks.box_trace(spot, label, layout.rectangles[spot], groups_by_name.get(spot.owner))
        for spot, label in labels.items()
    ]
    traces += [marks.link_end_trace(links, layout.lines[route]) for route, links in links_by_route.items()]
    tokens_y = layout.rectangles[Spot("embed", END)].y
    for column, x in zip(columns, middles, strict=True):
        if column.span is None:
            traces.append(marks.idle_trace(idle_label(column), x, tokens_y))
    key = marks.key(explanation, links_by_route)

    figure = go.Figure(traces + key)
    for column, left, right in zip(columns, borders, borders[1:], strict=False):
        if column.span is not None:
            figure.add_shape(
                x0=left + 1, x1=right - 1, y0=0, y1=layout.height, fillcolor=_STRIPE, line_width=0, layer="below"
            )
    figure.add_annotation(
        x=-_AXIS_WIDTH / 2, y=layout.height / 2, text="depth →", textangle=-90, showarrow=False, font_size=FONT_SIZE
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
        is_strong = abs(link["effect"]) >= _WEAKEST_DRAWN and rank < _MOST_DRAWN
        if is_strong or link["sender"] not in senders or link["receiver"] not in receivers:
            arrives_at = link["span"] if link["into"] in ("k", "v") else writes[link["receiver"]]
            route = Spot(link["sender"], link["span"]), Spot(link["receiver"], arrives_at)
            routes.setdefault(route, []).append(link)
            senders.add(link["sender"])
            receivers.add(link["receiver"])
    return routes


def _column_borders(
    columns: Sequence[TokenColumn], sizes: dict[Spot, tuple[float, float]]
) -> Float[np.ndarray, "border"]:
    """Return where the columns meet. Each holds its boxes, and all are widened alike to the width of a paper."""
    widths = []
    for column in columns:
        if column.span is None:
            widths.append(idle_label(column).cell_width * _IDLE_WIDTH)
        else:
            widths.append(max(size[0] for spot, size in sizes.items() if spot.span == column.span) + _COLUMN_GAP)
    borders = np.cumsum([0, *widths])
    return borders * max(1, (theme.PAPER_WIDTH - _AXIS_WIDTH - 2 * _MARGIN) / borders[-1])


def _framed(figure: go.Figure, explanation: Explanation, width: int, height: int, key: list[Trace]) -> go.Figure:
    """Give the drawing of this size its title and its legend."""
    title = f"<b>The mechanism in {escape(explanation.provenance['model'])}</b>"
    heading = (
        f"{title}<br><span style='font-size:{FONT_SIZE}px'>{wrap(_subtitle(explanation), round(width / 4.5))}</span>"
    )
    key_title = wrap(_CAPTION, round(width / 4.5))
    top = 22 + 17 * heading.count("<br>")
    bottom = key_height(key, _KEY_COLUMNS) + 13 * key_title.count("<br>")
    figure = theme.styled(
        figure,
        title="",
        width=width + 2 * _MARGIN,
        height=top + height + bottom,
        margin={"l": _MARGIN, "r": _MARGIN, "t": top, "b": bottom, "autoexpand": False},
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
