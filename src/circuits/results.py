"""What every result shares: strict JSON, a table, a figure and a readable repr."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import fields, is_dataclass
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import pandas as pd
    from plotly.graph_objects import Figure


def plain(value: Any) -> Any:
    """`value` as the lists, dicts and numbers of strict JSON: NaN and infinity become None."""
    if isinstance(value, Result):
        return value.to_dict()
    if is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def versions(packages: Iterable[str] = ("torch", "transformer-lens", "transformers")) -> dict[str, str]:
    return {package: version(package) for package in ("induction-circuits", *packages)}


class Result:
    """Numbers and their provenance, never a model. Subclasses are frozen dataclasses."""

    def _rows(self) -> list[dict[str, Any]]:
        raise NotImplementedError

    def _content(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def _summary(self) -> str:
        raise NotImplementedError

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return plain(self._content())

    def to_frame(self) -> pd.DataFrame:
        import pandas as pd

        return pd.DataFrame(self._rows())

    def plot(self, kind: str | None = None) -> Figure:
        """A plotly figure. Where a result has several, `kind` names one; a wrong name lists them."""
        # The one import against the grain, and only on demand: results stay free of plotly.
        from circuits.plots import figure

        return figure(self, kind)

    def __repr__(self) -> str:
        return self._summary()
