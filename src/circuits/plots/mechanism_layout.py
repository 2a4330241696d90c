"""Place a mechanism's groups by token and by depth, and route the links between them.

Information moves up within a token's column, and sideways only by attention. So a group is a box in the column where
it writes. Where it reads another column, it has a *pill* there, in its own row, from which an arrow leads to the box.
A link into keys or values ends at that pill, and any other at the box. The bottom row has the tokens' embeddings, and
the top row the logits.

All lengths are in pixels. x runs from the left, and y from the top.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from circuits.plots import lanes
from circuits.probe.explanation.explanation import Row

PILL_HEIGHT = 13
LETTER_SIZE = 11  # The diameter of the circle at a link's end that says q, k or v.
_MIN_PILL_WIDTH = 26
_PORT_SPACING = 13
_ROW_GAP = 23
_LANE_SPACING = 5
_MAX_BOX_SHARE = 0.7  # Of a row's width. The rest is left for lanes.


class Spot(NamedTuple):
    """A group, "embed" or "logits", in the column of a span. It is a group's box where that writes, and else a pill."""

    owner: str
    span: str


class Rectangle(NamedTuple):
    """Its centre, and its size."""

    x: float
    y: float
    width: float
    height: float

    @property
    def sides(self) -> tuple[float, float, float, float]:
        """Left, top, right and bottom."""
        return self.x - self.width / 2, self.y - self.height / 2, self.x + self.width / 2, self.y + self.height / 2


Route = tuple[Spot, Spot]  # From the sender to the receiver.


@dataclass(frozen=True)
class MechanismLayout:
    """Where each spot stands, and the points of each route."""

    rectangles: dict[Spot, Rectangle]
    lines: dict[Route, Float[np.ndarray, "point xy"]]
    height: float


def lay_out(
    groups: Sequence[Row],
    routes: Sequence[Route],
    box_sizes: Mapping[Spot, tuple[float, float]],
    column_x: Mapping[str, float],
    width: float,
) -> MechanismLayout:
    """Lay out the groups, which come in the order of their depth.

    `box_sizes` has the width and the height of each group's box, of the logits, and of each token's embedding.
    """
    sizes = dict(box_sizes)
    n_arriving = Counter(receiver for _, receiver in routes)
    for spot in (*(Spot(group["group"], group["reads"]) for group in groups), *n_arriving):
        sizes.setdefault(spot, (max(_MIN_PILL_WIDTH, _PORT_SPACING * n_arriving[spot]), PILL_HEIGHT))
    row_of = _rows(groups, routes, sizes, column_x, width)

    stops_by_row: list[list[lanes.Stop]] = [[] for _ in range(row_of["logits"] + 1)]
    for spot in sizes:
        stops_by_row[row_of[spot.owner]].append(spot)
    passed_rows = {}
    for route in routes:
        start, end = (row_of[spot.owner] for spot in route)
        passed_rows[route] = range(start, end, 1 if end > start else -1)[1:]
        for row in passed_rows[route]:
            stops_by_row[row].append((route, row))
    stops = {route: [route[0], *((route, row) for row in rows), route[1]] for route, rows in passed_rows.items()}
    widths = {spot: size[0] for spot, size in sizes.items()}
    anchors = {spot: column_x[spot.span] for spot in sizes}
    x = lanes.place_stops(stops_by_row, list(stops.values()), widths, width, _LANE_SPACING, anchors)

    row_heights = np.zeros(len(stops_by_row))
    for spot, (_, height) in sizes.items():
        row_heights[row_of[spot.owner]] = max(row_heights[row_of[spot.owner]], height)
    tops = np.cumsum((row_heights + _ROW_GAP)[::-1])[::-1] - row_heights - _ROW_GAP + 1
    middles = tops + row_heights / 2
    rectangles = {spot: Rectangle(x[spot], middles[row_of[spot.owner]], *size) for spot, size in sizes.items()}

    rises = {route: row_of[route[1].owner] > row_of[route[0].owner] for route in routes}
    ends = {}
    for route in routes:  # A side is a spot, and whether it is that spot's top.
        ends[route, 0] = (route[0], rises[route]), widths[route[0]], x[stops[route][1]]
        ends[route, 1] = (route[1], not rises[route]), widths[route[1]], x[stops[route][-2]]
    offsets = lanes.port_offsets(ends, _PORT_SPACING)

    lines = {}
    for route in routes:
        onward = -1 if rises[route] else 1  # Along y.
        sender, receiver = rectangles[route[0]], rectangles[route[1]]
        sender_row, receiver_row = (row_heights[row_of[spot.owner]] for spot in route)
        exit_x, entry_x = sender.x + offsets[route, 0], receiver.x + offsets[route, 1]
        corners = [(exit_x, sender.y + onward * size / 2) for size in (sender.height, sender_row + 2)]
        for row in passed_rows[route]:
            corners += [(x[route, row], middles[row] + side * (row_heights[row] / 2 + 1)) for side in (-onward, onward)]
        approach = max(receiver_row + 2, receiver.height + 2 * LETTER_SIZE)
        corners += [(entry_x, receiver.y - onward * size / 2) for size in (approach, receiver.height)]
        lines[route] = lanes.smooth_line(corners)
    return MechanismLayout(rectangles, lines, height=float(tops[0] + row_heights[0] + 1))


def _rows(
    groups: Sequence[Row],
    routes: Sequence[Route],
    sizes: Mapping[Spot, tuple[float, float]],
    column_x: Mapping[str, float],
    width: float,
) -> dict[str, int]:
    """Return each owner's row, from the bottom. Groups share a row if they lie side by side and have no link."""
    linked = {frozenset(spot.owner for spot in route) for route in routes}
    row_of = {"embed": 0}
    row = 1
    extents: dict[str, tuple[float, float]] = {}  # Of the groups in that row, from their first pill to their box.
    for group in groups:
        name = group["group"]
        spots = [spot for spot in sizes if spot.owner == name]
        left = min(column_x[spot.span] - sizes[spot][0] / 2 for spot in spots)
        right = max(column_x[spot.span] + sizes[spot][0] / 2 for spot in spots)
        overlaps = any(left < other_right and other_left < right for other_left, other_right in extents.values())
        is_linked = any({name, other} in linked for other in extents)
        taken = sum(size[0] for spot, size in sizes.items() if spot.owner in (*extents, name))
        if extents and (overlaps or is_linked or taken > _MAX_BOX_SHARE * width):
            row += 1
            extents = {}
        extents[name] = left, right
        row_of[name] = row
    return row_of | {"logits": max(row_of.values()) + 1}
