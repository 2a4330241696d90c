"""A comparison, as it is given."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from circuits.probe.stats import Estimate, format_or_dash
from circuits.results import Result, null_to_nan

Row = dict[str, Any]
_ROUNDING = 1e-5  # Of a number's size. A smaller change is never clear, however steady.


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Result):
    """`changes` has rows of `section`, `name`, `measure`, `unit`, `a`, `b`, and `change` (b − a) with its `low` and
    `high`. A change is `clear` if that interval leaves out zero. `members` says what each set has `lost` and `gained`.

    Models of different shapes are compared `by_role`, and have no rows for single heads or edges.
    """

    names: tuple[str, str]
    compared: str
    paired: bool
    by_role: bool
    verdicts: tuple[str, str] | None
    changes: tuple[Row, ...]
    members: dict[str, dict[str, list[str]]]
    notes: tuple[str, ...]
    provenance: dict[str, Any]

    @property
    def summary(self) -> str:
        parts = [f"From {self.names[0]} to {self.names[1]}:"]
        if self.verdicts:
            (before, after), what = (
                self.verdicts,
                "the search's status" if self.compared == "Circuit" else "the verdict",
            )
            parts.append(
                f"{what} stays {after}, and" if before == after else f"{what} goes from {before} to {after}, and"
            )
        tested = [row for row in self.changes if not np.isnan(row["low"])]
        others = [row for row in self.changes if np.isnan(row["low"])]
        moved = sum(map(has_moved, others))
        if not tested:
            return " ".join([*parts, f"{moved:,} of {len(others):,} numbers differ. None has an interval."])
        clear = sum(row["clear"] for row in tested)
        parts.append(f"{clear:,} of {len(tested):,} numbers have a change whose 95% interval leaves out zero.")
        parts += [f"Chance alone would give about {len(tested) / 20:,.0f}."] * (clear > 0 and len(tested) >= 20)
        parts += [f"Of the {len(others):,} without an interval, {moved:,} changed."] * bool(moved)
        return " ".join(parts)

    def _groups(self, most: int) -> dict[tuple[str, str], tuple[list[Row], int]]:
        """By section and unit: the rows to show, and how many there are. Too many are cut to the largest changes."""
        groups: dict[tuple[str, str], list[Row]] = {}
        for row in self.changes:
            groups.setdefault((row["section"], row["unit"]), []).append(row)
        whole = {"overall": 2 * most + 1}  # Its rows belong together, so a few more are shown before any is cut.
        return {
            key: (sorted(rows, key=_smallness)[:most] if len(rows) > whole.get(key[0], most) else rows, len(rows))
            for key, rows in groups.items()
        }

    def _rows(self) -> list[Row]:
        return list(self.changes)

    def _content(self) -> dict[str, Any]:
        return {"summary": self.summary, **super()._content()}

    @classmethod
    def _restored(cls, content: dict[str, Any]) -> dict[str, Any]:
        return {"changes": null_to_nan(content["changes"], ("a_head", "b_head"))}

    def _summary(self) -> str:
        groups = [own for (section, _), (own, _) in self._groups(4).items() if self.by_role or section != "roles"]
        rows = [row for own in sorted(groups, key=lambda own: not any(map(has_moved, own))) for row in own]
        lines = [
            f"  {_named(row):<40} {format_or_dash(row['a'], 'z.3g'):>9} {format_or_dash(row['b'], 'z.3g'):>9}"
            f"   {change_in(row):+z.3g}"
            for row in rows[:16]
        ]
        lines += [f"  to_frame() has all {len(self.changes):,} rows."] * (len(lines) < len(self.changes))
        return "\n".join([self.summary, *lines, *(f"  {note}" for note in self.notes)])


def label(row: Row) -> str:
    plain = row["measure"] in ("count", "score", row["unit"]) or row["section"] in ("roles", "edges")
    plain |= row["section"] == "heads" and not row["measure"].startswith("L")
    return row["name"] + f": {row['measure'].replace('_', ' ')}" * (not plain)


def _named(row: Row) -> str:
    return label(row) + f": {row['unit']}" * (row["section"] == "heads" or row["measure"] == row["unit"])


def past_rounding(a: float, b: float) -> bool:
    return bool(abs(b - a) > _ROUNDING * max(1, abs(a), abs(b)))


def has_moved(row: Row) -> bool:
    """An edge has also moved if only one side has it."""
    return bool(row["section"] == "edges" and np.isnan(row["change"])) or past_rounding(row["a"], row["b"])


def change_in(row: Row) -> Estimate:
    return Estimate(row["change"], row["low"], row["high"])


def _smallness(row: Row) -> float:
    """What only one side has counts by its size there."""
    return -abs(np.nan_to_num(row["b"]) - np.nan_to_num(row["a"]))
