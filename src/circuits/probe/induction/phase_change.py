"""The step of training at which a model learns to predict repeats: the phase change of Olsson et al. 2022."""

from collections.abc import Mapping, Sequence
from typing import Any

PHASE_CHANGE_ACCURACY = 0.5  # On repeated tokens.


def phase_change_step(rows: Sequence[Mapping[str, Any]]) -> int | None:
    """Return the first `step` whose `accuracy` reaches 50%, from rows in the order of their steps.

    It is None if no row does, and also if the first row does: the change then came before anything was measured.
    """
    for index, row in enumerate(rows):
        if row["accuracy"] >= PHASE_CHANGE_ACCURACY:
            return row["step"] if index > 0 else None
    return None
