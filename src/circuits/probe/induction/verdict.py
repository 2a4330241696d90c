"""Does this model have an induction circuit? The argument, from top to bottom, is `argue`."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jaxtyping import Float

from circuits.errors import require_count, require_seed
from circuits.probe import weights
from circuits.probe.attention.scores import HeadScores, score_probes
from circuits.probe.engine import paths, rounding
from circuits.probe.engine.experiment import Experiment
from circuits.probe.engine.patches import Patch
from circuits.probe.heads import names
from circuits.probe.induction import candidates, checks
from circuits.probe.induction.checks import FAIL, NOT_APPLICABLE, PASS, Check
from circuits.probe.model import folding
from circuits.probe.model.access import opened
from circuits.probe.model.loading import ModelLike
from circuits.probe.model.vocabulary import Vocabulary
from circuits.probe.model.wiring import Wiring
from circuits.probe.tasks.metrics import Metric, hits, likeliest
from circuits.probe.tasks.sequences import generator, repeated
from circuits.results import Result, plain

SEQUENCES, DRAWS = 16, 10
_FED_OTHERWISE = (
    "No head feeds them directly. Earlier layers mix positions without attention and may do that work, but paths "
    "from those layers are not tested."
)
_HITS = Metric("accuracy", likeliest, lambda read, task, _: hits(read, task))


@dataclass(frozen=True)
class Edge:
    """Into a `key` or `query`, `effect` is attention to the right token; into the `output`, logits."""

    sender: str
    receiver: str
    into: str
    effect: float


@dataclass(frozen=True, eq=False, repr=False)
class Verdict(Result):
    """`verdict` is `confirmed`, `unconfirmed` (it predicts repeats, and a check failed) or `absent`."""

    verdict: str
    checks: tuple[Check, ...]
    scores: HeadScores
    accuracy_by_position: Float[np.ndarray, "n"]
    provenance: dict[str, Any]
    route: str | None = None
    induction_heads: tuple[str, ...] = ()
    suppressor_heads: tuple[str, ...] = ()
    previous_token_heads: tuple[str, ...] = ()
    positional_heads: tuple[str, ...] = ()
    duplicate_token_heads: tuple[str, ...] = ()
    edges: tuple[Edge, ...] = ()
    weight_evidence: dict[str, Any] | None = None
    notes: tuple[str, ...] = ()

    @property
    def summary(self) -> str:
        """The verdict in a sentence."""
        model, accuracy = self.provenance["model"], self.checks[0].value
        if self.verdict == "absent":
            return f"{model} shows no induction: it predicts {accuracy:.0%} of a repeat, not far above chance."
        if self.verdict == "unconfirmed":
            failed = " and ".join(check.name for check in self.checks if check.status == FAIL)
            return f"{model} predicts {accuracy:.0%} of a repeat, but no circuit is confirmed: {failed} failed."
        count = len(self.induction_heads)
        heads = f"{self.induction_heads[0]} finds" if count == 1 else f"{count} heads find"
        sentence = f"{model} has an induction circuit: {heads} the token that came next last time"
        feeders = self.previous_token_heads + self.duplicate_token_heads or self.positional_heads
        if self.route is None:
            return f"{sentence}."
        guide = f"the {checks.SENDERS[self.route]} head {feeders[0]}"
        return f"{sentence}, guided by {guide}{f' and {len(feeders) - 1} more' if feeders[1:] else ''}."

    def _rows(self) -> list[dict[str, Any]]:
        return [{key: value for key, value in vars(check).items() if key != "measurements"} for check in self.checks]

    def _content(self) -> dict[str, Any]:
        return {"summary": self.summary, **{key: plain(value) for key, value in vars(self).items() if key != "scores"}}

    def _summary(self) -> str:
        lines = [f"{self.verdict}: {self.summary}"]
        lines += [f"  {check.name} [{check.status.replace('_', ' ')}]: {check.summary}" for check in self.checks]
        return "\n".join([*lines, *(f"  {note}" for note in self.notes)])


def confirm(model: ModelLike, *, seed: int = 0, n_sequences: int = SEQUENCES) -> Verdict:
    """Finds the heads of an induction circuit, then tests them causally on `n_sequences` other sequences.

    The checks concern sets of heads on repeated random tokens. They do not show that each head is needed,
    nor what the heads do on natural text.
    """
    seed = require_seed(seed)
    n_sequences = require_count("the number of sequences", n_sequences, 4, 10_000)
    with opened(model) as wiring:
        return argue(Vocabulary(wiring), seed, n_sequences)


def argue(vocabulary: Vocabulary, seed: int, n_sequences: int = SEQUENCES) -> Verdict:
    wiring = vocabulary.wiring
    choosing = repeated(vocabulary, generator(seed, "choose"), candidates.SEQUENCES)
    testing = repeated(vocabulary, generator(seed, "test"), n_sequences)

    # The candidates: heads that attend to the token after the earlier occurrence, and raise it.
    scores = score_probes(vocabulary, seed)
    heads, suppressors = candidates.by_function(wiring, scores, choosing)

    # 1. Behaviour. Without it there is nothing to explain. (The same runs serve check 3.)
    experiment = Experiment(wiring, testing.task(testing.unrepeated), _HITS, "denoise")
    restoring = experiment.run({"restored": Patch("z", heads)} if heads else {}, "Testing the behaviour")
    intact, unrepeated = restoring.source.mean(-1), restoring.base.values.mean(-1)
    behaviour = checks.behaviour(intact, unrepeated, len(vocabulary.ordinary))
    first = vocabulary.describe_first(vocabulary.start)
    noise = rounding.weigh(experiment, restoring, (intact - unrepeated).mean(), lambda hits: hits.mean(-1))
    provenance = wiring.provenance(
        seed=seed, first_token=first, **testing.settings(), skipped=int(testing.steps[0]), rounding_noise=noise
    )
    notes = _window_notes(scores) + _mixer_notes(wiring)
    verdict = Verdict("absent", (), scores, restoring.source.mean(0), provenance, notes=notes)
    if behaviour.status == FAIL:
        return replace(verdict, checks=_stopped([behaviour], "There is no behaviour to explain."))
    if not heads:
        none = Check("necessity", FAIL, "No head both attends like an induction head and raises the token it finds.")
        stopped = _stopped([behaviour, none], "There are no heads to test.")
        return replace(verdict, verdict="unconfirmed", checks=stopped, suppressor_heads=names(suppressors))

    # Who tells them where to look: previous-token heads through keys, or duplicate-token heads through queries?
    senders = {route: candidates.senders(scores, route, heads) for route in candidates.ROUTES}
    route = "key"
    feeders = candidates.feeders(wiring, choosing, route, senders[route], heads)

    # 2. Necessity: without these heads the behaviour goes, and without as many others it stays.
    spared = {*suppressors, *senders["key"], *senders["query"]}
    controls = candidates.controls(wiring, heads, spared, generator(seed, "control"), DRAWS)
    damaged = checks.damage(
        wiring, testing, heads, checks.ablations(heads, controls) | checks.paths(feeders.heads, heads)
    )
    necessity = checks.necessity(damaged, heads, controls)

    # 3. Sufficiency: their outputs alone bring it back to a sequence that does not repeat.
    sufficiency = checks.sufficiency(intact, unrepeated, restoring["restored"].values.mean(-1))

    # 4. Composition: the path into their keys carries it, and not the other two. Failing that, their queries.
    obstacle = paths.obstacle(wiring, heads, "qkv")
    composition = (
        checks.unsupported("composition", obstacle) if obstacle else checks.composition(route, feeders.heads, damaged)
    )
    if composition.status == FAIL:
        by_query = candidates.feeders(wiring, choosing, "query", senders["query"], heads)
        if by_query.heads:
            cut = checks.damage(wiring, testing, heads, checks.paths(by_query.heads, heads))
            other = checks.composition("query", by_query.heads, cut)
            if other.status == PASS or not feeders.heads:
                route, feeders, composition = "query", by_query, other
    if composition.status == FAIL and not feeders.heads and _mixers(wiring, before=max(heads).layer):
        composition = Check("composition", NOT_APPLICABLE, _FED_OTHERWISE)

    # 5. Copying: what they write raises the right token.
    obstacle = folding.obstacle(wiring)
    copying = (
        checks.unsupported("copying", obstacle) if obstacle else checks.copying(wiring, testing, heads, suppressors)
    )

    results = (behaviour, necessity, sufficiency, composition, copying)
    confirmed = all(check.status != FAIL for check in results)
    by_key = feeders.heads if route == "key" else ()
    further_back = tuple(head for head in by_key if scores["label"][head] == "positional")
    return replace(
        verdict,
        verdict="confirmed" if confirmed else "unconfirmed",
        route=route if confirmed and composition.status == PASS else None,
        checks=results,
        induction_heads=names(heads),
        suppressor_heads=names(suppressors),
        previous_token_heads=names(head for head in by_key if head not in further_back),
        positional_heads=names(further_back),
        duplicate_token_heads=names(feeders.heads if route == "query" else ()),
        edges=(
            *(Edge(str(sender), str(to), route, effect) for (sender, to), effect in feeders.edges.items()),
            *(Edge(head, "output", "output", logits.value) for head, logits in copying.measurements.items()),
        ),
        weight_evidence=weights.evidence(wiring, feeders.heads, heads, candidates.ROUTES[route]),
    )


def _stopped(done: list[Check], reason: str) -> tuple[Check, ...]:
    return (*done, *(Check(name, NOT_APPLICABLE, reason) for name in list(checks.QUESTIONS)[len(done) :]))


def _window_notes(scores: HeadScores) -> tuple[str, ...]:
    layers = np.flatnonzero(scores["out_of_reach"].any(-1))
    if not len(layers):
        return ()
    return (
        f"Layers {', '.join(map(str, layers))} have a window shorter than the distance between the copies: "
        "induction at shorter distances would not be seen there.",
    )


def _mixers(wiring: Wiring, before: int) -> list[int]:
    return [at for at, layer in enumerate(wiring.layers[:before]) if layer.mixes]


def _mixer_notes(wiring: Wiring) -> tuple[str, ...]:
    if not (layers := _mixers(wiring, wiring.n_layers)):
        return ()
    return (
        f"{'Layers' if layers[1:] else 'Layer'} {', '.join(map(str, layers))} can mix positions without attention, "
        "by a "
        "convolution or a linear recurrence. That may do the work of a previous-token or an induction head, and was "
        "not tested.",
    )
