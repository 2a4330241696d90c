"""Probe sequences: random tokens in which one segment occurs twice, as in Olsson et al. 2022.

    BOS, filler, a random segment, filler, the segment again

Only induction can predict the second copy: find the current token in the first copy, and say the token after it.
The fillers are random tokens too. Both vary in length, so that no fixed offset and no fixed position finds the first
copy. Apart from the repeat, no token occurs twice, so each query has exactly one right key.

The sequences are made directly in token ids, from the ordinary tokens: those that are not special, banned or untrained.
In shapes, `n` is the number of positions in the second copy at which predictions are scored.
"""

from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from circuits.errors import CircuitsError, require
from circuits.probe.model.anatomy.vocabulary import BANNED_LOGIT_GAP, Vocabulary
from circuits.probe.model.running.readout import Readout
from circuits.probe.tasks.metrics import Metric, answer_logprobs
from circuits.probe.tasks.task import Task
from circuits.provenance import sha256

SEGMENT = 20  # Tokens in the repeated segment, unless the caller asks for another length.
FAR_SEGMENT = 64  # The segment's length in `draw_far_apart`, whose few long sequences need more predictions each.
MIN_CONTEXT = 7  # The length of the smallest probe sequence.
MIN_TOKENS = 6  # The number of ids that it needs.

# Each use has a random stream of its own: heads are never tested on the sequences that chose them.
# A purpose's index is part of its seed, so a new one goes at the end.
PURPOSES = (
    "score",
    "choose",
    "test",
    "control",
    "show",
    "reach",
    "search",
    "profile",
    "trial",
    "explain",
    "audit",
    "steer",
)


class TooSmallToProbe(CircuitsError):
    """The model's context or vocabulary cannot hold a repeated sequence."""


def clamped_logprobs(readout: Readout) -> Float[Tensor, "example n"]:
    """Return the log-probability of each answer, with a finite floor.

    A sequence may hold a token that a user's hook bans, with a logit of minus infinity. At the floor it scores alike
    in every run, and so changes no difference between runs. `readout` must come from `answer_logprobs`.
    """
    return readout.logits[..., 0].clamp(min=-BANNED_LOGIT_GAP)


# The answers' mean log-probability. `answer_logprobs` says which logits a run must compute, and the lambda scores them.
LOGPROB = Metric("logprob", answer_logprobs, lambda readout, _task, _clean: clamped_logprobs(readout).mean(-1))


def random_generator(seed: int, purpose: str, *substream: int) -> np.random.Generator:
    """Return the random stream for one of the `PURPOSES`. Further integers give independent streams within it."""
    return np.random.default_rng([seed, PURPOSES.index(purpose), *substream])


@dataclass(frozen=True)
class RepeatedSequences:
    """A batch of probe sequences, each with two corrupted versions of itself.

    Rows are padded on the right, where causal attention never looks.

    Attributes:
        segment_length: The number of tokens in each copy.
        tokens: The probe sequences.
        unrepeated: The probe sequences with the first copy replaced by fresh tokens, so that nothing repeats.
        donor: The sequences that resample ablation takes its activations from. They differ from `tokens` at every
            position after BOS. Their second copy starts at `second_start`, but their first copy not at `first_start`.
        first_start: The position at which the first copy starts.
        second_start: The position at which the second copy starts.
    """

    segment_length: int
    tokens: Int[Tensor, "example pos"]
    unrepeated: Int[Tensor, "example pos"]
    donor: Int[Tensor, "example pos"]
    first_start: Int[Tensor, "example"]
    second_start: Int[Tensor, "example"]

    @property
    def lengths(self) -> Int[Tensor, "example"]:
        """The length of each sequence without its padding."""
        return self.second_start + self.segment_length

    @property
    def scored_offsets(self) -> Int[Tensor, "n"]:
        """The offsets into the second copy at which predictions count."""
        return torch.arange(count_unscored(self.segment_length), self.segment_length)

    @property
    def induction_keys(self) -> Int[Tensor, "example n"]:
        """The position that an induction head attends to from each scored query: one past the earlier occurrence."""
        return self.first_start[:, None] + self.scored_offsets + 1

    def task(self, corrupt: Int[Tensor, "example pos"]) -> Task:
        """Return the task of predicting the second copy. `corrupt` is usually `unrepeated` or `donor`."""
        answers = self.tokens.take_along_dim(self.induction_keys, dim=1)
        positions = self.second_start[:, None] + self.scored_offsets
        task = Task(clean=self.tokens, corrupt=corrupt, positions=positions, answers=answers)
        return task.copy_with(padding="right")

    def settings(self) -> dict[str, object]:
        """Describe these sequences for a result's provenance."""
        distances = self.second_start - self.first_start
        after_bos = [row[1:length] for row, length in zip(self.tokens, self.lengths, strict=True)]
        return {
            "sequences": len(self.tokens),
            "sequences_sha256": sha256(after_bos),
            "segment": self.segment_length,
            "distances": [int(distances.min()), int(distances.max())],
        }


def count_unscored(segment_length: int) -> int:
    """Return how many predictions at the start of a repeat do not count: a model needs a few to see that it is one."""
    return min(2, segment_length // 4)


def draw_repeated(
    vocabulary: Vocabulary, rng: np.random.Generator, count: int, segment_length: int = SEGMENT
) -> RepeatedSequences:
    """Draw `count` probe sequences, with their unrepeated and donor versions.

    The segment shrinks, and the fillers with it, until a sequence fits the model's context and vocabulary.
    """
    pool = vocabulary.ordinary_ids
    bos = vocabulary.first_token
    segment_length, max_prefix, max_gap = _lengths_that_fit(segment_length, len(pool), vocabulary.context)
    first_starts = 1 + rng.integers(0, max_prefix + 1, count)
    gaps = 1 + ((np.arange(count) + rng.random()) * max_gap / count).astype(int)  # Spread evenly from 1 to `max_gap`.
    second_starts = first_starts + segment_length + gaps

    tokens, unrepeated, donor = np.full((3, count, second_starts.max() + segment_length), bos)
    for row, (first_start, second_start) in enumerate(zip(first_starts, second_starts, strict=True)):
        end = second_start + segment_length
        first_copy = slice(first_start, first_start + segment_length)
        second_copy = slice(second_start, end)

        # Start from distinct tokens. Those that the second copy overwrites become the first copy's replacement.
        tokens[row, 1:end] = pool[rng.choice(len(pool), end - 1, replace=False)]
        replacement = tokens[row, second_copy].copy()
        tokens[row, second_copy] = tokens[row, first_copy]
        unrepeated[row] = tokens[row]
        unrepeated[row, first_copy] = replacement

        # The donor must differ at every position, and in where its first copy is. Otherwise its activations would
        # still give the right token, or point to the right position, and resampling would remove nothing.
        possible_starts = np.arange(1, second_start - segment_length + 1)
        donor_start = rng.choice(possible_starts[possible_starts != first_start])
        # The row starts out filled with BOS, so it is drawn at least once.
        while (donor[row, 1:end] == bos).any() or (donor[row, 1:end] == tokens[row, 1:end]).any():
            donor[row, 1:end] = rng.choice(pool, end - 1, replace=False)
            donor[row, second_copy] = donor[row, donor_start : donor_start + segment_length]

    return RepeatedSequences(
        segment_length=segment_length,
        tokens=torch.from_numpy(tokens),
        unrepeated=torch.from_numpy(unrepeated),
        donor=torch.from_numpy(donor),
        first_start=torch.from_numpy(first_starts),
        second_start=torch.from_numpy(second_starts),
    )


def _lengths_that_fit(max_segment_length: int, n_tokens: int, n_ctx: int) -> tuple[int, int, int]:
    """Return the longest segment that fits, and the longest fillers before and between its copies.

    `n_tokens` is the number of ordinary tokens in the vocabulary.
    """
    for segment_length in range(max_segment_length, 1, -1):
        max_prefix = segment_length // 4
        max_gap = max(2, segment_length * 3 // 5)
        if max_prefix + max_gap + 2 * segment_length <= min(n_tokens, n_ctx - 1):
            return segment_length, max_prefix, max_gap
    raise TooSmallToProbe(
        f"a probe needs a context of {MIN_CONTEXT} and {MIN_TOKENS} ordinary tokens; "
        f"this model has a context of {n_ctx} and {n_tokens} tokens"
    )


def draw_far_apart(
    vocabulary: Vocabulary, rng: np.random.Generator, count: int, length: int
) -> tuple[Int[Tensor, "count length"], int]:
    """Draw sequences of exactly `length` tokens, with one copy of the segment at each end: BOS, copy, filler, copy.

    Returns the sequences and the segment's length. The filler never holds a token of the segment, and repeats itself
    only if the vocabulary is too small.
    """
    pool = vocabulary.ordinary_ids
    segment_length = min(FAR_SEGMENT, (length - 1) // 3, len(pool) // 2)
    require(segment_length >= 2, f"{vocabulary.adapter.name} has too few ordinary tokens")
    gap = length - 1 - 2 * segment_length
    rows = []
    for _ in range(count):
        segment, unused = np.split(rng.permutation(pool), [segment_length])
        filler = rng.choice(unused, gap, replace=gap > len(unused))
        rows.append([vocabulary.first_token, *segment, *filler, *segment])
    return torch.tensor(rows), segment_length
