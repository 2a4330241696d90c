"""The public patching functions: activation patching, ablation, path patching and direct logit attribution.

Each checks its arguments, lists its interventions, and leaves the runs to `engine.experiment`. `open_model` loads the
model if need be and yields an *adapter*: one interface to the layers and hook points of any family of models.
"""

from collections.abc import Iterable

import numpy as np

from circuits.errors import require, require_choice, require_count
from circuits.probe.engine import rounding
from circuits.probe.engine.activation_patching import METHODS, Method, ablation
from circuits.probe.engine.experiment import Experiment
from circuits.probe.engine.path_patching import path_patch, why_path_unsupported
from circuits.probe.model.bridge.adapter import Adapter
from circuits.probe.model.bridge.layers import HEAD_SITES
from circuits.probe.model.loading.any_model import ModelLike
from circuits.probe.model.running.open_model import open_model
from circuits.probe.nodes import EMBED, LOGITS, AnyNode, Head, HeadLike, names
from circuits.probe.patching.direct_attribution import direct_logits
from circuits.probe.patching.effects import SITE_NAMES, Attribution, Effect, Sweep
from circuits.probe.patching.result_building import measure_effect, sweep_result
from circuits.probe.patching.sweeps import sweep_heads, sweep_positions
from circuits.probe.tasks.metrics import MetricLike, choose_metric
from circuits.probe.tasks.positions import Positions, select_positions
from circuits.probe.tasks.task import Task
from circuits.probe.tasks.validation import require_usable_task
from circuits.provenance import records_options

SITES = (*HEAD_SITES, "resid", "mlp")
Nodes = HeadLike | Iterable[HeadLike]


@records_options
def patch_heads(
    model: ModelLike,
    task: Task,
    direction: str = "denoise",
    top: int | None = None,
    *,
    site: str = "z",
    method: Method = "resample",
    positions: Positions = None,
    metric: MetricLike = None,
    memory_mb: int | None = None,
) -> Sweep:
    """Patch one head at a time, or one layer and position at a time, and measure each effect on the task's metric.

    Args:
        model: A name, a folder, or a loaded model.
        task: The pairs of prompts.
        direction: "denoise" puts clean activations into the corrupt run, and asks whether they are enough. "noise"
            puts corrupt ones into the clean run, and asks whether the clean ones are needed.
        top: Rank all heads by attribution patching, and patch only so many. Up to twice as many are patched if others
            could still be among the ten largest effects.
        site: A head's output "z", or its "q", "k" or "v". Or, by layer and position, the layer's input "resid" or its
            MLP's output "mlp". In a sweep by position, each of `positions` is one column.
        method: What replaces an activation: its value in the pair's other run ("resample"), "zero", or the other
            run's mean over all tokens ("mean") or at the same position in prompts of that length ("position_mean").
        positions: Where to patch; by default everywhere. They are numbers, in one list or a list for each example, or
            names from the task's file. Negative ones count from the last position that each example reads.
        metric: "logit_diff" (the default with wrong answers), "logprob" (without), "prob_diff", "accuracy", "kl", or
            a function (logits [example, n, vocab], task) -> [example], which is called on batches of the task.
            Here `n` counts the positions that the task reads.
        memory_mb: A bound on the activations held at once. By default 256 on a CPU, and half of what is free on a GPU.

    Returns:
        A sweep. `effects` [layer, head] is the patched metric minus the unpatched one, and NaN where nothing was
        measured. `recovered` is that as a share of the gap between the two runs. `to_frame()` adds 95% intervals.

    Caveats:
        A head that another backs up shows little by itself: test sets with `ablate`. The ranking for `top` is linear,
        so it can miss a head that acts through a saturated softmax. Without `positions`, a sweep by position averages
        only over the prompts of the commonest length.

    Example:
        >>> import circuits
        >>> model = circuits.load("toy")
        >>> task = circuits.induction_task(model)
        >>> circuits.patch_heads(model, task).recovered[1].round(2)  # The induction head restores everything.
        array([1.])
    """
    require_choice("site", site, SITES)
    require_choice("method", method, METHODS)
    if top is not None:
        top = require_count("top", top)
        require(site in HEAD_SITES, f"top screens heads, and the site {site} is patched by position")
    with open_model(model) as adapter:
        experiment = _experiment(adapter, task, metric, direction, memory_mb, positions)
        require(adapter.sites(site), f"{adapter.name} has no {SITE_NAMES[site]} that can be patched")
        if site in HEAD_SITES:
            return sweep_heads(experiment, site, method, positions, top)
        return sweep_positions(experiment, site, method, positions)


@records_options
def ablate(
    model: ModelLike,
    task: Task,
    heads: Nodes,
    *,
    method: Method = "resample",
    positions: Positions = None,
    direction: str = "noise",
    metric: MetricLike = None,
    memory_mb: int | None = None,
) -> Effect:
    """Replace the outputs of several heads or MLPs in the same run, and measure the effect on the task's metric.

    Args:
        model: A name, a folder, or a loaded model.
        task: The pairs of prompts.
        heads: One node or several: heads ("L5H5"), MLPs ("MLP4") or "embed".
        method: What replaces an activation: its value in the pair's other run ("resample"), "zero", or the other
            run's mean over all tokens ("mean") or at the same position in prompts of that length ("position_mean").
        positions: Where to patch; by default everywhere. They are numbers, in one list or a list for each example, or
            names from the task's file. Negative ones count from the last position that each example reads.
        direction: "denoise" puts clean activations into the corrupt run, and asks whether they are enough. "noise"
            puts corrupt ones into the clean run, and asks whether the clean ones are needed.
        metric: "logit_diff" (the default with wrong answers), "logprob" (without), "prob_diff", "accuracy", "kl", or
            a function (logits [example, n, vocab], task) -> [example], which is called on batches of the task.
            Here `n` counts the positions that the task reads.
        memory_mb: A bound on the activations held at once. By default 256 on a CPU, and half of what is free on a GPU.

    Returns:
        One effect. `effect` is the patched metric minus the unpatched one, and `recovered` is that as a share of the
        gap between the two runs. `per_example` has each example's, and `to_frame()` the 95% intervals.

    Caveats:
        The method is part of the claim. Zeros are far from anything that later layers see, and resampling removes only
        what differs between the two prompts. The effect includes whatever later layers do to make up for the loss.

    Example:
        >>> import circuits
        >>> model = circuits.load("toy")
        >>> task = circuits.induction_task(model)
        >>> round(circuits.ablate(model, task, "L1H0", metric="accuracy").effect, 1)
        -1.0
    """
    require_choice("method", method, METHODS)
    with open_model(model) as adapter:
        nodes = adapter.parse_nodes(heads)
        experiment = _experiment(adapter, task, metric, direction, memory_mb, positions)
        description = f"{method} ablation of {' '.join(names(nodes))}"
        return measure_effect(experiment, ablation(nodes, method), description, positions)


@records_options
def patch_path(
    model: ModelLike,
    task: Task,
    senders: Nodes,
    receivers: Nodes,
    *,
    into: str = "k",
    through_mlps: bool = False,
    method: Method = "resample",
    positions: Positions = None,
    direction: str = "noise",
    metric: MetricLike = None,
    memory_mb: int | None = None,
) -> Effect:
    """Patch only the path from some nodes into others, and measure the effect on the task's metric.

    The receivers read the senders' outputs from the pair's other run, or what `method` puts in their place. Every
    other node reads them unpatched.

    Args:
        model: A name, a folder, or a loaded model.
        task: The pairs of prompts.
        senders: One node or several: heads ("L4H11"), MLPs ("MLP4") or "embed".
        receivers: One node or several: heads, MLPs or "logits".
        into: The input of a receiving head: "q", "k" or "v". MLPs and the logits have only one.
        through_mlps: Let the MLPs in between respond and carry the change too, with all other heads frozen, as Wang
            et al. 2022 do. By default only the residual stream carries it.
        method: What replaces a sender's output: its value in the pair's other run ("resample"), "zero", or the other
            run's mean over all tokens ("mean") or at the same position in prompts of that length ("position_mean").
        positions: Where to patch; by default everywhere. They are numbers, in one list or a list for each example, or
            names from the task's file. Negative ones count from the last position that each example reads.
        direction: "denoise" puts clean activations into the corrupt run, and asks whether they are enough. "noise"
            puts corrupt ones into the clean run, and asks whether the clean ones are needed.
        metric: "logit_diff" (the default with wrong answers), "logprob" (without), "prob_diff", "accuracy", "kl", or
            a function (logits [example, n, vocab], task) -> [example], which is called on batches of the task.
            Here `n` counts the positions that the task reads.
        memory_mb: A bound on the activations held at once. By default 256 on a CPU, and half of what is free on a GPU.

    Returns:
        One effect, as from `ablate`: `effect`, `recovered`, `per_example`, and intervals in `to_frame()`.

    Caveats:
        The receivers' changed outputs flow on through the whole model, so a later receiver also sees an earlier one's
        change. A sender that acts only through other heads shows nothing on a direct path.

    Example:
        >>> import circuits
        >>> model = circuits.load("toy")
        >>> task = circuits.induction_task(model)
        >>> paths = {into: circuits.patch_path(model, task, "L0H0", "L1H0", into=into) for into in "qk"}
        >>> abs(paths["q"].recovered) < 0.01, paths["k"].recovered > 0.5  # K-composition.
        (True, True)
    """
    require_choice("method", method, METHODS)
    with open_model(model) as adapter:
        receiving_nodes = _parse_receivers(adapter, receivers, into)
        through = adapter.mlps if through_mlps else ()
        path = path_patch(adapter, adapter.parse_nodes(senders), receiving_nodes, into, through, method)
        require(path.reached_receivers, "there is no such path: a sender must come before a receiver")
        experiment = _experiment(adapter, task, metric, direction, memory_mb, positions)
        target = _describe_target(receiving_nodes, into, through_mlps)
        description = f"path from {' '.join(names(path.senders))} {target}"
        if method != "resample":
            description = f"{method} ablation of the {description}"
        return measure_effect(experiment, path, description, positions)


@records_options
def patch_senders(
    model: ModelLike,
    task: Task,
    receivers: Nodes,
    *,
    into: str = "k",
    through_mlps: bool = False,
    method: Method = "resample",
    positions: Positions = None,
    direction: str = "noise",
    metric: MetricLike = None,
    memory_mb: int | None = None,
) -> Sweep:
    """Find what feeds some nodes, by patching the path into them from each earlier node in turn.

    Args:
        model: A name, a folder, or a loaded model.
        task: The pairs of prompts.
        receivers: One node or several: heads, MLPs or "logits".
        into: The input of a receiving head: "q", "k" or "v". MLPs and the logits have only one.
        through_mlps: Let the MLPs in between respond and carry the change too, with all other heads frozen, as Wang
            et al. 2022 do. By default only the residual stream carries it.
        method: What replaces a sender's output: its value in the pair's other run ("resample"), "zero", or the other
            run's mean over all tokens ("mean") or at the same position in prompts of that length ("position_mean").
        positions: Where to patch; by default everywhere. They are numbers, in one list or a list for each example, or
            names from the task's file. Negative ones count from the last position that each example reads.
        direction: "denoise" puts clean activations into the corrupt run, and asks whether they are enough. "noise"
            puts corrupt ones into the clean run, and asks whether the clean ones are needed.
        metric: "logit_diff" (the default with wrong answers), "logprob" (without), "prob_diff", "accuracy", "kl", or
            a function (logits [example, n, vocab], task) -> [example], which is called on batches of the task.
            Here `n` counts the positions that the task reads.
        memory_mb: A bound on the activations held at once. By default 256 on a CPU, and half of what is free on a GPU.

    Returns:
        A sweep, as from `patch_heads`. `effects` [layer, head] has the sending heads, and NaN for those that come too
        late. `others` has the embedding and the MLPs. `to_frame()` has a row for each head, and then for each of those.

    Caveats:
        Senders are patched one at a time, so two that carry the same signal can each show little. Test them together
        with `patch_path`.

    Example:
        >>> import circuits
        >>> model = circuits.load("toy")
        >>> task = circuits.induction_task(model)
        >>> sweep = circuits.patch_senders(model, task, "L1H0", into="k")
        >>> bool(sweep.recovered[0, 0] > 0.5), list(sweep.others)
        (True, ['embed'])
    """
    require_choice("method", method, METHODS)
    with open_model(model) as adapter:
        receiving_nodes = _parse_receivers(adapter, receivers, into)
        experiment = _experiment(adapter, task, metric, direction, memory_mb, positions)
        # The embedding comes before every receiver, so this refuses any receiver that cannot be patched exactly.
        path_patch(adapter, (EMBED,), receiving_nodes, into).require_possible(adapter)
        through = adapter.mlps if through_mlps else ()
        paths = {}
        for sender in adapter.senders():
            path = path_patch(adapter, (sender,), receiving_nodes, into, through, method)
            if path.reached_receivers and not why_path_unsupported(
                adapter, receivers=(), inputs=into, senders=[sender]
            ):
                paths[sender] = path
        site = f"paths {_describe_target(receiving_nodes, into, through_mlps)}"
        outcome = experiment.run(paths)
        return sweep_result(experiment, outcome, adapter.n_heads, positions, site=site, axis="head", method=method)


@records_options
def logit_attribution(model: ModelLike, task: Task) -> Attribution:
    """Measure what each head and MLP adds directly to the answer's logit, on the task's clean prompts.

    The wrong answer's logit is subtracted from it, or the vocabulary's mean logit if the task has no wrong answers.

    Args:
        model: A name, a folder, or a loaded model.
        task: The pairs of prompts.

    Returns:
        `logits` [layer, head] is the mean over examples, and `per_example` has each. `others` has the embedding and
        the MLPs. `to_frame()` has a row for each head, and then for each of those, with 95% intervals.

    Caveats:
        This is no intervention. A head that works through later layers, as a previous-token head does, gets nothing.
        The final norm is held at its scale in the run, and a soft cap on the logits is left out.

    Example:
        >>> import circuits
        >>> model = circuits.load("toy")
        >>> task = circuits.induction_task(model)
        >>> previous_token_head, induction_head = circuits.logit_attribution(model, task).logits[:, 0]
        >>> bool(abs(previous_token_head) < 0.01), bool(induction_head > 1)
        (True, True)
    """
    with open_model(model) as adapter:
        require_usable_task(task, adapter)
        heads, others = direct_logits(adapter, task)
        experiment = Experiment(adapter, task, choose_metric(None, task), direction="noise", score_source=False)
        # In 16 bits or TF32, this warns unless the largest head's logit is well above the rounding error.
        rounding_noise = rounding.measure_noise(experiment, outcome=None, effect=np.nanmax(np.abs(heads.mean(-1))))
        baseline = "the average token" if task.wrong_answers is None else "the wrong answer"
        provenance = adapter.provenance(examples=len(task), baseline=baseline, rounding_noise=rounding_noise)
        return Attribution(heads, provenance, others)


def _experiment(
    adapter: Adapter, task: Task, metric: MetricLike, direction: str, memory_mb: int | None, positions: Positions
) -> Experiment:
    require_usable_task(task, adapter)
    selected = select_positions(task, positions)
    return Experiment(adapter, task, choose_metric(metric, task), direction, memory_mb, selected=selected)


def _parse_receivers(adapter: Adapter, receivers: Nodes, into: str) -> tuple[AnyNode, ...]:
    nodes = adapter.parse_nodes(receivers, end=LOGITS)
    require_choice("into", into, ("q", "k", "v") if _has_head(nodes) else ("q", "k", "v", "in"))
    return nodes


def _describe_target(receivers: tuple[AnyNode, ...], into: str, through_mlps: bool) -> str:
    """Words such as "into k of L5H5 through MLPs"."""
    words = ["into"]
    if _has_head(receivers):
        words.append(f"{into} of")
    words += names(receivers)
    if through_mlps:
        words.append("through MLPs")
    return " ".join(words)


def _has_head(nodes: Iterable[AnyNode]) -> bool:
    return any(isinstance(node, Head) for node in nodes)
