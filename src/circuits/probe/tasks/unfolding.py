"""A task whose answers are sets or several tokens, as one that the engine can run: a row for each tail."""

from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from circuits.probe.model.readout import Readout, Wanted
from circuits.probe.model.vocabulary import BANNED
from circuits.probe.tasks import answers
from circuits.probe.tasks.metrics import Metric
from circuits.probe.tasks.task import Task, amended, lengths, subset


@dataclass(frozen=True)
class Unfolding:
    """`metric` gives each answer's log-probability in each row of `task`, and `fold` makes the real metric of them."""

    task: Task
    metric: Metric
    rows: answers.Unfolded
    real: Metric

    def fold(self, values: Float[np.ndarray, "row answer"]) -> Float[np.ndarray, "example"]:
        return self.folded(torch.from_numpy(values)).numpy()

    def slopes(self, values: Float[np.ndarray, "row answer"]) -> Float[Tensor, "row answer"]:
        """Of each example's metric, in the log-probabilities of its answers."""
        with torch.enable_grad():
            given = torch.tensor(values, requires_grad=True)
            return torch.autograd.grad(self.folded(given).sum(), given)[0].float()

    def folded(self, values: Float[Tensor, "row answer"]) -> Float[Tensor, "example"]:
        assert self.real.of_totals is not None
        return self.real.of_totals(self.rows.total(values, answers.RIGHT), self.rows.total(values, answers.WRONG))


def unfolding(task: Task, metric: Metric) -> Unfolding | None:
    """None where there is no need: for single tokens, and for metrics that do not read the answers."""
    if not task._answers or metric.of_totals is None:
        return None
    rows = answers.unfold(task._answers)
    steps, inner = rows.tokens.shape[1], subset(task, rows.owner, task.clean.shape[1], task.clean.device)
    own = lengths(inner)
    prompts = [torch.nn.functional.pad(ids, (0, steps - 1)) for ids in (inner.clean, inner.corrupt)]
    for row, tail in enumerate(rows.tails):
        for ids in prompts if tail else ():
            ids[row, own[row] : own[row] + len(tail)] = torch.tensor(tail)
    first = torch.cat([torch.tensor([True]), rows.owner.diff() > 0])
    inner = amended(
        inner,
        clean=prompts[0],
        corrupt=prompts[1],
        positions=answers.read_at(own - 1, rows.tails, steps),
        answers=rows.tokens[..., 0].clamp(min=0),
        wrong_answers=None,
        _answers=(),
        _extras=inner._extras | {"tokens": rows.tokens, "prompt_length": own, "first": first},
    )
    by_top = metric.name == "accuracy"
    # In a difference between single tokens, the softmax's denominator cancels.
    normalised = not by_top and (metric.name != "logit_diff" or steps > 1)

    def wants(part: Task) -> Wanted:
        return Wanted(part.positions, part._extras["tokens"].clamp(min=0), normalised, by_top)

    def score(read: Readout, part: Task, _clean: Readout | None) -> Float[Tensor, "row answer"]:
        if read.top is not None:
            return torch.where(answers.greedy(read.top, part._extras["tokens"]), 0.0, -BANNED)
        return answers.summed(read.logits, part._extras["tokens"])

    return Unfolding(inner, Metric(metric.name, wants, score), rows, metric)
