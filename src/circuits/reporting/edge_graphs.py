"""The graph of a circuit's edges on a page, at the sizes that its reader can choose."""

from collections.abc import Callable, Iterable

import plotly.graph_objects as go

from circuits.plots.edge_diagram import MAX_EDGES
from circuits.probe.attention.head_kinds import KINDS, Kind, kinds_by_rank
from circuits.reporting.frame import PageFigure, figure_for_page

_SMALLER_GRAPHS = (250, 100, 50, 25)  # The most edges of the graphs besides the largest.


def edge_graphs(n_edges: int, draw: Callable[[int], go.Figure]) -> tuple[dict[str, PageFigure], dict[str, str]]:
    """Return the graphs and their menu's texts, by name and the largest first. `draw` takes the most edges to draw."""
    figures = {}
    menu = {}
    for max_edges in [MAX_EDGES, *(size for size in _SMALLER_GRAPHS if size < n_edges)] if n_edges else ():
        is_whole = max_edges >= n_edges
        name = "circuit" if is_whole else f"circuit up to {max_edges} edges"
        figures[f"graph_{max_edges}"] = figure_for_page(draw(max_edges), name, shows_title=True)
        menu[f"graph_{max_edges}"] = f"all {n_edges:,}" if is_whole else f"up to {max_edges}"
    return figures, menu


def label_kinds(labels: Iterable[str | None]) -> list[Kind]:
    """Return the kinds of head that these labels name, in the order of their key."""
    in_use = set(labels)
    return [KINDS[label] for label in kinds_by_rank() if label in in_use]
