"""Choosing the heads that the verdict will test, on sequences that it will not test them on."""

from collections.abc import Set
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from circuits.probe.attention import head_kinds
from circuits.probe.attention.head_scores import HeadScores
from circuits.probe.engine.activation_patching import Patch
from circuits.probe.engine.experiment import Experiment
from circuits.probe.engine.paired_runs import WatchedAttention
from circuits.probe.engine.path_patching import path_patch, why_path_unsupported
from circuits.probe.model.bridge.adapter import Adapter
from circuits.probe.nodes import AnyNode, Head, parse_head
from circuits.probe.stats import estimate
from circuits.probe.tasks.generated.repeated_sequences import LOGPROB, RepeatedSequences
from circuits.probe.tasks.metrics import NO_METRIC

SEQUENCES = 4
NEGLIGIBLE = 0.02  # Share of the strongest copier's logits, or of the receivers' attention.
NEGLIGIBLE_NATS = 0.05
ROUTES = {"key": "k", "query": "q"}


@dataclass(frozen=True)
class Feeders:
    """Heads whose output the induction heads read by one route, with the attention that each edge carries."""

    heads: tuple[Head, ...]
    edges: dict[tuple[Head, Head], float]


def by_function(
    adapter: Adapter, scores: HeadScores, probes: RepeatedSequences
) -> tuple[tuple[Head, ...], tuple[Head, ...]]:
    """Of the heads that attend like induction heads: those that raise the token, and those that lower it.

    Most write it straight to the logits. One that does not may still hand it to later layers, so it is
    judged by patching. A head that does neither is left out.
    """
    attending = [parse_head(name) for name in scores.heads("induction")]
    copying, low, high = scores["copying"], scores["copying_low"], scores["copying_high"]
    floor = NEGLIGIBLE * max((abs(copying[head]) for head in attending), default=0)
    raising = {head for head in attending if low[head] > floor}
    lowering = tuple(head for head in attending if high[head] < -floor)
    if silent := [head for head in attending if head not in raising and head not in lowering]:
        experiment = Experiment(adapter, probes.task(probes.unrepeated), LOGPROB, "denoise", score_source=False)
        outcome = experiment.run(
            {head: Patch("z", (head,)) for head in silent}, "Testing heads that do not copy directly"
        )
        gains = {head: estimate(outcome.effect(head)) for head in silent}
        raising |= {head for head, gain in gains.items() if gain.low > 0 and gain.value > NEGLIGIBLE_NATS}
    return tuple(head for head in attending if head in raising), lowering


def senders(scores: HeadScores, route: str, receivers: tuple[Head, ...]) -> tuple[Head, ...]:
    """Keys can be fed by heads that look a fixed step back, and queries by heads that find the duplicate."""
    score = "previous_token" if route == "key" else "duplicate_token"
    rows = [
        row
        for row in sorted(scores._rows(), key=lambda row: -np.nan_to_num(row[score]))
        if head_kinds.stands_out(row, score) or (route == "key" and row["offset"])
    ]
    heads = [parse_head(row["head"]) for row in rows]
    return tuple(head for head in heads if head.layer < max(receivers).layer and head not in receivers)


def feeders(
    adapter: Adapter, probes: RepeatedSequences, route: str, heads: tuple[Head, ...], receivers: tuple[Head, ...]
) -> Feeders:
    """Keeps the senders whose direct path matters to the receivers' attention."""
    if not heads or why_path_unsupported(adapter, receivers, "qkv"):
        return Feeders((), {})
    amounts, attended = carried(adapter, probes, route, heads, receivers)
    kept = [head for head in heads if amounts[head].sum() > NEGLIGIBLE * attended.sum()]
    kept.sort(key=lambda head: -amounts[head].sum())
    edges = {
        (head, receiver): float(amount)
        for head in kept
        for receiver, amount in zip(receivers, amounts[head], strict=True)
        if receiver.layer > head.layer
    }
    return Feeders(tuple(kept), edges)


def carried(
    adapter: Adapter,
    probes: RepeatedSequences,
    route: str,
    heads: tuple[Head, ...],
    receivers: tuple[Head, ...],
    relays: tuple[AnyNode, ...] = (),
) -> tuple[dict[Head, Float[np.ndarray, "receiver"]], Float[np.ndarray, "receiver"]]:
    """The attention to the right token that each head's path carries, and all of that attention.

    A path is cut alone, and once all the others are. The second finds a head that another one backs up.
    """
    alone = [(head,) for head in heads]
    others = [tuple(other for other in heads if other != head) for head in heads]
    paths = {
        group: path_patch(adapter, group, receivers, ROUTES[route], relays)
        for group in (heads, *alone, *others)
        if group
    }
    watch = WatchedAttention(receivers, probes.induction_keys)
    experiment = Experiment(adapter, probes.task(probes.donor), NO_METRIC, "noise", watch=watch)
    outcome = experiment.run(paths, "Finding who feeds them")
    left = {group: run.attention.mean(0) for group, run in {**outcome.patched, (): outcome.base}.items()}
    return {
        head: np.maximum(left[()] - left[(head,)], left[rest] - left[heads])
        for head, rest in zip(heads, others, strict=True)
    }, left[()]


def controls(
    adapter: Adapter, heads: tuple[Head, ...], spared: Set[AnyNode], rng: np.random.Generator, draws: int
) -> list[tuple[Head, ...]]:
    """Random sets of as many other heads, from the layers that `heads` span, and later ones if those offer few.

    Earlier layers are not used: they prepare the circuit's input. With too few other heads the sets are
    smaller, and with none there are no sets.
    """
    pool: list[Head] = []
    for layer in range(min(heads).layer, adapter.n_layers):
        if layer <= max(heads).layer or len(pool) < 2 * len(heads):
            pool += sorted({head for head in adapter.heads if head.layer == layer} - spared - set(heads))
    drawn = (sorted(rng.permutation(len(pool))[: len(heads)]) for _ in range(draws if pool else 0))
    return [tuple(pool[index] for index in indices) for indices in drawn]
