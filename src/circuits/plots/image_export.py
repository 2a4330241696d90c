"""Write figures to a file: an HTML page that opens offline, or an image drawn by Kaleido. The suffix decides."""

from importlib.util import find_spec
from pathlib import Path

import plotly.graph_objects as go

from circuits.errors import CircuitsError, one_line, require
from circuits.store import disk, outputs

_IMAGE_WIDTH = 760  # In points. The height is the figure's own.
_PIXELS_PER_POINT = 3  # For formats made of pixels, so that they are sharp in print.
_VECTOR_FORMATS = ("pdf", "svg")


def check(path: disk.PathLike, overwrite: bool = False) -> None:
    """Refuse a path to which no figure could be written, before any time is spent on an analysis.

    Without `overwrite`, that includes an existing file, unless it is recognised as this package's own output.
    """
    suffix = Path(path).suffix.lower()
    if suffix in outputs.IMAGE.suffixes:
        outputs.check_output_path(path, outputs.IMAGE, overwrite)
        _require_kaleido_and_chrome(suffix)
    else:
        outputs.check_output_path(path, outputs.PAGE, overwrite, also=outputs.IMAGE.suffixes)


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


def save(path: disk.PathLike, *figures: go.Figure, overwrite: bool = False) -> None:
    """Write a page with all of the figures, or an image of the first without its menus and sliders."""
    check(path, overwrite)
    suffix = Path(path).suffix.lower()
    if suffix in outputs.IMAGE.suffixes:
        disk.write(path, _render_image(figures[0], suffix.removeprefix(".")))
    else:
        disk.write(path, _render_page(figures))


def _render_image(figure: go.Figure, image_format: str) -> bytes:
    import kaleido

    content = figure.to_dict()
    content["layout"] |= {"updatemenus": [], "sliders": []}
    options = {
        "format": image_format,
        "width": _IMAGE_WIDTH,
        "height": figure.layout.height,
        "scale": 1 if image_format in _VECTOR_FORMATS else _PIXELS_PER_POINT,
    }
    try:
        return kaleido.calc_fig_sync(content, opts=options, kopts={"mathjax": False})
    except Exception as error:  # Kaleido and its browser fail in many ways.
        raise CircuitsError(f"Kaleido could not draw the figure: {one_line(error)}") from error


def _render_page(figures: tuple[go.Figure, ...]) -> str:
    """Return an HTML page of the figures. The first brings plotly.js along, so the page needs no network.

    Its title and `PAGE_MARK` are how a later run knows the file for one of this package's, which it may replace.
    """
    config = {"displaylogo": False, "showSendToCloud": False, "toImageButtonOptions": {"format": "svg"}}
    divs = [
        figure.to_html(full_html=False, include_plotlyjs=index == 0, config=config)
        for index, figure in enumerate(figures)
    ]
    return (
        '<!doctype html><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>circuits</title>{outputs.PAGE_MARK}"
        f'<body style="max-width: 60rem; margin: auto">{"".join(divs)}</body>'
    )
