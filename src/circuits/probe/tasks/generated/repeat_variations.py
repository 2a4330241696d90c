"""Sequences of random tokens whose repeat is partial, inexact or ambiguous, to tell induction heads apart.

An induction head matches the latest tokens with an earlier occurrence of them, and attends to the *follower*: the token
that came next there. Each function here builds sequences that put one question to such a head:

- `partial_matches`: how many tokens must match?
- `draw_competing_matches`: does it drop a short match when there is a longer one?
- `draw_loose_match`: does it match a word with a variant of it, such as " cat" with " Cat"?
- `draw_conflicting_followers`: when equal matches have different followers, which does it pick?

Fillers of random tokens and random length separate the occurrences, so that no fixed offset finds them. Tokens are
drawn from the model's `ordinary_ids`: those that are not special, banned or untrained. The `vocabulary` also supplies
the BOS token (`first_token`) and the greatest length of a sequence (`context`).
"""

from dataclasses import dataclass

import numpy as np

from circuits.probe.model.anatomy.vocabulary import Vocabulary
from circuits.probe.tasks.generated.case_variants import MIN_PAIRS, Word, WordPairs
from circuits.probe.tasks.generated.repeated_sequences import RepeatedSequences, count_unscored

_MAX_WORDS = 16  # Words in each copy of a loose match.
_MAX_PHRASE = 8  # Tokens in the phrase that has conflicting followers.
_MAX_FILLER = 6  # Filler tokens before an occurrence.


@dataclass(frozen=True)
class Variation:
    """A sequence, and the cells of its attention pattern to read: from position `queries[i]` to position `keys[i]`."""

    tokens: list[int]
    queries: list[int]
    keys: list[int]


def partial_matches(probes: RepeatedSequences, match_length: int) -> list[Variation]:
    """Replace the first copy of each repeated segment by other tokens, except for its last `match_length`.

    `probes` are sequences of the form BOS, filler, segment, filler, segment. In `probes.unrepeated`, the whole first
    copy is replaced. The query is the last token of the second copy, and the key is the first copy's follower.
    """
    variations = []
    for row, length in enumerate(probes.lengths.tolist()):
        follower = int(probes.first_start[row]) + probes.segment_length
        matching = slice(follower - match_length, follower)
        tokens = probes.unrepeated[row, :length].tolist()
        tokens[matching] = probes.tokens[row, matching].tolist()
        variations.append(Variation(tokens, queries=[length - 1], keys=[follower]))
    return variations


def draw_competing_matches(
    vocabulary: Vocabulary, rng: np.random.Generator, short_length: int, long_length: int
) -> Variation | None:
    """Draw a sequence whose ending has occurred twice before: a short part with one follower, a long part with another.

        BOS, filler, D, X, filler, A B C D, Y, filler, A B C D

    The two earlier occurrences come in random order. The query is the last token, and the keys are X and Y.
    The long match shrinks to fit the model. Returns None if it is then not longer than the short one.
    """
    pool = vocabulary.ordinary_ids
    n_ctx = vocabulary.context
    max_filler = min(_MAX_FILLER // 2, n_ctx // 16 + 1)
    # The context must hold BOS, two followers, three fillers and three occurrences of at most `long_length` tokens.
    # The pool must supply distinct tokens for the followers, the fillers and one occurrence.
    long_length = min(long_length, (n_ctx - 3 - 3 * max_filler) // 3, len(pool) - 2 - 3 * max_filler)
    if long_length <= short_length:
        return None

    unused = rng.choice(pool, long_length + 2 + 3 * max_filler, replace=False).tolist()
    phrase = _take(unused, long_length)
    tokens = [vocabulary.first_token]
    follower_positions = {}
    for match_length in rng.permutation([short_length, long_length]).tolist():
        tokens += _take_filler(unused, rng, max_filler) + phrase[-match_length:]
        follower_positions[match_length] = len(tokens)
        tokens.append(unused.pop())
    tokens += _take_filler(unused, rng, max_filler) + phrase

    query = len(tokens) - 1
    keys = [follower_positions[short_length], follower_positions[long_length]]
    return Variation(tokens, queries=[query, query], keys=keys)


def draw_loose_match(
    vocabulary: Vocabulary, rng: np.random.Generator, word_pairs: WordPairs
) -> tuple[Variation, Variation] | None:
    """Draw an exact repeat of some words, and the same sequence with their variants as the second copy.

        BOS, filler, cat dog sun, filler, cat dog sun
        BOS, filler, cat dog sun, filler, Cat Dog Sun

    A word may be several tokens. Its query is its last token in the second copy, and its key is its follower in the
    first. Returns None if fewer than two words fit.
    """
    n_ctx = vocabulary.context
    max_filler = min(_MAX_FILLER, n_ctx // 8 + 1)
    indices = rng.choice(len(word_pairs), min(_MAX_WORDS, len(word_pairs)), replace=False)
    pairs = _pairs_that_fit([word_pairs[index] for index in indices], room=n_ctx - 1 - 2 * max_filler)
    if len(pairs) < MIN_PAIRS:
        return None
    words = [word for word, _ in pairs]
    variants = [variant for _, variant in pairs]

    unused = np.setdiff1d(vocabulary.ordinary_ids, [token for word in words + variants for token in word])
    n_before, n_between = rng.integers([0, 1], max_filler + 1).tolist()
    filler = rng.choice(unused, min(len(unused), n_before + n_between), replace=False).tolist()

    prefix = [vocabulary.first_token, *filler[n_between:]]
    keys = []
    for word in words:
        prefix += word
        keys.append(len(prefix))
    prefix += filler[:n_between]
    n_unscored = count_unscored(len(pairs))  # Up to two words are not read: a model needs them to notice the repeat.

    def with_second_copy(second_copy: list[Word]) -> Variation:
        tokens = list(prefix)
        queries = []
        for word in second_copy:
            tokens += word
            queries.append(len(tokens) - 1)
        return Variation(tokens, queries=queries[n_unscored:], keys=keys[n_unscored:])

    return with_second_copy(words), with_second_copy(variants)


def draw_conflicting_followers(vocabulary: Vocabulary, rng: np.random.Generator) -> Variation | None:
    """Draw a sequence in which one phrase is followed by X, Y, Y and Z, and then comes a fifth time.

    X is the first follower, Y the most frequent and Z the nearest. The query is the last token, and the keys are the
    four followers in order. Returns None if the model's context or vocabulary is too small.
    """
    pool = vocabulary.ordinary_ids
    room = vocabulary.context - 5  # For five fillers and five phrases, after 1 for BOS and 4 for followers.
    max_filler = min(_MAX_FILLER, (len(pool) - 3 - _MAX_PHRASE) // 5, room // 15)
    phrase_length = min(_MAX_PHRASE, room // 5 - max_filler)
    if max_filler < 1 or phrase_length < 1:
        return None

    x, y, z, *unused = rng.choice(pool, 3 + phrase_length + 5 * max_filler, replace=False).tolist()
    phrase = _take(unused, phrase_length)
    tokens = [vocabulary.first_token]
    keys = []
    for follower in (x, y, y, z):
        tokens += _take_filler(unused, rng, max_filler) + phrase
        keys.append(len(tokens))
        tokens.append(follower)
    tokens += _take_filler(unused, rng, max_filler) + phrase
    return Variation(tokens, queries=[len(tokens) - 1] * len(keys), keys=keys)


def _pairs_that_fit(pairs: WordPairs, room: int) -> WordPairs:
    """Return as many of the first pairs as fit in `room` tokens, whichever form the second copy takes."""
    fitting = []
    for word, variant in pairs:
        room -= len(word) + max(len(word), len(variant))
        if room < 0:
            break
        fitting.append((word, variant))
    return fitting


def _take(unused: list[int], count: int) -> list[int]:
    """Remove `count` tokens from `unused` and return them, so that no token serves twice."""
    return [unused.pop() for _ in range(count)]


def _take_filler(unused: list[int], rng: np.random.Generator, max_length: int) -> list[int]:
    return _take(unused, int(rng.integers(1, max_length + 1)))
