"""Curves over training steps, checkpoints and distances."""

import re

import plotly.graph_objects as go
from plotly.subplots import make_subplots

from circuits.plots import theme
from circuits.plots.registry import Figures, figures
from circuits.probe.attention.head_kinds import KINDS
from circuits.probe.induction.reach import Reach
from circuits.studies.survey.survey_table import Survey, label
from circuits.training.loop import TrainingRun

_FORMATION = {
    "accuracy": ("accuracy on repeats", theme.INK),
    "induction": ("best induction score", KINDS["induction"].colour),
    "previous_token": ("best previous-token score", KINDS["previous_token"].colour),
}
_VERDICT_SYMBOLS = {"confirmed": "circle", "unconfirmed": "diamond-open", "absent": "circle-open"}


@figures.register
def training(result: TrainingRun) -> Figures:
    rows, steps = result.history, theme.column(result.history, "step")

    def curves() -> go.Figure:
        figure = make_subplots(3, 1, shared_xaxes=True, row_heights=[2, 1, 1], vertical_spacing=0.04)
        for key, (name, colour) in _FORMATION.items():
            figure.add_scatter(x=steps, y=theme.column(rows, key), name=name, line_color=colour, mode="lines")
        for row, (key, name) in enumerate((("loss", "loss"), ("in_context", "in-context score")), 2):
            figure.add_scatter(
                x=steps, y=theme.column(rows, key), name=name, line_color=theme.INK, showlegend=False, row=row, col=1
            )
            figure.update_yaxes(title=name, row=row)
        if result.change_step:
            figure.add_vline(result.change_step, line={"dash": "dot", "color": theme.GREY, "width": 1})
            figure.add_annotation(
                x=result.change_step, y=0.04, xanchor="left", text=f" step {result.change_step}", showarrow=False
            )
        figure.update_yaxes(title="score", range=[-0.03, 1.03], row=1).update_xaxes(title="training step", row=3)
        return theme.styled(figure, "Training a small attention-only model", 600)

    def heads() -> go.Figure:
        figure = go.Figure()
        for score in ("previous_token", "induction"):
            for index, head in enumerate(rows[0]["heads"]):
                line = {"color": KINDS[score].colour, "dash": ("solid", "dash", "dot", "dashdot")[index % 4]}
                values = [row["heads"][head][score] for row in rows]
                figure.add_scatter(x=steps, y=values, name=f"{head} {theme.words(score)}", line=line, mode="lines")
        return theme.styled(figure, "Each head during training", xaxis_title="training step", yaxis_title="score")

    return {"curves": curves, "heads": heads}


@figures.register
def survey(result: Survey) -> Figures:
    rows = [row for row in result.models if "error" not in row]
    steps = [re.search(r"step[-_]?(\d+)", row["revision"] or "") for row in rows]
    failed = f" ({len(result.models) - len(rows)} failed)" * (len(rows) < len(result.models))

    def across_steps() -> go.Figure:
        ordered = sorted(zip((int(step[1]) for step in steps if step), rows, strict=True), key=lambda pair: pair[0])
        x, y = [step for step, _ in ordered], [row for _, row in ordered]
        # Suites save at doubling steps from 0, which neither a linear nor a log axis can show.
        uneven = x[-1] > 100 * min(step for step in (*x, x[-1] + 1) if step)
        figure = go.Figure()
        for key, (name, colour) in _FORMATION.items():
            marker = {"size": 9, "symbol": [_VERDICT_SYMBOLS[row["verdict"]] for row in y]}
            figure.add_scatter(
                x=x,
                y=theme.column(y, key),
                name=name,
                line_color=colour,
                marker=marker,
                mode="lines+markers",
                text=theme.column(y, "verdict"),
            )
        figure.update_xaxes(title="training step (filled: circuit confirmed)", type="category" if uneven else "linear")
        return theme.styled(
            figure, f"Checkpoints of {rows[0]['model']}{failed}", yaxis_range=[-0.05, 1.05], yaxis_title="score"
        )

    def side_by_side() -> go.Figure:
        figure, names = go.Figure(), [f"{theme.literal(label(row))}<br><i>{row['verdict']}</i>" for row in rows]
        for key, (name, colour) in _FORMATION.items():
            figure.add_bar(y=names, x=theme.column(rows, key), name=name, marker_color=colour, orientation="h")
        figure.update_yaxes(autorange="reversed", type="category").update_xaxes(range=[0, 1.02], title="score")
        return theme.styled(figure, f"Induction in {len(rows)} models{failed}", 170 + 60 * len(rows))

    checkpoints = len(rows) > 1 and all(steps) and len(set(theme.column(rows, "model"))) == 1
    return {"steps": across_steps, "models": side_by_side} if checkpoints else {"models": side_by_side}


@figures.register
def reach(result: Reach) -> Figures:
    def draw() -> go.Figure:
        rows, x = result.lengths, theme.column(result.lengths, "length")
        bars = theme.error_bars(*(theme.column(rows, key) for key in ("accuracy", "accuracy_low", "accuracy_high")))
        figure = go.Figure(
            go.Scatter(
                x=x,
                y=theme.column(rows, "accuracy"),
                error_y=bars,
                name="accuracy",
                line={"color": theme.INK, "width": 3},
            )
        )
        for head, symbol in zip(
            result._strongest(5), ("circle", "square", "diamond", "triangle-up", "x"), strict=False
        ):
            line = {"color": KINDS["induction"].colour, "width": 1}
            figure.add_scatter(
                x=x, y=[row["heads"][head] for row in rows], name=head, line=line, marker={"symbol": symbol, "size": 8}
            )
        figure.update_traces(mode="lines+markers").update_xaxes(theme.length_axis(x, "tokens, with a copy at each end"))
        figure.update_yaxes(title="accuracy, or induction score", range=[-0.05, 1.05])
        return theme.styled(figure, f"How far induction reaches in {result.provenance['model']}")

    return {"lengths": draw}
