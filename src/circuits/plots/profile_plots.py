"""Profiles of heads, a row for each."""

from functools import partial

import numpy as np
import plotly.graph_objects as go

from circuits.plots import theme
from circuits.plots.registry import Figures, figures
from circuits.probe.induction.profiles import Profiles
from circuits.probe.stats import estimate_from_row

_DOTS = {
    "loose": (
        "share of its attention that it keeps",
        {"loose": "other case", "loose_space": "no opening space", "loose_pairs": "your pairs"},
    ),
    "prefers": ("attention to each follower", {"first": "first", "frequent": "most frequent", "nearest": "nearest"}),
}
_MARKS = ((theme.BLUE, "circle"), (theme.ORANGE, "square"), (theme.GREEN, "diamond"))


@figures.register
def _figures(result: Profiles) -> Figures:
    return {"match": partial(_match, result), **{name: partial(_dots, result, name) for name in _DOTS}}


def _framed(figure: go.Figure, result: Profiles, title: str, axis: str) -> go.Figure:
    names = theme.column(result.heads, "head")
    figure.update_yaxes(
        tickvals=list(range(len(names))), ticktext=names, range=[len(names) - 0.5, -0.5], zeroline=False
    )
    title = f"{title} in {result.provenance['model']}"
    return theme.styled(figure.update_xaxes(title=axis), title, 170 + 26 * max(3, len(names)))


def _match(result: Profiles) -> go.Figure:
    """A head's match length is outlined."""
    lengths = [str(point["length"]) for row in result.heads[:1] for point in row["curve"]]
    cells = [
        [*(estimate_from_row(point, "attention") for point in row["curve"]), estimate_from_row(row, "induction")]
        for row in result.heads
    ]
    trace = go.Heatmap(
        z=[[one.value for one in row] for row in cells],
        zmin=0,
        zmax=1,
        colorscale=theme.shade(theme.VERMILION),
        colorbar=theme.colour_bar("attention to the right token"),
        texttemplate="%{z:.2f}",
        hovertext=[[f"{one:.2f}" for one in row] for row in cells],
        hoverinfo="text",
        xgap=2,
        ygap=2,
    )
    figure = go.Figure(trace).update_yaxes(showgrid=False)
    figure.update_xaxes(
        tickvals=list(range(len(lengths) + 1)), ticktext=[*lengths, "all"], showgrid=False, zeroline=False
    )
    for y, row in enumerate(result.heads):
        if row["match_length"]:
            x, line = lengths.index(str(row["match_length"])), {"color": theme.INK, "width": 1.5}
            figure.add_shape(type="rect", x0=x - 0.48, x1=x + 0.48, y0=y - 0.44, y1=y + 0.44, line=line)
    return _framed(figure, result, "Match lengths", "tokens that repeat (outlined: its match length)")


def _dots(result: Profiles, name: str) -> go.Figure:
    figure, (axis, columns) = go.Figure(), _DOTS[name]
    for index, ((column, label), (colour, symbol)) in enumerate(zip(columns.items(), _MARKS, strict=True)):
        values = theme.column(result.heads, column)
        figure.add_scatter(
            x=values,
            y=np.arange(len(values)) + 0.2 * (index - 1),
            error_x=theme.error_bars_of(result.heads, column) | {"color": colour, "width": 0},
            mode="markers",
            marker={"color": colour, "symbol": symbol, "size": 8},
            name=label,
            showlegend=not np.isnan(values).all(),
            hovertext=[f"{row['head']}, {label}: {estimate_from_row(row, column):.2f}" for row in result.heads],
            hoverinfo="text",
        )
    if not any(trace.showlegend for trace in figure.data):
        figure.add_annotation(text="This could not be measured.", showarrow=False, xref="paper", yref="paper")
    title = "Loose matches" if name == "loose" else "Followers that disagree"
    return _framed(figure.update_xaxes(rangemode="tozero").update_layout(showlegend=True), result, title, axis)
