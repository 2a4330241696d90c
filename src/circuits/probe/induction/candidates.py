"""Choose the candidate induction heads, which causal checks will then test on other sequences.

Heads are judged on *probe sequences*: random tokens in which one segment occurs twice. Their *unrepeated* version has
the first copy replaced by fresh tokens. A head has the *induction pattern* if, in the second copy, it attends to the
token that followed the current token in the first copy. That token is the right prediction. Such a head is

- an *induction head* if it raises that token, and
- a *suppressor* if it lowers it.

There are two ways to choose. `choose_by_label` takes the heads that `score_heads` labels "induction", and suits most
models. `choose_by_patching` also accepts a faint pattern, and serves for the heads that a circuit search turns up.
"""

from collections.abc import Iterable

import numpy as np
from jaxtyping import Float

from circuits.probe.attention.head_scores import HeadScores
from circuits.probe.engine.activation_patching import Patch
from circuits.probe.engine.experiment import Experiment, Outcome
from circuits.probe.engine.paired_runs import WatchedAttention
from circuits.probe.model.bridge.adapter import Adapter
from circuits.probe.nodes import Head, parse_head
from circuits.probe.stats import Estimate, estimate, interval
from circuits.probe.tasks.generated.repeated_sequences import LOGPROB, RepeatedSequences
from circuits.probe.tasks.metrics import NO_METRIC

CHOOSING_SEQUENCES = 4  # Probe sequences for the patching that picks candidates. The checks use others, and more.

# An attention pattern is present, however faintly, if it gets more than FAINT_RATIO * null + FAINT_MARGIN of a head's
# attention. The null is what the same positions get when there is nothing to find there.
FAINT_RATIO = 1.2
FAINT_MARGIN = 0.002

_MIN_COPYING_SHARE = 0.02  # Of the strongest head's direct effect on the logit. Less counts as no direct effect.
_MIN_NATS = 0.05  # A smaller effect on the right token's log-probability counts as none.
_MIN_SHARE_OUTSIDE = 0.02  # Of what the repeat adds to that. Heads that only leak were seen to move a third as much.


def choose_by_label(
    adapter: Adapter, scores: HeadScores, probes: RepeatedSequences
) -> tuple[tuple[Head, ...], tuple[Head, ...]]:
    """Split the heads labelled "induction" into induction heads and suppressors, highest induction score first.

    Most write straight to the logits, so the sign of their `copying` score decides: what a head adds directly to the
    logits of the tokens that it attends to. A head with no direct effect may still hand the token to later layers, so
    it is judged by patching. If that shows no gain either, the head is left out.
    """
    labelled = [parse_head(name) for name in scores.heads("induction")]
    copying = scores["copying"]
    copying_low = scores["copying_low"]  # The ends of its 95% interval. All three are [layer, head].
    copying_high = scores["copying_high"]
    threshold = _MIN_COPYING_SHARE * max((abs(copying[head]) for head in labelled), default=0)
    raising = {head for head in labelled if copying_low[head] > threshold}
    suppressors = tuple(head for head in labelled if copying_high[head] < -threshold)

    undecided = [head for head in labelled if head not in raising and head not in suppressors]
    if undecided:
        gains = _patch_each_head(adapter, probes, undecided, "denoise", "Testing heads that do not copy directly")
        raising |= {head for head, gain in gains.items() if gain.low > 0 and gain.value > _MIN_NATS}
    return tuple(head for head in labelled if head in raising), suppressors


def choose_by_patching(
    adapter: Adapter, probes: RepeatedSequences, in_circuit: set[Head], each_is_needed: bool
) -> tuple[tuple[Head, ...], tuple[Head, ...]]:
    """Return the model's induction heads and suppressors, however faint their pattern and by any path.

    Each head with the pattern is restored alone in the unrepeated run, and the sign of its effect decides. A head that
    a search left out of its circuit must move a share of the behaviour: among many heads, some leak a little by chance.

    If the circuit is known to need each of its heads, one of them may alone do nothing, or even harm. So if it has
    the pattern, it counts as an induction head, unless both of these hold: restoring it alone lowers the token, and
    removing it from the intact model does not.
    """
    description = "Testing the heads that were found"
    attending = _with_induction_pattern(adapter, probes, tuple(adapter.heads))
    experiment = Experiment(adapter, probes.task(probes.unrepeated), LOGPROB, "denoise")
    outcome = experiment.run({head: Patch("z", (head,)) for head in attending}, description)
    least_outside = max(_MIN_NATS, _MIN_SHARE_OUTSIDE * (outcome.source - outcome.base.values).mean())
    sizeable = {}
    for head in attending:
        gain = estimate(outcome.effect(head))
        if abs(gain.value) > (_MIN_NATS if head in in_circuit else least_outside):
            sizeable[head] = gain
    needed = in_circuit if each_is_needed else set()
    raising = needed | {head for head, gain in sizeable.items() if gain.low > 0}
    suppressors = tuple(head for head, gain in sizeable.items() if gain.high < 0)

    if doubtful := needed & set(suppressors):
        removal_effects = _patch_each_head(adapter, probes, doubtful, "noise", description)
        helpful = {head for head, effect in removal_effects.items() if effect.high < -_MIN_NATS}
        suppressors = tuple(head for head in suppressors if head not in helpful)
    return tuple(head for head in attending if head in raising and head not in suppressors), suppressors


def induction_attention(
    adapter: Adapter, probes: RepeatedSequences, heads: tuple[Head, ...], *, repeated: bool
) -> Float[np.ndarray, "example head"]:
    """Measure each head's attention to the positions where an induction head would look.

    With `repeated=False` the first copy is replaced, which gives the null for that attention.
    """
    tokens = probes.tokens if repeated else probes.unrepeated
    task = probes.task(tokens).copy_with(clean=tokens)  # Nothing is patched, so both prompts of a pair are `tokens`.
    experiment = Experiment(adapter, task, NO_METRIC, "noise", watch=WatchedAttention(heads, probes.induction_keys))
    outcome: Outcome = experiment.run({}, "Watching heads")
    return outcome.base.attention


def _with_induction_pattern(adapter: Adapter, probes: RepeatedSequences, heads: tuple[Head, ...]) -> tuple[Head, ...]:
    """Keep the heads that have the pattern at least faintly, at the low end of the interval. Strongest first."""
    if not heads:
        return ()
    attention = induction_attention(adapter, probes, heads, repeated=True)
    null = induction_attention(adapter, probes, heads, repeated=False)
    _, excess_low, _ = interval((attention - FAINT_RATIO * null).T)
    strongest_first = np.argsort(-attention.mean(0), kind="stable")
    return tuple(heads[index] for index in strongest_first if excess_low[index] > FAINT_MARGIN)


def _patch_each_head(
    adapter: Adapter, probes: RepeatedSequences, heads: Iterable[Head], direction: str, description: str
) -> dict[Head, Estimate]:
    """Patch one head's output at a time, and return the change in the right token's log-probability.

    "denoise" patches from the repeated run into the unrepeated one, and "noise" the other way.
    """
    experiment = Experiment(adapter, probes.task(probes.unrepeated), LOGPROB, direction, score_source=False)
    outcome = experiment.run({head: Patch("z", (head,)) for head in heads}, description)
    return {head: estimate(outcome.effect(head)) for head in outcome.patched}
