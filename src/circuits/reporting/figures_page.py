"""Writes figures as one HTML page, for a result that has no page of its own."""

import html
from collections.abc import Sequence

import plotly.graph_objects as go

from circuits.plots import theme
from circuits.reporting.frame import figure_for_page, render
from circuits.store import disk, outputs


def save(path: disk.PathLike, figures: Sequence[go.Figure], overwrite: bool = False) -> None:
    """Write the figures with their titles. Without `overwrite`, only an earlier page of this package is replaced."""
    outputs.check_output_path(path, outputs.PAGE, overwrite)
    page_figures = {}
    for number, figure in enumerate(figures, start=1):
        title = html.unescape(figure.layout.title.text or "figure")
        page_figures[f"figure_{number}"] = figure_for_page(figure, title, shows_title=True, file_width=theme.WIDE_WIDTH)
    disk.write(path, render("figures.html", data={"figures": page_figures}))
