"""The one way from a path, an open file, a pipe, a DataFrame or a list to numbered records.

Tasks, texts, word pairs and circuits are all read through `read`. It knows the formats: tables, JSON, JSON Lines and
Parquet. What the columns mean is known only to the caller, who describes it in a `Layout`.
"""

import io
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

from circuits.errors import CircuitsError, one_line, require
from circuits.probe.tasks.files import cells, sources, tables
from circuits.probe.tasks.files.sources import Source

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
SUFFIXES = (*tables.SUFFIXES, *JSON_SUFFIXES, ".parquet")
_STARTS_AS_JSON = re.compile(r'\s*(\[\s*[{\[\]"]|\{\s*")')
_HAS_A_JSON_LINE = re.compile(r'^\{ *"[^"\n]{1,99}" *:', re.MULTILINE)
_NO_SPACE = re.compile(r"\S")
_PARQUET_BATCH = 256


@dataclass(frozen=True)
class Record:
    """A row's cells by column name, or whatever else stood in a list; or a `problem` that kept it from being read.

    `number` is the row as a spreadsheet shows it, the line of a JSON Lines file, or the place in a list, from 1.
    `beside` is what a JSON object holds next to its list of records. In a cell `from_table`, a list may have been
    written out as text.
    """

    number: int
    value: Any = None
    problem: str | None = None
    beside: Mapping[str, Any] = field(default_factory=dict)
    from_table: bool = False


@dataclass(frozen=True)
class Layout:
    """What a reader knows of its columns."""

    # Chooses the header among a table's first lines, which may open with titles.
    find_header: Callable[[tables.Table, str], tables.Header]
    # Whether an object with these keys is itself a record, even if it holds a list of others.
    is_record: Callable[[list[str]], bool]
    max_mb: int  # Of the whole file; if `streamed`, of one line or one JSON document.
    streamed: bool = False
    numbers_as_text: bool = False  # As a table would give them.


def read(given: Any, layout: Layout) -> Iterator[Record]:
    """Yields the records of a path (also as a string), an open file, a DataFrame, a dict or any iterable."""
    if isinstance(given, str) or sources.is_file(given):
        with sources.opened(given) as source:
            yield from of_source(source, layout)
    elif is_frame(given):
        yield from _of_frame(given if hasattr(given, "itertuples") else given.to_pandas(), layout)
    else:
        require(
            isinstance(given, Iterable) and not isinstance(given, bytes),
            f"expected a file, a DataFrame or a list, not a {type(given).__name__}",
        )
        yield from _of_document(given, layout)


def is_frame(given: Any) -> bool:
    """Whether it is a table of pandas, Polars or Arrow."""
    return hasattr(given, "columns") and (hasattr(given, "itertuples") or hasattr(given, "to_pandas"))


def of_source(source: Source, layout: Layout) -> Iterator[Record]:
    """The format is the suffix's. Where that names none, the file's opening shows whether it is JSON or a table."""
    if not layout.streamed:
        _require_within_limit(source.size or 0, source.name, layout)
    if source.is_parquet:
        return _of_parquet(source, layout)
    opening = source.opening.decode("utf-8-sig", errors="ignore")
    is_json = source.suffix in JSON_SUFFIXES or _STARTS_AS_JSON.match(opening)
    if is_json or (source.suffix not in tables.SUFFIXES and _HAS_A_JSON_LINE.search(opening)):
        return _of_json(_lines(source, layout), source.name, layout)
    return _of_table(_lines(source, layout), source.name, layout)


def _require_within_limit(size: int, name: str, layout: Layout) -> None:
    require(size <= layout.max_mb * 10**6, f"{name} is larger than the limit of {layout.max_mb:,} MB")


def _lines(source: Source, layout: Layout) -> Iterator[str]:
    size = 0
    for line in source.parts(layout.max_mb * 10**6 + 1, lines=True):
        size = len(line) if layout.streamed else size + len(line)
        _require_within_limit(size, f"a line of {source.name}" if layout.streamed else source.name, layout)
        yield line.removeprefix("\ufeff")  # Files that were joined each bring their byte order mark.


def _of_table(lines: Iterator[str], name: str, layout: Layout) -> Iterator[Record]:
    table = tables.Table(lines)
    if table.is_empty:
        return
    header = layout.find_header(table, name)
    names = _distinct(header.names)
    for row in table.rows(header):
        yield Record(row.number, dict(zip(names, row.cells, strict=False)), row.problem, from_table=True)


def _distinct(names: Iterable[Any]) -> list[str]:
    """A name that comes twice gains a space, so that both columns stay. Readers ignore it, and see the clash."""
    found: dict[str, None] = {}
    for name in map(str, names):
        while name in found:
            name += " "
        found[name] = None
    return list(found)


def _of_frame(frame: Any, layout: Layout) -> Iterator[Record]:
    import pandas as pd

    names = _distinct(frame.columns)
    for number, values in enumerate(frame.itertuples(index=False, name=None), 1):
        values = [None if value is pd.NA or value is pd.NaT else _plain(value, layout) for value in values]
        if any(value is not None for value in values):
            yield Record(number, dict(zip(names, values, strict=True)), from_table=True)


def _of_parquet(source: Source, layout: Layout) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    file = source.seekable
    if file is None:  # Its index is at its end, so one from a pipe or an archive is held whole.
        file = io.BytesIO(source.stream.read(layout.max_mb * 10**6 + 1))
        _require_within_limit(file.getbuffer().nbytes, source.name, layout)
    number = size = 0
    try:
        for batch in pyarrow.parquet.ParquetFile(file).iter_batches(_PARQUET_BATCH):
            size += 0 if layout.streamed else batch.nbytes
            _require_within_limit(size, f"{source.name}, unpacked,", layout)
            for row in batch.to_pylist():
                number += 1
                yield Record(number, _plain(row, layout))
    except (pyarrow.ArrowInvalid, pyarrow.ArrowNotImplementedError) as error:
        raise CircuitsError(f"{source.name} is no whole Parquet file: {one_line(error)}") from error


def _plain(value: Any, layout: Layout) -> Any:
    """A cell of a DataFrame or a Parquet file, as JSON would give it."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return [_plain(item, layout) for item in value]
    if isinstance(value, dict):
        return {key: _plain(item, layout) for key, item in value.items()}
    if isinstance(value, float) and math.isnan(value):
        return None
    if isinstance(value, float) and value.is_integer():  # A gap in a column of whole numbers has made them floats.
        value = int(value)
    return str(value) if layout.numbers_as_text and type(value) in (int, float) else value


def _of_json(lines: Iterator[str], name: str, layout: Layout) -> Iterator[Record]:
    decoder = json.JSONDecoder()
    if layout.numbers_as_text:
        decoder = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)
    filled = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    opening = list(islice(filled, 3))
    if not opening:
        return
    if _is_json_lines([line for _, line in opening]):
        for number, line in chain(opening, filled):
            try:
                yield Record(number, decoder.decode(line))
            except (ValueError, RecursionError):
                yield Record(number, problem="not valid JSON (each line must hold one whole object)")
        return
    text, last = io.StringIO(), 0
    for number, line in chain(opening, filled):
        _require_within_limit(text.tell() + len(line), name, layout)
        text.write("\n" * (number - last - 1) + line)  # So that an error names the right line.
        last = number
    documents = _documents(text.getvalue(), name, decoder)
    yield from _of_document(documents[0] if len(documents) == 1 else documents, layout)


def _is_json_lines(lines: list[str]) -> bool:
    """Whether these first lines are whole values, allowing for a title or one that is damaged."""

    def is_whole(line: str) -> bool:
        with suppress(ValueError, RecursionError):
            json.loads(line, parse_int=str)
            return True
        return False

    if len(lines) < 2:
        return False
    opens_a_document = lines[0].rstrip().endswith(("[", "{", ",", ":")) and lines[0].lstrip().startswith(("[", "{"))
    later_object = any(line.startswith("{") and is_whole(line) for line in lines[1:])
    return is_whole(lines[0]) or (later_object and not opens_a_document)


def _documents(text: str, name: str, decoder: json.JSONDecoder) -> list[Any]:
    """The JSON values of a text: usually one, but tools such as jq write several, each over many lines."""
    found = []
    position = 0
    try:
        while start := _NO_SPACE.search(text, position):
            value, position = decoder.raw_decode(text, start.start())
            found.append(value)
    except RecursionError as error:
        raise CircuitsError(f"{name} is not valid JSON here: it is nested too deeply") from error
    except ValueError as error:
        raise CircuitsError(f"{name} is not valid JSON: {one_line(error)}") from error
    return found


def _of_document(content: Any, layout: Layout) -> Iterator[Record]:
    """The records of a list, of an object of columns, or of an object's one list of records; else the one value."""
    rows, beside = [content], {}
    if isinstance(content, Mapping):
        tables_inside = [key for key, value in content.items() if _is_list_of_records(value)]
        if len(tables_inside) > 1:  # The others may list authors, say.
            tables_inside = [key for key in tables_inside if layout.is_record(list(map(str, content[key][0])))]
        if len(tables_inside) == 1 and not layout.is_record(list(map(str, content))):
            rows = content[tables_inside[0]]
            beside = {key: value for key, value in content.items() if key != tables_inside[0]}
        elif content.keys() >= {"columns", "data"} and isinstance(content["data"], list):  # Pandas' "split".
            rows = [dict(zip(content["columns"], row, strict=False)) for row in content["data"]]
        else:
            rows = _rows_of_columns(content) or rows
    elif cells.is_conversation(content) and not layout.is_record(list(map(str, content[0]))):
        rows = [content]
    elif isinstance(content, Iterable) and not isinstance(content, str):
        rows = content  # type: ignore[assignment]
    return (Record(number, row, beside=beside) for number, row in enumerate(rows, 1))


def _is_list_of_records(value: Any) -> bool:
    is_filled_list = isinstance(value, list | tuple) and bool(value)
    return is_filled_list and isinstance(value[0], Mapping) and not cells.is_conversation(value)


def _rows_of_columns(content: Mapping[Any, Any]) -> list[Any]:
    """The rows of a table as pandas writes it by columns or by index. There are none if the object is no such table."""

    def is_numbered(value: Any) -> bool:
        return isinstance(value, Mapping) and bool(value) and all(str(key).isdigit() for key in value)

    if is_numbered(content) and all(isinstance(row, Mapping) for row in content.values()):
        return list(content.values())
    columns = [list(column.values()) if is_numbered(column) else column for column in content.values()]
    if not all(isinstance(column, list | tuple) and not cells.is_conversation(column) for column in columns):
        return []
    if len({len(column) for column in columns}) != 1:
        return []
    return [dict(zip(content, row, strict=True)) for row in zip(*columns, strict=True)]
