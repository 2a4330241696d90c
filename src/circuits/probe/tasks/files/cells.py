"""What a record's cells hold: lists that were written as text, conversations, and values inside other values."""

import ast
import json
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

MAX_CHARACTERS = 10**6  # Of a cell that is parsed, and of a prompt.
_MOST_DEPTH = 3
_MOST_ITEMS = 8  # Of a list, that are columns of their own.
_WRITTEN_OUT = re.compile(r"""\s*(\[\s*[^\]\s].*\]|\{\s*["'].*\}|\(\s*["'].*\))\s*""", re.DOTALL)
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
# The keys of a message's speaker and words: in chat templates, in ShareGPT's files and in OpenAssistant's.
_MESSAGE_KEYS = (("role", "content"), ("from", "value"), ("role", "text"))


@lru_cache(maxsize=4096)
def key(name: object) -> str:
    """A column's name as it is compared: letter case, spaces, hyphens and underscores do not count."""
    return re.sub(r"[\s_-]+", "", str(name)).lower()


def is_empty(cell: Any) -> bool:
    if isinstance(cell, float):
        return cell != cell
    return cell is None or (isinstance(cell, str | list | tuple) and not cell)


def parsed(cell: Any) -> Any:
    """The list or dict that JSON, Python or NumPy has written into a cell as text. Any other cell as it is."""
    if not isinstance(cell, str) or len(cell) > MAX_CHARACTERS or not _WRITTEN_OUT.fullmatch(cell):
        return cell
    text = cell.strip()
    if re.fullmatch(rf"\[\s*((?:{_QUOTED})\s*){{2,}}\]", text):  # NumPy writes no commas.
        text = f"[{','.join(re.findall(_QUOTED, text))}]"
    # Nor does it write any between dicts or lists.
    text = re.sub(rf"({_QUOTED})|([}}\]])\s+(?=[{{\[])", lambda match: match[1] or f"{match[2]},", text)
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


def is_conversation(value: Any) -> bool:
    """Whether it is a list of chat messages. Some may have no words, as a call of a tool has none."""
    if not isinstance(value, list | tuple):
        return False
    have_speakers = all(isinstance(turn, Mapping) and ("role" in turn or "from" in turn) for turn in value)
    return have_speakers and any(map(_words_key, value))


def words_of(message: Mapping[str, Any]) -> Any:
    return message.get(_words_key(message) or "content")


def _words_key(message: Any) -> str | None:
    if not isinstance(message, Mapping):
        return None
    return next((words for speaker, words in _MESSAGE_KEYS if speaker in message and words in message), None)


def flattened(record: Mapping[Any, Any], prefix: str = "", depth: int = _MOST_DEPTH) -> Iterator[tuple[str, Any]]:
    """Yields each cell under its name, and what is nested in it under names like `flip.prompt` or `choices.0`."""
    for name, cell in record.items():
        yield f"{prefix}{name}", cell
        inside = parsed(cell) if depth else None
        if isinstance(inside, Mapping):
            yield from flattened(inside, f"{prefix}{name}.", depth - 1)
        elif isinstance(inside, list | tuple):
            yield from flattened(dict(enumerate(inside[:_MOST_ITEMS])), f"{prefix}{name}.", 0)
