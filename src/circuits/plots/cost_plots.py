"""Figures of how attention scales with context: its FLOPs and memory, and the experiments of `circuits.limits`.

This module must not import torch, so that `circuits cost --plot` starts quickly.
"""

from functools import partial
from itertools import cycle

import plotly.graph_objects as go
from plotly.subplots import make_subplots

from circuits.cost.cost_table import Cost
from circuits.limits.curves import Curves
from circuits.plots import theme
from circuits.plots.registry import Figures, figures

_BYTES_PER_GIB = 2**30
# The columns of the cost table that hold bytes, and their names in the legend. "Scores" are the full matrices QKᵀ. A
# tiled kernel, such as FlashAttention, never holds those, and keeps only one number for each head and query.
_MEMORY_CURVES = {
    "score_bytes_per_layer": "scores, one layer",
    "kv_cache_bytes": "KV cache",
    "tiled_bytes_per_layer": "tiled kernel, one layer",
}


@figures.register
def _cost_figures(result: Cost) -> Figures:
    return {"lengths": partial(_draw_cost_by_length, result)}


def _draw_cost_by_length(result: Cost) -> go.Figure:
    """Draw, against context length, the share of the FLOPs in attention's core (QKᵀ and pattern @ V), and memory."""
    lengths = [row["length"] for row in result.lengths]
    figure = make_subplots(rows=1, cols=2, horizontal_spacing=0.2)

    core_shares = [row["core_share"] for row in result.lengths]
    figure.add_scatter(x=lengths, y=core_shares, name="attention's core", row=1, col=1)
    if None in core_shares:  # The model's config does not tell enough to count its FLOPs.
        figure.add_annotation(text="not known", x=0.5, y=0.5, xref="x domain", yref="y domain", showarrow=False)
    # The crossover is the length at which the core is half of all FLOPs.
    if result.crossover_tokens and lengths[0] <= result.crossover_tokens <= lengths[-1]:
        figure.add_scatter(
            x=[result.crossover_tokens],
            y=[0.5],
            mode="markers",
            name=f"crossover, at {result.crossover_tokens:,} tokens",
            marker={"size": 10, "color": theme.GREY},
            row=1,
            col=1,
        )

    for (column, name), colour in zip(_MEMORY_CURVES.items(), theme.SERIES[1:], strict=False):
        gibibytes = [row[column] / _BYTES_PER_GIB for row in result.lengths]
        figure.add_scatter(x=lengths, y=gibibytes, name=name, line_color=colour, row=1, col=2)

    figure.update_xaxes(theme.length_axis(lengths, "tokens"))
    figure.update_yaxes(title="share of the FLOPs", range=[0, 1], tickformat=".0%", col=1)
    figure.update_yaxes(title="GiB", title_standoff=0, type="log", exponentformat="power", col=2)
    return theme.styled(figure, f"The cost of attention in {result.model}")


@figures.register
def _curves_figures(result: Curves) -> Figures:
    return {"curves": partial(_draw_curves, result)}


def _draw_curves(result: Curves) -> go.Figure:
    """Draw an experiment's measurements as curves, or as markers on a dotted line where theory predicts that line."""
    figure = go.Figure()
    for (name, values), colour in zip(result.measured.items(), cycle(theme.SERIES)):
        mode = "markers" if name in result.predicted else "lines+markers"
        figure.add_scatter(x=result.x, y=values, name=name, mode=mode, line_color=colour, marker_size=8)
        if name in result.predicted:
            line = {"color": colour, "dash": "dot"}
            figure.add_scatter(x=result.x, y=result.predicted[name], name=f"{name}, predicted", mode="lines", line=line)
    if result._log_x:
        figure.update_xaxes(theme.length_axis(result.x.tolist(), result.x_label))
    else:
        figure.update_xaxes(title=result.x_label)
    figure.update_yaxes(title=result.y_label, type="log" if result._log_y else "linear", exponentformat="power")
    return theme.styled(figure, result.title, showlegend=True)
