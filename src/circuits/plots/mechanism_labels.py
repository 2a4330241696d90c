"""The texts in the boxes of a mechanism's figure, and the room that they take. All lengths are in pixels."""

from collections.abc import Sequence
from itertools import groupby
from math import ceil
from typing import NamedTuple

from rich.cells import cell_len

from circuits.plots.label_text import ELLIPSIS, shown_token
from circuits.plots.mechanism_layout import Rectangle
from circuits.plots.token_columns import TokenColumn
from circuits.probe.explanation.explanation import Explanation, Row
from circuits.probe.nodes import parse_node

FONT_SIZE = 10  # Pixels, which is 7.5 points on paper.
_CHARACTER_WIDTH = 6.0  # Of that font, for capitals and digits.
_LINE_HEIGHT = 11
_PADDING = 3  # Inside a box.
_IDLE_CHARACTERS = 5  # In a line of the tokens between the spans.
_TOKEN_CHARACTERS = 13  # In a line of a span's tokens or name.
_TOKEN_LINES = 3


class Label(NamedTuple):
    """The text of a box: a bold first line, a grid of cells below it, and perhaps a last line."""

    heading: str
    cells: Sequence[str]
    cells_per_line: int = 1
    footer: str = ""

    @property
    def cell_width(self) -> float:
        return _CHARACTER_WIDTH * max(map(cell_len, self.cells), default=0) + 3.5

    @property
    def size(self) -> tuple[float, float]:
        width = max(
            _CHARACTER_WIDTH * cell_len(self.heading), self.cell_width * min(self.cells_per_line, len(self.cells))
        )
        n_lines = 1 + ceil(len(self.cells) / self.cells_per_line) + bool(self.footer)
        return width + 2 * _PADDING, _LINE_HEIGHT * n_lines + 2 * _PADDING

    def cell_rectangles(self, box: Rectangle) -> list[Rectangle]:
        """Where the heading stands in the box, and then each cell. A short last line is centred."""
        top = box.y - box.height / 2 + _PADDING + _LINE_HEIGHT / 2
        rectangles = [Rectangle(box.x, top, box.width, _LINE_HEIGHT)]
        for index in range(len(self.cells)):
            line, place = divmod(index, self.cells_per_line)
            in_line = min(self.cells_per_line, len(self.cells) - line * self.cells_per_line)
            x = box.x + self.cell_width * (place - (in_line - 1) / 2)
            rectangles.append(Rectangle(x, top + _LINE_HEIGHT * (1 + line), self.cell_width, _LINE_HEIGHT))
        return rectangles


def group_label(group: Row) -> Label:
    """Return a group's name and effect, above its nodes."""
    heading = f"{group['group']} {group['effect']:+z.2f}".replace("-", "−")
    if group["kind"] == "heads":
        # A group that attends within its own span has no pill to say so.
        footer = f"within: {group['attention']:.2f}" if group["reads"] == group["writes"] else ""
        return Label(heading, group["nodes"], 2 if len(group["nodes"]) <= 12 else 3, footer)
    return Label(heading, _runs_of_mlps(group["nodes"]))


def _runs_of_mlps(names: Sequence[str]) -> list[str]:
    """Return MLPs' names with consecutive layers as a range, such as "MLP0–4"."""
    layers = [parse_node(name).layer for name in names]
    runs = [[layer for _, layer in run] for _, run in groupby(enumerate(layers), key=lambda pair: pair[1] - pair[0])]
    return [f"MLP{run[0]}" if len(run) == 1 else f"MLP{run[0]}–{run[-1]}" for run in runs]


def token_label(column: TokenColumn) -> Label:
    """Return a span's name, above its tokens in the example."""
    return Label(shown_token(column.span or "", 2 * _TOKEN_CHARACTERS), _lines_of(column.tokens, _TOKEN_CHARACTERS))


def logits_label(explanation: Explanation) -> Label:
    """Return the logits with the model's top token on the example."""
    return Label("logits", _lines_of(explanation.example["predicted"], _TOKEN_CHARACTERS))


def idle_label(column: TokenColumn) -> Label:
    """Return the tokens between two spans, which are drawn without a box."""
    return Label("", _lines_of(column.tokens, _IDLE_CHARACTERS))


def _lines_of(tokens: Sequence[str], n_characters: int) -> list[str]:
    """Return tokens on a few short lines. Of too many, the first are left out."""
    lines: list[str] = []
    for token in tokens:
        text = shown_token(token.strip(" ") or token, n_characters + 2)
        joint = " " if token.startswith(" ") else ""
        if lines and cell_len(lines[-1] + joint + text) <= n_characters + (0 if joint else 2):
            lines[-1] += joint + text
        else:
            lines.append(text)
    return lines if len(lines) <= _TOKEN_LINES else [ELLIPSIS, *lines[1 - _TOKEN_LINES :]]
