"""Draw the induction circuit that `circuits.confirm` found, as three columns of boxes joined by lines.

- At x = 0 are the feeders: the previous-token, positional and duplicate-token heads that write into the induction
  heads' keys or queries. A positional head attends a fixed distance back, other than one token.
- At x = 1 are the induction heads, and below them the suppressors, which attend alike but lower the right logit.
- At x = 2 is the output.

A line's width is the effect of patching that path: on the receiver's attention to the right token in the left half, and
on that token's logit in the right half. Relays, the heads and MLPs that a path goes through, are listed between the
columns.

The verdict is "confirmed" if no causal check failed, and "absent" if the model does not predict repeated tokens, so
that no heads were tested. It is "unconfirmed" if the model does predict them but another check failed.
"""

from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np
import plotly.graph_objects as go

from circuits.plots import theme
from circuits.plots.label_text import wrap
from circuits.probe.attention.head_kinds import KINDS
from circuits.probe.induction.verdict import Verdict

# How many boxes a list of heads may fill, so that the diagram fits on a screen. The last box holds all the rest.
_MAX_INDUCTION_BOXES = 10
_MAX_FEEDER_BOXES = 5  # For the previous-token heads, and again for the duplicate-token heads.
_MAX_MINOR_BOXES = 3  # For each of the positional heads, the suppressors and the relays.

_MAX_ROW_SPACING = 1.8  # In rows of the longest column. The boxes of a shorter one spread out up to this far.
_MIN_LINE_SHARE = 0.03  # Lines below this share of the strongest between the same two columns are left out.
_MAX_LINE_WIDTH = 9  # Pixels, for that strongest line.
_HOVER_CHARACTERS = 30  # In a line of the hover text that lists a box's heads.
_INPUT_PLURALS = {"key": "keys", "query": "queries"}


@dataclass(frozen=True)
class _Box:
    """A box that stands for one head, for the rest of a long list of heads, or for none."""

    text: str
    heads: tuple[str, ...]
    colour: str
    x: int = 0
    y: float = 0


def draw_induction_circuit(verdict: Verdict) -> go.Figure:
    """Draw a verdict's heads and the paths between them. A column without heads gets an empty box that says why."""
    feeders = [
        *_boxes(verdict.previous_token_heads, _MAX_FEEDER_BOXES, KINDS["previous_token"].colour),
        *_boxes(verdict.positional_heads, _MAX_MINOR_BOXES, KINDS["positional"].colour),
        *_boxes(verdict.duplicate_token_heads, _MAX_FEEDER_BOXES, KINDS["duplicate_token"].colour),
    ]
    induction_heads = _boxes(verdict.induction_heads, _MAX_INDUCTION_BOXES, KINDS["induction"].colour)
    suppressors = _boxes(verdict.suppressor_heads, _MAX_MINOR_BOXES, theme.SUPPRESSOR)
    empty = [_Box("not tested" if verdict.verdict == "absent" else "none found", heads=(), colour=theme.GREY)]
    columns = [
        feeders or empty,
        (induction_heads or empty) + suppressors,
        [_Box("output", heads=("output",), colour=theme.INK)],
    ]
    n_rows = max(len(column) for column in columns)
    boxes = _place(columns, n_rows)

    figure = go.Figure()
    _add_lines(figure, _effects_between_boxes(verdict, boxes))
    for box in boxes:
        _add_box(figure, box)
    for x, title in enumerate(_column_titles(verdict)):
        figure.add_annotation(x=x, y=1, yref="paper", yanchor="top", text=f"<b>{title}</b>", showarrow=False)
    used_inputs = {edge.into for edge in verdict.edges}
    inputs = [plural for into, plural in _INPUT_PLURALS.items() if into in used_inputs]
    if inputs:
        _add_caption(figure, "into their " + "<br>and ".join(inputs), x=0, colour=feeders[0].colour)
    _add_relays(figure, verdict)
    if suppressors:
        _add_caption(figure, "suppressors", x=1, colour=theme.SUPPRESSOR)

    caption_rows = 0.6 * max(1, len(inputs))
    figure.update_xaxes(visible=False, range=[-0.45, 2.38], fixedrange=True)
    figure.update_yaxes(visible=False, range=[n_rows / 2 + caption_rows, -n_rows / 2 - 1.3], fixedrange=True)
    title = f"Induction in {verdict.provenance['model']}: {verdict.verdict}"
    return theme.styled(figure, title, height=round(121 + 32 * (n_rows + caption_rows)), showlegend=False)


def _boxes(heads: tuple[str, ...], max_boxes: int, colour: str) -> list[_Box]:
    """Return a box for each head. If there are too many, the last box stands for all the rest."""
    if len(heads) <= max_boxes:
        return [_Box(head, (head,), colour) for head in heads]
    single = [_Box(head, (head,), colour) for head in heads[: max_boxes - 1]]
    rest = heads[max_boxes - 1 :]
    return [*single, _Box(f"{len(rest)} more", rest, colour)]


def _place(columns: list[list[_Box]], n_rows: int) -> list[_Box]:
    """Return all the boxes with their coordinates. Each column is centred on y = 0."""
    placed = []
    for x, column in enumerate(columns):
        spacing = min(_MAX_ROW_SPACING, n_rows / len(column))
        middle = (len(column) - 1) / 2
        placed += [replace(box, x=x, y=(index - middle) * spacing) for index, box in enumerate(column)]
    return placed


def _effects_between_boxes(verdict: Verdict, boxes: list[_Box]) -> dict[tuple[_Box, _Box], float]:
    """Return the effect of the paths from each box to each other, as a mean over their pairs of heads.

    Paths into one head's keys and queries share a line, which shows the larger effect.
    """
    box_of_head = {head: box for box in boxes for head in box.heads}
    weakest_first = sorted(verdict.edges, key=lambda edge: abs(edge.effect))
    largest_effects = {(edge.sender, edge.receiver): edge.effect for edge in weakest_first}  # Later ones overwrite.
    effects: dict[tuple[_Box, _Box], float] = defaultdict(float)
    for (sending_head, receiving_head), effect in largest_effects.items():
        sender = box_of_head[sending_head]
        receiver = box_of_head[receiving_head]
        effects[sender, receiver] += effect / (len(sender.heads) * len(receiver.heads))
    return effects


def _add_lines(figure: go.Figure, effects: dict[tuple[_Box, _Box], float]) -> None:
    """Draw an S-shaped line for each effect, the strongest on top, or one dotted line if there are none.

    The two halves of the diagram have different units, so a width is relative to the strongest line in its half.
    """
    if not effects:
        line = {"color": theme.GREY, "dash": "dot"}
        figure.add_scatter(x=[0, 2], y=[0, 0], mode="lines", line=line, hoverinfo="skip")
        return
    t = np.linspace(0, 1, 21)
    for (sender, receiver), effect in sorted(effects.items(), key=lambda item: abs(item[1])):
        strongest = max(abs(other) for (other_sender, _), other in effects.items() if other_sender.x == sender.x)
        share = abs(effect) / strongest if strongest else 0
        if share >= _MIN_LINE_SHARE:
            unit = "of attention to the right token" if sender.x == 0 else "logits"
            figure.add_scatter(
                x=sender.x + t,
                y=sender.y + (receiver.y - sender.y) * t**2 * (3 - 2 * t),  # Smoothstep.
                mode="lines",
                opacity=0.3 + 0.4 * share,
                line={"color": sender.colour, "width": max(0.7, _MAX_LINE_WIDTH * share)},
                hoverinfo="text",
                hovertext=f"{sender.text} to {receiver.text}:<br>{effect:+.2f} {unit}",
            )


def _add_box(figure: go.Figure, box: _Box) -> None:
    """Draw a box: filled if it has heads, and only outlined if it is empty."""
    figure.add_annotation(
        x=box.x,
        y=box.y,
        text=box.text,
        showarrow=False,
        borderpad=4,
        bordercolor=box.colour,
        hovertext=wrap(" ".join(box.heads), _HOVER_CHARACTERS) if box.heads else None,
        bgcolor=box.colour if box.heads else "white",
        font={"color": "white" if box.heads else theme.GREY, "size": 12, "weight": 600},
    )


def _column_titles(verdict: Verdict) -> tuple[str, str, str]:
    output = "next-token<br>logits"
    if verdict.verdict == "unconfirmed":
        return "candidate<br>feeders", "candidate<br>heads", output
    if not verdict.duplicate_token_heads:
        feeder_kind = "previous-token"
    elif verdict.previous_token_heads or verdict.positional_heads:
        feeder_kind = "two kinds of"
    else:
        feeder_kind = "duplicate-token"
    return f"{feeder_kind}<br>feeders", "induction<br>heads", output


def _add_caption(figure: go.Figure, text: str, x: int, colour: str) -> None:
    """Write in italics below the column at `x`."""
    figure.add_annotation(x=x, y=0, yref="paper", text=f"<i>{text}</i>", showarrow=False, font_color=colour)


def _add_relays(figure: go.Figure, verdict: Verdict) -> None:
    """In each gap between columns, list the heads and MLPs that the paths across that gap go through."""
    into_heads = [edge for edge in verdict.edges if edge.into != "output"]
    into_output = [edge for edge in verdict.edges if edge.into == "output"]
    for x, edges in ((0.5, into_heads), (1.5, into_output)):
        on_these_paths = {node for edge in edges for node in edge.through}
        relays = tuple(node for node in verdict.relays if node in on_these_paths)
        if relays:
            names = "<br>".join(box.text for box in _boxes(relays, _MAX_MINOR_BOXES, theme.GREY))
            figure.add_annotation(
                x=x,
                y=0,
                text=f"<i>through</i><br>{names}",
                showarrow=False,
                bgcolor="white",
                bordercolor=theme.GREY,
                font_size=11,
                hovertext=wrap(" ".join(relays), _HOVER_CHARACTERS),
            )
