"""Place a circuit's nodes in rows, and route its edges so that none runs through a node that it does not touch.

This is a layered drawing (Sugiyama et al. 1981, *Methods for Visual Understanding of Hierarchical System Structures*):

1. The nodes fill rows in the order in which the model runs them. Every edge leads to a higher row.
2. An edge gets a *lane* of its own in each row that it passes. A *stop* is a node or a lane.
3. Row by row, each stop moves toward the stops that it is joined to, as far as its neighbours leave room.
4. A line runs straight up through a row, and moves sideways only between rows, where there are no nodes.

All lengths are in pixels. x runs from the left, and y from the top.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.optimize import isotonic_regression
from scipy.sparse import coo_array

from circuits.probe.nodes import Edge, depth, execution_order, parse_node

WIDTH = 520
BOX_HEIGHT = 16
_CHARACTER_WIDTH = 6.6  # Of a node's name, with its share of the padding.
_MIN_BOX_WIDTH = 36
_MAX_BOX_WIDTH = 110
_MIN_PORT_SPACING = 3  # Between the ends of a node's edges. A busy node's box widens to keep it.
_MAX_PORT_SPACING = 10
_CLEARANCE = 3  # Around a box.
_MAX_STOP_SPACING = 14  # Between the stops of a row that has room to spare.
_MAX_BOX_SHARE = 0.6  # Of a row's width. The rest is left for lanes.
_TARGET_HEIGHT = 700  # With a title and a key, this fits a page.
_MIN_ROW_HEIGHT = 42
_MAX_ROW_HEIGHT = 70
_ORDERING_SWEEPS = 12  # These look at one adjacent row only, which untangles lines.
_STRAIGHTENING_SWEEPS = 30  # These look at both.
_POINT_SPACING = 4  # Along a line, so that a pointer near the line is near one of its points.

Stop = str | tuple[Edge, int]  # A node's name, or an edge and the row that it passes.


class Box(NamedTuple):
    """A node's centre and width."""

    x: float
    y: float
    width: float


@dataclass(frozen=True)
class EdgeLayout:
    """Where each node stands, and the points of each edge from its sender to its receiver."""

    boxes: dict[str, Box]
    lines: dict[Edge, Float[np.ndarray, "point xy"]]
    height: int


def lay_out(edges: Sequence[Edge]) -> EdgeLayout:
    """Lay out these edges and the nodes that they touch, with the embedding's end at the bottom."""
    widths = _box_widths(edges)
    rows = _rows_of_nodes(edges, widths)
    row_of = {node: row for row, nodes in enumerate(rows) for node in nodes}
    stops_by_row: list[list[Stop]] = [list(nodes) for nodes in rows]
    routes: dict[Edge, list[Stop]] = {}
    for edge in edges:
        lanes = [(edge, row) for row in range(row_of[edge.sender] + 1, row_of[edge.receiver])]
        routes[edge] = [edge.sender, *lanes, edge.receiver]
        for _, row in lanes:
            stops_by_row[row].append((edge, row))

    x = _place_stops(stops_by_row, list(routes.values()), widths)
    row_height = int(np.clip(_TARGET_HEIGHT / len(rows), _MIN_ROW_HEIGHT, _MAX_ROW_HEIGHT))
    y = BOX_HEIGHT + row_height * np.arange(len(rows))[::-1]
    boxes = {node: Box(x[node], float(y[row]), widths[node]) for node, row in row_of.items()}

    exits = _ports(boxes, {edge: (edge.sender, x[route[1]]) for edge, route in routes.items()})
    entries = _ports(boxes, {edge: (edge.receiver, x[route[-2]]) for edge, route in routes.items()})
    half_row = BOX_HEIGHT / 2 + _CLEARANCE
    lines = {}
    for edge in edges:
        start, end = boxes[edge.sender].y, boxes[edge.receiver].y
        corners = [(exits[edge], start - BOX_HEIGHT / 2), (exits[edge], start - half_row)]
        for row in range(row_of[edge.sender] + 1, row_of[edge.receiver]):
            corners += [(x[edge, row], y[row] + half_row), (x[edge, row], y[row] - half_row)]
        corners += [(entries[edge], end + half_row), (entries[edge], end + BOX_HEIGHT / 2)]
        lines[edge] = _smooth_line(corners)
    return EdgeLayout(boxes, lines, height=int(y[0]) + BOX_HEIGHT)


def _box_widths(edges: Sequence[Edge]) -> dict[str, float]:
    """Return the width of each node's box, which holds its name and the ends of its edges."""
    n_ports = Counter(edge.sender for edge in edges) | Counter(edge.receiver for edge in edges)  # The larger count.
    return {
        node: max(_MIN_BOX_WIDTH, _CHARACTER_WIDTH * len(node) + 4, min(_MIN_PORT_SPACING * count, _MAX_BOX_WIDTH))
        for node, count in n_ports.items()
    }


def _rows_of_nodes(edges: Sequence[Edge], widths: dict[str, float]) -> list[list[str]]:
    """Return the rows from the bottom. Layers share a row if no edge joins them, and a wide layer takes several."""
    joined = {(edge.sender, edge.receiver) for edge in edges}
    in_order = sorted(map(parse_node, widths), key=execution_order)
    rows: list[list[str]] = [[]]
    for _, same_depth in groupby(in_order, key=depth):
        nodes = [str(node) for node in same_depth]
        if any((sender, receiver) in joined for sender in rows[-1] for receiver in nodes):
            rows.append([])
        for node in nodes:
            if sum(widths[name] + 2 * _CLEARANCE for name in (*rows[-1], node)) > _MAX_BOX_SHARE * WIDTH:
                rows.append([])
            rows[-1].append(node)
    return rows


def _place_stops(
    stops_by_row: list[list[Stop]], routes: list[list[Stop]], widths: dict[str, float]
) -> dict[Stop, float]:
    """Return each stop's x. A sweep moves every row's stops toward the mean x of those that they are joined to."""
    stops = [stop for row in stops_by_row for stop in row]
    index = {stop: number for number, stop in enumerate(stops)}
    rows = [np.array([index[stop] for stop in row]) for row in stops_by_row]
    room = np.array([widths[stop] + 2 * _CLEARANCE if isinstance(stop, str) else 0.0 for stop in stops])
    for row in rows:
        room[row] += min(_MAX_STOP_SPACING, (WIDTH - room[row].sum()) / len(row))

    lower, upper = np.array([(index[a], index[b]) for route in routes for a, b in pairwise(route)]).T
    below = coo_array((np.ones(len(lower)), (upper, lower)), shape=(len(stops), len(stops))).tocsr()
    above = below.T.tocsr()
    sweeps = [(below, rows), (above, rows[::-1])] * (_ORDERING_SWEEPS // 2)
    sweeps += [(below + above, rows), (below + above, rows[::-1])] * (_STRAIGHTENING_SWEEPS // 2)

    x = np.full(len(stops), WIDTH / 2)
    for links, ordered_rows in sweeps:
        n_links = links.sum(axis=1)
        for row in ordered_rows:
            wanted = np.where(n_links > 0, links @ x / n_links.clip(1), x)
            x[row] = _side_by_side(wanted[row], room[row])
    return dict(zip(stops, x.tolist(), strict=True))


def _side_by_side(wanted: Float[np.ndarray, "stop"], room: Float[np.ndarray, "stop"]) -> Float[np.ndarray, "stop"]:
    """Return the centres that are nearest to those wanted, such that each stop has its room within the row."""
    order = np.argsort(wanted, kind="stable")
    packed_left = np.cumsum(room[order]) - room[order] / 2
    # No stop may be shifted less than the one on its left. The nearest such shifts are an isotonic regression.
    shifts = isotonic_regression(wanted[order] - packed_left).x.clip(0, max(0, WIDTH - room.sum()))
    centres = np.empty(len(wanted))
    centres[order] = packed_left + shifts
    return centres


def _ports(boxes: dict[str, Box], ends: dict[Edge, tuple[str, float]]) -> dict[Edge, float]:
    """Return the x at which each edge meets a box. `ends` has that box's node, and the x of the edge's next stop."""
    edges_by_node = defaultdict(list)
    for edge in sorted(ends, key=lambda edge: (ends[edge][1], edge.into)):
        edges_by_node[ends[edge][0]].append(edge)
    ports = {}
    for node, edges in edges_by_node.items():
        spacing = min(_MAX_PORT_SPACING, boxes[node].width / len(edges))
        for place, edge in enumerate(edges):
            ports[edge] = boxes[node].x + spacing * (place - (len(edges) - 1) / 2)
    return ports


def _smooth_line(corners: list[tuple[float, float]]) -> Float[np.ndarray, "point xy"]:
    """Join the corners by S-shaped curves, each of which starts and ends upright."""
    pieces = [np.array(corners[:1])]
    for (x0, y0), (x1, y1) in pairwise(corners):
        n_points = int(np.ceil(np.hypot(x1 - x0, y1 - y0) / _POINT_SPACING))
        t = np.linspace(0, 1, n_points + 1)[1:]
        pieces.append(np.column_stack([x0 + (x1 - x0) * t**2 * (3 - 2 * t), y0 + (y1 - y0) * t]))
    return np.concatenate(pieces)
