"""Does this model have an induction circuit? The argument, from top to bottom, is `argue`."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float

from circuits import memory
from circuits.errors import CircuitsWarning, require_count, require_seed
from circuits.probe.attention.head_scores import HeadScores, score_on_repeats
from circuits.probe.checks import FAIL, NOT_APPLICABLE, PASS, Check
from circuits.probe.discovery import model_graph
from circuits.probe.discovery.search import is_small
from circuits.probe.engine import path_patching, rounding
from circuits.probe.engine.activation_patching import Patch
from circuits.probe.engine.experiment import Experiment, Outcome
from circuits.probe.induction import candidates, five_checks, role_tracing
from circuits.probe.induction.candidates import ROUTES
from circuits.probe.induction.questions import QUESTIONS
from circuits.probe.induction.verdict import PathEffect, Verdict
from circuits.probe.model.anatomy import folding
from circuits.probe.model.anatomy.vocabulary import Vocabulary
from circuits.probe.model.bridge.adapter import Adapter
from circuits.probe.model.loading.any_model import ModelLike
from circuits.probe.model.running.access import open_model
from circuits.probe.nodes import AnyNode, Head, names, parse_head
from circuits.probe.tasks.generated.repeated_sequences import RepeatedSequences, draw_repeated, random_generator
from circuits.probe.tasks.metrics import Metric, hits, top_token
from circuits.probe.weights.composition import weight_evidence
from circuits.provenance import records_options

SEQUENCES, DRAWS = 16, 10
_FED_OTHERWISE = (
    "No head feeds them directly. Earlier layers mix positions without attention and may do that work, but paths "
    "from those layers are not tested."
)
_HITS = Metric("accuracy", top_token, lambda read, task, _: hits(read, task))


@records_options
def confirm(model: ModelLike, *, seed: int = 0, n_sequences: int = SEQUENCES, search: bool = True) -> Verdict:
    """Finds the heads of an induction circuit, then tests them causally on `n_sequences` other sequences.

    If the usual shape fails a check, the circuit is searched for, unless `search` is off. On a model of GPT-2's size
    that takes minutes. A very small model is always searched.

    The checks concern sets of heads on repeated random tokens. They do not show that each head is needed,
    nor what the heads do on natural text.
    """
    seed = require_seed(seed)
    n_sequences = require_count("the number of sequences", n_sequences, 4, 10_000)
    with open_model(model) as adapter:
        return make_verdict(Vocabulary(adapter), seed, n_sequences, search)


@dataclass(frozen=True)
class _Case:
    """What both arguments start from. `intact` and `unrepeated` are accuracies on the `testing` sequences."""

    adapter: Adapter
    seed: int
    choosing: RepeatedSequences
    testing: RepeatedSequences
    intact: Float[np.ndarray, "example"]
    unrepeated: Float[np.ndarray, "example"]
    opening: Verdict  # With the first check.

    def controls(self, heads: tuple[Head, ...], *spared: AnyNode) -> list[tuple[Head, ...]]:
        feeding = (head for route in ROUTES for head in candidates.senders(self.opening.scores, route, heads))
        return candidates.controls(
            self.adapter, heads, {*spared, *feeding}, random_generator(self.seed, "control"), DRAWS
        )


def make_verdict(vocabulary: Vocabulary, seed: int, n_sequences: int = SEQUENCES, search: bool = True) -> Verdict:
    adapter = vocabulary.adapter
    choosing = draw_repeated(vocabulary, random_generator(seed, "choose"), candidates.SEQUENCES)
    testing = draw_repeated(vocabulary, random_generator(seed, "test"), n_sequences)

    # The candidates: heads that attend to the token after the earlier occurrence, and raise it.
    scores = score_on_repeats(vocabulary, seed)
    heads, suppressors = candidates.by_function(adapter, scores, choosing)

    # 1. Behaviour. Without it there is nothing to explain. (The same runs serve check 3.)
    experiment = _restoring(adapter, testing)
    restoring = experiment.run({"restored": Patch("z", heads)} if heads else {}, "Testing the behaviour")
    intact, unrepeated = restoring.source.mean(-1), restoring.base.values.mean(-1)
    behaviour = five_checks.behaviour(intact, unrepeated, len(vocabulary.ordinary))
    first = vocabulary.describe_first(vocabulary.first_token)
    noise = rounding.measure_noise(experiment, restoring, (intact - unrepeated).mean(), lambda hits: hits.mean(-1))
    provenance = adapter.provenance(
        seed=seed, first_token=first, **testing.settings(), skipped=int(testing.scored_offsets[0]), rounding_noise=noise
    )
    notes = _window_notes(scores) + _mixer_notes(adapter)
    verdict = Verdict("absent", (behaviour,), scores, restoring.source.mean(0), provenance, notes=notes)
    if behaviour.status == FAIL:
        return replace(verdict, checks=_stopped([behaviour], "There is no behaviour to explain."))

    # The other four checks, first on the usual shape.
    case = _Case(adapter, seed, choosing, testing, intact, unrepeated, verdict)
    verdict = _directly(case, heads, suppressors, restoring)

    # If that fails, along whatever a search finds. Where it is cheap, a search also looks for what was overlooked.
    failed = verdict.verdict != "confirmed"
    if not search or not (failed or is_small(adapter)):
        return verdict
    with memory.optional("The search for other shapes of circuit") as missing:
        return _after_search(vocabulary, case, verdict)
    warnings.warn(missing[0], CircuitsWarning, stacklevel=4)
    verdict.provenance["search_missing"] = True
    return _noted(verdict, missing[0])


@memory.retried_in_smaller_batches
def _after_search(vocabulary: Vocabulary, case: _Case, direct: Verdict) -> Verdict:
    """The verdict on what a search finds, where that is better than the `direct` one on the usual shape."""
    failed = direct.verdict != "confirmed"
    if obstacle := model_graph.why_edges_unsupported(case.adapter):
        return _noted(direct, f"No other shape of circuit could be searched for: {obstacle}.") if failed else direct
    searching = draw_repeated(vocabulary, random_generator(case.seed, "search"), role_tracing.SEQUENCES)
    roles = role_tracing.trace(vocabulary, direct.scores, searching, random_generator(case.seed, "search", 1))
    if roles is None:
        return _noted(direct, "A search found no circuit with induction heads in it.") if failed else direct
    if not failed and _same(direct, roles):
        return direct
    found = _along(case, roles)
    return found if failed or found.verdict == "confirmed" else direct


def _directly(case: _Case, heads: tuple[Head, ...], suppressors: tuple[Head, ...], restoring: Outcome[str]) -> Verdict:
    """Feeders write straight into the heads' keys or queries, and the heads straight to the logits."""
    adapter, scores, testing = case.adapter, case.opening.scores, case.testing
    if not heads:
        none = Check("necessity", FAIL, "No head both attends like an induction head and raises the token it finds.")
        stopped = _stopped([*case.opening.checks, none], "There are no heads to test.")
        return replace(case.opening, verdict="unconfirmed", checks=stopped, suppressor_heads=names(suppressors))

    # Who tells them where to look: previous-token heads through keys, or duplicate-token heads through queries?
    senders = {route: candidates.senders(scores, route, heads) for route in ROUTES}
    route = "key"
    feeders = candidates.feeders(adapter, case.choosing, route, senders[route], heads)

    # 2. Necessity: without these heads the behaviour goes, and without as many others it stays.
    controls = case.controls(heads, *suppressors)
    cuts = five_checks.ablations(heads, controls) | five_checks.paths(adapter, feeders.heads, heads)
    damaged = five_checks.damage(adapter, testing, heads, cuts)
    necessity = five_checks.necessity(damaged, heads, controls)

    # 3. Sufficiency: their outputs alone bring it back to a sequence that does not repeat.
    sufficiency = five_checks.sufficiency(case.intact, case.unrepeated, restoring["restored"].values.mean(-1))

    # 4. Composition: the path into their keys carries it, and not the other two. Failing that, their queries.
    obstacle = path_patching.why_path_unsupported(adapter, heads, "qkv")
    composition = (
        five_checks.unsupported("composition", obstacle)
        if obstacle
        else five_checks.composition("k", feeders.heads, damaged)
    )
    if composition.status == FAIL:
        by_query = candidates.feeders(adapter, case.choosing, "query", senders["query"], heads)
        if by_query.heads:
            cut = five_checks.damage(adapter, testing, heads, five_checks.paths(adapter, by_query.heads, heads))
            other = five_checks.composition("q", by_query.heads, cut)
            if other.status == PASS or not feeders.heads:
                route, feeders, composition = "query", by_query, other

    # 5. Copying: what they write raises the right token.
    copying = _copying(case, heads, suppressors)

    edges = [PathEffect(str(sender), str(to), route, effect) for (sender, to), effect in feeders.edges.items()]
    edges += [PathEffect(head, "output", "output", logits.value) for head, logits in copying.measurements.items()]
    verdict = _concluded(
        case, heads, suppressors, {route: feeders.heads}, route, necessity, sufficiency, composition, copying
    )
    verdict = replace(verdict, edges=tuple(edges))
    with memory.optional("The evidence from the weights") as missing:
        return replace(verdict, weight_evidence=weight_evidence(adapter, feeders.heads, heads, ROUTES[route]))
    return _noted(verdict, missing[0])


def _along(case: _Case, roles: role_tracing.Roles) -> Verdict:
    """The same checks, with paths that go through the relays, into those inputs that the feeders reach."""
    adapter, testing, heads = case.adapter, case.testing, roles.heads
    into = "".join(site for site in "kq" if roles.feeding(site)) or "k"
    before, after = roles.relaying(roles.senders, heads, "kqv"), roles.relaying(heads)

    controls = case.controls(heads, *roles.suppressors, *roles.senders, *roles.relays)
    cuts = five_checks.ablations(heads, controls) | five_checks.paths(adapter, roles.senders, heads, into, before)
    damaged = five_checks.damage(adapter, testing, heads, cuts)
    necessity = five_checks.necessity(damaged, heads, controls)
    restoring = _restoring(adapter, testing, score_source=False).run({"restored": Patch("z", heads)}, "Restoring heads")
    sufficiency = five_checks.sufficiency(case.intact, case.unrepeated, restoring["restored"].values.mean(-1))
    null = role_tracing.attention(adapter, testing, heads, repeats=False).mean(-1)
    composition = five_checks.composition(into, roles.senders, damaged, before, null)
    copying = _copying(case, heads, roles.suppressors, after)

    routes = [route for route, site in ROUTES.items() if set(roles.feeders[route]) & set(roles.feeding(site))]
    routes = routes or [route for route in ROUTES if roles.feeders[route]]
    route = "both" if routes[1:] else next(iter(routes), "key")
    verdict = _concluded(
        case, heads, roles.suppressors, roles.feeders, route, necessity, sufficiency, composition, copying
    )
    outputs = (
        PathEffect(head, "output", "output", logits.value, names(roles.relaying((parse_head(head),))))
        for head, logits in copying.measurements.items()
    )
    verdict = replace(verdict, relays=names(roles.relays), edges=(*_fed(case, roles), *outputs))
    return _noted(verdict, "This circuit was found by a search, on other sequences than those that test it.")


def _fed(case: _Case, roles: role_tracing.Roles) -> Iterator[PathEffect]:
    for route, site in ROUTES.items():
        if senders := roles.feeding(site):
            relays = roles.relaying(senders, roles.heads, site)
            amounts, _ = candidates.carried(case.adapter, case.choosing, route, senders, roles.heads, relays)
            for column, head in enumerate(roles.heads):
                outside = head not in roles.graph.inner(roles.circuit)
                for sender in senders if outside else roles.feeding(site, (head,)):
                    through = names(roles.relaying((sender,), (head,), site))
                    if sender.layer < head.layer:
                        yield PathEffect(str(sender), str(head), route, float(amounts[sender][column]), through)


def _restoring(adapter: Adapter, probes: RepeatedSequences, score_source: bool = True) -> Experiment:
    return Experiment(adapter, probes.task(probes.unrepeated), _HITS, "denoise", score_source=score_source)


def _copying(
    case: _Case, heads: tuple[Head, ...], suppressors: tuple[Head, ...], relays: tuple[AnyNode, ...] = ()
) -> Check:
    if not relays and (obstacle := folding.why_not_foldable(case.adapter)):
        return five_checks.unsupported("copying", obstacle)
    return five_checks.copying(case.adapter, case.testing, heads, suppressors, relays)


def _concluded(
    case: _Case,
    heads: tuple[Head, ...],
    suppressors: tuple[Head, ...],
    feeders: dict[str, tuple[Head, ...]],
    route: str,
    *made: Check,
) -> Verdict:
    results = {check.name: check for check in (*case.opening.checks, *made)}
    unfed = results["composition"].status == FAIL and not any(feeders.values())
    if unfed and _mixers(case.adapter, before=max(heads).layer):
        results["composition"] = Check("composition", NOT_APPLICABLE, _FED_OTHERWISE)
    confirmed, by_key = all(check.status != FAIL for check in results.values()), feeders.get("key", ())
    further_back = tuple(head for head in by_key if case.opening.scores["label"][head] == "positional")
    return replace(
        case.opening,
        verdict="confirmed" if confirmed else "unconfirmed",
        route=route if confirmed and results["composition"].status == PASS else None,
        checks=tuple(results.values()),
        induction_heads=names(heads),
        suppressor_heads=names(suppressors),
        previous_token_heads=names(head for head in by_key if head not in further_back),
        positional_heads=names(further_back),
        duplicate_token_heads=names(feeders.get("query", ())),
    )


def _same(verdict: Verdict, roles: role_tracing.Roles) -> bool:
    feeders = verdict.previous_token_heads + verdict.positional_heads + verdict.duplicate_token_heads
    named = (verdict.induction_heads, verdict.suppressor_heads, feeders, ())
    found = (roles.heads, roles.suppressors, roles.senders, roles.relays)
    return all(set(own) == set(names(other)) for own, other in zip(named, found, strict=True))


def _noted(verdict: Verdict, note: str) -> Verdict:
    return replace(verdict, notes=(*verdict.notes, note))


def _stopped(done: list[Check], reason: str) -> tuple[Check, ...]:
    return (*done, *(Check(name, NOT_APPLICABLE, reason) for name in list(QUESTIONS)[len(done) :]))


def _window_notes(scores: HeadScores) -> tuple[str, ...]:
    layers = np.flatnonzero(scores["out_of_reach"].any(-1))
    if not len(layers):
        return ()
    return (
        f"Layers {', '.join(map(str, layers))} have a window shorter than the distance between the copies: "
        "induction at shorter distances would not be seen there.",
    )


def _mixers(adapter: Adapter, before: int) -> list[int]:
    return [at for at, layer in enumerate(adapter.layers[:before]) if layer.mixes_positions]


def _mixer_notes(adapter: Adapter) -> tuple[str, ...]:
    if not (layers := _mixers(adapter, adapter.n_layers)):
        return ()
    return (
        f"{'Layers' if layers[1:] else 'Layer'} {', '.join(map(str, layers))} can mix positions without attention, "
        "by a "
        "convolution or a linear recurrence. That may do the work of a previous-token or an induction head, and was "
        "not tested.",
    )
