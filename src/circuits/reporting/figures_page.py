"""Writes figures as one HTML page, for a result that has no page of its own."""

import html
import json
import re
from collections.abc import Sequence

import plotly.graph_objects as go

from circuits.plots import theme
from circuits.plots.label_text import with_spaces
from circuits.probe.attention.head_kinds import KINDS, Kind, kinds_by_rank
from circuits.reporting.frame import PageFigure, figure_for_page, render
from circuits.reporting.terms import terms_in
from circuits.store import disk, outputs

_ENCODED_NUMBERS = re.compile(r'"bdata": "[^"]*"')  # Plotly's JSON holds arrays as letters, which may spell a term.


def save(path: disk.PathLike, figures: Sequence[go.Figure], overwrite: bool = False) -> None:
    """Write the figures, each above the terms that it is the first to use.

    Without `overwrite`, only an earlier page of this package is replaced.
    """
    outputs.check_output_path(path, outputs.PAGE, overwrite)
    page_figures: dict[str, PageFigure] = {}
    new_terms: dict[str, list[str]] = {}
    labels: dict[str, list[Kind]] = {}
    explained: set[str] = set()
    for number, figure in enumerate(figures, start=1):
        name, title = f"figure_{number}", html.unescape(figure.layout.title.text or "figure")
        page_figures[name] = figure_for_page(figure, title, shows_title=True, file_width=theme.WIDE_WIDTH)
        new_terms[name] = [term for term in terms_in(_words_of(page_figures[name])) if term not in explained]
        explained.update(new_terms[name])
        labels[name] = [KINDS[label] for label in kinds_by_rank() if _has_key_for(figure, label)]
    disk.write(path, render("figures.html", data={"figures": page_figures}, new_terms=new_terms, labels=labels))


def _words_of(figure: PageFigure) -> str:
    """The figure as JSON, without its theme and its arrays of numbers."""
    content = json.dumps([figure["data"], figure["layout"] | {"template": None}])
    return html.unescape(_ENCODED_NUMBERS.sub("", content))


def _has_key_for(figure: go.Figure, label: str) -> bool:
    """Whether the legend counts the heads that have this label, as in "sink (60)"."""
    return any((trace.name or "").startswith(f"{with_spaces(label)} (") for trace in figure.data)
