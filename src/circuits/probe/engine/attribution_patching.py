"""Attribution patching (Nanda 2023): a first-order estimate of the effect of patching each head, for all heads at once.

    estimate = (patched activation − base activation) · (gradient of the metric at that activation)

The *base* run is the one that would be patched, and the *source* run is the other of the pair. All the estimates take
one forward and backward pass on the clean prompts and one on the corrupt. Exact patching takes a pass for each head.
A *site* is a hook point's name and its layer, such as ("z", 3), and the *adapter* is the interface to the model.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from circuits import memory, progress
from circuits.errors import require
from circuits.probe.engine.activation_patching import Method, Patch
from circuits.probe.engine.driver import Driver
from circuits.probe.engine.experiment import Experiment
from circuits.probe.engine.interventions import Combined, Edit, Intervention, RunContext
from circuits.probe.engine.mean_activations import MeanActivations
from circuits.probe.engine.paired_runs import context_for_batch
from circuits.probe.engine.shortcut_check import shortcuts_allowed
from circuits.probe.model.bridge.adapter import Activations, Site
from circuits.probe.model.running import memory_estimates
from circuits.probe.model.running.open_model import differentiable
from circuits.probe.model.running.readout import Readout
from circuits.probe.tasks.metrics import Metric
from circuits.probe.tasks.task import Prompts, Task

_BOTH_RUNS: tuple[Prompts, Prompts] = ("clean", "corrupt")
_LOGITS_COPIES = 4  # The logits, their log-softmax, and the gradients of both.


@dataclass(frozen=True)
class HeadEstimates:
    """What gradients say of each head. Entries are NaN where a layer has no such head.

    Attributes:
        effects: The estimated effect of patching the head, with the gradient of the base run.
        ranking_scores: How much the head may matter. An estimate can be small by accident: a saturated softmax can
            hide a head in one run, and the terms of different positions can cancel. So this adds up, for the
            gradients of both runs, |Σ terms| + Σ |terms|, with a term for each example and position.
    """

    effects: Float[np.ndarray, "layer head"]
    ranking_scores: Float[np.ndarray, "layer head"]


@memory.retried_in_smaller_batches
def estimate_heads(experiment: Experiment, site_name: str, method: Method) -> HeadEstimates:
    """Estimates the effect of patching each head's "z", "q", "k" or "v" by this method."""
    _require_gradient(experiment)
    adapter = experiment.adapter
    n_examples = len(experiment.task)
    n_heads = {}  # At each site. Under grouped queries, keys and values have fewer.
    for _, layer in adapter.sites(site_name):
        site = (adapter.layers[layer].per_head_site(site_name), layer)
        n_heads[site] = adapter.layers[layer].layouts[site_name].n_heads
    # This patch of all heads is never run. Its edits only give the values that patching would put in.
    patch = Combined(tuple(Patch(name, cells=((layer, None),), method=method) for name, layer in n_heads))

    experiment, weights = _with_weighted_rows(experiment)
    driver = Driver(adapter, experiment.memory_mb, shortcuts_allowed(adapter))
    means = MeanActivations(driver, experiment.task, experiment.source_prompts, patch.reads())
    memory.require_room(adapter.offloaded_bytes, "gradients through the offloaded layers", adapter.device)

    def bytes_for(length: int) -> int:
        logits = _LOGITS_COPIES * memory_estimates.logits_bytes(adapter, experiment.task.answers.shape[1])
        return (adapter.n_layers + 1) * memory_estimates.run_bytes(adapter, length) + logits

    shape = (adapter.n_layers, max(n_heads.values()))
    sums = {run: torch.zeros(shape, device=adapter.device) for run in _BOTH_RUNS}
    absolute_sums = {run: torch.zeros(shape, device=adapter.device) for run in _BOTH_RUNS}
    batches = driver.task_batches(experiment.task, bytes_for)
    with differentiable(adapter), progress.step("Screening heads", len(experiment.task)) as advance:
        for indices, batch in batches:
            backward = partial(_forward_and_backward, driver, batch, experiment.metric, tuple(n_heads))
            passes = {"clean": backward(batch.clean, weights["clean"][indices], clean_logits=None)}
            passes["corrupt"] = backward(batch.corrupt, weights["corrupt"][indices], passes["clean"].logits)

            recorded = means.for_batch(batch) | {"source": passes[experiment.source_prompts].activations}
            context = context_for_batch(adapter, batch, recorded, experiment.selected_in(indices, batch))
            for edit in patch.edits():
                base = passes[experiment.base_prompts].activations[edit.site]
                change = (edit.change(base, context) - base).float()  # type: ignore[operator]
                _, layer = edit.site
                cells = (layer, slice(n_heads[edit.site]))
                for run in _BOTH_RUNS:
                    terms = (change * passes[run].gradients[edit.site]).sum(-1)
                    sums[run][cells] += terms.sum((0, 1))
                    absolute_sums[run][cells] += terms.abs().sum((0, 1))
            advance(len(batch))

    to_mean = np.full(shape, np.nan)
    for (_, layer), count in n_heads.items():
        to_mean[layer, :count] = 1 / n_examples
    clean_scores, corrupt_scores = (sums[run].abs() + absolute_sums[run] for run in _BOTH_RUNS)
    return HeadEstimates(
        effects=sums[experiment.base_prompts].cpu().numpy() * to_mean,
        ranking_scores=(clean_scores + corrupt_scores).cpu().numpy() * to_mean,
    )


def _require_gradient(experiment: Experiment) -> None:
    metric = experiment.metric
    require(metric.name != "accuracy", "accuracy has no gradient to screen heads with: use top with another metric")
    require(
        not (metric.needs_clean_run and experiment.direction == "noise"),
        "the KL has no gradient at the clean run, where it is smallest: use top with the direction denoise",
    )


def _with_weighted_rows(experiment: Experiment) -> tuple[Experiment, dict[Prompts, Float[Tensor, "row *answer"]]]:
    """The experiment to differentiate, and for each run the weight of each of its values in the metric.

    Where answers are sets or have several tokens, the task is *unfolded* into rows: a prompt followed by an answer
    without its last token. A value is then one answer's, usually its log-probability, and `fold_gradient` gives its
    weight, d(metric) / d(value). Otherwise a row is an example, its value is the metric, and the weight is 1.
    """
    unfolded = experiment.unfolded()
    if unfolded is None:
        return experiment, dict.fromkeys(_BOTH_RUNS, torch.ones(len(experiment.task)))
    experiment, unfolding = unfolded
    values = experiment.unpatched_values(experiment.run({}, "Weighing the answers"))
    return experiment, {run: unfolding.fold_gradient(values[run]) for run in _BOTH_RUNS}


@dataclass(frozen=True)
class _AddZeros(Intervention):
    """Adds zeros that require a gradient, and leaves them in `context.scratch`. Their gradient is the activation's."""

    sites: tuple[Site, ...]

    def edits(self) -> list[Edit]:
        return [Edit(site, partial(self._add, site)) for site in self.sites]

    def _add(self, site: Site, activation: Tensor, context: RunContext) -> Tensor:
        context.scratch[site] = torch.zeros_like(activation, requires_grad=True)
        return activation + context.scratch[site]


@dataclass(frozen=True)
class _ForwardAndBackward:
    activations: Activations
    gradients: Activations
    logits: Readout


def _forward_and_backward(
    driver: Driver,
    batch: Task,
    metric: Metric,
    sites: tuple[Site, ...],
    tokens: Int[Tensor, "example pos"],
    weights: Float[Tensor, "example *answer"],
    clean_logits: Readout | None,
) -> _ForwardAndBackward:
    """Runs the tokens, and differentiates the weighted sum of the metric. The clean run gets no `clean_logits`."""
    context = RunContext.for_any_input(driver.adapter, {})
    with torch.enable_grad():
        run = driver.run(
            tokens, interventions=[(_AddZeros(sites), context)], record=sites, logits=metric.request(batch)
        )
        assert run.logits is not None
        constant_logits = Readout(run.logits.logits.detach())
        values = metric.score(run.logits, batch, clean_logits or constant_logits)
        require(values.requires_grad, f"the metric {metric.name} has no gradient to screen heads with")
        zeros = [context.scratch[site] for site in sites]
        gradients = torch.autograd.grad((values * weights.to(values)).sum(), zeros, materialize_grads=True)
    return _ForwardAndBackward(run.activations, dict(zip(sites, gradients, strict=True)), constant_logits)
