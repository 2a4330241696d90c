"""The frame that all HTML pages share. A page holds its styles, scripts and Plotly, so it opens offline.

A page is a Jinja template in `page/` that extends `frame.html`. Its figures go into `data["figures"]`, each made by
`figure_for_page`, and the macros `figure` and `chosen_figure` place them. The frame's scripts draw them, give each
figure and table its downloads, and sort tables.
"""

import json
import math
from typing import Any

import jinja2
import plotly.graph_objects as go
from plotly.offline import get_plotlyjs

from circuits.plots import theme
from circuits.reporting.terms import TERMS

PageFigure = dict[str, Any]

_TITLE_HEIGHT = 45  # Pixels that a figure's title takes, if it has no subtitle.
_TOP_MARGIN = 6  # Pixels, of a figure without its title.


def render(template: str, **context: Any) -> str:
    """Return the HTML of a template in `page/`, with the variables in `context`. Values are escaped.

    Every template needs the `data` that its scripts read as JSON. Its `model`, and the name of any `input` file,
    start the names of downloads.
    """
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "page"), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.globals["all_terms"] = TERMS
    environment.tests["measured"] = lambda number: not math.isnan(number)
    try:
        return environment.get_template(template).render(font=theme.FONT, plotly=get_plotlyjs(), **context)
    except jinja2.UndefinedError as error:
        # Callers report a LookupError as a saved result that lacks a value.
        raise LookupError(error.message) from error


def figure_for_page(
    figure: go.Figure, name: str, *, shows_title: bool = False, file_width: int = theme.PAPER_WIDTH
) -> PageFigure:
    """Return a figure as JSON for a page's scripts. `name` goes into the names of its files.

    `data` and `layout` are the figure as it downloads: with its title, `file_width` pixels wide unless it has a width.
    `onScreen` has the changes for the page, where a heading stands for the title unless `shows_title` is set.
    """
    layout = figure.layout
    on_screen: dict[str, Any] = {}
    content = json.loads(figure.to_json())
    if not shows_title:
        freed_height = _TITLE_HEIGHT if layout.margin.t is None else layout.margin.t - _TOP_MARGIN
        margin = content["layout"].get("margin", {}) | {"t": _TOP_MARGIN}
        on_screen = {"title": {}, "margin": margin, "height": layout.height - freed_height, "dragmode": False}
    return content | {"name": name, "fileWidth": layout.width or file_width, "onScreen": on_screen}
