"""Recognises token ids where text could stand: in a list, an array or a tensor, in a cell, or written out as numbers.

This needs no model, so it checks only that ids are whole numbers. `Vocabulary.require_ids` checks their range.
"""

import re
from array import array
from collections.abc import Iterator
from numbers import Integral, Number
from typing import Any

from circuits.errors import CircuitsError, require
from circuits.probe.tasks.files import cells

MASK_COLUMN = "attention_mask"
_MAX_IDS = 2 * 10**7  # That are converted at once, as those of one row are. They are about 100 MB of JSON.
_WHOLE_NUMBER = re.compile(r"-?[0-9]{1,18}")
_WORD = re.compile(r"[^\s,;]+")
# One list as JSON, Python, NumPy or torch prints it, such as "[1, 2]" or "tensor([1, 2])".
_PRINTED_LIST = re.compile(r"\s*(?:(?:tensor|array)\()?\[(?P<items>[^\[\]]*)\]\)?\s*")
_STARTS_WITH_A_NUMBER = re.compile(r"""\s*+(?:tensor\(|array\()?[\s\[",;-]*+[0-9]""")
_ONLY_NUMBERS = re.compile(_STARTS_WITH_A_NUMBER.pattern + r"""(?:[\s0-9.,;"\[\])-]|e[+-])*+""")
# What may be a thousands separator, each with the other separators whose presence in the line suggests that it is one.
_THOUSANDS_SEPARATORS = (
    (re.compile(r"[0-9],[0-9]{3}(?![0-9])"), re.compile(r"[0-9],?[\s;]+[0-9]")),  # As in "1,234 56".
    (re.compile(r"[0-9][ \xa0\u202f][0-9]{3}(?![0-9])"), re.compile(r"[0-9][,;\t] *[0-9]")),  # As in "1 234;56".
)


def is_sequence(value: Any) -> bool:
    """Tell whether a value is meant as the ids of one document: a flat list, tuple, range, array or tensor of numbers.

    Floats and bools count as numbers here, so that `checked` can say what is wrong with them.
    """
    if _holds_numbers(value):
        return value.ndim == 1
    is_flat_array = getattr(value, "ndim", None) == 1 and not hasattr(value, "iloc")  # A Series of objects is text.
    if not (is_flat_array or isinstance(value, list | tuple | range | array)):
        return False
    first_item = next((item for item in value if not cells.is_empty(item)), None)
    return is_number(first_item)


def is_number(value: Any) -> bool:
    """Tell whether a value is one number of any type. A string is none, unless its file had a number there."""
    return isinstance(value, Number | cells.NumberText) or (_holds_numbers(value) and value.ndim == 0)


def is_batch(value: Any) -> bool:
    """Tell whether a value is the ids of several documents: an array [document, pos], or a list of sequences."""
    if _holds_numbers(value):
        return value.ndim >= 2
    return isinstance(value, list | tuple) and any(is_sequence(item) for item in value)


def is_written_out(text: Any) -> bool:
    """Tell whether a value is a string of nothing but numbers, such as "5 7 3" or "[5, 7, 3]"."""
    return isinstance(text, str) and bool(_ONLY_NUMBERS.fullmatch(text))


def starts_with_a_number(text: str) -> bool:
    """Tell whether a text opens as ids that are written out would, whatever follows."""
    return bool(_STARTS_WITH_A_NUMBER.match(text))


def checked(name: str, values: Any) -> list[int]:
    """Return a sequence of ids as Python's integers, or refuse it. `name` is what an error calls it."""
    require(not len(values[_MAX_IDS:]), f"{name} has more than {_MAX_IDS:,} token ids")
    items = values.tolist() if hasattr(values, "tolist") else values
    return [item if type(item) is int else _as_integer(name, item) for item in items]


def require_at_most_two_axes(value: Any) -> None:
    if _holds_numbers(value):
        require(value.ndim <= 2, f"token ids must have shape [pos] or [document, pos], not {list(value.shape)}")


def documents_of_cell(name: str, cell: Any, attention_mask: Any = None) -> list[list[int]]:
    """Return each document's ids, less padding, from a cell with a sequence (perhaps written out) or a batch."""
    if isinstance(cell, str):
        return [_without_padding(name, list(parse(name, cell)), attention_mask)]
    if is_sequence(cell):
        return [_without_padding(name, checked(name, cell), attention_mask)]
    require_at_most_two_axes(cell)
    require(all(is_sequence(row) or cells.is_empty(row) for row in cell), f"{name} mixes token ids with other values")
    masks = [None] * len(cell) if attention_mask is None else attention_mask
    has_mask_rows = attention_mask is None or (is_batch(masks) and len(masks) == len(cell))
    require(has_mask_rows, f"{name} has {len(cell):,} rows of ids, and its {MASK_COLUMN} must have as many")
    rows = [(row, mask) for row, mask in zip(cell, masks, strict=True) if not cells.is_empty(row)]
    return [_without_padding(name, checked(name, row), mask) for row, mask in rows]


def _without_padding(name: str, ids: list[int], attention_mask: Any) -> list[int]:
    """Return the ids that a tokenizer's mask keeps. Without a mask, that is all of them."""
    if cells.is_empty(attention_mask):
        return ids
    if isinstance(attention_mask, str):
        attention_mask = list(parse(f"the {MASK_COLUMN} of {name}", attention_mask))
    if hasattr(attention_mask, "tolist"):
        attention_mask = attention_mask.tolist()
    is_mask = isinstance(attention_mask, list | tuple) and all(flag in (0, 1, "0", "1") for flag in attention_mask)
    require(
        is_mask and len(attention_mask) == len(ids),
        f"{name} has {len(ids):,} ids, and its {MASK_COLUMN} must have a 0 or a 1 for each",
    )
    return [token for token, flag in zip(ids, attention_mask, strict=True) if int(flag)]


def parse(name: str, text: str) -> Iterator[int]:
    """Yield the ids of one document that is written out, with spaces, commas or semicolons between the numbers."""
    if printed_list := _PRINTED_LIST.fullmatch(text):
        text = printed_list["items"]
    for inside_number, between_numbers in _THOUSANDS_SEPARATORS:
        if (number := inside_number.search(text)) and between_numbers.search(text):
            raise CircuitsError(f"{name} may have a thousands separator, in {number[0]!r}: write token ids without one")
    for match in _WORD.finditer(text):
        word = match[0]
        if word[0] == word[-1] == '"':  # Some programs quote every cell.
            word = word[1:-1]
        if word:
            yield _as_integer(name, cells.NumberText(word))


def _holds_numbers(value: Any) -> bool:
    """Tell whether a value is a tensor, or an array whose dtype is a number's or a bool's."""
    return hasattr(value, "ndim") and hasattr(value, "dtype") and getattr(value.dtype, "kind", "i") in "iufcb"


def _as_integer(name: str, item: Any) -> int:
    if hasattr(item, "tolist"):  # One of NumPy's numbers, or a tensor.
        item = item.tolist()
    if isinstance(item, Integral) and not isinstance(item, bool):
        return int(item)
    if isinstance(item, cells.NumberText) and _WHOLE_NUMBER.fullmatch(item):
        return int(item)
    raise CircuitsError(f"token ids must be whole numbers, and {name} holds {item!r:.30}")
