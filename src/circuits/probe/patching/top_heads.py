"""`patch_heads(top=...)`: patches exactly only those heads that attribution patching ranks highest.

1. Patch the `top` heads of the ranking.
2. Find the highest ratio of measured effect to ranking score so far. At that ratio, some heads further down the
   ranking might still be among the ten largest effects. Patch the next few of those, and repeat, up to twice
   `top` heads in all. If `top` is under ten, this step is skipped.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from jaxtyping import Float

from circuits.probe.engine.experiment import Experiment, Outcome
from circuits.probe.engine.interventions import Intervention

LayerAndHead = tuple[int, int]
_N_LARGEST = 10  # The number of largest effects that must not be missed.
_MAX_TIMES_TOP = 2  # Step 2 may raise the number of patched heads to so many times `top`.
_HEADS_PER_ROUND = 8


def patch_top_heads(
    experiment: Experiment,
    patches: Mapping[LayerAndHead, Intervention],
    ranking_scores: Float[np.ndarray, "layer head"],
    top: int,
) -> Outcome[LayerAndHead]:
    """Runs the patches of the `top` heads by score, and of others that could still be among the ten largest effects."""
    ranking = sorted(patches, key=lambda head: -ranking_scores[head])
    outcome = experiment.run({head: patches[head] for head in ranking[:top]})
    while _N_LARGEST <= len(outcome.patched) < len(ranking):
        effects = {head: abs(outcome.effect(head).mean()) for head in outcome.patched}
        effect_to_beat = sorted(effects.values())[-_N_LARGEST]
        ratios = [effect / ranking_scores[head] for head, effect in effects.items() if ranking_scores[head] > 0]
        highest_ratio = max(ratios, default=0)

        next_heads = ranking[len(effects) : _MAX_TIMES_TOP * top][:_HEADS_PER_ROUND]
        contenders = [head for head in next_heads if highest_ratio * ranking_scores[head] > effect_to_beat]
        if not contenders:
            break
        further = experiment.run({head: patches[head] for head in contenders})
        outcome = replace(outcome, patched=outcome.patched | further.patched)
    return outcome
