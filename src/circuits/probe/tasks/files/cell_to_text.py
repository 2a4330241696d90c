"""Converts the text cell of a data set's row to one document. It may be a string, a conversation or a list."""

import re
from collections.abc import Mapping
from typing import Any

from circuits.errors import require
from circuits.probe.tasks.files import cells

_STARTS_AS_LIST_OF_STRINGS = re.compile(r"""[\s\[]*\[\s*(None, )*['"]""")  # Such as `['a`, `[["a` or `[None, 'a`.


def document_text(cell: Any, *, from_table: bool) -> str:
    """Return a cell's text, which is "" for an empty cell. A value that is no text raises a `CircuitsError`.

    The messages of a conversation, or the strings of a list, stand on a line each. A conversation that was written as
    text counts as one in any file. A list that was written as text, such as "['a', 'b']", counts as one only if the
    cell is `from_table`, that is, from a CSV-like file or a DataFrame. In JSON, such a string is the text itself.
    """
    if cells.is_empty(cell):
        return ""
    # A list or dict that was written as text becomes a real one. Any other cell stays as it is.
    value = cells.parse_literal(cell.tolist() if hasattr(cell, "tolist") else cell)
    if cells.is_conversation(value):
        return "\n".join(_message_text(message) for message in value)
    if isinstance(cell, str) and not (from_table and _is_printed_list_of_strings(cell, value)):
        return cell
    items = _flatten_two_levels(value)
    for item in items:
        require(isinstance(item, str | None), f"a value of type {type(item).__name__}, which is not text")
    return "\n".join(item for item in items if item)


def _is_printed_list_of_strings(cell: str, parsed_cell: Any) -> bool:
    if not isinstance(parsed_cell, list) or not _STARTS_AS_LIST_OF_STRINGS.match(cell):
        return False
    return all(isinstance(item, str | None) for item in _flatten_two_levels(parsed_cell))


def _flatten_two_levels(value: Any) -> list[Any]:
    """Return the items of a list, with those of any list directly in it. Any other value is a single item."""
    if not isinstance(value, list | tuple):
        return [value]
    items: list[Any] = []
    for item in value:
        if isinstance(item, list | tuple):
            items.extend(item)
        else:
            items.append(item)
    return items


def _message_text(message: Mapping[str, Any]) -> str:
    """Return the text of a chat message. Its content may be a list of blocks, of which images give no text."""
    content = cells.message_content(message)
    blocks = content if isinstance(content, list) else [content]
    texts = [block.get("text") if isinstance(block, Mapping) else block for block in blocks]
    return "".join(text for text in texts if isinstance(text, str))
