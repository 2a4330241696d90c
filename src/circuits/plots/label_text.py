"""Turn any text, such as a token or a model's name, into a label that plotly shows as it was typed."""

import html
import textwrap
from collections.abc import Sequence
from typing import Any

from rich.cells import cell_len, set_cell_size

ELLIPSIS = "…"  # Ends a text that was cut. It also stands for a token that holds only the last bytes of a character.
_MAX_TOKEN_WIDTH = 12  # In terminal cells, of which a CJK character takes two. Longer tokens would crowd an axis.


def escape(text: str) -> str:
    """Escape the tags, entities, $...$ and %{...} that plotly would interpret in a label."""
    return html.escape(_printable(text), quote=False).replace("$", "&#36;").replace("%{", "&#37;{")


def wrap(text: str, width: int) -> str:
    """Escape a text, and break it into lines of at most `width` characters."""
    return "<br>".join(escape(line) for line in textwrap.wrap(text, width, break_on_hyphens=False))


def last_characters(text: str, limit: int) -> str:
    """Return at most so much of a text's end. A number is never cut, since half of a token id reads as another id."""
    end = text[-limit:]
    if text[:-limit][-1:].isdigit() and " " in end:
        return end.lstrip("0123456789")
    return end


def with_spaces(identifier: str) -> str:
    return identifier.replace("_", " ")


def token_axis(tokens: Sequence[str]) -> dict[str, Any]:
    """Return the settings of an axis that shows tokens, for a trace whose coordinates are "0", "1", "2" and so on.

    The positions are categories, of which plotly labels as many as fit, at any size and zoom. The tokens are only
    aliases of the positions. As categories, equal tokens would merge into one cell.
    """
    return {
        "type": "category",
        "categoryarray": [str(position) for position in range(len(tokens))],
        "labelalias": {
            str(position): f'<span style="font-size:11px">{token_label(token)}</span>'
            for position, token in enumerate(tokens)
        },
        "tickfont": {"size": 13},  # This sets the spacing, which leaves room for tall glyphs.
        "dtick": None,
        "showgrid": False,
        "zeroline": False,
        "constrain": "domain",
    }


def token_label(token: str) -> str:
    """Return a token as a short label, with its spaces as dots."""
    return escape(shown_token(token, _MAX_TOKEN_WIDTH))


def shown_token(token: str, max_width: int) -> str:
    """Return `token_label` before it is escaped, for a caller that measures it. Widths are in terminal cells."""
    text = _printable(token.replace(" ", "·")) if token else ELLIPSIS
    if cell_len(text) > max_width:
        text = set_cell_size(text, max_width - 1).rstrip() + ELLIPSIS
    return text


def _printable(text: str) -> str:
    """Write each unprintable character, such as a newline, as Python's escape for it."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
