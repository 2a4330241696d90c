"""Figures of induction along a series: the steps of a training run, and distances."""

from functools import partial
from itertools import cycle

import plotly.graph_objects as go
from plotly.subplots import make_subplots

from circuits.plots import theme
from circuits.plots.error_bars import error_bars_from_rows
from circuits.plots.label_text import with_spaces
from circuits.plots.registry import Figures, figures
from circuits.probe.attention.head_kinds import KINDS
from circuits.probe.induction.reach import Reach
from circuits.training.loop import TrainingRun

# The columns that show whether an induction circuit has formed, with their names in the legend and their colours.
CIRCUIT_SCORES = {
    "accuracy": ("accuracy on repeats", theme.INK),
    "induction": ("best induction score", KINDS["induction"].colour),
    "previous_token": ("best previous-token score", KINDS["previous_token"].colour),
}
# Heads of one kind share a colour, so these tell them apart.
_HEAD_DASHES = ("solid", "dash", "dot", "dashdot")
_HEAD_SYMBOLS = ("circle", "square", "diamond", "triangle-up", "x")


@figures.register
def _training_figures(result: TrainingRun) -> Figures:
    return {"curves": partial(_draw_training_curves, result), "heads": partial(_draw_heads_in_training, result)}


def _draw_training_curves(result: TrainingRun) -> go.Figure:
    """Draw the circuit's scores, the loss and the in-context score, with a line at the step of the phase change.

    The in-context score is the loss at late positions minus that at early ones. The phase change is the first step at
    which the accuracy on repeats reaches 50%, and a run may have none.
    """
    history = result.history
    steps = [row["step"] for row in history]
    figure = make_subplots(rows=3, cols=1, shared_xaxes=True, row_heights=[2, 1, 1], vertical_spacing=0.04)
    for column, (name, colour) in CIRCUIT_SCORES.items():
        figure.add_scatter(x=steps, y=[row[column] for row in history], name=name, line_color=colour, mode="lines")
    for panel, column, name in ((2, "loss", "loss"), (3, "in_context", "in-context score")):
        values = [row[column] for row in history]
        figure.add_scatter(x=steps, y=values, name=name, line_color=theme.INK, showlegend=False, row=panel, col=1)
        figure.update_yaxes(title=name, row=panel)
    if result.change_step:
        figure.add_vline(result.change_step, line={"dash": "dot", "color": theme.GREY, "width": 1})
        figure.add_annotation(
            x=result.change_step, y=0.04, xanchor="left", text=f" step {result.change_step}", showarrow=False
        )
    figure.update_yaxes(title="score", range=[-0.03, 1.03], row=1).update_xaxes(title="training step", row=3)
    return theme.styled(figure, "Training a small attention-only model", height=600)


def _draw_heads_in_training(result: TrainingRun) -> go.Figure:
    """Draw every head's previous-token score and induction score against the training step."""
    steps = [row["step"] for row in result.history]
    figure = go.Figure()
    for score in ("previous_token", "induction"):
        for head, dash in zip(result.history[0]["heads"], cycle(_HEAD_DASHES)):
            figure.add_scatter(
                x=steps,
                y=[row["heads"][head][score] for row in result.history],
                name=f"{head} {with_spaces(score)}",
                line={"color": KINDS[score].colour, "dash": dash},
                mode="lines",
            )
    return theme.styled(figure, "Each head during training", xaxis_title="training step", yaxis_title="score")


@figures.register
def _reach_figures(result: Reach) -> Figures:
    return {"lengths": partial(_draw_reach, result)}


def _draw_reach(result: Reach) -> go.Figure:
    """Draw accuracy, and the strongest heads' induction scores, as the two copies of a segment move further apart."""
    rows = result.lengths
    lengths = [row["length"] for row in rows]
    figure = go.Figure()
    figure.add_scatter(
        x=lengths,
        y=[row["accuracy"] for row in rows],
        error_y=error_bars_from_rows(rows, "accuracy"),
        name="accuracy",
        line={"color": theme.INK, "width": 3},
    )
    for head, symbol in zip(result._strongest(len(_HEAD_SYMBOLS)), _HEAD_SYMBOLS, strict=False):
        figure.add_scatter(
            x=lengths,
            y=[row["heads"][head] for row in rows],
            name=head,
            line={"color": KINDS["induction"].colour, "width": 1},
            marker={"symbol": symbol, "size": 8},
        )
    figure.update_traces(mode="lines+markers")
    figure.update_xaxes(theme.length_axis(lengths, "tokens, with a copy at each end"))
    figure.update_yaxes(title="accuracy, or induction score", range=[-0.05, 1.05])
    return theme.styled(figure, f"How far induction reaches in {result.provenance['model']}")
