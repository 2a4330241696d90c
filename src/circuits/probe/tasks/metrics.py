"""Metrics: from the logits at a task's positions to one number for each example.

Each example is read at `n` positions, and the built-in metrics average over them. A metric first says which logits it
needs, in a `LogitRequest` of positions and token ids. A run answers with a `Readout`, whose `logits` are
[example, n, requested token], or [example, n, vocab] if the request names no tokens. If the request is `normalised`,
they are log-probabilities. If it asks for `top`, the readout has the most likely token at each position too.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from circuits.errors import require, require_choice
from circuits.probe.model.running.readout import LogitRequest, Readout
from circuits.probe.tasks.task import Task

MetricFunction = Callable[[Float[Tensor, "example n vocab"], Task], Float[Tensor, "example"]]
MetricLike = str | MetricFunction | None  # What users pass as `metric=`.

# The gap is the mean metric on the clean prompts minus that on the corrupt ones.
NO_GAP = 1e-6  # A gap this small is rounding, and nothing is divided by it.
_SMALL_GAP_SHARE = 0.02  # A gap under this share of the metric's own size is too small to study.
_STANDARD_ERRORS = 2  # A gap within so many standard errors of zero may be chance.


@dataclass(frozen=True)
class Metric:
    """A way to score a run.

    Attributes:
        name: What results and messages call it.
        request: For a batch of the task, which logits a run must compute. Few metrics need the whole vocabulary.
        score: From those logits, the batch, and the clean run's logits or None, a value for each example.
        needs_clean_run: Whether `score` needs the clean run's logits.
        from_totals: For answers that are sets or have several tokens, the metric as a function of log Σp(right
            answers) and log Σp(wrong answers). None if it is no such function.
    """

    name: str
    request: Callable[[Any], LogitRequest]
    score: Callable[[Readout, Any, Readout | None], Float[Tensor, "example ..."]]
    needs_clean_run: bool = False
    from_totals: Callable[[Tensor, Tensor], Tensor] | None = None


# Requests


def all_logits(task: Task) -> LogitRequest:
    return LogitRequest(task.positions)


def answer_logprobs(task: Task, top: bool = False) -> LogitRequest:
    """Asks for the answers' log-probabilities, and with `top` also for the most likely token."""
    return LogitRequest(task.positions, task.answers[..., None], normalised=True, top=top)


def top_token(task: Task) -> LogitRequest:
    return LogitRequest(task.positions, task.answers[..., None], top=True)


def _right_and_wrong_logits(task: Task, normalised: bool = False) -> LogitRequest:
    assert task.wrong_answers is not None
    return LogitRequest(task.positions, torch.stack([task.answers, task.wrong_answers], dim=-1), normalised=normalised)


def _no_logits(task: Task) -> LogitRequest:
    return LogitRequest(task.positions[..., :0])


# Scores


def hits(output: Readout, task: Task) -> Float[Tensor, "example n"]:
    """1 where the most likely token is the answer, and 0 elsewhere."""
    assert output.top is not None
    return (task.answers == output.top).float()


def kl_from_clean(output: Readout, clean: Readout | None) -> Float[Tensor, "example n"]:
    """KL(clean run ‖ this run) at each position, in nats."""
    assert clean is not None
    clean_logprobs = clean.logits.log_softmax(-1)
    log_ratio = clean_logprobs - output.logits.log_softmax(-1)
    log_ratio = log_ratio.where(clean_logprobs > -torch.inf, 0)  # A token that the model bans adds nothing.
    return (clean_logprobs.exp() * log_ratio).sum(-1)


def _logprob(output: Readout, _task: Task, _clean: Readout | None) -> Float[Tensor, "example"]:
    return output.logits[..., 0].mean(-1)


def _logit_diff(output: Readout, _task: Task, _clean: Readout | None) -> Float[Tensor, "example"]:
    right, wrong = output.logits.unbind(-1)
    return (right - wrong).mean(-1)


def _prob_diff(output: Readout, _task: Task, _clean: Readout | None) -> Float[Tensor, "example"]:
    right, wrong = output.logits.exp().unbind(-1)
    return (right - wrong).mean(-1)


def _accuracy(output: Readout, task: Task, _clean: Readout | None) -> Float[Tensor, "example"]:
    return hits(output, task).mean(-1)


def _kl(output: Readout, _task: Task, clean: Readout | None) -> Float[Tensor, "example"]:
    return kl_from_clean(output, clean).mean(-1)


def _zero(output: Readout, _task: Task, _clean: Readout | None) -> Float[Tensor, "example"]:
    return output.logits.new_zeros(len(output.logits))


METRICS = {
    "logprob": Metric("logprob", answer_logprobs, _logprob, from_totals=lambda right, _wrong: right),
    "logit_diff": Metric("logit_diff", _right_and_wrong_logits, _logit_diff, from_totals=torch.sub),
    "prob_diff": Metric(
        "prob_diff",
        partial(_right_and_wrong_logits, normalised=True),
        _prob_diff,
        from_totals=lambda right, wrong: right.exp() - wrong.exp(),
    ),
    # For accuracy, `from_totals` is given probabilities under greedy decoding: 1 if that yields the answer, else 0.
    "accuracy": Metric(
        "accuracy", top_token, _accuracy, from_totals=lambda right, _wrong: right.exp().round().clamp(max=1)
    ),
    "kl": Metric("kl", all_logits, _kl, needs_clean_run=True),
}
NO_METRIC = Metric("none", _no_logits, _zero)  # For runs that only record activations or measure attention.


def choose_metric(metric: MetricLike, task: Task) -> Metric:
    """The metric that a user named or wrote. By default the logit difference, or without wrong answers `logprob`."""
    if callable(metric):
        return _from_function(metric)
    default = "logprob" if task.wrong_answers is None else "logit_diff"
    name = metric or default
    require_choice("metric", name, METRICS)
    if name in ("logit_diff", "prob_diff"):
        require(task.wrong_answers is not None, f"the metric {name} needs wrong answers")
    return METRICS[name]


def _from_function(function: MetricFunction) -> Metric:
    def score(output: Readout, batch: Task, _clean: Readout | None) -> Float[Tensor, "example"]:
        values = function(output.logits, batch)
        require(
            isinstance(values, Tensor) and values.shape == (len(batch),),
            "a metric function takes (logits [example, n, vocab], task) and returns a tensor [example]",
        )
        return values

    return Metric(getattr(function, "__name__", "custom"), all_logits, score)


def prompts_hardly_differ(clean: Float[np.ndarray, "example"], corrupt: Float[np.ndarray, "example"]) -> bool:
    """Whether the gap between the metric on clean and on corrupt prompts is too small or too uncertain to explain."""
    gaps = clean - corrupt
    metric_size = max(abs(clean.mean()), abs(corrupt.mean()))
    standard_error = gaps.std() / np.sqrt(len(gaps))
    return bool(abs(gaps.mean()) <= max(NO_GAP, _SMALL_GAP_SHARE * metric_size, _STANDARD_ERRORS * standard_error))
