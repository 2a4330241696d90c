"""Renders the Jinja templates in `page/` to HTML. A page holds its styles, scripts and Plotly, so it opens offline."""

import json
from typing import Any

import jinja2
import plotly.graph_objects as go
from plotly.offline import get_plotlyjs

from circuits.plots import theme

_TITLE_HEIGHT = 45  # Pixels that a figure's title takes, if it has no subtitle.


def render(template: str, **context: Any) -> str:
    """Return the HTML of a template in `page/`, with the variables in `context`.

    Every template needs `provenance`, `command`, and the `data` that its scripts read as JSON. Values are escaped.
    """
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "page"), autoescape=True, undefined=jinja2.StrictUndefined
    )
    try:
        return environment.get_template(template).render(font=theme.FONT, plotly=get_plotlyjs(), **context)
    except jinja2.UndefinedError as error:
        # Callers report a LookupError as a saved result that lacks a value.
        raise LookupError(error.message) from error


def figure_for_page(figure: go.Figure, top_margin: int = 6) -> dict[str, Any]:
    """Return a figure as JSON for a page's script, with a top margin of so many pixels. The figure is changed in place.

    Its title is removed, since the page has its own headings. Dragging is turned off, so that a finger that scrolls the
    page does not zoom the figure.
    """
    layout = figure.layout
    freed_height = layout.margin.t - top_margin if layout.title.subtitle.text else _TITLE_HEIGHT
    figure.update_layout(title=None, margin_t=top_margin, height=layout.height - freed_height, dragmode=False)
    return json.loads(figure.to_json())
