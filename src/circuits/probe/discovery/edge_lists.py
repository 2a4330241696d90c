"""Reads what a list or a table of edges says about each edge: its score, and whether it is in the circuit.

An *item* of such a list is one of these. The edge itself may be in any tool's names, and is left to `edge_names.py`.

    "a0.h0->a1.h0<k>"                                        an edge alone
    ("L0H0", "L1H0", "k", 0.9, True)                         an edge, and then a score, a flag or both
    ("a0.h0->a1.h0<k>", {"score": 0.9, "in_graph": True})    an item of a graph file's dict
    {"sender": "L0H0", "receiver": "L1H0", "into": "k"}      a table's row, which may have `edge` in place of these
"""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
from jaxtyping import Float

from circuits.errors import CircuitsError, require
from circuits.probe.discovery.graph_files import NO_EDGE_IS_MARKED
from circuits.probe.nodes import Edge
from circuits.probe.tasks.files.cells import is_empty, key

Columns = dict[str, Any]  # What an item says of its edge, under names in lower case and without separators.

_IN_GRAPH = key("in_graph")
_TRUE_WORDS = ("true", "yes", "1", "1.0")
_FALSE_WORDS = ("false", "no", "0", "0.0")
_SCORE_NAMES = ("score", "effect", "weight", "attribution", "importance", "attr")  # Or a part of a column's name.
_INDEX_COLUMN = re.compile(r"|index|unnamed:\d+")  # As pandas writes and reads a table's row numbers.


def has_edge_columns(names: Iterable[Any]) -> bool:
    keys = set(map(key, names))
    return {"sender", "receiver"} <= keys or "edge" in keys


def is_flag(value: Any) -> bool:
    """Whether this says that an edge is in or out, as a bool or as one of ACDC's edge objects."""
    return isinstance(getattr(value, "present", value), bool | np.bool_)


def edges_in_circuit(items: Sequence[Any]) -> list[Any]:
    """The edges of these items, less those that are marked as not in the circuit."""
    rows = [_split(item) for item in items]
    marks = [columns.get(_IN_GRAPH, True) for _, columns in rows]
    # In a table, only the column in_graph holds flags. In a list, so do integers that are all 0 or 1.
    if not any(isinstance(item, Mapping) for item in items) and all(_is_zero_or_one(columns) for _, columns in rows):
        marks = [columns["score"] for _, columns in rows]
    edges = [edge for (edge, _), mark in zip(rows, marks, strict=True) if _is_true(mark)]
    require(edges or not items, NO_EDGE_IS_MARKED)
    return edges


def edges_and_scores(items: Sequence[Any]) -> tuple[list[Any], Float[np.ndarray, "edge"] | None]:
    """The edges of these items, and their scores. Those are None for a bare list of edges, which is in order."""
    first_columns = _split(items[0])[1] if items else {}
    score_column = _score_column(first_columns)
    edges, scores = [], []
    for edge, columns in map(_split, items):
        is_bare = _IN_GRAPH not in columns and columns.keys() <= first_columns.keys()
        require(
            score_column in columns if score_column else is_bare,
            "`edges` takes the top edges by score, and some of these have no score",
        )
        edges.append(edge)
        if score_column:
            scores.append(_as_score(columns[score_column], edge))
    return edges, np.array(scores) if score_column else None


def _split(item: Any) -> tuple[Any, Columns]:
    """An item's edge, and all else that it says."""
    if isinstance(item, Mapping):
        columns = _as_columns(item)
        edge = columns.pop("edge", None)
        if edge is None or "sender" in columns:
            edge = tuple(columns.pop(name, None) for name in Edge._fields)
        return edge, columns
    if not isinstance(item, list | tuple):
        return item, {}
    parts, columns = list(item), {}
    while len(parts) > 1:
        last = _as_columns(parts[-1])
        if parts[-1] is not None and (not last or last.keys() & columns.keys()):
            break
        columns |= last
        parts.pop()
    return parts[0] if len(parts) == 1 else tuple(parts), columns


def _as_columns(value: Any) -> Columns:
    """What a value says of an edge. That is nothing if it is a part of the edge's name."""
    if isinstance(value, Mapping):
        return {key(name): cell for name, cell in value.items()}
    if getattr(value, "ndim", None) == 0:  # A number of torch's or NumPy's.
        value = value.item()
    if is_flag(value) or (isinstance(value, str) and value in ("True", "False")):
        return {_IN_GRAPH: getattr(value, "present", value)}
    return {"score": value} if isinstance(value, Real) or _is_number(value) else {}


def _score_column(columns: Columns) -> str:
    """The name of the column of scores, or nothing. Numbers that could be the scores are never passed over."""
    if exact_name := next((name for name in _SCORE_NAMES if name in columns), ""):
        return exact_name
    numbers = [name for name, cell in columns.items() if _is_number(cell) and name != _IN_GRAPH]
    empty = [name for name, cell in columns.items() if is_empty(cell)]
    named = [name for name in numbers + empty if re.search("|".join(_SCORE_NAMES), name)]
    if len(named) == 1:
        return named[0]
    in_doubt = named or [name for name in numbers if not _INDEX_COLUMN.fullmatch(name)]
    require(
        not in_doubt,
        f"it is unclear whether to rank these edges by {' or '.join(in_doubt[:3])[:80]}: call the column of scores "
        "`score`, or give only the edges, the best first",
    )
    return ""


def _is_zero_or_one(columns: Columns) -> bool:
    return columns.keys() == {"score"} and type(columns["score"]) is int and columns["score"] in (0, 1)


def _is_true(mark: Any) -> bool:
    word = str(mark).strip().lower()
    require(word in _TRUE_WORDS + _FALSE_WORDS, f"in_graph is true or false, not {word[:20]!r}")
    return word in _TRUE_WORDS


def _is_number(cell: Any) -> bool:
    return isinstance(cell, str | Real) and not is_flag(cell) and not math.isnan(_as_float(cell))


def _as_score(cell: Any, edge: Any) -> float:
    score = _as_float(cell)
    if math.isnan(score):
        raise CircuitsError(f"the score of {str(edge)[:60]} must be a number, not {str(cell)[:20]!r}")
    return score


def _as_float(cell: Any) -> float:
    """NaN for what is no number. Text may have a decimal comma, as a spreadsheet writes it in many languages."""
    try:
        return float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-") if isinstance(cell, str) else cell)
    except (TypeError, ValueError, OverflowError):
        return math.nan
