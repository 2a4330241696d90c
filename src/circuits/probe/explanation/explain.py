"""`circuits.explain`: from a circuit's list of edges to a mechanism that a person can read.

1. Split the task's examples as `discover` does, and divide each into spans (`tasks/spans.py`).
2. Estimate by gradients how much of the task's effect flows through each edge at each span (`flows.py`), and place each
   edge at the spans where it matters (`placement.py`).
3. Measure where each head attends (`span_attention.py`), and what each node writes to the logits (`logit_writes.py`).
4. Sort the nodes into groups (`grouping.py`), and the edges between those into links (`links.py`).
5. On the held-out examples, run the placed circuit, and cut each group, link and node (`effects.py`).

Gradients only choose what to test. Edges by position follow Haklay et al. 2025, *Position-aware Automatic Circuit
Discovery*, and the groups are made as Wang et al. 2022 made those of indirect object identification by hand.
"""

import warnings
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from circuits import memory, progress
from circuits.errors import CircuitsWarning, require_count, require_seed, warn
from circuits.probe.discovery import circuit_input, faithfulness, model_graph
from circuits.probe.discovery.circuit_runner import ACCURACY, METRIC, CircuitRunner
from circuits.probe.discovery.discover import discover, head_labels
from circuits.probe.discovery.holdout import split_examples
from circuits.probe.discovery.task_example import first_example
from circuits.probe.engine.driver import Driver
from circuits.probe.engine.known_tokens import probe_vocabulary
from circuits.probe.engine.shortcut_check import shortcuts_allowed
from circuits.probe.explanation.effects import measure_effects
from circuits.probe.explanation.explanation import Explanation
from circuits.probe.explanation.flows import measure_flows
from circuits.probe.explanation.grouping import Measurements, find_groups
from circuits.probe.explanation.links import find_links
from circuits.probe.explanation.logit_writes import measure_logit_writes
from circuits.probe.explanation.placement import place_edges
from circuits.probe.explanation.read_positions import affordable_draws, at_one_position
from circuits.probe.explanation.rows import Mechanism
from circuits.probe.explanation.signs import measure_signs
from circuits.probe.explanation.span_attention import measure_attention
from circuits.probe.explanation.span_circuit import SpanCircuit
from circuits.probe.explanation.span_runner import SpanRunner
from circuits.probe.model.loading.any_model import ModelLike
from circuits.probe.model.running.open_model import open_model
from circuits.probe.nodes import Head
from circuits.probe.stats import as_columns
from circuits.probe.tasks.generated.repeated_sequences import draw_repeated, random_generator
from circuits.probe.tasks.metrics import MetricLike, prompts_hardly_differ
from circuits.probe.tasks.spans import OTHER, Spans, spans_of
from circuits.probe.tasks.task import Task
from circuits.provenance import records_options

SEQUENCES = 64  # Of repeated random tokens, when no task is given.
_LOW_FAITHFULNESS = 0.5  # Below this, a note says that the groups are not the whole mechanism.
_PLACED_SHARE = 0.9  # Of the circuit's faithfulness. If the placed edges keep less, a note says so.
_LARGE_REMAINDER = 0.2  # From this size on, a note says that the groups leave much out.


@records_options
@memory.retried_in_smaller_batches
def explain(
    model: ModelLike,
    task: Task | None = None,
    circuit: Any = None,
    seed: int = 0,
    *,
    edges: int | None = None,
    metric: MetricLike = None,
    memory_mb: int | None = None,
) -> Explanation:
    """Tell a circuit as a mechanism: groups of heads and MLPs, where each reads and writes, and what feeds what.

    Args:
        model: A name, a folder, or a loaded model.
        task: The pairs of prompts. The slots of `Task.from_template` make the best spans, and any other task gets
            spans from its tokens. By default, induction on repeated random tokens.
        circuit: Any circuit that `faithfulness` takes. By default, `discover` finds one.
        seed: Draws the position at which a row is explained, if it is read at several, and the points at which
            gradients are taken. It is the seed of any search too.
        edges: The size of the circuit that is searched for, as in `discover`. With a `circuit`, so many of its top
            edges are taken, as in `faithfulness`.
        metric: As in `patch_heads`. By default the logit difference, or without wrong answers the log-probability.
        memory_mb: A bound on the activations held at once.

    Returns:
        An `Explanation`, whose `plot()` is the figure of the mechanism. It has rows of `groups`, `links`, `nodes` and
        `edges`. `faithfulness` and `kl` are those of the circuit with each edge open only at its spans. They and the
        effects of groups and links are from exact runs on held-out examples.

    Caveats:
        Whatever is the same in the clean and the corrupt prompts needs no edge, and so is in no group. Effects are
        measured inside the circuit, and do not add up: nodes in series each have the whole effect, and nodes that stand
        in for each other have none alone. With under 12 different pairs none is held out.

    Example:
        >>> import circuits
        >>> explanation = circuits.explain(circuits.load("toy"))
        >>> for group in explanation.groups:
        ...     print(group["nodes"], group["summary"])
        ['L0H0'] At answer, attends to changed (1.00, the token before) and feeds the keys of G2.
        ['L1H0'] At END, attends to answer (1.00) and raises that token.
    """
    seed = require_seed(seed)
    if edges is not None:
        edges = require_count("edges", edges)
    with open_model(model) as adapter:
        rng = random_generator(seed, "explain")
        given_task = task
        if task is None:
            probes = draw_repeated(probe_vocabulary(adapter), rng, SEQUENCES)
            task = probes.task(corrupt=probes.unrepeated)
        chosen_metric = faithfulness.checked_metric(adapter, task, metric)
        notes: list[str] = []
        nothing_to_explain = "the circuit has no edges"
        if circuit is None:
            circuit = _discovered(adapter.bridge, given_task, edges, seed, metric, memory_mb, notes)
            edges = None
            if circuit.status == "no_behaviour":
                nothing_to_explain = "it does not do this task"
        mask, notes_on_circuit = circuit_input.read_circuit(model_graph.graph_of(adapter), circuit, edges)

        seen, held_out, _ = split_examples(task)
        placing_task = at_one_position(seen, rng, affordable_draws(seen, adapter.n_weights))
        test_task = at_one_position(held_out or seen, rng)
        spans = spans_of(placing_task)
        shown = _typical_example(placing_task, spans)
        runner = CircuitRunner(adapter, placing_task, chosen_metric, memory_mb, search_rng=rng)
        test_runner = CircuitRunner(adapter, test_task, chosen_metric, memory_mb, search_rng=rng)  # It keeps records.
        with progress.step("Running the task"):
            runner.run({})
        rounding_noise = faithfulness.rounding_noise(runner)

        mechanism = None
        if mask.any() and prompts_hardly_differ(runner.clean[:, METRIC], runner.empty[:, METRIC]):
            nothing_to_explain = f"clean and corrupt hardly differ on {chosen_metric.name}"
        elif mask.any():
            circuit_by_span = SpanCircuit(adapter, mask, spans.names)
            placing = SpanRunner(circuit_by_span, runner, spans)
            testing = SpanRunner(circuit_by_span, test_runner, spans_of(test_task).named_as(spans.names))
            mechanism = _find_mechanism(placing, testing, shown, seed, memory_mb)
            notes = [_split_note(task, seen, held_out), *notes, *notes_on_circuit]
        test_runner.run({})

        hits = runner.clean[:, ACCURACY].mean() * len(seen) + test_runner.clean[:, ACCURACY].sum()
        example = first_example(adapter, placing_task.subset([shown]))
        example["spans"] = [spans.names[span] for span in spans.at[shown, : len(example["clean"])]]
        settings = {
            "seed": seed,
            "default_task": given_task is None,
            "searched": len(seen),
            "held_out": 0 if held_out is None else len(held_out),
            "held_out_rows": [] if held_out is None else list(held_out.rows),
            "rounding_noise": rounding_noise,
            "nothing_to_explain": nothing_to_explain if mechanism is None else None,
            **task.provenance,
        }
        explanation = Explanation(
            spans=spans.names,
            unchanged=_unchanged_spans(placing_task, spans),
            example=example,
            accuracy=float(hits / (len(seen) + len(test_task))),
            **_mechanism_fields(mechanism),
            **faithfulness.task_fields(test_runner, tuple(notes), **settings),
        )
    cautions = _cautions(explanation)
    for message in cautions if mechanism is not None else [explanation.summary]:
        warn(message)
    return replace(explanation, notes=(*cautions, *explanation.notes))


def _discovered(
    model: ModelLike,
    task: Task | None,
    edges: int | None,
    seed: int,
    metric: MetricLike,
    memory_mb: int | None,
    notes: list[str],
) -> Any:
    """Search for a circuit, and add to `notes` what the explanation's reader must know of the search."""
    with warnings.catch_warnings(action="ignore", category=CircuitsWarning):  # The explanation gives its own.
        circuit = discover(model, task, edges, seed, metric=metric, memory_mb=memory_mb)
    if circuit.interrupted:
        raise KeyboardInterrupt
    if circuit.status == "not_found":
        notes.append("The search found no faithful circuit. This is its nearest miss.")
    notes += circuit._backup_sentences()
    return circuit


def _find_mechanism(
    placing: SpanRunner, testing: SpanRunner, shown_example: int, seed: int, memory_mb: int | None
) -> Mechanism:
    """Steps 2 to 5. `placing` runs the examples on which all is chosen, and `testing` the held-out ones."""
    circuit, task, spans = placing.circuit, placing.runner.task, placing.spans
    flows = measure_flows(placing, random_generator(seed, "explain", 1))
    # The runner's records may hold the other half of the budget.
    driver = Driver(circuit.adapter, memory_mb, shortcuts_allowed(circuit.adapter), budget_share=0.5)
    nodes = [circuit.graph.nodes[node] for node in circuit.nodes]
    heads = [node for node in nodes if isinstance(node, Head)]
    with progress.step("Measuring the nodes"):
        attention = measure_attention(driver, task, "clean", spans, heads, shown_example)
        corrupt_attention = measure_attention(driver, task, "corrupt", spans, heads, shown_example)
        logit_writes = measure_logit_writes(driver, task, spans, nodes, shown_example)
    with progress.step("Making the groups"):
        placement = place_edges(flows.of_edges, placing)
        signs = measure_signs(flows, logit_writes, placing)
        measured = Measurements(flows, attention, corrupt_attention, logit_writes, signs)
        groups = find_groups(measured, placing)
        links = find_links(circuit, groups, measured)
    placing.runner.free_records()
    effects = measure_effects(placement, groups, links, testing)
    return Mechanism(circuit, placement, measured, groups, links, effects, head_labels(circuit.adapter, seed))


def _mechanism_fields(mechanism: Mechanism | None) -> dict[str, Any]:
    if mechanism is None:
        no_rows = dict.fromkeys(("groups", "links", "nodes", "edges"), ())
        return no_rows | {"conditions": {}} | dict.fromkeys(("remainder", "remainder_low", "remainder_high"), np.nan)
    return {
        "groups": tuple(mechanism.group_rows()),
        "links": tuple(mechanism.link_rows()),
        "nodes": tuple(mechanism.node_rows()),
        "edges": tuple(mechanism.edge_rows()),
        "conditions": mechanism.effects.conditions,
        **as_columns("remainder", mechanism.effects.remainder),
    }


def _typical_example(task: Task, spans: Spans) -> int:
    """The first example that has the commonest set of spans."""
    present = [frozenset(spans.at[example, :length].tolist()) for example, length in enumerate(task.lengths)]
    ((commonest, _),) = Counter(present).most_common(1)
    return present.index(commonest)


def _unchanged_spans(task: Task, spans: Spans) -> tuple[str, ...]:
    changed = set(spans.at[(task.clean != task.corrupt) & task.unpadded].tolist())
    present = set(spans.at[task.unpadded].tolist())
    names = [name for index, name in enumerate(spans.names) if index in present - changed]
    return tuple(sorted(names, key=lambda name: name == OTHER))


def _split_note(task: Task, seen: Task, held_out: Task | None) -> str:
    if held_out is None:
        note = (
            "There are too few different pairs to hold any out, so these figures are from those that made the groups."
        )
    else:
        note = f"The groups were made on {len(seen)} pairs. The figures are from {len(held_out)} others."
    if task.answers.shape[1] > 1:
        note += " Each is explained at one of its positions, which the seed drew."
    return note


def _cautions(explanation: Explanation) -> list[str]:
    """Sentences on where the explanation falls short of the circuit, or the circuit of the model."""
    if not explanation.conditions:
        return []
    of_circuit = explanation.conditions["circuit"]["faithfulness"]
    if not of_circuit >= _LOW_FAITHFULNESS:
        return ["The circuit keeps less than half of the task's effect, so its groups are not the whole mechanism."]
    cautions = []
    if explanation.faithfulness < _PLACED_SHARE * of_circuit:
        cautions.append(
            "The placed edges lose over a tenth of the circuit's faithfulness: it also works at other spans."
        )
    if abs(explanation.remainder) >= _LARGE_REMAINDER:
        cautions.append("The nodes in no group change the faithfulness by over a fifth, so the groups leave much out.")
    return cautions
