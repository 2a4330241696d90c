"""One look for every figure. The hues are Okabe and Ito's, which stay apart in the common kinds of colour blindness."""

import html
import textwrap
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
import plotly.graph_objects as go
from jaxtyping import Float
from plotly.colors import hex_to_rgb
from rich.cells import cell_len, set_cell_size

from circuits.probe.stats import Estimate, format_or_dash

VERMILION, BLUE, GREEN, SKY, PURPLE, ORANGE = "#D55E00", "#0072B2", "#009E73", "#56B4E9", "#CC79A7", "#E69F00"
INK, GREY, RULE = "#1F2328", "#8A8F98", "#E4E6EA"
SUPPRESSOR, CONTROL = PURPLE, "#B9BDC4"
SERIES = (INK, ORANGE, SKY, PURPLE, GREEN, GREY)
SIGNED = [[0, "#6A3D8F"], [0.5, "#F7F7F7"], [1, VERMILION]]
CONTINUED = "…"  # Stands for a token that holds only the rest of a character.
FONT = "'Helvetica Neue', Helvetica, Arial, sans-serif"

_TITLE_CHARACTERS, _TOKEN_CELLS = 44, 12
_AXIS = {"gridcolor": RULE, "linecolor": GREY, "zerolinecolor": GREY, "automargin": True, "title": {"standoff": 8}}
TEMPLATE = go.layout.Template(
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


def styled(figure: go.Figure, title: str, height: int = 420, below: str = "", **layout: Any) -> go.Figure:
    """A title that a phone could not show goes on in smaller lines, as does what stands `below` it."""
    first, *rest = textwrap.wrap(title, _TITLE_CHARACTERS, break_on_hyphens=False) or [""]
    more = wrapped(" ".join([*rest, below]).strip(), _TITLE_CHARACTERS + 10)
    figure.update_layout(template=TEMPLATE, title_text=literal(first), height=height, **layout)
    if more:
        extra = 16 * (1 + more.count("<br>"))
        figure.update_layout(
            title_subtitle_text=more, margin_t=(figure.layout.margin.t or 50) + extra, height=height + extra
        )
    return figure


def wrapped(text: str, width: int) -> str:
    return "<br>".join(map(literal, textwrap.wrap(text, width, break_on_hyphens=False)))


def literal(text: str) -> str:
    """Plotly reads tags, entities and $...$ in any label. This makes it show the text itself."""
    visible = "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
    return html.escape(visible, quote=False).replace("$", "&#36;").replace("%{", "&#37;{")


def words(name: str) -> str:
    return name.replace("_", " ")


def legible(colour: str, instead: str = GREY) -> str:
    """Some kinds of head are pale on purpose, to stay in the background. Such a colour cannot carry a scale."""
    return instead if _lightness(colour) > 200 else colour


def is_dark(colour: str) -> bool:
    """Whether text on it should be white."""
    return _lightness(colour) < 135


def _lightness(colour: str) -> float:
    return float(np.dot(hex_to_rgb(colour), (0.3, 0.6, 0.1)))


def shade(colour: str) -> list[list[Any]]:
    return [[0, "#F7F7F7"], [1, colour]]


def error_bars(value: Any, low: Any, high: Any) -> dict[str, Any]:
    value, low, high = (np.array(column, float) for column in (value, low, high))
    above, below = (np.where(np.isnan(low), np.nan, side) for side in (high - value, value - low))
    return {"array": above, "arrayminus": below, "color": INK, "thickness": 1, "width": 3}


def error_bars_of(rows: Sequence[dict[str, Any]], name: str) -> dict[str, Any]:
    return error_bars(*(column(rows, name + end) for end in ("", "_low", "_high")))


def bars(rows: list[tuple[str, Estimate, str]], spec: str) -> go.Bar:
    """Each with its name, its value and its interval."""
    names, estimates, colours = zip(*rows, strict=True)
    value, low, high = np.array([[one.value, one.low, one.high] for one in estimates]).T
    return go.Bar(
        y=[f"{name}  <b>{format_or_dash(one.value, spec)}</b> " for name, one in zip(names, estimates, strict=True)],
        x=value,
        orientation="h",
        marker_color=colours,
        error_x=error_bars(value, low, high),
        hovertext=[format(one, spec) for one in estimates],
        hoverinfo="text",
    )


def grid(trace: go.Heatmap, title: str, columns: str = "head") -> go.Figure:
    """A figure of layers by heads, whose cells stay a readable size from 2 heads to thousands."""
    n_layers, n_columns = np.shape(trace.z)
    gap = 2 if max(n_layers, n_columns) <= 20 else 1 if max(n_layers, n_columns) <= 64 else 0
    axis = {"showgrid": False, "zeroline": False, "showline": False, "constrain": "domain"}
    figure = go.Figure(trace.update(xgap=gap, ygap=gap))
    figure.update_xaxes(axis, title=columns, dtick=_every(n_columns, 16), constraintoward="left")
    figure.update_yaxes(axis, title="layer", dtick=_every(n_layers, 32), autorange="reversed")
    if n_columns < 6:
        figure.update_yaxes(scaleanchor="x")
    return styled(figure, title, height=150 + int(np.clip(32 * n_layers, 130, 640)))


def signed_grid(
    values: Float[np.ndarray, "layer column"], hover: Any, title: str, unit: str, columns: str = "head"
) -> go.Figure:
    """Zero is pale, and a cell that was not measured is blank."""
    most = float(np.nan_to_num(np.abs(values)).max()) or 1.0
    trace = go.Heatmap(z=values, zmin=-most, zmax=most, colorscale=SIGNED, hovertext=hover, hoverinfo="text")
    return grid(trace.update(colorbar=colour_bar(unit)), title, columns)


def mark_layers(figure: go.Figure, layers: Sequence[int], text: str) -> go.Figure:
    """Writes across each run of these rows of a grid."""
    for _, run in groupby(enumerate(layers), lambda pair: pair[1] - pair[0]):
        middle, font = np.mean([layer for _, layer in run]), {"size": 11, "color": "#59606A"}
        figure.add_annotation(text=text, x=0.5, xref="x domain", y=middle, showarrow=False, font=font)
    return figure


def colour_bar(unit: str) -> dict[str, Any]:
    return {"title": {"text": literal(unit), "side": "right"}, "thickness": 12, "outlinewidth": 0}


def token_label(token: str) -> str:
    """Short, and with its spaces as dots."""
    text = "".join(char if char.isprintable() else repr(char)[1:-1] for char in token.replace(" ", "·")) or CONTINUED
    return literal(text if cell_len(text) <= _TOKEN_CELLS else set_cell_size(text, _TOKEN_CELLS - 1).rstrip() + "…")


def token_axis(tokens: Sequence[str]) -> dict[str, Any]:
    """For a trace whose coordinates are positions. They are categories, of which plotly labels as many as fit, at any
    size and zoom. The tokens only stand in for them, or equal ones would merge into one cell."""
    return {
        "type": "category",
        "categoryarray": list(map(str, range(len(tokens)))),
        "labelalias": {
            str(at): f'<span style="font-size:11px">{token_label(token)}</span>' for at, token in enumerate(tokens)
        },
        "tickfont": {"size": 13},  # This sets the spacing, which leaves room for tall glyphs.
        "dtick": None,
        "showgrid": False,
        "zeroline": False,
        "constrain": "domain",
    }


def _every(count: int, most: int) -> int:
    return -(-count // most)


def column(rows: Sequence[dict[str, Any]], key: str) -> list[Any]:
    return [row[key] for row in rows]


def length_axis(lengths: Sequence[int], title: str) -> dict[str, Any]:
    labels = [f"{n // 1024}k" if n % 1024 == 0 else f"{n:,}" for n in lengths]
    return {"type": "log", "tickvals": list(lengths), "ticktext": labels, "title": title}
