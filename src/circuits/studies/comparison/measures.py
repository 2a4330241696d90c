"""The numbers of a result that can be set beside another's, each under a name that means the same in both."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import singledispatch
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from circuits.probe.attention.head_kinds import scored
from circuits.probe.attention.head_scores import HeadScores
from circuits.probe.discovery.circuit import Circuit, Faithfulness
from circuits.probe.induction.in_context import InContext
from circuits.probe.induction.profiles import LOOSE, Profiles
from circuits.probe.induction.text_result import TextStudy
from circuits.probe.induction.verdict import Verdict
from circuits.probe.patching.effects import Attribution, Effect, Sweep
from circuits.probe.stats import Estimate, estimate, estimate_from_row
from circuits.results import Result

OVERALL, ROLES, HEADS, EDGES = "overall", "roles", "heads", "edges"  # The last two need models of one shape.
ROLE_LISTS = ("induction", "suppressor", "previous_token", "positional", "duplicate_token")
_CHECKS = {
    "behaviour": "accuracy on the repeat",
    "necessity": "removed with the heads",
    "sufficiency": "restored by the heads",
    "composition": "removed with their path",
    "copying": "logits that they add",
}
_NO_MEASURES = ("low", "high", "distance", "sequences")
_CIRCUIT_SCORES = ("induction", "previous_token", "duplicate_token")


class Key(NamedTuple):
    section: str
    name: str
    measure: str
    unit: str


@dataclass(frozen=True)
class Measure:
    """`each` is every example's part in it, and `which` the head that fills a role."""

    estimate: Estimate
    each: Float[np.ndarray, "example"] | None = None
    which: str | None = None


Measures = Iterator[tuple[Key, Measure]]


def _exact(value: float) -> Measure:
    return Measure(Estimate(value, np.nan, np.nan))


def _mean(each: Float[np.ndarray, "example"], which: str | None = None) -> Measure:
    return Measure(estimate(each), each, which)


@singledispatch
def measures(result: Result) -> Measures:
    """Of any table: its rows are named by their first columns, and its other numbers are the measures."""
    for row in result._rows():
        first = next(iter(row))
        naming = [key for key in ("sender", "receiver", "query", "key") if key in row and key != first]
        name = " ".join(str(row[key]) if isinstance(row[key], str) else f"{key} {row[key]}" for key in (first, *naming))
        section = HEADS if first in ("head", "sender") else OVERALL
        for column, value in row.items():
            number = isinstance(value, int | float) and not isinstance(value, bool)
            if number and column not in (first, *naming, *_NO_MEASURES) and not column.endswith(("_low", "_high")):
                ends = (row.get(f"{column}_{end}", row.get(end, np.nan)) for end in ("low", "high"))
                own = HEADS if column[0] == "L" else section
                yield (
                    Key(own, name, column, "attention" if column[0] == "L" else column),
                    Measure(Estimate(value, *ends)),
                )


@measures.register
def _scores(result: HeadScores) -> Measures:
    rows = result._rows()

    def measure(index: int, score: str, which: str | None = None) -> Measure:
        each = result._per_sequence.get(score)
        own = None if each is None else each.reshape(len(rows), -1)[index]
        return Measure(estimate_from_row(rows[index], score), own, which)

    for score in _CIRCUIT_SCORES if rows else ():
        best = int(np.nan_to_num(result[score], nan=-1).argmax())
        words = score.replace("_", "-")
        yield Key(ROLES, f"best {words} head", score, "attention"), measure(best, score, rows[best]["head"])
        yield Key(ROLES, f"heads labelled {words}", "count", "heads"), _exact(len(result.heads(score)))
    for score in dict.fromkeys((*_CIRCUIT_SCORES, "copying", *scored())):
        unit = "attended-token logits" if score == "copying" else f"{score.replace('_', '-')} attention"
        yield from ((Key(HEADS, row["head"], score, unit), measure(index, score)) for index, row in enumerate(rows))


@measures.register
def _verdict(result: Verdict) -> Measures:
    for check in result.checks:
        key = Key(OVERALL, check.name, _CHECKS[check.name], "logits" if check.name == "copying" else "share")
        each = np.array(check.per_sequence) if check.per_sequence else None
        yield key, Measure(Estimate(check.value, check.low, check.high), each)
    for role in ROLE_LISTS:
        heads = getattr(result, f"{role}_heads")
        yield Key(ROLES, f"{role.replace('_', '-')} heads in the verdict", "count", "heads"), _exact(len(heads))
    yield from measures(result.scores)
    for edge in result.edges:
        name, unit = f"{edge.sender} → {edge.receiver}", "logits" if edge.into == "output" else "attention"
        yield Key(EDGES, name + f" ({edge.into})" * (edge.into != "output"), "effect", unit), _exact(edge.effect)


def _runs(result: Effect | Sweep) -> Measures:
    for prompts in ("clean", "corrupt"):
        yield Key(OVERALL, f"{prompts} prompts", result.metric, result.metric), _mean(getattr(result, prompts))


def _cells(cells: dict[str, np.ndarray], others: dict[str, np.ndarray], unit: str) -> Measures:
    cells = {name: each for name, each in cells.items() if not np.isnan(each).any()}
    for role, choose in (("highest", max), ("lowest", min)):
        name = choose(cells, key=lambda name: cells[name].mean(), default=None)
        if name:
            yield Key(ROLES, f"{role} effect", "effect", unit), _mean(cells[name], name)
    yield from ((Key(HEADS, name, "effect", unit), _mean(each)) for name, each in (cells | others).items())


@measures.register
def _effect(result: Effect) -> Measures:
    yield from _runs(result)
    yield Key(OVERALL, "the intervention", "effect", result.metric), _mean(result.per_example)


@measures.register
def _sweep(result: Sweep) -> Measures:
    yield from _runs(result)
    cells = {result._name(*at): result.per_example[at][result._averaged] for at in np.ndindex(result.effects.shape)}
    yield from _cells(cells, result._others, result.metric)


@measures.register
def _attribution(result: Attribution) -> Measures:
    cells = {f"L{at[0]}H{at[1]}": result.per_example[at] for at in np.ndindex(result.logits.shape)}
    return _cells(cells, result._others, "logits")


@measures.register
def _faithfulness(result: Faithfulness) -> Measures:
    for prompts in ("clean", "corrupt"):
        yield Key(OVERALL, f"{prompts} prompts", result.metric, result.metric), _exact(getattr(result, prompts))
    for name, unit in (("faithfulness", "share"), ("kl", "nats")) if result.conditions else ():
        own = estimate_from_row(result.conditions["circuit"], name)
        yield Key(OVERALL, "the circuit", name, unit), Measure(own, result.per_example.get(name))
    yield Key(OVERALL, "the circuit", "count", "edges"), _exact(result.size)


@measures.register
def _circuit(result: Circuit) -> Measures:
    def role(node: str) -> str:
        return result.labels.get(node, "head").replace("_", "-") if node[0] == "L" else node.rstrip("0123456789")

    yield from _faithfulness(result)
    for name, count in Counter(f"{role(edge.sender)} → {role(edge.receiver)}" for edge in result.edges).items():
        yield Key(ROLES, name, "count", "edges"), _exact(count)
    for edge in result.edges:
        name = f"{edge.sender} → {edge.receiver}" + f" ({edge.into})" * (edge.into != "in")
        yield Key(EDGES, name, "score", "faithfulness"), _exact(result.scores[edge])


@measures.register
def _profiles(result: Profiles) -> Measures:
    for column, words in (("match_length", "heads that need a match of"), ("prefers", "heads that prefer the")):
        for value, count in sorted(Counter(row[column] for row in result.heads if row[column]).items()):
            yield Key(ROLES, f"{words} {value}", "count", "heads"), _exact(count)
    for column in ("induction", *LOOSE.values()):
        if rows := [row for row in result.heads if not np.isnan(row[column])]:
            best = max(rows, key=lambda row: row["induction"])
            own = Measure(estimate_from_row(best, column), which=best["head"])
            yield Key(ROLES, f"best head: {column.replace('_', ' ')}", column, "share"), own
    yield from measures.dispatch(object)(result)


@measures.register
def _text(result: TextStudy) -> Measures:
    for code, row in enumerate(result.kinds):
        for name in ("loss", "effect", "random_effect"):
            each = result._table.by_window(code, name) if result._table else None
            yield Key(OVERALL, f"{row['kind']} tokens", name, "nats"), Measure(estimate_from_row(row, name), each)


@measures.register
def _in_context(result: InContext) -> Measures:
    for name in ("intact", "without_heads", "random_heads", "difference", "random_difference"):
        if (own := getattr(result, name)) is not None:
            yield Key(OVERALL, name.replace("_", " "), "score", "nats"), Measure(own)


def members(result: Any) -> dict[str, list[str]]:
    """The sets that a head, a node or an edge can enter or leave."""
    if isinstance(result, Verdict):
        return {name: list(getattr(result, name)) for name in (*(f"{role}_heads" for role in ROLE_LISTS), "relays")}
    if isinstance(result, HeadScores):
        return {f"labelled_{label}": list(result.heads(label)) for label in _CIRCUIT_SCORES}
    if isinstance(result, Circuit):
        edges = [key.name for key, _ in measures(result) if key.section == EDGES]
        return {"nodes": list(result.nodes), "edges": edges}
    return {"ablated_heads": list(result.heads)} if isinstance(result, TextStudy | InContext) else {}
