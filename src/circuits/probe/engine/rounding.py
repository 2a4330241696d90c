"""In 16 bits or TF32, how much of a measured effect is rounding."""

import warnings
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from circuits import memory, torch_modes
from circuits.errors import CircuitsWarning
from circuits.probe.engine.experiment import Experiment, Outcome
from circuits.probe.model.pytorch.float32_pass import HALF_PRECISIONS, in_float32
from circuits.probe.tasks.task import subset

EXAMPLES = 16
WELL_ABOVE = 10


def measure_noise(
    experiment: Experiment,
    outcome: Outcome | None,
    effect: float,
    reduce: Callable[[np.ndarray], np.ndarray] = np.asarray,
) -> float | None:
    """Runs some examples again in float32, and warns unless `effect` is well above the difference.

    Returns that difference, as the root of its mean square over examples; None in full float32 and up.
    `reduce` makes one number per example of the metric's values.
    """
    adapter, task = experiment.adapter, experiment.task
    tf32 = adapter.dtype == torch.float32 and torch_modes.has_reduced_matmul(adapter.device)
    if adapter.dtype not in HALF_PRECISIONS and not tf32:
        return None
    outcome = outcome or experiment.run({})
    chosen = np.unique(np.linspace(0, len(task) - 1, EXAMPLES).astype(int))
    some = subset(task, torch.from_numpy(chosen), task.clean.shape[1], task.clean.device)
    with (
        memory.optional("The measure of rounding") as missing,
        in_float32(adapter.modules),
        torch_modes.full_precision_matmul(),
    ):
        exact: Outcome = replace(experiment, task=some, watch=None).run({}, "Measuring rounding", shortcuts=False)
    if missing:
        warnings.warn(missing[0], CircuitsWarning, stacklevel=6)
        return None
    pairs = ((outcome.base.values, exact.base.values), (outcome.source, exact.source))
    noise = float(np.sqrt(np.nanmean([(reduce(own[chosen]) - reduce(wide)) ** 2 for own, wide in pairs])))
    if abs(effect) < WELL_ABOVE * noise:
        precision = "TF32" if tf32 else str(adapter.dtype).removeprefix("torch.")
        warnings.warn(
            f"rounding in {precision} moves {experiment.metric.name} by about {noise:.2g}, "
            f"and the largest effect, {abs(effect):.2g}, is not well above that: use float32",
            CircuitsWarning,
            stacklevel=6,
        )
    return noise
