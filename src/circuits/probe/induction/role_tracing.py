"""The roles in an induction circuit of any shape, read off the graph that a search finds.

Induction heads are those of its heads that attend to the token after the earlier occurrence, however faintly. Feeders
have a path into their keys or queries, and look back. Relays are all other nodes on a path to or from them.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float

from circuits.probe.attention.head_scores import HeadScores
from circuits.probe.discovery.backups import backups
from circuits.probe.discovery.graph import Graph, Mask
from circuits.probe.discovery.search import Search
from circuits.probe.engine.activation_patching import Patch
from circuits.probe.engine.experiment import Experiment, Outcome
from circuits.probe.engine.paired_runs import WatchedAttention
from circuits.probe.engine.path_patching import path_patch
from circuits.probe.induction import candidates, five_checks
from circuits.probe.model.anatomy.vocabulary import Vocabulary
from circuits.probe.model.bridge.adapter import Adapter
from circuits.probe.model.running.access import differentiable
from circuits.probe.nodes import AnyNode, Head, execution_order, parse_head
from circuits.probe.stats import Estimate, estimate, interval
from circuits.probe.tasks.generated.repeated_sequences import LOGPROB, RepeatedSequences, draw_repeated
from circuits.probe.tasks.metrics import NO_METRIC
from circuits.probe.tasks.task import amended

SEQUENCES = 16
_SMALL_SEQUENCES = 96  # For the roles in a small model. A head may serve only a few tokens in a hundred.
ABOVE_NULL, FAINTEST = 1.2, 0.002  # A faint pattern gets this multiple of its null's attention, and this much more.
ROUTE_SHARE = 0.1  # Of the log-probability that both routes carry together.
_PATTERNS = {"key": "previous_token", "query": "duplicate_token"}


@dataclass(frozen=True)
class Roles:
    """`feeders` are by their kind of route."""

    graph: Graph
    circuit: Mask
    heads: tuple[Head, ...]
    suppressors: tuple[Head, ...]
    feeders: dict[str, tuple[Head, ...]]
    relays: tuple[AnyNode, ...]

    @property
    def senders(self) -> tuple[Head, ...]:
        return self.feeders["key"] + self.feeders["query"]

    def feeding(self, into: str, heads: tuple[Head, ...] | None = None) -> tuple[Head, ...]:
        upstream = self.graph.upstream(self.circuit, heads or self.heads, into)
        return tuple(head for head in self.senders if head in upstream)

    def relaying(
        self, senders: tuple[Head, ...], heads: tuple[Head, ...] = (), inputs: str = ""
    ) -> tuple[AnyNode, ...]:
        """The relays on the way from these senders to those inputs of these heads; without heads, to the logits."""
        on_the_way = self.graph.downstream(self.circuit, senders)
        if heads:
            on_the_way &= set().union(*(self.graph.upstream(self.circuit, heads, into) for into in inputs))
        return tuple(node for node in self.relays if node in on_the_way)


def trace(
    vocabulary: Vocabulary, scores: HeadScores, probes: RepeatedSequences, rng: np.random.Generator
) -> Roles | None:
    """None if no circuit with induction heads in it is found."""
    adapter = vocabulary.adapter
    with differentiable(adapter):
        search = Search(adapter, probes.task(probes.unrepeated), LOGPROB, rng)
        search.start()
        if not search.smallest():
            return None
        graph, circuit, small = search.graph, search.best, search.small
        trimmed = small or search.trimmable(circuit)  # Otherwise, that a head is in it does not show that it is needed.
        for new, _ in backups(search, scored=False):
            circuit = circuit | new
    del search

    found = {node for node in graph.inner(circuit) if isinstance(node, Head)}
    # The search drops a head that serves a few tokens in a hundred, so others are looked at too.
    others = adapter.heads if small else map(parse_head, scores.heads("induction"))
    probes = draw_repeated(vocabulary, rng, _SMALL_SEQUENCES) if small else probes
    looking = _attending(adapter, probes, tuple(sorted({*found, *others})))
    heads, suppressors = _by_sign(adapter, probes, looking, found if trimmed else set())
    if not heads:
        return None
    upstream = {into: graph.upstream(circuit, heads, into) for into in "kqv"}
    steering = (upstream["k"] | upstream["q"]) - {*heads, *suppressors}
    plain = {
        route: [head for head in candidates.senders(scores, route, heads) if head in steering] for route in _PATTERNS
    }
    # A head that looks back only faintly is a feeder too, unless it merely passes on what a plain one wrote.
    unfed = steering - graph.downstream(circuit, fed := [*plain["key"], *plain["query"]]) - set(fed)
    feeders: dict[str, tuple[Head, ...]] = {}
    for route, pattern in _PATTERNS.items():
        leaning = scores[f"{pattern}_low"] > ABOVE_NULL * scores[f"{pattern}_null"] + FAINTEST
        faint = [head for head in adapter.heads if head in unfed and leaning[head]]
        feeders[route] = tuple(head for head in plain[route] + faint if head not in feeders.get("key", ()))
    linked = set().union(*upstream.values(), graph.downstream(circuit, heads))
    relays = linked - {*heads, *suppressors, *feeders["key"], *feeders["query"]}
    roles = Roles(graph, circuit, heads, suppressors, feeders, tuple(sorted(relays, key=execution_order)))
    roles = _without_idle_route(adapter, draw_repeated(vocabulary, rng, SEQUENCES), roles)
    return _with_queries(adapter, draw_repeated(vocabulary, rng, candidates.SEQUENCES), roles)


def _without_idle_route(adapter: Adapter, probes: RepeatedSequences, roles: Roles) -> Roles:
    """In a circuit of many edges, heads of both patterns have some path to the induction heads. A route must carry a
    part of the behaviour, alone or once the other is cut. The feeders of one that does not are only relays."""
    if not all(roles.feeders.values()):
        return roles
    senders = {site: roles.feeders[route] for route, site in candidates.ROUTES.items()} | {"kq": roles.senders}
    cuts = {
        into: path_patch(adapter, own, roles.heads, into, roles.relaying(own, roles.heads, into))
        for into, own in senders.items()
    }
    outcome = Experiment(adapter, probes.task(probes.unrepeated), LOGPROB, "noise", score_source=False).run(
        cuts, "Testing each route"
    )
    lost = {into: -outcome.effect(into).mean() for into in cuts}
    carried = {"key": max(lost["k"], lost["kq"] - lost["q"]), "query": max(lost["q"], lost["kq"] - lost["k"])}
    idle = min(carried, key=carried.__getitem__)
    if carried[idle] >= ROUTE_SHARE * lost["kq"]:
        return roles
    relays = tuple(sorted({*roles.relays, *roles.feeders[idle]}, key=execution_order))
    return replace(roles, feeders=roles.feeders | {idle: ()}, relays=relays)


def _with_queries(adapter: Adapter, probes: RepeatedSequences, roles: Roles) -> Roles:
    """A head that matches several tokens also reads its feeders in its queries. The search cannot see those edges,
    since the second copy is the same in both of its prompts. They are added if they carry most of its attention."""
    graph, circuit, feeders = roles.graph, roles.circuit.copy(), roles.feeders["key"]
    for relays in dict.fromkeys([(), roles.relaying(feeders, roles.heads, "k")]) if feeders else ():
        amounts, attended = candidates.carried(adapter, probes, "query", feeders, roles.heads, relays)
        for column, head in enumerate(roles.heads):
            for feeder in set(feeders) - graph.upstream(circuit, (head,), "q"):
                if amounts[feeder][column] > five_checks.MOST * attended[column]:
                    last = roles.relaying((feeder,), (head,), "k") if relays else (feeder,)
                    circuit[[graph.find(node, head, "q") for node in last if node.layer < head.layer]] = True
    return replace(roles, circuit=circuit)


def attention(
    adapter: Adapter, probes: RepeatedSequences, heads: tuple[Head, ...], repeats: bool
) -> Float[np.ndarray, "example head"]:
    """To the position after the first copy's token, with that copy or without it."""
    tokens = probes.tokens if repeats else probes.unrepeated
    task = amended(probes.task(tokens), clean=tokens)
    outcome: Outcome = Experiment(
        adapter, task, NO_METRIC, "noise", watch=WatchedAttention(heads, probes.induction_keys)
    ).run({}, "Watching heads")
    return outcome.base.attention


def _attending(adapter: Adapter, probes: RepeatedSequences, heads: tuple[Head, ...]) -> tuple[Head, ...]:
    if not heads:
        return ()
    own, null = (attention(adapter, probes, heads, repeats) for repeats in (True, False))
    _, low, _ = interval((own - ABOVE_NULL * null).T)
    return tuple(heads[index] for index in np.argsort(-own.mean(0), kind="stable") if low[index] > FAINTEST)


def _by_sign(
    adapter: Adapter, probes: RepeatedSequences, heads: tuple[Head, ...], needed: set[Head]
) -> tuple[tuple[Head, ...], tuple[Head, ...]]:
    """Those that raise the token by any path, and those that lower it. One that is `needed` may do nothing alone, or
    even harm: it lowers the token only if the intact model does no worse without it."""

    def effects(direction: str, chosen: Iterable[Head]) -> dict[Head, Estimate]:
        experiment = Experiment(adapter, probes.task(probes.unrepeated), LOGPROB, direction, score_source=False)
        outcome = experiment.run({head: Patch("z", (head,)) for head in chosen}, "Testing the heads that were found")
        return {head: estimate(outcome.effect(head)) for head in outcome.patched}

    gains = effects("denoise", heads)
    sizeable = {head: gain for head, gain in gains.items() if abs(gain.value) > candidates.NEGLIGIBLE_NATS}
    lowering = tuple(head for head, gain in sizeable.items() if gain.high < 0)
    if doubtful := needed & set(lowering):
        missed = {head for head, loss in effects("noise", doubtful).items() if loss.high < -candidates.NEGLIGIBLE_NATS}
        lowering = tuple(head for head in lowering if head not in missed)
    raising = (head for head in heads if head in needed or (head in sizeable and gains[head].low > 0))
    return tuple(head for head in raising if head not in lowering), lowering
