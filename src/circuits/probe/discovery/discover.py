"""From a task to a circuit: the examples are split, one part is searched, and the other judges what was found."""

import warnings
from contextlib import suppress

import numpy as np

from circuits import memory
from circuits.errors import CircuitsWarning, require_count, require_seed
from circuits.probe.attention.head_scores import score_on_repeats
from circuits.probe.discovery import faithfulness
from circuits.probe.discovery.backups import backups
from circuits.probe.discovery.circuit import Circuit, Row
from circuits.probe.discovery.circuit_runner import CircuitRunner
from circuits.probe.discovery.graph import Graph, Mask, Scores
from circuits.probe.discovery.holdout import split
from circuits.probe.discovery.search import Search
from circuits.probe.model.anatomy.vocabulary import Vocabulary
from circuits.probe.model.bridge.adapter import Adapter
from circuits.probe.model.loading.any_model import ModelLike
from circuits.probe.model.running.access import differentiable, open_model
from circuits.probe.nodes import Edge
from circuits.probe.patching.effects import NO_GAP
from circuits.probe.patching.patch import MetricLike
from circuits.probe.tasks.generated.repeated_sequences import TooSmallToProbe, draw_repeated, random_generator
from circuits.probe.tasks.task import Task
from circuits.provenance import records_options

SEQUENCES = 32
_CURVE_POINTS, _CURVE_STEP = 8, 1.4
_ABOVE_GUESSING, _SMALL_SHARE = 1.0, 0.02  # In nats; and of the metric's size.


@records_options
@memory.retried_in_smaller_batches
def discover(
    model: ModelLike,
    task: Task | None = None,
    edges: int | None = None,
    seed: int = 0,
    *,
    metric: MetricLike = None,
    memory_mb: int | None = None,
) -> Circuit:
    """Finds the edges that carry the difference between the task's clean and corrupt prompts, or induction.

    With `edges`, the best circuit of at most so many. Without, the smallest that it finds whose faithfulness is within
    0.03 of 1 and whose KL is under a quarter of the empty circuit's. The figures are from examples that the search did
    not see. Ctrl-C returns the best circuit so far.

    A faithful circuit is enough for the behaviour on such prompts. It need not be the only one, nor all that the model
    uses, and it leaves out whatever is the same in both prompts.
    """
    seed, edges = require_seed(seed), None if edges is None else require_count("edges", edges)
    with open_model(model) as adapter, differentiable(adapter):
        if task is None:
            probes = draw_repeated(Vocabulary(adapter), random_generator(seed, "test"), SEQUENCES)
            task = probes.task(probes.unrepeated)
        chosen, rng = faithfulness.prepared(adapter, task, metric), random_generator(seed, "search")
        searched, held, notes = split(task, rng)
        search = Search(adapter, searched, chosen, rng, memory_mb)
        graph, status, interrupted, noise = search.graph, "not_found", False, None
        runner = search.runner if held is None else CircuitRunner(adapter, held, chosen, memory_mb)
        effects, standby = np.zeros(len(graph)), ~graph.everything()
        conditions: dict[str, Row] = {}
        curve: dict[int, Row] = {}
        labels: dict[str, str] = {}
        each: dict[str, np.ndarray] = {}
        try:
            search.start()
            noise = faithfulness.rounding_noise(search.runner)
            if not _does_the_task(search.runner):
                status = "no_behaviour"
            else:
                if edges is not None:
                    search.at_most(edges)
                status = "found" if edges is not None or search.smallest() else "not_found"
                effects = search.effects(search.best, search.best)
                with memory.optional("The search for backups") as no_backups:
                    for new, scores in backups(search) if status == "found" else ():
                        standby, effects = standby | new, effects + scores
                search.runner.forget()
                controls = random_generator(seed, "control")
                conditions, curve, each = faithfulness.judged(runner, search.best, _curve(search, effects), controls)
                with memory.optional("The labelling of heads") as no_labels:
                    labels = _labels(adapter, seed)
                notes = (*notes, *no_backups, *no_labels)
        except KeyboardInterrupt:
            interrupted, effects = True, effects if effects.any() else search.initial_scores * search.best
            if search.best.any() and not conditions:
                conditions, _, each = faithfulness.judged(runner, search.best, {}, None)
        size, measured = int(search.best.sum()), runner if conditions else search.runner
        curve |= {size: conditions["circuit"]} if conditions else {}
        notes = notes if conditions else ()
        settings: dict[str, object] = {
            "seed": seed,
            "most_edges": edges,
            "searched": len(searched),
            "held_out": len(held or ()),
        }
        settings |= {"rounding_noise": noise, **task.provenance}
        circuit = Circuit(
            size,
            conditions,
            **faithfulness.common(measured, notes, **settings, held_out_rows=list(held.rows if held else ())),
            per_example=each,
            status=status,
            interrupted=interrupted,
            edges=_ranked(graph, search.best, effects),
            backups=_ranked(graph, standby, effects),
            scores={graph.edge(edge): float(effects[edge]) for edge in np.flatnonzero(search.best | standby)},
            curve=tuple({"edges": count, **curve[count]} for count in sorted(curve)),
            labels=labels,
            _shape=graph.shape,
        )
    if status != "found" or interrupted:
        warnings.warn(circuit.summary, CircuitsWarning, stacklevel=3)
    return circuit


def _does_the_task(runner: CircuitRunner) -> bool:
    """The clean prompts do clearly better than the corrupt ones, and than a wrong answer or a guess."""
    metric, clean, corrupt = runner.metric, runner.clean[:, 0], runner.corrupt[:, 0]
    gap, size = clean - corrupt, max(abs(clean.mean()), abs(corrupt.mean()))
    if abs(gap.mean()) <= max(NO_GAP, _SMALL_SHARE * size, 2 * gap.std() / np.sqrt(len(gap))):
        return False
    if metric.of_totals is None:  # Which way is better is not known.
        return True
    tokens = max((len(answer) for answers in runner.task.full_answers for answer in answers.right), default=1)
    floor = _ABOVE_GUESSING - tokens * np.log(runner.adapter.d_vocab) if metric.name == "logprob" else 0
    return bool(clean.mean() > max(floor, corrupt.mean()))


def _curve(search: Search, effects: Scores) -> dict[int, Mask]:
    """Larger circuits from the way down, and smaller ones made of the strongest edges."""
    graph, size = search.graph, int(search.best.sum())
    strongest = np.where(search.best, np.abs(effects) if search.small else search.ranking, -np.inf)
    smaller = [graph.best(strongest, size // share) for share in (2, 4)]
    chosen, sizes = {}, [size]
    for circuit in sorted([*search.seen, *smaller], key=lambda one: abs(np.log((one.sum() + 1) / (size + 1)))):
        count = int(circuit.sum())
        if (
            count
            and len(sizes) < _CURVE_POINTS
            and all(max(count / one, one / count) >= _CURVE_STEP for one in sizes if one)
        ):
            chosen[count] = circuit
            sizes.append(count)
    return chosen


def _ranked(graph: Graph, edges: Mask, effects: Scores) -> tuple[Edge, ...]:
    return tuple(graph.edge(edge) for edge in sorted(np.flatnonzero(edges), key=lambda edge: -abs(effects[edge])))


def _labels(adapter: Adapter, seed: int) -> dict[str, str]:
    with suppress(TooSmallToProbe):  # It can still do a task.
        return {row["head"]: row["label"] for row in score_on_repeats(Vocabulary(adapter), seed)._rows()}
    return {}
