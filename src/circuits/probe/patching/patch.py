"""Patching for any task. Each function only lists its interventions: `engine` runs them all.

Common options: `direction` is "denoise" (clean activations into the corrupt run) or "noise" (the reverse).
`metric` is "logprob", "logit_diff", "accuracy", "kl", or a function (logits [example, n, vocab], task) ->
[example]. `memory_mb` bounds the activations held at once, and so sets the batch size: by default 256 on a
CPU, and half of what is free on a GPU.
"""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from circuits.errors import CircuitsWarning, require, require_choice, require_count
from circuits.probe.engine import gradients, rounding
from circuits.probe.engine.experiment import Experiment, Outcome
from circuits.probe.engine.interventions import Intervention
from circuits.probe.engine.patches import Fill, Patch
from circuits.probe.engine.paths import Path
from circuits.probe.heads import HeadLike, names
from circuits.probe.model.access import opened
from circuits.probe.model.layers import HEAD_SITES
from circuits.probe.model.loading import ModelLike
from circuits.probe.model.wiring import Wiring
from circuits.probe.patching.attribution import direct_logits
from circuits.probe.patching.effects import SITE_NAMES, Attribution, Effect, Sweep
from circuits.probe.tasks.metrics import METRICS, MetricFunction, choose_metric
from circuits.probe.tasks.task import Task, read_positions, require_fit

SITES = (*HEAD_SITES, "resid", "mlp")
Heads = HeadLike | Iterable[HeadLike]
MetricLike = str | MetricFunction | None
_SMALL_GAP = 0.05  # Nats, logits or accuracy. For a metric of unknown scale, a share of its size.


def patch_heads(
    model: ModelLike,
    task: Task,
    direction: str = "denoise",
    top: int | None = None,
    *,
    site: str = "z",
    metric: MetricLike = None,
    memory_mb: int | None = None,
) -> Sweep:
    """Patches one head at a time, at all positions: its output "z", or its "q", "k" or "v". The sites "resid" (a
    layer's input) and "mlp" (its MLP's output) are patched by layer and position.

    With `top`, gradients at both runs screen all heads, and only that many are measured. The screen is linear, so it
    can miss a head whose effect passes through a saturated softmax. A head that another backs up shows little
    either way.
    """
    require_choice("site", site, SITES)
    if top is not None:
        top = require_count("top", top)
        require(site in HEAD_SITES, f"top screens heads, and the site {site} is patched by position")
    with opened(model) as wiring:
        experiment = _experiment(wiring, task, metric, direction, memory_mb)
        points = {layer: wiring.layers[layer].points[site] for _, layer in wiring.everywhere(site)}
        require(points, f"{wiring.name} has no {SITE_NAMES[site]} that can be patched")
        axis, widths = "head", {layer: point.count or task.clean.shape[1] for layer, point in points.items()}
        if site not in HEAD_SITES:
            axis = "position"
            if len(read_positions(task).amax(-1).unique()) > 1:
                message = (
                    "the prompts differ in length: positions count from the left, and past its end a prompt adds 0"
                )
                warnings.warn(message, CircuitsWarning, stacklevel=2)
        elif any(width < wiring.layers[layer].heads for layer, width in widths.items()):
            axis = "group"
        cells = [(layer, column) for layer, width in widths.items() for column in range(width)]
        estimates = None
        if top is not None:
            screen = gradients.screen(experiment, site)
            estimates, cells = screen.estimates, sorted(cells, key=lambda cell: -screen.promise[cell])[:top]
        patches = {cell: Patch(site, (cell,)) for cell in cells}
        return _sweep(experiment, patches, max(widths.values()), site=site, axis=axis, estimates=estimates)


def ablate(
    model: ModelLike,
    task: Task,
    heads: Heads,
    *,
    method: Fill = "resample",
    direction: str = "noise",
    metric: MetricLike = None,
    memory_mb: int | None = None,
) -> Effect:
    """Replaces the outputs of these heads together: by zero, by their mean over all tokens of the other run's
    prompts, or ("resample") by their outputs in the other run. Zeros are far from what later layers ever see."""
    require_choice("method", method, ("resample", "zero", "mean"))
    with opened(model) as wiring:
        chosen = wiring.parse(heads)
        experiment = _experiment(wiring, task, metric, direction, memory_mb)
        return _effect(experiment, Patch("z", chosen, method), f"{method} ablation of {' '.join(names(chosen))}")


def patch_path(
    model: ModelLike,
    task: Task,
    senders: Heads,
    receivers: Heads,
    *,
    into: str = "k",
    direction: str = "noise",
    metric: MetricLike = None,
    memory_mb: int | None = None,
) -> Effect:
    """Patches only the direct path from `senders` into the "q", "k" or "v" of `receivers`, and not what reaches
    them by way of MLPs or other heads."""
    require_choice("into", into, "qkv")
    with opened(model) as wiring:
        path = Path(wiring.parse(senders), wiring.parse(receivers), into)
        require(path.reached, "there is no such path: a sender must be in an earlier layer than a receiver")
        description = f"path from {' '.join(names(path.senders))} into {into} of {' '.join(names(path.receivers))}"
        return _effect(_experiment(wiring, task, metric, direction, memory_mb), path, description)


def patch_senders(
    model: ModelLike,
    task: Task,
    receivers: Heads,
    *,
    into: str = "k",
    direction: str = "noise",
    metric: MetricLike = None,
    memory_mb: int | None = None,
) -> Sweep:
    """Who feeds these heads? `patch_path` from each head in turn that comes before one of them."""
    require_choice("into", into, "qkv")
    with opened(model) as wiring:
        chosen = wiring.parse(receivers)
        senders = [head for head in wiring.heads if head.layer < max(chosen).layer]
        require(senders, f"no head comes before layer {max(chosen).layer}")
        paths = {(sender.layer, sender.head): Path((sender,), chosen, into) for sender in senders}
        experiment = _experiment(wiring, task, metric, direction, memory_mb)
        return _sweep(
            experiment, paths, wiring.n_heads, site=f"paths into {into} of {' '.join(names(chosen))}", axis="head"
        )


def logit_attribution(model: ModelLike, task: Task) -> Attribution:
    """On the clean prompts, what each head adds directly to the answer's logit: over the wrong answer's where the
    task has one, else over the average token's."""
    with opened(model) as wiring:
        return Attribution(direct_logits(wiring, task), wiring.provenance(examples=len(task)))


def _experiment(wiring: Wiring, task: Task, metric: MetricLike, direction: str, memory_mb: int | None) -> Experiment:
    require_fit(task, wiring)
    return Experiment(wiring, task, choose_metric(metric, task), direction, memory_mb)


def _effect(experiment: Experiment, intervention: Intervention, description: str) -> Effect:
    outcome = experiment.run({description: intervention})
    return Effect(outcome.effect(description), **_common(experiment, outcome), intervention=description)


def _sweep(experiment: Experiment, cells: Mapping[tuple[int, int], Intervention], width: int, **fields: Any) -> Sweep:
    outcome = experiment.run(cells)
    per_example = np.full((experiment.wiring.n_layers, width, len(experiment.task)), np.nan)
    for cell in cells:
        per_example[cell] = outcome.effect(cell)
    return Sweep(per_example, **_common(experiment, outcome), tokens=experiment.task._spelled, **fields)


def _common(experiment: Experiment, outcome: Outcome[Any]) -> dict[str, Any]:
    metric, direction = experiment.metric, experiment.direction
    clean, corrupt = (outcome.source, outcome.base.values)[:: 1 if direction == "denoise" else -1]
    gap = clean - corrupt
    small = _SMALL_GAP * (1 if metric in METRICS.values() else max(abs(clean.mean()), abs(corrupt.mean())))
    if abs(gap.mean()) <= max(small, gap.std() / np.sqrt(len(gap))):
        warnings.warn(
            f"clean and corrupt hardly differ on {metric.name} ({clean.mean():.3f} and {corrupt.mean():.3f}), "
            "so shares of that gap mean little",
            CircuitsWarning,
            stacklevel=4,
        )
    noise = rounding.weigh(experiment, outcome, max(abs(outcome.effect(name).mean()) for name in outcome.patched))
    provenance = experiment.wiring.provenance(examples=len(experiment.task), rounding_noise=noise)
    return {"clean": clean, "corrupt": corrupt, "metric": metric.name, "direction": direction, "provenance": provenance}
