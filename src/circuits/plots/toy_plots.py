"""Figures of models whose weights were written by hand.

The toy has two layers: a previous-token head, and an induction head. Its figures show its accuracy, its weights, and
one sequence on its way through. The self-test runs on planted models, which hold a known circuit and decoys:
heads that look like part of that circuit and are not.
"""

from functools import partial

import plotly.graph_objects as go
from plotly.subplots import make_subplots

from circuits.handbuilt.toy_run import ToyRun
from circuits.plots import theme
from circuits.plots.attention_plots import label_patterns, pattern_trace
from circuits.plots.label_text import wrap
from circuits.plots.registry import Figures, figures
from circuits.plots.weight_plots import draw_weights
from circuits.probe.attention.head_kinds import KINDS
from circuits.studies.planted_selftest import SelfTest

_INDUCTION_COLOUR = KINDS["induction"].colour
_LAYER_COLOURS = (KINDS["previous_token"].colour, _INDUCTION_COLOUR)
_PASSING_SCORE = 0.5  # The usual induction score above which a head passes for an induction head.


@figures.register
def _toy_figures(result: ToyRun) -> Figures:
    return {
        "accuracy": partial(_draw_accuracy, result),
        "weights": lambda: draw_weights(result._weights()),
        "sequence": partial(_draw_sequence, result),
    }


def _first_predictable_position(result: ToyRun) -> int:
    """Return the first position from which the next token can be known, because the sequence repeats."""
    return int(result.predictable.argmax())


def _draw_accuracy(result: ToyRun) -> go.Figure:
    """Draw the accuracy at each position, with the repeat shaded."""
    figure = go.Figure(
        go.Scatter(y=result.accuracy_by_position, mode="lines+markers", line_shape="hvh", name="accuracy")
    )
    start = _first_predictable_position(result) - 0.5
    end = len(result.predictable) - 0.5
    figure.add_vrect(start, end, fillcolor=_INDUCTION_COLOUR, opacity=0.08, line_width=0)
    figure.add_annotation(x=(start + end) / 2, y=0.5, text="the repeat", showarrow=False, font_color=_INDUCTION_COLOUR)
    figure.add_hline(result.chance, line={"dash": "dot", "color": theme.GREY, "width": 1}, annotation_text="chance")
    figure.update_xaxes(title="position at which the next token is predicted")
    figure.update_yaxes(title="accuracy", range=[-0.05, 1.05], tickformat=".0%")
    return theme.styled(figure, f"The toy on {result.provenance['sequences']} repeated sequences", height=340)


def _draw_sequence(result: ToyRun) -> go.Figure:
    """Draw both heads' patterns on one sequence, and ring the two steps of one prediction in the repeat's middle."""
    tokens = [str(token) for token in result._tokens]
    # In [A][B] ... [A] -> [B], layer 1 attends from the second A to B, and layer 0 from B to the first A.
    second_a = (_first_predictable_position(result) + len(tokens) - 1) // 2
    b = int(result._patterns[1, second_a].argmax())
    first_a = int(result._patterns[0, b].argmax())
    captions = (
        f"Layer 0: position {b} (token {tokens[b]}) looks back and notes that it follows token {tokens[first_a]}",
        f"Layer 1: position {second_a} (token {tokens[second_a]}) looks for "
        f"that note, and predicts token {result._predictions[second_a]}",
    )
    titles = [wrap(caption, 25) for caption in captions]
    figure = make_subplots(rows=1, cols=2, subplot_titles=titles, horizontal_spacing=0.1)
    ring = {"symbol": "circle-open", "size": 26, "color": theme.INK, "line": {"width": 2}}
    for layer, (query, key) in enumerate([(b, first_a), (second_a, b)]):
        figure.add_trace(pattern_trace(result._patterns[layer], _LAYER_COLOURS[layer]), row=1, col=layer + 1)
        figure.add_scatter(
            x=[str(key)], y=[str(query)], mode="markers", marker=ring, hoverinfo="skip", row=1, col=layer + 1
        )
    label_patterns(figure, tokens).update_annotations(font_size=12)
    figure.update_xaxes(range=[-0.5, len(tokens) - 0.5])
    figure.update_yaxes(constraintoward="top", autorange=False, range=[len(tokens) - 0.5, -0.5])
    return theme.styled(figure, "One sequence through both layers", height=570, showlegend=False, margin_t=120)


@figures.register
def _selftest_figures(result: SelfTest) -> Figures:
    return {"scores": partial(_draw_selftest, result)}


def _draw_selftest(result: SelfTest) -> go.Figure:
    """Draw the heads that pass the usual induction test, and mark those that were confirmed.

    The usual score, `fixed_period`, is taken on repeats at one distance, so a head that always looks that far back
    passes too. The `induction` score varies the distance. `true_role` is what was planted, and `role` what was found.
    Each model also has a disguised copy (shuffled heads, a rotated basis, noise), whose heads are left out here.
    """
    rows = [row for row in result._rows() if not row["disguised"] and row["fixed_period"] > _PASSING_SCORE]
    names = []
    for row in rows:
        name = f"{row['model']} {row['head']}"
        names.append(name if row["true_role"] == "induction" else f"{name} (decoy)")
    figure = go.Figure()
    for column, legend, colour in (
        ("fixed_period", "score at a fixed period", theme.GREY),
        ("induction", "score at varied periods", theme.INK),
    ):
        figure.add_bar(y=names, x=[row[column] for row in rows], name=legend, marker_color=colour, orientation="h")
    confirmed = [name for name, row in zip(names, rows, strict=True) if row["role"] == "induction"]
    figure.add_scatter(
        y=confirmed,
        x=[1.08] * len(confirmed),  # To the right of the longest possible bar.
        mode="markers",
        marker={"size": 11, "color": _INDUCTION_COLOUR},
        name="in the confirmed circuit",
    )
    figure.update_yaxes(autorange="reversed").update_xaxes(title="induction score")
    return theme.styled(figure, "Heads that pass the usual induction test", height=160 + 30 * len(rows))
