"""How attention scales: its cost, and the experiments on its limits. Nothing here imports torch."""

import plotly.graph_objects as go
from plotly.subplots import make_subplots

from circuits.cost.cost_table import Cost
from circuits.limits.curves import Curves
from circuits.plots import theme
from circuits.plots.registry import Figures, figures


@figures.register
def cost(result: Cost) -> Figures:
    def draw() -> go.Figure:
        rows, x = result.lengths, theme.column(result.lengths, "length")
        figure = make_subplots(1, 2, horizontal_spacing=0.12)
        figure.add_scatter(x=x, y=theme.column(rows, "core_share"), name="attention's core", row=1, col=1)
        if result.core_share is None:
            figure.add_annotation(text="not known", x=0.5, y=0.5, xref="x domain", yref="y domain", showarrow=False)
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
        figure.update_xaxes(theme.length_axis(x, "tokens")).update_yaxes(
            title="share of the FLOPs", range=[0, 1], tickformat=".0%", col=1
        )
        figure.update_yaxes(title="GiB", type="log", exponentformat="power", col=2)
        return theme.styled(figure, f"The cost of attention in {result.model}")

    return {"lengths": draw}


@figures.register
def curves(result: Curves) -> Figures:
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
        figure.update_xaxes(
            theme.length_axis(result.x.tolist(), result.x_label) if result._log_x else {"title": result.x_label}
        )
        figure.update_yaxes(title=result.y_label, type="log" if result._log_y else "linear", exponentformat="power")
        return theme.styled(figure, result.title, showlegend=True)

    return {"curves": draw}
