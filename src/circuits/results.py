"""What every result shares: strict JSON, a table, a figure and a readable repr."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import fields, is_dataclass
from functools import singledispatch
from importlib.metadata import version
from typing import TYPE_CHECKING, Any, ClassVar
from weakref import WeakKeyDictionary

import numpy as np

from circuits.errors import CircuitsError, one_line

if TYPE_CHECKING:
    import pandas as pd
    from plotly.graph_objects import Figure

FORMAT, VERSION = "induction-circuits/result", 1


def versions(packages: Iterable[str] = ("torch", "transformer-lens", "transformers")) -> dict[str, str]:
    return {package: version(package) for package in ("induction-circuits", *packages)}


class Result:
    """Numbers and their provenance, never a model. Subclasses are frozen dataclasses."""

    _ALWAYS: ClassVar[tuple[str, ...]] = ()  # The columns of a table without rows.

    def _rows(self) -> list[dict[str, Any]]:
        raise NotImplementedError

    def _content(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def _summary(self) -> str:
        raise NotImplementedError

    def _also(self) -> dict[str, Any]:
        """What it needs to be loaded again, unless it is inside another result."""
        return {}

    def _bulk(self) -> dict[str, Any]:
        """What only `save_result` writes."""
        return {}

    @classmethod
    def _restored(cls, content: dict[str, Any]) -> dict[str, Any]:
        """The JSON of those fields that `content` does not hold as they are, under their own names."""
        return {}

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints, and `load_result` reads."""
        return to_json_value(
            {"format": FORMAT, "version": VERSION, "result": type(self).__name__, **self._content(), **self._also()}
        )

    def to_frame(self) -> pd.DataFrame:
        with self._blaming_its_file():
            return _frame(self._rows(), self._ALWAYS)

    def _other_rows(self) -> list[dict[str, Any]]:
        """Rows that do not belong in the grid of `to_frame`."""
        return []

    def _whole_frame(self) -> pd.DataFrame:
        return _frame(self._rows() + self._other_rows(), self._ALWAYS)

    def plot(self, kind: str | None = None) -> Figure:
        """A plotly figure. Where a result has several, `kind` names one; a wrong name lists them."""
        # The one import against the grain, and only on demand: results stay free of plotly.
        from circuits.plots.registry import figure

        with self._blaming_its_file():
            return figure(self, kind)

    def _came_from(self, path: str) -> None:
        """Notes the file that this result, and those inside it, were loaded from."""
        _LOADED_FROM[self] = path
        for value in vars(self).values():
            if isinstance(value, Result):
                value._came_from(path)

    @property
    def _file(self) -> str | None:
        return _LOADED_FROM.get(self)

    def _blaming_its_file(self) -> AbstractContextManager[None]:
        """A loaded result may lack a key that only one of its uses needs. A fresh result has no such excuse."""
        return reporting_damage(self._file) if self._file else nullcontext()

    def __repr__(self) -> str:
        return self._summary()


_LOADED_FROM: WeakKeyDictionary[Result, str] = WeakKeyDictionary()


@contextmanager
def reporting_damage(path: str) -> Iterator[None]:
    """Turns the errors that a missing or misshapen value causes into one line about the result's file."""
    try:
        yield
    except CircuitsError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError) as error:
        cause = f"it lacks {error}" if type(error) is KeyError else one_line(error)
        raise CircuitsError(f"the result in {path} is damaged: {cause}") from error


def printable(value: Any) -> Any:
    """A file's name can hold bytes that are no UTF-8, which pandas refuses. They become escapes."""
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


def _frame(rows: list[dict[str, Any]], always: tuple[str, ...]) -> pd.DataFrame:
    import pandas as pd

    cells = [{name: printable(cell) for name, cell in row.items()} for row in rows]
    return pd.DataFrame(cells, columns=None if rows else always)


def null_to_nan(value: Any, nullable: Collection[str] = ()) -> Any:
    """JSON rows as they were: null was NaN, except under the keys that are `nullable`."""
    if isinstance(value, dict):
        return {key: own if key in nullable else null_to_nan(own, nullable) for key, own in value.items()}
    return (
        [null_to_nan(own, nullable) for own in value]
        if isinstance(value, list)
        else math.nan
        if value is None
        else value
    )


@singledispatch
def to_json_value(value: Any) -> Any:
    """`value` as the lists, dicts and numbers of strict JSON: NaN and infinity become None."""
    if is_dataclass(value):
        return {field.name: to_json_value(getattr(value, field.name)) for field in fields(value)}
    return value


to_json_value.register(Result, lambda result: to_json_value(result._content()))
to_json_value.register(np.ndarray | np.generic, lambda array: to_json_value(array.tolist()))
to_json_value.register(Mapping, lambda mapping: {str(key): to_json_value(item) for key, item in mapping.items()})
to_json_value.register(list | tuple, lambda items: [to_json_value(item) for item in items])
to_json_value.register(float, lambda number: float(number) if math.isfinite(number) else None)
