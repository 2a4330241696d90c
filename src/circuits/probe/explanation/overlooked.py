"""Finds, by exact runs, the nodes that matter although the gradients left them out of every group.

That happens where a softmax is saturated on the whole way from the corrupt prompt to the clean one, as it is when both
prompts repeat a token in the same place. The nodes in no group are cut together, and a set that matters is halved.
"""

from collections.abc import Sequence

import numpy as np

from circuits.probe.explanation import settings
from circuits.probe.explanation.grouping import Group, ungrouped_nodes
from circuits.probe.explanation.span_runner import SpanRunner


def overlooked_nodes(groups: Sequence[Group], span_runner: SpanRunner) -> list[int]:
    """Return nodes that have an effect alone, and small sets whose halves stand in for each other."""
    circuit = span_runner.circuit
    least = settings.weakest_effect(len(groups))

    def effect_of(nodes: list[int]) -> float:
        (effect,) = span_runner.effects([circuit.everywhere() & np.isin(circuit.sender, nodes)])
        return abs(effect.value)

    ungrouped = ungrouped_nodes(circuit, groups)
    to_halve = [ungrouped] if ungrouped and effect_of(ungrouped) >= least else []
    overlooked: list[int] = []
    n_tests = 0
    while to_halve:
        nodes = to_halve.pop()
        if len(nodes) == 1 or n_tests >= settings.MOST_SET_TESTS:
            overlooked += nodes
            continue
        halves = nodes[: len(nodes) // 2], nodes[len(nodes) // 2 :]
        n_tests += len(halves)
        effects = [effect_of(half) for half in halves]
        to_halve += [half for half, effect in zip(halves, effects, strict=True) if effect >= least]
        # Halves whose effects add up to the set's are weak nodes. If they fall far short, each stands in for the other.
        if max(effects) < least and sum(effects) < settings.MAINLY * effect_of(nodes):
            overlooked += nodes
    return overlooked
