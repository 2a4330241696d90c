"""The answers of an example, which may be sets and may have several tokens, and the runs that score them.

The probability of an answer is the product of its tokens' probabilities. All of those come from one run, on the prompt
followed by the answer's *prefix*: all of its tokens but the last. So an example needs one row of the batch for each
different prefix among its answers. An answer whose prefix is the start of another's shares that row. Single tokens
have the empty prefix, and share any row. For example, the answers " New| York", " New| York| City" and " Paris" are all
scored by the one row: prompt + " New| York".
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from circuits import memory
from circuits.probe.model.anatomy.vocabulary import BANNED_LOGIT_GAP

Tokens = tuple[int, ...]
RIGHT = 1
WRONG = -1
NO_TOKEN = -1  # Fills the steps after the end of an answer.
_LOG_ZERO = -1e30  # In place of minus infinity, whose gradient is not a number.
_BYTES_PER_ANSWER_TOKEN = 32  # An int64 id, and a few arrays of scores of the same shape.


class Answers(NamedTuple):
    """The right and the wrong answers of one example."""

    right: tuple[Tokens, ...]
    wrong: tuple[Tokens, ...]

    @property
    def are_single_tokens(self) -> bool:
        """Whether there is at most one right and one wrong answer, and each is one token."""
        if len(self.right) > 1 or len(self.wrong) > 1:
            return False
        return all(len(tokens) == 1 for tokens in (*self.right, *self.wrong))


@dataclass(frozen=True)
class AnswerRows:
    """The rows to run for the answers of many examples. A *step* is a token's place in its answer."""

    example: Int[Tensor, "row"]  # The example that each row belongs to, in ascending order.
    prefixes: list[Tokens]  # What follows the prompt in each row.
    tokens: Int[Tensor, "row step answer"]  # The answers that each row scores, filled up with NO_TOKEN.
    kind: Int[Tensor, "row answer"]  # RIGHT or WRONG, or 0 where a row has fewer answers than others.
    n_examples: int

    def part(self, rows: slice, device: torch.device) -> "AnswerRows":
        """These rows, which must be all those of some examples, on a device. The examples are numbered from 0."""
        example = self.example[rows] - self.example[rows][0]
        tokens, kind = self.tokens[rows].to(device), self.kind[rows].to(device)
        return AnswerRows(example.to(device), self.prefixes[rows], tokens, kind, n_examples=int(example[-1]) + 1)

    @property
    def n_steps(self) -> int:
        """The number of tokens in the longest answer."""
        return self.tokens.shape[1]

    def positions(self, prompt_lengths: Int[Tensor, "row"]) -> Int[Tensor, "row step"]:
        """The position whose logits predict each step. A row with a shorter prefix repeats its last position."""
        prefix_lengths = torch.tensor([len(prefix) for prefix in self.prefixes])
        return prompt_lengths[:, None] - 1 + torch.arange(self.n_steps).minimum(prefix_lengths[:, None])

    def log_total_probability(self, logprobs: Float[Tensor, "row answer"], kind: int) -> Float[Tensor, "example"]:
        """The log of the summed probability of each example's RIGHT, or WRONG, answers."""
        by_row = logprobs.where(self.kind == kind, _LOG_ZERO).logsumexp(-1)
        # A logsumexp over the rows of each example, shifted by their maximum.
        zeros = by_row.new_zeros(self.n_examples)
        maximum = zeros.scatter_reduce(0, self.example, by_row.detach(), "amax", include_self=False)
        return zeros.index_add(0, self.example, (by_row - maximum[self.example]).exp()).log() + maximum

    def mean_over_right_answers(self, values: Float[Tensor, "row answer"]) -> Float[Tensor, "example"]:
        is_right = self.kind == RIGHT
        zeros = values.new_zeros(self.n_examples)
        sums = zeros.index_add(0, self.example, values.where(is_right, 0).sum(-1))
        counts = zeros.index_add(0, self.example, is_right.sum(-1).to(values))
        return sums / counts


@dataclass
class _Row:
    example: int
    prefix: Tokens
    answers: list[tuple[Tokens, int]] = field(default_factory=list)  # Each with its kind: RIGHT or WRONG.


def answer_rows(examples: Sequence[Answers]) -> AnswerRows:
    """The fewest rows that score all answers of these examples."""
    rows = [row for example, answers in enumerate(examples) for row in _rows_of_example(example, answers)]
    n_steps = max(len(row.prefix) for row in rows) + 1
    n_answers = max(len(row.answers) for row in rows)
    memory.require_room(_BYTES_PER_ANSWER_TOKEN * len(rows) * n_steps * n_answers, "these answers")

    tokens = np.full((len(rows), n_steps, n_answers), NO_TOKEN)
    kinds = np.zeros((len(rows), n_answers), int)
    for index, row in enumerate(rows):
        for column, (answer, kind) in enumerate(row.answers):
            tokens[index, : len(answer), column] = answer
            kinds[index, column] = kind
    return AnswerRows(
        example=torch.tensor([row.example for row in rows]),
        prefixes=[row.prefix for row in rows],
        tokens=torch.from_numpy(tokens),
        kind=torch.from_numpy(kinds),
        n_examples=len(examples),
    )


def _rows_of_example(example: int, answers: Answers) -> list[_Row]:
    """The rows for one example. The longest answers are placed first, so that shorter ones find a row to share."""
    answers_with_kinds = [(answer, RIGHT) for answer in answers.right] + [(answer, WRONG) for answer in answers.wrong]
    rows = []
    row_starting_with: dict[Tokens, _Row] = {}
    for answer, kind in sorted(answers_with_kinds, key=lambda pair: -len(pair[0])):
        prefix = answer[:-1]
        if prefix not in row_starting_with:
            rows.append(_Row(example, prefix))
            for length in range(len(prefix) + 1):
                row_starting_with.setdefault(prefix[:length], rows[-1])
        row_starting_with[prefix].answers.append((answer, kind))
    return rows


def logprob_of_answers(
    token_logprobs: Float[Tensor, "row step answer"], tokens: Int[Tensor, "row step answer"]
) -> Float[Tensor, "row answer"]:
    """Sums the log-probabilities of each answer's tokens.

    A token that the model bans, as with a logit of minus infinity, counts as the finite `-BANNED_LOGIT_GAP` nats.
    """
    return token_logprobs.clamp(min=-BANNED_LOGIT_GAP).where(tokens != NO_TOKEN, 0).sum(1)


def sum_along_answers(
    values: Float[Tensor, "row step"], tokens: Int[Tensor, "row step answer"]
) -> Float[Tensor, "row answer"]:
    """Sums a value of each position over the positions that predict each answer."""
    return values[..., None].where(tokens != NO_TOKEN, 0).sum(1)


def is_greedy_continuation(
    top_tokens: Int[Tensor, "row step"], tokens: Int[Tensor, "row step answer"]
) -> Bool[Tensor, "row answer"]:
    """Whether every token of an answer is the model's top prediction."""
    return ((top_tokens[..., None] == tokens) | (tokens == NO_TOKEN)).all(1)
