"""Grades `confirm`, `discover` and `explain` on a hand-built model whose induction circuit is known.

`confirm` tests for an induction circuit, and returns a `Verdict` that lists its heads and MLPs by role. `discover`
searches for the edges that a task needs. `explain` sorts the nodes of that circuit into groups. The self-test
grades all three on randomly drawn models.

The truth, `planted_model.circuit`, is a dict of what `confirm` should say. It has the "verdict" ("confirmed" or
"absent"), the "route" (whether earlier heads feed the induction heads' keys, their queries or both), and a list of
nodes under each of `ROLES`, such as "induction_heads", "previous_token_heads" and "relays".
"""

import warnings
from typing import Any

from circuits.errors import CircuitsWarning
from circuits.handbuilt.planted_models import ROLES, Planted
from circuits.probe.discovery.discover import discover
from circuits.probe.induction.confirm import confirm
from circuits.probe.induction.verdict import Verdict
from circuits.probe.nodes import execution_order, parse_node
from circuits.studies.explanation_selftest import grade_induction
from circuits.studies.grades import MISSED, RIGHT, WRONG


def reported_circuit(verdict: Verdict, planted_model: Planted) -> dict[str, Any]:
    """Return what a verdict says, with the keys and the order of nodes of the ground truth `planted_model.circuit`."""
    reported = {key: getattr(verdict, key) for key in planted_model.circuit}
    for role in ROLES:
        reported[role] = sorted(reported[role], key=lambda name: execution_order(parse_node(name)))
    return reported


def grade_methods(planted_model: Planted, seed: int) -> dict[str, Any]:
    """Run the methods on the model, and return a row with their grades, their answers and the truth.

    "verdict" and "discover" hold the grades of `confirm` and `discover`. "found" and "discovered" hold their answers.
    A model that has a circuit also gets the grade of `explain`, and its "groups".
    """
    reported = reported_circuit(confirm(planted_model.model, seed=seed), planted_model)
    # `discover` warns when it finds no circuit. Here the grade says so, and some models have none to find.
    with warnings.catch_warnings(action="ignore", category=CircuitsWarning):
        circuit = discover(planted_model.model, seed=seed)
    # Backups are edges outside the circuit that can take over when a part of it is ablated.
    discovered_nodes = circuit._nodes_of(circuit.edges + circuit.backups)
    row = {
        "model": planted_model.name,
        "description": planted_model.description,
        "verdict": _grade_verdict(reported, planted_model.circuit),
        "discover": _grade_discovery(set(discovered_nodes), planted_model.circuit),
        "truth": planted_model.circuit,
        "found": reported,
        "discovered": discovered_nodes,
        "exact_runs": circuit.provenance["exact_runs"],
    }
    if planted_model.circuit["route"] is None:
        return row
    return row | grade_induction(planted_model.model, planted_model.circuit, circuit, seed)


def _grade_verdict(reported: dict[str, Any], truth: dict[str, Any]) -> str:
    """Grade a verdict: missed if it is "unconfirmed", and else right only if its route and every list of nodes are.

    "unconfirmed" means that the model predicts repeats but a causal check failed, so no circuit is claimed.
    """
    if reported == truth:
        return RIGHT
    if reported["verdict"] == "unconfirmed":
        return MISSED
    return WRONG


def _grade_discovery(discovered_nodes: set[str], truth: dict[str, Any]) -> str:
    """Grade a search: wrong if it holds a node from outside the circuit, and otherwise missed if it lacks one.

    It may keep or drop a suppressor, a head that attends like an induction head and lowers the right token.
    """
    optional_nodes = set(truth["suppressor_heads"])
    required_nodes = {node for role in ROLES if role != "suppressor_heads" for node in truth[role]}
    if discovered_nodes - required_nodes - optional_nodes:
        return WRONG
    if required_nodes - discovered_nodes:
        return MISSED
    return RIGHT
