"""Grades `explain` on a hand-built model whose mechanism was planted, and so is known.

A mechanism gives, for each role, its `nodes`, the span that they `reads` and the span where they `writes`. An
explanation is right if each of its groups holds nodes of one role at that role's spans, and if no node of the circuit
is left out of the groups. A head that suppresses the answer may be left out, since it is weak.
"""

import warnings
from collections.abc import Mapping
from typing import Any

from circuits.errors import CircuitsWarning
from circuits.handbuilt.ioi_model import planted_ioi
from circuits.probe.explanation.explain import explain
from circuits.probe.explanation.explanation import Explanation
from circuits.probe.nodes import depth, parse_node
from circuits.probe.tasks.task import Task
from circuits.studies.grades import MISSED, RIGHT, WRONG

Mechanism = Mapping[str, Mapping[str, Any]]
_SUPPRESSORS = "suppressor_heads"


def grade_ioi(seed: int, disguise: int | None) -> dict[str, Any]:
    """Find and explain the circuit of the hand-built IOI model, and return a row with the grade under "explain"."""
    ioi = planted_ioi(seed=seed, disguise=disguise)
    explanation = explain(ioi.model, Task.from_prompts(ioi.model, ioi.pairs), seed=seed)
    return {"model": ioi.name, "disguised": disguise is not None, **_graded(explanation, ioi.mechanism)}


def grade_induction(model: Any, truth: Mapping[str, Any], circuit: Any, seed: int) -> dict[str, Any]:
    """Explain a circuit on repeated tokens. `truth` is the `circuit` of a `Planted` that has one."""
    with warnings.catch_warnings(action="ignore", category=CircuitsWarning):  # The grade says what they would.
        explanation = explain(model, circuit=circuit, seed=seed)
    return _graded(explanation, induction_mechanism(truth))


def induction_mechanism(truth: Mapping[str, Any]) -> Mechanism:
    """Return the spans of each role in [A][B] … [A] → [B]: the first A is `changed`, and B is the `answer`.

    A relay reads and writes at one span. That is the `answer` if it passes the previous token on to the keys, which
    only a relay before the last induction head can do. With two routes it may as well belong to the other.
    """
    mechanism = {
        "previous_token_heads": ("changed", "answer"),
        "duplicate_token_heads": ("changed", "END"),
        "induction_heads": ("answer", "END"),
        _SUPPRESSORS: ("answer", "END"),
    }
    roles = {
        role: {"nodes": truth[role], "reads": reads, "writes": writes} for role, (reads, writes) in mechanism.items()
    }
    last_head = max(depth(parse_node(head)) for head in truth["induction_heads"])
    early = [relay for relay in truth["relays"] if depth(parse_node(relay)) < last_head]
    at_answer = [] if truth["route"] == "query" else early
    at_end = [relay for relay in truth["relays"] if truth["route"] != "key" or relay not in early]
    return roles | {
        "relays to the keys": {"nodes": at_answer, "reads": "answer", "writes": "answer"},
        "relays at the end": {"nodes": at_end, "reads": "END", "writes": "END"},
    }


def grade_explanation(explanation: Explanation, mechanism: Mechanism) -> str:
    """Return "wrong" if a group fits no role, and otherwise "missed" if a role's node in the circuit has no group."""

    def fits(group: Mapping[str, Any], name: str, role: Mapping[str, Any]) -> bool:
        has_its_spans = (group["reads"], group["writes"]) == (role["reads"], role["writes"])
        has_its_sign = (group["sign"] < 0) == (name == _SUPPRESSORS)
        return has_its_spans and has_its_sign and set(group["nodes"]) <= set(role["nodes"])

    if not all(any(fits(group, *role) for role in mechanism.items()) for group in explanation.groups):
        return WRONG
    needed = {node for name, role in mechanism.items() if name != _SUPPRESSORS for node in role["nodes"]}
    left_out = {row["node"] for row in explanation.nodes if row["group"] is None}
    return MISSED if needed & left_out or not explanation.groups else RIGHT


def _graded(explanation: Explanation, mechanism: Mechanism) -> dict[str, Any]:
    groups = [{key: group[key] for key in ("nodes", "reads", "writes", "sign")} for group in explanation.groups]
    return {"explain": grade_explanation(explanation, mechanism), "groups": groups}
