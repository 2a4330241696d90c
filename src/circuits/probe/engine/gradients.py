"""Attribution patching (Nanda 2023): every head's effect to first order, from backward passes."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from circuits import memory, progress
from circuits.errors import require
from circuits.probe.engine.experiment import Experiment, Outcome
from circuits.probe.engine.interventions import Together
from circuits.probe.engine.part import scene_of
from circuits.probe.engine.patches import Fill, Patch
from circuits.probe.engine.trial import shortcuts_allowed
from circuits.probe.model import footprint, readout
from circuits.probe.model.access import differentiable
from circuits.probe.model.readout import Readout
from circuits.probe.model.wiring import Record, Site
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
    wiring, metric = experiment.wiring, experiment.metric
    require(metric.name != "accuracy", "accuracy has no gradient to screen heads with: use top with another metric")
    require(
        not (metric.against_clean and experiment.direction == "noise"),
        "the KL has no gradient at the clean run, where it is smallest: use top with the direction denoise",
    )
    sites = [(wiring.layers[at].site_of_one_head(site), at) for _, at in wiring.everywhere(site)]
    examples = len(experiment.task)
    weights = dict.fromkeys(("clean", "corrupt"), torch.ones(examples))
    if unfolded := experiment.unfolded():  # The chain rule, from each answer's log-probability to the metric.
        experiment = unfolded[0]
        outcome: Outcome = experiment.run({}, "Weighing the answers")
        values = (outcome.base.values, outcome.source)[:: 1 if experiment.direction == "noise" else -1]
        weights = dict(zip(weights, map(unfolded[1].slopes, values), strict=True))
    patch = Together(tuple(Patch(name, ((layer, None),), fill) for name, layer in sites))
    means = experiment.means(patch.reads())
    offloaded = sum(weight.nbytes for weight in wiring.bridge.parameters() if weight.is_meta)
    memory.require_room(offloaded, "gradients through the offloaded layers", wiring.device)

    def bytes_for(length: int) -> int:
        logits = 4 * footprint.logits_bytes(wiring, experiment.task.answers.shape[1])
        return (wiring.n_layers + 1) * footprint.run_bytes(wiring, length) + logits

    counts = [wiring.layers[layer].points[site].count for _, layer in sites]
    sums, sizes = torch.zeros(2, 2, wiring.n_layers, max(counts), device=wiring.device)  # Each [run, layer, head].
    parts = batching.parts(wiring, experiment.task, bytes_for, footprint.budget(wiring, experiment.memory_mb))
    with differentiable(wiring), progress.step("Screening heads", len(experiment.task)) as advance:
        for indices, task in parts:
            clean, at_clean, read = _backward(experiment, task, task.clean, sites, weights["clean"][indices], None)
            corrupt, at_corrupt, _ = _backward(experiment, task, task.corrupt, sites, weights["corrupt"][indices], read)
            base, source = (clean, corrupt) if experiment.direction == "noise" else (corrupt, clean)
            scene = scene_of(wiring, task, means.records(task) | {"source": source})
            moves = {edit.site: edit.change(base[edit.site], scene) - base[edit.site] for edit in patch.edits()}  # type: ignore[operator]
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
) -> tuple[Record, Record, Readout]:
    """The activations at the sites, the metric's gradient there, and what the metric read."""
    wiring, metric, fast = experiment.wiring, experiment.metric, shortcuts_allowed(experiment.wiring)
    values: Record = {}
    nudges: Record = {}

    def nudge(site: Site, value: Tensor) -> Tensor:
        values[site], nudges[site] = value.detach().clone(), torch.zeros_like(value, requires_grad=True)
        return value + nudges[site]

    with torch.enable_grad():
        read = readout.read(wiring, tokens, [(at, partial(nudge, at)) for at in sites], metric.wants(task), fast)
        fixed = Readout(read.logits.detach())
        scored = metric.score(read, task, clean or fixed)
        require(scored.requires_grad, f"the metric {metric.name} has no gradient to screen heads with")
        gradients = torch.autograd.grad(
            (scored * weights.to(scored)).sum(), list(nudges.values()), materialize_grads=True
        )
    return values, dict(zip(nudges, gradients, strict=True)), fixed
