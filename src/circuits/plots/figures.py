"""From results to plotly figures. Plotly's own defaults and renderer are left alone."""

from collections.abc import Callable
from functools import singledispatch
from importlib import import_module

import plotly.graph_objects as go

from circuits.errors import require_choice
from circuits.results import Result
from circuits.store import files

Figures = dict[str, Callable[[], go.Figure]]
# Each registers its results when it is imported. The first is the only one that needs no torch.
_MODULES = ("scaling", "heads", "evidence", "toy", "trends", "faithfulness", "text", "profiles")


@singledispatch
def figures(result: Result) -> Figures:
    """The kinds of figure that a result has, each with its maker, the default first."""
    raise TypeError(f"no figure is registered for a {type(result).__name__}")


def figure(result: Result, kind: str | None = None) -> go.Figure:
    for module in _MODULES:
        if type(result) not in figures.registry:
            import_module(f"{__package__}.{module}")
    makers = figures(result)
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
