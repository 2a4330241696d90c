"""From results to plotly figures. Plotly's own defaults and renderer are left alone."""

from importlib import import_module

import plotly.graph_objects as go

from circuits.errors import require_choice
from circuits.results import Result
from circuits.store import files

# Each function maps the kinds of figure that a result has to their makers, the default first.
_FIGURES = {
    "HeadScores": "heads.scores",
    "Attention": "heads.attention",
    "Sweep": "heads.sweep",
    "Effect": "heads.effect",
    "Attribution": "heads.attribution",
    "Composition": "heads.composition",
    "OVCopying": "heads.ov_copying",
    "Verdict": "evidence.verdict",
    "InContext": "evidence.in_context",
    "Report": "..reporting.report.figures",
    "ToyRun": "toy.toy",
    "SelfTest": "toy.selftest",
    "TrainingRun": "trends.training",
    "Survey": "trends.survey",
    "Reach": "trends.reach",
    "Cost": "trends.cost",
    "Curves": "trends.curves",
}


def figure(result: Result, kind: str | None = None) -> go.Figure:
    module, function = _FIGURES[type(result).__name__].rsplit(".", 1)
    makers = getattr(import_module(module if module[0] == "." else f".{module}", __name__), function)(result)
    kind = next(iter(makers)) if kind is None else kind
    require_choice("the kind of figure", kind, makers)
    return makers[kind]()


def save(path: files.PathLike, *figures: go.Figure) -> None:
    """One HTML file that opens offline."""
    parts = (
        one.to_html(full_html=False, include_plotlyjs=not i, config={"displaylogo": False})
        for i, one in enumerate(figures)
    )
    head = '<!doctype html><meta charset="utf-8"><title>circuits</title><link rel="icon" href="data:,">'
    files.write(path, f'{head}<body style="max-width: 60rem; margin: auto">{"".join(parts)}</body>')
