"""Parses a user's JSON, and finds the rows in it, whichever of the usual shapes it has.

`is_json_lines` tells JSON Lines from a document that spans many lines. `find_rows` takes a parsed document, or the same
lists and dicts given from Python.
"""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from circuits.errors import CircuitsError, one_line
from circuits.probe.tasks.files import cells

_NOT_SPACE = re.compile(r"\S")


def is_json_lines(first_lines: list[str]) -> bool:
    """Tell from a file's first non-blank lines whether each of its lines is a JSON value of its own.

    That is so if the first of several lines is a complete value. The first line may also be a title, or damaged: then
    a later one must be a complete object, and the first must not open a longer document, as `{"rows": [` does.
    """
    if len(first_lines) < 2:
        return False
    first_line = first_lines[0]
    if _is_complete_value(first_line):
        return True
    if first_line.lstrip().startswith(("[", "{")) and first_line.rstrip().endswith(("[", "{", ",", ":")):
        return False
    return any(line.startswith("{") and _is_complete_value(line) for line in first_lines[1:])


def _is_complete_value(line: str) -> bool:
    try:
        json.loads(line, parse_int=str)  # Python refuses to convert integers of thousands of digits.
    except (ValueError, RecursionError):
        return False
    return True


def parse_documents(text: str, file_name: str, decoder: json.JSONDecoder) -> list[Any]:
    """Return the JSON values in a text. There is usually one, but tools such as jq write several in a row."""
    documents = []
    position = 0
    try:
        while next_value := _NOT_SPACE.search(text, position):
            document, position = decoder.raw_decode(text, next_value.start())
            documents.append(document)
    except RecursionError as error:
        raise CircuitsError(f"{file_name} is not valid JSON here: it is nested too deeply") from error
    except ValueError as error:
        raise CircuitsError(f"{file_name} is not valid JSON: {one_line(error)}") from error
    return documents


def find_rows(document: Any, is_record: Callable[[list[str]], bool]) -> tuple[Iterable[Any], dict[Any, Any]]:
    """Return the rows of a document, and the entries that stand next to them if they are wrapped in an object.

    A list or any other iterable is its own rows, and is not consumed here. A list of chat messages is one row, unless
    the messages are themselves the rows that the caller looks for. A string or a number is one row too.

    `is_record` tells whether an object with these keys is one of the rows that the caller looks for.
    """
    if isinstance(document, Mapping):
        # An object may wrap its rows, as {"name": "ioi", "prompts": [{...}, {...}]} does.
        list_keys = [key for key, value in document.items() if _is_list_of_objects(value)]
        if len(list_keys) > 1:  # Keep the lists of rows, and drop others, such as a list of authors.
            list_keys = [key for key in list_keys if is_record(_keys(document[key][0]))]
        if len(list_keys) == 1 and not is_record(_keys(document)):
            metadata = dict(document)
            rows = metadata.pop(list_keys[0])
            return rows, metadata
        return _rows_of_object(document), {}
    if cells.is_conversation(document) and not is_record(_keys(document[0])):
        return [document], {}
    if isinstance(document, Iterable) and not isinstance(document, str):
        return document, {}
    return [document], {}


def _keys(json_object: Mapping[Any, Any]) -> list[str]:
    return [str(key) for key in json_object]


def _is_list_of_objects(value: Any) -> bool:
    """Tell whether a value is a list that starts with an object and is no conversation."""
    if not isinstance(value, list | tuple) or not value:
        return False
    return isinstance(value[0], Mapping) and not cells.is_conversation(value)


def _rows_of_object(document: Mapping[Any, Any]) -> list[Any]:
    """Return the rows of an object in one of the shapes in which pandas writes a table, or else the object as one row.

    These shapes all give the rows {"a": 1} and {"a": 2}:

        "split"    {"columns": ["a"], "data": [[1], [2]]}
        "index"    {"0": {"a": 1}, "1": {"a": 2}}
        "columns"  {"a": {"0": 1, "1": 2}}
        "list"     {"a": [1, 2]}
    """
    if "columns" in document and isinstance(document.get("data"), list):
        return [dict(zip(document["columns"], row, strict=False)) for row in document["data"]]
    if _has_numbers_as_keys(document) and all(isinstance(row, Mapping) for row in document.values()):
        return list(document.values())

    columns = []
    for value in document.values():
        column = list(value.values()) if _has_numbers_as_keys(value) else value
        if not isinstance(column, list | tuple) or cells.is_conversation(column):
            return [document]
        columns.append(column)
    lengths = {len(column) for column in columns}
    if len(lengths) != 1 or 0 in lengths:
        return [document]
    return [dict(zip(document, row, strict=True)) for row in zip(*columns, strict=True)]


def _has_numbers_as_keys(value: Any) -> bool:
    return isinstance(value, Mapping) and bool(value) and all(str(key).isdigit() for key in value)
