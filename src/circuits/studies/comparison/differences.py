"""Compare two results of one kind, number by number.

1. Refuse results that answer different questions, such as two with different metrics.
2. List each result's numbers, under keys that mean the same in both. If the models differ in shape, leave out the
   numbers of single heads and edges.
3. Leave out each number that the two measured by different methods.
4. Subtract, and give each change a 95% interval. Where both sides have a value for each of the same examples, the
   interval is paired: Student's t on the differences. Otherwise the two intervals are added in quadrature.
5. List the heads and edges that were lost and gained, and write notes on whatever else differs.
"""

from typing import Any, Protocol, runtime_checkable

import numpy as np

from circuits.cost.cost_table import Cost
from circuits.errors import require
from circuits.probe.discovery.circuit import Circuit
from circuits.probe.induction.verdict import Verdict
from circuits.probe.stats import Estimate, estimate
from circuits.results import versions
from circuits.studies.comparison import comparability
from circuits.studies.comparison.comparison_result import Comparison, Row, differ_beyond_rounding
from circuits.studies.comparison.measures import EDGES, HEADS, OVERALL, Key, Measure, measures, member_sets
from circuits.studies.comparison.method_mismatch import method_mismatch

# What stands in for a number that only the other side has.
_NOT_MEASURED = Measure(Estimate(np.nan, np.nan, np.nan))
_COUNT_OF_ZERO = Measure(Estimate(0, np.nan, np.nan))


@runtime_checkable
class _TrainingRun(Protocol):
    """The type of `circuits.train`'s result, whose class is in a package that this one may not import."""

    folder: str


def compare_results(a: Any, b: Any) -> Comparison:
    """Compare two results. If one was loaded from a file that lacks a needed value, the error names that file."""
    # In a loaded result, a missing or malformed value becomes an error about its file. Nothing else is caught.
    with a._reporting_file_damage(), b._reporting_file_damage():
        comparability.require_same_question(a, b)
        # Models of different shapes share no heads, only roles, such as "best induction head".
        by_role = not comparability.same_shape(a, b)
        same_examples = comparability.same_examples(a, b)
        rows, mismatches = _change_rows(a, b, by_role=by_role, same_examples=bool(same_examples))

        outcome_a = _outcome(a)
        outcome_b = _outcome(b)
        # A model that does not do the task is not searched, so its empty circuit has not lost any edges.
        search_skipped = "no_behaviour" in (outcome_a, outcome_b)
        if search_skipped:
            rows = [row for row in rows if row["name"].endswith("prompts")]  # The clean and corrupt metrics.
        require(rows or not by_role, "these results are of single heads, and the shapes differ: compare their verdicts")
        require(rows, "these results hold no numbers to compare")

        notes = list(comparability.notes_on_setup(a, b))
        if mismatches:
            notes.append(_note_on_mismatches(mismatches))
        if by_role:
            notes.append("The models differ in shape, so they are compared by role, and not head by head.")
        notes += _notes_on_pairing(rows, same_examples)
        return Comparison(
            names=_distinct_names(a, b),
            compared=type(a).__name__,
            paired=any(row["paired"] for row in rows),
            by_role=by_role,
            verdicts=(outcome_a, outcome_b) if outcome_a and outcome_b else None,
            changes=tuple(rows),
            members={} if by_role or search_skipped else _membership_changes(a, b),
            notes=tuple(notes),
            provenance={"a": a.provenance, "b": b.provenance, "versions": versions(())},
        )


def _change_rows(a: Any, b: Any, *, by_role: bool, same_examples: bool) -> tuple[list[Row], dict[Key, str]]:
    """Return a row for each number that can be compared, and for each that cannot, how the methods differ."""
    skipped_sections = (HEADS, EDGES) if by_role else ()
    measures_a = {key: measure for key, measure in measures(a) if key.section not in skipped_sections}
    measures_b = {key: measure for key, measure in measures(b) if key.section not in skipped_sections}
    rows = []
    mismatches = {}
    for key in measures_a | measures_b:
        if mismatch := method_mismatch(a, b, key):
            mismatches[key] = mismatch
            continue
        absent = _COUNT_OF_ZERO if key.measure == "count" else _NOT_MEASURED
        rows.append(_change_row(key, measures_a.get(key, absent), measures_b.get(key, absent), same_examples))
    require(rows or not mismatches, f"the two results were measured by different methods: {_in_words(mismatches)}")
    return [row for row in rows if not _is_empty(row)], mismatches


def _change_row(key: Key, a: Measure, b: Measure, same_examples: bool) -> Row:
    """Return one number's row: both values, and the change from a to b with its 95% interval."""
    change = b.estimate.value - a.estimate.value
    paired_half_width = _paired_half_width(a, b) if same_examples else None
    half_width = _unpaired_half_width(a.estimate, b.estimate) if paired_half_width is None else paired_half_width
    return key._asdict() | {
        "a": a.estimate.value,
        "b": b.estimate.value,
        "change": change,
        "low": change - half_width,
        "high": change + half_width,
        "clear": bool(abs(change) > half_width and differ_beyond_rounding(a.estimate.value, b.estimate.value)),
        "paired": paired_half_width is not None,
        "a_head": a.head,
        "b_head": b.head,
    }


def _paired_half_width(a: Measure, b: Measure) -> float | None:
    """Return half the interval of the mean difference per example, or None if the sides cannot be paired."""
    if a.per_example is None or b.per_example is None:
        return None
    if len(a.per_example) != len(b.per_example) or len(a.per_example) < 2:
        return None
    difference = estimate(np.subtract(b.per_example, a.per_example))
    return difference.high - difference.value


def _unpaired_half_width(a: Estimate, b: Estimate) -> float:
    """Add two intervals' half-widths in quadrature. One that was clipped at 0 or 1 counts by its longer side."""
    half_width_a = np.maximum(a.high - a.value, a.value - a.low)
    half_width_b = np.maximum(b.high - b.value, b.value - b.low)
    return float(np.hypot(half_width_a, half_width_b))


def _is_empty(row: Row) -> bool:
    """Say whether a row is a number that neither side measured, or a count that is zero on both."""
    if np.isnan(row["a"]) and np.isnan(row["b"]):
        return True
    return row["measure"] == "count" and row["a"] == 0 and row["b"] == 0


def _in_words(mismatches: dict[Key, str]) -> str:
    return "; ".join(dict.fromkeys(mismatches.values()))


def _note_on_mismatches(mismatches: dict[Key, str]) -> str:
    """Return the note that names what was not compared: each overall number, and only the section of the others."""
    names = [f"{key.name} ({key.measure})" if key.section == OVERALL else key.section for key in mismatches]
    listed = ", ".join(dict.fromkeys(names))
    return f"Measured by different methods ({_in_words(mismatches)}), and so not compared: {listed}."


def _notes_on_pairing(rows: list[Row], same_examples: bool | None) -> list[str]:
    """Return a note if the intervals are not paired or the examples differ. `same_examples` is None if not known."""
    examples_differ = same_examples is False
    has_intervals = not all(np.isnan(row["low"]) for row in rows)
    if has_intervals and not any(row["paired"] for row in rows):
        why = "The examples are not the same" if examples_differ else "These results do not hold each example's values"
        return [f"{why}, so the intervals are not paired, and are wider."]
    if examples_differ:
        return ["The examples are not the same."]
    return []


def _membership_changes(a: Any, b: Any) -> dict[str, dict[str, list[str]]]:
    """Return what was lost, gained and kept in each set of heads, nodes or edges that has members on either side."""
    sets_b = member_sets(b)
    changes = {}
    for name, members_a in member_sets(a).items():
        members_b = sets_b[name]
        in_both = set(members_a) & set(members_b)
        if members_a or members_b:
            changes[name] = {
                "lost": [member for member in members_a if member not in in_both],
                "gained": [member for member in members_b if member not in in_both],
                "kept": [member for member in members_a if member in in_both],
            }
    return changes


def _outcome(result: Any) -> str | None:
    """Return a verdict on induction, or the status of a search for a circuit. Other results have no outcome.

    In "confirmed (by key)", the route says which input of the induction heads the earlier heads feed.
    """
    match result:
        case Verdict():
            return f"{result.verdict} (by {result.route})" if result.route else result.verdict
        case Circuit():
            return "interrupted" if result.interrupted else result.status
    return None


def _distinct_names(a: Any, b: Any) -> tuple[str, str]:
    """Return the names of the two models, marked (A) and (B) if they are equal."""
    name_a = _model_name(a)
    name_b = _model_name(b)
    if name_a == name_b:
        return f"{name_a} (A)".strip(), f"{name_b} (B)".strip()
    return name_a, name_b


def _model_name(result: Any) -> str:
    """Return the name of a result's model, with its revision. It is empty for a result that is of no model."""
    if result.provenance.get("model"):
        name = result.provenance["model"]
    elif isinstance(result, Cost):
        name = result.model
    elif isinstance(result, _TrainingRun):
        name = result.folder
    else:
        name = ""
    revision = result.provenance.get("revision")
    return f"{name}@{revision}" if revision else name
