"""Figures of how well a circuit does its task: beside random circuits, and against its number of edges.

There are two measures. Faithfulness is (circuit − empty circuit) / (whole model − empty circuit), on the task's
metric. The KL is the divergence of the circuit's predictions from the whole model's.
"""

from functools import partial

import plotly.graph_objects as go
from plotly.subplots import make_subplots

from circuits.plots import theme
from circuits.plots.edge_diagram import draw_circuit_graph
from circuits.plots.error_bars import LabelledBar, error_bars_from_rows, horizontal_bars
from circuits.plots.registry import Figures, figures
from circuits.probe.discovery.circuit import CONDITIONS, Circuit, Faithfulness
from circuits.probe.stats import estimate_from_row

_AXIS_TITLES = {"faithfulness": "faithfulness", "kl": "KL (nats)"}  # Each measure has a panel.


@figures.register
def _faithfulness_figures(result: Faithfulness) -> Figures:
    return {"evidence": partial(_draw_conditions, result)}


@figures.register
def _circuit_figures(result: Circuit) -> Figures:
    draw_functions: Figures = {
        "graph": partial(draw_circuit_graph, result),
        "curve": partial(_draw_by_size, result),
        "evidence": partial(_draw_conditions, result),
    }
    if not result.edges:
        why = "The model does not do this task." if result.status == "no_behaviour" else "There is no circuit."
        return dict.fromkeys(draw_functions, partial(theme.only_text, result.provenance["model"], why))
    if not result.conditions:
        return draw_functions | dict.fromkeys(
            ("curve", "evidence"), partial(theme.only_text, result.provenance["model"], "It was not measured.")
        )
    return draw_functions


def _draw_conditions(result: Faithfulness) -> go.Figure:
    """Draw both measures for the circuit alone and for the model without it, and both again for random circuits.

    These four cases are the result's `conditions`, and `CONDITIONS` has their labels.
    """
    figure = make_subplots(rows=2, cols=1, vertical_spacing=0.22)
    for panel, (measure, axis_title) in enumerate(_AXIS_TITLES.items(), start=1):
        bars = []
        for condition, row in result.conditions.items():
            colour = theme.CONTROL if "random" in condition else theme.VERMILION
            bars.append(LabelledBar(CONDITIONS[condition], estimate_from_row(row, measure), colour))
        figure.add_trace(horizontal_bars(bars, "z.2f"), row=panel, col=1)
        figure.update_xaxes(title=axis_title, title_font_size=12, row=panel)
    figure.update_yaxes(autorange="reversed")
    title = f"{result.size:,} edges of {result.provenance['model']}"
    return theme.styled(figure, title, height=400, showlegend=False, bargap=0.3)


def _draw_by_size(result: Circuit) -> go.Figure:
    """Draw both measures against the number of edges kept. The marker of the chosen size is filled."""
    curve = [row for row in result.curve if row["edges"]]  # The axis is logarithmic.
    sizes = [row["edges"] for row in curve]
    marker = {
        "size": 9,
        "color": [theme.VERMILION if size == result.size else "white" for size in sizes],
        "line": {"color": theme.INK, "width": 1},
    }
    figure = make_subplots(rows=2, cols=1, shared_xaxes=True, vertical_spacing=0.06)
    for panel, (measure, axis_title) in enumerate(_AXIS_TITLES.items(), start=1):
        figure.add_scatter(
            x=sizes,
            y=[row[measure] for row in curve],
            error_y=error_bars_from_rows(curve, measure),
            name=axis_title,
            mode="lines+markers",
            line_color=theme.INK,
            marker=marker,
            row=panel,
            col=1,
        )
        figure.update_yaxes(title=axis_title, rangemode="tozero", row=panel)
    figure.add_hline(1, line={"dash": "dot", "color": theme.GREY, "width": 1}, row=1)
    figure.update_xaxes(type="log", dtick=1 if max(sizes, default=0) > 100 else "D2", tickformat=",").update_xaxes(
        title="edges", row=2
    )
    return theme.styled(figure, f"Circuits by size in {result.provenance['model']}", height=440, showlegend=False)
