"""Reads a user's data as numbered records, from a path, an open file, a pipe, a DataFrame or a list.

A record is one row of a table, one line of a JSON Lines file or one item of a list, and usually a dict from column
names to cells. Tasks, texts, word pairs and circuits are all read through `read`. It knows the formats: CSV-like
tables, JSON, JSON Lines and Parquet. Only the caller knows which columns to expect, and says so in a `Layout`.
A `Source` is an open file or pipe, already decompressed, whose start can be looked at without consuming it.
"""

import io
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

from circuits.errors import CircuitsError, one_line, require
from circuits.probe.tasks.files import json_rows, sources, tables
from circuits.probe.tasks.files.cells import NumberText
from circuits.probe.tasks.files.sources import Source

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
SUFFIXES = (*tables.SUFFIXES, *_JSON_SUFFIXES, ".parquet")
_STARTS_AS_JSON = re.compile(r'\s*(\[\s*[{\[\]"]|\{\s*")')  # Such as `[{`, `["` or `{"`.
_LINE_STARTS_AS_OBJECT = re.compile(r'^\{ *"[^"\n]{1,99}" *:', re.MULTILINE)  # Such as `{"text":`.
_LINES_TO_TELL_JSON_LINES = 3  # More than one, since the first may be a title or damaged.
_PARQUET_BATCH_ROWS = 256  # Few, so that little is unpacked past the rows that are needed.


@dataclass(frozen=True)
class Record:
    """One row of a user's data.

    Attributes:
        number: From 1. It is the row as a spreadsheet shows it, the line of a JSON Lines file, or the place in a list.
        value: The row's cells by column name, or whatever else stood in a list.
        problem: Why the row could not be read. Its value is then to be ignored. None for a readable row.
        metadata: The other entries of a JSON object that wraps its rows: {"name": "ioi"} for
            {"name": "ioi", "prompts": [...]}.
        from_table: Whether the row is of a CSV-like file or a DataFrame, where a list may have been written as text.
    """

    number: int
    value: Any = None
    problem: str | None = None
    metadata: Mapping[str, Any] = field(default_factory=dict)
    from_table: bool = False


@dataclass(frozen=True)
class Layout:
    """What a caller expects of its data.

    Attributes:
        find_header: Given a CSV-like table and its file's name, chooses the header among the first lines, which may
            start with titles.
        is_record: Tells whether an object with these keys is itself a record, even if it holds a list of objects.
        max_mb: The limit on the whole file. If `streamed`, it is the limit on one line or one JSON document.
        streamed: Whether the caller takes records one at a time, so that the file may have any size.
        numbers_as_text: Whether numbers in JSON, Parquet and DataFrames become strings, as they are in a CSV file.
        is_one_record: Tells whether a whole list or object is a single record, though it could be a list of rows or an
            object of columns.
    """

    find_header: Callable[[tables.Table, str], tables.Header]
    is_record: Callable[[list[str]], bool]
    max_mb: int
    streamed: bool = False
    numbers_as_text: bool = False
    is_one_record: Callable[[Any], bool] = lambda _document: False

    @property
    def max_size(self) -> int:
        """The limit in bytes. For decoded text it counts characters."""
        return self.max_mb * 10**6


def read(data: Any, layout: Layout) -> Iterator[Record]:
    """Yield the records of a path (also as a string), an open file, a DataFrame, a dict or any iterable."""
    if isinstance(data, str) or sources.is_file(data):
        with sources.open_source(data) as source:
            yield from read_source(source, layout)
    elif is_frame(data):
        frame = data if hasattr(data, "itertuples") else data.to_pandas()
        yield from _read_frame(frame, layout)
    else:
        require(
            isinstance(data, Iterable) and not isinstance(data, bytes),
            f"expected a file, a DataFrame or a list, not a {type(data).__name__}",
        )
        yield from _read_document(data, layout)


def is_frame(data: Any) -> bool:
    """Tell whether `data` is a table of pandas, Polars or Arrow."""
    return hasattr(data, "columns") and (hasattr(data, "itertuples") or hasattr(data, "to_pandas"))


def read_source(source: Source, layout: Layout) -> Iterator[Record]:
    """Return the records of an open file, which may be Parquet, JSON or a CSV-like table."""
    if not layout.streamed and source.size is not None:
        _require_within_limit(source.size, source.name, layout)
    if source.is_parquet:
        return _read_parquet(source, layout)
    if _is_json(source):
        return _read_json(_read_lines(source, layout), source.name, layout)
    return _read_table(_read_lines(source, layout), source.name, layout)


def _is_json(source: Source) -> bool:
    """Tell whether a text file is JSON or JSON Lines, and so no CSV-like table.

    It is JSON if its suffix says so, or if it starts as JSON does. Unless it is named .csv or .tsv, it is JSON also if
    one of its early lines starts an object, since a title may stand above that.
    """
    if source.suffix in _JSON_SUFFIXES or _STARTS_AS_JSON.match(source.first_text):
        return True
    return source.suffix not in tables.SUFFIXES and bool(_LINE_STARTS_AS_OBJECT.search(source.first_text))


def _require_within_limit(size: int, what: str, layout: Layout) -> None:
    if size > layout.max_size:
        raise CircuitsError(f"{what} is larger than the limit of {layout.max_mb:,} MB")


def _read_lines(source: Source, layout: Layout) -> Iterator[str]:
    """Yield a file's lines, and check the limit on the way, since a pipe or a compressed file has no known size."""
    n_characters = 0
    for line in source.read_lines(layout.max_size + 1):
        if layout.streamed:
            _require_within_limit(len(line), f"a line of {source.name}", layout)
        else:
            n_characters += len(line)
            _require_within_limit(n_characters, source.name, layout)
        yield line.removeprefix("\ufeff")  # Concatenated files each bring their byte order mark.


def _read_table(lines: Iterator[str], file_name: str, layout: Layout) -> Iterator[Record]:
    table = tables.Table(lines)
    if table.is_empty:
        return
    header = layout.find_header(table, file_name)
    names = _make_distinct(header.names)
    for row in table.rows(header):
        yield Record(row.number, dict(zip(names, row.cells, strict=False)), row.problem, from_table=True)


def _make_distinct(names: Iterable[Any]) -> list[str]:
    """Append spaces to a column name that comes again, so that both columns fit in one dict.

    Callers ignore spaces when they compare names, so they still see that the column is named twice.
    """
    distinct: dict[str, None] = {}  # A set that keeps its order.
    for name in map(str, names):
        while name in distinct:
            name += " "
        distinct[name] = None
    return list(distinct)


def _read_frame(frame: Any, layout: Layout) -> Iterator[Record]:
    """Yield the rows of a pandas DataFrame, except those in which every cell is missing."""
    import pandas as pd

    names = _make_distinct(frame.columns)
    for number, row in enumerate(frame.itertuples(index=False, name=None), start=1):
        values = [None if cell is pd.NA or cell is pd.NaT else _as_json_value(cell, layout) for cell in row]
        if any(value is not None for value in values):
            yield Record(number, dict(zip(names, values, strict=True)), from_table=True)


def _read_parquet(source: Source, layout: Layout) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    file = source.seekable_file
    if file is None:  # Parquet's index is at its end, so a pipe or a compressed file must be read into memory.
        file = io.BytesIO(source.stream.read(layout.max_size + 1))
        _require_within_limit(file.getbuffer().nbytes, source.name, layout)
    number = 0
    unpacked_bytes = 0
    try:
        for batch in pyarrow.parquet.ParquetFile(file).iter_batches(_PARQUET_BATCH_ROWS):
            if not layout.streamed:
                unpacked_bytes += batch.nbytes
                _require_within_limit(unpacked_bytes, f"{source.name}, unpacked,", layout)
            for row in batch.to_pylist():
                number += 1
                yield Record(number, _as_json_value(row, layout))
    except (pyarrow.ArrowInvalid, pyarrow.ArrowNotImplementedError) as error:
        raise CircuitsError(f"{source.name} is no whole Parquet file: {one_line(error)}") from error


def _as_json_value(value: Any, layout: Layout) -> Any:
    """Convert a cell of a DataFrame or a Parquet file to what the same cell would be in a JSON file."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        if all(type(item) is float and not math.isnan(item) for item in value):  # No gap made floats of these.
            return [NumberText(item) if layout.numbers_as_text else item for item in value]
        return [_as_json_value(item, layout) for item in value]
    if isinstance(value, dict):
        return {key: _as_json_value(item, layout) for key, item in value.items()}
    if isinstance(value, float) and math.isnan(value):
        return None
    if isinstance(value, float) and value.is_integer():  # Pandas makes floats of a column of integers with a gap.
        value = int(value)
    if layout.numbers_as_text and type(value) in (int, float):
        return NumberText(value)
    return value


def _read_json(lines: Iterator[str], file_name: str, layout: Layout) -> Iterator[Record]:
    """Yield the records of JSON Lines or of a JSON document. The first lines tell which it is, not the suffix."""
    if layout.numbers_as_text:
        decoder = json.JSONDecoder(parse_int=NumberText, parse_float=NumberText, parse_constant=lambda _: None)
    else:
        decoder = json.JSONDecoder()
    non_blank_lines = ((number, line) for number, line in enumerate(lines, start=1) if line.strip())
    first_lines = list(islice(non_blank_lines, _LINES_TO_TELL_JSON_LINES))
    if not first_lines:
        return
    numbered_lines = chain(first_lines, non_blank_lines)

    if json_rows.is_json_lines([line for _, line in first_lines]):
        for number, line in numbered_lines:
            try:
                yield Record(number, decoder.decode(line))
            except (ValueError, RecursionError):
                yield Record(number, problem="not valid JSON (each line must hold one whole object)")
    else:
        documents = json_rows.parse_documents(_join_lines(numbered_lines, file_name, layout), file_name, decoder)
        yield from _read_document(documents[0] if len(documents) == 1 else documents, layout)


def _join_lines(numbered_lines: Iterable[tuple[int, str]], file_name: str, layout: Layout) -> str:
    """Join lines into one text. Blank lines are put back between them, so that a syntax error names the right line."""
    text = io.StringIO()
    previous_number = 0
    for number, line in numbered_lines:
        _require_within_limit(text.tell() + len(line), file_name, layout)
        n_blank_lines = number - previous_number - 1
        text.write("\n" * n_blank_lines + line)
        previous_number = number
    return text.getvalue()


def _read_document(document: Any, layout: Layout) -> Iterator[Record]:
    """Yield the records of a parsed JSON document, or of a dict or an iterable that was given from Python."""
    if layout.is_one_record(document):
        yield Record(1, document)
        return
    # The rows may be a list, a list wrapped in an object, or a table as pandas writes it, such as {"a": [1, 2]}.
    rows, metadata = json_rows.find_rows(document, layout.is_record)
    for number, row in enumerate(rows, start=1):
        yield Record(number, row, metadata=metadata)
