"""The figure of a hand-built model's weights: a row of panels for each head or MLP, and a panel for each matrix.

A panel has the residual stream down its side, divided into its named blocks, and a square for each weight that is not
zero. All blocks are drawn equally tall, so that a narrow one has room for its name.

All panels share one pair of axes, because plotly is slow with hundreds of subplots. Panel `n` of a row starts at
x = n. The y axis points down, and counts pixels.
"""

from functools import partial

import numpy as np
import plotly.graph_objects as go
from jaxtyping import Float, Int

from circuits.handbuilt.nonzero_weights import NonzeroWeights, SparseMatrix
from circuits.plots import theme
from circuits.plots.label_text import ELLIPSIS, escape
from circuits.plots.registry import Figures, figures

_MATRIX_TITLES = {
    "W_Q": "W<sub>Q</sub>",
    "W_K": "W<sub>K</sub>",
    "W_V": "W<sub>V</sub>",
    "W_O": "W<sub>O</sub>ᵀ",
    "W_in": "W<sub>in</sub>",
    "W_out": "W<sub>out</sub>ᵀ",
}
_PANELS_PER_ROW = 4
_PANEL_WIDTH = 0.9  # Of the distance from one panel to the next.
_PANEL_PIXELS = 210  # A panel's height, unless it has many blocks.
_MIN_BLOCK_PIXELS = 20
_HEADING_PIXELS = 50  # Above each row of panels.
_MAX_NODES = 64  # Rows of panels.
_MAX_SQUARES = 4000  # In one panel. Past that, only the largest weight in each cell of a grid is drawn.
_GRID_CELLS = 60  # Along each side of that grid.
_MAX_NAME_CHARACTERS = 18  # Of a block's name on the axis. A longer one would leave no room for the panels on a phone.
_FAINTEST = 0.2  # The opacity of a weight near zero. The largest in its matrix has 1.


@figures.register
def _weight_figures(result: NonzeroWeights) -> Figures:
    return {"weights": partial(draw_weights, result)}


def draw_weights(result: NonzeroWeights) -> go.Figure:
    """Draw the weights that are not zero, in each matrix of each head and MLP."""
    block_pixels = max(_MIN_BLOCK_PIXELS, _PANEL_PIXELS / len(result.blocks))
    block_edges = block_pixels * np.arange(len(result.blocks) + 1)
    row_pixels = _HEADING_PIXELS + block_edges[-1]
    nodes = list(result.matrices)[:_MAX_NODES]
    squares = []
    headings = []
    panels = []  # The left and the top of each.
    ticks = []
    for row, node in enumerate(nodes):
        top = row * row_pixels + _HEADING_PIXELS
        ticks += list(top + block_edges[:-1] + block_pixels / 2)
        headings.append(_heading(_node_title(result, node), x=0, y=top - 32, anchor="left"))
        for left, (name, matrix) in enumerate(result.matrices[node].items()):
            panels.append((left, top))
            headings.append(_heading(_MATRIX_TITLES[name], x=left + _PANEL_WIDTH / 2, y=top - 13, anchor="center"))
            squares.append(_squares(result, matrix, left, top, block_pixels).update(name=f"{node} {name}"))

    figure = go.Figure([*_frames(panels, block_edges), *squares])
    height = max(1, len(nodes)) * row_pixels + 4
    figure.update_xaxes(visible=False, range=[-0.02, _PANELS_PER_ROW - 1 + _PANEL_WIDTH + 0.02])
    figure.update_yaxes(
        showgrid=False,
        zeroline=False,
        range=[height, 0],
        tickvals=ticks,
        ticklabelstandoff=3,
        ticktext=[_block_label(name) for name in result.blocks] * len(nodes),
    )
    return theme.styled(
        figure,
        f"{result.provenance['model']}: the weights that are not zero",
        height=int(height) + 50,
        subtitle=_subtitle(result, nodes),
        annotations=headings,
        showlegend=False,
        margin_t=40,
    )


def _subtitle(result: NonzeroWeights, nodes: list[str]) -> str:
    if not nodes:
        return "All weights of its heads and MLPs are zero."
    sentences = ["Orange is positive, and black negative."]
    if any(len(matrix.values) > _MAX_SQUARES for node in nodes for matrix in result.matrices[node].values()):
        sentences.append("Of weights that would overlap, the largest is drawn.")
    if len(nodes) < len(result.matrices):
        sentences.append(f"These are the first {len(nodes)} of {len(result.matrices):,} heads and MLPs.")
    return " ".join(sentences)


def _node_title(result: NonzeroWeights, node: str) -> str:
    title = f"<b>{escape(node)}</b>"
    thresholds = result.thresholds.get(node, [])
    if len(thresholds) > 1:
        return f"{title}, thresholds from {min(thresholds):g} to {max(thresholds):g}"
    return f"{title}, threshold {thresholds[0]:g}" if any(thresholds) else title


def _heading(text: str, *, x: float, y: float, anchor: str) -> dict[str, object]:
    return {"text": text, "x": x, "y": y, "xanchor": anchor, "showarrow": False}


def _block_label(name: str) -> str:
    if len(name) > _MAX_NAME_CHARACTERS:
        name = name[: _MAX_NAME_CHARACTERS - 1] + ELLIPSIS
    return escape(name)


def _frames(panels: list[tuple[int, float]], block_edges: Float[np.ndarray, "edge"]) -> list[go.Scatter]:
    """Return two traces: the panels' outlines, and the dotted lines between their blocks. NaN breaks a line."""
    outlines = []
    dividers = []
    gap = (np.nan, np.nan)
    for left, top in panels:
        right = left + _PANEL_WIDTH
        bottom = top + block_edges[-1]
        outlines += [(left, top), (right, top), (right, bottom), (left, bottom), (left, top), gap]
        for y in top + block_edges[1:-1]:
            dividers += [(left, y), (right, y), gap]
    traces = []
    for points, dash in ((outlines, "solid"), (dividers, "dot")):
        x, y = np.reshape(points, (-1, 2)).T
        line = {"color": theme.GREY, "width": 1, "dash": dash}
        traces.append(go.Scatter(x=x, y=y, mode="lines", line=line, hoverinfo="skip"))
    return traces


def _squares(result: NonzeroWeights, matrix: SparseMatrix, left: int, top: float, block_pixels: float) -> go.Scatter:
    """Return a square for each weight of a matrix that is not zero, in the panel with this top left corner."""
    block_indices, rows_in_block = result._place_in_blocks(matrix)
    block_widths = np.array(list(result.blocks.values()))[block_indices]
    across = (matrix.columns + 0.5) / max(1, matrix.n_columns)  # From 0 to 1.
    down = block_indices + (rows_in_block + 0.5) / block_widths  # From 0 to the number of blocks.
    sizes = np.abs(matrix.values)
    drawn = _entries_to_draw(across, down / len(result.blocks), sizes)

    names = [escape(name) for name in result.blocks]
    return go.Scatter(
        x=left + _PANEL_WIDTH * across[drawn],
        y=top + block_pixels * down[drawn],
        text=[
            f"{names[block_indices[entry]]} {rows_in_block[entry]}, "
            f"column {matrix.columns[entry]}: {matrix.values[entry]:g}"
            for entry in drawn
        ],
        hoverinfo="text+name",
        mode="markers",
        marker={
            "symbol": "square",
            "size": np.clip(block_pixels / block_widths[drawn], 3, 7),
            "color": (matrix.values[drawn] > 0).astype(np.int8),
            "colorscale": [[0, theme.INK], [1, theme.VERMILION]],
            "cmin": 0,
            "cmax": 1,
            "opacity": _FAINTEST + (1 - _FAINTEST) * sizes[drawn] / sizes.max(initial=0),
            "line": {"width": 0},
        },
    )


def _entries_to_draw(
    across: Float[np.ndarray, "entry"], down: Float[np.ndarray, "entry"], sizes: Float[np.ndarray, "entry"]
) -> Int[np.ndarray, "drawn"]:
    """Return the indices of all entries, or if they are many, of the largest in each cell of a grid over the panel."""
    if len(sizes) <= _MAX_SQUARES:
        return np.arange(len(sizes))
    cells = (down * _GRID_CELLS).astype(int) * _GRID_CELLS + (across * _GRID_CELLS).astype(int)
    largest_first = np.argsort(-sizes, kind="stable")
    _, first_in_cell = np.unique(cells[largest_first], return_index=True)
    return largest_first[first_in_cell]
