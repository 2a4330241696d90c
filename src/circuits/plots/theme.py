"""The look that every figure shares: colours, font, title and axes."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
import plotly.graph_objects as go
from plotly.colors import hex_to_rgb

from circuits.plots.label_text import escape, wrap

# Okabe and Ito's hues, which stay apart in the common kinds of colour blindness.
VERMILION = "#D55E00"
BLUE = "#0072B2"
GREEN = "#009E73"
SKY = "#56B4E9"
PURPLE = "#CC79A7"
ORANGE = "#E69F00"

INK = "#1F2328"  # Text, and lines that need no hue.
GREY = "#8A8F98"  # Axes, and what should stay in the background.
CONTROL = "#B9BDC4"  # The bars of control conditions, such as ablating random heads.
SUPPRESSOR = PURPLE  # Heads that attend as induction heads do, but lower the right token's logit.
_GRID_LINE = "#E4E6EA"
_ZERO = "#F7F7F7"  # Zero on a colour scale. It is not quite white, which is left for missing values.

SERIES = (INK, ORANGE, SKY, PURPLE, GREEN, GREY)  # For curves that have no colour of their own, in this order.
DIVERGING_SCALE = [[0, "#6A3D8F"], [0.5, _ZERO], [1, VERMILION]]  # Negative, zero, positive.
FONT = "'Helvetica Neue', Helvetica, Arial, sans-serif"
PAPER_WIDTH = 528  # Pixels, which is 5.5 inches: the text of a one-column paper.
WIDE_WIDTH = 760  # Pixels, for a file of any figure, also one with panels side by side.

_TITLE_CHARACTERS = 44  # As many as fit on a phone.
_SUBTITLE_CHARACTERS = 54  # As many as fit on a phone in the smaller font.
_SUBTITLE_LINE_PIXELS = 16
_PALE_LIGHTNESS = 200  # Of 255. A lighter colour is hard to see on white.
_DARK_LIGHTNESS = 135  # Of 255. A darker colour needs white text.

_AXIS = {
    "gridcolor": _GRID_LINE,
    "linecolor": GREY,
    "zerolinecolor": GREY,
    "automargin": True,
    "title": {"standoff": 8},
}
_TEMPLATE = go.layout.Template(
    layout={
        "font": {"family": FONT, "size": 13, "color": INK},
        "title": {"x": 0.01, "xanchor": "left", "y": 0.99, "yanchor": "top", "pad": {"t": 8}, "font": {"size": 16}},
        "paper_bgcolor": "white",
        "plot_bgcolor": "white",
        "colorway": SERIES,
        "xaxis": _AXIS,
        "yaxis": _AXIS,
        "margin": {"l": 10, "r": 10, "t": 60, "b": 10},
        "hoverlabel": {"bgcolor": "white", "font": {"color": INK}, "align": "left"},
        "legend": {"orientation": "h", "yref": "container", "y": 0, "yanchor": "bottom", "x": 0},
    }
)


def styled(figure: go.Figure, title: str, height: int = 420, subtitle: str = "", **layout: Any) -> go.Figure:
    """Give a figure the shared look, a title, a height in pixels and any other `layout`, and return it.

    A title that is too long for a phone continues in the subtitle, and the figure grows to make room for that.
    """
    first_line, *overflow = textwrap.wrap(title, _TITLE_CHARACTERS, break_on_hyphens=False) or [""]
    subtitle = "<br>".join(wrap(text, _SUBTITLE_CHARACTERS) for text in (" ".join(overflow), subtitle) if text)
    figure.update_layout(template=_TEMPLATE, title_text=escape(first_line), height=height, **layout)
    if subtitle:
        extra_height = _SUBTITLE_LINE_PIXELS * (1 + subtitle.count("<br>"))
        top_margin = figure.layout.margin.t or 50
        figure.update_layout(
            title_subtitle_text=subtitle, margin_t=top_margin + extra_height, height=height + extra_height
        )
    return figure


def only_text(title: str, text: str) -> go.Figure:
    """Return an empty figure that says why there is nothing to show."""
    figure = go.Figure().add_annotation(text=text, showarrow=False)
    figure.update_xaxes(visible=False).update_yaxes(visible=False)
    return styled(figure, title, height=160)


def legible(colour: str, instead: str = GREY) -> str:
    """Return the colour, or `instead` if it is too pale for text or a scale, as those of some head labels are."""
    return instead if _lightness(colour) > _PALE_LIGHTNESS else colour


def is_dark(colour: str) -> bool:
    """Say whether text on this colour should be white."""
    return _lightness(colour) < _DARK_LIGHTNESS


def _lightness(colour: str) -> float:
    """Return how light a hex colour looks, from 0 to 255."""
    return float(np.dot(hex_to_rgb(colour), (0.3, 0.6, 0.1)))


def sequential_scale(colour: str) -> list[list[Any]]:
    """Return a colour scale from nearly white to `colour`."""
    return [[0, _ZERO], [1, colour]]


def colour_bar(unit: str) -> dict[str, Any]:
    """Return the settings of a thin colour bar, with the unit along its side."""
    return {"title": {"text": escape(unit), "side": "right"}, "thickness": 12, "outlinewidth": 0}


def length_axis(lengths: Sequence[int], title: str) -> dict[str, Any]:
    """Return the settings of a log axis with a tick at each sequence length. 4,096 is written "4k"."""
    labels = [f"{length // 1024}k" if length % 1024 == 0 else f"{length:,}" for length in lengths]
    return {"type": "log", "tickvals": list(lengths), "ticktext": labels, "title": title}
