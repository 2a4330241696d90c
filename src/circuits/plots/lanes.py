"""Route lines through rows of boxes, so that none runs through a box that it does not touch.

This is a layered drawing (Sugiyama et al. 1981, *Methods for Visual Understanding of Hierarchical System Structures*):

1. A line gets a *lane* of its own in each row that it passes. A *stop* is a box or a lane.
2. Row by row, each stop moves toward the stops that it is joined to, as far as its neighbours leave room.
3. A line runs straight through a row, and moves sideways only between rows, where there are no boxes.

All lengths are in pixels. x runs from the left, and y from the top.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
from jaxtyping import Float
from scipy.optimize import isotonic_regression
from scipy.sparse import coo_array

Stop = Hashable
Line = TypeVar("Line", bound=Hashable)

CLEARANCE = 3  # Around a box.
_ORDERING_SWEEPS = 12  # These look at one adjacent row only, which untangles lines.
_STRAIGHTENING_SWEEPS = 30  # These look at both.
_ANCHOR_WEIGHT = 1000  # An anchored stop gives way only to another.
_POINT_SPACING = 4  # Along a line, so that a pointer near the line is near one of its points.


def place_stops(
    stops_by_row: Sequence[Sequence[Stop]],
    routes: Sequence[Sequence[Stop]],
    box_widths: Mapping[Any, float],
    width: float,
    spacing: float,
    anchors: Mapping[Any, float],
) -> dict[Stop, float]:
    """Return each stop's x, between 0 and `width`. Stops are `spacing` apart in a row that has room to spare.

    A sweep moves every row's stops toward the mean x of those that they are joined to, or toward their anchors.
    """
    stops = [stop for row in stops_by_row for stop in row]
    index = {stop: number for number, stop in enumerate(stops)}
    rows = [np.array([index[stop] for stop in row]) for row in stops_by_row if row]
    room = np.array([box_widths[stop] + 2 * CLEARANCE if stop in box_widths else 0.0 for stop in stops])
    for row in rows:
        room[row] += min(spacing, (width - room[row].sum()) / len(row))

    joined = [(index[a], index[b]) for route in routes for a, b in pairwise(route)]
    earlier, later = np.array(joined, int).reshape(-1, 2).T
    before = coo_array((np.ones(len(earlier)), (later, earlier)), shape=(len(stops), len(stops))).tocsr()
    after = before.T.tocsr()
    sweeps = [(before, rows), (after, rows[::-1])] * (_ORDERING_SWEEPS // 2)
    sweeps += [(before + after, rows), (before + after, rows[::-1])] * (_STRAIGHTENING_SWEEPS // 2)

    is_anchored = np.array([stop in anchors for stop in stops])
    weights = np.where(is_anchored, _ANCHOR_WEIGHT, 1.0)
    start = np.array([anchors.get(stop, width / 2) for stop in stops])
    x = start.copy()
    for links, ordered_rows in sweeps:
        n_links = links.sum(axis=1)
        for row in ordered_rows:
            wanted = np.where(is_anchored, start, np.where(n_links > 0, links @ x / n_links.clip(1), x))
            x[row] = _side_by_side(wanted[row], room[row], weights[row], width)
    return dict(zip(stops, x.tolist(), strict=True))


def _side_by_side(
    wanted: Float[np.ndarray, "stop"], room: Float[np.ndarray, "stop"], weights: Float[np.ndarray, "stop"], width: float
) -> Float[np.ndarray, "stop"]:
    """Return the centres that are nearest to those wanted, such that each stop has its room within the row."""
    order = np.argsort(wanted, kind="stable")
    packed_left = np.cumsum(room[order]) - room[order] / 2
    # No stop may be shifted less than the one on its left. The nearest such shifts are an isotonic regression.
    shifts = isotonic_regression(wanted[order] - packed_left, weights=weights[order]).x
    centres = np.empty(len(wanted))
    centres[order] = packed_left + shifts.clip(0, max(0, width - room.sum()))
    return centres


def port_offsets(ends: Mapping[Line, tuple[Hashable, float, float]], spacing: float) -> dict[Line, float]:
    """Return how far from the middle of a box's side each line meets it, in the order in which they arrive.

    `ends` has each line's side, the width of that, and the x of the line's next stop.
    """
    lines_by_side = defaultdict(list)
    for line in sorted(ends, key=lambda line: ends[line][2]):
        lines_by_side[ends[line][:2]].append(line)
    offsets = {}
    for (_, side_width), lines in lines_by_side.items():
        for place, line in enumerate(lines):
            offsets[line] = min(spacing, side_width / len(lines)) * (place - (len(lines) - 1) / 2)
    return offsets


def smooth_line(corners: Sequence[tuple[float, float]]) -> Float[np.ndarray, "point xy"]:
    """Join the corners by S-shaped curves, each of which starts and ends upright."""
    pieces = [np.array(corners[:1])]
    for (x0, y0), (x1, y1) in pairwise(corners):
        n_points = int(np.ceil(np.hypot(x1 - x0, y1 - y0) / _POINT_SPACING))
        t = np.linspace(0, 1, n_points + 1)[1:]
        pieces.append(np.column_stack([x0 + (x1 - x0) * t**2 * (3 - 2 * t), y0 + (y1 - y0) * t]))
    return np.concatenate(pieces)
