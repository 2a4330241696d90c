"""A table, a JSON file, a DataFrame or a list of dicts, as numbered records."""

import io
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

from circuits.errors import CircuitsError, require
from circuits.probe.tasks import layouts, tables
from circuits.store import files

MAX_MB, MAX_ROWS = 20, 100_000
_NUMBERS_AS_TEXT: dict[str, Any] = {"parse_int": str, "parse_float": str, "parse_constant": lambda _: None}


@dataclass(frozen=True)
class Record:
    """`number` is the row as a spreadsheet shows it, the line of a JSON Lines file, or the place in a list, from 1."""

    number: int
    cells: tuple[tuple[str, Any], ...] = ()
    problem: str | None = None


def read(pairs: Any, columns: layouts.Columns) -> list[Record]:
    if hasattr(pairs, "columns") and hasattr(pairs, "itertuples"):
        records = _frame(pairs)
    elif isinstance(pairs, str) or hasattr(pairs, "__fspath__"):
        records = _file(files.read_text(pairs, MAX_MB), str(pairs), columns)
    else:
        require(
            isinstance(pairs, Iterable),
            f"pairs are a file, a DataFrame or a list of dicts, not a {type(pairs).__name__}",
        )
        records = _document(pairs)
    found = list(islice(records, MAX_ROWS + 1))
    require(found, "there are no pairs of prompts")
    require(len(found) <= MAX_ROWS, f"there are more pairs than the limit of {MAX_ROWS:,}")
    return found


def _frame(frame: Any) -> Iterator[Record]:
    """As the same table would read from a file: whole numbers are text, and what is missing is empty."""

    def cell(value: Any) -> Any:
        value = value.tolist() if hasattr(value, "tolist") else value
        if isinstance(value, list | tuple):
            return list(map(cell, value))
        return str(int(value)) if type(value) is int or (isinstance(value, float) and value.is_integer()) else value

    frame = frame.head(MAX_ROWS + 1).astype(object)
    for number, values in enumerate(frame.where(frame.notna(), None).itertuples(index=False, name=None), 1):
        if any(value is not None for value in values):
            yield Record(number, tuple(zip(map(str, frame.columns), map(cell, values), strict=True)))


def _file(text: str, path: str, columns: layouts.Columns) -> Iterator[Record]:
    require(text.strip(), f"{path} is empty: it has no header row")
    if not re.search(r'\A\s*(\[\s*[{\]]|\{\s*")|^\{ *"[^"\n]{1,99}" *:', text, re.MULTILINE):
        return _table(text, path, columns)
    try:
        return _document(json.loads(text, **_NUMBERS_AS_TEXT))
    except (json.JSONDecodeError, RecursionError) as error:
        line = re.search(r"^\{.*\}[ \t]*$", text, re.MULTILINE)
        one_document = text.lstrip().startswith("[") or re.search(r'"prompts"\s*:\s*\[\s*\{', text)
        require(line and not one_document, f"{path} is not valid JSON: {error}")
    return (_line(number, line) for number, line in enumerate(io.StringIO(text), 1) if line.strip())


def _document(content: Any) -> Iterator[Record]:
    """A list of objects, one object, or an object with its `prompts` and their `word_idxs`."""
    shared: dict[str, Any] = {}
    if isinstance(content, Mapping):
        parts = {layouts.key(name): part for name, part in content.items()}
        shared = {"word_idxs": parts["wordidxs"]} if parts.get("wordidxs") else {}
        content = parts["prompts"] if isinstance(parts.get("prompts"), list | tuple) else [content]
    return (_object(number, item, shared) for number, item in enumerate(content, 1))


def _line(number: int, line: str) -> Record:
    try:
        return _object(number, json.loads(line, **_NUMBERS_AS_TEXT), {})
    except (json.JSONDecodeError, RecursionError):
        return Record(number, problem="not valid JSON (each line must hold one whole object)")


def _object(number: int, item: object, shared: Mapping[str, Any]) -> Record:
    if not isinstance(item, Mapping):
        return Record(number, problem="expected an object with clean, corrupt and answer")
    return Record(number, tuple(_flat({**shared, **item}, "", depth=3)))


def _flat(item: Mapping[Any, Any], prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
    """What is nested is also a column, named like `counterfactual.prompt` or `choices.0`."""
    for name, value in item.items():
        yield f"{prefix}{name}", value
        if depth and isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{name}.", depth - 1)
        elif depth and isinstance(value, list):
            yield from _flat(dict(enumerate(value[:8])), f"{prefix}{name}.", 0)


def _table(text: str, path: str, columns: layouts.Columns) -> Iterator[Record]:
    """The header is the first line that names the columns, and it shows which separator the file uses."""
    table, refusals = tables.Table(io.StringIO(text)), []
    for header in table.headers():
        try:
            layouts.resolve(header.names, columns, path)
        except CircuitsError as error:
            named = tables.are_names(header.names, r"[^\W\d][\w.]*")
            refusals.append(((layouts.count_known(header.names), named, len(header.names) > 1), error))
        else:
            return (
                Record(row.number, tuple(zip(header.names, row.cells, strict=False)), row.problem)
                for row in table.rows(header)
            )
    require(refusals, f"{path} has no header row")
    raise max(refusals, key=lambda refusal: refusal[0])[1]  # About the line that is most like a header.
