"""Figures of a survey: its models side by side, and curves over the checkpoints of each training run.

A survey gives each model a verdict: "confirmed" if no causal check of its induction circuit failed, "absent" if it does
not predict repeated tokens, and "unconfirmed" if it does predict them but another check failed.
"""

from functools import partial
from itertools import cycle
from math import nan
from typing import Any

import plotly.graph_objects as go
from plotly.subplots import make_subplots

from circuits.plots import theme
from circuits.plots.error_bars import error_bars, error_bars_from_rows
from circuits.plots.label_text import escape, with_spaces
from circuits.plots.registry import Figures, figures
from circuits.plots.trend_plots import CIRCUIT_SCORES
from circuits.probe.induction.phase_change import phase_change_step
from circuits.studies.survey.survey_table import Row, Survey, effects_by_head, leading_heads, model_label

Curves = dict[str, list[Row]]  # The checkpoints of each run, in the order of their steps.

_VERDICT_SYMBOLS = {"confirmed": "circle", "unconfirmed": "diamond-open", "absent": "circle-open"}
_HEAD_COLOURS = (theme.VERMILION, theme.BLUE, theme.GREEN, theme.PURPLE, theme.SKY)
_HEAD_SYMBOLS = ("circle", "square", "diamond", "triangle-up", "x")
_MAX_LINEAR_RATIO = 100  # Last step / first positive step. Beyond it, a linear axis crowds the early steps.
_PANEL_PIXELS = 200


@figures.register
def _survey_figures(result: Survey) -> Figures:
    rows = [row for row in result.models if "error" not in row]
    n_failed = len(result.models) - len(rows)
    title_suffix = f" ({n_failed} failed)" if n_failed else ""
    curves = {run: checkpoints for run, checkpoints in result._curves().items() if checkpoints}
    drawings = {
        "models": partial(_draw_models, rows, title_suffix),
        "steps": partial(_draw_one_run if len(curves) == 1 else _draw_several_runs, curves, title_suffix),
        "task": partial(_draw_task_by_step, curves) if curves else partial(_draw_task_by_model, rows),
    }
    return {kind: drawings[kind] for kind in (*result._main_figures(), "models")}


def _draw_one_run(curves: Curves, title_suffix: str) -> go.Figure:
    """Draw the circuit's scores against the training step, with a line at the step of the phase change."""
    ((run, rows),) = curves.items()
    figure = go.Figure()
    for column, (name, colour) in CIRCUIT_SCORES.items():
        figure.add_trace(_score_curve(rows, column, name=name, line_color=colour))
    _set_step_axis(figure, curves, "training step (filled: circuit confirmed)")
    step = phase_change_step(rows)
    if step is not None:
        position = _position_on_step_axis(step, curves)
        figure.add_vline(position, line={"dash": "dot", "color": theme.GREY, "width": 1})
        figure.add_annotation(x=position, y=1.05, yanchor="bottom", text=f"step {step}", showarrow=False)
    return theme.styled(figure, f"Checkpoints of {run}{title_suffix}", yaxis_range=[-0.05, 1.05], yaxis_title="score")


def _draw_several_runs(curves: Curves, title_suffix: str) -> go.Figure:
    """Draw a panel for each of the circuit's scores, with a curve for each run."""
    titles = [name for name, _ in CIRCUIT_SCORES.values()]
    figure = _panels(titles)
    for (run, rows), colour in zip(curves.items(), cycle(theme.SERIES)):
        step = phase_change_step(rows)
        name = escape(run if step is None else f"{run} (change at step {step})")
        for panel, column in enumerate(CIRCUIT_SCORES, start=1):
            curve = _score_curve(rows, column, name=name, line_color=colour, legendgroup=run, showlegend=panel == 1)
            figure.add_trace(curve, row=panel, col=1)
    figure.update_yaxes(range=[-0.08, 1.08])
    _set_step_axis(figure, curves, "training step (filled: circuit confirmed)")
    return _styled_panels(figure, f"Checkpoints of {len(curves)} runs{title_suffix}", len(titles))


def _score_curve(rows: list[Row], column: str, **style: Any) -> go.Scatter:
    """Return the curve of one column over a run's checkpoints. A marker's shape is that checkpoint's verdict."""
    verdicts = [row["verdict"] for row in rows]
    return go.Scatter(
        x=[row["step"] for row in rows],
        y=[row[column] for row in rows],
        marker={"size": 9, "symbol": [_VERDICT_SYMBOLS[verdict] for verdict in verdicts]},
        mode="lines+markers",
        text=verdicts,
        **style,
    )


def _draw_task_by_step(curves: Curves) -> go.Figure:
    """Draw the task's metric against the training step, and below it the effects of each run's leading heads."""
    several = len(curves) > 1
    first_run, first_rows = next(iter(curves.items()))
    metric = with_spaces(first_rows[0]["metric_name"])
    titles = [metric, *(f"leading heads of {escape(run)}" if several else "leading heads" for run in curves)]
    figure = _panels(titles)
    # A head's name has one look in all panels, and so one entry in the legend.
    heads = dict.fromkeys(head for rows in curves.values() for head in leading_heads(rows))
    looks = {}
    for index, head in enumerate(heads):
        turn, place = divmod(index, len(_HEAD_COLOURS))
        looks[head] = {"color": _HEAD_COLOURS[place], "symbol": _HEAD_SYMBOLS[(place + turn) % len(_HEAD_SYMBOLS)]}

    for panel, ((run, rows), colour) in enumerate(zip(curves.items(), cycle(theme.SERIES)), start=2):
        steps = [row["step"] for row in rows]
        for column, prompts, dash in (("metric", "clean", "solid"), ("corrupt_metric", "corrupt", "dot")):
            figure.add_scatter(
                x=steps,
                y=[row[column] for row in rows],
                error_y=error_bars_from_rows(rows, column) | {"color": colour},
                name=f"{escape(run)}, {prompts}" if several else f"{prompts} prompts",
                line={"color": colour, "dash": dash},
                row=1,
                col=1,
            )
        for head in leading_heads(rows):
            effects = [effects_by_head(row).get(head, {}) for row in rows]
            values, lows, highs = ([effect.get(key, nan) for effect in effects] for key in ("effect", "low", "high"))
            figure.add_scatter(
                x=steps,
                y=values,
                error_y=error_bars(values, lows, highs) | {"color": looks[head]["color"]},
                name=head,
                legendgroup=head,
                showlegend=all(trace.legendgroup != head for trace in figure.data),
                line_color=looks[head]["color"],
                marker=looks[head] | {"size": 8},
                row=panel,
                col=1,
            )
        figure.update_yaxes(title="effect of patching", row=panel)
    figure.update_traces(mode="lines+markers")
    _set_step_axis(figure, curves, "training step")
    return _styled_panels(figure, f"The task in {f'{len(curves)} runs' if several else first_run}", len(titles))


def _panels(titles: list[str]) -> go.Figure:
    """Return an empty figure of panels, one above the other, that share the axis of steps."""
    n_panels = len(titles)
    figure = make_subplots(rows=n_panels, shared_xaxes=True, subplot_titles=titles, vertical_spacing=0.22 / n_panels)
    return figure.update_annotations(font_size=13)


def _styled_panels(figure: go.Figure, title: str, n_panels: int) -> go.Figure:
    return theme.styled(figure, title, height=180 + _PANEL_PIXELS * n_panels, margin_t=70, legend_traceorder="normal")


def _crowded_steps(curves: Curves) -> list[int] | None:
    """Return all steps if they need to be evenly spaced, and None if a linear axis shows them.

    Suites such as Pythia save at doubling steps from 0, which neither a linear nor a log axis can show.
    """
    steps = sorted({row["step"] for rows in curves.values() for row in rows})
    first_positive_step = min((step for step in steps if step > 0), default=1)
    is_crowded = steps[-1] > _MAX_LINEAR_RATIO * first_positive_step
    return steps if is_crowded else None


def _set_step_axis(figure: go.Figure, curves: Curves, title: str) -> None:
    steps = _crowded_steps(curves)
    figure.update_xaxes(type="category" if steps else "linear", categoryarray=steps)
    *_, lowest_axis = figure.select_xaxes()
    lowest_axis.update(title=title)


def _position_on_step_axis(step: int, curves: Curves) -> int:
    steps = _crowded_steps(curves)
    return steps.index(step) if steps else step


def _draw_models(rows: list[Row], title_suffix: str) -> go.Figure:
    """Draw a group of bars for each model, labelled with its name and its verdict."""
    names = [f"{escape(model_label(row))}<br><i>{row['verdict']}</i>" for row in rows]
    figure = go.Figure()
    for column, (name, colour) in CIRCUIT_SCORES.items():
        figure.add_bar(y=names, x=[row[column] for row in rows], name=name, marker_color=colour, orientation="h")
    figure.update_yaxes(autorange="reversed", type="category").update_xaxes(range=[0, 1.02], title="score")
    return theme.styled(figure, f"Induction in {len(rows)} models{title_suffix}", height=170 + 60 * len(rows))


def _draw_task_by_model(rows: list[Row]) -> go.Figure:
    """Draw each model's metric on the task's clean and corrupt prompts."""
    names = [escape(model_label(row)) for row in rows]
    figure = go.Figure()
    for column, prompts, colour in (("metric", "clean", theme.BLUE), ("corrupt_metric", "corrupt", theme.CONTROL)):
        figure.add_bar(
            y=names,
            x=[row[column] for row in rows],
            error_x=error_bars_from_rows(rows, column),
            name=f"{prompts} prompts",
            marker_color=colour,
            orientation="h",
        )
    figure.update_yaxes(autorange="reversed", type="category").update_xaxes(title=with_spaces(rows[0]["metric_name"]))
    return theme.styled(figure, "The task in each model", height=170 + 60 * len(rows))
