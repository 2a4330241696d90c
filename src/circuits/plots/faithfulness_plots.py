"""A circuit beside its controls, and against its size."""

from functools import partial

import plotly.graph_objects as go
from plotly.subplots import make_subplots

from circuits.plots import theme
from circuits.plots.edge_diagram import graph
from circuits.plots.registry import Figures, figures
from circuits.probe.discovery.circuit import CONDITIONS, Circuit, Faithfulness
from circuits.probe.stats import estimate_from_row

_MEASURES = {"faithfulness": "faithfulness", "kl": "KL (nats)"}


@figures.register
def _judged(result: Faithfulness) -> Figures:
    return {"evidence": partial(_evidence, result)}


@figures.register
def _discovered(result: Circuit) -> Figures:
    makers = {"graph": graph, "curve": _curve, "evidence": _evidence}
    return {kind: partial(make if result.edges else _nothing, result) for kind, make in makers.items()}


def _nothing(result: Circuit) -> go.Figure:
    text = "The model does not do this task." if result.status == "no_behaviour" else "There is no circuit."
    figure = (
        go.Figure().add_annotation(text=text, showarrow=False).update_xaxes(visible=False).update_yaxes(visible=False)
    )
    return theme.styled(figure, result.provenance["model"], 160)


def _evidence(result: Faithfulness) -> go.Figure:
    figure = make_subplots(2, 1, vertical_spacing=0.22)
    for row, (name, title) in enumerate(_MEASURES.items(), 1):
        bars = [
            (CONDITIONS[key], estimate_from_row(values, name), theme.CONTROL if "random" in key else theme.VERMILION)
            for key, values in result.conditions.items()
        ]
        figure.add_trace(theme.bars(bars, "z.2f"), row, 1).update_xaxes(title=title, title_font_size=12, row=row)
    figure.update_yaxes(autorange="reversed")
    return theme.styled(
        figure, f"{result.size:,} edges of {result.provenance['model']}", 400, showlegend=False, bargap=0.3
    )


def _curve(result: Circuit) -> go.Figure:
    figure, sizes = make_subplots(2, 1, shared_xaxes=True, vertical_spacing=0.06), theme.column(result.curve, "edges")
    marker = {"size": 9, "color": [theme.VERMILION if size == result.size else "white" for size in sizes]}
    for row, (name, title) in enumerate(_MEASURES.items(), 1):
        value, low, high = (theme.column(result.curve, name + end) for end in ("", "_low", "_high"))
        figure.add_scatter(
            x=sizes,
            y=value,
            error_y=theme.error_bars(value, low, high),
            name=title,
            mode="lines+markers",
            line_color=theme.INK,
            marker=marker | {"line": {"color": theme.INK, "width": 1}},
            row=row,
            col=1,
        )
        figure.update_yaxes(title=title, rangemode="tozero", row=row)
    figure.add_hline(1, line={"dash": "dot", "color": theme.GREY, "width": 1}, row=1)
    figure.update_xaxes(type="log", tickvals=sizes, tickformat=",").update_xaxes(title="edges", row=2)
    return theme.styled(figure, f"Circuits by size in {result.provenance['model']}", 440, showlegend=False)
