"""Figures as files, in the format that the name says."""

from importlib.util import find_spec
from pathlib import Path

import plotly.graph_objects as go

from circuits.errors import CircuitsError, one_line, require
from circuits.store import files, outputs

_WIDTH, _PIXELS_PER_POINT = 760, 3


def check(path: files.PathLike) -> None:
    """Before any time is spent on the figure."""
    outputs.check(path, *outputs.PAGES, *outputs.IMAGES)
    if (suffix := Path(path).suffix.lower()) in outputs.IMAGES:
        require(
            find_spec("kaleido") and find_spec("choreographer"),
            f"{suffix} needs Kaleido: pip install 'kaleido>=1.1', or write .html",
        )
        from choreographer.browsers import Chromium

        require(
            Chromium.find_browser(skip_local=False),
            f"{suffix} needs Chrome or Chromium: install one, or run kaleido_get_chrome",
        )


def save(path: files.PathLike, *figures: go.Figure) -> None:
    """A page holds all of the figures, and opens offline. An image holds the first, without its controls."""
    check(path)
    suffix = Path(path).suffix.lower()
    files.write(path, _image(figures[0], suffix[1:]) if suffix in outputs.IMAGES else _page(figures))


def _image(figure: go.Figure, kind: str) -> bytes:
    import kaleido

    content = figure.to_dict()
    content["layout"] |= {"updatemenus": [], "sliders": []}
    size = {
        "width": _WIDTH,
        "height": figure.layout.height,
        "scale": 1 if kind in ("pdf", "svg") else _PIXELS_PER_POINT,
    }
    try:
        return kaleido.calc_fig_sync(content, opts={"format": kind, **size}, kopts={"mathjax": False})
    except Exception as error:  # Kaleido and its browser fail in many ways.
        raise CircuitsError(f"Kaleido could not draw the figure: {one_line(error)}") from error


def _page(figures: tuple[go.Figure, ...]) -> str:
    config = {"displaylogo": False, "toImageButtonOptions": {"format": "svg"}}
    parts = (one.to_html(full_html=False, include_plotlyjs=not i, config=config) for i, one in enumerate(figures))
    return (
        '<!doctype html><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
        '<title>circuits</title><link rel="icon" href="data:,">'
        f'<body style="max-width: 60rem; margin: auto">{"".join(parts)}</body>'
    )
