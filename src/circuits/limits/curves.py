"""The result of each small experiment: a few curves over one variable."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from circuits.errors import as_list, require, require_count
from circuits.results import Result


def counts(name: str, values: Iterable[int], low: int, high: int) -> Int[np.ndarray, "n"]:
    checked = [require_count(name, value, low, high) for value in as_list(values)]
    require(checked, "give at least one value")
    return np.unique(checked)


@dataclass(frozen=True, eq=False, repr=False)
class Curves(Result):
    """`predicted` holds, under the same names, the closed form or bound of those `measured` curves that have one."""

    title: str
    x_label: str
    y_label: str
    x: Int[np.ndarray, "n"]
    measured: dict[str, Float[np.ndarray, "n"]]
    predicted: dict[str, Float[np.ndarray, "n"]]
    provenance: dict[str, Any]
    _log_x: bool = True
    _log_y: bool = False

    def _also(self) -> dict[str, Any]:
        return {"log_x": self._log_x, "log_y": self._log_y}

    @classmethod
    def _restored(cls, content: dict[str, Any]) -> dict[str, Any]:
        return {f"_{name}": content[name] for name in ("log_x", "log_y") if name in content}

    def _rows(self) -> list[dict[str, Any]]:
        curves = {
            self.x_label: self.x,
            **self.measured,
            **{f"{name}, predicted": y for name, y in self.predicted.items()},
        }
        return [{name: values[index].item() for name, values in curves.items()} for index in range(len(self.x))]

    def _summary(self) -> str:
        return f"{self.title} ({self.y_label})\n{self.to_frame().to_string(index=False, float_format='{:.3g}'.format)}"
