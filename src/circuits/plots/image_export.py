"""Figures as files, in the format that the name says."""

from importlib.util import find_spec
from pathlib import Path

import plotly.graph_objects as go

from circuits.errors import CircuitsError, one_line, require
from circuits.store import disk, outputs

_WIDTH = 760
_PIXELS_PER_POINT = 3


def check(path: disk.PathLike, overwrite: bool = False) -> None:
    """Refuses a figure that could not be written, before any time is spent on it."""
    suffix = Path(path).suffix.lower()
    if suffix not in outputs.IMAGE.suffixes:
        outputs.check(path, outputs.PAGE, overwrite, also=outputs.IMAGE.suffixes)
        return
    outputs.check(path, outputs.IMAGE, overwrite)
    needs_kaleido = f"{suffix} needs Kaleido 1.3 or later: pip install 'kaleido>=1.3', or write .html"
    require(find_spec("kaleido") and find_spec("choreographer"), needs_kaleido)
    from choreographer.browsers import Chromium

    require(hasattr(Chromium, "find_browser"), needs_kaleido)
    require(
        Chromium.find_browser(skip_local=False),
        f"{suffix} needs Chrome or Chromium: install one, or run kaleido_get_chrome",
    )


def save(path: disk.PathLike, *figures: go.Figure, overwrite: bool = False) -> None:
    """Writes a page with all of the figures, which opens offline; or an image of the first, without its controls."""
    check(path, overwrite)
    suffix = Path(path).suffix.lower()
    disk.write(path, _image(figures[0], suffix[1:]) if suffix in outputs.IMAGE.suffixes else _page(figures))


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
    config = {"displaylogo": False, "showSendToCloud": False, "toImageButtonOptions": {"format": "svg"}}
    parts = [
        figure.to_html(full_html=False, include_plotlyjs=index == 0, config=config)
        for index, figure in enumerate(figures)
    ]
    return (
        '<!doctype html><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>circuits</title>{outputs.PAGE_MARK}"
        f'<body style="max-width: 60rem; margin: auto">{"".join(parts)}</body>'
    )
