"""Heatmaps of a head's OV or QK circuit, with tokens on both axes. A head that copies or matches has a diagonal."""

import math
from functools import partial

import numpy as np
import plotly.graph_objects as go
from jaxtyping import Int
from plotly.subplots import make_subplots

from circuits.plots import theme
from circuits.plots.label_text import escape, token_axis, wrap
from circuits.plots.registry import Figures, figures
from circuits.probe.weights.table_result import CircuitTable, SideBySide

_TOKENS_SHOWN = 16  # So few that each has a label. Among a thousand, the diagonal would be thinner than a pixel.
_MAX_TOKENS_SHOWN_WHOLE = 50  # A table of up to so many is not thinned out: its tokens were probably chosen by hand.
_PANELS_PER_ROW = 2
_PANEL_HEIGHT = 460  # Pixels.
_CAPTION_CHARACTERS = 20  # As many as fit above one of two panels on a phone.


@figures.register
def _table_figures(result: CircuitTable) -> Figures:
    return {"table": partial(_draw_table, result)}


@figures.register
def _side_by_side_figures(group: SideBySide) -> Figures:
    return {"tables": partial(side_by_side, group.tables)}


def _draw_table(result: CircuitTable) -> go.Figure:
    figure = make_subplots()
    _add_heatmap(figure, result, row=1, column=1)
    unit = "logits" if result.circuit == "ov" else "attention logits"
    figure.update_traces(showscale=True, colorbar=theme.colour_bar(unit))
    subtitle = f"In {result.provenance['model']}, a row's own token is {_rank_and_lead(result)}."
    if len(_shown_tokens(result)) < len(result.tokens):
        subtitle += f" {_TOKENS_SHOWN} tokens are shown."
    return theme.styled(figure, result._name, height=_PANEL_HEIGHT, subtitle=subtitle)


def side_by_side(results: tuple[CircuitTable, ...]) -> go.Figure:
    """Draw a panel for each table, with its own colour scale."""
    n_rows = math.ceil(len(results) / _PANELS_PER_ROW)
    captions = []
    for result in results:
        heading = wrap(f"{result.provenance['model']}: {result._name.replace(' circuit', '')}", _CAPTION_CHARACTERS)
        captions.append(f"<b>{heading}</b><br>{wrap(_rank_and_lead(result), _CAPTION_CHARACTERS)}")
    figure = make_subplots(
        rows=n_rows,
        cols=min(_PANELS_PER_ROW, len(results)),
        subplot_titles=captions,
        horizontal_spacing=0.3,  # On a phone, this just holds the tokens of the second panel.
        vertical_spacing=0.5 / n_rows,
    )
    for index, result in enumerate(results):
        row, column = divmod(index, _PANELS_PER_ROW)
        _add_heatmap(figure, result, row + 1, column + 1)
    figure.update_annotations(font_size=12).update_xaxes(title_font_size=12).update_yaxes(title_font_size=12)
    subtitle = (
        "Captions say how a row's own token ranks, and its lead in logits. Orange is positive and purple negative. "
        "Each panel has its own scale, and may show only a sample."
    )
    return theme.styled(figure, "Circuits as tables of tokens", _PANEL_HEIGHT * n_rows + 40, subtitle, margin_t=125)


def _shown_tokens(result: CircuitTable) -> Int[np.ndarray, "shown"]:
    """Return the indices of the tokens to show. They are evenly spaced, whatever their entries are."""
    n_tokens = len(result.tokens)
    if n_tokens <= _MAX_TOKENS_SHOWN_WHOLE:
        return np.arange(n_tokens)
    return np.linspace(0, n_tokens - 1, _TOKENS_SHOWN).round().astype(int)


def _rank_and_lead(result: CircuitTable) -> str:
    return f"first in {result.top1:.0%} of {len(result.tokens):,} rows, lead {result.lead:+z.1f}"


def _add_heatmap(figure: go.Figure, result: CircuitTable, row: int, column: int) -> None:
    shown = _shown_tokens(result)
    entries = result.table[np.ix_(shown, shown)].astype(np.float32)
    limit = float(np.abs(entries).max(initial=1e-6))
    positions = [str(position) for position in range(len(shown))]
    heatmap = go.Heatmap(
        x=positions,
        y=positions,
        z=entries,
        zmin=-limit,
        zmax=limit,
        colorscale=theme.DIVERGING_SCALE,
        showscale=False,
        hovertemplate="row %{y}, column %{x}: %{z:+.2f}<extra></extra>",
    )
    figure.add_trace(heatmap, row=row, col=column)

    if result.circuit == "ov":
        row_title, column_title = "attended token", "raised token"
    elif result.through:
        row_title, column_title = "query's token", f"token read by {escape(result.through)}"
    else:
        row_title, column_title = "query's token", "key's token"
    axis = token_axis([result.tokens[index] for index in shown])
    figure.update_xaxes(axis, tickangle=-90, title=column_title, row=row, col=column)
    figure.update_yaxes(axis, autorange="reversed", title=row_title, row=row, col=column)
