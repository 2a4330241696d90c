"""The heatmap that many figures share: a row for each layer, and a column for each head or position."""

import math
from collections.abc import Callable
from itertools import groupby
from typing import Any

import numpy as np
import plotly.graph_objects as go
from jaxtyping import Float

from circuits.plots import theme
from circuits.plots.label_text import with_spaces

Row = dict[str, Any]  # A row of a result's table, which describes one cell.

MAX_COLUMN_TICKS = 16  # More labels would overlap on a phone.
MAX_LAYER_TICKS = 32  # More would overlap at the figure's greatest height.


def layer_heatmap(trace: go.Heatmap, title: str, x_title: str = "head") -> go.Figure:
    """Make a figure of a [layer, column] trace, whose cells stay a readable size from 2 heads to thousands."""
    n_layers, n_columns = np.shape(trace.z)
    gap = _pixels_between_cells(max(n_layers, n_columns))
    axis = {"showgrid": False, "zeroline": False, "showline": False, "constrain": "domain"}
    figure = go.Figure(trace.update(xgap=gap, ygap=gap))
    figure.update_xaxes(axis, title=x_title, dtick=math.ceil(n_columns / MAX_COLUMN_TICKS), constraintoward="left")
    figure.update_yaxes(axis, title="layer", dtick=math.ceil(n_layers / MAX_LAYER_TICKS), autorange="reversed")
    if n_columns < 6:  # A few cells stay square, and are not stretched over the figure's width.
        figure.update_yaxes(scaleanchor="x")
    return theme.styled(figure, title, height=150 + int(np.clip(32 * n_layers, 130, 640)))


def _pixels_between_cells(cells_per_side: int) -> int:
    if cells_per_side <= 20:
        return 2
    if cells_per_side <= 64:
        return 1
    return 0


def signed_heatmap(
    values: Float[np.ndarray, "layer column"], hover: list[list[str]], *, title: str, unit: str, x_title: str = "head"
) -> go.Figure:
    """Make a heatmap of values of either sign. Zero is pale, and a cell that was not measured (NaN) is blank."""
    limit = float(np.nan_to_num(np.abs(values)).max())
    if limit == 0:
        limit = 1.0
    trace = go.Heatmap(
        z=values, zmin=-limit, zmax=limit, colorscale=theme.DIVERGING_SCALE, hovertext=hover, hoverinfo="text"
    )
    return layer_heatmap(trace.update(colorbar=theme.colour_bar(unit)), title, x_title)


def mark_layers_without_attention(figure: go.Figure, provenance: dict[str, Any]) -> go.Figure:
    """Write "no attention" across each run of layers that have none, as in a hybrid model, and return the figure."""
    layers = provenance["layers_without_attention"]
    # Consecutive layers have the same difference between their number and their index in the list.
    for _, run in groupby(layers, key=lambda layer: layer - layers.index(layer)):
        figure.add_annotation(
            text="no attention",
            x=0.5,
            xref="x domain",
            y=np.mean(list(run)),
            showarrow=False,
            font={"size": 11, "color": "#59606A"},
        )
    return figure


def describe_row(row: Row) -> str:
    """Return a hover text with a line for each of a row's values that is not NaN."""
    lines = []
    for name, value in row.items():
        if not isinstance(value, float):
            lines.append(f"{with_spaces(name)}: {value}")
        elif not math.isnan(value):
            lines.append(f"{with_spaces(name)}: {value:.3f}")
    return "<br>".join(lines)


def hover_grid(
    rows: list[Row], shape: tuple[int, ...], describe: Callable[[Row], str] = describe_row
) -> list[list[str]]:
    """Return each cell's hover text, from a table that has a row for each cell, layer by layer."""
    return np.reshape([describe(row) for row in rows], shape).tolist()
