"""The circuit as a diagram: the heads that feed, the heads that attend, and the output."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import plotly.graph_objects as go

from circuits.plots import theme
from circuits.probe.attention.head_kinds import KINDS
from circuits.probe.induction.verdict import Verdict

_MOST_FEEDERS, _MOST_HEADS, _MOST_SUPPRESSORS = 5, 10, 3
_FAINT = 0.03  # Edges below this share of the strongest of their kind are left out.
_WIDEST = 9
_INPUTS = {"key": "keys", "query": "queries"}


@dataclass(frozen=True)
class _Node:
    """One head, or all the remaining heads of a long list."""

    text: str
    heads: tuple[str, ...]
    colour: str


_Place = tuple[_Node, float, float]


def _nodes(heads: tuple[str, ...], most: int, colour: str) -> list[_Node]:
    shown = heads if len(heads) <= most else heads[: most - 1]
    rest = [_Node(f"{len(heads) - len(shown)} more", heads[len(shown) :], colour)] * (len(shown) < len(heads))
    return [_Node(head, (head,), colour) for head in shown] + rest


def diagram(verdict: Verdict) -> go.Figure:
    feeders = [
        *_nodes(verdict.previous_token_heads, _MOST_FEEDERS, KINDS["previous_token"].colour),
        *_nodes(verdict.positional_heads, _MOST_SUPPRESSORS, KINDS["positional"].colour),
        *_nodes(verdict.duplicate_token_heads, _MOST_FEEDERS, KINDS["duplicate_token"].colour),
    ]
    heads = _nodes(verdict.induction_heads, _MOST_HEADS, KINDS["induction"].colour)
    suppressors = _nodes(verdict.suppressor_heads, _MOST_SUPPRESSORS, theme.SUPPRESSOR)
    missing = _Node("not tested" if verdict.verdict == "absent" else "none found", (), theme.GREY)
    columns = [
        feeders or [missing],
        (heads or [missing]) + suppressors,
        [_Node("output", ("output",), theme.INK)],
    ]
    rows = max(map(len, columns))
    placed: list[_Place] = [
        (node, x, (index - (len(column) - 1) / 2) * min(1.8, rows / len(column)))
        for x, column in enumerate(columns)
        for index, node in enumerate(column)
    ]

    figure = go.Figure()
    _edges(figure, verdict, placed)
    for node, x, y in placed:
        solid = bool(node.heads)
        figure.add_annotation(
            x=x,
            y=y,
            text=node.text,
            showarrow=False,
            borderpad=4,
            bordercolor=node.colour,
            hovertext=theme.wrapped(" ".join(node.heads), 30) or None,
            bgcolor=node.colour if solid else "white",
            font={"color": "white" if solid else theme.GREY, "size": 12, "weight": 600},
        )
    kinds = ["previous"] * bool(verdict.previous_token_heads + verdict.positional_heads)
    kinds += ["duplicate"] * bool(verdict.duplicate_token_heads)
    feeding = "two kinds of" if kinds[1:] else f"{next(iter(kinds), 'previous')}-token"
    titles = (f"{feeding}<br>feeders", "induction<br>heads", "next-token<br>logits")
    if verdict.verdict == "unconfirmed":
        titles = ("candidate<br>feeders", "candidate<br>heads", titles[2])
    for column, title in enumerate(titles):
        figure.add_annotation(x=column, y=1, yref="paper", yanchor="top", text=f"<b>{title}</b>", showarrow=False)
    inputs = [word for one, word in _INPUTS.items() if any(edge.into == one for edge in verdict.edges)]
    if inputs:
        into = "<br>and ".join(inputs)
        figure.add_annotation(
            x=0, y=0, yref="paper", text=f"<i>into their {into}</i>", showarrow=False, font_color=feeders[0].colour
        )
    for x, late in ((0.5, False), (1.5, True)):
        on_the_way = {node for edge in verdict.edges if (edge.into == "output") == late for node in edge.through}
        if relays := [node for node in verdict.relays if node in on_the_way]:
            text = "<br>".join(node.text for node in _nodes(tuple(relays), _MOST_SUPPRESSORS, theme.GREY))
            box = {
                "bgcolor": "white",
                "bordercolor": theme.GREY,
                "font_size": 11,
                "hovertext": theme.wrapped(" ".join(relays), 30),
            }
            figure.add_annotation(x=x, y=0, text=f"<i>through</i><br>{text}", showarrow=False, **box)
    if suppressors:
        figure.add_annotation(
            x=1, y=0, yref="paper", text="<i>suppressors</i>", showarrow=False, font_color=theme.SUPPRESSOR
        )
    figure.update_xaxes(visible=False, range=[-0.45, 2.38], fixedrange=True)
    below = 0.6 * max(1, len(inputs))
    figure.update_yaxes(visible=False, range=[rows / 2 + below, -rows / 2 - 1.3], fixedrange=True)
    title = f"Induction in {verdict.provenance['model']}: {verdict.verdict}"
    return theme.styled(figure, title, height=round(121 + 32 * (rows + below)), showlegend=False)


def _edges(figure: go.Figure, verdict: Verdict, placed: list[_Place]) -> None:
    """Widths are relative within each half. A node of several heads gets their mean effect. Paths into a head's keys
    and queries share a line, which shows the larger."""
    home = {head: place for place in placed for head in place[0].heads}
    effects: dict[tuple[_Place, _Place], float] = defaultdict(float)
    larger = {(edge.sender, edge.receiver): edge for edge in sorted(verdict.edges, key=lambda edge: abs(edge.effect))}
    for edge in larger.values():
        ends = home[edge.sender], home[edge.receiver]
        effects[ends] += edge.effect / (len(ends[0][0].heads) * len(ends[1][0].heads))
    along = np.linspace(0, 1, 21)
    for ((sender, x, start), (receiver, _, end)), effect in sorted(effects.items(), key=lambda item: abs(item[1])):
        share = abs(effect) / (max(abs(other) for (source, _), other in effects.items() if source[1] == x) or 1)
        if share >= _FAINT:
            unit = "logits" if x else "of attention to the right token"
            figure.add_scatter(
                x=x + along,
                y=start + (end - start) * along**2 * (3 - 2 * along),
                mode="lines",
                opacity=0.3 + 0.4 * share,
                line={"color": sender.colour, "width": max(0.7, _WIDEST * share)},
                hoverinfo="text",
                hovertext=f"{sender.text} to {receiver.text}:<br>{effect:+.2f} {unit}",
            )
    if not effects:
        figure.add_scatter(
            x=[0, 2], y=[0, 0], mode="lines", line={"color": theme.GREY, "dash": "dot"}, hoverinfo="skip"
        )
