"""Curves over training steps, checkpoints and context lengths."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import plotly.graph_objects as go
from plotly.subplots import make_subplots

from circuits.plots import theme

if TYPE_CHECKING:  # `circuits cost --plot` comes through here, and must not load torch.
    from circuits.cost.table import Cost
    from circuits.limits.curves import Curves
    from circuits.plots.heads import Figures
    from circuits.probe.induction.reach import Reach
    from circuits.studies.survey import Survey
    from circuits.training.loop import TrainingRun

_FORMATION = {
    "accuracy": ("accuracy on repeats", theme.INK),
    "induction": ("best induction score", theme.KINDS["induction"]),
    "previous_token": ("best previous-token score", theme.KINDS["previous_token"]),
}
_VERDICT_SYMBOLS = {"confirmed": "circle", "unconfirmed": "diamond-open", "absent": "circle-open"}


def _column(rows: Sequence[dict[str, Any]], key: str) -> list[Any]:
    return [row[key] for row in rows]


def _lengths(lengths: Sequence[int], title: str) -> dict[str, Any]:
    labels = [f"{n // 1024}k" if n % 1024 == 0 else f"{n:,}" for n in lengths]
    return {"type": "log", "tickvals": list(lengths), "ticktext": labels, "title": title}


def training(result: "TrainingRun") -> "Figures":
    rows, steps = result.history, _column(result.history, "step")

    def curves() -> go.Figure:
        figure = make_subplots(3, 1, shared_xaxes=True, row_heights=[2, 1, 1], vertical_spacing=0.04)
        for key, (name, colour) in _FORMATION.items():
            figure.add_scatter(x=steps, y=_column(rows, key), name=name, line_color=colour, mode="lines")
        for row, (key, name) in enumerate((("loss", "loss"), ("in_context", "in-context score")), 2):
            figure.add_scatter(
                x=steps, y=_column(rows, key), name=name, line_color=theme.INK, showlegend=False, row=row, col=1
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
                line = {"color": theme.KINDS[score], "dash": ("solid", "dash", "dot", "dashdot")[index % 4]}
                values = [row["heads"][head][score] for row in rows]
                figure.add_scatter(x=steps, y=values, name=f"{head} {theme.words(score)}", line=line, mode="lines")
        return theme.styled(figure, "Each head during training", xaxis_title="training step", yaxis_title="score")

    return {"curves": curves, "heads": heads}


def survey(result: "Survey") -> "Figures":
    from circuits.studies.survey import label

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
                y=_column(y, key),
                name=name,
                line_color=colour,
                marker=marker,
                mode="lines+markers",
                text=_column(y, "verdict"),
            )
        figure.update_xaxes(title="training step (filled: circuit confirmed)", type="category" if uneven else "linear")
        return theme.styled(
            figure, f"Checkpoints of {rows[0]['model']}{failed}", yaxis_range=[-0.05, 1.05], yaxis_title="score"
        )

    def side_by_side() -> go.Figure:
        figure, names = go.Figure(), [f"{theme.literal(label(row))}<br><i>{row['verdict']}</i>" for row in rows]
        for key, (name, colour) in _FORMATION.items():
            figure.add_bar(y=names, x=_column(rows, key), name=name, marker_color=colour, orientation="h")
        figure.update_yaxes(autorange="reversed", type="category").update_xaxes(range=[0, 1.02], title="score")
        return theme.styled(figure, f"Induction in {len(rows)} models{failed}", 170 + 60 * len(rows))

    checkpoints = len(rows) > 1 and all(steps) and len(set(_column(rows, "model"))) == 1
    return {"steps": across_steps, "models": side_by_side} if checkpoints else {"models": side_by_side}


def reach(result: "Reach") -> "Figures":
    def draw() -> go.Figure:
        rows, x = result.lengths, _column(result.lengths, "length")
        bars = theme.error_bars(*(_column(rows, key) for key in ("accuracy", "accuracy_low", "accuracy_high")))
        figure = go.Figure(
            go.Scatter(
                x=x, y=_column(rows, "accuracy"), error_y=bars, name="accuracy", line={"color": theme.INK, "width": 3}
            )
        )
        for head, symbol in zip(
            result._strongest(5), ("circle", "square", "diamond", "triangle-up", "x"), strict=False
        ):
            line = {"color": theme.KINDS["induction"], "width": 1}
            figure.add_scatter(
                x=x, y=[row["heads"][head] for row in rows], name=head, line=line, marker={"symbol": symbol, "size": 8}
            )
        figure.update_traces(mode="lines+markers").update_xaxes(_lengths(x, "tokens, with a copy at each end"))
        figure.update_yaxes(title="accuracy, or induction score", range=[-0.05, 1.05])
        return theme.styled(figure, f"How far induction reaches in {result.provenance['model']}")

    return {"lengths": draw}


def cost(result: "Cost") -> "Figures":
    def draw() -> go.Figure:
        rows, x = result.lengths, _column(result.lengths, "length")
        figure = make_subplots(1, 2, horizontal_spacing=0.12)
        figure.add_scatter(x=x, y=_column(rows, "core_share"), name="attention's core", row=1, col=1)
        if result.crossover_tokens and x[0] <= result.crossover_tokens <= x[-1]:
            text = f"crossover: {result.crossover_tokens:,} "
            figure.add_scatter(
                x=[result.crossover_tokens],
                y=[0.5],
                mode="markers+text",
                text=[text],
                textposition="top left",
                marker={"size": 10, "color": theme.GREY},
                showlegend=False,
                row=1,
                col=1,
            )
        memory = {
            "score_bytes_per_layer": "scores, one layer",
            "kv_cache_bytes": "KV cache",
            "tiled_bytes_per_layer": "tiled kernel, one layer",
        }
        for (key, name), colour in zip(memory.items(), theme.SERIES[1:], strict=False):
            figure.add_scatter(x=x, y=[row[key] / 2**30 for row in rows], name=name, line_color=colour, row=1, col=2)
        figure.update_xaxes(_lengths(x, "tokens")).update_yaxes(
            title="share of the FLOPs", range=[0, 1], tickformat=".0%", col=1
        )
        figure.update_yaxes(title="GiB", type="log", exponentformat="power", col=2)
        return theme.styled(figure, f"The cost of attention in {result.model}")

    return {"lengths": draw}


def curves(result: "Curves") -> "Figures":
    def draw() -> go.Figure:
        figure = go.Figure()
        for (name, values), colour in zip(result.measured.items(), theme.SERIES, strict=False):
            mode = "markers" if name in result.predicted else "lines+markers"
            figure.add_scatter(x=result.x, y=values, name=name, mode=mode, line_color=colour, marker_size=8)
            if name in result.predicted:
                line = {"color": colour, "dash": "dot"}
                figure.add_scatter(
                    x=result.x, y=result.predicted[name], name=f"{name}, predicted", mode="lines", line=line
                )
        figure.update_xaxes(_lengths(result.x.tolist(), result.x_label) if result._log_x else {"title": result.x_label})
        figure.update_yaxes(title=result.y_label, type="log" if result._log_y else "linear", exponentformat="power")
        return theme.styled(figure, result.title, showlegend=True)

    return {"curves": draw}
