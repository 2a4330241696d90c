"""Bar charts of the causal evidence for induction heads, each condition beside its controls.

A `Verdict`, the result of `circuits.confirm`, holds five checks on random tokens in which one segment occurs twice.
Four of them measure accuracy on the second copy, "the repeat", under several interventions, which are their
*conditions*. The fifth, "copying", measures each head's effect on the right token's logit. An `InContext` holds
the in-context learning score of Olsson et al. 2022, with and without the induction heads.
"""

from functools import partial
from typing import Any

import numpy as np
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from circuits.plots import theme
from circuits.plots.error_bars import LabelledBar, horizontal_bars
from circuits.plots.induction_diagram import draw_induction_circuit
from circuits.plots.registry import Figures, figures
from circuits.probe.attention.head_kinds import KINDS
from circuits.probe.checks import Check
from circuits.probe.induction.in_context import InContext
from circuits.probe.induction.verdict import Verdict
from circuits.probe.stats import Estimate

_MAX_HEADS = 30  # Bars in the chart of copying. A large model can have a hundred induction heads.
_INDUCTION_COLOUR = KINDS["induction"].colour
# The label and the colour of each condition in which a check measures accuracy. Heads that are "out" have their outputs
# from another sequence. Heads are "put back" by patching their intact outputs into the run with no earlier copy.
_CONDITIONS = {
    "intact": ("intact model", theme.INK),
    "no_repeat": ("no earlier copy", theme.CONTROL),
    "chance": ("random guess", theme.CONTROL),
    "heads_resampled": ("these heads out", _INDUCTION_COLOUR),
    "random_heads": ("random heads out", theme.CONTROL),
    "worst_random_heads": ("worst random draw", theme.CONTROL),
    "heads_restored": ("heads put back", _INDUCTION_COLOUR),
    "into_keys": ("cut into keys", theme.CONTROL),
    "into_queries": ("cut into queries", theme.CONTROL),
    "into_keys_and_queries": ("cut into both", theme.CONTROL),
    "into_values": ("cut into values", theme.CONTROL),
}


@figures.register
def verdict_figures(result: Verdict) -> Figures:
    """List a verdict's figures: its circuit, all its checks, accuracy by position, and each measured check alone."""
    measured = [check for check in result.checks if check.measurements]
    return {
        "circuit": partial(draw_induction_circuit, result),
        "checks": partial(_draw_checks, result, measured),
        "accuracy": partial(_draw_accuracy_by_position, result),
        **{check.name: partial(_draw_checks, result, [check]) for check in measured},
    }


def _draw_checks(result: Verdict, checks: list[Check]) -> go.Figure:
    """Draw a panel of bars for each of these checks."""
    panels = [
        _copying_panel(result, check) if check.name == "copying" else _accuracy_panel(result, check) for check in checks
    ]
    bar_counts = [len(trace.x) for trace, _ in panels]
    height = sum(_panel_height(count) for count in bar_counts)
    check_titles = [f"{check.name.capitalize()}: {check.status}" for check in checks]
    figure = make_subplots(
        rows=len(checks),
        cols=1,
        row_heights=bar_counts,
        vertical_spacing=100 / height,
        subplot_titles=check_titles if len(checks) > 1 else None,
    )
    for row, (trace, x_axis) in enumerate(panels, start=1):
        figure.add_trace(trace, row=row, col=1)
        figure.update_xaxes(x_axis, title_font_size=12, row=row, col=1)
    figure.update_yaxes(autorange="reversed").update_annotations(font_size=14)
    model = result.provenance["model"]
    title = (
        f"{checks[0].name.capitalize()} in {model}: {checks[0].status}"
        if len(checks) == 1
        else f"The evidence in {model}"
    )
    return theme.styled(figure, title, height=height, showlegend=False, bargap=0.3)


def _panel_height(n_bars: int) -> int:
    """Return the pixels that a panel needs for its bars, its title and its axis. Many bars are thinner."""
    bar_height = 24 if n_bars < 10 else 19
    return bar_height * n_bars + 110


def _copying_panel(result: Verdict, check: Check) -> tuple[go.Bar, dict[str, Any]]:
    """Return the bars and the x axis of the logits that the heads add: their total, and then the strongest heads.

    A suppressor attends like an induction head but lowers the right token's logit. The total leaves suppressors out.
    """
    logits = check.measurements
    strongest = sorted(logits, key=lambda head: -abs(logits[head].value))[:_MAX_HEADS]
    total = Estimate(check.value, check.low, check.high)
    bars = [LabelledBar(f"total of {len(result.induction_heads)}", total, theme.INK)]
    for head in sorted(strongest, key=lambda head: -logits[head].value):
        if head in result.suppressor_heads:
            bars.append(LabelledBar(f"{head}, suppressor", logits[head], theme.SUPPRESSOR))
        else:
            bars.append(LabelledBar(head, logits[head], _INDUCTION_COLOUR))
    axis_title = "right-token logit"
    if len(logits) > _MAX_HEADS:
        axis_title += f"<br>the strongest {_MAX_HEADS} of {len(logits)} heads"
    return horizontal_bars(bars, "+z.1f"), {"title": axis_title, "nticks": 5, "tickangle": 0}


def _accuracy_panel(result: Verdict, check: Check) -> tuple[go.Bar, dict[str, Any]]:
    """Return the bars and the x axis of the accuracy in each of a check's conditions.

    The composition check cuts the path from earlier heads into each input of the induction heads. The cut that tests
    the circuit is into the keys for previous-token heads (K-composition), into the queries for duplicate-token heads
    (Q-composition), or into both. Its bar has those earlier heads' colour, and the other cuts are controls.
    """
    if result.duplicate_token_heads:
        tested_cut = "into_queries"
        sender_colour = KINDS["duplicate_token"].colour
    else:
        tested_cut = "into_keys"
        sender_colour = KINDS["previous_token"].colour
    if "into_keys_and_queries" in check.measurements:
        tested_cut = "into_keys_and_queries"

    bars = []
    for condition, accuracy in check.measurements.items():
        if condition in _CONDITIONS:
            label, colour = _CONDITIONS[condition]
            bars.append(LabelledBar(label, accuracy, sender_colour if condition == tested_cut else colour))
    x_axis = {"title": "accuracy on the repeat", "range": [0, 1.03], "tickformat": ".0%", "dtick": 0.5, "tickangle": 0}
    return horizontal_bars(bars, ".0%"), x_axis


def _draw_accuracy_by_position(result: Verdict) -> go.Figure:
    """Draw the accuracy along the repeat. The verdict has none for its first `provenance["skipped"]` tokens."""
    accuracy = result.accuracy_by_position
    tokens_seen = np.arange(len(accuracy)) + result.provenance["skipped"] + 1
    figure = go.Figure(go.Scatter(x=tokens_seen, y=accuracy, mode="lines+markers"))
    figure.update_xaxes(title="tokens of the repeat seen so far")
    figure.update_yaxes(title="accuracy", range=[-0.03, 1.03], tickformat=".0%")
    return theme.styled(figure, f"Accuracy along the repeat in {result.provenance['model']}", height=300)


@figures.register
def _in_context_figures(result: InContext) -> Figures:
    return {"scores": partial(_draw_in_context_scores, result)}


def _draw_in_context_scores(result: InContext) -> go.Figure:
    """Draw the loss at a late token minus that at an early one, and how ablating heads changes it."""
    scores = [
        ("intact model", result.intact, theme.INK),
        ("these heads out", result.without_heads, _INDUCTION_COLOUR),
        ("random heads out", result.random_heads, theme.CONTROL),
        ("change by these", result.difference, _INDUCTION_COLOUR),
        ("change by random", result.random_difference, theme.CONTROL),
    ]
    bars = [LabelledBar(label, score, colour) for label, score, colour in scores if score is not None]
    provenance = result.provenance
    axis_title = f"loss at {provenance['late']} − at {provenance['early']} (nats)"
    if provenance["passages"] == 1:
        axis_title += "<br>one passage: no intervals"
    figure = go.Figure(horizontal_bars(bars, "+.2f")).update_yaxes(autorange="reversed")
    figure.update_xaxes(title=axis_title, title_font_size=12)
    title = f"In-context learning in {provenance['model']}"
    return theme.styled(figure, title, height=140 + 26 * len(bars), bargap=0.3)
