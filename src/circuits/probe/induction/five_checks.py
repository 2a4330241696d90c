"""The five checks of the verdict. Each is a measurement, a rule and a sentence.

A rule must hold at the unfavourable end of the 95% interval.
"""

from collections.abc import Mapping
from functools import partial

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from circuits.probe.checks import FAIL, NOT_APPLICABLE, PASS, Bar, Check
from circuits.probe.engine.activation_patching import Patch
from circuits.probe.engine.experiment import Experiment, Outcome
from circuits.probe.engine.interventions import Intervention
from circuits.probe.engine.paired_runs import WatchedAttention
from circuits.probe.engine.path_patching import path_patch
from circuits.probe.model.anatomy.vocabulary import BANNED
from circuits.probe.model.bridge.adapter import Adapter
from circuits.probe.model.running.readout import Readout
from circuits.probe.nodes import LOGITS, AnyNode, Head, names
from circuits.probe.patching.direct_attribution import direct_logits
from circuits.probe.stats import Estimate, contributions, estimate, proportion
from circuits.probe.tasks.generated.repeated_sequences import RepeatedSequences, clamped_logprobs
from circuits.probe.tasks.metrics import Metric, all_logits, answer_logprobs, hits
from circuits.probe.tasks.task import Task

ABOVE_CHANCE = 0.1
MOST = 0.5
FAR_MORE = 2.0

_INPUTS = {"k": "keys", "q": "queries", "v": "values", "kq": "keys and queries"}
_BOTH = Metric(
    "accuracy and log-probability",
    partial(answer_logprobs, top=True),
    lambda read, task, _: torch.stack([hits(read, task), clamped_logprobs(read)], -1).mean(1),
)


def _lift(read: Readout, task: Task, _clean: Readout | None) -> Float[Tensor, "example"]:
    own = read.logits.gather(-1, task.answers[..., None])[..., 0].clamp(min=-BANNED)
    return (own - read.logits.nan_to_num(neginf=0).mean(-1)).mean(-1)


_LIFT = Metric("the answer's logit over the average token's", all_logits, _lift)


def _decided(
    name: str, bars: list[Bar], summary: str, rule: str, each: Float[np.ndarray, "example"], **measurements: Estimate
) -> Check:
    status, key = (
        PASS if all(bar.holds for bar in bars) else FAIL,
        (proportion if name == "behaviour" else estimate)(each),
    )
    rule += "; the unfavourable end of the 95% interval must clear the bar"
    return Check(
        name, status, summary, rule, key.value, key.low, key.high, measurements, tuple(bars), tuple(each.tolist())
    )


def unsupported(name: str, obstacle: str) -> Check:
    return Check(name, NOT_APPLICABLE, f"This cannot be measured exactly on this model: {obstacle}.")


def behaviour(with_repeat: Float[np.ndarray, "example"], without: Float[np.ndarray, "example"], tokens: int) -> Check:
    intact, unrepeated = proportion(with_repeat), proportion(without)
    chance = max(1 / tokens, unrepeated.value)
    return _decided(
        "behaviour",
        [Bar("accuracy, at the low end", intact.low, chance + ABOVE_CHANCE)],
        f"It predicts {intact:.0%} of a repeated random segment, and {unrepeated.value:.0%} of the same tokens "
        "when they have not come before.",
        f"accuracy over {ABOVE_CHANCE * 100:.0f} points above chance, which is {chance:.0%}",
        with_repeat,
        intact=intact,
        no_repeat=unrepeated,
        chance=Estimate(1 / tokens, 1 / tokens, 1 / tokens),
    )


def damage(
    adapter: Adapter, probes: RepeatedSequences, heads: tuple[Head, ...], cuts: Mapping[str, Intervention]
) -> Outcome[str]:
    """Resamples from the donor sequences. The last axis of the values is (accuracy, log-probability)."""
    watch = WatchedAttention(heads, probes.induction_keys)
    experiment = Experiment(adapter, probes.task(probes.donor), _BOTH, "noise", watch=watch, score_source=False)
    return experiment.run(cuts, "Removing heads and paths")


def ablations(heads: tuple[Head, ...], controls: list[tuple[Head, ...]]) -> dict[str, Intervention]:
    return {"heads": Patch("z", heads), **{f"control {draw}": Patch("z", drawn) for draw, drawn in enumerate(controls)}}


def necessity(outcome: Outcome[str], heads: tuple[Head, ...], control_sets: list[tuple[Head, ...]]) -> Check:
    """`outcome` is the `damage` done by the `ablations` of these heads and sets."""
    intact, resampled = outcome.base.values[:, 0], outcome["heads"].values[:, 0]
    controls = np.array([outcome[f"control {draw}"].values[:, 0] for draw in range(len(control_sets))])
    removed = estimate(each := contributions(intact - resampled, per=intact))
    bars = [Bar("accuracy removed, at the low end", removed.low, MOST)]
    found = {"intact": proportion(intact), "heads_resampled": proportion(resampled)}
    summary = (
        f"Giving {_count(len(heads), 'candidate head')} outputs from another sequence takes accuracy from "
        f"{intact.mean():.0%} to {resampled.mean():.0%}, which removes {removed:.0%} of it. "
    )
    if len(controls):
        found["random_heads"] = proportion(controls.mean(0))
        found["worst_random_heads"] = proportion(controls[controls.mean(1).argmin()])
        by_chance = estimate(intact - controls.mean(0), per=intact)
        bars += [
            Bar("the same, against twice the high end of random heads", removed.low, FAR_MORE * by_chance.high),
            Bar("accuracy left by the worst draw, against these heads'", controls.mean(1).min(), resampled.mean()),
        ]
        summary += (
            f"Doing so to {_count(len(control_sets[0]), 'other head')} leaves {controls.mean():.0%} "
            f"({len(controls)} random draws, the worst {found['worst_random_heads'].value:.0%})."
        )
    else:
        summary += "These layers have no other head to compare with."
    rule = "removes over half of the accuracy, twice what random heads remove, and more than any one draw"
    return _decided("necessity", bars, summary, rule, each, **found)


def sufficiency(
    intact: Float[np.ndarray, "example"], corrupt: Float[np.ndarray, "example"], restored: Float[np.ndarray, "example"]
) -> Check:
    share = estimate(each := contributions(restored - corrupt, per=intact - corrupt))
    return _decided(
        "sufficiency",
        [Bar("accuracy restored, at the low end", share.low, MOST)],
        f"With the first copy replaced, accuracy is {corrupt.mean():.0%}. Putting back only these heads' outputs "
        f"brings it to {restored.mean():.0%}, which restores {share:.0%} of what was lost.",
        "restores over half of the lost accuracy",
        each,
        intact=proportion(intact),
        no_repeat=proportion(corrupt),
        heads_restored=proportion(restored),
    )


def paths(
    adapter: Adapter,
    senders: tuple[Head, ...],
    receivers: tuple[Head, ...],
    into: str = "k",
    relays: tuple[AnyNode, ...] = (),
) -> dict[str, Intervention]:
    """Into each input, and `into` those that are thought to carry the signal."""
    return {f"into {site}": path_patch(adapter, senders, receivers, site, relays) for site in (*"kqv", into) if senders}


def composition(
    into: str,
    senders: tuple[Head, ...],
    outcome: Outcome[str],
    relays: tuple[AnyNode, ...] = (),
    unrepeated: Float[np.ndarray, "example"] | None = None,
) -> Check:
    """`outcome` is the `damage` done by the `paths` from these senders. With the attention that the same positions
    get when `unrepeated`, only what is above that can be lost."""
    if not senders:
        return Check("composition", FAIL, "No previous-token or duplicate-token head feeds them.")
    intact, attended, sites = outcome.base.values[:, 0], outcome.base.attention.mean(-1), dict.fromkeys((*"kqv", into))
    accuracy = {site: outcome[f"into {site}"].values[:, 0] for site in sites}
    nats_lost = {site: -outcome.effect(f"into {site}")[:, 1] for site in sites}
    attention = {site: outcome[f"into {site}"].attention.mean(-1) for site in sites}
    attention_lost = {site: attended - attention[site] for site in sites}
    rivals, keys = (
        [site for site in sites if site not in into],
        {site: _INPUTS[site].replace(" ", "_") for site in sites},
    )

    removed = estimate(each := contributions(intact - accuracy[into], per=intact))
    blinded = estimate(attention_lost[into], per=attended - (0 if unrepeated is None else unrepeated))
    # Sizes of damage are compared in log-probability. Accuracy stops falling at zero, and in a model whose
    # answers are narrow wins, a slight disturbance takes much of it.
    leads = [
        Bar(f"{what} lost beyond twice that by the {_INPUTS[site]}, at the low end", lead.low, 0, unit)
        for what, lost, unit in (("attention", attention_lost, "share"), ("log-probability", nats_lost, "nats"))
        for site in rivals
        for lead in [estimate(lost[into] - FAR_MORE * lost[site])]
    ]
    return _decided(
        "composition",
        [
            Bar("accuracy removed, at the low end", removed.low, MOST),
            Bar("attention removed, at the low end", blinded.low, MOST),
            *leads,
        ],
        f"Cutting the path from {', '.join(names(senders))}{_through(relays)} into their {_INPUTS[into]} "
        "takes their attention to the "
        f"right token from {attended.mean():.2f} to {attention[into].mean():.2f} and accuracy to "
        f"{accuracy[into].mean():.0%}, which removes {removed:.0%} of it. The same cut leaves "
        + " and ".join(f"{accuracy[site].mean():.0%} through their {_INPUTS[site]}" for site in rivals)
        + ".",
        f"removes over half of the attention{'' if unrepeated is None else ' above its null'} and of the accuracy, and "
        "costs twice the attention and log-probability that either other input does",
        each,
        intact=proportion(intact),
        **{f"into_{keys[site]}": proportion(accuracy[site]) for site in sites},
        **{f"nats_lost_into_{keys[site]}": estimate(nats_lost[site]) for site in sites},
        attention_intact=proportion(attended),
        **{f"attention_into_{keys[site]}": proportion(attention[site]) for site in sites},
    )


def copying(
    adapter: Adapter,
    probes: RepeatedSequences,
    heads: tuple[Head, ...],
    suppressors: tuple[Head, ...],
    relays: tuple[AnyNode, ...] = (),
) -> Check:
    """Without relays, what the heads write is read off. With them, it is put into a run that has no repeat."""
    task, each = probes.task(probes.unrepeated), (*heads, *suppressors)
    if relays:
        cuts = {own: path_patch(adapter, own, (LOGITS,), "in", relays) for own in (heads, *((head,) for head in each))}
        outcome = Experiment(adapter, task, _LIFT, "denoise", score_source=False).run(cuts, "Following their outputs")
        logits, total = {head: outcome.effect((head,)) for head in each}, outcome.effect(heads)
    else:
        direct, _ = direct_logits(adapter, task)
        logits, total = {head: direct[head] for head in each}, np.sum([direct[head] for head in heads], 0)
    how = f"directly and{_through(relays)}," if relays else "straight"
    summary = f"Their outputs add {estimate(total):+.1f}{',' * bool(relays)} {how} to the right token's logit."
    if suppressors:
        against = sum(logits[head].mean() for head in suppressors)
        verb = "attends the same way and lowers" if len(suppressors) == 1 else "attend the same way and lower"
        summary += f" {', '.join(names(suppressors))} {verb} it "
        summary += f"({against:+.1f})." if round(against, 1) < 0 else "through later layers."
    rule = f"{'their effect along those paths' if relays else 'the sum of their direct effects'} is above zero"
    return _decided(
        "copying",
        [Bar("their total, at the low end", estimate(total).low, 0, "logits")],
        summary,
        rule,
        total,
        **{str(head): estimate(logits[head]) for head in each},
    )


def _through(relays: tuple[AnyNode, ...]) -> str:
    return f" through {', '.join(names(relays)) if len(relays) < 6 else f'{len(relays)} relays'}" if relays else ""


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
