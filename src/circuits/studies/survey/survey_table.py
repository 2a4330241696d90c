"""The result of a survey, which tests many models or checkpoints for an induction circuit: a row for each model."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from circuits.errors import warn
from circuits.results import Result

_COLUMNS = (
    "model",
    "revision",
    # "absent" if the model does not predict repeated tokens, "unconfirmed" if it does but a causal check of the circuit
    # failed, and otherwise "confirmed".
    "verdict",
    # "key" if previous-token heads feed the induction heads' keys (K-composition), "query" if duplicate-token heads
    # feed their queries (Q-composition), or "both". None unless confirmed, with composition measured.
    "route",
    "accuracy",  # On repeated random tokens, with its confidence interval.
    "accuracy_low",
    "accuracy_high",
    "induction",  # The highest induction score of any head.
    "previous_token",  # The highest previous-token score of any head.
    "induction_heads",
    "same_weights_as",  # An earlier model of the survey with exactly these weights.
    "error",
)


@dataclass(frozen=True, eq=False, repr=False)
class Survey(Result):
    """Whether each of several models has an induction circuit.

    Attributes:
        models: A row for each model, with its `model` and `revision`. A model that failed has an `error`. Any other
            has the columns of `to_frame`, its `weights_sha256`, every head's scores under `heads`, and the full
            result of `confirm` under `circuit`.
        provenance: The survey's settings, and the versions of the libraries.
    """

    models: tuple[dict[str, Any], ...]
    provenance: dict[str, Any]

    def _rows(self) -> list[dict[str, Any]]:
        rows = []
        for model in self.models:
            row = {column: model.get(column) for column in _COLUMNS}
            heads = row["induction_heads"]
            row["induction_heads"] = " ".join(heads) if heads else ""
            rows.append(row)
        return rows

    def _summary(self) -> str:
        lines = []
        for row in self.models:
            if "error" in row:
                lines.append(f"{model_label(row)}: {row['error']}")
            else:
                lines.append(f"{model_label(row)}: {row['verdict']}, accuracy {row['accuracy']:.0%}")
        return "\n".join(lines)


def model_label(row: dict[str, Any]) -> str:
    """Return the name of a row's model, as "MODEL" or "MODEL@REVISION"."""
    if row["revision"]:
        return f"{row['model']}@{row['revision']}"
    return row["model"]


def flag_same_weights(rows: list[dict[str, Any]]) -> None:
    """Set `same_weights_as` in each row without an error, and warn about each that repeats an earlier row's weights.

    Hubs have served one model under several revisions, which makes a curve over training steps look flat.
    """
    rows_by_weights = defaultdict(list)
    for row in rows:
        if "error" not in row:
            rows_by_weights[row["weights_sha256"]].append(row)
    for first, *duplicates in rows_by_weights.values():
        first["same_weights_as"] = None
        for row in duplicates:
            row["same_weights_as"] = model_label(first)
            warn(f"{model_label(row)} has the same weights as {model_label(first)}")
