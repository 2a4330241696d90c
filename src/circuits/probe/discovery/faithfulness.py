"""How faithful a circuit is, by exact runs, beside its controls."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Float

from circuits import memory, progress
from circuits.errors import CircuitsWarning, require, require_seed
from circuits.probe.discovery import graph_files, model_graph
from circuits.probe.discovery.circuit import Circuit, Faithfulness, Row
from circuits.probe.discovery.circuit_runner import CircuitRunner, Values
from circuits.probe.discovery.graph import Mask
from circuits.probe.engine import rounding
from circuits.probe.engine.experiment import Experiment
from circuits.probe.model.bridge.adapter import Adapter
from circuits.probe.model.loading.any_model import ModelLike
from circuits.probe.model.running.access import open_model
from circuits.probe.patching.effects import NO_GAP
from circuits.probe.patching.patch import MetricLike, gap_is_small
from circuits.probe.stats import Estimate, as_columns, contributions, estimate
from circuits.probe.tasks.metrics import Metric, choose_metric
from circuits.probe.tasks.task import Task, require_usable
from circuits.provenance import records_options

DRAWS = 3


@records_options
@memory.retried_in_smaller_batches
def faithfulness(
    model: ModelLike,
    task: Task,
    circuit: Any,
    *,
    metric: MetricLike = None,
    seed: int = 0,
    memory_mb: int | None = None,
) -> Faithfulness:
    """Runs a circuit on all of the task's examples. An edge outside it carries what its sender gave in the corrupt run.

    `circuit` is a `Circuit`, edges as `(sender, receiver, into)` or as rows, a file of those or EAP-IG's, or heads
    to keep. With heads, all MLPs are kept too, unless some are named. `seed` draws the random circuits.

    Read the KL beside the faithfulness: dropping the heads that work against the answer lifts that past 1.
    """
    seed = require_seed(seed)
    with open_model(model) as adapter:
        chosen = prepared(adapter, task, metric)
        graph = model_graph.graph_of(adapter)
        if isinstance(circuit, Circuit):
            require(circuit._shape == graph.shape, f"this circuit is of another model: {circuit.provenance['model']}")
            circuit = circuit.edges
        mask, notes = graph_files.read(graph, circuit)
        runner = CircuitRunner(adapter, task, chosen, memory_mb)
        conditions, _, each = judged(runner, mask, {}, np.random.default_rng(seed))
        if gap_is_small(chosen, runner.clean[:, 0], runner.corrupt[:, 0]):
            message = f"clean and corrupt hardly differ on {chosen.name}, so faithfulness means little"
            warnings.warn(message, CircuitsWarning, stacklevel=3)
        fields = common(runner, notes, seed=seed, examples=len(task), rounding_noise=rounding_noise(runner))
        return Faithfulness(int(mask.sum()), conditions, **fields, per_example=each)


def prepared(adapter: Adapter, task: Task, metric: MetricLike) -> Metric:
    """Refuses a task or a model that will not do."""
    require_usable(task, adapter)
    chosen = choose_metric(metric, task)
    model_graph.require_possible(adapter)
    return chosen


def judged(
    runner: CircuitRunner, circuit: Mask, others: Mapping[int, Mask], rng: np.random.Generator | None
) -> tuple[dict[str, Row], dict[int, Row], dict[str, np.ndarray]]:
    """The `conditions`, a row for each of the `others`, and `per_example`. Without `rng` there are no controls."""
    # Most edges that are drawn freely would dangle, and the control could then not fail.
    drawn = [runner.graph.drawn(int(circuit.sum()), rng) for _ in range(DRAWS)] if rng else []
    groups = {
        "circuit": [circuit],
        "random": drawn,
        "removed": [~circuit] * bool(rng),
        "random_removed": [~one for one in drawn],
    }
    runs: dict[Any, Mask] = {(name, at): one for name, group in groups.items() for at, one in enumerate(group)}
    with progress.step("Running circuits", (len(runs) + len(others)) * len(runner.task)) as advance:
        found = runner.run(runs | dict(others), advance)
    conditions = {
        name: _row(runner, *(found[name, at] for at in range(len(own)))) for name, own in groups.items() if own
    }
    return conditions, {key: _row(runner, found[key]) for key in others}, _each(runner, found["circuit", 0])


def common(runner: CircuitRunner, notes: tuple[str, ...], **settings: Any) -> dict[str, Any]:
    """The fields of a `Faithfulness` that do not depend on the circuit."""
    adapter, (clean, _), (corrupt, empty_kl) = runner.adapter, runner.clean.mean(0), runner.corrupt.mean(0)
    if mixing := [str(at) for at, layer in enumerate(adapter.layers) if layer.mixes_positions]:
        notes += (f"In layers {', '.join(mixing)}, the MLP's node also holds the part that mixes positions.",)
    return {
        "metric": runner.metric.name,
        "clean": float(clean),
        "corrupt": float(corrupt),
        "empty_kl": float(empty_kl),
        "provenance": adapter.provenance(edges=len(runner.graph), **settings),
        "notes": (*notes, *runner.task.notes),
    }


def rounding_noise(runner: CircuitRunner) -> float | None:
    """In 16 bits, it warns unless the gap between clean and corrupt is well above that."""
    experiment = Experiment(runner.adapter, runner.task, runner.metric, "denoise")
    return rounding.measure_noise(experiment, None, (runner.clean - runner.corrupt)[:, 0].mean())


def _each(runner: CircuitRunner, values: Values) -> dict[str, np.ndarray]:
    gap = (runner.clean - runner.corrupt)[:, 0]
    kept = contributions((values - runner.corrupt)[:, 0], per=gap if abs(gap.mean()) > NO_GAP else 0.0)
    return {"faithfulness": kept, "kl": values[:, 1].copy()}


def _row(runner: CircuitRunner, *draws: Values) -> Row:
    each = [_each(runner, values) for values in draws]
    kept, kl = (_over_both(np.array([one[name] for one in each])) for name in ("faithfulness", "kl"))
    return as_columns("faithfulness", kept) | as_columns("kl", Estimate(*np.maximum([*vars(kl).values()], 0).tolist()))


def _over_both(values: Float[np.ndarray, "draw example"]) -> Estimate:
    """The halves of the intervals over examples and over draws, added in squares."""
    found = [estimate(values.mean(axis)) for axis in range(1 + (len(values) > 1))]
    mean, half = found[0].value, float(np.linalg.norm([one.high - one.value for one in found]))
    return Estimate(mean, mean - half, mean + half)
