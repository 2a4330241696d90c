"""A study of running text: the heads' effect beside that of random ones."""

from functools import partial
from typing import Any

import numpy as np
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from circuits.plots import theme
from circuits.plots.registry import Figures, figures
from circuits.plots.shaded_text import passages
from circuits.probe.induction.text_result import TextStudy
from circuits.probe.stats import estimate_from_row

_UNIT = "rise in loss (nats)"
_AXES = {
    "distance": "tokens back",
    "match": "tokens that match",
    "position": "position in the window",
}


@figures.register
def _figures(result: TextStudy) -> Figures:
    each = {name: partial(_by, result, name) for name in _AXES}
    return {"kinds": partial(_kinds, result), **each, "passage": partial(passages, result)}


def _effects(result: TextStudy) -> dict[str, tuple[str, str]]:
    own = {"effect": (f"without the {result._noun}", theme.VERMILION)} if result.heads else {}
    return own | ({"random_effect": ("without random ones", theme.GREY)} if result.random_heads else {})


def _hover(rows: list[dict[str, Any]], name: str) -> list[str]:
    return [f"{estimate_from_row(row, name):z.2f}<br>{row['tokens']:,} tokens" for row in rows]


def _kinds(result: TextStudy) -> go.Figure:
    figure, rows = go.Figure(), list(result.kinds)
    for name, (label, colour) in (_effects(result) or {"loss": ("loss", theme.GREY)}).items():
        figure.add_bar(
            y=[f"<b>{row['kind']}</b> <br>{row['share']:.0%} of tokens " for row in rows],
            x=theme.column(rows, name),
            error_x=theme.error_bars_of(rows, name),
            orientation="h",
            name=label,
            marker_color=colour,
            hovertext=_hover(rows, name),
            hoverinfo="text",
        )
    figure.update_yaxes(autorange="reversed").update_xaxes(title=_UNIT if result.heads else "loss (nats)")
    return theme.styled(figure, f"Ablation on text in {result.provenance['model']}", 340, showlegend=True, bargap=0.3)


def _by(result: TextStudy, name: str) -> go.Figure:
    """By position, the loss itself stands above the effects: it is the in-context curve."""
    rows, effects = getattr(result, f"by_{name}"), _effects(result) or {"loss": ("loss", theme.INK)}
    panels = [(kind, effects, f"{kind} tokens") for kind in ("repeat", "misleading")]
    if name == "position":
        panels = [("all", {"loss": ("intact model", theme.INK)}, "loss (nats)")] + [("all", effects, _UNIT)] * bool(
            result.heads
        )
    figure, shown = make_subplots(len(panels), 1, shared_xaxes=True, vertical_spacing=0.06), set()
    for at, (kind, columns, title) in enumerate(panels, 1):
        own = [row for row in rows if row["kind"] == kind]
        for column, (label, colour) in reversed(columns.items()):
            figure.add_scatter(
                x=[_step(row) + 0.06 * (column == "random_effect") for row in own],
                y=theme.column(own, column),
                error_y=theme.error_bars_of(own, column) | {"color": colour},
                mode="lines+markers",
                name=label,
                legendgroup=label,
                showlegend=label not in shown,
                line_color=colour,
                marker_symbol=["circle-open" if np.isnan(row[f"{column}_low"]) else "circle" for row in own],
                hovertext=_hover(own, column),
                hoverinfo="text",
                row=at,
                col=1,
            )
            shown |= {label} if own else set()
        unit = "" if name == "position" else f"<br>{_UNIT if result.heads else 'loss (nats)'}"
        figure.update_yaxes(title=title + unit, title_font_size=12, range=_range(own, list(columns)), row=at)
    ticks = {_step(row): f"{row['last']:,}" for row in rows}
    figure.update_xaxes(
        tickvals=list(ticks), ticktext=list(ticks.values()), showgrid=False, zeroline=False, tickangle=0
    )
    figure.update_xaxes(title=f"{_AXES[name]}, up to", row=len(panels))
    return theme.styled(figure, f"By {name} in {result.provenance['model']}", 480, legend_traceorder="reversed")


def _range(rows: list[dict[str, Any]], columns: list[str]) -> list[float]:
    """The wide interval of a bin with few tokens runs off the panel, and does not flatten the others."""
    values = [0, *(row[name] for row in rows for name in columns)]
    ends = [*values, *(row[name + end] for row in rows for name in columns for end in ("_low", "_high"))]
    span = float(np.ptp(values)) or 1.0
    low, high = max(np.nanmin(ends), min(values) - span / 2), min(np.nanmax(ends), max(values) + span / 2)
    return [low - span / 10, high + span / 10]


def _step(row: dict[str, Any]) -> int:
    return (row["first"] - 1).bit_length()
