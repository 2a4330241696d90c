"""Find the *feeders*: the earlier heads whose output tells the induction heads where to look.

In `[A][B] ... [A]`, an induction head attends from the second A to B. It can find B by two *routes*:

- The **key** route (K-composition, Elhage et al. 2021). A previous-token head writes "A came before me" at B, and the
  induction head reads that into its keys. A head that looks another fixed distance back can serve too.
- The **query** route (Q-composition). A duplicate-token head writes the position of the first A at the second A, and
  the induction head reads that into its queries, to attend one position further on.

An attention pattern only makes a head a candidate. It is a feeder if path patching shows that the induction heads'
attention to B depends on it. That is measured on *probe sequences*, random tokens in which one segment occurs twice.
To *cut* a path is to resample it: it carries what the sender writes on an unrelated sequence, the *donor*.
"""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from circuits.probe.attention import head_kinds
from circuits.probe.attention.head_scores import HeadScores
from circuits.probe.engine.experiment import Experiment
from circuits.probe.engine.paired_runs import WatchedAttention
from circuits.probe.engine.path_patching import path_patch, why_path_unsupported
from circuits.probe.model.bridge.adapter import Adapter
from circuits.probe.nodes import AnyNode, Head, parse_head
from circuits.probe.tasks.generated.repeated_sequences import RepeatedSequences
from circuits.probe.tasks.metrics import NO_METRIC

ROUTE_INPUTS = {"key": "k", "query": "q"}  # The input of the induction heads that each route enters.
ROUTE_SCORES = {"key": "previous_token", "query": "duplicate_token"}  # The attention score of each route's feeders.

_MIN_ATTENTION_SHARE = 0.02  # Of the induction heads' attention to the right token, for a path to count.


@dataclass(frozen=True)
class Feeders:
    """The feeders of one route.

    Attributes:
        heads: The feeders, most important first.
        edges: For each (feeder, induction head), the attention to the right token that depends on that path.
    """

    heads: tuple[Head, ...]
    edges: dict[tuple[Head, Head], float]


def candidate_feeders(scores: HeadScores, route: str, induction_heads: tuple[Head, ...]) -> tuple[Head, ...]:
    """Return the heads that have this route's attention pattern and precede some induction head, best score first."""
    score = ROUTE_SCORES[route]
    last_layer = max(induction_heads).layer
    candidates = []
    for row in sorted(scores._rows(), key=lambda row: -np.nan_to_num(row[score])):
        head = parse_head(row["head"])
        looks_fixed_distance_back = bool(row["offset"])  # That distance in tokens, or None.
        # A score stands out if it is clearly above what the head would get without that pattern.
        has_pattern = head_kinds.stands_out(row, score) or (route == "key" and looks_fixed_distance_back)
        if has_pattern and head.layer < last_layer and head not in induction_heads:
            candidates.append(head)
    return tuple(candidates)


def find_direct_feeders(
    adapter: Adapter, probes: RepeatedSequences, route: str, scores: HeadScores, induction_heads: tuple[Head, ...]
) -> Feeders:
    """Keep the candidates whose direct path into the induction heads matters to those heads' attention.

    There are none if the model's architecture does not allow path patching.
    """
    candidates = candidate_feeders(scores, route, induction_heads)
    if not candidates or why_path_unsupported(adapter, induction_heads, "qkv"):
        return Feeders((), {})
    carried, intact_attention = attention_carried(adapter, probes, route, candidates, induction_heads)
    feeders = [head for head in candidates if _matters(carried[head], intact_attention)]
    feeders.sort(key=lambda head: -carried[head].sum())

    edges = {}
    for feeder in feeders:
        for receiver, attention in zip(induction_heads, carried[feeder], strict=True):
            if receiver.layer > feeder.layer:
                edges[feeder, receiver] = float(attention)
    return Feeders(tuple(feeders), edges)


def attention_carried(
    adapter: Adapter,
    probes: RepeatedSequences,
    route: str,
    senders: tuple[Head, ...],
    receivers: tuple[Head, ...],
    relays: tuple[AnyNode, ...] = (),
) -> tuple[dict[Head, Float[np.ndarray, "receiver"]], Float[np.ndarray, "receiver"]]:
    """Measure how much of each receiver's attention to the right token depends on each sender's path.

    A path is cut twice: alone, and with the paths of all other senders already cut. The larger drop in attention
    counts, so that a sender is found even if another one backs it up. The paths are direct, or also go through the
    heads and MLPs in `relays`.

    Returns that drop for each sender, and the receivers' attention with nothing cut.
    """
    carried, intact = _attention_carried_by_groups(
        adapter, probes, route, [(head,) for head in senders], receivers, relays
    )
    return dict(zip(senders, carried, strict=True)), intact


def further_feeders(
    adapter: Adapter,
    probes: RepeatedSequences,
    route: str,
    feeders: tuple[Head, ...],
    candidates: tuple[Head, ...],
    receivers: tuple[Head, ...],
    relays: tuple[AnyNode, ...],
) -> tuple[Head, ...]:
    """Return the candidates whose path matters beside those of the known `feeders`.

    Usually none does, so they are first cut together, which takes three runs.
    """
    (_, together), intact = _attention_carried_by_groups(
        adapter, probes, route, [feeders, candidates], receivers, relays
    )
    if not _matters(together, intact):
        return ()
    carried, intact = attention_carried(adapter, probes, route, feeders + candidates, receivers, relays)
    return tuple(head for head in candidates if _matters(carried[head], intact))


def _matters(carried: Float[np.ndarray, "receiver"], intact_attention: Float[np.ndarray, "receiver"]) -> bool:
    return bool(carried.sum() > _MIN_ATTENTION_SHARE * intact_attention.sum())


def _attention_carried_by_groups(
    adapter: Adapter,
    probes: RepeatedSequences,
    route: str,
    groups: list[tuple[Head, ...]],
    receivers: tuple[Head, ...],
    relays: tuple[AnyNode, ...],
) -> tuple[list[Float[np.ndarray, "receiver"]], Float[np.ndarray, "receiver"]]:
    """Do as `attention_carried` does, with each group of senders cut as one."""
    senders = tuple(sender for group in groups for sender in group)
    all_but = {group: tuple(sender for sender in senders if sender not in group) for group in groups}
    to_cut = [senders, *groups, *all_but.values()]
    cuts = {heads: path_patch(adapter, heads, receivers, ROUTE_INPUTS[route], relays) for heads in to_cut if heads}
    watch = WatchedAttention(receivers, probes.induction_keys)
    experiment = Experiment(adapter, probes.task(probes.donor), NO_METRIC, "noise", watch=watch)
    outcome = experiment.run(cuts, "Finding who feeds them")

    intact = outcome.base.attention.mean(0)  # From [sequence, receiver].
    after_cutting = {heads: run.attention.mean(0) for heads, run in outcome.patched.items()}
    after_cutting[()] = intact
    carried = []
    for group in groups:
        lost_alone = intact - after_cutting[group]
        lost_last = after_cutting[all_but[group]] - after_cutting[senders]
        carried.append(np.maximum(lost_alone, lost_last))
    return carried, intact
