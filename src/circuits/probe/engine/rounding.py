"""Tells how much of a measured effect may be rounding, for a model that runs in 16 bits or with TF32.

A few examples are run again in full float32. The difference in their metric is the rounding noise, and the user is
warned if the effect is not well above it.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from circuits import memory, torch_modes
from circuits.errors import warn
from circuits.probe.engine.experiment import Experiment, Outcome
from circuits.probe.model.pytorch.float32_pass import HALF_PRECISIONS, in_float32

_EXAMPLES = 16  # At most so many are run again, spread evenly over the task.
_SAFE_RATIO = 10  # An effect must be so many times the noise.


def measure_noise(
    experiment: Experiment,
    outcome: Outcome[Any] | None,
    effect: float,
    reduce: Callable[[np.ndarray], np.ndarray] = np.asarray,
) -> float | None:
    """Returns the root mean square of the metric's rounding error, and warns unless `effect` is well above it.

    Args:
        experiment: What was measured.
        outcome: Its measurements, if they are at hand. Otherwise the unpatched runs are made here.
        effect: The largest effect that will be reported.
        reduce: Makes one number for each example, if the metric gives several.

    Returns None for a model in full float32 or float64, and if memory does not suffice for the float32 run.
    """
    adapter, task = experiment.adapter, experiment.task
    uses_tf32 = adapter.dtype == torch.float32 and torch_modes.has_reduced_matmul(adapter.device)
    if adapter.dtype not in HALF_PRECISIONS and not uses_tf32:
        return None
    if outcome is None:
        outcome = experiment.run({})

    sample = np.unique(np.linspace(0, len(task) - 1, _EXAMPLES).astype(int))
    with (
        memory.optional("The measure of rounding") as memory_notes,
        in_float32(adapter.modules),
        torch_modes.full_precision_matmul(),
    ):
        on_sample = experiment.on_examples(sample, task.subset(sample))
        exact: Outcome[Any] = on_sample.run({}, "Measuring rounding", shortcuts=False)
    if memory_notes:  # Memory ran out, and the rest of the block above was skipped.
        warn(memory_notes[0])
        return None

    # The base and the source are the two unpatched runs: one on the clean prompts, and one on the corrupt.
    base_errors = reduce(outcome.base.values[sample]) - reduce(exact.base.values)
    source_errors = reduce(outcome.source[sample]) - reduce(exact.source)  # NaN if the source run is not scored.
    noise = float(np.sqrt(np.nanmean([base_errors**2, source_errors**2])))
    if abs(effect) < _SAFE_RATIO * noise:
        precision = "TF32" if uses_tf32 else str(adapter.dtype).removeprefix("torch.")
        warn(
            f"rounding in {precision} moves {experiment.metric.name} by about {noise:.2g}, "
            f"and the largest effect, {abs(effect):.2g}, is not well above that: use float32"
        )
    return noise
