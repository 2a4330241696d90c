"""Interprets single cells of a user's data: empty ones, lists and dicts written as text, and chat conversations.

A cell is one value of a row, whether the row comes from a CSV file, a JSON object or a DataFrame.
"""

import ast
import json
import math
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

MAX_CHARACTERS = 10**6  # A longer cell is not parsed, and is refused as a prompt.
# Half of a character, as JSON's "\ud83d" gives when it stands alone. No tokenizer takes it.
LONE_SURROGATE = re.compile("[\ud800-\udfff]")
_MAX_DEPTH = 3  # Levels of nested dicts whose values count as columns.
_MAX_LIST_COLUMNS = 8  # So many items at the start of a list count as columns.
# Text that may be a list such as [1, 2], a dict or set such as {"a": 1}, or a tuple such as ("a", "b").
_LOOKS_LIKE_LITERAL = re.compile(r"""\s*(\[\s*[^\]\s].*\]|\{\s*["'].*\}|\(\s*["'].*\))\s*""", re.DOTALL)
_QUOTED_STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
# The keys of a chat message's speaker and content.
_MESSAGE_KEYS = (
    ("role", "content"),  # In chat templates.
    ("from", "value"),  # In ShareGPT's files.
    ("role", "text"),  # In OpenAssistant's files.
)


class NumberText(str):
    """A number that is kept as text, as in a CSV file. In a list, it can still be told from a string of digits."""

    __slots__ = ()


@lru_cache(maxsize=4096)
def key(name: object) -> str:
    """Normalise a column's name for comparison: "Wrong Answer" and "wrong_answer" both give "wronganswer"."""
    return re.sub(r"[\s_-]+", "", str(name)).lower()


def is_empty(cell: Any) -> bool:
    """Tell whether a cell is None, NaN, or an empty string, list or tuple."""
    if isinstance(cell, float):
        return math.isnan(cell)
    return cell is None or (isinstance(cell, str | list | tuple) and not cell)


def parse_literal(cell: Any) -> Any:
    """Return the list or dict that JSON, Python or NumPy wrote into a cell as text, or else the cell unchanged.

    Tuples and sets become lists. A list's integers become strings, like any number in a CSV file: "[33, 34]" gives
    ["33", "34"].
    """
    if not isinstance(cell, str) or len(cell) > MAX_CHARACTERS or not _LOOKS_LIKE_LITERAL.fullmatch(cell):
        return cell
    text = _insert_numpy_commas(cell.strip())
    for parse in (json.loads, ast.literal_eval):
        # Python's parser reports deep nesting as a MemoryError.
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            with warnings.catch_warnings(action="ignore"):
                value = parse(text)
            if isinstance(value, set):
                value = sorted(value)
            if isinstance(value, list | tuple):
                return [str(item) if type(item) is int else item for item in value]
            if isinstance(value, dict):
                return value
    return cell


def _insert_numpy_commas(text: str) -> str:
    """Insert the commas that NumPy leaves out when it prints an array, as in `['a' 'b']` or `[{'a': 1} {'a': 2}]`."""
    if re.fullmatch(rf"\[\s*((?:{_QUOTED_STRING})\s*){{2,}}\]", text):
        strings = re.findall(_QUOTED_STRING, text)
        text = "[" + ",".join(strings) + "]"

    def with_comma(match: re.Match[str]) -> str:
        if match["string"]:  # Strings are matched only so that brackets inside them are left alone.
            return match["string"]
        return match["closing_bracket"] + ","

    return re.sub(rf"(?P<string>{_QUOTED_STRING})|(?P<closing_bracket>[}}\]])\s+(?=[{{\[])", with_comma, text)


def is_conversation(value: Any) -> bool:
    """Tell whether a value is a list of chat messages, such as [{"role": "user", "content": "Hi"}].

    Every message must have a speaker. Only one needs content, since a call of a tool has none.
    """
    if not isinstance(value, list | tuple):
        return False
    for message in value:
        if not isinstance(message, Mapping) or ("role" not in message and "from" not in message):
            return False
    return any(_content_key(message) is not None for message in value)


def message_content(message: Mapping[str, Any]) -> Any:
    """Return what a chat message says, or None if it has no content."""
    return message.get(_content_key(message) or "content")


def _content_key(message: Mapping[str, Any]) -> str | None:
    for speaker_key, content_key in _MESSAGE_KEYS:
        if speaker_key in message and content_key in message:
            return content_key
    return None


def flatten(row: Mapping[Any, Any], prefix: str = "", depth: int = _MAX_DEPTH) -> Iterator[tuple[str, Any]]:
    """Yield the name and value of each cell of a row, and of the values nested in it.

    The row {"flip": {"prompt": "a"}, "choices": ["x", "y"]} has the columns `flip`, `flip.prompt`, `choices`,
    `choices.0` and `choices.1`. It has them also if the dict and the list are written as text. `depth` is how many more
    levels are opened. A list's items are not opened further.
    """
    for name, cell in row.items():
        yield f"{prefix}{name}", cell
        if depth == 0:
            continue
        nested = parse_literal(cell)
        if isinstance(nested, Mapping):
            yield from flatten(nested, f"{prefix}{name}.", depth - 1)
        elif isinstance(nested, list | tuple):
            first_items = dict(enumerate(nested[:_MAX_LIST_COLUMNS]))
            yield from flatten(first_items, f"{prefix}{name}.", depth=0)
