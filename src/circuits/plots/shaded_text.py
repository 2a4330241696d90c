"""Draw passages of a text, each token shaded by how much its loss rises when the studied heads are ablated.

A passage is the text around one token that the heads help or hurt most, and around that token's source: the earlier
position that gets most of the heads' attention.

Plotly cannot typeset text, so each token is a horizontal bar with a label, and the bars are laid out in lines here.
"""

from functools import partial
from typing import Any, NamedTuple

import plotly.graph_objects as go
from rich.cells import cell_len

from circuits.plots import theme
from circuits.plots.label_text import ELLIPSIS, escape, last_characters
from circuits.plots.registry import Figures
from circuits.probe.induction.text_result import TextStudy

# A passage, or one of its tokens. A token's `effect` is its rise in loss, and `source` is its source's position or
# None. A passage has the keys of the token that it is about, a `direction` ("helps" or "hurts"), and its `tokens`.
Row = dict[str, Any]

# The x axis counts characters, and the y axis lines.
_LINE_WIDTH = 44  # Characters. As many as fit on a phone.
_TOKEN_PADDING = 0.8  # Characters by which a bar is wider than its text.
_TOKEN_GAP = 0.1  # Characters between any two bars.
_SPACE_WIDTH = 0.5  # Further characters before a token that starts with a space.
_SKIP_HEIGHT = 1.6  # Lines to move down where the passage leaves out some tokens.
_LINE_PIXELS = 26
_COLOUR_BAR_LINES = 2
_MAX_TOKEN_CHARACTERS = 30  # A longer token is cut, to fit on a line.
_MAX_QUOTED_TOKEN = 16  # Characters of a token that is quoted in a hover text.
_MAX_QUOTED_CONTEXT = 28  # Characters of the text before a source, in a hover text.
_TARGET_OUTLINE = 2.6  # Pixels, around the token that the passage is about.
_SOURCE_OUTLINE = 1.2  # Pixels, around its source.

_COLOUR_SCALE = [[0, "#AE8FCB"], [0.5, "#F2F3F5"], [1, "#F0914A"]]  # Pale enough for dark text.
_COLOUR_BAR = {
    "orientation": "h",
    "y": 0,
    "ypad": 0,
    "yanchor": "bottom",
    "x": 0,
    "xanchor": "left",
    "len": 300,
    "lenmode": "pixels",
    "thickness": 12,
    "outlinewidth": 0,
    "ticksuffix": " nats",
    "showticksuffix": "last",
}


class _TokenBox(NamedTuple):
    """Where a token's bar lies."""

    left: float
    width: float
    line: float


def passage_figures(result: TextStudy) -> Figures:
    """List a figure for each passage: "passage" is where the heads help most, and "passage_2" and so on follow."""
    if not result.passages:
        return {"passage": partial(_draw_no_passage, result)}
    kinds = ["passage", *(f"passage_{number}" for number in range(2, len(result.passages) + 1))]
    return {kind: partial(_draw_passage, result, passage) for kind, passage in zip(kinds, result.passages, strict=True)}


def _title(result: TextStudy) -> str:
    return f"Rise in loss without the {result._noun}, in {result.provenance['model']}"


def _draw_no_passage(result: TextStudy) -> go.Figure:
    figure = go.Figure().add_bar().add_annotation(text="No token's loss was changed.", showarrow=False)
    figure.update_xaxes(visible=False).update_yaxes(visible=False)
    return theme.styled(figure, _title(result), height=160)


def _draw_passage(result: TextStudy, passage: Row) -> go.Figure:
    trace = _passage_trace(passage)
    n_lines = max(trace.y) + 1
    hidden = {"visible": False, "fixedrange": True}
    figure = go.Figure(trace)
    figure.update_xaxes(hidden, range=[0, _LINE_WIDTH])
    # The colour bar lies in the room below the last line.
    figure.update_yaxes(hidden, range=[n_lines + _COLOUR_BAR_LINES - 0.5, -0.5])
    height = 70 + round(_LINE_PIXELS * (n_lines + _COLOUR_BAR_LINES))
    return theme.styled(figure, _title(result), height=height, bargap=0.12, showlegend=False)


def display_text(token: str) -> str:
    """Return a token without its outer spaces, and with something visible in place of any that would be blank."""
    if not token:  # It holds only the last bytes of a character.
        return ELLIPSIS
    text = token.replace("\n", "↵").replace("\t", "→").strip(" ")
    if not text:
        text = "·" * len(token)
    if len(text) > _MAX_TOKEN_CHARACTERS:
        return text[: _MAX_TOKEN_CHARACTERS - 1] + ELLIPSIS
    return text


def _lay_out(tokens: list[Row]) -> list[_TokenBox]:
    """Place tokens from left to right. A new line starts at the margin, after a newline, and after skipped tokens."""
    boxes = []
    left = 0.0
    line = 0.0
    for previous, token in zip([None, *tokens], tokens, strict=False):
        width = min(_LINE_WIDTH, cell_len(display_text(token["token"])) + _TOKEN_PADDING)
        if token["token"].startswith(" "):
            left += _SPACE_WIDTH
        if previous is not None:
            if token["position"] != previous["position"] + 1:
                left = 0
                line += _SKIP_HEIGHT
            elif left + width > _LINE_WIDTH or "\n" in previous["token"]:
                left = 0
                line += 1
        boxes.append(_TokenBox(left, width, line))
        left += width + _TOKEN_GAP
    return boxes


def _passage_trace(passage: Row) -> go.Bar:
    """Return a passage's bars. The token that it is about has a thick outline, and that token's source a thin one."""
    tokens = passage["tokens"]
    boxes = _lay_out(tokens)
    positions = [token["position"] for token in tokens]
    effects = [token["effect"] for token in tokens]
    limit = max(abs(effect) for effect in effects)
    outlines = {passage["source"]: _SOURCE_OUTLINE, passage["position"]: _TARGET_OUTLINE}
    # The index of the bar of each token's source, or -1 if that is not shown. The script of the HTML pages uses it to
    # mark the source of the token under the pointer.
    source_bars = [positions.index(token["source"]) if token["source"] in positions else -1 for token in tokens]
    return go.Bar(
        orientation="h",
        base=[box.left for box in boxes],
        x=[box.width for box in boxes],
        y=[box.line for box in boxes],
        width=0.86,
        text=[escape(display_text(token["token"])) for token in tokens],
        textposition="inside",
        insidetextanchor="middle",
        textangle=0,
        constraintext="none",
        textfont={"size": 12, "color": theme.INK},
        hovertext=[_hover_text(token) for token in tokens],
        hoverinfo="text",
        customdata=source_bars,
        marker={
            "color": effects,
            "colorscale": _COLOUR_SCALE,
            "cmin": -limit,
            "cmax": limit,
            "colorbar": _COLOUR_BAR,
            "line": {"color": theme.INK, "width": [outlines.get(position, 0) for position in positions]},
        },
    )


def _hover_text(token: Row) -> str:
    """Return a token's kind ("repeat", "misleading" or "new") and effect, and quote its source if it has one."""
    lines = [f"<b>{escape(display_text(token['token']))}</b>: {token['kind']}, {token['effect']:+z.2f} nats"]
    if token["source"] is not None:
        context = escape(last_characters(token["source_before"], _MAX_QUOTED_CONTEXT))
        source = escape(token["source_token"][:_MAX_QUOTED_TOKEN])
        lines.append(
            f"They looked most ({token['attention']:.0%}) {token['position'] - token['source']:,} tokens back:"
        )
        lines.append(f"{context}<b>{source}</b>")
    return "<br>".join(lines)
