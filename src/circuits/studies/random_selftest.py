"""The verdict and the search, marked on random planted models."""

import warnings
from typing import Any

from circuits.errors import CircuitsWarning
from circuits.handbuilt import Planted
from circuits.handbuilt.planted_models import ROLES
from circuits.probe.discovery.discover import discover
from circuits.probe.induction.confirm import confirm
from circuits.probe.induction.verdict import Verdict
from circuits.probe.nodes import execution_order, parse_node

RIGHT, MISSED, WRONG = "right", "missed", "wrong"


def found_by(verdict: Verdict, plant: Planted) -> dict[str, Any]:
    """In the form of `plant.circuit`."""
    found = {key: getattr(verdict, key) for key in plant.circuit}
    return found | {role: sorted(found[role], key=lambda name: execution_order(parse_node(name))) for role in ROLES}


def mark_both(plant: Planted, seed: int) -> dict[str, Any]:
    """A verdict is `missed` if it is unconfirmed, and `wrong` if it is anything else but the truth in every list.

    A search is `wrong` if its edges and backups hold a node that is not in the circuit, and `missed` if they lack one.
    It may keep or drop a suppressor.
    """
    found = found_by(confirm(plant.model, seed=seed), plant)
    with warnings.catch_warnings(action="ignore", category=CircuitsWarning):
        circuit = discover(plant.model, seed=seed)
    nodes = circuit._among(circuit.edges + circuit.backups)
    planted = {role: set(plant.circuit[role] or ()) for role in ROLES}
    optional = planted.pop("suppressor_heads")
    true = set().union(*planted.values())
    return {
        "model": plant.name,
        "description": plant.description,
        "verdict": RIGHT if found == plant.circuit else MISSED if found["verdict"] == "unconfirmed" else WRONG,
        "discover": WRONG if set(nodes) - true - optional else MISSED if true - set(nodes) else RIGHT,
        "truth": plant.circuit,
        "found": found,
        "discovered": nodes,
    }
