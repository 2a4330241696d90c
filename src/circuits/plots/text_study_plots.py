"""Figures of `circuits.study_text`: how the loss on a text rises when heads are ablated, beside random heads.

Each predicted token is of one kind. It is a `repeat` if it has followed the current token before, `misleading` if only
other tokens have, and `new` if the current token has not come before. The result has tables of means by kind, and by
bins of three quantities: the distance back to the current token's earlier occurrence, the number of tokens that match
there, and the position in the context. A bin runs from `first` to `last`, and bins double: 1, 2, 3-4, 5-8, ...

In a table's row, `effect` is the rise in loss without the studied heads, and `random_effect` that without random ones.
"""

from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from circuits.plots import theme
from circuits.plots.error_bars import error_bars_from_rows
from circuits.plots.registry import Figures, figures
from circuits.plots.shaded_text import passage_figures
from circuits.probe.induction.text_result import TextStudy
from circuits.probe.stats import estimate_from_row

Row = dict[str, Any]

_EFFECT_UNIT = "rise in loss (nats)"
_LOSS_UNIT = "loss (nats)"
_X_TITLES = {"distance": "tokens back", "match": "tokens that match", "position": "position in the window"}
_BIN_NAMES = {"distance": "distance", "match": "length of match", "position": "position"}
_RANDOM_OFFSET = 0.06  # In bins. The random heads' points stand to the right, so that error bars do not overlap.


class _Series(NamedTuple):
    """A column of the result's tables, and how it is drawn."""

    column: str
    legend: str
    colour: str


class _Panel(NamedTuple):
    """A panel of curves, for the tokens of one kind or for "all"."""

    token_kind: str
    series: list[_Series]
    y_title: str


@figures.register
def text_study_figures(result: TextStudy) -> Figures:
    """List a study's figures: its effects by kind of token and by three kinds of bin, and each of its passages."""
    return {
        "kinds": partial(_draw_by_kind, result),
        "distance": partial(_draw_bins, result, "distance", result.by_distance),
        "match": partial(_draw_bins, result, "match", result.by_match),
        "position": partial(_draw_bins, result, "position", result.by_position),
        **passage_figures(result),
    }


def _series_to_draw(result: TextStudy, loss_colour: str) -> list[_Series]:
    """Return the effects of the studied and of the random heads, or the loss itself if nothing was ablated."""
    series = []
    if result.heads:  # The noun is "heads", or "nodes" if an MLP is among them.
        series.append(_Series("effect", f"without the {result._noun}", theme.VERMILION))
    if result.random_heads:
        series.append(_Series("random_effect", "without random ones", theme.GREY))
    if not series:
        series.append(_Series("loss", "loss", loss_colour))
    return series


def _unit(result: TextStudy) -> str:
    return _EFFECT_UNIT if result.heads else _LOSS_UNIT


def _hover_texts(rows: Sequence[Row], column: str) -> list[str]:
    return [f"{estimate_from_row(row, column):z.2f}<br>{row['tokens']:,} tokens" for row in rows]


def _draw_by_kind(result: TextStudy) -> go.Figure:
    """Draw a group of bars for each kind of token."""
    rows = result.kinds
    figure = go.Figure()
    for series in _series_to_draw(result, loss_colour=theme.GREY):
        figure.add_bar(
            y=[f"<b>{row['kind']}</b> <br>{row['share']:.0%} of tokens " for row in rows],
            x=[row[series.column] for row in rows],
            error_x=error_bars_from_rows(rows, series.column),
            orientation="h",
            name=series.legend,
            marker_color=series.colour,
            hovertext=_hover_texts(rows, series.column),
            hoverinfo="text",
        )
    figure.update_yaxes(autorange="reversed").update_xaxes(title=_unit(result))
    title = f"Ablation on text in {result.provenance['model']}"
    return theme.styled(figure, title, height=340, showlegend=True, bargap=0.3)


def _panels(result: TextStudy, binned_by: str) -> list[_Panel]:
    """Return a figure's panels. By position, the top one is the intact loss: the in-context learning curve."""
    series = _series_to_draw(result, loss_colour=theme.INK)
    if binned_by != "position":
        return [_Panel(kind, series, f"{kind} tokens<br>{_unit(result)}") for kind in ("repeat", "misleading")]
    panels = [_Panel("all", [_Series("loss", "intact model", theme.INK)], _LOSS_UNIT)]
    if result.heads:
        panels.append(_Panel("all", series, _EFFECT_UNIT))
    return panels


def _draw_bins(result: TextStudy, binned_by: str, table: Sequence[Row]) -> go.Figure:
    """Draw curves over the bins of distance, match length or position."""
    panels = _panels(result, binned_by)
    figure = make_subplots(rows=len(panels), cols=1, shared_xaxes=True, vertical_spacing=0.06)
    in_legend = set()
    for panel_number, panel in enumerate(panels, start=1):
        rows = [row for row in table if row["kind"] == panel.token_kind]
        for series in reversed(panel.series):  # The studied heads are drawn last, and so on top.
            figure.add_trace(_curve(rows, series, showlegend=series.legend not in in_legend), row=panel_number, col=1)
            if rows:  # Plotly shows no entry for an empty trace.
                in_legend.add(series.legend)
        y_range = _y_range(rows, [series.column for series in panel.series])
        if ends := _cut_ends(rows, panel.series, y_range):
            figure.add_trace(ends.update(showlegend=ends.name not in in_legend), row=panel_number, col=1)
            in_legend.add(ends.name)
        figure.update_yaxes(title=panel.y_title, title_font_size=12, range=y_range, row=panel_number)
    ticks = {_bin_index(row): f"{row['last']:,}" for row in table}
    figure.update_xaxes(
        tickvals=list(ticks), ticktext=list(ticks.values()), showgrid=False, zeroline=False, tickangle=0
    )
    figure.update_xaxes(title=f"{_X_TITLES[binned_by]}, up to", row=len(panels))
    title = f"Loss on text by {_BIN_NAMES[binned_by]}, in {result.provenance['model']}"
    return theme.styled(figure, title, height=480, legend_traceorder="reversed")


def _curve(rows: list[Row], series: _Series, *, showlegend: bool) -> go.Scatter:
    """Return a curve with a point for each bin. A point without an interval is hollow."""
    return go.Scatter(
        x=[_x_of(row, series) for row in rows],
        y=[row[series.column] for row in rows],
        error_y=error_bars_from_rows(rows, series.column) | {"color": series.colour},
        mode="lines+markers",
        name=series.legend,
        legendgroup=series.legend,
        showlegend=showlegend,
        line_color=series.colour,
        marker_symbol=["circle-open" if np.isnan(row[f"{series.column}_low"]) else "circle" for row in rows],
        hovertext=_hover_texts(rows, series.column),
        hoverinfo="text",
    )


def _x_of(row: Row, series: _Series) -> float:
    return _bin_index(row) + (_RANDOM_OFFSET if series.column == "random_effect" else 0.0)


def _cut_ends(rows: list[Row], all_series: list[_Series], y_range: list[float]) -> go.Scatter | None:
    """Return a triangle at the panel's edge for each interval that runs past it, or None if none does."""
    ends = []
    for series, row in product(all_series, rows):
        estimate = estimate_from_row(row, series.column)
        if estimate.low < y_range[0]:
            ends.append((_x_of(row, series), y_range[0], "triangle-down", series.colour))
        if estimate.high > y_range[1]:
            ends.append((_x_of(row, series), y_range[1], "triangle-up", series.colour))
    if not ends:
        return None
    x, y, symbols, colours = zip(*ends, strict=True)
    marker = {"symbol": symbols, "color": colours, "size": 7}
    return go.Scatter(
        x=x, y=y, mode="markers", marker=marker, name="the interval runs on", cliponaxis=False, hoverinfo="skip"
    )


def _y_range(rows: list[Row], columns: list[str]) -> list[float]:
    """Return a range that holds zero, every value, and their intervals up to half the values' span on each side.

    The wide interval of a bin with few tokens then runs off the panel, and does not flatten the other bins.
    """
    estimates = [estimate_from_row(row, column) for row in rows for column in columns]
    values = [0, *(estimate.value for estimate in estimates)]
    with_intervals = values + [estimate.low for estimate in estimates] + [estimate.high for estimate in estimates]
    span = float(np.ptp(values))
    if span == 0:
        span = 1.0
    low = max(np.nanmin(with_intervals), min(values) - span / 2)
    high = min(np.nanmax(with_intervals), max(values) + span / 2)
    return [low - span / 10, high + span / 10]


def _bin_index(row: Row) -> int:
    """Return 0 for the bin that starts at 1, then 1 for 2, 2 for 3-4, 3 for 5-8, and so on."""
    return (row["first"] - 1).bit_length()
