"""Find an induction circuit of any shape by a search over edges, and give each of its nodes a role.

The search runs on *probe sequences*, random tokens in which one segment occurs twice. Its corrupt prompts have the
first copy replaced. The roles are:

- *Induction heads* attend, however faintly, to the token that followed the current token before, and raise its logit.
  *Suppressors* attend there too, and lower it.
- *Feeders* have a path into the induction heads' keys or queries, and so tell them where to look. A feeder's attention
  pattern gives its *route*: "key" for a previous-token head, and "query" for a duplicate-token head.
- *Relays* are all other heads and MLPs on a path to or from the induction heads.

The steps of `find_roles`:

1. Search for the smallest circuit that predicts the repeat, and add its *backups*: edges that take over when one
   of its nodes is knocked out.
2. Pick the induction heads and suppressors, by their attention and by patching.
3. Follow the circuit's edges from them to the feeders and relays.
4. Add the feeders that the search could do without, because another does the same.
5. If both routes have feeders, drop a route that carries too little of the behaviour. That needs all of its feeders
   from step 4, since a route that is cut only in part still works.
6. Add the edges into queries that the search cannot see.
"""

from dataclasses import dataclass, replace

import numpy as np

from circuits.probe.attention.head_scores import HeadScores
from circuits.probe.discovery.circuit_runner import CircuitRunner
from circuits.probe.discovery.graph import Graph, Mask
from circuits.probe.discovery.search import Search
from circuits.probe.engine.experiment import Experiment
from circuits.probe.engine.path_patching import path_patch
from circuits.probe.induction import candidates
from circuits.probe.induction.candidates import CHOOSING_SEQUENCES, FAINT_MARGIN, FAINT_RATIO
from circuits.probe.induction.feeders import (
    ROUTE_INPUTS,
    ROUTE_SCORES,
    attention_carried,
    candidate_feeders,
    further_feeders,
)
from circuits.probe.induction.five_checks import MAJORITY
from circuits.probe.model.anatomy.vocabulary import Vocabulary
from circuits.probe.model.bridge.adapter import Adapter
from circuits.probe.nodes import AnyNode, Head, execution_order
from circuits.probe.tasks.generated.repeated_sequences import LOGPROB, RepeatedSequences, draw_repeated

# Probe sequences for steps 1, 2 and 5. The first two must show a head that serves only a few tokens in a hundred.
_SEARCH_SEQUENCES = 24
_PATCHING_SEQUENCES = 32
_ROUTE_SEQUENCES = 16
_MIN_ROUTE_SHARE = 0.1  # Of the log-probability that both routes carry together.


@dataclass(frozen=True)
class Roles:
    """A circuit, and the role of each node in it.

    Attributes:
        graph: All nodes and edges of the model.
        circuit: A mask over the graph's edges.
        heads: The induction heads, strongest attention first. Some may lie outside the circuit.
        suppressors: The heads that attend like them and lower the token.
        feeders_by_route: The feeders under "key" and under "query".
        relays: The relays, in the order in which the model runs them.
    """

    graph: Graph
    circuit: Mask
    heads: tuple[Head, ...]
    suppressors: tuple[Head, ...]
    feeders_by_route: dict[str, tuple[Head, ...]]
    relays: tuple[AnyNode, ...]

    @property
    def feeders(self) -> tuple[Head, ...]:
        """The feeders of both routes."""
        return self.feeders_by_route["key"] + self.feeders_by_route["query"]

    def feeders_into(self, into: str, receivers: tuple[Head, ...]) -> tuple[Head, ...]:
        """Return the feeders, of either route, that have a path into the input `into` ("k" or "q") of `receivers`."""
        upstream = self.graph.upstream(self.circuit, receivers, into)
        return tuple(head for head in self.feeders if head in upstream)

    def relays_after(self, senders: tuple[Head, ...]) -> tuple[AnyNode, ...]:
        """Return the relays that `senders` have a path to."""
        downstream = self.graph.downstream(self.circuit, senders)
        return tuple(node for node in self.relays if node in downstream)

    def relays_between(
        self, senders: tuple[Head, ...], receivers: tuple[Head, ...], inputs: str
    ) -> tuple[AnyNode, ...]:
        """Return the relays on the paths from `senders` into any of the `inputs` of `receivers`, such as "kq"."""
        upstream: set[AnyNode] = set()
        for into in inputs:
            upstream |= self.graph.upstream(self.circuit, receivers, into)
        return tuple(node for node in self.relays_after(senders) if node in upstream)


def find_roles(vocabulary: Vocabulary, scores: HeadScores, rng: np.random.Generator) -> Roles | None:
    """Search for the circuit that predicts a repeat, and assign its roles. Returns None if it has no induction head."""
    adapter = vocabulary.adapter
    probes = draw_repeated(vocabulary, rng, _SEARCH_SEQUENCES)
    search = Search(CircuitRunner(adapter, probes.task(probes.unrepeated), LOGPROB, search_rng=rng), rng)
    search.find_circuit()
    if not search.is_found:
        return None
    search.find_backups()
    graph, circuit = search.graph, search.circuit_with_backups

    # The search drops a head that serves only a few tokens in a hundred, so heads outside its circuit are tried too.
    circuit_heads = {node for node in graph.heads_and_mlps(circuit) if isinstance(node, Head)}
    probes = draw_repeated(vocabulary, rng, _PATCHING_SEQUENCES)
    heads, suppressors = candidates.choose_by_patching(adapter, probes, circuit_heads, search.is_minimal)
    if not heads:
        return None

    roles = _trace_feeders_and_relays(adapter, scores, graph, circuit, heads, suppressors)
    probes = draw_repeated(vocabulary, rng, CHOOSING_SEQUENCES)
    for route in ROUTE_INPUTS:
        roles = _add_redundant_feeders(adapter, probes, scores, roles, route)
    roles = _drop_idle_route(adapter, draw_repeated(vocabulary, rng, _ROUTE_SEQUENCES), roles)
    return _add_query_edges(adapter, probes, roles)


def _trace_feeders_and_relays(
    adapter: Adapter,
    scores: HeadScores,
    graph: Graph,
    circuit: Mask,
    heads: tuple[Head, ...],
    suppressors: tuple[Head, ...],
) -> Roles:
    """Assign the remaining roles from the circuit's edges and the heads' attention scores. This runs no model."""
    upstream = {into: graph.upstream(circuit, heads, into) for into in "kqv"}
    steering_attention = (upstream["k"] | upstream["q"]) - {*heads, *suppressors}

    # A clear feeder has its route's attention pattern strongly, and a path into the keys or queries.
    clear_feeders = {}
    for route in ROUTE_SCORES:
        clear_feeders[route] = [head for head in candidate_feeders(scores, route, heads) if head in steering_attention]

    # A head with only a faint pattern is a feeder too, unless it may be passing on what a clear feeder wrote.
    all_clear_feeders = clear_feeders["key"] + clear_feeders["query"]
    unexplained = steering_attention - graph.downstream(circuit, all_clear_feeders) - set(all_clear_feeders)

    def faint_feeders(route: str) -> list[Head]:
        score = ROUTE_SCORES[route]
        # [layer, head]: the low end of the score's interval, against its null, the score without the pattern.
        has_pattern = scores[f"{score}_low"] > FAINT_RATIO * scores[f"{score}_null"] + FAINT_MARGIN
        return [head for head in adapter.heads if head in unexplained and has_pattern[head]]

    # A head with both patterns belongs to the key route.
    key_feeders = tuple(clear_feeders["key"] + faint_feeders("key"))
    query_feeders = tuple(head for head in clear_feeders["query"] + faint_feeders("query") if head not in key_feeders)

    connected = upstream["k"] | upstream["q"] | upstream["v"] | graph.downstream(circuit, heads)
    relays = connected - {*heads, *suppressors, *key_feeders, *query_feeders}
    return Roles(
        graph=graph,
        circuit=circuit,
        heads=heads,
        suppressors=suppressors,
        feeders_by_route={"key": key_feeders, "query": query_feeders},
        relays=tuple(sorted(relays, key=execution_order)),
    )


def _add_redundant_feeders(
    adapter: Adapter, probes: RepeatedSequences, scores: HeadScores, roles: Roles, route: str
) -> Roles:
    """Add the heads outside the circuit that have this route's pattern, and whose path carries attention too.

    The search finds such a head only as a backup. It is none where the other route makes up for the loss of a feeder.
    It gets the edges by which the route's feeders send.
    """
    graph = roles.graph
    feeders = roles.feeders_by_route[route]
    known = {*graph.heads_and_mlps(roles.circuit), *roles.suppressors}
    others = tuple(head for head in candidate_feeders(scores, route, roles.heads) if head not in known)
    if not feeders or not others:
        return roles
    relays = roles.relays_between(feeders, roles.heads, ROUTE_INPUTS[route])
    redundant = further_feeders(adapter, probes, route, feeders, others, roles.heads, relays)

    def sent_by(heads: tuple[Head, ...]) -> Mask:
        return np.isin(graph.sender, [graph.index[head] for head in heads])

    into_the_same_inputs = np.isin(graph.input, graph.input[roles.circuit & sent_by(feeders)])
    return replace(
        roles,
        circuit=roles.circuit | (sent_by(redundant) & into_the_same_inputs),
        feeders_by_route=roles.feeders_by_route | {route: feeders + redundant},
    )


def _drop_idle_route(adapter: Adapter, probes: RepeatedSequences, roles: Roles) -> Roles:
    """Make relays of the weaker route's feeders, if that route carries too little of the behaviour.

    In a circuit of many edges, heads of both patterns have some path to the induction heads, whether it matters or not.
    A route's paths are patched alone, and with the other route's already patched. The larger loss of log-probability
    counts.
    """
    if not all(roles.feeders_by_route.values()):
        return roles
    senders_by_input = {"k": roles.feeders_by_route["key"], "q": roles.feeders_by_route["query"], "kq": roles.feeders}
    cuts = {}
    for into, senders in senders_by_input.items():
        cuts[into] = path_patch(adapter, senders, roles.heads, into, roles.relays_between(senders, roles.heads, into))
    experiment = Experiment(adapter, probes.task(probes.unrepeated), LOGPROB, "noise", score_source=False)
    outcome = experiment.run(cuts, "Testing each route")

    nats_lost = {into: -outcome.effect(into).mean() for into in cuts}
    nats_carried = {
        "key": max(nats_lost["k"], nats_lost["kq"] - nats_lost["q"]),
        "query": max(nats_lost["q"], nats_lost["kq"] - nats_lost["k"]),
    }
    weaker_route = min(nats_carried, key=lambda route: nats_carried[route])
    if nats_carried[weaker_route] >= _MIN_ROUTE_SHARE * nats_lost["kq"]:
        return roles
    relays = tuple(sorted({*roles.relays, *roles.feeders_by_route[weaker_route]}, key=execution_order))
    return replace(roles, feeders_by_route=roles.feeders_by_route | {weaker_route: ()}, relays=relays)


def _add_query_edges(adapter: Adapter, probes: RepeatedSequences, roles: Roles) -> Roles:
    """Add a path from a key feeder into an induction head's queries, where it carries most of that head's attention.

    A head that matches several tokens compares the previous token at the key with the previous token at the query, so
    it reads the same feeder in both. The search cannot see the edge into the query, since the second copy is the same
    in its clean and corrupt prompts. Direct paths are tried first, and then those through the relays to the keys.
    """
    feeders = roles.feeders_by_route["key"]
    if not feeders:
        return roles
    circuit = roles.circuit.copy()
    key_relays = roles.relays_between(feeders, roles.heads, "k")
    relay_choices: list[tuple[AnyNode, ...]] = [(), key_relays] if key_relays else [()]
    for relays in relay_choices:
        # `carried[feeder][index]` is the attention that a head loses when that feeder's path into its queries is cut.
        carried, intact_attention = attention_carried(adapter, probes, "query", feeders, roles.heads, relays)
        for index, head in enumerate(roles.heads):
            not_yet_connected = set(feeders) - roles.graph.upstream(circuit, (head,), "q")
            for feeder in not_yet_connected:
                if carried[feeder][index] > MAJORITY * intact_attention[index]:
                    senders = roles.relays_between((feeder,), (head,), "k") if relays else (feeder,)
                    new_edges = [roles.graph.find(sender, head, "q") for sender in senders if sender.layer < head.layer]
                    circuit[new_edges] = True
    return replace(roles, circuit=circuit)
