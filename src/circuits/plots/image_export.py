"""Write a figure as an image, such as a PDF or a PNG. Kaleido draws it in a browser."""

from importlib.util import find_spec
from pathlib import Path

import plotly.graph_objects as go

from circuits.errors import CircuitsError, one_line, require
from circuits.plots import theme
from circuits.store import disk, outputs

_PIXELS_PER_POINT = 3  # For formats made of pixels, so that they are sharp in print.
_VECTOR_FORMATS = ("pdf", "svg")


def check(path: disk.PathLike, overwrite: bool = False) -> None:
    """Refuse a path to which no image could be written, before any time is spent on an analysis."""
    outputs.check_output_path(path, outputs.IMAGE, overwrite)
    _require_kaleido_and_chrome(Path(path).suffix.lower())


def _require_kaleido_and_chrome(suffix: str) -> None:
    """Refuse an image if Kaleido is missing or too old, or has no browser to draw with."""
    needs_kaleido = f"{suffix} needs Kaleido 1.3 or later: pip install 'kaleido>=1.3', or write .html"
    require(find_spec("kaleido") and find_spec("choreographer"), needs_kaleido)
    from choreographer.browsers import Chromium

    require(hasattr(Chromium, "find_browser"), needs_kaleido)
    require(
        Chromium.find_browser(skip_local=False),
        f"{suffix} needs Chrome or Chromium: install one, or run kaleido_get_chrome",
    )


def save(path: disk.PathLike, figure: go.Figure, overwrite: bool = False) -> None:
    """Write a figure as an image, in the format that the path's suffix names."""
    check(path, overwrite)
    disk.write(path, _render_image(figure, Path(path).suffix.lower().removeprefix(".")))


def _render_image(figure: go.Figure, image_format: str) -> bytes:
    import kaleido

    options = {
        "format": image_format,
        "width": figure.layout.width or theme.WIDE_WIDTH,
        "height": figure.layout.height,
        "scale": 1 if image_format in _VECTOR_FORMATS else _PIXELS_PER_POINT,
    }
    try:
        return kaleido.calc_fig_sync(figure.to_dict(), opts=options, kopts={"mathjax": False})
    except Exception as error:  # Kaleido and its browser fail in many ways.
        raise CircuitsError(f"Kaleido could not draw the figure: {one_line(error)}") from error
