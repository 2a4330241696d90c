"""Heatmaps of every head in a model: labels and attention scores, copying by OV circuits, and composition scores.

A head's attention scores are its mean attention to the keys of some pattern, such as the previous token, and its label
names the pattern that stands out. `KINDS` describes each label, and `scored_kinds()` lists those that have a score map.
"""

import math
from functools import partial
from typing import Any

import numpy as np
import plotly.graph_objects as go
from jaxtyping import Float

from circuits.plots import theme
from circuits.plots.label_text import with_spaces
from circuits.plots.layer_heatmap import hover_grid, layer_heatmap, mark_layers_without_attention, signed_heatmap
from circuits.plots.registry import Figures, figures
from circuits.probe.attention.head_kinds import ABSENT, KINDS, kinds_by_rank, scored_kinds
from circuits.probe.attention.head_scores import HeadScores
from circuits.probe.stats import estimate_from_row
from circuits.probe.weights.composition import Composition
from circuits.probe.weights.ov_copying import OVCopying

_MAX_HEAD_TICKS = 32  # On an axis that lists every head. More labels would overlap.


@figures.register
def _head_score_figures(result: HeadScores) -> Figures:
    score_maps = {name: partial(_draw_score, result, name) for name in (*scored_kinds(), "copying")}
    return {"labels": partial(_draw_labels, result), **score_maps}


def score_name(name: str) -> str:
    """Return a head score's name in figures.

    The "copying" score is what a head adds to the logit of whichever token it attends to. It is renamed because
    `circuits.confirm` has a check called "copying", which measures what a head adds to the right answer's logit.
    """
    return "attended-token logit" if name == "copying" else with_spaces(name)


def _describe_head(row: dict[str, Any]) -> str:
    """Return a head's hover text: its label, and each score with its interval."""
    if row["label"] == ABSENT:  # The layer has no attention, or fewer heads than the widest layer.
        return KINDS[ABSENT].meaning
    heading = f"<b>{row['head']}</b>: {with_spaces(row['label'])}"
    if row["label"] == "positional":
        heading += f", {row['offset']} back"
    lines = [heading]
    for name in (*scored_kinds(), "copying"):
        if np.isnan(row[name]):
            # A head is out of reach if its sliding window ends before the earlier copy of the repeated tokens.
            reason = "out of reach" if row["out_of_reach"] else "not measured"
            lines.append(f"{score_name(name)}: {reason}")
        else:
            lines.append(f"{score_name(name)} {estimate_from_row(row, name):z.2f}")
    return "<br>".join(lines)


def _draw_labels(result: HeadScores) -> go.Figure:
    """Colour each head by its label, such as "induction", and count each label in the legend."""
    all_labels = list(kinds_by_rank())
    head_labels = result["label"]  # [layer, head]
    # A heatmap takes numbers, so a label is its index, on a scale with one flat band of colour for each.
    bands = []
    for index, label in enumerate(all_labels):
        bands.append([index / len(all_labels), KINDS[label].colour])
        bands.append([(index + 1) / len(all_labels), KINDS[label].colour])
    trace = go.Heatmap(
        z=np.vectorize(all_labels.index)(head_labels),
        zmin=-0.5,
        zmax=len(all_labels) - 0.5,
        colorscale=bands,
        showscale=False,
        hovertext=hover_grid(result._rows(), result.shape, _describe_head),
        hoverinfo="text",
    )
    figure = layer_heatmap(trace, f"Heads of {result.provenance['model']}")
    mark_layers_without_attention(figure, result.provenance)

    # A heatmap has no legend, so each label gets an empty trace that does.
    for label in all_labels:
        count = np.count_nonzero(head_labels == label)
        if count and label != ABSENT:
            outline = {"width": 0.5, "color": theme.GREY}
            marker = {"symbol": "square", "size": 13, "color": KINDS[label].colour, "line": outline}
            name = f"{with_spaces(label)} ({count})"
            figure.add_scatter(x=[None], y=[None], mode="markers", marker=marker, name=name)
    return figure.update_layout(
        showlegend=True,
        legend_title={"text": "labels", "side": "top"},
        legend_itemclick=False,
        legend_itemdoubleclick=False,
    )


def _draw_score(result: HeadScores, name: str) -> go.Figure:
    """Draw one score of every head. Copying is in logits, of either sign, and the others are attention, from 0 to 1."""
    hover = hover_grid(result._rows(), result.shape, _describe_head)
    title = f"{score_name(name).capitalize()} score in {result.provenance['model']}"
    if name == "copying":
        figure = signed_heatmap(result[name], hover, title=title, unit="logits")
    else:
        scale = theme.sequential_scale(theme.legible(KINDS[name].colour))
        trace = go.Heatmap(z=result[name], zmin=0, zmax=1, colorscale=scale, hovertext=hover, hoverinfo="text")
        figure = layer_heatmap(trace.update(colorbar=theme.colour_bar("attention")), title)
    return mark_layers_without_attention(figure, result.provenance)


@figures.register
def _ov_copying_figures(result: OVCopying) -> Figures:
    return {
        "eigenvalues": partial(_draw_ov_copying, result, result.eigenvalues, unit="Σλ / Σ|λ|"),
        "top1": partial(_draw_ov_copying, result, result.top1, unit="share of tokens ranked first"),
        "bottom10": partial(_draw_ov_copying, result, result.bottom10, unit="share of tokens ranked in the last ten"),
    }


def _draw_ov_copying(result: OVCopying, values: Float[np.ndarray, "layer head"], unit: str) -> go.Figure:
    """Draw one measure of how much each head's OV circuit raises the logit of the token that it attends to."""
    title = f"Copying by OV circuits in {result.provenance['model']}"
    figure = signed_heatmap(values, hover_grid(result._rows(), values.shape), title=title, unit=unit)
    return mark_layers_without_attention(figure, result.provenance)


@figures.register
def _composition_figures(result: Composition) -> Figures:
    return {"pairs": partial(_draw_composition, result)}


def _draw_composition(result: Composition) -> go.Figure:
    """Draw the Q-, K- or V-composition score of each pair of heads, minus the score of random matrices."""
    n_layers, n_heads = result.scores.shape[:2]  # Of [sender layer, sender head, receiver layer, receiver head].
    heads = [f"L{layer}H{head}" for layer in range(n_layers) for head in range(n_heads)]
    # [sender, receiver], NaN unless the sender's layer is earlier. The last layer's rows and the first layer's columns
    # would be all NaN, so they are dropped.
    scores = result.scores.reshape(len(heads), -1)[:-n_heads, n_heads:]
    above_random = scores.astype(np.float32) - result.baseline
    limit = float(np.nan_to_num(np.abs(above_random)).max(initial=1e-6))
    trace = go.Heatmap(
        z=above_random,
        x=heads[n_heads:],
        y=heads[:-n_heads],
        zmin=-limit,
        zmax=limit,
        colorscale=theme.DIVERGING_SCALE,
        colorbar=theme.colour_bar(f"score above random ({result.baseline:.3f})"),
        hoverongaps=False,
        hovertemplate="%{y} into %{x}: %{z:+.3f}<extra></extra>",
    )
    # Either every head has a tick, or the first head of every few layers.
    tick_step = 1 if len(heads) <= _MAX_HEAD_TICKS else n_heads * math.ceil(n_layers / _MAX_HEAD_TICKS)
    figure = go.Figure(trace)
    figure.update_xaxes(showgrid=False, dtick=tick_step, title="receiver")
    figure.update_yaxes(showgrid=False, dtick=tick_step, title="sender", autorange="reversed")
    for layer in result.provenance["layers_without_attention"]:
        if layer < n_layers - 1:
            # The layer's heads are the n_heads rows from layer * n_heads, and row i spans i - 0.5 to i + 0.5.
            centre_of_rows = (layer + 0.5) * n_heads - 0.5
            figure.add_annotation(
                text=f"layer {layer}: no attention",
                x=0.5,
                xref="x domain",
                y=centre_of_rows,
                showarrow=False,
                font={"size": 11, "color": theme.GREY},
            )
    return theme.styled(figure, f"{result.into.upper()}-composition in {result.provenance['model']}", height=620)
