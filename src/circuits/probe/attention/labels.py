"""The one rule that names a head's attention pattern, for every model. The first line that holds wins."""

from collections.abc import Mapping
from typing import Any

LABELS = ("induction", "duplicate_token", "previous_token", "positional", "sink", "local", "broad", "other")

# How far a score must exceed its null; the low end of its interval must do so by half as much. One token among
# many is hard to hit by accident, and weak induction heads can matter, so the content patterns need less.
ABOVE_NULL = {"induction": 0.1, "duplicate_token": 0.1, "previous_token": 0.2, "sink": 0.2, "local": 0.2}
ONE_OFFSET = 0.4  # Attention to one offset, which must also be...
OFFSET_LEAD = 1.5  # ...this many times that to the next.
SINK, LOCAL, BROAD = 0.5, 0.6, 0.6


def stands_out(row: Mapping[str, Any], score: str) -> bool:
    """A missing interval (one short text) does not count against a head; a missing score does."""
    null, margin = row[f"{score}_null"], ABOVE_NULL[score]
    return row[score] - null >= margin and not row[f"{score}_low"] - null < margin / 2


def label(row: Mapping[str, Any], by_offset: list[float], local_null: float) -> tuple[str, int | None]:
    """The label, and for a previous-token or positional head how many tokens back it looks."""
    by_content = [score for score in ("induction", "duplicate_token") if stands_out(row, score)]
    if by_content:
        return max(by_content, key=row.__getitem__), None
    runner_up, best = sorted(by_offset)[-2:]
    if best >= ONE_OFFSET and best >= OFFSET_LEAD * runner_up:
        offset = by_offset.index(best)
        return ("previous_token" if offset == 1 else "positional"), offset
    if row["sink"] >= SINK and stands_out(row, "sink"):
        return "sink", None
    if row["local"] >= LOCAL and row["local"] - local_null >= ABOVE_NULL["local"]:
        return "local", None
    return ("broad" if row["broad"] >= BROAD else "other"), None
