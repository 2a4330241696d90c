"""A task whose answers are sets or several tokens, as one that the engine can run.

Each example becomes a row for each tail: the prompt, followed by all but the last token of an answer. A run gives a
value for each answer in each row, and those are folded back into the example's metric.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from circuits.errors import CircuitsError
from circuits.probe.model.anatomy.vocabulary import BANNED
from circuits.probe.model.running.readout import LogitRequest, Readout
from circuits.probe.tasks import answers
from circuits.probe.tasks.metrics import Metric, all_logits, kl_from_clean
from circuits.probe.tasks.task import Task, amended, example_lengths, subset

ByAnswer = Float[Tensor, "row answer"]


@dataclass(frozen=True)
class Unfolding:
    """`metric` gives a value for each answer in each row of `task`, and `fold` makes the `real` metric of them."""

    task: Task
    metric: Metric
    rows: answers.AnswerRows
    real: Metric

    def fold(self, values: Float[np.ndarray, "row answer"]) -> Float[np.ndarray, "example"]:
        return self.folded(torch.from_numpy(values)).numpy()

    def slopes(self, values: Float[np.ndarray, "row answer"]) -> ByAnswer:
        """The gradient of each example's metric in the values of its answers."""
        with torch.enable_grad():
            given = torch.tensor(values, requires_grad=True)
            return torch.autograd.grad(self.folded(given).sum(), given)[0].float()

    def folded(self, values: ByAnswer) -> Float[Tensor, "example"]:
        if self.real.of_totals is None:
            return self.rows.mean_over_right(values)
        return self.real.of_totals(self.rows.total(values, answers.RIGHT), self.rows.total(values, answers.WRONG))


def unfolding(task: Task, metric: Metric) -> Unfolding | None:
    """The rows to run, or None if every answer is one token, and alone."""
    if not task.full_answers:
        return None
    rows = answers.answer_rows(task.full_answers)
    steps, inner = rows.tokens.shape[1], subset(task, rows.owner, task.clean.shape[1], task.clean.device)
    prompt_lengths = example_lengths(inner)
    prompts = [torch.nn.functional.pad(ids, (0, steps - 1)) for ids in (inner.clean, inner.corrupt)]
    for row, tail in enumerate(rows.tails):
        for ids in prompts if tail else ():
            ids[row, prompt_lengths[row] : prompt_lengths[row] + len(tail)] = torch.tensor(tail)
    extras = {
        "tokens": rows.tokens,
        "side": rows.side,
        "wrong_tokens": _lone_wrong_answers(task, steps)[rows.owner],
        "prompt_length": prompt_lengths,
        "first": torch.cat([torch.tensor([True]), rows.owner.diff() > 0]),
    }
    inner = amended(
        inner,
        clean=prompts[0],
        corrupt=prompts[1],
        positions=answers.read_at(prompt_lengths - 1, rows.tails, steps),
        answers=rows.tokens[..., 0].clamp(min=0),
        wrong_answers=None,
        full_answers=(),
        _extras=inner._extras | extras,
    )
    return Unfolding(inner, _by_answer(metric, steps), rows, metric)


def _by_answer(metric: Metric, steps: int) -> Metric:
    """The metric of the unfolded rows."""
    if metric.against_clean:
        return Metric(metric.name, all_logits, _divergence_along_answers, against_clean=True)
    if metric.of_totals is None:
        return Metric(metric.name, all_logits, partial(_function_of_each_answer, metric))
    by_top = metric.name == "accuracy"
    # In a difference between single tokens, the softmax's denominator cancels.
    normalised = not by_top and (metric.name != "logit_diff" or steps > 1)

    def wants(part: Task) -> LogitRequest:
        return LogitRequest(part.positions, part._extras["tokens"].clamp(min=0), normalised, by_top)

    return Metric(metric.name, wants, _logprobs)


def _logprobs(read: Readout, part: Task, _clean: Readout | None) -> ByAnswer:
    if read.top is not None:
        return torch.where(answers.greedy(read.top, part._extras["tokens"]), 0.0, -BANNED)
    return answers.summed(read.logits, part._extras["tokens"])


def _divergence_along_answers(read: Readout, part: Task, clean: Readout | None) -> ByAnswer:
    return answers.along(kl_from_clean(read, clean), part._extras["tokens"])


def _function_of_each_answer(metric: Metric, read: Readout, part: Task, _clean: Readout | None) -> ByAnswer:
    """Calls the user's function for each right answer, with the logits that predict each of its tokens.

    A wrong answer is scored on those logits only if it differs in its last token alone. Else it is left out.
    """
    tokens, wrong, side = (part._extras[name].cpu() for name in ("tokens", "wrong_tokens", "side"))
    alike = defaultdict(list)  # The rows that one call can serve.
    for row, column in (side == answers.RIGHT).nonzero().tolist():
        length = int((tokens[row, :, column] >= 0).sum())
        same_tail = torch.equal(wrong[row, : length - 1], tokens[row, : length - 1, column])
        alike[column, length, same_tail and int((wrong[row] >= 0).sum()) == length].append(row)

    device = read.logits.device
    values = read.logits.new_zeros(side.shape)
    for (column, length, has_wrong), chosen in alike.items():
        rows = torch.tensor(chosen)
        task = subset(part, rows, part.clean.shape[1], device)
        task = amended(
            task,
            positions=task.positions[:, :length],
            answers=tokens[rows, :length, column].to(device),
            wrong_answers=wrong[rows, :length].to(device) if has_wrong else None,
        )
        try:
            values[rows, column] = metric.score(Readout(read.logits[rows, :length]), task, None).to(values)
        except (TypeError, AttributeError) as error:
            if has_wrong or "NoneType" not in str(error):
                raise
            raise CircuitsError(
                f"the metric {metric.name} needs wrong_answers, and row {task.rows[0]} has none that the right "
                "answer's logits can score: that takes one which differs in its last token alone. logit_diff takes any"
            ) from error
    return values


def _lone_wrong_answers(task: Task, steps: int) -> Int[Tensor, "example step"]:
    """Each example's wrong answer, if it has exactly one. All else is -1."""
    found = np.full((len(task), steps), -1)
    for example, (_, wrong) in enumerate(task.full_answers):
        if len(wrong) == 1:
            found[example, : len(wrong[0])] = wrong[0]
    return torch.from_numpy(found)
