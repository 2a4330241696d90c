"""Metrics: from the logits at a task's positions to one number per example."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from circuits.errors import require, require_choice
from circuits.probe.model.running.readout import LogitRequest, Readout
from circuits.probe.tasks.task import Task

MetricFunction = Callable[[Float[Tensor, "example n vocab"], Task], Float[Tensor, "example"]]


@dataclass(frozen=True)
class Metric:
    """`score` takes what `wants` asks of a run, the task's part, and the same of the clean run (if `against_clean`).

    For answers that are sets or several tokens, `of_totals` makes it of log Σp(right) and log Σp(wrong).
    """

    name: str
    wants: Callable[[Task], LogitRequest]
    score: Callable[[Readout, Task, Readout | None], Float[Tensor, "example ..."]]
    against_clean: bool = False
    of_totals: Callable[[Tensor, Tensor], Tensor] | None = None


def all_logits(task: Task) -> LogitRequest:
    return LogitRequest(task.positions)


def answer_logprobs(task: Task, top: bool = False) -> LogitRequest:
    return LogitRequest(task.positions, task.answers[..., None], normalised=True, top=top)


def top_token(task: Task) -> LogitRequest:
    return LogitRequest(task.positions, task.answers[..., None], top=True)


def hits(read: Readout, task: Task) -> Float[Tensor, "example n"]:
    return torch.eq(task.answers, read.top).float()  # type: ignore[arg-type]


def _both(task: Task, normalised: bool = False) -> LogitRequest:
    assert task.wrong_answers is not None
    return LogitRequest(task.positions, torch.stack([task.answers, task.wrong_answers], dim=-1), normalised)


def kl_from_clean(read: Readout, clean: Readout | None) -> Float[Tensor, "example n"]:
    assert clean is not None
    reference = clean.logits.log_softmax(-1)
    gap = (reference - read.logits.log_softmax(-1)).where(reference > -torch.inf, 0)  # A banned token adds nothing.
    return (reference.exp() * gap).sum(-1)


METRICS = {
    metric.name: metric
    for metric in (
        Metric(
            "logprob",
            answer_logprobs,
            lambda read, _task, _: read.logits[..., 0].mean(-1),
            of_totals=lambda right, _: right,
        ),
        Metric("logit_diff", _both, lambda read, _task, _: -read.logits.diff()[..., 0].mean(-1), of_totals=torch.sub),
        Metric(
            "prob_diff",
            partial(_both, normalised=True),
            lambda read, _task, _: -read.logits.exp().diff()[..., 0].mean(-1),
            of_totals=lambda right, wrong: right.exp() - wrong.exp(),
        ),
        Metric(
            "accuracy",
            top_token,
            lambda read, task, _: hits(read, task).mean(-1),
            of_totals=lambda right, _: right.exp().round().clamp(max=1),
        ),
        Metric("kl", all_logits, lambda read, _task, clean: kl_from_clean(read, clean).mean(-1), against_clean=True),
    )
}

# For runs that only record or watch: no position is read.
NO_METRIC = Metric(
    "none", lambda task: LogitRequest(task.positions[..., :0]), lambda read, _task, _: read.logits.sum((1, 2))
)


def choose_metric(metric: str | MetricFunction | None, task: Task) -> Metric:
    if callable(metric):
        function = metric

        def score(read: Readout, part: Task, _clean: Readout | None) -> Tensor:
            values = function(read.logits, part)
            require(
                isinstance(values, Tensor) and values.shape == (len(part),),
                "a metric function takes (logits [example, n, vocab], task) and returns a tensor [example]",
            )
            return values

        return Metric(getattr(function, "__name__", "custom"), all_logits, score)
    name = metric or ("logprob" if task.wrong_answers is None else "logit_diff")
    require_choice("metric", name, METRICS)
    require(not name.endswith("_diff") or task.wrong_answers is not None, f"the metric {name} needs wrong answers")
    return METRICS[name]
