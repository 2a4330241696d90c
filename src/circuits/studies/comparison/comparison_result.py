"""`Comparison`, the result of `circuits.compare`: a table of how each number changed from side A to side B."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from circuits.probe.stats import Estimate, format_or_dash
from circuits.results import Result, null_to_nan

Row = dict[str, Any]  # A row of `Comparison.changes`.

_ROUNDING = 1e-5  # Relative to a number's size. A smaller change is rounding error, however narrow its interval.
_ROWS_PER_FALSE_ALARM = 20  # One 95% interval in twenty leaves out zero by chance.
_REPR_ROWS_PER_GROUP = 4  # So that a model's many heads do not crowd out the other groups.
_REPR_ROWS = 16  # In all, so that the repr fits on a screen.


class RowGroup(NamedTuple):
    """The rows to show of one section and unit, and how many rows it has in all."""

    rows: list[Row]
    total: int


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Result):
    """What changed between two results of one kind, A and B.

    Attributes:
        names: The names of A's and B's models.
        compared: The name of the two results' class, such as "Verdict".
        paired: Whether any interval is paired, that is, computed from the differences on the same examples.
        by_role: Whether the models differ in shape. Then there are no rows for single heads or edges, only for the
            whole model and for roles, such as "best induction head".
        verdicts: Both verdicts on induction, or the statuses of both searches for a circuit. None for other results.
        changes: A row for each number. `section` ("overall", "roles", "heads" or "edges"), `name`, `measure` and
            `unit` say which number it is. `a` and `b` are its values, and `change` is b − a, with a 95% interval from
            `low` to `high`. A change is `clear` if that interval leaves out zero and the change exceeds rounding
            error. `a_head` and `b_head` name the heads that fill a role. What was not measured is NaN.
        members: For each set of heads, nodes or edges, the members that B has `lost`, `gained` and `kept`.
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
        """Whether the verdict changed and how many numbers did, in a few sentences."""
        clauses = [f"From {self.names[0]} to {self.names[1]}:"]
        if self.verdicts:
            before, after = self.verdicts
            subject = "the search's status" if self.compared == "Circuit" else "the verdict"
            outcome = f"stays {after}" if before == after else f"goes from {before} to {after}"
            clauses.append(f"{subject} {outcome}, and")
        return " ".join(clauses + self._counts_in_words())

    def _counts_in_words(self) -> list[str]:
        """Return sentences that count the numbers that changed, among those with an interval and those without."""
        with_interval = [row for row in self.changes if not np.isnan(row["low"])]
        without_interval = [row for row in self.changes if np.isnan(row["low"])]
        n_changed = len([row for row in without_interval if has_changed(row)])
        if not with_interval:
            return [f"{n_changed:,} of {len(without_interval):,} numbers differ. None has an interval."]
        n_clear = len([row for row in with_interval if row["clear"]])
        sentences = [f"{n_clear:,} of {len(with_interval):,} numbers have a change whose 95% interval leaves out zero."]
        if n_clear and len(with_interval) >= _ROWS_PER_FALSE_ALARM:
            sentences.append(f"Chance alone would give about {len(with_interval) / _ROWS_PER_FALSE_ALARM:,.0f}.")
        if n_changed:
            sentences.append(f"Of the {len(without_interval):,} without an interval, {n_changed:,} changed.")
        return sentences

    def _row_groups(self, max_rows: int) -> dict[tuple[str, str], RowGroup]:
        """Group the rows by (section, unit), and cut each long group to its `max_rows` largest changes."""
        all_rows: dict[tuple[str, str], list[Row]] = {}
        for row in self.changes:
            all_rows.setdefault((row["section"], row["unit"]), []).append(row)
        groups = {}
        for (section, unit), rows in all_rows.items():
            # The overall rows belong together, so such a group stays whole up to a greater length.
            limit = 2 * max_rows + 1 if section == "overall" else max_rows
            shown = rows
            if len(rows) > limit:
                shown = sorted(rows, key=lambda row: -abs(change_with_missing_as_zero(row)))[:max_rows]
            groups[section, unit] = RowGroup(shown, total=len(rows))
        return groups

    def _rows(self) -> list[Row]:
        return list(self.changes)

    def _json_fields(self) -> dict[str, Any]:
        return {"summary": self.summary, **super()._json_fields()}

    @classmethod
    def _fields_from_json(cls, content: dict[str, Any]) -> dict[str, Any]:
        return {"changes": null_to_nan(content["changes"], ("a_head", "b_head"))}

    def _summary(self) -> str:
        # Rows of roles are left out where single heads can be compared.
        groups = [
            group.rows
            for (section, _), group in self._row_groups(_REPR_ROWS_PER_GROUP).items()
            if self.by_role or section != "roles"
        ]
        groups.sort(key=lambda rows: any(map(has_changed, rows)), reverse=True)
        shown = [row for rows in groups for row in rows][:_REPR_ROWS]
        lines = [_table_line(row) for row in shown]
        if len(shown) < len(self.changes):
            lines.append(f"  to_frame() has all {len(self.changes):,} rows.")
        return "\n".join([self.summary, *lines, *(f"  {note}" for note in self.notes)])


def row_label(row: Row) -> str:
    """Return a row's name, followed by its measure unless the section and the unit already say what that is."""
    measure = row["measure"]
    if measure in ("count", "score", row["unit"]) or row["section"] in ("roles", "edges"):
        return row["name"]
    measure_is_a_head = measure.startswith("L")  # As in the table of `reach`, which has a column for each head.
    if row["section"] == "heads" and not measure_is_a_head:
        return row["name"]
    return f"{row['name']}: {measure.replace('_', ' ')}"


def _table_line(row: Row) -> str:
    """Return a row as a line of the repr: its label, both values, and the change with its interval."""
    name = row_label(row)
    if row["section"] == "heads" or row["measure"] == row["unit"]:
        name += f": {row['unit']}"
    a = format_or_dash(row["a"], "z.3g")
    b = format_or_dash(row["b"], "z.3g")
    return f"  {name:<40} {a:>9} {b:>9}   {change_with_interval(row):+z.3g}"


def differ_beyond_rounding(a: float, b: float) -> bool:
    return bool(abs(b - a) > _ROUNDING * max(1, abs(a), abs(b)))


def has_changed(row: Row) -> bool:
    """Say whether a row's values differ by more than rounding, or it is an edge that only one side has."""
    if row["section"] == "edges" and np.isnan(row["change"]):
        return True
    return differ_beyond_rounding(row["a"], row["b"])


def change_with_interval(row: Row) -> Estimate:
    return Estimate(row["change"], row["low"], row["high"])


def change_with_missing_as_zero(row: Row) -> float:
    """Return b − a, where a value that one side lacks counts as zero."""
    return np.nan_to_num(row["b"]) - np.nan_to_num(row["a"])
