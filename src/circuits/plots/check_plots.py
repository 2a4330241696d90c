"""Each check of the verdict beside its controls."""

from functools import partial

import numpy as np
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from circuits.plots import theme
from circuits.plots.circuit_diagram import diagram
from circuits.plots.registry import Figures, figures
from circuits.probe.attention.head_kinds import KINDS
from circuits.probe.checks import Check
from circuits.probe.induction.in_context import InContext
from circuits.probe.induction.verdict import Verdict
from circuits.probe.stats import Estimate

_MOST_HEADS = 30
_BARS = {
    "intact": ("intact model", theme.INK),
    "no_repeat": ("no earlier copy", theme.CONTROL),
    "chance": ("random guess", theme.CONTROL),
    "heads_resampled": ("these heads out", KINDS["induction"].colour),
    "random_heads": ("random heads out", theme.CONTROL),
    "worst_random_heads": ("worst random draw", theme.CONTROL),
    "heads_restored": ("heads put back", KINDS["induction"].colour),
    "into_keys": ("cut into keys", theme.CONTROL),
    "into_queries": ("cut into queries", theme.CONTROL),
    "into_keys_and_queries": ("cut into both", theme.CONTROL),
    "into_values": ("cut into values", theme.CONTROL),
}


@figures.register
def verdict(result: Verdict) -> Figures:
    measured = [check for check in result.checks if check.measurements]
    return {
        "circuit": partial(diagram, result),
        "checks": partial(_checks, result, measured),
        "accuracy": partial(_by_position, result),
        **{check.name: partial(_checks, result, [check]) for check in measured},
    }


def _check_bars(result: Verdict, check: Check) -> go.Bar:
    if check.name == "copying":
        strongest = sorted(check.measurements.items(), key=lambda item: -abs(item[1].value))[:_MOST_HEADS]
        rows = [
            (f"{head}, suppressor", logits, theme.SUPPRESSOR)
            if head in result.suppressor_heads
            else (head, logits, KINDS["induction"].colour)
            for head, logits in sorted(strongest, key=lambda item: -item[1].value)
        ]
        total = (f"total of {len(result.induction_heads)}", Estimate(check.value, check.low, check.high), theme.INK)
        return theme.bars([total, *rows], "+z.1f")
    tested, kind = (
        ("into_queries", "duplicate_token") if result.duplicate_token_heads else ("into_keys", "previous_token")
    )
    tested = "into_keys_and_queries" if "into_keys_and_queries" in check.measurements else tested
    bars = {**_BARS, tested: (_BARS[tested][0], KINDS[kind].colour)}
    return theme.bars(
        [(bars[key][0], value, bars[key][1]) for key, value in check.measurements.items() if key in bars], ".0%"
    )


def _checks(result: Verdict, checks: list[Check]) -> go.Figure:
    traces = [_check_bars(result, check) for check in checks]
    titles = [f"{check.name.capitalize()}: {check.status}" for check in checks]
    height = sum((24 if len(trace.x) < 10 else 19) * len(trace.x) + 110 for trace in traces)
    figure = make_subplots(
        len(checks),
        1,
        row_heights=[len(trace.x) for trace in traces],
        vertical_spacing=100 / height,
        subplot_titles=titles if checks[1:] else None,
    )
    for row, (check, trace) in enumerate(zip(checks, traces, strict=True), 1):
        accuracy = {
            "title": "accuracy on the repeat",
            "range": [0, 1.03],
            "tickformat": ".0%",
            "dtick": 0.5,
            "tickangle": 0,
        }
        cut = f"<br>the strongest {_MOST_HEADS} of {len(check.measurements)} heads" * (
            len(check.measurements) > _MOST_HEADS
        )
        axis = (
            {"title": f"right-token logit{cut}", "nticks": 5, "tickangle": 0} if check.name == "copying" else accuracy
        )
        figure.add_trace(trace, row, 1).update_xaxes(axis, title_font_size=12, row=row, col=1)
    figure.update_yaxes(autorange="reversed").update_annotations(font_size=14)
    title = f"The evidence in {result.provenance['model']}" if checks[1:] else titles[0]
    return theme.styled(figure, title, height, showlegend=False, bargap=0.3)


def _by_position(result: Verdict) -> go.Figure:
    accuracy = result.accuracy_by_position
    figure = go.Figure(
        go.Scatter(x=np.arange(len(accuracy)) + result.provenance["skipped"] + 1, y=accuracy, mode="lines+markers")
    )
    figure.update_xaxes(title="tokens of the repeat seen so far").update_yaxes(
        title="accuracy", range=[-0.03, 1.03], tickformat=".0%"
    )
    return theme.styled(figure, f"Accuracy along the repeat in {result.provenance['model']}", 300)


@figures.register
def in_context(result: InContext) -> Figures:
    def draw() -> go.Figure:
        conditions = {
            "intact": result.intact,
            "heads_resampled": result.without_heads,
            "random_heads": result.random_heads,
        }
        rows = [(_BARS[key][0], score, _BARS[key][1]) for key, score in conditions.items() if score is not None]
        paired = (
            ("change by these", result.difference, "heads_resampled"),
            ("change by random", result.random_difference, "random_heads"),
        )
        rows += [(name, change, _BARS[like][1]) for name, change, like in paired if change is not None]
        about = result.provenance
        alone = "<br>one passage: no intervals" * (about["passages"] == 1)
        figure = go.Figure(theme.bars(rows, "+.2f")).update_yaxes(autorange="reversed")
        figure.update_xaxes(title=f"loss at {about['late']} − at {about['early']} (nats){alone}", title_font_size=12)
        return theme.styled(figure, f"In-context learning in {about['model']}", 140 + 26 * len(rows), bargap=0.3)

    return {"scores": draw}
