"""The patching runs that the checks of an induction circuit are computed from.

All run on *probe sequences*, random tokens in which one segment occurs twice, and score the prediction of the second
copy. Each sequence has two corrupted versions, one for each direction of patching:

- **Resampling** (noising) takes activations from the *donor*, which has other tokens at every position and repeats at
  another distance. It shows what the model cannot do without.
- **Restoring** (denoising) puts activations of the probe sequence into its *unrepeated* version, whose first copy is
  replaced by fresh tokens. It shows what is enough.

A *relay* is a head or MLP that passes a signal on. A path that goes through relays lets them recompute their outputs.
`probes.task(corrupt)` pairs the probe sequences, as the clean prompts, with one of those two versions.
"""

from collections.abc import Mapping
from functools import partial

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from circuits.probe.engine.activation_patching import Patch
from circuits.probe.engine.experiment import Experiment, Outcome
from circuits.probe.engine.interventions import Intervention
from circuits.probe.engine.paired_runs import WatchedAttention
from circuits.probe.engine.path_patching import path_patch
from circuits.probe.model.anatomy.vocabulary import BANNED_LOGIT_GAP
from circuits.probe.model.bridge.adapter import Adapter
from circuits.probe.model.running.readout import Readout
from circuits.probe.nodes import LOGITS, AnyNode, Head
from circuits.probe.patching.direct_attribution import direct_logits
from circuits.probe.tasks.generated.repeated_sequences import RepeatedSequences, clamped_logprobs
from circuits.probe.tasks.metrics import Metric, all_logits, answer_logprobs, hits, top_token
from circuits.probe.tasks.task import Task

PerSequence = Float[np.ndarray, "example"]

# The columns of the values that `resample` returns.
ACCURACY_COLUMN = 0
LOGPROB_COLUMN = 1


def _accuracy_and_logprob(readout: Readout, task: Task, _clean: Readout | None) -> Float[Tensor, "example 2"]:
    """Return the top-1 accuracy and the answer's log-probability, each averaged over the scored positions."""
    return torch.stack([hits(readout, task), clamped_logprobs(readout)], -1).mean(1)


def _centred_answer_logit(readout: Readout, task: Task, _clean: Readout | None) -> Float[Tensor, "example"]:
    """Return the answer's logit minus the mean logit. A banned token's logit, minus infinity, is made finite."""
    answer_logit = readout.logits.gather(-1, task.answers[..., None])[..., 0].clamp(min=-BANNED_LOGIT_GAP)
    return (answer_logit - readout.logits.nan_to_num(neginf=0).mean(-1)).mean(-1)


_ACCURACY_BY_POSITION = Metric("accuracy", top_token, lambda readout, task, _clean: hits(readout, task))
_ACCURACY_AND_LOGPROB = Metric(
    "accuracy and log-probability", partial(answer_logprobs, top=True), _accuracy_and_logprob
)
_CENTRED_ANSWER_LOGIT = Metric("the answer's logit over the average token's", all_logits, _centred_answer_logit)


def restoring_experiment(adapter: Adapter, probes: RepeatedSequences, *, score_intact: bool) -> Experiment:
    """Set up patching from the probe sequences into their unrepeated versions, scored by accuracy at each position.

    In its outcome, `base` is the unrepeated run. With `score_intact`, `source` is the accuracy on the probe sequences.
    """
    task = probes.task(probes.unrepeated)
    return Experiment(adapter, task, _ACCURACY_BY_POSITION, "denoise", score_source=score_intact)


def resample(
    adapter: Adapter, probes: RepeatedSequences, heads: tuple[Head, ...], interventions: Mapping[str, Intervention]
) -> Outcome[str]:
    """Run the probe sequences intact, and under each intervention with activations from the donor.

    Each run has `values`, [example, (accuracy, log-probability)], and the `attention` of `heads` to the right token,
    [example, head]. The intact run is the outcome's `base`.
    """
    task = probes.task(probes.donor)
    watch = WatchedAttention(heads, probes.induction_keys)
    experiment = Experiment(adapter, task, _ACCURACY_AND_LOGPROB, "noise", watch=watch, score_source=False)
    return experiment.run(interventions, "Removing heads and paths")


def head_ablations(heads: tuple[Head, ...], control_sets: list[tuple[Head, ...]]) -> dict[str, Intervention]:
    """Return interventions that replace the outputs of `heads`, and those of each random set that is compared to them.

    They are named "heads", "control 0", "control 1" and so on.
    """
    ablations: dict[str, Intervention] = {"heads": Patch("z", heads)}
    for draw, control_heads in enumerate(control_sets):
        ablations[f"control {draw}"] = Patch("z", control_heads)
    return ablations


def path_cuts(
    adapter: Adapter,
    senders: tuple[Head, ...],
    receivers: tuple[Head, ...],
    into: str = "k",
    relays: tuple[AnyNode, ...] = (),
) -> dict[str, Intervention]:
    """Return interventions that patch the path from `senders` into each input of `receivers`.

    They are named "into k", "into q" and "into v". With `into="kq"`, "into kq" patches keys and queries together.
    Without senders there are none.
    """
    if not senders:
        return {}
    inputs = ("k", "q", "v", into)
    return {f"into {name}": path_patch(adapter, senders, receivers, name, relays) for name in inputs}


def logit_effects(
    adapter: Adapter,
    probes: RepeatedSequences,
    heads: tuple[Head, ...],
    suppressors: tuple[Head, ...],
    relays: tuple[AnyNode, ...],
) -> tuple[dict[Head, PerSequence], PerSequence]:
    """Measure what heads add to the right token's logit, relative to the average token's.

    Without relays, this is direct logit attribution. With them, the path from the heads through the relays to the
    logits is restored in the unrepeated run.

    `suppressors` are heads that attend like induction heads and lower the token.

    Returns the effect of each of `heads` and `suppressors` alone, and that of all `heads` together.
    """
    task = probes.task(probes.unrepeated)
    measured = (*heads, *suppressors)
    if not relays:
        direct, _ = direct_logits(adapter, task)
        return {head: direct[head] for head in measured}, np.sum([direct[head] for head in heads], 0)

    groups = [heads, *((head,) for head in measured)]
    paths = {group: path_patch(adapter, group, (LOGITS,), "in", relays) for group in groups}
    experiment = Experiment(adapter, task, _CENTRED_ANSWER_LOGIT, "denoise", score_source=False)
    outcome = experiment.run(paths, "Following their outputs")
    return {head: outcome.effect((head,)) for head in measured}, outcome.effect(heads)
