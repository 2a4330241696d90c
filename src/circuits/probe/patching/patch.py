"""Patching for any task. Each function only lists its interventions: `engine` runs them all.

Common options: `direction` is "denoise" (clean activations into the corrupt run) or "noise" (the reverse).
`method` is what replaces an activation: the other run's own ("resample"), "zero", or the other run's "mean" over all
tokens or "position_mean" among rows of the same length. Zeros are far from what later layers ever see.
`positions` restricts an intervention to [n] or [example, n] positions, or to names that the task's file gave.
`metric` is "logprob", "logit_diff", "prob_diff", "accuracy", "kl", or a function (logits [example, n, vocab], task) ->
[example]. `memory_mb` bounds the activations held at once, and so sets the batch size: by default 256 on a
CPU, and half of what is free on a GPU.
"""

import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from circuits.errors import CircuitsWarning, as_list, require, require_choice, require_count
from circuits.probe.engine import attribution_patching, rounding
from circuits.probe.engine.activation_patching import FILLS, Fill, Patch, ablation
from circuits.probe.engine.experiment import Experiment, Outcome
from circuits.probe.engine.interventions import Intervention
from circuits.probe.engine.path_patching import path_patch, why_path_unsupported
from circuits.probe.model.anatomy.vocabulary import Vocabulary
from circuits.probe.model.bridge.adapter import Adapter
from circuits.probe.model.bridge.layers import HEAD_SITES
from circuits.probe.model.loading.any_model import ModelLike
from circuits.probe.model.running.access import open_model
from circuits.probe.nodes import EMBED, LOGITS, AnyNode, Head, HeadLike, OtherNode, names
from circuits.probe.patching import top_heads
from circuits.probe.patching.direct_attribution import direct_logits
from circuits.probe.patching.effects import SITE_NAMES, Attribution, Effect, Sweep
from circuits.probe.tasks.metrics import METRICS, Metric, MetricFunction, choose_metric
from circuits.probe.tasks.positions import Positions, in_columns, of_commonest_length, restricted
from circuits.probe.tasks.task import Task, example_lengths, require_usable
from circuits.provenance import records_options

SITES = (*HEAD_SITES, "resid", "mlp")
Heads = HeadLike | Iterable[HeadLike]
MetricLike = str | MetricFunction | None
_SMALL_GAP = 0.05  # Nats, logits or accuracy. For a metric of unknown scale, a share of its size.


@records_options
def patch_heads(
    model: ModelLike,
    task: Task,
    direction: str = "denoise",
    top: int | None = None,
    *,
    site: str = "z",
    method: Fill = "resample",
    positions: Positions = None,
    metric: MetricLike = None,
    memory_mb: int | None = None,
) -> Sweep:
    """Patches one head at a time: its output "z", or its "q", "k" or "v". The sites "resid" (a
    layer's input) and "mlp" (its MLP's output) are patched by layer and position.

    With `top`, gradients at both runs screen all heads, and that many are measured; up to twice as many, where others
    could still be among the ten largest. The screen is linear, so it can miss a head whose effect passes through a
    saturated softmax. A head that another backs up shows little either way.

    A sweep by position has a column for each of `positions`, wherever that lies in each row. Without them, its means
    are over the rows of the commonest length.
    """
    require_choice("site", site, SITES)
    require_choice("method", method, FILLS)
    if top is not None:
        top = require_count("top", top)
        require(site in HEAD_SITES, f"top screens heads, and the site {site} is patched by position")
    with open_model(model) as adapter:
        experiment = _experiment(adapter, task, metric, direction, memory_mb, positions)
        require(adapter.sites(site), f"{adapter.name} has no {SITE_NAMES[site]} that can be patched")
        if site in HEAD_SITES:
            return _sweep_heads(experiment, site, method, positions, top)
        return _sweep_positions(experiment, site, method, positions)


def _sweep_heads(experiment: Experiment, site: str, method: Fill, positions: Positions, top: int | None) -> Sweep:
    layers = {at: experiment.adapter.layers[at] for _, at in experiment.adapter.sites(site)}
    counts = {at: layer.layouts[site].count for at, layer in layers.items()}
    axis = "group" if any(counts[at] < layer.heads for at, layer in layers.items()) else "head"
    patches = {
        (at, head): Patch(layer.per_head_site(site), ((at, head),), method)
        for at, layer in layers.items()
        for head in range(counts[at])
    }
    if top is None:
        outcome, estimates = experiment.run(patches), None
    else:
        screen = attribution_patching.screen(experiment, site, method)
        outcome, estimates = top_heads.measure_best(experiment, patches, screen.promise, top), screen.estimates
    width = max(counts.values())
    return _sweep(experiment, outcome, width, positions, site=site, axis=axis, method=method, estimates=estimates)


def _sweep_positions(experiment: Experiment, site: str, method: Fill, positions: Positions) -> Sweep:
    task, width = experiment.task, experiment.task.clean.shape[1]
    columns, row_lengths = list(range(width)), example_lengths(task).numpy()
    if positions is not None:
        experiment = replace(experiment, task=in_columns(task, positions))
        columns = [column for column in experiment.task._extras["columns"].unique().tolist() if column >= 0]
    layers = [at for _, at in experiment.adapter.sites(site)]
    outcome = experiment.run(
        {(at, column): Patch(site, ((at, column),), method) for at in layers for column in columns}
    )
    sweep = _sweep(experiment, outcome, width, positions, site=site, axis="position", method=method)
    if len(set(row_lengths)) == 1:
        return sweep
    if positions is not None:
        sweep.provenance["aligned_by_positions"] = True
        note = "Each column is one of the given positions in every row, numbered by its place in the longest."
        return replace(sweep, notes=(*sweep.notes, note))
    if task._padded_here:
        sweep.per_example[:, np.arange(width)[:, None] >= row_lengths] = np.nan
    averaged = of_commonest_length(row_lengths)
    sweep.provenance["averaged_examples"] = averaged.tolist()
    note = (
        f"The prompts differ in length, so the means are over the {len(averaged):,} of {len(task):,} that have "
        f"{row_lengths[averaged[0]]} tokens. To average all, give positions that count from the end, or their names."
    )
    warnings.warn(note, CircuitsWarning, stacklevel=4)
    return replace(sweep, notes=(*sweep.notes, note))


@records_options
def ablate(
    model: ModelLike,
    task: Task,
    heads: Heads,
    *,
    method: Fill = "resample",
    positions: Positions = None,
    direction: str = "noise",
    metric: MetricLike = None,
    memory_mb: int | None = None,
) -> Effect:
    """Replaces the outputs of these heads, MLPs ("MLP4") or the embedding ("embed") together."""
    require_choice("method", method, FILLS)
    with open_model(model) as adapter:
        chosen = adapter.parse_nodes(heads)
        experiment = _experiment(adapter, task, metric, direction, memory_mb, positions)
        return _effect(
            experiment, ablation(chosen, method), f"{method} ablation of {' '.join(names(chosen))}", positions
        )


@records_options
def patch_path(
    model: ModelLike,
    task: Task,
    senders: Heads,
    receivers: Heads,
    *,
    into: str = "k",
    through_mlps: bool = False,
    positions: Positions = None,
    direction: str = "noise",
    metric: MetricLike = None,
    memory_mb: int | None = None,
) -> Effect:
    """Patches only the path from `senders` (heads, MLPs, "embed") into `receivers` (heads, MLPs, "logits"). `into`
    is a receiving head's "q", "k" or "v".

    The path is direct, through the residual stream alone. `through_mlps` lets MLPs carry it too, with all other heads
    frozen, as Wang et al. 2022 do. The receivers' outputs flow on, so a later receiver sees an earlier one's change.
    """
    with open_model(model) as adapter:
        chosen, target = _receivers(adapter, receivers, into, through_mlps)
        cut = path_patch(adapter, adapter.parse_nodes(senders), chosen, into, adapter.mlps * bool(through_mlps))
        require(cut.reached, "there is no such path: a sender must come before a receiver")
        experiment = _experiment(adapter, task, metric, direction, memory_mb, positions)
        return _effect(experiment, cut, f"path from {' '.join(names(cut.senders))} {target}", positions)


@records_options
def patch_senders(
    model: ModelLike,
    task: Task,
    receivers: Heads,
    *,
    into: str = "k",
    through_mlps: bool = False,
    positions: Positions = None,
    direction: str = "noise",
    metric: MetricLike = None,
    memory_mb: int | None = None,
) -> Sweep:
    """Who feeds these? `patch_path` from each node in turn that comes before one of them. The heads are the result's
    `effects`, and the embedding and the MLPs its `others`."""
    with open_model(model) as adapter:
        chosen, target = _receivers(adapter, receivers, into, through_mlps)
        experiment = _experiment(adapter, task, metric, direction, memory_mb, positions)
        path_patch(adapter, (EMBED,), chosen, into).require_possible(adapter)
        senders = [node for node in adapter.senders() if not why_path_unsupported(adapter, (), into, [node])]
        paths = {
            node: cut
            for node in senders
            if (cut := path_patch(adapter, (node,), chosen, into, adapter.mlps * bool(through_mlps))).reached
        }
        return _sweep(
            experiment, experiment.run(paths), adapter.n_heads, positions, site=f"paths {target}", axis="head"
        )


@records_options
def logit_attribution(model: ModelLike, task: Task) -> Attribution:
    """On the clean prompts, what each head adds directly to the answer's logit: over the wrong answer's where the
    task has one, else over the average token's. The embedding and the MLPs are the result's `others`."""
    with open_model(model) as adapter:
        require_usable(task, adapter)
        heads, others = direct_logits(adapter, task)
        experiment = Experiment(adapter, task, choose_metric(None, task), "noise", score_source=False)
        noise = rounding.measure_noise(experiment, None, np.nanmax(np.abs(heads.mean(-1))))
        baseline = "the average token" if task.wrong_answers is None else "the wrong answer"
        return Attribution(
            heads, adapter.provenance(examples=len(task), baseline=baseline, rounding_noise=noise), others
        )


def _receivers(adapter: Adapter, receivers: Heads, into: str, through_mlps: bool) -> tuple[tuple[AnyNode, ...], str]:
    """And the words for them."""
    chosen = adapter.parse_nodes(receivers, LOGITS)
    heads = any(isinstance(node, Head) for node in chosen)
    require_choice("into", into, "qkv" if heads else (*"qkv", "in"))
    return chosen, f"into {f'{into} of ' * heads}{' '.join(names(chosen))}{' through MLPs' * bool(through_mlps)}"


def _experiment(
    adapter: Adapter, task: Task, metric: MetricLike, direction: str, memory_mb: int | None, positions: Positions
) -> Experiment:
    require_usable(task, adapter)
    return Experiment(adapter, restricted(task, positions), choose_metric(metric, task), direction, memory_mb)


def _effect(experiment: Experiment, intervention: Intervention, description: str, positions: Positions) -> Effect:
    outcome = experiment.run({description: intervention})
    return Effect(outcome.effect(description), **_common(experiment, outcome, positions), intervention=description)


def _sweep(experiment: Experiment, outcome: Outcome[Any], width: int, positions: Positions, **fields: Any) -> Sweep:
    """The outcome's runs are named by their cell (layer, column), or by a node that is no head."""
    cells = outcome.patched
    per_example = np.full((experiment.adapter.n_layers, width, len(experiment.task)), np.nan)
    others = {str(cell): outcome.effect(cell) for cell in cells if isinstance(cell, OtherNode)}
    for cell in (cell for cell in cells if not isinstance(cell, OtherNode)):
        per_example[cell] = outcome.effect(cell)
    return Sweep(per_example, **_common(experiment, outcome, positions), _others=others, **fields)


def gap_is_small(metric: Metric, clean: np.ndarray, corrupt: np.ndarray) -> bool:
    """In itself, or beside its standard error."""
    gap = clean - corrupt
    small = _SMALL_GAP * (1 if metric in METRICS.values() else max(abs(clean.mean()), abs(corrupt.mean())))
    return bool(abs(gap.mean()) <= max(small, gap.std() / np.sqrt(len(gap))))


def _common(experiment: Experiment, outcome: Outcome[Any], positions: Positions) -> dict[str, Any]:
    metric, direction = experiment.metric, experiment.direction
    clean, corrupt = (outcome.source, outcome.base.values)[:: 1 if direction == "denoise" else -1]
    if gap_is_small(metric, clean, corrupt):
        warnings.warn(
            f"clean and corrupt hardly differ on {metric.name} ({clean.mean():.3f} and {corrupt.mean():.3f}), "
            "so shares of that gap mean little",
            CircuitsWarning,
            stacklevel=5,
        )
    noise = rounding.measure_noise(
        experiment, outcome, max(abs(outcome.effect(name).mean()) for name in outcome.patched)
    )
    task, where = (
        experiment.task,
        None
        if positions is None
        else [one if isinstance(one, str) else np.array(one).tolist() for one in as_list(positions)],
    )
    first = Vocabulary(experiment.adapter).describe_first(int(task.clean[0, 0]))
    provenance = experiment.adapter.provenance(
        first_token=first, examples=len(task), positions=where, rounding_noise=noise
    )
    fields = {
        "clean": clean,
        "corrupt": corrupt,
        "metric": metric.name,
        "direction": direction,
        "provenance": provenance,
    }
    return fields | {"rows": task.rows, "tokens": task.token_texts, "notes": task.notes}
