"""The hand-built model: its accuracy, its weights, and one sequence on its way through."""

from functools import partial

import numpy as np
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from circuits.handbuilt.toy_run import ToyRun
from circuits.plots import theme
from circuits.plots.head_maps import label_patterns, pattern_trace
from circuits.plots.registry import Figures, figures
from circuits.probe.attention.head_kinds import KINDS
from circuits.studies.planted_selftest import SelfTest

_KINDS = ("previous_token", "induction")


@figures.register
def toy(result: ToyRun) -> Figures:
    return {
        "accuracy": partial(_accuracy, result),
        "weights": partial(_weights, result),
        "sequence": partial(_sequence, result),
    }


def _accuracy(result: ToyRun) -> go.Figure:
    figure = go.Figure(
        go.Scatter(y=result.accuracy_by_position, mode="lines+markers", line_shape="hvh", name="accuracy")
    )
    start, end = int(result.predictable.argmax()) - 0.5, len(result.predictable) - 0.5
    figure.add_vrect(start, end, fillcolor=KINDS["induction"].colour, opacity=0.08, line_width=0)
    figure.add_annotation(
        x=(start + end) / 2, y=0.5, text="the repeat", showarrow=False, font_color=KINDS["induction"].colour
    )
    figure.add_hline(result.chance, line={"dash": "dot", "color": theme.GREY, "width": 1}, annotation_text="chance")
    figure.update_xaxes(title="position at which the next token is predicted")
    figure.update_yaxes(title="accuracy", range=[-0.05, 1.05], tickformat=".0%")
    return theme.styled(figure, f"The toy on {result.provenance['sequences']} repeated sequences", 340)


def _weights(result: ToyRun) -> go.Figure:
    """Every matrix has the residual stream down its side, so W_O is transposed."""
    blocks, weights = result._weights()
    titles = [f"L{layer}H0  W<sub>{name}</sub>{'ᵀ' * (name == 'O')}" for layer in range(2) for name in "QKVO"]
    figure = make_subplots(
        2, 4, subplot_titles=titles, shared_yaxes=True, vertical_spacing=0.12, horizontal_spacing=0.03
    )
    for layer, head in enumerate(weights):
        for column, matrix in enumerate((*head[:3], head.W_O.T), 1):
            row, index = np.nonzero(matrix)
            colours = np.where(matrix[row, index] > 0, KINDS[_KINDS[layer]].colour, theme.INK)
            marker = {"symbol": "square", "size": 3 if len(matrix) > 60 else 6, "color": colours}
            hover = "row %{y}, column %{x}: %{customdata:g}<extra></extra>"
            figure.add_scatter(
                x=index,
                y=row,
                customdata=matrix[row, index],
                mode="markers",
                marker=marker,
                hovertemplate=hover,
                row=layer + 1,
                col=column,
            )
    ends = np.cumsum(list(blocks.values()))
    for end in ends[:-1]:
        figure.add_hline(end - 0.5, line={"color": theme.GREY, "width": 1, "dash": "dot"})
    frame = {"showgrid": False, "zeroline": False, "showline": True, "mirror": True}
    centres = ends - np.array(list(blocks.values())) / 2 - 0.5
    figure.update_yaxes(frame, range=[ends[-1] + 1, -2], tickvals=centres, ticktext=list(map(theme.words, blocks)))
    figure.update_xaxes(frame, showticklabels=False).update_annotations(font_size=13)
    return theme.styled(
        figure, "The toy's weights that are not zero (black: negative)", 620, showlegend=False, margin_t=70
    )


def _sequence(result: ToyRun) -> go.Figure:
    tokens = [str(token) for token in result._tokens]
    query = (int(result.predictable.argmax()) + len(tokens) - 1) // 2
    key = int(result._patterns[1, query].argmax())
    before = int(result._patterns[0, key].argmax())
    stories = (
        f"Layer 0: position {key} (token {tokens[key]}) looks back and notes that it follows token {tokens[before]}",
        f"Layer 1: position {query} (token {tokens[query]}) looks for "
        f"that note, and predicts token {result._predictions[query]}",
    )
    figure = make_subplots(1, 2, subplot_titles=[theme.wrapped(story, 25) for story in stories], horizontal_spacing=0.1)
    for layer, (row, column) in enumerate(((key, before), (query, key))):
        figure.add_trace(pattern_trace(result._patterns[layer], KINDS[_KINDS[layer]].colour), 1, layer + 1)
        ring = {"symbol": "circle-open", "size": 26, "color": theme.INK, "line": {"width": 2}}
        figure.add_scatter(
            x=[str(column)], y=[str(row)], mode="markers", marker=ring, hoverinfo="skip", row=1, col=layer + 1
        )
    label_patterns(figure, tokens).update_annotations(font_size=12)
    figure.update_yaxes(constraintoward="top")
    figure.update_xaxes(range=[-0.5, len(tokens) - 0.5]).update_yaxes(autorange=False, range=[len(tokens) - 0.5, -0.5])
    return theme.styled(figure, "One sequence through both layers", 570, showlegend=False, margin_t=120)


@figures.register
def selftest(result: SelfTest) -> Figures:
    def draw() -> go.Figure:
        rows = [row for row in result._rows() if not row["disguised"] and row["fixed_period"] > 0.5]
        names = [f"{row['model']} {row['head']}" + " (decoy)" * (row["true_role"] != "induction") for row in rows]
        figure = go.Figure()
        figure.add_bar(
            y=names, x=[row["fixed_period"] for row in rows], name="score at a fixed period", marker_color=theme.GREY
        )
        figure.add_bar(
            y=names, x=[row["induction"] for row in rows], name="score at varied periods", marker_color=theme.INK
        )
        confirmed = [name for name, row in zip(names, rows, strict=True) if row["role"] == "induction"]
        figure.update_traces(orientation="h").update_yaxes(autorange="reversed").update_xaxes(title="induction score")
        marker = {"size": 11, "color": KINDS["induction"].colour}
        figure.add_scatter(
            y=confirmed, x=[1.08] * len(confirmed), mode="markers", marker=marker, name="in the confirmed circuit"
        )
        return theme.styled(figure, "Heads that pass the usual induction test", 160 + 30 * len(rows))

    return {"scores": draw}
