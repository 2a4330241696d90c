"""The result of every experiment in `circuits.limits`: a few measured and predicted curves over one variable."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from circuits.errors import as_list, require, require_count
from circuits.results import Result


def sorted_counts(name: str, values: Iterable[int], low: int, high: int) -> Int[np.ndarray, "n"]:
    """Check that the values for an x axis are whole numbers from `low` to `high`, and sort them without repeats."""
    checked = [require_count(name, value, low, high) for value in as_list(values)]
    require(checked, "give at least one value")
    return np.unique(checked)


@dataclass(frozen=True, eq=False, repr=False)
class Curves(Result):
    """Named curves over one variable, with the words for their figure.

    Attributes:
        x: The n values of the variable, in rising order.
        measured: Each curve's values at `x`.
        predicted: The values of a closed form or a bound, for each measured curve that has one, under its name.
    """

    title: str
    x_label: str
    y_label: str
    x: Int[np.ndarray, "n"]
    measured: dict[str, Float[np.ndarray, "n"]]
    predicted: dict[str, Float[np.ndarray, "n"]]
    provenance: dict[str, Any]
    # Whether the figure's axes are logarithmic.
    _log_x: bool = True
    _log_y: bool = False

    def _top_level_json_fields(self) -> dict[str, Any]:
        """Return the private fields, as the JSON stores them."""
        return {"log_x": self._log_x, "log_y": self._log_y}

    @classmethod
    def _fields_from_json(cls, content: dict[str, Any]) -> dict[str, Any]:
        """Read the private fields back from the JSON."""
        return {f"_{name}": content[name] for name in ("log_x", "log_y")}

    def _rows(self) -> list[dict[str, Any]]:
        columns = {self.x_label: self.x, **self.measured}
        for name, values in self.predicted.items():
            columns[f"{name}, predicted"] = values
        return [{name: values[row].item() for name, values in columns.items()} for row in range(len(self.x))]

    def _summary(self) -> str:
        table = self.to_frame().to_string(index=False, float_format="{:.3g}".format)
        return f"{self.title} ({self.y_label})\n{table}"
