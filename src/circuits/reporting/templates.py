"""What all pages share: each is one HTML file that opens offline. Templates, styles and scripts are in `page/`."""

import json
from typing import Any

import jinja2
import plotly.graph_objects as go
from plotly.offline import get_plotlyjs

from circuits.plots import theme


def render(template: str, **context: Any) -> str:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "page"), autoescape=True, undefined=jinja2.StrictUndefined
    )
    try:
        return pages.get_template(template).render(font=theme.FONT, plotly=get_plotlyjs(), **context)
    except jinja2.UndefinedError as error:  # As Python would report a value that is missing.
        raise LookupError(error.message) from error


def bare(figure: go.Figure, top: int = 6) -> Any:
    """The page has its own headings, and its figures do not zoom under a scrolling finger."""
    lost = figure.layout.margin.t - top if figure.layout.title.subtitle.text else 45
    figure.update_layout(title=None, margin_t=top, height=figure.layout.height - lost, dragmode=False)
    return json.loads(figure.to_json())
