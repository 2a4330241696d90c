"""Probe sequences, made in token ids:  BOS, filler, a random segment, filler, the segment again.

Both fillers vary in length, so that no fixed offset and no fixed position finds the earlier copy.
Apart from the repeat, no token occurs twice, so each query has exactly one right key.
"""

from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from circuits.errors import CircuitsError, require, require_count, require_seed
from circuits.probe.model.anatomy.vocabulary import BANNED, Vocabulary
from circuits.probe.model.loading.any_model import ModelLike
from circuits.probe.model.running.access import open_model
from circuits.probe.model.running.readout import Readout
from circuits.probe.tasks.metrics import Metric, answer_logprobs
from circuits.probe.tasks.task import Task, amended
from circuits.provenance import sha256

SEGMENT = 20
FAR_SEGMENT = 64

# Each use has a random stream of its own: heads are never tested on the sequences that chose them.
PURPOSES = ("score", "choose", "test", "control", "show", "reach", "search", "profile")


class TooSmallToProbe(CircuitsError):
    """The model's context or vocabulary cannot hold a repeated sequence."""


def logprobs(read: Readout) -> Float[Tensor, "example n"]:
    """A probe may draw a token that a hook bans. It then scores alike in every run, and changes no difference."""
    return read.logits[..., 0].clamp(min=-BANNED)


LOGPROB = Metric("logprob", answer_logprobs, lambda read, _task, _: logprobs(read).mean(-1))


def random_generator(seed: int, purpose: str, *more: int) -> np.random.Generator:
    return np.random.default_rng([seed, PURPOSES.index(purpose), *more])


@dataclass(frozen=True)
class RepeatedSequences:
    """Rows are padded on the right, where causal attention never looks."""

    segment: int
    tokens: Int[Tensor, "example pos"]
    unrepeated: Int[Tensor, "example pos"]  # The first copy replaced by fresh tokens.
    donor: Int[Tensor, "example pos"]  # Other tokens, repeated at the same place from another distance.
    first: Int[Tensor, "example"]  # Where each copy starts.
    second: Int[Tensor, "example"]

    @property
    def lengths(self) -> Int[Tensor, "example"]:
        return self.second + self.segment

    @property
    def steps(self) -> Int[Tensor, "n"]:
        """The tokens of the repeat at which predictions count: a model needs a few to see that it is one."""
        return torch.arange(min(2, self.segment // 4), self.segment)

    @property
    def targets(self) -> Int[Tensor, "example n"]:
        """Where an induction head looks: one past the earlier occurrence."""
        return self.first[:, None] + self.steps + 1

    def task(self, against: Int[Tensor, "example pos"]) -> Task:
        answers = self.tokens.take_along_dim(self.targets, dim=1)
        task = Task(clean=self.tokens, corrupt=against, positions=self.second[:, None] + self.steps, answers=answers)
        return amended(task, _padded_here=True)

    def settings(self) -> dict[str, object]:
        distances = self.second - self.first
        return {
            "sequences": len(self.tokens),
            "sequences_sha256": sha256([row[1:length] for row, length in zip(self.tokens, self.lengths, strict=True)]),
            "segment": self.segment,
            "distances": [int(distances.min()), int(distances.max())],
        }


def draw_repeated(
    vocabulary: Vocabulary, rng: np.random.Generator, count: int, segment: int = SEGMENT
) -> RepeatedSequences:
    """`segment` is a wish: it shrinks, with the fillers, to fit the vocabulary and the context."""
    pool = vocabulary.ordinary
    segment, most_before, most_between = _fit(segment, len(pool), vocabulary.adapter.n_ctx)
    first = 1 + rng.integers(0, most_before + 1, count)
    between = 1 + ((np.arange(count) + rng.random()) * most_between / count).astype(int)  # Spread evenly.
    second = first + segment + between

    tokens, unrepeated, donor = np.full((3, count, second.max() + segment), vocabulary.first_token)
    for row, (start, again) in enumerate(zip(first, second, strict=True)):
        end = again + segment
        drawn = rng.choice(len(pool), end - 1, replace=False)
        tokens[row, 1:end] = unrepeated[row, 1:end] = pool[drawn]
        tokens[row, again:end] = unrepeated[row, again:end] = pool[drawn[start - 1 :][:segment]]
        unrepeated[row, start : start + segment] = pool[drawn[again - 1 :]]

        # The donor must differ at every position, and in where it points: else a control could not fail.
        elsewhere = rng.choice(np.setdiff1d(np.arange(1, again - segment + 1), [start]))
        while (donor[row, 1:end] == vocabulary.first_token).any() or (donor[row, 1:end] == tokens[row, 1:end]).any():
            donor[row, 1:end] = rng.choice(pool, end - 1, replace=False)
            donor[row, again:end] = donor[row, elsewhere : elsewhere + segment]
    return RepeatedSequences(segment, *map(torch.from_numpy, (tokens, unrepeated, donor, first, second)))


def induction_task(model: ModelLike, *, seed: int = 0, n_sequences: int = 8) -> Task:
    """Repeated random sequences as a task. In the corrupt prompts, the first copy is replaced by other tokens."""
    seed = require_seed(seed)
    n_sequences = require_count("the number of sequences", n_sequences, 1, 10_000)
    with open_model(model) as adapter:
        probes = draw_repeated(Vocabulary(adapter), random_generator(seed, "test"), n_sequences)
    return probes.task(probes.unrepeated)


def _fit(wish: int, n_tokens: int, n_ctx: int) -> tuple[int, int, int]:
    for segment in range(wish, 1, -1):
        before, between = segment // 4, max(2, segment * 3 // 5)
        if before + between + 2 * segment <= min(n_tokens, n_ctx - 1):
            return segment, before, between
    raise TooSmallToProbe(
        f"a probe needs a context of 7 and 6 ordinary tokens; this model has a context of {n_ctx} and {n_tokens} tokens"
    )


def draw_far_apart(
    vocabulary: Vocabulary, rng: np.random.Generator, count: int, length: int
) -> tuple[Int[Tensor, "count length"], int]:
    """The filler never holds a token of the segment, and repeats itself only if the vocabulary is too small."""
    pool = vocabulary.ordinary
    segment = min(FAR_SEGMENT, (length - 1) // 3, len(pool) // 2)
    require(segment >= 2, f"{vocabulary.adapter.name} has too few ordinary tokens")
    rows, between = [], length - 1 - 2 * segment
    for _ in range(count):
        own, others = np.split(rng.permutation(pool), [segment])
        rows.append([vocabulary.first_token, *own, *rng.choice(others, between, replace=between > len(others)), *own])
    return torch.tensor(rows), segment
