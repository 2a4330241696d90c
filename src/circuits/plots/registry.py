"""From results to plotly figures. Plotly's own defaults and renderer are left alone."""

from collections.abc import Callable
from functools import singledispatch
from importlib import import_module

import plotly.graph_objects as go

from circuits.base_names import with_base_names
from circuits.errors import require_choice

Figures = dict[str, Callable[[], go.Figure]]
# Each registers its results when it is imported. The first is the only one that needs no torch.
_MODULES = (
    "cost_plots",
    "head_maps",
    "check_plots",
    "toy_plots",
    "trend_plots",
    "faithfulness_plots",
    "text_study_plots",
    "profile_plots",
    "comparison_plots",
)
# These would send a figure, and any text in it, to Plotly's servers. The layout goes wherever the figure is shown.
_UPLOAD_BUTTONS = ("sendChartToCloud", "sendDataToCloud", "editInChartStudio")


@singledispatch
def figures(result: object) -> Figures:
    """The kinds of figure that a result has, each with its maker, the default first."""
    raise TypeError(f"no figure is registered for a {type(result).__name__}")


def figure(result: object, kind: str | None = None) -> go.Figure:
    for module in _MODULES:
        if type(result) not in figures.registry:
            import_module(f"{__package__}.{module}")
    makers = figures(with_base_names(result))
    kind = next(iter(makers)) if kind is None else kind
    require_choice("the kind of figure", kind, makers)
    return makers[kind]().update_layout(modebar_remove=_UPLOAD_BUTTONS)
