"""Search for an induction circuit of any shape, and test what is found.

    feeders -> (relays) -> keys or queries of the induction heads -> (relays) -> logits

A *feeder* tells the induction heads where to look, by one of two *routes*. On the "key" route, previous-token heads
reach their keys. On the "query" route, duplicate-token heads reach their queries. A *relay* is any other head or MLP
that passes the signal on. *Suppressors* attend like induction heads, and lower the right token.

The checks are necessity, sufficiency, composition and copying, as for the *direct circuit*, which has no relays.
They run on random tokens in which one segment occurs twice, and never on the sequences that the search used.
*Controls* are random sets of heads outside the circuit, ablated for comparison.
"""

from collections.abc import Iterator
from dataclasses import replace

from circuits import memory
from circuits.probe.checks import Check
from circuits.probe.discovery import model_graph
from circuits.probe.engine.activation_patching import Patch
from circuits.probe.induction import candidates, check_runs, five_checks, role_tracing
from circuits.probe.induction.feeders import ROUTE_INPUTS, attention_carried
from circuits.probe.induction.role_tracing import Roles
from circuits.probe.induction.shared_evidence import SharedEvidence
from circuits.probe.induction.verdict import PathEffect, Verdict, feeder_names, with_note
from circuits.probe.model.anatomy.vocabulary import Vocabulary
from circuits.probe.nodes import names, parse_head
from circuits.probe.tasks.generated.repeated_sequences import random_generator


@memory.retried_in_smaller_batches
def search_and_check(vocabulary: Vocabulary, evidence: SharedEvidence, direct_verdict: Verdict) -> Verdict:
    """Return the verdict on the circuit that a search finds, or `direct_verdict` if it finds none.

    `direct_verdict` is the verdict on the direct circuit. If it is "confirmed", only a different circuit that is
    confirmed too replaces it. `evidence` holds the model, the seed and the test sequences.
    """
    already_confirmed = direct_verdict.verdict == "confirmed"

    def keep_direct_verdict(why: str) -> Verdict:
        return direct_verdict if already_confirmed else with_note(direct_verdict, why)

    if reason := model_graph.why_edges_unsupported(evidence.adapter):
        return keep_direct_verdict(f"No other shape of circuit could be searched for: {reason}.")
    roles = role_tracing.find_roles(vocabulary, direct_verdict.scores, random_generator(evidence.seed, "search"))
    if roles is None:
        return keep_direct_verdict("A search found no circuit with induction heads in it.")
    if already_confirmed and _is_direct_circuit(roles, direct_verdict):
        return direct_verdict

    verdict = _check_circuit(evidence, roles)
    if already_confirmed and verdict.verdict != "confirmed":
        return direct_verdict
    return verdict


def _is_direct_circuit(roles: Roles, direct_verdict: Verdict) -> bool:
    """Return whether the search found the same heads in the same roles, and no relays."""
    return (
        set(names(roles.heads)) == set(direct_verdict.induction_heads)
        and set(names(roles.suppressors)) == set(direct_verdict.suppressor_heads)
        and set(names(roles.feeders)) == set(feeder_names(direct_verdict))
        and not roles.relays
    )


def _check_circuit(evidence: SharedEvidence, roles: Roles) -> Verdict:
    """Make the four causal checks on the circuit that was found, and give the verdict."""
    adapter = evidence.adapter
    probes = evidence.test_probes
    heads = roles.heads
    into = _inputs_fed(roles)
    relays_before_heads = roles.relays_between(roles.feeders, heads, "kqv")

    # One experiment ablates the heads, the controls and the paths, so that they share their intact runs.
    control_sets = evidence.draw_controls(heads, excluded=[*roles.suppressors, *roles.feeders, *roles.relays])
    ablations = check_runs.head_ablations(heads, control_sets)
    cuts = check_runs.path_cuts(adapter, roles.feeders, heads, into, relays_before_heads)
    resampling = check_runs.resample(adapter, probes, heads, ablations | cuts)

    # Necessity: the behaviour goes when these heads are ablated, and stays when the controls are.
    necessity = five_checks.check_necessity(resampling, heads, control_sets)
    # Sufficiency: their outputs alone bring it back to a sequence that does not repeat.
    restoring = check_runs.restoring_experiment(adapter, probes, score_intact=False)
    sufficiency = evidence.check_sufficiency(restoring.run({"restored": Patch("z", heads)}, "Restoring heads"))
    # Composition: the behaviour depends on the feeders' paths. The heads' pattern may be faint, so only attention above
    # the null counts: what the same positions get when the first copy is replaced.
    null_attention = candidates.induction_attention(adapter, probes, heads, repeated=False).mean(-1)
    composition = five_checks.check_composition(into, roles.feeders, resampling, relays_before_heads, null_attention)
    # Copying: what these heads write raises the right token, directly or through relays.
    copying = evidence.check_copying(heads, roles.suppressors, roles.relays_after(heads))

    verdict = evidence.conclude(
        [necessity, sufficiency, composition, copying],
        heads=heads,
        suppressors=roles.suppressors,
        feeders_by_route=roles.feeders_by_route,
        route=_name_route(roles),
    )
    edges = (*_feeder_edges(evidence, roles), *_output_edges(roles, copying))
    verdict = replace(verdict, relays=names(roles.relays), edges=edges)
    return with_note(verdict, "This circuit was found by a search, on other sequences than those that test it.")


def _inputs_fed(roles: Roles) -> str:
    """Return the inputs of the induction heads that feeders reach: "k", "q" or "kq". Without feeders, "k"."""
    inputs = [into for into in "kq" if roles.feeders_into(into, roles.heads)]
    return "".join(inputs) if inputs else "k"


def _name_route(roles: Roles) -> str:
    """Return "key", "query" or "both".

    A route counts if one of its feeders reaches the input that belongs to it. If that holds for neither, any route with
    feeders counts. Without any feeders, the name is "key".
    """
    routes = []
    for route, into in ROUTE_INPUTS.items():
        if set(roles.feeders_by_route[route]) & set(roles.feeders_into(into, roles.heads)):
            routes.append(route)
    if not routes:
        routes = [route for route in ROUTE_INPUTS if roles.feeders_by_route[route]]
    if len(routes) > 1:
        return "both"
    return routes[0] if routes else "key"


def _feeder_edges(evidence: SharedEvidence, roles: Roles) -> Iterator[PathEffect]:
    """Measure each path from a feeder into an induction head, by the attention to the right token that it carries."""
    nodes_in_circuit = roles.graph.heads_and_mlps(roles.circuit)
    for route, into in ROUTE_INPUTS.items():
        feeders = roles.feeders_into(into, roles.heads)
        if not feeders:
            continue
        relays = roles.relays_between(feeders, roles.heads, into)
        # For each feeder, the attention that each induction head loses when that feeder's path is cut.
        carried, _ = attention_carried(evidence.adapter, evidence.choosing_probes, route, feeders, roles.heads, relays)
        for index, head in enumerate(roles.heads):
            # An induction head that the search dropped has no edges in the circuit. Any feeder may serve it.
            senders = roles.feeders_into(into, (head,)) if head in nodes_in_circuit else feeders
            for sender in senders:
                if sender.layer < head.layer:
                    yield PathEffect(
                        sender=str(sender),
                        receiver=str(head),
                        into=route,
                        effect=float(carried[sender][index]),
                        through=names(roles.relays_between((sender,), (head,), into)),
                    )


def _output_edges(roles: Roles, copying: Check) -> Iterator[PathEffect]:
    """List the path to the logits from each induction head and suppressor, with its effect on the right token."""
    for head_name, logit_effect in copying.measurements.items():
        through = names(roles.relays_after((parse_head(head_name),)))
        yield PathEffect(sender=head_name, receiver="output", into="output", effect=logit_effect.value, through=through)
