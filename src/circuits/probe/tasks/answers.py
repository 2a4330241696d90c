"""Answers that are sets, or several tokens long.

An answer of several tokens is scored on the prompt followed by all but its last token. So an example unfolds into
one row for each such tail, and each answer belongs to a row whose tail it starts with.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from circuits import memory
from circuits.probe.model.anatomy.vocabulary import BANNED

Tokens = tuple[int, ...]
RIGHT, WRONG = 1, -1
_NOTHING = -1e30  # In place of minus infinity, whose gradient is not a number.


class Answers(NamedTuple):
    right: tuple[Tokens, ...]
    wrong: tuple[Tokens, ...]

    @property
    def plain(self) -> bool:
        return all(len(side) <= 1 and all(len(tokens) == 1 for tokens in side) for side in self)


@dataclass(frozen=True)
class AnswerRows:
    owner: Int[Tensor, "row"]
    tails: list[Tokens]
    tokens: Int[Tensor, "row step answer"]  # -1 past an answer's end.
    side: Int[Tensor, "row answer"]  # 0 where there is no answer.

    def total(self, logprobs: Float[Tensor, "row answer"], side: int) -> Float[Tensor, "example"]:
        """log Σp over each example's right, or wrong, answers."""
        each = logprobs.double().where(self.side == side, _NOTHING).logsumexp(-1)
        peak = each.new_zeros(int(self.owner[-1]) + 1).scatter_reduce(
            0, self.owner, each.detach(), "amax", include_self=False
        )
        return torch.zeros_like(peak).index_add(0, self.owner, (each - peak[self.owner]).exp()).log() + peak

    def mean_over_right(self, values: Float[Tensor, "row answer"]) -> Float[Tensor, "example"]:
        right, examples = self.side == RIGHT, values.new_zeros(int(self.owner[-1]) + 1)
        sums = examples.index_add(0, self.owner, values.where(right, 0).sum(-1))
        return sums / examples.index_add(0, self.owner, right.sum(-1).to(values))


def answer_rows(examples: Sequence[Answers]) -> AnswerRows:
    rows: list[tuple[int, Tokens, list[tuple[Tokens, int]]]] = []
    for owner, (right, wrong) in enumerate(examples):
        home: dict[Tokens, list[tuple[Tokens, int]]] = {}
        for answer in sorted(
            [*((one, RIGHT) for one in right), *((one, WRONG) for one in wrong)], key=lambda one: -len(one[0])
        ):
            if (tail := answer[0][:-1]) not in home:
                rows.append((owner, tail, []))
                for end in range(len(tail) + 1):
                    home.setdefault(tail[:end], rows[-1][2])
            home[tail].append(answer)
    shape = len(rows), max(len(tail) for _, tail, _ in rows) + 1, max(len(held) for *_, held in rows)
    memory.require_room(8 * 4 * int(np.prod(shape)), "these answers")
    tokens, side = np.full(shape, -1), np.zeros((shape[0], shape[2]), int)
    for row, (*_, held) in enumerate(rows):
        for column, (ids, sign) in enumerate(held):
            tokens[row, : len(ids), column], side[row, column] = ids, sign
    owners, tails = torch.tensor([row[0] for row in rows]), [row[1] for row in rows]
    return AnswerRows(owners, tails, torch.from_numpy(tokens), torch.from_numpy(side))


def read_at(last: Int[Tensor, "row"], tails: Sequence[Tokens], steps: int) -> Int[Tensor, "row step"]:
    """The positions that predict each step, from a prompt's `last`. A shorter tail repeats its own last."""
    return last[:, None] + torch.arange(steps).minimum(torch.tensor([len(tail) for tail in tails])[:, None])


def summed(
    logprobs: Float[Tensor, "row step answer"], tokens: Int[Tensor, "row step answer"]
) -> Float[Tensor, "row answer"]:
    """A banned member of a set adds nothing to it."""
    return logprobs.clamp(min=-BANNED).where(tokens >= 0, 0).sum(1)


def along(values: Float[Tensor, "row step"], tokens: Int[Tensor, "row step answer"]) -> Float[Tensor, "row answer"]:
    """The sum of the values over each answer's tokens."""
    return values[..., None].where(tokens >= 0, 0).sum(1)


def greedy(top: Int[Tensor, "row step"], tokens: Int[Tensor, "row step answer"]) -> Bool[Tensor, "row answer"]:
    return ((top[..., None] == tokens) | (tokens < 0)).all(1)
