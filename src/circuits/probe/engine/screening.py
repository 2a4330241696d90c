"""Attribution patching (Nanda 2023): every head's effect to first order, from one backward pass."""

from functools import partial

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from circuits.errors import require
from circuits.probe.engine.experiment import Experiment
from circuits.probe.engine.part import read_logits
from circuits.probe.model.wiring import Site
from circuits.probe.tasks.task import subset


def estimate(experiment: Experiment, site: str) -> Float[np.ndarray, "layer head"]:
    """(source activation - base activation) · the gradient of the metric in the base run."""
    wiring, metric = experiment.wiring, experiment.metric
    require(metric.name != "accuracy", "accuracy has no gradient to screen heads with: use top with another metric")
    require(
        not (metric.against_clean and experiment.direction == "noise"),
        "the KL has no gradient at the clean run, where it is smallest: use top with the direction denoise",
    )
    sites, fast = wiring.everywhere(site), experiment.fast()
    kept_for_backward = 4 * wiring.n_layers * (3 * wiring.d_mlp + 12 * wiring.d_model)
    total: Tensor | float = 0.0
    for rows in experiment.parts(kept_for_backward):
        task = subset(experiment.task, rows, wiring.device)
        base_tokens, source_tokens = experiment.prompts(task)
        source, hooks = wiring.recording(sites)
        source_logits = read_logits(wiring, task, metric, source_tokens, hooks, fast)

        # One dial per head, at zero, turns its activation towards the source's. Only the dials get gradients.
        dials = torch.zeros(wiring.n_layers, source[sites[0]].shape[2], device=wiring.device, requires_grad=True)

        def turn(at: Site, dials: Tensor, target: Tensor, value: Tensor) -> Tensor:
            return value + dials[at[1], :, None].to(value.dtype) * (target - value.detach())

        with torch.enable_grad():
            turned = [(at, partial(turn, at, dials, source[at])) for at in sites]
            logits = read_logits(wiring, task, metric, base_tokens, turned, fast)
            values = metric.score(logits.float(), task, source_logits.float())
            require(values.requires_grad, f"the metric {metric.name} has no gradient to screen heads with")
            total = total + torch.autograd.grad(values.sum(), dials)[0]
    return torch.as_tensor(total).double().cpu().numpy() / len(experiment.task)
