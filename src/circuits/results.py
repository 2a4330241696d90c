"""The base class of all results, which gives each its JSON, its table, its figures and a readable repr.

An analysis returns a frozen dataclass that derives from `Result`. Its `provenance` field records how it was made: the
model, the options and the versions of the libraries.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import fields, is_dataclass
from functools import cache, singledispatch
from importlib.metadata import version
from typing import TYPE_CHECKING, Any, ClassVar
from weakref import WeakKeyDictionary

import numpy as np

from circuits.errors import CircuitsError, one_line

if TYPE_CHECKING:
    import pandas as pd
    from plotly.graph_objects import Figure

FORMAT = "induction-circuits/result"  # The "format" in a result's JSON.
VERSION = 1  # The version of that format (see docs/formats.md).

# The file that each loaded result came from. It is kept here because results are frozen, and it is not part of them.
_LOADED_FROM: WeakKeyDictionary[Result, str] = WeakKeyDictionary()


def versions(packages: Iterable[str] = ("torch", "transformer-lens", "transformers")) -> dict[str, str]:
    """Return the installed version of this package and of each of `packages`, for a result's provenance."""
    return {package: _version(package) for package in ("induction-circuits", *packages)}


@cache
def _version(package: str) -> str:
    """Read a version from the disk once: a package that is upgraded later is still not the one that is running."""
    return version(package)


class Result:
    """The numbers that an analysis measured, and how it measured them. A result never holds the model.

    A subclass is a `@dataclass(frozen=True, eq=False, repr=False)` that defines `_rows` and `_summary`. `eq=False`
    keeps it hashable though it holds arrays and dicts, and `repr=False` keeps the summary as its repr. If its JSON is
    not simply its public fields, it also overrides some of the four JSON methods below.
    """

    _COLUMNS_IF_EMPTY: ClassVar[tuple[str, ...]] = ()  # The columns that the table has even when it has no rows.

    def to_dict(self) -> dict[str, Any]:
        """Return the result as plain dicts, lists, strings and numbers: what a command prints with `--json`.

        Returns:
            A dict with the keys "format", "version" and "result" (the name of the class), and then the result's own.
            `load_result` reads a JSON file of it.

        Caveats:
            NaN and infinity become None, as strict JSON requires. Bulky parts, such as a text study's table of tokens,
            are left out: `save_result` writes those too.

        Example:
            >>> import circuits
            >>> content = circuits.score_heads(circuits.load("toy")).to_dict()
            >>> content["result"], content["heads"][1]["label"]
            ('HeadScores', 'induction')
        """
        header = {"format": FORMAT, "version": VERSION, "result": type(self).__name__}
        return to_json_value({**header, **self._json_fields(), **self._top_level_json_fields()})

    def to_frame(self) -> pd.DataFrame:
        """Return the result's main table.

        Returns:
            A new pandas DataFrame with a row for each thing that was measured, such as a head, an edge or a check.

        Caveats:
            The table has neither the result's notes, which may warn about its numbers, nor its provenance.

        Example:
            >>> import circuits
            >>> circuits.score_heads(circuits.load("toy")).to_frame()["label"].tolist()
            ['previous_token', 'induction']
        """
        with self._reporting_file_damage():
            return _make_frame(self._rows(), self._COLUMNS_IF_EMPTY)

    def plot(self, kind: str | None = None) -> Figure:
        """Draw one of the result's figures.

        Args:
            kind: Which figure, where the result has several. The default is its main one. The error for an unknown
                name lists the names.

        Returns:
            A plotly figure.

        Caveats:
            Outside a notebook nothing is shown until you call the figure's `show` or `write_html`. A figure names a
            model by the last part of its path only.

        Example:
            >>> import circuits
            >>> figure = circuits.score_heads(circuits.load("toy")).plot()
            >>> type(figure).__name__
            'Figure'
        """
        with self._reporting_file_damage():
            return draw(self, kind)

    def __repr__(self) -> str:
        return self._summary()

    # What a subclass defines, or may override.

    def _summary(self) -> str:
        """Return a few lines of text about the result, which are its repr."""
        raise NotImplementedError

    def _rows(self) -> list[dict[str, Any]]:
        """Return the rows of `to_frame`."""
        raise NotImplementedError

    # The four JSON methods. A result with the fields `mean`, `_labels` and a large `_table` would return:
    #
    #   _json_fields            {"mean": self.mean}         always written
    #   _top_level_json_fields  {"labels": self._labels}    added by `to_dict`, and so by `save_result`
    #   _bulky_json_fields      {"table": self._table}      added by `save_result` alone
    #   _fields_from_json       {"_labels": content["labels"], "_table": content.get("table")}

    def _json_fields(self) -> dict[str, Any]:
        """Return what the result's JSON always has, even inside another result's: by default, its public fields."""
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def _top_level_json_fields(self) -> dict[str, Any]:
        """Return further keys that loading needs. They are left out when the result is inside another result."""
        return {}

    def _bulky_json_fields(self) -> dict[str, Any]:
        """Return further keys that are too bulky to print, and that only `save_result` writes."""
        return {}

    @classmethod
    def _fields_from_json(cls, content: dict[str, Any]) -> dict[str, Any]:
        """Return, by field name, the JSON of each field that the loaded `content` has under another key or shape."""
        return {}

    # For results that were loaded from a file.

    def _record_source_file(self, path: str) -> None:
        """Record the file that this result, and the results inside it, were loaded from."""
        _LOADED_FROM[self] = path
        for value in vars(self).values():
            if isinstance(value, Result):
                value._record_source_file(path)

    @property
    def _source_file(self) -> str | None:
        """The file that the result was loaded from, or None if it was computed in this process."""
        return _LOADED_FROM.get(self)

    def _reporting_file_damage(self) -> AbstractContextManager[None]:
        """Return a context in which a missing or malformed value is reported as damage to the result's file.

        A loaded result may lack a key that only its table or one figure needs. In a result that was just computed, a
        missing key is a bug, so there the context lets every error pass unchanged.
        """
        if self._source_file:
            return reporting_damage(self._source_file)
        return nullcontext()


def draw(subject: object, kind: str | None = None) -> Figure:
    """Draw a result, or a group of results for which a figure is registered."""
    # Imported here: the plots import the results, and a result that is never drawn should not load plotly.
    from circuits.plots.registry import figure

    return figure(subject, kind)


@contextmanager
def reporting_damage(path: str) -> Iterator[None]:
    """Turn the errors that a missing or malformed value causes into a one-line error about the file `path`."""
    try:
        yield
    except CircuitsError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError) as error:
        cause = f"it lacks {error}" if type(error) is KeyError else one_line(error)
        raise CircuitsError(f"the result in {path} is damaged: {cause}") from error


def escape_invalid_utf8(value: Any) -> Any:
    """Escape what is not valid UTF-8 in a string, and return any other value as it is.

    A file's name can hold such bytes, and pandas refuses them.
    """
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    return value


def _make_frame(rows: list[dict[str, Any]], columns_if_empty: tuple[str, ...]) -> pd.DataFrame:
    import pandas as pd

    if not rows:
        return pd.DataFrame([], columns=columns_if_empty)
    return pd.DataFrame([{column: escape_invalid_utf8(cell) for column, cell in row.items()} for row in rows])


def null_to_nan(value: Any, nullable: Collection[str] = ()) -> Any:
    """Turn each None in nested lists and dicts back into NaN, except under the keys in `nullable`."""
    if value is None:
        return math.nan
    if isinstance(value, list):
        return [null_to_nan(item, nullable) for item in value]
    if isinstance(value, dict):
        return {key: item if key in nullable else null_to_nan(item, nullable) for key, item in value.items()}
    return value


@singledispatch
def to_json_value(value: Any) -> Any:
    """Convert a value to the lists, dicts and numbers of strict JSON, in which NaN and infinity become None."""
    if is_dataclass(value):
        return {field.name: to_json_value(getattr(value, field.name)) for field in fields(value)}
    return value


to_json_value.register(Result, lambda result: to_json_value(result._json_fields()))
to_json_value.register(np.ndarray | np.generic, lambda array: to_json_value(array.tolist()))
to_json_value.register(Mapping, lambda mapping: {str(key): to_json_value(item) for key, item in mapping.items()})
to_json_value.register(list | tuple, lambda items: [to_json_value(item) for item in items])
to_json_value.register(float, lambda number: float(number) if math.isfinite(number) else None)
