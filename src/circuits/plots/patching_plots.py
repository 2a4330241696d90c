"""Figures of activation patching, path patching, ablation and direct logit attribution.

A `Sweep` (one intervention for each head, or each layer and position) and an `Attribution` are heatmaps. An `Effect`
(one intervention) is a box plot over the examples. An effect is the metric in the patched run minus that in the
unpatched run.
"""

import math
from functools import partial

import numpy as np
import plotly.graph_objects as go
from jaxtyping import Float

from circuits.plots import theme
from circuits.plots.label_text import escape, token_axis
from circuits.plots.layer_heatmap import (
    MAX_COLUMN_TICKS,
    describe_row,
    hover_grid,
    mark_layers_without_attention,
    signed_heatmap,
)
from circuits.plots.registry import Figures, figures
from circuits.probe.patching.effects import Attribution, Effect, Sweep

_MAX_TITLE_CHARACTERS = 70  # The description of an intervention can list hundreds of heads.


@figures.register
def _sweep_figures(result: Sweep) -> Figures:
    draw = partial(_draw_sweep, result)
    draw_functions: Figures = {
        "effects": partial(draw, result.effects, column="effect", unit=f"effect on {result.metric}"),
        # The gap is the difference in the metric between the clean and the corrupt run.
        "recovered": partial(draw, result.recovered, column="recovered", unit="share of the gap"),
    }
    if result.estimates is not None:  # From attribution patching.
        unit = f"estimated effect on {result.metric}"
        draw_functions["estimates"] = partial(draw, result.estimates, column="effect", unit=unit)
    return draw_functions


def _draw_sweep(result: Sweep, values: Float[np.ndarray, "layer column"], *, column: str, unit: str) -> go.Figure:
    """Draw a sweep's `values`. `column` names the column of its table that has those of MLPs and the embedding."""
    if result.others:  # The senders that are not heads: MLPs and the embedding.
        return _draw_heads_and_mlps(result, values, column=column, title=result._title(), unit=unit)
    hover = hover_grid(result._grid_rows(), values.shape)
    figure = signed_heatmap(values, hover, title=result._title(), unit=unit, x_title=result.axis)
    if result.axis != "position":
        mark_layers_without_attention(figure, result.provenance)
    elif result.tokens:
        _label_positions_with_tokens(figure, result, n_positions=values.shape[1])
    return figure


def _label_positions_with_tokens(figure: go.Figure, result: Sweep, n_positions: int) -> None:
    """Put one clean prompt's tokens on the x axis, and say which prompt it is: the longest of those averaged."""
    # The indices of the pairs of prompts in the mean. Pairs whose positions could not be lined up are left out of it.
    averaged = np.arange(len(result.tokens))[result._averaged]
    longest = max(averaged, key=lambda example: len(result.tokens[example]["clean"]))
    tokens = result.tokens[longest]["clean"]
    source = "the first pair" if longest == 0 else f"row {result.rows[longest]}"
    title = f"position (tokens of {source})"
    if len(averaged) < len(result.tokens):
        title += f"<br>mean of the {len(averaged)} of {len(result.tokens)} pairs of that length"
    figure.update_traces(x=[str(position) for position in range(n_positions)])
    figure.update_xaxes(token_axis(tokens), title=title, tickangle=-90, range=[-0.5, len(tokens) - 0.5])


@figures.register
def _attribution_figures(result: Attribution) -> Figures:
    title = f"Direct logit attribution in {result.provenance['model']}"
    return {"logits": partial(_draw_heads_and_mlps, result, result.logits, column="logits", title=title, unit="logits")}


def _draw_heads_and_mlps(
    result: Sweep | Attribution, head_values: Float[np.ndarray, "layer head"], *, column: str, title: str, unit: str
) -> go.Figure:
    """Draw the heads' values, and to their right a column for the MLPs and a cell for the embedding.

    `column` names the column of the result's table that holds the values of the MLPs and the embedding.
    """
    n_layers, n_heads = head_values.shape
    has_mlps = any(name != "embed" for name in result.others)
    extra_columns = ["MLP", "embed"] if has_mlps else ["embed"]
    extra_shape = (n_layers, len(extra_columns))
    values = np.hstack([head_values, np.full(extra_shape, np.nan)])
    head_hover = np.array(hover_grid(result._grid_rows(), head_values.shape), object)
    hover = np.hstack([head_hover, np.full(extra_shape, "")])
    for row in result._other_rows():
        name = row["head"]  # "embed", "MLP0" and so on.
        cell = (0, -1) if name == "embed" else (int(name.removeprefix("MLP")), n_heads)
        values[cell] = row[column]
        hover[cell] = describe_row(row)

    figure = signed_heatmap(values, hover.tolist(), title=title, unit=unit)
    mark_layers_without_attention(figure, result.provenance)
    figure.add_vline(n_heads - 0.5, line={"color": theme.GREY, "width": 1})
    head_ticks = range(0, n_heads, math.ceil(n_heads / MAX_COLUMN_TICKS))
    return figure.update_xaxes(
        tickvals=[*head_ticks, *range(n_heads, n_heads + len(extra_columns))],
        ticktext=[*map(str, head_ticks), *extra_columns],
    )


@figures.register
def _effect_figures(result: Effect) -> Figures:
    return {"examples": partial(_draw_examples, result)}


def _draw_examples(result: Effect) -> go.Figure:
    """Draw each example's metric in the clean, the patched and the corrupt run."""
    unpatched = result.corrupt if result.direction == "denoise" else result.clean
    effects = result.per_example
    runs = {"clean": result.clean, "patched": unpatched + effects, "corrupt": result.corrupt}
    figure = go.Figure()
    for name, values in runs.items():
        figure.add_box(x=values, name=name, boxpoints="all", pointpos=0, line_width=1)
    title = result.intervention
    if len(title) > _MAX_TITLE_CHARACTERS:
        title = title[:_MAX_TITLE_CHARACTERS] + "..."
    return theme.styled(figure, title, height=280, showlegend=False, xaxis_title=escape(result.metric))
