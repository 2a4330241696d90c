"""Maps of heads, and attention patterns."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import plotly.graph_objects as go
from jaxtyping import Float
from plotly.subplots import make_subplots

from circuits.plots import theme
from circuits.plots.registry import Figures, figures
from circuits.probe.attention.head_kinds import ABSENT, KINDS, ranked, scored
from circuits.probe.attention.head_scores import HeadScores
from circuits.probe.attention.patterns import Attention
from circuits.probe.patching.effects import Attribution, Effect, Sweep
from circuits.probe.stats import estimate_from_row
from circuits.probe.weights.composition import Composition
from circuits.probe.weights.ov_copying import OVCopying

_MOST_PATTERNS = 6


@figures.register
def scores(result: HeadScores) -> Figures:
    return {
        "labels": partial(_labels, result),
        **{name: partial(_score, result, name) for name in (*scored(), "copying")},
    }


def score_name(name: str) -> str:
    """The verdict's check of copying measures another number than a head's score of that name."""
    return "attended-token logit" if name == "copying" else theme.words(name)


def _marked(figure: go.Figure, result: Any) -> go.Figure:
    return theme.mark_layers(figure, result.provenance["layers_without_attention"], "no attention")


def _describe(row: dict[str, Any]) -> str:
    if row["label"] == ABSENT:
        return KINDS[ABSENT].meaning
    lines = [f"<b>{row['head']}</b>: {theme.words(row['label'])}"]
    if row["label"] == "positional":
        lines[0] += f", {row['offset']} back"
    for name in (*scored(), "copying"):
        if np.isnan(row[name]):
            lines.append(f"{score_name(name)}: {'out of reach' if row['out_of_reach'] else 'not measured'}")
        else:
            lines.append(f"{score_name(name)} {estimate_from_row(row, name):z.2f}")
    return "<br>".join(lines)


def _cells(
    rows: list[dict[str, Any]], shape: tuple[int, ...], describe: Callable[[dict[str, Any]], str]
) -> list[list[str]]:
    return np.reshape([describe(row) for row in rows], shape).tolist()


def _labels(result: HeadScores) -> go.Figure:
    kinds, labels = list(ranked()), result["label"]
    steps = [[(i + edge) / len(kinds), KINDS[kind].colour] for i, kind in enumerate(kinds) for edge in (0, 1)]
    trace = go.Heatmap(z=np.vectorize(kinds.index)(labels), zmin=-0.5, zmax=len(kinds) - 0.5, colorscale=steps)
    trace.update(showscale=False, hovertext=_cells(result._rows(), result.shape, _describe), hoverinfo="text")
    figure = _marked(theme.grid(trace, f"Heads of {result.provenance['model']}"), result)
    for kind in kinds:
        if kind != ABSENT and (count := int((labels == kind).sum())):
            marker = {
                "symbol": "square",
                "size": 13,
                "color": KINDS[kind].colour,
                "line": {"width": 0.5, "color": theme.GREY},
            }
            figure.add_scatter(x=[None], y=[None], mode="markers", marker=marker, name=f"{theme.words(kind)} ({count})")
    return figure.update_layout(
        showlegend=True,
        legend_title={"text": "labels", "side": "top"},
        legend_itemclick=False,
        legend_itemdoubleclick=False,
    )


def _score(result: HeadScores, name: str) -> go.Figure:
    hover = _cells(result._rows(), result.shape, _describe)
    title = f"{score_name(name).capitalize()} score in {result.provenance['model']}"
    if name == "copying":
        return _marked(theme.signed_grid(result[name], hover, title, "logits"), result)
    colour = theme.legible(KINDS[name].colour)
    trace = go.Heatmap(
        z=result[name], zmin=0, zmax=1, colorscale=theme.shade(colour), hovertext=hover, hoverinfo="text"
    )
    return _marked(theme.grid(trace.update(colorbar=theme.colour_bar("attention")), title), result)


def pattern_trace(pattern: Float[np.ndarray, "query key"], colour: str = theme.INK) -> go.Heatmap:
    future = np.triu(np.ones(pattern.shape, bool), 1)
    return go.Heatmap(
        x=list(map(str, range(len(pattern)))),
        y=list(map(str, range(len(pattern)))),
        z=np.where(future, np.nan, pattern),
        zmin=0,
        zmax=1,
        colorscale=theme.shade(colour),
        showscale=False,
        hoverongaps=False,
        hovertemplate="%{z:.2f} from %{y} to %{x}<extra></extra>",
    )


def label_patterns(figure: go.Figure, tokens: tuple[str, ...] | list[str]) -> go.Figure:
    figure.update_xaxes(theme.token_axis(tokens), tickangle=-90, title="key: attended to")
    figure.update_yaxes(theme.token_axis(tokens), autorange="reversed")
    figure.update_layout(yaxis_title="query: attending from")
    return figure.for_each_yaxis(lambda axis: axis.update(scaleanchor=axis.anchor or "x"))


@figures.register
def attention(result: Attention) -> Figures:
    each = {head: partial(_patterns, result, [head]) for head in result.patterns}
    return {"patterns": partial(_patterns, result, list(result.patterns)[:_MOST_PATTERNS]), **each}


def _patterns(result: Attention, heads: list[str]) -> go.Figure:
    columns, rows = min(2, len(heads)), -(-len(heads) // 2)
    figure = make_subplots(rows, columns, subplot_titles=heads if heads[1:] else None, horizontal_spacing=0.16)
    for index, head in enumerate(heads):
        figure.add_trace(pattern_trace(result.patterns[head]), index // columns + 1, index % columns + 1)
    figure.update_traces(showscale=True, colorbar=theme.colour_bar("attention"), selector=0)
    which = ", ".join(heads) + (" (the first of those asked for)" if len(result.patterns) > len(heads) > 1 else "")
    side = int(np.clip(200 + 14 * len(result.tokens), 380, 900 // columns + 50))
    title = f"Attention of {which} in {result.provenance['model']}"
    return theme.styled(label_patterns(figure, result.tokens), title, side * rows, below=result._mean_of.capitalize())


def _with_others(result: Sweep | Attribution, values: np.ndarray, column: str, title: str, unit: str) -> go.Figure:
    """The map of heads, with a column for the MLPs and a cell for the embedding."""
    hover, (layers, heads) = np.array(_cells(result._rows(), values.shape, _hover), object), values.shape
    names = ["MLP"] * any(name != "embed" for name in result.others) + ["embed"]
    values = np.hstack([values, np.full((layers, len(names)), np.nan)])
    hover = np.hstack([hover, np.full((layers, len(names)), "")])
    for row in result._other_rows():
        cell = (0, -1) if row["head"] == "embed" else (int(row["head"].removeprefix("MLP")), heads)
        values[cell], hover[cell] = row[column], _hover(row)
    figure = _marked(theme.signed_grid(values, hover.tolist(), title, unit, "head"), result)
    ticks = range(0, heads, -(-heads // 16))
    figure.add_vline(heads - 0.5, line={"color": theme.GREY, "width": 1})
    return figure.update_xaxes(
        tickvals=[*ticks, *range(heads, heads + len(names))], ticktext=[*map(str, ticks), *names]
    )


def _hover(row: dict[str, Any]) -> str:
    shown = (
        (key, f"{value:.3f}" if isinstance(value, float) else value) for key, value in row.items() if value == value
    )
    return "<br>".join(f"{theme.words(key)}: {value}" for key, value in shown)


@figures.register
def sweep(result: Sweep) -> Figures:
    def draw(values: np.ndarray, unit: str, column: str = "effect") -> go.Figure:
        if result.others:
            return _with_others(result, values, column, result._title(), unit)
        figure = theme.signed_grid(
            values, _cells(result._rows(), values.shape, _hover), result._title(), unit, result.axis
        )
        if result.axis == "position" and result.tokens:
            averaged = np.arange(len(result.tokens))[result._averaged]
            shown = max(averaged, key=lambda example: len(result.tokens[example]["clean"]))
            title = f"position (tokens of {'the first pair' if shown == 0 else f'row {result.rows[shown]}'})"
            if len(averaged) < len(result.tokens):
                title += f"<br>mean of the {len(averaged)} of {len(result.tokens)} pairs of that length"
            figure.update_traces(x=list(map(str, range(values.shape[1]))))
            tokens = result.tokens[shown]["clean"]
            figure.update_xaxes(theme.token_axis(tokens), title=title, tickangle=-90, range=[-0.5, len(tokens) - 0.5])
        return figure if result.axis == "position" else _marked(figure, result)

    makers: Figures = {
        "effects": partial(draw, result.effects, f"effect on {result.metric}"),
        "recovered": partial(draw, result.recovered, "share of the gap", "recovered"),
    }
    if result.estimates is not None:
        makers["estimates"] = partial(draw, result.estimates, f"estimated effect on {result.metric}")
    return makers


@figures.register
def effect(result: Effect) -> Figures:
    def draw() -> go.Figure:
        base = result.corrupt if result.direction == "denoise" else result.clean
        figure = go.Figure()
        for name, values in (
            ("clean", result.clean),
            ("patched", base + result.per_example),
            ("corrupt", result.corrupt),
        ):
            figure.add_box(x=values, name=name, boxpoints="all", pointpos=0, line_width=1)
        title = f"{result.intervention[:70]}{'...' * (len(result.intervention) > 70)}"
        return theme.styled(figure, title, 280, showlegend=False, xaxis_title=theme.literal(result.metric))

    return {"examples": draw}


def _head_map(result: OVCopying, column: str, title: str, unit: str) -> go.Figure:
    values = getattr(result, column)
    hover = _cells(result._rows(), values.shape, _hover)
    return _marked(theme.signed_grid(values, hover, f"{title} in {result.provenance['model']}", unit), result)


@figures.register
def attribution(result: Attribution) -> Figures:
    return {
        "logits": partial(
            _with_others,
            result,
            result.logits,
            "logits",
            f"Direct logit attribution in {result.provenance['model']}",
            "logits",
        )
    }


@figures.register
def ov_copying(result: OVCopying) -> Figures:
    return {
        "eigenvalues": partial(_head_map, result, "eigenvalues", "Copying by OV circuits", "Σλ / Σ|λ|"),
        "top1": partial(_head_map, result, "top1", "Copying by OV circuits", "share of tokens ranked first"),
    }


@figures.register
def composition(result: Composition) -> Figures:
    def draw() -> go.Figure:
        n_layers, n_heads = result.scores.shape[:2]
        names = [f"L{layer}H{head}" for layer in range(n_layers) for head in range(n_heads)]
        above = result.scores.reshape(len(names), -1)[:-n_heads, n_heads:].astype(np.float32) - result.baseline
        most = float(np.nan_to_num(np.abs(above)).max(initial=1e-6))
        trace = go.Heatmap(
            z=above, x=names[n_heads:], y=names[:-n_heads], zmin=-most, zmax=most, colorscale=theme.SIGNED
        )
        trace.update(colorbar=theme.colour_bar(f"score above random ({result.baseline:.3f})"), hoverongaps=False)
        trace.update(hovertemplate="%{y} into %{x}: %{z:+.3f}<extra></extra>")
        axis = {"showgrid": False, "dtick": 1 if len(names) <= 32 else n_heads * -(-n_layers // 32)}
        figure = (
            go.Figure(trace)
            .update_xaxes(axis, title="receiver")
            .update_yaxes(axis, title="sender", autorange="reversed")
        )
        for layer in result.provenance["layers_without_attention"]:
            if layer < n_layers - 1:
                note = {"showarrow": False, "font": {"size": 11, "color": theme.GREY}, "xref": "x domain", "x": 0.5}
                figure.add_annotation(note, y=(layer + 0.5) * n_heads - 0.5, text=f"layer {layer}: no attention")
        return theme.styled(figure, f"{result.into.upper()}-composition in {result.provenance['model']}", 620)

    return {"pairs": draw}
