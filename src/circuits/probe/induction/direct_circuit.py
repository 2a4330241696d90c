"""Test the induction circuit in its usual shape, in which every path is direct (Elhage et al. 2021).

    feeders -> keys or queries of the induction heads -> logits

A *feeder* tells the induction heads where to look, by one of two *routes*. On the "key" route, previous-token heads
write into their keys. On the "query" route, duplicate-token heads write into their queries.

The checks run on random tokens in which one segment occurs twice. To *resample* a head, or to *cut* a path, is to give
it activations from an unrelated sequence. *Controls* are random sets of other heads, resampled for comparison.
"""

from dataclasses import replace

from circuits import memory
from circuits.probe.checks import FAIL, PASS, Check
from circuits.probe.engine import path_patching
from circuits.probe.engine.experiment import Outcome
from circuits.probe.induction import check_runs, five_checks
from circuits.probe.induction.feeders import ROUTE_INPUTS, Feeders, find_direct_feeders
from circuits.probe.induction.shared_evidence import SharedEvidence, skip_remaining_checks
from circuits.probe.induction.verdict import PathEffect, Verdict, with_note
from circuits.probe.nodes import Head, names
from circuits.probe.weights.composition import weight_evidence


def check_direct_circuit(
    evidence: SharedEvidence, heads: tuple[Head, ...], suppressors: tuple[Head, ...], restoring: Outcome[str]
) -> Verdict:
    """Find the feeders of the candidate induction `heads`, make the four causal checks, and give the verdict.

    `suppressors` attend like induction heads and lower the token. `restoring` holds a run with the first copy replaced
    and the outputs of `heads` restored. `evidence` holds the model, the sequences that choose heads, those that test
    them, and `draft`: the verdict so far, with every head's attention scores.
    """
    if not heads:
        return _verdict_without_heads(evidence, suppressors)
    adapter = evidence.adapter
    key_feeders = find_direct_feeders(adapter, evidence.choosing_probes, "key", evidence.draft.scores, heads)

    # One experiment resamples the heads, the controls and the paths, so that they share their intact runs.
    control_sets = evidence.draw_controls(heads, excluded=suppressors)
    ablations = check_runs.head_ablations(heads, control_sets)
    cuts = check_runs.path_cuts(adapter, key_feeders.heads, heads)
    resampling = check_runs.resample(adapter, evidence.test_probes, heads, ablations | cuts)

    # Necessity: the behaviour goes when these heads are resampled, and stays when the controls are.
    necessity = five_checks.check_necessity(resampling, heads, control_sets)
    # Sufficiency: their outputs alone bring it back to a sequence that does not repeat.
    sufficiency = evidence.check_sufficiency(restoring)
    # Composition: the behaviour depends on the feeders' path into one input of these heads, and not into the other two.
    route, feeders, composition = _check_either_route(evidence, heads, key_feeders, resampling)
    # Copying: what these heads write raises the right token.
    copying = evidence.check_copying(heads, suppressors)

    verdict = evidence.conclude(
        [necessity, sufficiency, composition, copying],
        heads=heads,
        suppressors=suppressors,
        feeders_by_route={route: feeders.heads},
        route=route,
    )
    verdict = replace(verdict, edges=_edges(route, feeders, copying))

    # The main feeder's composition score is supporting evidence, on which no check depends. If memory runs
    # out, the block is abandoned, and the verdict gets a note instead.
    with memory.optional("The evidence from the weights") as out_of_memory_notes:
        return replace(verdict, weight_evidence=weight_evidence(adapter, feeders.heads, heads, ROUTE_INPUTS[route]))
    return with_note(verdict, out_of_memory_notes[0])


def _check_either_route(
    evidence: SharedEvidence, heads: tuple[Head, ...], key_feeders: Feeders, key_resampling: Outcome[str]
) -> tuple[str, Feeders, Check]:
    """Check composition by the key route, and by the query route if that fails.

    Returns the route to report, its feeders and its check. If both fail, that is the key route, unless only the query
    route has feeders.
    """
    adapter = evidence.adapter
    if reason := path_patching.why_path_unsupported(adapter, heads, "qkv"):
        return "key", key_feeders, five_checks.unmeasurable_check("composition", reason)
    key_check = five_checks.check_composition("k", key_feeders.heads, key_resampling)
    if key_check.status == PASS:
        return "key", key_feeders, key_check

    query_feeders = find_direct_feeders(adapter, evidence.choosing_probes, "query", evidence.draft.scores, heads)
    if query_feeders.heads:
        cuts = check_runs.path_cuts(adapter, query_feeders.heads, heads)
        query_resampling = check_runs.resample(adapter, evidence.test_probes, heads, cuts)
        query_check = five_checks.check_composition("q", query_feeders.heads, query_resampling)
        if query_check.status == PASS or not key_feeders.heads:
            return "query", query_feeders, query_check
    return "key", key_feeders, key_check


def _edges(route: str, feeders: Feeders, copying: Check) -> tuple[PathEffect, ...]:
    """List the paths from the feeders to the induction heads, and from those and the suppressors to the logits.

    The measurements of `copying` are each head's effect on the right token's logit, by the head's name.
    """
    edges = []
    for (feeder, head), attention in feeders.edges.items():
        edges.append(PathEffect(sender=str(feeder), receiver=str(head), into=route, effect=attention))
    for head_name, logit_effect in copying.measurements.items():
        edges.append(PathEffect(sender=head_name, receiver="output", into="output", effect=logit_effect.value))
    return tuple(edges)


def _verdict_without_heads(evidence: SharedEvidence, suppressors: tuple[Head, ...]) -> Verdict:
    necessity = Check("necessity", FAIL, "No head both attends like an induction head and raises the token it finds.")
    checks = skip_remaining_checks([*evidence.draft.checks, necessity], "There are no heads to test.")
    return replace(evidence.draft, verdict="unconfirmed", checks=checks, suppressor_heads=names(suppressors))
