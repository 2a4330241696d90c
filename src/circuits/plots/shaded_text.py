"""Passages of a text, each token shaded by the heads' effect on it. A menu chooses among them."""

from typing import Any

import plotly.graph_objects as go
from rich.cells import cell_len

from circuits.plots import theme
from circuits.probe.induction.text_result import TextStudy

Row = dict[str, Any]
_COLUMNS, _PADDING, _LINE_PIXELS = 44, 0.8, 27
_SHADES = [[0, "#AE8FCB"], [0.5, "#F2F3F5"], [1, "#F0914A"]]  # Pale enough for dark text.
_LONGEST, _QUOTED = 30, 28  # Characters of one token, and of the text before a source.


def passages(result: TextStudy) -> go.Figure:
    figure, title = go.Figure(), f"Rise in loss without the heads, in {result.provenance['model']}"
    if not result.passages:
        figure.add_bar().add_annotation(text="No token's loss was changed.", showarrow=False)
        return theme.styled(figure.update_xaxes(visible=False).update_yaxes(visible=False), title, 160)
    figure.add_traces([_passage(one).update(visible=not index) for index, one in enumerate(result.passages)])
    buttons = [
        {
            "label": theme.literal(f"{one['direction']} {one['effect']:+.1f}: {_shown(one['token'])[:16]}"),
            "method": "restyle",
            "args": [{"visible": [one is other for other in result.passages]}],
        }
        for one in result.passages
    ]
    lines = max(max(trace.y) for trace in figure.data) + 1
    menu = {"buttons": buttons, "x": 0, "xanchor": "left", "y": 1, "yanchor": "bottom", "pad": {"b": 54}}
    hidden = {"visible": False, "fixedrange": True, "constrain": "domain"}
    figure.update_xaxes(hidden, range=[0, _COLUMNS], constraintoward="left")
    figure.update_yaxes(hidden, range=[lines - 0.5, -0.5], scaleanchor="x", scaleratio=2.6, constraintoward="top")
    height = 160 + _LINE_PIXELS * max(lines, 9)
    layout: dict[str, Any] = {"updatemenus": [menu], "margin": {"t": 138}, "bargap": 0.12, "showlegend": False}
    return theme.styled(figure, title, height, **layout)


def _shown(token: str) -> str:
    text = token.replace("\n", "↵").replace("\t", "→") or theme.CONTINUED
    text = text.strip(" ") or "·" * len(text)
    return text if len(text) <= _LONGEST else text[: _LONGEST - 1] + theme.CONTINUED


def _passage(passage: Row) -> go.Bar:
    """The token that the passage is about has a thick outline, and the one that the heads looked at a thin one."""
    tokens, starts, widths, lines = passage["tokens"], list[float](), list[float](), list[float]()
    at = line = 0.0
    for before, token in zip([None, *tokens], tokens, strict=False):
        width = min(_COLUMNS, cell_len(_shown(token["token"])) + _PADDING)
        at += 0.5 * token["token"].startswith(" ")
        if before and token["position"] != before["position"] + 1:
            at, line = 0, line + 1.6
        elif before and (at + width > _COLUMNS or "\n" in before["token"]):
            at, line = 0, line + 1
        starts.append(at), widths.append(width), lines.append(line)  # type: ignore[func-returns-value]
        at += width + 0.1
    positions, most = theme.column(tokens, "position"), max(abs(token["effect"]) for token in tokens)
    outlines = {passage["source"]: 1.2, passage["position"]: 2.6}
    scale = {
        "orientation": "h",
        "y": 0.999,  # At 1, plotly pushes the title off the figure.
        "yanchor": "bottom",
        "x": 0,
        "xanchor": "left",
        "len": 300,
        "lenmode": "pixels",
    }
    scale |= {"thickness": 12, "outlinewidth": 0, "ticksuffix": " nats", "showticksuffix": "last"}
    return go.Bar(
        orientation="h",
        base=starts,
        x=widths,
        y=lines,
        width=0.86,
        text=[theme.literal(_shown(token["token"])) for token in tokens],
        textposition="inside",
        insidetextanchor="middle",
        textangle=0,
        constraintext="none",
        textfont={"size": 12, "color": theme.INK},
        hovertext=list(map(_hover, tokens)),
        hoverinfo="text",
        customdata=[positions.index(one) if one in positions else -1 for one in theme.column(tokens, "source")],
        marker={
            "color": theme.column(tokens, "effect"),
            "colorscale": _SHADES,
            "cmin": -most,
            "cmax": most,
            "colorbar": scale,
            "line": {"color": theme.INK, "width": [outlines.get(one, 0) for one in positions]},
        },
    )


def _hover(token: Row) -> str:
    lines = [f"<b>{theme.literal(_shown(token['token']))}</b>: {token['kind']}, {token['effect']:+z.2f} nats"]
    if token["source"] is not None:
        source = f"{theme.literal(token['source_before'][-_QUOTED:])}<b>{theme.literal(token['source_token'][:16])}</b>"
        lines += [f"{token['attention']:.0%} of attention, {token['position'] - token['source']:,} back:", source]
    return "<br>".join(lines)
