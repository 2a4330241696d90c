"""Splits CSV-like text into a header and rows, as people save or type it.

The separator may be a comma, a tab, a semicolon or "|". Titles may stand above the header, rows may be empty, and the
header may come again where files were joined. So a table is read in three steps:

1. `Table.possible_headers` offers each of the first lines, split by each separator, as a possible header.
2. The caller, who knows which column names to expect, chooses one.
3. `Table.rows` reads the lines below it, with that header's separator.
"""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import NamedTuple

SUFFIXES = (".csv", ".tsv")
SEPARATORS = ",\t;|"
NO_SEPARATOR = "\0"  # No line holds this character. It is for a table of one column, in which a comma is text.
MAX_CELL_CHARACTERS = 10**8  # A cell may hold a whole book, which is far above the csv module's default limit.
_HEADER_SEARCH_LINES = 100  # The header must be among so many lines at the start.
_MAX_HEADER_CHARACTERS = 20_000  # Only so much of a line is split when it is tried as the header.
# Spreadsheets quote the cells that need it. Scripts and editors often write cells as they are, if no comma forces them
# to quote. So in a table with one of these separators, a quotation mark may be ordinary text.
_OFTEN_UNQUOTED = ("\t", " ", NO_SEPARATOR)
_QUOTING_SAMPLE_LINES = 200_000  # At most so many lines are held in memory to see whether cells are quoted.
_QUOTING_SAMPLE_CHARACTERS = 20 * 10**6  # And at most so many characters, for files with long lines.


@dataclass(frozen=True)
class Header:
    """A line that may be a table's header, split by one separator."""

    line_index: int  # From 0.
    separator: str
    names: list[str]
    space_after_separator: bool  # As in "a, b". Spaces at the start of a cell are then dropped in every row.


class Row(NamedTuple):
    """A row below the header. It has a cell for each column, or else no cells and a `problem`."""

    number: int  # As a spreadsheet shows it, from 1.
    cells: list[str]
    problem: str | None = None


class Table:
    """The lines of a CSV-like file. The first ones can be looked at many times, and the rows can be read once."""

    def __init__(self, lines: Iterable[str]) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
        self._later_lines = iter(lines)
        self._first_lines = list(islice(self._later_lines, _HEADER_SEARCH_LINES))

    @property
    def is_empty(self) -> bool:
        return len(self._first_lines) < _HEADER_SEARCH_LINES and not "".join(self._first_lines).strip()

    def possible_headers(self, separators: str = SEPARATORS) -> Iterator[Header]:
        """Yield every possible header: each of the first lines, split by each separator in turn."""
        for line_index, line in enumerate(self._first_lines):
            if not line.strip(f"{SEPARATORS} \n"):  # An empty row, which a spreadsheet saves as ",,,".
                continue
            for separator in separators:
                space_after_separator = f"{separator} " in line or separator == " "
                yield Header(line_index, separator, split_line(line, separator), space_after_separator)

    def rows(self, header: Header) -> Iterator[Row]:
        """Yield the rows below the header, except empty ones and repeats of the header.

        A row with too few cells is filled up with empty ones. Columns after the header's last name must be empty.
        """
        lines: Iterator[str] = chain(self._first_lines[header.line_index + 1 :], self._later_lines)
        quotes_are_text = False
        if header.separator in _OFTEN_UNQUOTED:
            sample, is_complete = _take_sample(lines)
            quotes_are_text = not _has_valid_quoting(sample, header, is_complete=is_complete)
            lines = chain(sample, lines)

        width = max(index for index, name in enumerate(header.names) if name.strip()) + 1
        header_cells = _normalised(header.names[:width])
        split_rows = _split_rows(lines, header, quotes_are_text=quotes_are_text)
        for number, cells in enumerate(split_rows, start=header.line_index + 2):  # The header's is index + 1.
            if cells is None:
                yield Row(number, [], "a stray quotation mark")
            elif "".join(cells[width:]).strip():
                yield Row(number, [], f"more cells than the header (quote a cell that holds {header.separator!r})")
            elif not _is_blank_or_a_rule(cells) and _normalised(cells[:width]) != header_cells:
                missing_cells = [""] * (width - len(cells))
                yield Row(number, cells[:width] + missing_cells)


def non_blank(cells: Iterable[str]) -> list[str]:
    """Return the cells that hold more than white space, stripped."""
    return [cell.strip() for cell in cells if cell.strip()]


def are_column_names(cells: list[str], name_pattern: str) -> bool:
    """Tell whether a line has at least two cells that are not blank, and all of those match the pattern."""
    names = non_blank(cells)
    return len(names) > 1 and all(re.fullmatch(name_pattern, name) for name in names)


def split_leniently(lines: Iterable[str], separator: str) -> Iterator[list[str]]:
    """Split lines into rows of cells, and tolerate stray quotation marks. It is for text that may be no table."""
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def split_line(line: str, separator: str) -> list[str]:
    """Split one line, which may be a header, into cells."""
    start = line[:_MAX_HEADER_CHARACTERS].rstrip("\n")
    return next(split_leniently([start], separator), [])


def _split_strictly(lines: Iterable[str], header: Header, *, quotes_are_text: bool) -> Iterator[list[str]]:
    """Split lines into rows of cells, and raise `csv.Error` at a stray quotation mark."""
    return csv.reader(
        lines,
        delimiter=header.separator,
        skipinitialspace=header.space_after_separator,
        quoting=csv.QUOTE_NONE if quotes_are_text else csv.QUOTE_MINIMAL,
        strict=True,
    )


def _split_rows(lines: Iterator[str], header: Header, *, quotes_are_text: bool) -> Iterator[list[str] | None]:
    """Yield each row's cells, or None for a line with a stray quotation mark.

    A quotation mark that is never closed makes the csv module take the following lines into the same cell before it
    fails. Those lines are read again, so that only one row is lost.
    """
    lines_to_reread: deque[str] = deque()
    lines_of_row: list[str] = []

    def feed_lines() -> Iterator[str]:
        while True:
            line = lines_to_reread.popleft() if lines_to_reread else next(lines, "")
            if not line:
                return
            lines_of_row.append(line)
            yield line

    while True:
        try:
            for cells in _split_strictly(feed_lines(), header, quotes_are_text=quotes_are_text):
                lines_of_row.clear()
                yield cells
            return
        except csv.Error:
            lines_to_reread.extendleft(reversed(lines_of_row[1:]))
            lines_of_row.clear()
            yield None


def _is_blank_or_a_rule(cells: list[str]) -> bool:
    """Tell whether a row is empty, or is the line of dashes below the header of a Markdown table."""
    return all(re.fullmatch(":?-{3,}:?", cell) for cell in non_blank(cells))


def _normalised(cells: list[str]) -> list[str]:
    return [cell.strip().lower() for cell in cells]


def _take_sample(lines: Iterator[str]) -> tuple[list[str], bool]:
    """Consume the lines by which quoting is judged, and return them and whether they reach the end of the file."""
    sample = []
    n_characters = 0
    for line in lines:
        sample.append(line)
        n_characters += len(line)
        if len(sample) >= _QUOTING_SAMPLE_LINES or n_characters > _QUOTING_SAMPLE_CHARACTERS:
            return sample, False
    return sample, True


def _has_valid_quoting(sample: list[str], header: Header, *, is_complete: bool) -> bool:
    """Tell whether every quotation mark in these lines follows the rules of CSV."""
    unread_lines = iter(sample)
    try:
        for _ in _split_strictly(unread_lines, header, quotes_are_text=False):
            pass
    except csv.Error:
        # A sample that is only the start of a file may end inside a quoted cell, which is no fault of the file.
        failed_at_end = next(unread_lines, None) is None
        return failed_at_end and not is_complete
    return True
