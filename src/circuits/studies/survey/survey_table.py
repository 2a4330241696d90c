"""The result of a survey."""

import warnings
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from circuits.errors import CircuitsWarning
from circuits.results import Result

_COLUMNS = (
    *("model", "revision", "verdict", "route", "accuracy", "accuracy_low", "accuracy_high"),
    *("induction", "previous_token", "induction_heads", "same_weights_as", "error"),
)


@dataclass(frozen=True, eq=False, repr=False)
class Survey(Result):
    """A row per model, with its `verdict` or its `error`. `heads` and `circuit` are those commands' whole results."""

    models: tuple[dict[str, Any], ...]
    provenance: dict[str, Any]

    def _rows(self) -> list[dict[str, Any]]:
        rows = [{column: row.get(column) for column in _COLUMNS} for row in self.models]
        return [{**row, "induction_heads": " ".join(row["induction_heads"] or ())} for row in rows]

    def _summary(self) -> str:
        return "\n".join(
            f"{label(row)}: {row['error']}"
            if "error" in row
            else f"{label(row)}: {row['verdict']}, accuracy {row['accuracy']:.0%}"
            for row in self.models
        )


def label(row: dict[str, Any]) -> str:
    return row["model"] + (f"@{row['revision']}" if row["revision"] else "")


def flag_same_weights(rows: list[dict[str, Any]]) -> None:
    """Hubs have served one model under several revisions, which makes a curve look flat."""
    alike = defaultdict(list)
    for row in rows:
        if "error" not in row:
            alike[row["weights_sha256"]].append(row)
    for first, *others in alike.values():
        first["same_weights_as"] = None
        for row in others:
            row["same_weights_as"] = label(first)
            warnings.warn(f"{label(row)} has the same weights as {label(first)}", CircuitsWarning, stacklevel=4)
