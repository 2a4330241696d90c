"""Heatmaps of attention patterns, with query tokens down the side and key tokens along the bottom."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import plotly.graph_objects as go
from jaxtyping import Float
from plotly.subplots import make_subplots

from circuits.plots import theme
from circuits.plots.label_text import token_axis
from circuits.plots.registry import Figures, figures
from circuits.probe.attention.patterns import Attention

_MAX_PATTERNS = 6  # Heads in the default figure. Each head also has a figure of its own.
_PATTERNS_PER_ROW = 2  # More would leave no room for their tokens.


@figures.register
def _attention_figures(result: Attention) -> Figures:
    heads = list(result.patterns)
    single_heads = {head: partial(_draw_patterns, result, [head]) for head in heads}
    return {"patterns": partial(_draw_patterns, result, heads[:_MAX_PATTERNS]), **single_heads}


def _draw_patterns(result: Attention, heads: list[str]) -> go.Figure:
    """Draw a panel for each of these heads, with one colour bar for all, which the first trace carries."""
    n_columns = min(_PATTERNS_PER_ROW, len(heads))
    n_rows = math.ceil(len(heads) / _PATTERNS_PER_ROW)
    panel_titles = heads if len(heads) > 1 else None
    figure = make_subplots(rows=n_rows, cols=n_columns, subplot_titles=panel_titles, horizontal_spacing=0.16)
    for index, head in enumerate(heads):
        row, column = divmod(index, n_columns)
        figure.add_trace(pattern_trace(result.patterns[head]), row=row + 1, col=column + 1)
    figure.update_traces(showscale=True, colorbar=theme.colour_bar("attention"), selector=0)
    label_patterns(figure, result.tokens)

    head_names = ", ".join(heads)
    if 1 < len(heads) < len(result.patterns):
        head_names += " (the first of those asked for)"
    title = f"Attention of {head_names} in {result.provenance['model']}"
    panel_height = int(np.clip(200 + 14 * len(result.tokens), 380, 900 // n_columns + 50))
    subtitle = result._mean_of.capitalize()  # Such as "The mean of 8 prompts". It is empty for a single prompt.
    return theme.styled(figure, title, height=panel_height * n_rows, subtitle=subtitle)


def pattern_trace(pattern: Float[np.ndarray, "query key"], colour: str = theme.INK) -> go.Heatmap:
    """Return the heatmap of one attention pattern. Keys after the query are blank."""
    positions = [str(position) for position in range(len(pattern))]
    key_is_later = np.triu(np.ones(pattern.shape, bool), 1)
    return go.Heatmap(
        x=positions,
        y=positions,
        z=np.where(key_is_later, np.nan, pattern),
        zmin=0,
        zmax=1,
        colorscale=theme.sequential_scale(colour),
        showscale=False,
        hoverongaps=False,
        hovertemplate="%{z:.2f} from %{y} to %{x}<extra></extra>",
    )


def label_patterns(figure: go.Figure, tokens: Sequence[str]) -> go.Figure:
    """Put the tokens on both axes of every pattern in a figure, make the cells square, and return the figure."""
    figure.update_xaxes(token_axis(tokens), tickangle=-90, title="key: attended to")
    figure.update_yaxes(token_axis(tokens), autorange="reversed")
    figure.update_layout(yaxis_title="query: attending from")
    # A figure without subplots does not name the x axis that its y axis is anchored to.
    return figure.for_each_yaxis(lambda axis: axis.update(scaleanchor=axis.anchor or "x"))
