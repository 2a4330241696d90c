"""`circuits.discover`: from a task to the circuit of edges that does it.

1. Split the task's examples into those that the search sees and those that are held out.
2. Check that the model does the task at all.
3. Search for the circuit (`search.py`). Edges are first ranked by gradients, after EAP-IG (Hanna et al. 2024). Where
   few enough are left, exact runs try to drop them one by one, much as in ACDC (Conmy et al. 2023). Otherwise gates on
   the edges are learned first, after Edge Pruning (Bhaskar et al. 2024).
4. Search for backups: edges that take over when a node of the circuit is ablated.
5. On the held-out examples, measure the circuit, circuits of other sizes, and the controls: the model without the
   circuit, random circuits of equal size, and the model without those.

All ablation here is resample ablation: an edge outside the circuit carries what its sender gave on the corrupt prompt.
Faithfulness is (circuit − empty circuit) / (whole model − empty circuit), on the mean of the task's metric.
"""

from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from circuits import memory
from circuits.errors import require_count, require_seed, warn
from circuits.probe.attention.head_scores import score_on_repeats
from circuits.probe.discovery import faithfulness
from circuits.probe.discovery.backups import backups
from circuits.probe.discovery.circuit import Circuit
from circuits.probe.discovery.circuit_runner import METRIC_COLUMN, CircuitRunner
from circuits.probe.discovery.faithfulness import Evaluation
from circuits.probe.discovery.graph import Graph, Mask, Scores
from circuits.probe.discovery.holdout import split_examples
from circuits.probe.discovery.search import Search
from circuits.probe.engine.known_tokens import probe_vocabulary
from circuits.probe.model.bridge.adapter import Adapter
from circuits.probe.model.loading.any_model import ModelLike
from circuits.probe.model.running.open_model import differentiable, open_model
from circuits.probe.nodes import Edge
from circuits.probe.tasks.generated.repeated_sequences import TooSmallToProbe, draw_repeated, random_generator
from circuits.probe.tasks.metrics import MetricLike, prompts_hardly_differ
from circuits.probe.tasks.task import Task
from circuits.provenance import records_options

SEQUENCES = 32  # Of repeated random tokens, when no task is given.
_CURVE_POINTS = 8  # The curve of faithfulness against size has at most so many sizes,
_CURVE_RATIO = 1.4  # each at least so many times the next.
_ABOVE_GUESSING = 1.0  # Nats. A log-probability must beat a uniform guess by so much.


@dataclass
class _Findings:
    """What has been found so far, which is also what is returned if the user interrupts."""

    edge_scores: Scores  # The faithfulness lost when an edge is cut. It is 0 outside the circuit and the backups.
    backups: Mask
    status: str = "not_found"
    interrupted: bool = False
    rounding_noise: float | None = None
    evaluation: Evaluation | None = None
    labels: dict[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()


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
    """Find the edges between heads and MLPs that carry the difference between a task's clean and corrupt prompts.

    An edge outside the circuit carries what its sender gave on the corrupt prompt. The search combines EAP-IG, Edge
    Pruning and exact runs. Ctrl-C returns the best circuit so far.

    Args:
        model: A name, a folder, or a loaded model.
        task: The pairs of prompts. By default, induction on repeated random tokens.
        edges: Find the best circuit of at most so many edges. By default, find the smallest whose faithfulness is
            within 0.03 of 1 and whose KL is under a quarter of the empty circuit's.
        seed: Draws the held-out examples, the search's batches and the random circuits that serve as controls.
        metric: As in `patch_heads`. By default the logit difference, or without wrong answers the log-probability.
        memory_mb: A bound on the activations held at once.

    Returns:
        A `Circuit`. `status` is "found", "not_found" or "no_behaviour". `edges` are `(sender, receiver, into)`,
        strongest first. `faithfulness` and `kl` are measured on examples that the search did not see.

    Caveats:
        A faithful circuit is enough for the behaviour on such prompts. It need not be the only one, nor all that the
        model uses, and it leaves out whatever is the same in both prompts. With under 12 different pairs none is held
        out, and the figures flatter the circuit. With `edges`, the status is "found" however unfaithful the circuit is,
        so read its `faithfulness` and `kl`.

    Example:
        >>> import circuits
        >>> model = circuits.load("toy")
        >>> circuit = circuits.discover(model)
        >>> circuit.status, circuit.nodes, ("L0H0", "L1H0", "k") in circuit.edges
        ('found', ('L0H0', 'L1H0'), True)
    """
    seed = require_seed(seed)
    if edges is not None:
        edges = require_count("edges", edges)
    with open_model(model) as adapter, differentiable(adapter):
        if task is None:
            probes = draw_repeated(probe_vocabulary(adapter), random_generator(seed, "test"), SEQUENCES)
            task = probes.task(corrupt=probes.unrepeated)
        chosen_metric = faithfulness.checked_metric(adapter, task, metric)
        rng = random_generator(seed, "search")
        searched, held_out, split_note = split_examples(task, rng)
        search = Search(adapter, searched, chosen_metric, rng, memory_mb)
        test_runner = search.runner if held_out is None else CircuitRunner(adapter, held_out, chosen_metric, memory_mb)

        findings = _Findings(edge_scores=np.zeros(len(search.graph)), backups=search.graph.nothing())
        try:
            _search_and_evaluate(search, test_runner, edges, seed, findings)
        except KeyboardInterrupt:
            _wrap_up_interrupted(search, test_runner, findings)

        settings = {
            "seed": seed,
            "most_edges": edges,
            "searched": len(searched),
            "held_out": 0 if held_out is None else len(held_out),
            "rounding_noise": findings.rounding_noise,
            **task.provenance,
            "held_out_rows": [] if held_out is None else list(held_out.rows),
        }
        if findings.evaluation is None:  # The held-out examples were not measured.
            task_fields = faithfulness.task_fields(search.runner, notes=(), **settings)
        else:
            task_fields = faithfulness.task_fields(test_runner, (split_note, *findings.notes), **settings)
        circuit = _as_result(search, findings, task_fields)
    if circuit.status != "found" or circuit.interrupted:
        warn(circuit.summary)
    return circuit


def _search_and_evaluate(
    search: Search, test_runner: CircuitRunner, max_edges: int | None, seed: int, findings: _Findings
) -> None:
    """Steps 2 to 5. It writes into `findings` as it goes. The circuit itself is `search.best`."""
    search.start()
    findings.rounding_noise = faithfulness.rounding_noise(search.runner)
    if not _does_the_task(search.runner):
        findings.status = "no_behaviour"
        return

    if max_edges is not None:
        search.at_most(max_edges)
        findings.status = "found"
    elif search.smallest():
        findings.status = "found"
    # The faithfulness that the circuit (first argument) loses when each of its own edges (second argument) is cut.
    findings.edge_scores = search.effects(search.best, search.best)
    with memory.optional("The search for backups") as backup_notes:
        if findings.status == "found":
            for backup_edges, backup_scores in backups(search):
                findings.backups = findings.backups | backup_edges
                findings.edge_scores = findings.edge_scores + backup_scores

    search.runner.free_kept_runs()
    other_sizes = _circuits_of_other_sizes(search, findings.edge_scores)
    findings.evaluation = faithfulness.evaluate(
        test_runner, search.best, random_generator(seed, "control"), other_sizes
    )
    with memory.optional("The labelling of heads") as label_notes:
        findings.labels = _head_labels(test_runner.adapter, seed)
    findings.notes = (*backup_notes, *label_notes)


def _wrap_up_interrupted(search: Search, test_runner: CircuitRunner, findings: _Findings) -> None:
    """Measures the best circuit so far, without controls. Its edges are ranked by whatever scores there are."""
    findings.interrupted = True
    if not findings.edge_scores.any():
        findings.edge_scores = search.initial_scores * search.best
    if search.best.any() and findings.evaluation is None:
        findings.evaluation = faithfulness.evaluate(test_runner, search.best, controls_rng=None)


def _as_result(search: Search, findings: _Findings, task_fields: dict) -> Circuit:
    graph, scores = search.graph, findings.edge_scores
    size = int(search.best.sum())
    evaluation = findings.evaluation or Evaluation(conditions={}, curve={}, per_example={})
    curve = dict(evaluation.curve)
    if evaluation.conditions:
        curve[size] = evaluation.conditions["circuit"]
    return Circuit(
        size=size,
        conditions=evaluation.conditions,
        per_example=evaluation.per_example,
        status=findings.status,
        interrupted=findings.interrupted,
        edges=_strongest_first(graph, search.best, scores),
        backups=_strongest_first(graph, findings.backups, scores),
        scores={graph.edge(edge): float(scores[edge]) for edge in np.flatnonzero(search.best | findings.backups)},
        curve=tuple({"edges": n_edges, **curve[n_edges]} for n_edges in sorted(curve)),
        labels=findings.labels,
        _shape=graph.shape,
        **task_fields,
    )


def _does_the_task(runner: CircuitRunner) -> bool:
    """Whether the clean prompts do clearly better than the corrupt ones, and than a wrong answer or a guess."""
    clean, corrupt = runner.clean[:, METRIC_COLUMN], runner.corrupt[:, METRIC_COLUMN]
    if prompts_hardly_differ(clean, corrupt):
        return False
    # Only metrics of the answers' probabilities have `from_totals`. The KL and a user's function do not.
    higher_is_known_to_be_better = runner.metric.from_totals is not None
    if not higher_is_known_to_be_better:
        return True
    floor = 0.0
    if runner.metric.name == "logprob":
        answer_lengths = [len(answer) for answers in runner.task.full_answers for answer in answers.right]
        uniform_guess = -max(answer_lengths, default=1) * np.log(runner.adapter.d_vocab)
        floor = uniform_guess + _ABOVE_GUESSING
    return bool(clean.mean() > max(floor, corrupt.mean()))


def _circuits_of_other_sizes(search: Search, edge_scores: Scores) -> dict[int, Mask]:
    """Circuits for the curve, by size: larger ones that the search passed through, and the circuit's strongest edges.

    Those nearest in size to the circuit are taken first, and sizes that are too close to a taken one are skipped.
    """
    size = int(search.best.sum())
    # A model is small if the search can afford exact runs for every node. On a larger one, `edge_scores` may be only
    # first-order estimates, so the search's own latest ranking of the edges, from gradients or learned gates, is used.
    strength = np.abs(edge_scores) if search.small else search.ranking
    strength_in_circuit = np.where(search.best, strength, -np.inf)
    smaller = [search.graph.top_circuit(strength_in_circuit, size // divisor) for divisor in (2, 4)]

    def distance_in_size(circuit: Mask) -> float:
        return abs(np.log((circuit.sum() + 1) / (size + 1)))

    chosen: dict[int, Mask] = {}
    for circuit in sorted([*search.seen, *smaller], key=distance_in_size):
        n_edges = int(circuit.sum())
        if n_edges == 0 or 1 + len(chosen) >= _CURVE_POINTS:
            continue
        ratios = [max(n_edges / taken, taken / n_edges) for taken in (size, *chosen) if taken]
        if all(ratio >= _CURVE_RATIO for ratio in ratios):
            chosen[n_edges] = circuit
    return chosen


def _strongest_first(graph: Graph, edges: Mask, scores: Scores) -> tuple[Edge, ...]:
    return tuple(graph.edge(edge) for edge in sorted(np.flatnonzero(edges), key=lambda edge: -abs(scores[edge])))


def _head_labels(adapter: Adapter, seed: int) -> dict[str, str]:
    """Each head's attention pattern, such as "induction", as seen on repeated random tokens."""
    with suppress(TooSmallToProbe):  # A model that is too small for such sequences can still do a task.
        return {row["head"]: row["label"] for row in score_on_repeats(probe_vocabulary(adapter), seed)._rows()}
    return {}
