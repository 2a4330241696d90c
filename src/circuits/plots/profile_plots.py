"""Figures of `circuits.profile_heads`, which asks what each induction head matches. Each has a row for each head.

A *follower* is the token that came after an earlier occurrence of the latest tokens: B in [A][B] ... [A].

- "match": the head's attention to the follower when only the last 1, 2, 4, 8 or 16 tokens match an earlier occurrence.
- "loose": the share of its attention that it keeps when the repeat is not exact, as when it is capitalised.
- "prefers": which follower it attends to when several earlier occurrences have different ones.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
import plotly.graph_objects as go

from circuits.plots import theme
from circuits.plots.error_bars import error_bars_from_rows
from circuits.plots.registry import Figures, figures
from circuits.probe.induction.profiles import Profiles
from circuits.probe.stats import estimate_from_row


class _DotPlot(NamedTuple):
    """A figure with three dots for each head."""

    title: str
    axis_title: str
    why_missing: str  # Shown if no head has any of the three.
    columns: dict[str, str]  # The three columns of the heads' table, and their names in the legend.


_LOOSE_MATCHES = _DotPlot(
    title="Loose matches",
    axis_title="share of its attention that it keeps",
    why_missing="This needs a tokenizer, and a head<br>with an induction pattern.",
    columns={"loose": "other case", "loose_space": "no opening space", "loose_pairs": "your pairs"},
)
_PREFERRED_FOLLOWERS = _DotPlot(
    title="Followers that disagree",
    axis_title="attention to each follower",
    why_missing="This needs a head<br>with an induction pattern.",
    columns={"first": "first", "frequent": "most frequent", "nearest": "nearest"},
)
_DOT_STYLES = ((theme.BLUE, "circle"), (theme.ORANGE, "square"), (theme.GREEN, "diamond"))
_DOT_SPACING = 0.2  # In rows, so that the intervals of a head's three dots do not overlap.


@figures.register
def _profile_figures(result: Profiles) -> Figures:
    return {
        "match": partial(_draw_match_lengths, result),
        "loose": partial(_draw_dots, result, _LOOSE_MATCHES),
        "prefers": partial(_draw_dots, result, _PREFERRED_FOLLOWERS),
    }


def _draw_match_lengths(result: Profiles) -> go.Figure:
    """Draw a heatmap of attention by the number of repeated tokens, and outline each head's match length.

    That length is the fewest repeated tokens that get half of the head's attention on a whole repeat, and that it does
    not drop for a longer match. A head's `curve` has its attention at each number of repeated tokens.
    """
    lengths = [point["length"] for point in result.heads[0]["curve"]] if result.heads else []
    attention = []
    for row in result.heads:
        by_length = [estimate_from_row(point, "attention") for point in row["curve"]]
        whole_repeat = estimate_from_row(row, "induction")
        attention.append([*by_length, whole_repeat])
    trace = go.Heatmap(
        z=[[cell.value for cell in cells] for cells in attention],
        zmin=0,
        zmax=1,
        colorscale=theme.sequential_scale(theme.VERMILION),
        colorbar=theme.colour_bar("attention to the right token"),
        texttemplate="%{z:.2f}",
        hovertext=[[f"{cell:.2f}" for cell in cells] for cells in attention],
        hoverinfo="text",
        xgap=2,
        ygap=2,
    )
    figure = go.Figure(trace).update_yaxes(showgrid=False)
    ticks = [*map(str, lengths), "all"]
    figure.update_xaxes(tickvals=list(range(len(ticks))), ticktext=ticks, showgrid=False, zeroline=False)
    outline = {"color": theme.INK, "width": 1.5}
    for y, row in enumerate(result.heads):
        if row["match_length"]:
            x = lengths.index(row["match_length"])
            figure.add_shape(type="rect", x0=x - 0.48, x1=x + 0.48, y0=y - 0.44, y1=y + 0.44, line=outline)
    return _label_axes(figure, result, "Match lengths", x_title="tokens that repeat (outlined: its match length)")


def _draw_dots(result: Profiles, plot: _DotPlot) -> go.Figure:
    """Draw three dots with intervals for each head. A column that was not measured is left out of the legend."""
    figure = go.Figure()
    for index, (column, legend) in enumerate(plot.columns.items()):
        colour, symbol = _DOT_STYLES[index]
        values = [row[column] for row in result.heads]
        figure.add_scatter(
            x=values,
            y=np.arange(len(values)) + _DOT_SPACING * (index - 1),
            error_x=error_bars_from_rows(result.heads, column) | {"color": colour, "width": 0},
            mode="markers",
            marker={"color": colour, "symbol": symbol, "size": 8},
            name=legend,
            showlegend=not np.isnan(values).all(),
            hovertext=[f"{row['head']}, {legend}: {estimate_from_row(row, column):.2f}" for row in result.heads],
            hoverinfo="text",
        )
    if not any(trace.showlegend for trace in figure.data):
        figure.add_annotation(text=plot.why_missing, showarrow=False, xref="paper", yref="paper")
        figure.update_xaxes(visible=False)
    figure.update_xaxes(rangemode="tozero").update_layout(showlegend=True)
    return _label_axes(figure, result, plot.title, x_title=plot.axis_title)


def _label_axes(figure: go.Figure, result: Profiles, title: str, x_title: str) -> go.Figure:
    """List the heads down the y axis, the first on top, add the titles, and return the figure."""
    heads = [row["head"] for row in result.heads]
    figure.update_yaxes(
        tickvals=list(range(len(heads))), ticktext=heads, range=[len(heads) - 0.5, -0.5], zeroline=False
    )
    figure.update_xaxes(title=x_title)
    return theme.styled(figure, f"{title} in {result.provenance['model']}", height=170 + 26 * max(3, len(heads)))
