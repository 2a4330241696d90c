"""A sweep that measures only the heads which gradients point to, and more of them where the cut-off is in doubt."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from jaxtyping import Float

from circuits.probe.engine.experiment import Experiment, Outcome
from circuits.probe.engine.interventions import Intervention

Cell = tuple[int, int]
LARGEST = 10  # The effects that a screened sweep must not miss.
_MOST_TIMES_TOP = 2  # Doubt may raise the number of measured heads to so many times `top`.
_HEADS_PER_ROUND = 8


def measure_best(
    experiment: Experiment, patches: Mapping[Cell, Intervention], scores: Float[np.ndarray, "layer head"], top: int
) -> Outcome[Cell]:
    """Measures the `top` heads by their screening scores, and then those that could still be among the ten largest.

    A head could be, if it would reach the tenth largest effect at the highest ratio of effect to score seen so far.
    """
    ranked = sorted(patches, key=lambda cell: -scores[cell])
    outcome = experiment.run({cell: patches[cell] for cell in ranked[:top]})
    while LARGEST <= len(outcome.patched) < len(ranked):
        effects = {cell: abs(outcome.effect(cell).mean()) for cell in outcome.patched}
        cut_off = sorted(effects.values())[-LARGEST]
        ratio = max((effect / scores[cell] for cell, effect in effects.items() if scores[cell] > 0), default=0)
        waiting = ranked[len(effects) : _MOST_TIMES_TOP * top][:_HEADS_PER_ROUND]
        doubtful = [cell for cell in waiting if ratio * scores[cell] > cut_off]
        if not doubtful:
            break
        more = experiment.run({cell: patches[cell] for cell in doubtful})
        outcome = replace(outcome, patched=outcome.patched | more.patched)
    return outcome
