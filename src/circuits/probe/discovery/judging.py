"""How faithful a circuit is, by exact runs, beside its controls."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Float

from circuits import memory, progress
from circuits.errors import CircuitsWarning, require, require_seed
from circuits.probe.discovery import exchange, gating
from circuits.probe.discovery.bench import Bench, Values
from circuits.probe.discovery.graph import Mask
from circuits.probe.discovery.result import Circuit, Faithfulness, Row
from circuits.probe.engine import rounding
from circuits.probe.engine.experiment import Experiment
from circuits.probe.model.access import opened
from circuits.probe.model.loading import ModelLike
from circuits.probe.model.wiring import Wiring
from circuits.probe.patching.effects import NO_GAP
from circuits.probe.patching.patch import MetricLike, gap_is_small
from circuits.probe.stats import Estimate, as_columns, contributions, estimate
from circuits.probe.tasks.metrics import Metric, choose_metric
from circuits.probe.tasks.task import Task, require_usable
from circuits.provenance import recorded

DRAWS = 3


@recorded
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
    with opened(model) as wiring:
        chosen = prepared(wiring, task, metric)
        graph = gating.graph_of(wiring)
        if isinstance(circuit, Circuit):
            require(circuit._shape == graph.shape, f"this circuit is of another model: {circuit.provenance['model']}")
            circuit = circuit.edges
        mask, notes = exchange.read(graph, circuit)
        bench = Bench(wiring, task, chosen, memory_mb)
        conditions, _, each = judged(bench, mask, {}, np.random.default_rng(seed))
        if gap_is_small(chosen, bench.clean[:, 0], bench.corrupt[:, 0]):
            message = f"clean and corrupt hardly differ on {chosen.name}, so faithfulness means little"
            warnings.warn(message, CircuitsWarning, stacklevel=3)
        fields = common(bench, notes, seed=seed, examples=len(task), rounding_noise=rounding_noise(bench))
        return Faithfulness(int(mask.sum()), conditions, **fields, per_example=each)


def prepared(wiring: Wiring, task: Task, metric: MetricLike) -> Metric:
    """Refuses a task or a model that will not do."""
    require_usable(task, wiring)
    chosen = choose_metric(metric, task)
    gating.require_possible(wiring)
    return chosen


def judged(
    bench: Bench, circuit: Mask, others: Mapping[int, Mask], rng: np.random.Generator | None
) -> tuple[dict[str, Row], dict[int, Row], dict[str, np.ndarray]]:
    """The `conditions`, a row for each of the `others`, and `per_example`. Without `rng` there are no controls."""
    # Most edges that are drawn freely would dangle, and the control could then not fail.
    drawn = [bench.graph.drawn(int(circuit.sum()), rng) for _ in range(DRAWS)] if rng else []
    groups = {
        "circuit": [circuit],
        "random": drawn,
        "removed": [~circuit] * bool(rng),
        "random_removed": [~one for one in drawn],
    }
    runs: dict[Any, Mask] = {(name, at): one for name, group in groups.items() for at, one in enumerate(group)}
    with progress.step("Running circuits", (len(runs) + len(others)) * len(bench.task)) as advance:
        found = bench.run(runs | dict(others), advance)
    conditions = {
        name: _row(bench, *(found[name, at] for at in range(len(own)))) for name, own in groups.items() if own
    }
    return conditions, {key: _row(bench, found[key]) for key in others}, _each(bench, found["circuit", 0])


def common(bench: Bench, notes: tuple[str, ...], **settings: Any) -> dict[str, Any]:
    """The fields of a `Faithfulness` that do not depend on the circuit."""
    wiring, (clean, _), (corrupt, empty_kl) = bench.wiring, bench.clean.mean(0), bench.corrupt.mean(0)
    if mixing := [str(at) for at, layer in enumerate(wiring.layers) if layer.mixes]:
        notes += (f"In layers {', '.join(mixing)}, the MLP's node also holds the part that mixes positions.",)
    return {
        "metric": bench.metric.name,
        "clean": float(clean),
        "corrupt": float(corrupt),
        "empty_kl": float(empty_kl),
        "provenance": wiring.provenance(edges=len(bench.graph), **settings),
        "notes": (*notes, *bench.task._notes),
    }


def rounding_noise(bench: Bench) -> float | None:
    """In 16 bits, it warns unless the gap between clean and corrupt is well above that."""
    experiment = Experiment(bench.wiring, bench.task, bench.metric, "denoise")
    return rounding.weigh(experiment, None, (bench.clean - bench.corrupt)[:, 0].mean())


def _each(bench: Bench, values: Values) -> dict[str, np.ndarray]:
    gap = (bench.clean - bench.corrupt)[:, 0]
    kept = contributions((values - bench.corrupt)[:, 0], per=gap if abs(gap.mean()) > NO_GAP else 0.0)
    return {"faithfulness": kept, "kl": values[:, 1].copy()}


def _row(bench: Bench, *draws: Values) -> Row:
    each = [_each(bench, values) for values in draws]
    kept, kl = (_over_both(np.array([one[name] for one in each])) for name in ("faithfulness", "kl"))
    return as_columns("faithfulness", kept) | as_columns("kl", Estimate(*np.maximum([*vars(kl).values()], 0).tolist()))


def _over_both(values: Float[np.ndarray, "draw example"]) -> Estimate:
    """The halves of the intervals over examples and over draws, added in squares."""
    found = [estimate(values.mean(axis)) for axis in range(1 + (len(values) > 1))]
    mean, half = found[0].value, float(np.linalg.norm([one.high - one.value for one in found]))
    return Estimate(mean, mean - half, mean + half)
