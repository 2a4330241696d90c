"""Two results of one kind, number by number."""

from typing import Any

import numpy as np

from circuits.errors import require
from circuits.probe.stats import Estimate, estimate
from circuits.results import Result, versions
from circuits.studies.comparison import comparability, methods
from circuits.studies.comparison.changes import Comparison, Row, past_rounding
from circuits.studies.comparison.measures import EDGES, HEADS, OVERALL, Key, Measure, measures, members

_MISSING = Measure(Estimate(np.nan, np.nan, np.nan))


def between(a: Any, b: Any) -> Comparison:
    with a._blaming_its_file(), b._blaming_its_file():
        return _between(a, b)


def _between(a: Any, b: Any) -> Comparison:
    comparability.require_one_question(a, b)
    by_role, same = not comparability.same_shape(a, b), comparability.same_examples(a, b)
    first, second = (
        {key: own for key, own in measures(one) if not (by_role and key.section in (HEADS, EDGES))} for one in (a, b)
    )
    unlike = {key: ways for key in first | second if (ways := methods.differing_method(a, b, key))}
    rows = [_row(key, first.get(key), second.get(key), bool(same)) for key in first | second if key not in unlike]
    require(rows or not unlike, f"the two results were measured by different methods: {_ways(unlike)}")
    rows = [row for row in rows if not (np.isnan(row["a"]) and np.isnan(row["b"]))]
    rows = [row for row in rows if row["measure"] != "count" or row["a"] or row["b"]]
    own, other = _outcome(a), _outcome(b)
    if unsearched := "no_behaviour" in (own, other):
        rows = [row for row in rows if row["name"].endswith("prompts")]
    require(rows or not by_role, "these results are of single heads, and the shapes differ: compare their verdicts")
    require(rows, "these results hold no numbers to compare")
    paired = any(row["paired"] for row in rows)

    notes = list(comparability.caveats(a, b))
    if unlike:
        names = dict.fromkeys(
            f"{key.name} ({key.measure})" if key.section == OVERALL else key.section for key in unlike
        )
        notes.append(f"Measured by different methods ({_ways(unlike)}), and so not compared: {', '.join(names)}.")
    if by_role:
        notes.append("The models differ in shape, so they are compared by role, and not head by head.")
    why = "The examples are not the same" if same is False else "These results do not hold each example's values"
    if not paired and not all(np.isnan(row["low"]) for row in rows):
        notes.append(f"{why}, so the intervals are not paired, and are wider.")
    elif same is False:
        notes.append(f"{why}.")
    before, after = members(a), members(b)
    moved = {
        name: {
            "lost": [one for one in before[name] if one not in set(after[name])],
            "gained": [one for one in after[name] if one not in set(before[name])],
            "kept": [one for one in before[name] if one in set(after[name])],
        }
        for name in before
        if not (by_role or unsearched) and (before[name] or after[name])
    }
    kind, verdicts = type(a).__name__, (own, other) if own and other else None
    provenance = {"a": a.provenance, "b": b.provenance, "versions": versions(())}
    return Comparison(_names(a, b), kind, paired, by_role, verdicts, tuple(rows), moved, tuple(notes), provenance)


def _ways(unlike: dict[Key, str]) -> str:
    return "; ".join(dict.fromkeys(unlike.values()))


def _row(key: Key, a: Measure | None, b: Measure | None, same: bool) -> Row:
    absent = Measure(Estimate(0, np.nan, np.nan)) if key.measure == "count" else _MISSING
    a, b = a or absent, b or absent
    change = b.estimate.value - a.estimate.value
    paired = same and a.each is not None and b.each is not None and len(a.each) == len(b.each) > 1
    if paired:
        found = estimate(np.subtract(b.each, a.each))  # type: ignore[arg-type]
        half = found.high - found.value
    else:  # Each interval's own half, added in squares. One that was cut at 0 or 1 counts by its longer side.
        half = float(
            np.hypot(*(np.maximum(one.high - one.value, one.value - one.low) for one in (a.estimate, b.estimate)))
        )
    return key._asdict() | {
        "a": a.estimate.value,
        "b": b.estimate.value,
        "change": change,
        "low": change - half,
        "high": change + half,
        "clear": bool(abs(change) > half and past_rounding(a.estimate.value, b.estimate.value)),
        "paired": bool(paired),
        "a_head": a.which,
        "b_head": b.which,
    }


def _outcome(result: Any) -> str | None:
    if hasattr(result, "verdict"):
        return result.verdict + f" (by {result.route})" * bool(result.route)
    return ("interrupted" if result.interrupted else result.status) if hasattr(result, "status") else None


def _names(a: Result, b: Result) -> tuple[str, str]:
    def name(result: Any) -> str:
        about = result.provenance
        own = about.get("model") or getattr(result, "model", None) or getattr(result, "folder", "")
        return own + f"@{about.get('revision')}" * bool(about.get("revision"))

    own, other = name(a), name(b)
    return (own, other) if own != other else (f"{own} (A)".strip(), f"{other} (B)".strip())
