"""Decides whether a file that is given as text is plain text, or a data set with one document in each row.

A suffix such as .csv or .jsonl settles it. A file with any other name, or a pipe, is judged by its start, so that a
table saved as "rows.txt" is not studied with its ids and separators, and an essay is not split at its commas.
"""

import io
import json
import re
from itertools import islice

from circuits.errors import require
from circuits.probe.tasks.files import records, tables, text_column, token_ids
from circuits.probe.tasks.files.cells import key
from circuits.probe.tasks.files.sources import Source

_ROWS_COMPARED = 20  # So many rows at the start must have one width, if no name shows that the file is a table.
_STARTS_AS_JSON_OBJECT = re.compile(r'(?P<in_list>\[\s*)?\{\s*"[^"\n]+"\s*:')  # Such as `{"id":` or `[{"id":`.


def has_rows(source: Source, column: str | None, *, in_folder: bool) -> bool:
    """Tell whether a file is a CSV-like table, JSON or Parquet, and so no plain text.

    `column` is the user's name for the text column, if one was given. `in_folder` says that the file was found in a
    folder, and not named by the user.
    """
    if source.suffix in records.SUFFIXES or source.is_parquet:
        return True
    start = source.first_text.lstrip()
    if _starts_as_json(start, source.suffix):
        return True
    # Whoever names a column of a pipe, or of one file without a suffix, says that it is a table.
    if column and not source.suffix and not in_folder:
        return True
    return any(_starts_as_table(start, separator, column) for separator in tables.SEPARATORS)


def is_table_of_ids(source: Source) -> bool:
    """Tell whether a .csv or .tsv file has no header and only numbers, so that each row is a document's token ids."""
    if source.suffix not in tables.SUFFIXES or not token_ids.is_written_out(source.first_text):
        return False
    first_line, *later_lines = source.first_text.strip().splitlines()
    first_cells = re.findall("[0-9]+", first_line)
    counts_columns = len(first_cells) > 1 and first_cells == [str(column) for column in range(len(first_cells))]
    require(
        not (counts_columns and later_lines),
        f"the first row of {source.name} may be the numbers of its columns: save it without a header and an index, "
        "or as JSON",
    )
    return True


def _starts_as_json(start: str, suffix: str) -> bool:
    """Tell whether a file's first line is a complete JSON object with entries, or the file opens a list of objects.

    An object that goes on past the first line counts only in a pipe or a file without a suffix.
    """
    first_line = start.partition("\n")[0].strip()
    if first_line.startswith("{"):
        try:
            if json.loads(first_line):
                return True
        except (ValueError, RecursionError):
            pass
    match = _STARTS_AS_JSON_OBJECT.match(start)
    if match is None:
        return False
    return match["in_list"] is not None or not suffix


def _starts_as_table(start: str, separator: str, column: str | None) -> bool:
    """Tell whether a file's first line is a header with this separator. The first rule that applies decides.

    1. A line of one cell is text, and so is a table in Markdown.
    2. A line that names the user's column is a header.
    3. A line whose cells are not all short names, of up to three words, is text.
    4. A line that names `text` and has no space after its separators, such as "id,text", is a header.
    5. A line that has such spaces, as prose does, and does not name the text column, such as "Hello, world", is text.
    6. What is left, such as "id,review" or "id, text", is a header if the rows below it have as many cells.
    """
    first_line = re.split("[\r\n]", start, maxsplit=1)[0]
    names = tables.split_line(first_line, separator)
    if len(names) < 2 or first_line.startswith("|"):
        return False
    # The default column is "text". `key` ignores letter case, spaces, hyphens and underscores.
    names_text_column = key(column or text_column.DEFAULT_COLUMN) in map(key, names)
    if column and names_text_column:
        return True
    if not tables.are_column_names(names, text_column.SHORT_NAME):
        return False
    space_after_separator = f"{separator} " in first_line
    if names_text_column and not space_after_separator:
        return True
    if space_after_separator and not names_text_column:
        return False
    return _rows_have_width(start, separator, len(names))


def _rows_have_width(start: str, separator: str, width: int) -> bool:
    """Tell whether there are rows below the first line, and those near the start all have `width` cells."""
    lines = io.StringIO(start, newline=None)
    non_empty_rows = (row for row in tables.split_leniently(lines, separator) if row)
    rows = list(islice(non_empty_rows, 1, _ROWS_COMPARED))
    if len(rows) > 1:
        rows.pop()  # The start of the file may end in the middle of this row.
    return bool(rows) and all(len(row) == width for row in rows)
