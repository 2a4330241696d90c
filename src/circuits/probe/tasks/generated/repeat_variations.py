"""Repeats that are short, loose or at odds with each other, and where in each an induction head would look."""

from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from circuits.probe.model.anatomy.vocabulary import Vocabulary
from circuits.probe.tasks.generated.case_variants import WordPairs
from circuits.probe.tasks.generated.repeated_sequences import RepeatedSequences

WORDS, CONTEXT = 16, 8
_GAP = 6  # The most filler tokens before a copy.


@dataclass(frozen=True)
class Variation:
    """Attention counts from `queries[i]` to `keys[i]`."""

    tokens: list[int]
    queries: list[int]
    keys: list[int]


def partly(probes: RepeatedSequences, count: int) -> list[Variation]:
    """At the end of the second copy, of whose first only the last `count` tokens are there."""
    found = []
    for whole, tokens, first, length in zip(
        *(one.tolist() for one in (probes.tokens, probes.unrepeated, probes.first, probes.lengths)), strict=True
    ):
        end = first + probes.segment
        tokens[end - count : end] = whole[end - count : end]
        found.append(Variation(tokens[:length], [length - 1], [end]))
    return found


def contested(vocabulary: Vocabulary, rng: np.random.Generator, count: int, longer: int) -> Variation | None:
    """The last `count` tokens have come with one follower, and the last `longer` with another: the two keys."""
    pool, gap = vocabulary.ordinary, min(_GAP // 2, vocabulary.adapter.n_ctx // 16 + 1)
    longer = min(longer, (vocabulary.adapter.n_ctx - 3 - 3 * gap) // 3, len(pool) - 2 - 3 * gap)
    if longer <= count:
        return None
    fresh = rng.choice(pool, longer + 2 + 3 * gap, replace=False).tolist()
    stretch, tokens, keys = [fresh.pop() for _ in range(longer)], [vocabulary.first_token], {}
    for size in (*rng.permutation([count, longer]).tolist(), None):
        tokens += [*(fresh.pop() for _ in range(rng.integers(1, gap + 1))), *stretch[-(size or longer) :]]
        keys[size] = len(tokens)
        tokens += [fresh.pop()] if size else []
    return Variation(tokens, [len(tokens) - 1] * 2, [keys[count], keys[longer]])


def loosely(vocabulary: Vocabulary, rng: np.random.Generator, twins: WordPairs) -> tuple[Variation, Variation] | None:
    """Words and then the same words, and the same with their twins in the second copy. None if two do not fit.

    A word's query is its last token, and its key the first token after it.
    """
    drawn = [twins[index] for index in rng.choice(len(twins), min(WORDS, len(twins)), replace=False)]
    gap = min(_GAP, vocabulary.adapter.n_ctx // 8 + 1)
    room = vocabulary.adapter.n_ctx - 1 - 2 * gap
    drawn = drawn[: sum(size <= room for size in accumulate(len(a) + max(len(a), len(b)) for a, b in drawn))]
    spare = np.setdiff1d(vocabulary.ordinary, [token for pair in drawn for word in pair for token in word])
    if len(drawn) < 2:
        return None
    before, between = rng.integers([0, 1], gap + 1).tolist()
    filler = rng.choice(spare, min(len(spare), before + between), replace=False).tolist()
    opening, skipped = [vocabulary.first_token, *filler[between:]], min(2, len(drawn) // 4)
    keys = list(accumulate((len(word) for word, _ in drawn), initial=len(opening)))[1:]
    opening += [*(token for word, _ in drawn for token in word), *filler[:between]]

    def repeated(side: int) -> Variation:
        queries = list(accumulate((len(pair[side]) for pair in drawn), initial=len(opening) - 1))[1:]
        return Variation(opening + [one for pair in drawn for one in pair[side]], queries[skipped:], keys[skipped:])

    return repeated(0), repeated(1)


def disagreeing(vocabulary: Vocabulary, rng: np.random.Generator) -> Variation | None:
    """A stretch of tokens comes four times, followed by X, Y, Y and Z, and then again. The keys are those four."""
    room, pool = vocabulary.adapter.n_ctx - 5, vocabulary.ordinary
    gap = min(_GAP, (len(pool) - 3 - CONTEXT) // 5, room // 15)
    size = min(CONTEXT, room // 5 - gap)
    if gap < 1 or size < 1:
        return None
    x, y, z, *fresh = rng.choice(pool, 3 + size + 5 * gap, replace=False).tolist()
    stretch, tokens, keys = [fresh.pop() for _ in range(size)], [vocabulary.first_token], []
    for follower in (x, y, y, z, z):
        tokens += [*(fresh.pop() for _ in range(rng.integers(1, gap + 1))), *stretch, follower]
        keys.append(len(tokens) - 1)
    return Variation(tokens[:-1], [len(tokens) - 2] * 4, keys[:4])
