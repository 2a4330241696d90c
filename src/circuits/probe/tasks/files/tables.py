"""Tables as people save or type them: any usual separator, titles above the header, empty rows, files joined."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, count, islice
from typing import NamedTuple

SUFFIXES = (".csv", ".tsv")
SEPARATORS = ",\t;|"
NO_SEPARATOR = "\0"  # In a table of one column, a comma is text.
MAX_CELL = 10**8
_TITLE_LINES = 100
_HEADER_CHARACTERS = 20_000
_SAMPLE_LINES = 200_000
_SAMPLE_CHARACTERS = 20 * 10**6


@dataclass(frozen=True)
class Header:
    """A line that may be the header, read with one separator. It is `padded` if spaces follow those."""

    index: int
    separator: str
    names: list[str]
    padded: bool


class Row(NamedTuple):
    """`number` is as a spreadsheet shows it. It has a cell for each name of the header, or a `problem`."""

    number: int
    cells: list[str]
    problem: str | None = None


class Table:
    """Its reader knows the names of its columns, and so chooses among the `headers`. Rows are read once."""

    def __init__(self, lines: Iterable[str]) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL))
        self._lines = iter(lines)
        self._opening = list(islice(self._lines, _TITLE_LINES))

    @property
    def is_empty(self) -> bool:
        return len(self._opening) < _TITLE_LINES and not "".join(self._opening).strip()

    def headers(self, separators: str = SEPARATORS) -> Iterator[Header]:
        """Yields each of the first lines, split by each separator."""
        for index, line in enumerate(self._opening):
            for separator in separators if line.strip(f"{SEPARATORS} \n") else ():
                yield Header(index, separator, split(line, separator), f"{separator} " in line or separator == " ")

    def rows(self, header: Header) -> Iterator[Row]:
        """Yields the rows below the header, except empty ones and repeats of the header."""
        lines: Iterator[str] = chain(self._opening[header.index + 1 :], self._lines)
        literal = False
        # Spreadsheets quote what needs it. Scripts and editors write cells as they are, where no comma forces them to.
        if header.separator in ("\t", " ", NO_SEPARATOR):
            sample, whole = _sample(lines)
            literal, lines = not _well_quoted(sample, whole, header), chain(sample, lines)
        width = max(index for index, name in enumerate(header.names) if name.strip()) + 1
        heading = _folded(header.names[:width])
        for number, cells in zip(count(header.index + 2), _split_rows(lines, header, literal), strict=False):
            if cells is None:
                yield Row(number, [], "a stray quotation mark")
            elif "".join(cells[width:]).strip():
                yield Row(number, [], f"more cells than the header (quote a cell that holds {header.separator!r})")
            elif "".join(cells).strip() and _folded(cells[:width]) != heading:
                yield Row(number, cells[:width] + [""] * (width - len(cells)))


def _split_rows(lines: Iterator[str], header: Header, literal: bool) -> Iterator[list[str] | None]:
    """Yields each row's cells, or None for a line with a stray quote. The lines that it swallowed are read again."""
    waiting: deque[str] = deque()
    in_this_row: list[str] = []

    def next_line() -> str:
        in_this_row.append(waiting.popleft() if waiting else next(lines, ""))
        return in_this_row[-1]

    while True:
        try:
            for cells in _reader(iter(next_line, ""), header, literal):
                in_this_row.clear()
                yield cells
            return
        except csv.Error:
            waiting.extendleft(filter(None, reversed(in_this_row[1:])))
            in_this_row.clear()
            yield None


def filled(cells: Iterable[str]) -> list[str]:
    return [cell.strip() for cell in cells if cell.strip()]


def are_names(cells: list[str], pattern: str) -> bool:
    names = filled(cells)
    return len(names) > 1 and all(re.fullmatch(pattern, name) for name in names)


def split(line: str, separator: str) -> list[str]:
    line = line[:_HEADER_CHARACTERS].rstrip("\n")
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def _reader(lines: Iterable[str], header: Header, literal: bool) -> Iterator[list[str]]:
    quoting = csv.QUOTE_NONE if literal else csv.QUOTE_MINIMAL
    return csv.reader(lines, delimiter=header.separator, skipinitialspace=header.padded, quoting=quoting, strict=True)  # type: ignore[arg-type]


def _folded(cells: list[str]) -> list[str]:
    return [cell.strip().lower() for cell in cells]


def _sample(lines: Iterator[str]) -> tuple[list[str], bool]:
    """The first lines, and whether they are all."""
    sample, size = [], 0
    for line in lines:
        sample.append(line)
        size += len(line)
        if len(sample) >= _SAMPLE_LINES or size > _SAMPLE_CHARACTERS:
            return sample, False
    return sample, True


def _well_quoted(sample: list[str], whole: bool, header: Header) -> bool:
    """A part of a file may end inside a cell."""
    left = iter(sample)
    try:
        deque(_reader(left, header, literal=False), maxlen=0)
    except csv.Error:
        return not whole and next(left, None) is None
    return True
