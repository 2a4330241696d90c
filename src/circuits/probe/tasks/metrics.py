"""Metrics: from the logits at a task's positions to one number per example."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from circuits.errors import require, require_choice
from circuits.probe.tasks.task import Task

MetricFunction = Callable[[Float[Tensor, "example n vocab"], Task], Float[Tensor, "example"]]


@dataclass(frozen=True)
class Metric:
    """`score` takes the logits, the task's part, and the clean run's logits (if `against_clean`).

    A metric with `columns` is given only the logits of those tokens, so the others need not be computed.
    """

    name: str
    score: Callable[[Tensor, Task, Tensor | None], Float[Tensor, "example ..."]]
    columns: Callable[[Task], Int[Tensor, "example n column"]] | None = None
    against_clean: bool = False


def answer_logprobs(logits: Float[Tensor, "example n vocab"], task: Task) -> Float[Tensor, "example n"]:
    return logits.log_softmax(-1).gather(-1, task.answers[..., None])[..., 0]


def answer_hits(logits: Float[Tensor, "example n vocab"], task: Task) -> Float[Tensor, "example n"]:
    return (logits.argmax(-1) == task.answers).float()


def _kl(logits: Tensor, _task: Task, clean: Tensor | None) -> Tensor:
    assert clean is not None
    reference = clean.log_softmax(-1)
    return (reference.exp() * (reference - logits.log_softmax(-1))).sum(-1).mean(-1)


def _both_answers(task: Task) -> Tensor:
    assert task.wrong_answers is not None
    return torch.stack([task.answers, task.wrong_answers], dim=-1)


METRICS = {
    metric.name: metric
    for metric in (
        Metric("logprob", lambda logits, task, _: answer_logprobs(logits, task).mean(-1)),
        Metric("logit_diff", lambda pair, _task, _: (pair[..., 0] - pair[..., 1]).mean(-1), columns=_both_answers),
        Metric("accuracy", lambda logits, task, _: answer_hits(logits, task).mean(-1)),
        Metric("kl", _kl, against_clean=True),
    )
}

# For experiments that only watch attention: a single logit per position.
NO_METRIC = Metric("none", lambda logits, _task, _: logits[:, 0, 0], columns=lambda task: task.answers[..., None])


def choose_metric(metric: str | MetricFunction | None, task: Task) -> Metric:
    if callable(metric):
        function = metric

        def score(logits: Tensor, part: Task, _clean: Tensor | None) -> Tensor:
            values = function(logits, part)
            require(
                isinstance(values, Tensor) and values.shape == (len(part),),
                "a metric function takes (logits [example, n, vocab], task) and returns a tensor [example]",
            )
            return values

        return Metric(getattr(function, "__name__", "custom"), score)
    name = metric or ("logprob" if task.wrong_answers is None else "logit_diff")
    require_choice("metric", name, METRICS)
    require(name != "logit_diff" or task.wrong_answers is not None, "the metric logit_diff needs wrong answers")
    return METRICS[name]
