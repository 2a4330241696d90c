"""Two results of one kind, number by number."""

from typing import Any

import numpy as np

from circuits.errors import require
from circuits.probe.heads import parse_head
from circuits.probe.stats import Estimate, estimate
from circuits.results import Result, versions
from circuits.studies.comparison.measures import EDGES, HEADS, Key, Measure, measures, members
from circuits.studies.comparison.result import Comparison, Row, past_rounding

_SAME_QUESTION = ("metric", "direction", "site", "method", "into")
_SAME_EXAMPLES = ("sequences_sha256", "task_sha256", "prompts_sha256", "text_sha256")
_NO_MATTER = ("seed", "n_sequences", "metric")
_MISSING = Measure(Estimate(np.nan, np.nan, np.nan))


def between(a: Any, b: Any) -> Comparison:
    kinds = [type(one).__name__ for one in (a, b)]
    require(kinds[0] == kinds[1], f"results of different kinds cannot be compared: a {kinds[0]} and a {kinds[1]}")
    require(kinds[0] not in ("Comparison", "Survey", "SelfTest"), f"a {kinds[0]} is itself of several models")
    for name in _SAME_QUESTION:
        own, other = (getattr(one, name, None) for one in (a, b))
        require(own == other, f"the two results differ in their {name}: {own} and {other}")
    by_role, same = _shape(a) != _shape(b), _same_examples(a.provenance, b.provenance)
    first, second = (
        {key: own for key, own in measures(one) if not (by_role and key.section in (HEADS, EDGES))} for one in (a, b)
    )
    rows = [_row(key, first.get(key), second.get(key), same) for key in first | second]
    rows = [row for row in rows if not (np.isnan(row["a"]) and np.isnan(row["b"]))]
    rows = [row for row in rows if row["measure"] != "count" or row["a"] or row["b"]]
    require(rows or not by_role, "these results are of single heads, and the shapes differ: compare their verdicts")
    require(rows, "these results hold no numbers to compare")
    paired = any(row["paired"] for row in rows)

    notes = _other_options(a.provenance, b.provenance, _NO_MATTER + ("memory_mb",) * (kinds[0] != "Circuit"))
    firsts = [one.provenance.get("first_token", {}).get("text") for one in (a, b)]
    if all(firsts) and firsts[0] != firsts[1]:
        notes.append(f"They have different first tokens, {firsts[0]!r} and {firsts[1]!r}, which alone can move scores.")
    if by_role:
        notes.append("The models differ in shape, so they are compared by role, and not head by head.")
    if not paired and not all(np.isnan(row["low"]) for row in rows):
        why = "These results do not hold each example's values" if same else "The examples are not the same"
        notes.append(f"{why}, so the intervals are not paired, and are wider.")
    before, after = members(a), members(b)
    moved = {
        name: {
            "lost": [one for one in before[name] if one not in set(after[name])],
            "gained": [one for one in after[name] if one not in set(before[name])],
            "kept": [one for one in before[name] if one in set(after[name])],
        }
        for name in before
        if not by_role and (before[name] or after[name])
    }
    verdicts = (_verdict(a), _verdict(b)) if hasattr(a, "verdict") else None
    provenance = {"a": a.provenance, "b": b.provenance, "versions": versions(())}
    return Comparison(_names(a, b), kinds[0], paired, by_role, verdicts, tuple(rows), moved, tuple(notes), provenance)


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


def _shape(result: Any) -> list[int] | None:
    """Earlier releases did not note it."""
    if "shape" in result.provenance:
        return result.provenance["shape"]
    last = (getattr(result, "scores", result) if hasattr(result, "verdict") else result)._rows()[-1:]
    if hasattr(result, "effects"):
        return list(result.effects.shape)
    return [count + 1 for count in parse_head(last[0]["head"])] if last and "head" in last[0] else None


def _same_examples(a: dict[str, Any], b: dict[str, Any]) -> bool:
    same = any(a.get(key) and a.get(key) == b.get(key) for key in _SAME_EXAMPLES)
    return same and a.get("held_out_rows") == b.get("held_out_rows")


def _other_options(a: dict[str, Any], b: dict[str, Any], ignored: tuple[str, ...]) -> list[str]:
    own, other = ({"dtype": one.get("dtype"), **one.get("options", {})} for one in (a, b))
    differing = [name for name in own if name in other and name not in ignored and own[name] != other[name]]
    return [f"They were made with different options: {', '.join(differing)}."] * bool(differing)


def _verdict(result: Any) -> str:
    return result.verdict + f" (by {result.route})" * bool(result.route)


def _names(a: Result, b: Result) -> tuple[str, str]:
    def name(result: Any) -> str:
        about = result.provenance
        own = about.get("model") or getattr(result, "model", None) or getattr(result, "folder", "")
        return own + f"@{about.get('revision')}" * bool(about.get("revision"))

    own, other = name(a), name(b)
    return (own, other) if own != other else (f"{own} (A)".strip(), f"{other} (B)".strip())
