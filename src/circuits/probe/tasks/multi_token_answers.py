"""Turns a task whose answers are sets or have several tokens into one that is run like any other.

1. *Unfold*: each example becomes one row for each different prefix of its answers. A prefix is an answer without its
   last token, and the row is the prompt followed by it.
2. A run of those rows gives one value for each answer, usually its log-probability.
3. *Fold*: the values of an example's answers are combined into that example's metric.

In shapes, `step` is a token's place in its answer, and `answer` counts the answers that one row scores. NO_TOKEN (-1)
fills the steps after an answer's end, and is clamped to 0 wherever a valid id is needed.
"""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import pad

from circuits.errors import CircuitsError
from circuits.probe.model.anatomy.vocabulary import BANNED_LOGIT_GAP
from circuits.probe.model.running.readout import LogitRequest, Readout
from circuits.probe.tasks import answers
from circuits.probe.tasks.answers import NO_TOKEN, RIGHT, WRONG
from circuits.probe.tasks.metrics import Metric, all_logits, kl_from_clean
from circuits.probe.tasks.task import Task


@dataclass(frozen=True, eq=False, repr=False)
class UnfoldedTask(Task):
    """A task with one row for each prefix. It is read at the positions that predict the tokens of the answers."""

    answer_tokens: Int[Tensor, "row step answer"] = field(init=False)
    answer_kinds: Int[Tensor, "row answer"] = field(init=False)  # RIGHT or WRONG, or 0 for none.
    # The wrong answer of the row's example if it has exactly one, and otherwise only NO_TOKEN.
    only_wrong_answer: Int[Tensor, "row step"] = field(init=False)
    prompt_lengths: Int[Tensor, "row"] = field(init=False)  # Without the prefix.
    is_first_row: Bool[Tensor, "row"] = field(init=False)  # Whether it is the first of its example's rows.


@dataclass(frozen=True)
class Unfolding:
    """An unfolded task, and the way back from the values of its answers to the metric of the original examples."""

    task: UnfoldedTask
    rows: answers.AnswerRows
    answer_metric: Metric  # Gives a value for each answer in each row.
    original_metric: Metric

    def for_metric(self, metric: Metric) -> "Unfolding":
        return replace(self, answer_metric=_answer_metric(metric, self.rows.n_steps), original_metric=metric)

    def fold(self, values: Float[Tensor, "row answer"]) -> Float[Tensor, "example"]:
        """Each example's metric, from the values that `answer_metric` gave to its answers.

        Most metrics are a function, `from_totals`, of log Σp(right answers) and log Σp(wrong answers). The KL
        divergence and a user's metric function are not, and are averaged over the right answers.
        """
        if self.original_metric.from_totals is None:
            return self.rows.mean_over_right_answers(values)
        right = self.rows.log_total_probability(values, RIGHT)
        wrong = self.rows.log_total_probability(values, WRONG)
        return self.original_metric.from_totals(right, wrong)

    def fold_gradient(self, values: Float[np.ndarray, "row answer"]) -> Float[Tensor, "row answer"]:
        """The gradient of each example's metric with respect to the values of its answers."""
        with torch.enable_grad():
            variables = torch.tensor(values, requires_grad=True)
            (gradient,) = torch.autograd.grad(self.fold(variables).sum(), variables)
        return gradient.float()


def unfold(task: Task, metric: Metric) -> Unfolding | None:
    """Unfolds a task. Returns None if there is no need, since no answer is a set or has several tokens."""
    if not task.full_answers:
        return None
    rows = answers.answer_rows(task.full_answers)
    repeated = task.subset(rows.example, device=torch.device("cpu"))
    prompt_lengths = repeated.lengths

    unfolded = object.__new__(UnfoldedTask)  # Without the constructor, which would drop the rows' numbers and texts.
    vars(unfolded).update(
        vars(repeated),
        clean=_with_prefixes(repeated.clean, prompt_lengths, rows),
        corrupt=_with_prefixes(repeated.corrupt, prompt_lengths, rows),
        positions=rows.positions(prompt_lengths),
        answers=rows.tokens[..., 0].clamp(min=0),
        wrong_answers=None,
        full_answers=(),
        answer_tokens=rows.tokens,
        answer_kinds=rows.kind,
        only_wrong_answer=_only_wrong_answers(task, rows.n_steps)[rows.example],
        prompt_lengths=prompt_lengths,
        is_first_row=torch.cat([torch.tensor([True]), rows.example.diff() > 0]),
    )
    return Unfolding(unfolded, rows, _answer_metric(metric, rows.n_steps), metric)


def _with_prefixes(
    prompts: Int[Tensor, "row pos"], prompt_lengths: Int[Tensor, "row"], rows: answers.AnswerRows
) -> Int[Tensor, "row longer_pos"]:
    extended = pad(prompts, (0, rows.n_steps - 1))
    for row, prefix in enumerate(rows.prefixes):
        if prefix:
            start = prompt_lengths[row]
            extended[row, start : start + len(prefix)] = torch.tensor(prefix)
    return extended


def _only_wrong_answers(task: Task, n_steps: int) -> Int[Tensor, "example step"]:
    """Each example's wrong answer if it has exactly one, and otherwise only NO_TOKEN."""
    tokens = np.full((len(task), n_steps), NO_TOKEN)
    for example, (_, wrong) in enumerate(task.full_answers):
        if len(wrong) == 1:
            tokens[example, : len(wrong[0])] = wrong[0]
    return torch.from_numpy(tokens)


def _answer_metric(metric: Metric, n_steps: int) -> Metric:
    """The metric to run on the unfolded rows, so that folding its values gives `metric`."""
    if metric.needs_clean_run:  # The KL divergence.
        return Metric(metric.name, all_logits, _kl_along_answers, needs_clean_run=True)
    if metric.from_totals is None:  # A user's metric function.
        return Metric(metric.name, all_logits, partial(_user_metric_of_each_answer, metric))
    if metric.name == "accuracy":
        return Metric(metric.name, partial(_answer_logits, top=True), _greedy_logprobs)
    # In a difference between single tokens, the softmax's denominator cancels.
    logits_suffice = metric.name == "logit_diff" and n_steps == 1
    return Metric(metric.name, partial(_answer_logits, normalised=not logits_suffice), _logprobs)


def _answer_logits(batch: UnfoldedTask, normalised: bool = False, top: bool = False) -> LogitRequest:
    """Asks for the answers' logits, as log-probabilities if `normalised`, and with `top` for the likeliest token."""
    return LogitRequest(batch.positions, batch.answer_tokens.clamp(min=0), normalised=normalised, top=top)


def _logprobs(output: Readout, batch: UnfoldedTask, _clean: Readout | None) -> Float[Tensor, "row answer"]:
    return answers.logprob_of_answers(output.logits, batch.answer_tokens)


def _greedy_logprobs(output: Readout, batch: UnfoldedTask, _clean: Readout | None) -> Float[Tensor, "row answer"]:
    """The log-probability of each answer under greedy decoding: 0 if that yields it, else very negative."""
    assert output.top is not None
    return torch.where(answers.is_greedy_continuation(output.top, batch.answer_tokens), 0.0, -BANNED_LOGIT_GAP)


def _kl_along_answers(output: Readout, batch: UnfoldedTask, clean: Readout | None) -> Float[Tensor, "row answer"]:
    return answers.sum_along_answers(kl_from_clean(output, clean), batch.answer_tokens)


def _user_metric_of_each_answer(
    metric: Metric, output: Readout, batch: UnfoldedTask, _clean: Readout | None
) -> Float[Tensor, "row answer"]:
    """Calls a user's metric function for each right answer, with the logits that predict each of its tokens."""
    device = output.logits.device
    values = output.logits.new_zeros(batch.answer_kinds.shape)
    for (column, length, has_wrong_answer), rows in _right_answers_by_shape(batch).items():
        examples = batch.subset(rows, device=device)
        examples = examples.copy_with(
            positions=examples.positions[:, :length],
            answers=examples.answer_tokens[:, :length, column],
            wrong_answers=examples.only_wrong_answer[:, :length] if has_wrong_answer else None,
        )
        try:
            values[rows, column] = metric.score(Readout(output.logits[rows, :length]), examples, None).to(values)
        except (TypeError, AttributeError) as error:
            if has_wrong_answer or "NoneType" not in str(error):
                raise
            raise CircuitsError(
                f"the metric {metric.name} needs wrong_answers, and row {examples.rows[0]} has none that the right "
                "answer's logits can score: that takes one which differs in its last token alone. logit_diff takes any"
            ) from error
    return values


def _right_answers_by_shape(batch: UnfoldedTask) -> dict[tuple[int, int, bool], list[int]]:
    """Groups the rows that one call of a metric function can score together.

    A group's key is its right answer's index on the `answer` axis, that answer's length, and whether a wrong answer can
    be scored on the same logits. It can if it differs from the right answer in its last token alone.
    """
    answer_tokens, wrong_answers = batch.answer_tokens.cpu(), batch.only_wrong_answer.cpu()
    groups = defaultdict(list)
    for row, column in (batch.answer_kinds == RIGHT).nonzero().tolist():
        right = [token for token in answer_tokens[row, :, column].tolist() if token != NO_TOKEN]
        wrong = [token for token in wrong_answers[row].tolist() if token != NO_TOKEN]
        has_wrong_answer = len(wrong) == len(right) and wrong[:-1] == right[:-1]
        groups[column, len(right), has_wrong_answer].append(row)
    return groups
