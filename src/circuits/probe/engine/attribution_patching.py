"""Attribution patching (Nanda 2023): every head's effect to first order, from backward passes."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from circuits import memory, progress
from circuits.errors import require
from circuits.probe.engine.activation_patching import Fill, Patch
from circuits.probe.engine.experiment import Experiment, Outcome
from circuits.probe.engine.interventions import Combined
from circuits.probe.engine.paired_runs import scene_of
from circuits.probe.engine.shortcut_check import shortcuts_allowed
from circuits.probe.model.bridge.adapter import Activations, Site
from circuits.probe.model.running import memory_estimates, readout
from circuits.probe.model.running.access import differentiable
from circuits.probe.model.running.readout import Readout
from circuits.probe.tasks import batching
from circuits.probe.tasks.task import Task


@dataclass(frozen=True)
class Screen:
    """An estimate is (patched activation − base activation) · the metric's gradient in the base run.

    One run can hide a head behind a saturated softmax, and its terms can cancel between positions by accident. So
    `promise` adds up, over both runs, the size of the estimate and the sizes of its terms.
    """

    estimates: Float[np.ndarray, "layer head"]
    promise: Float[np.ndarray, "layer head"]


@memory.retried_in_smaller_batches
def screen(experiment: Experiment, site: str, fill: Fill) -> Screen:
    adapter, metric = experiment.adapter, experiment.metric
    require(metric.name != "accuracy", "accuracy has no gradient to screen heads with: use top with another metric")
    require(
        not (metric.against_clean and experiment.direction == "noise"),
        "the KL has no gradient at the clean run, where it is smallest: use top with the direction denoise",
    )
    sites = [(adapter.layers[at].per_head_site(site), at) for _, at in adapter.sites(site)]
    examples = len(experiment.task)
    weights = dict.fromkeys(("clean", "corrupt"), torch.ones(examples))
    if unfolded := experiment.unfolded():  # The chain rule, from each answer's log-probability to the metric.
        experiment = unfolded[0]
        outcome: Outcome = experiment.run({}, "Weighing the answers")
        values = (outcome.base.values, outcome.source)[:: 1 if experiment.direction == "noise" else -1]
        weights = dict(zip(weights, map(unfolded[1].slopes, values), strict=True))
    patch = Combined(tuple(Patch(name, ((layer, None),), fill) for name, layer in sites))
    means = experiment.means(patch.reads())
    offloaded = adapter.offloaded_bytes
    memory.require_room(offloaded, "gradients through the offloaded layers", adapter.device)

    def bytes_for(length: int) -> int:
        logits = 4 * memory_estimates.logits_bytes(adapter, experiment.task.answers.shape[1])
        return (adapter.n_layers + 1) * memory_estimates.run_bytes(adapter, length) + logits

    counts = [adapter.layers[layer].layouts[site].count for _, layer in sites]
    sums, sizes = torch.zeros(2, 2, adapter.n_layers, max(counts), device=adapter.device)  # Each [run, layer, head].
    parts = batching.parts(adapter, experiment.task, bytes_for, memory_estimates.budget(adapter, experiment.memory_mb))
    with differentiable(adapter), progress.step("Screening heads", len(experiment.task)) as advance:
        for indices, task in parts:
            clean, at_clean, read = _backward(experiment, task, task.clean, sites, weights["clean"][indices], None)
            corrupt, at_corrupt, _ = _backward(experiment, task, task.corrupt, sites, weights["corrupt"][indices], read)
            base, source = (clean, corrupt) if experiment.direction == "noise" else (corrupt, clean)
            context = scene_of(adapter, task, means.records(task) | {"source": source})
            moves = {edit.site: edit.change(base[edit.site], context) - base[edit.site] for edit in patch.edits()}  # type: ignore[operator]
            for run, gradients in enumerate((at_clean, at_corrupt)):
                for at, count in zip(sites, counts, strict=True):
                    terms = (moves[at].float() * gradients[at]).sum(-1)
                    sums[run, at[1], :count] += terms.sum((0, 1))
                    sizes[run, at[1], :count] += terms.abs().sum((0, 1))
            advance(len(task))
    estimates, promise = sums[int(experiment.direction == "denoise")], (sums.abs() + sizes).sum(0)
    present = np.full(estimates.shape, np.nan)
    for (_, layer), count in zip(sites, counts, strict=True):
        present[layer, :count] = 1 / examples
    return Screen(*(total.cpu().numpy() * present for total in (estimates, promise)))


def _backward(
    experiment: Experiment,
    task: Task,
    tokens: Int[Tensor, "example pos"],
    sites: list[Site],
    weights: Tensor,
    clean: Readout | None,
) -> tuple[Activations, Activations, Readout]:
    """The activations at the sites, the metric's gradient there, and what the metric read."""
    adapter, metric, fast = experiment.adapter, experiment.metric, shortcuts_allowed(experiment.adapter)
    values: Activations = {}
    nudges: Activations = {}

    def nudge(site: Site, value: Tensor) -> Tensor:
        values[site], nudges[site] = value.detach().clone(), torch.zeros_like(value, requires_grad=True)
        return value + nudges[site]

    with torch.enable_grad():
        read = readout.read(adapter, tokens, [(at, partial(nudge, at)) for at in sites], metric.wants(task), fast)
        fixed = Readout(read.logits.detach())
        scored = metric.score(read, task, clean or fixed)
        require(scored.requires_grad, f"the metric {metric.name} has no gradient to screen heads with")
        gradients = torch.autograd.grad(
            (scored * weights.to(scored)).sum(), list(nudges.values()), materialize_grads=True
        )
    return values, dict(zip(nudges, gradients, strict=True)), fixed
