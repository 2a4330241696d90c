"""Place a circuit's nodes in rows, and route its edges so that none runs through a node that it does not touch.

The nodes fill rows in the order in which the model runs them, so every edge leads to a higher row. `lanes.py` routes
the edges through those rows.

All lengths are in pixels. x runs from the left, and y from the top.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from circuits.plots.lanes import CLEARANCE, Stop, place_stops, port_offsets, smooth_line
from circuits.probe.nodes import Edge, depth, execution_order, parse_node

WIDTH = 520
BOX_HEIGHT = 16
_CHARACTER_WIDTH = 6.6  # Of a node's name, with its share of the padding.
_MIN_BOX_WIDTH = 36
_MAX_BOX_WIDTH = 110
_MIN_PORT_SPACING = 3  # Between the ends of a node's edges. A busy node's box widens to keep it.
_MAX_PORT_SPACING = 10
_MAX_STOP_SPACING = 14  # Between the stops of a row that has room to spare.
_MAX_BOX_SHARE = 0.6  # Of a row's width. The rest is left for lanes.
_TARGET_HEIGHT = 700  # With a title and a key, this fits a page.
_MIN_ROW_HEIGHT = 42
_MAX_ROW_HEIGHT = 70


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

    x = place_stops(stops_by_row, list(routes.values()), widths, WIDTH, _MAX_STOP_SPACING, anchors={})
    row_height = int(np.clip(_TARGET_HEIGHT / len(rows), _MIN_ROW_HEIGHT, _MAX_ROW_HEIGHT))
    y = BOX_HEIGHT + row_height * np.arange(len(rows))[::-1]
    boxes = {node: Box(x[node], float(y[row]), widths[node]) for node, row in row_of.items()}

    exits = _ports(boxes, {edge: (edge.sender, x[route[1]]) for edge, route in routes.items()})
    entries = _ports(boxes, {edge: (edge.receiver, x[route[-2]]) for edge, route in routes.items()})
    half_row = BOX_HEIGHT / 2 + CLEARANCE
    lines = {}
    for edge in edges:
        start, end = boxes[edge.sender].y, boxes[edge.receiver].y
        corners = [(exits[edge], start - BOX_HEIGHT / 2), (exits[edge], start - half_row)]
        for row in range(row_of[edge.sender] + 1, row_of[edge.receiver]):
            corners += [(x[edge, row], y[row] + half_row), (x[edge, row], y[row] - half_row)]
        corners += [(entries[edge], end + half_row), (entries[edge], end + BOX_HEIGHT / 2)]
        lines[edge] = smooth_line(corners)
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
            if sum(widths[name] + 2 * CLEARANCE for name in (*rows[-1], node)) > _MAX_BOX_SHARE * WIDTH:
                rows.append([])
            rows[-1].append(node)
    return rows


def _ports(boxes: dict[str, Box], ends: dict[Edge, tuple[str, float]]) -> dict[Edge, float]:
    """Return the x at which each edge meets a box. `ends` has that box's node, and the x of the edge's next stop."""
    by_input = sorted(ends.items(), key=lambda item: item[0].into)
    sides = {edge: (node, boxes[node].width, next_x) for edge, (node, next_x) in by_input}
    return {edge: boxes[ends[edge][0]].x + offset for edge, offset in port_offsets(sides, _MAX_PORT_SPACING).items()}
