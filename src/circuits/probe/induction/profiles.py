"""Profile induction heads: how long a match each one needs, how exact, and which earlier occurrence it follows.

An induction head matches the latest tokens with an earlier occurrence of them, and attends to the *follower*: the token
that came next there. Every number here is that attention, on sequences of random tokens made for one question:

- **Partial** matches. Only the last 1, 2, 4, 8 or 16 tokens have come before, or all 24. A match of none gives the
  *null*: the attention that the position gets anyway.
- **Competing** matches. A short match and a long one have different followers. If the short one then gets
  almost no attention, it is only a *fallback*, which the head uses when it finds nothing longer.
- **Loose** matches. The second copy has *variants* of the words: capitalised, without their leading space, or as the
  user pairs them. It is compared with an **exact** repeat of the same words.
- **Conflicting** followers. One phrase has been followed by X, Y, Y and Z: the first, the frequent and the nearest.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from circuits import progress
from circuits.errors import require_count, require_seed
from circuits.probe.attention.patterns import record_patterns
from circuits.probe.engine.known_tokens import probe_vocabulary
from circuits.probe.induction.candidates import FAINT_MARGIN, FAINT_RATIO
from circuits.probe.induction.confirm import make_verdict
from circuits.probe.induction.studied_heads import StudiedHeads
from circuits.probe.model.anatomy.vocabulary import Vocabulary
from circuits.probe.model.loading.any_model import ModelLike
from circuits.probe.model.running.open_model import open_model
from circuits.probe.nodes import Head, HeadLike
from circuits.probe.stats import Estimate, as_columns, estimate, proportion
from circuits.probe.tasks.files import word_pairs
from circuits.probe.tasks.generated import case_variants, repeat_variations
from circuits.probe.tasks.generated.case_variants import WordPairs
from circuits.probe.tasks.generated.repeat_variations import Variation
from circuits.probe.tasks.generated.repeated_sequences import RepeatedSequences, draw_repeated, random_generator
from circuits.provenance import records_options
from circuits.results import Result, null_to_nan

Row = dict[str, Any]

SEQUENCES = 32  # For each partial match and for conflicting followers. The other questions get half as many.
# The result's column for each kind of variant.
LOOSE_COLUMNS = {
    "case": "loose",
    "space": "loose_space",
    "pairs": "loose_pairs",
}
OCCURRENCES = ("first", "frequent", "nearest")  # The followers that a head can prefer.

_MATCH_LENGTHS = (1, 2, 4, 8, 16)  # Tokens in a partial match.
_FULL_LENGTH = 24  # Tokens in a full repeat, if the model has room for them.
_BATCH_SIZE = 32  # Sequences whose attention patterns are held in memory at once.
_CLEAR_EXCESS = 0.03  # Mean attention above the null that shows the induction pattern, whatever its interval.
_MIN_LEAD = 0.02  # Share of the attention to all followers by which the preferred one must lead each other one.
_FALLBACK_SHARE = 0.01  # Of the attention to two competing matches. A short match that gets less is a fallback.
_UNMEASURED = Estimate(np.nan, np.nan, np.nan)


class _Condition(NamedTuple):
    """The name of one set of sequences."""

    question: str  # "partial", "competing", "exact", "loose" or "conflicting".
    setting: int | str | None = None  # The length of the match, or the kind of variant.


# One head's attention in each condition. Competing and conflicting followers have an axis for the follower.
_AttentionByCondition = dict[_Condition, Float[np.ndarray, "sequence *follower"]]


@dataclass(frozen=True, eq=False, repr=False)
class Profiles(Result):
    """What each head matches. `heads` has a row for each, whose columns `profile_heads` describes.

    What could not be measured is None, or NaN in a column of numbers.
    """

    heads: tuple[Row, ...]
    notes: tuple[str, ...]
    provenance: dict[str, Any]
    _COLUMNS_IF_EMPTY = ("head", "induction", "match_length", *LOOSE_COLUMNS.values(), "prefers")

    @classmethod
    def _fields_from_json(cls, content: dict[str, Any]) -> dict[str, Any]:
        return {"heads": null_to_nan(content["heads"], ("match_length", "prefers"))}

    def _rows(self) -> list[Row]:
        """Spread each head's `curve` over a column for each length."""
        rows = []
        for profile in self.heads:
            row = {key: value for key, value in profile.items() if key != "curve"}
            for point in profile["curve"]:
                row[f"attention_at_{point['length']}"] = point["attention"]
            rows.append(row)
        return rows

    def _summary(self) -> str:
        noun = "head" if len(self.heads) == 1 else "heads"
        lines = [f"Profiles of {len(self.heads)} {noun} of {self.provenance['model']}"]
        if self.heads:
            table = (
                self.to_frame()[list(self._COLUMNS_IF_EMPTY)]
                .astype({"match_length": "Int64"})
                .dropna(axis=1, how="all")
            )
            lines.append(table.round(2).astype(object).fillna("-").to_string(index=False, max_rows=40))
        return "\n".join([*lines, *self.notes])


@records_options
def profile_heads(
    model: ModelLike,
    heads: HeadLike | Iterable[HeadLike] | None = None,
    *,
    pairs: word_pairs.WordPairsLike | None = None,
    seed: int = 0,
    n_sequences: int = SEQUENCES,
) -> Profiles:
    """Measure how long and how exact a match each induction head needs, and which occurrence it follows.

    Args:
        model: A name, a folder, or a loaded model.
        heads: The heads to profile. By default, the induction heads that `confirm` names.
        pairs: Words that a head might take for the same, such as translations: a list of pairs, a dict, a DataFrame or
            a file of two columns. An integer is a token id, and a list of them a word of several tokens.
        seed: The seed of the random sequences.
        n_sequences: The number of sequences for each measurement, at least 4. Some use half as many.

    Returns:
        `Profiles`, whose `heads` has a row for each head. `induction` is its attention to the right token on a full
        repeat, and `curve` has it for shorter matches. `match_length` is the fewest tokens that give half of
        `induction`, and that the head does not drop altogether for a longer match. `loose` is the share of its
        attention that it keeps when the second copy is in another letter case, `loose_space` when that lacks its
        leading spaces, and `loose_pairs` when it is the second words of `pairs`. When earlier occurrences have
        different followers, `prefers` is the "first", the most "frequent" or the "nearest" one.

    Caveats:
        All of this is attention on random tokens or words, and not an effect on the output. A head that cannot tell
        the occurrences apart prefers the "frequent" follower, which occurs twice. Without a tokenizer, `loose` and
        `loose_space` are NaN.

    Example:
        >>> import circuits
        >>> model = circuits.handbuilt.planted("order_2").model  # Its induction head matches two tokens.
        >>> circuits.profile_heads(model, "L1H0").heads[0]["match_length"]
        2
    """
    seed = require_seed(seed)
    n_sequences = require_count("the number of sequences", n_sequences, 4, 10_000)
    user_pairs = None if pairs is None else word_pairs.read(pairs)
    with open_model(model) as adapter:
        vocabulary = probe_vocabulary(adapter)
        profiled_heads = None if heads is None else adapter.parse_heads(heads)
        variants = {
            "pairs": [] if user_pairs is None else case_variants.encode_user_pairs(vocabulary, user_pairs),
            **case_variants.pairs_in_vocabulary(vocabulary),
        }
        verdict = None
        verdict_notes: tuple[str, ...] = ()
        if profiled_heads is None:
            studied = StudiedHeads.from_verdict(make_verdict(vocabulary, seed))
            profiled_heads = tuple(node for node in studied.nodes if isinstance(node, Head))
            verdict = studied.verdict
            verdict_notes = studied.notes

        probes = draw_repeated(vocabulary, random_generator(seed, "profile"), n_sequences, _FULL_LENGTH)
        lengths = [length for length in _MATCH_LENGTHS if length <= probes.segment_length]
        conditions = _draw_conditions(vocabulary, seed, probes, lengths, variants)
        attention = _measure_conditions(vocabulary, profiled_heads, conditions)
        rows = tuple(_profile(head, attention[head], lengths, probes.segment_length) for head in profiled_heads)
        provenance = adapter.provenance(
            seed=seed,
            first_token=vocabulary.describe_token(vocabulary.first_token),
            **probes.settings(),
            **vocabulary.settings,
            verdict=verdict,
            word_pairs={kind: len(pairs_of_kind) for kind, pairs_of_kind in variants.items()},
        )
    return Profiles(rows, (*vocabulary.notes, *verdict_notes, *_notes(vocabulary, rows, variants)), provenance)


def _draw_conditions(
    vocabulary: Vocabulary, seed: int, probes: RepeatedSequences, lengths: list[int], variants: dict[str, WordPairs]
) -> dict[_Condition, list[Variation]]:
    """Draw the sequences of every condition. One that does not fit the model, or has no words, gets none."""
    count = len(probes.tokens)
    conditions = {}
    for length in (0, *lengths, probes.segment_length):
        conditions[_Condition("partial", length)] = repeat_variations.partial_matches(probes, length)

    for substream, kind in enumerate(LOOSE_COLUMNS, start=1):
        rng = random_generator(seed, "profile", substream)
        draws = [repeat_variations.draw_loose_match(vocabulary, rng, variants[kind]) for _ in range(count // 2)]
        exact_and_loose = [draw for draw in draws if draw is not None]
        conditions[_Condition("exact", kind)] = [exact for exact, _ in exact_and_loose]
        conditions[_Condition("loose", kind)] = [loose for _, loose in exact_and_loose]

    rng = random_generator(seed, "profile", len(LOOSE_COLUMNS) + 1)
    conflicting = [repeat_variations.draw_conflicting_followers(vocabulary, rng) for _ in range(count)]
    conditions[_Condition("conflicting")] = [draw for draw in conflicting if draw is not None]

    rng = random_generator(seed, "profile", len(LOOSE_COLUMNS) + 2)
    longest = _MATCH_LENGTHS[-1]
    for length in lengths:
        competing = [
            repeat_variations.draw_competing_matches(vocabulary, rng, length, longest) for _ in range(count // 2)
        ]
        conditions[_Condition("competing", length)] = [draw for draw in competing if draw is not None]
    return conditions


def _measure_conditions(
    vocabulary: Vocabulary, heads: tuple[Head, ...], conditions: dict[_Condition, list[Variation]]
) -> dict[Head, _AttentionByCondition]:
    """Run every condition's sequences, and read each head's attention to the followers."""
    attention: dict[Head, _AttentionByCondition] = {head: {} for head in heads}
    if not heads:
        return attention
    with progress.step("Profiling heads", sum(map(len, conditions.values()))) as advance:
        for condition, variations in conditions.items():
            for head, per_sequence in _read_attention(vocabulary, heads, variations).items():
                if condition.question in ("competing", "conflicting"):
                    attention[head][condition] = np.array(per_sequence, float)
                else:
                    attention[head][condition] = np.array([cells.mean() for cells in per_sequence], float)
            advance(len(variations))
    return attention


def _read_attention(
    vocabulary: Vocabulary, heads: tuple[Head, ...], variations: list[Variation]
) -> dict[Head, list[Float[np.ndarray, "follower"]]]:
    """Return, for each head and sequence, the attention from `variation.queries[i]` to `variation.keys[i]`."""
    attention: dict[Head, list[np.ndarray]] = {head: [] for head in heads}
    for start in range(0, len(variations), _BATCH_SIZE):
        batch = variations[start : start + _BATCH_SIZE]
        patterns = record_patterns(vocabulary, heads, *(variation.tokens for variation in batch)).per_example
        for head in attention:
            for pattern, variation in zip(patterns[str(head)], batch, strict=True):
                attention[head].append(pattern[variation.queries, variation.keys])
    return attention


def _profile(head: Head, attention: _AttentionByCondition, lengths: list[int], full_length: int) -> Row:
    """Turn one head's attention into its row of the result."""
    full_repeat = attention[_Condition("partial", full_length)]
    has_pattern = _has_induction_pattern(full_repeat, null=attention[_Condition("partial", 0)])

    def is_measurable(total_attention: Float[np.ndarray, "sequence"]) -> bool:
        """A share of this attention means something only if it is at least a quarter of that on a full repeat."""
        return has_pattern and len(total_attention) > 0 and total_attention.mean() >= full_repeat.mean() / 4

    # `as_columns` writes a mean under its name, and the ends of its 95% interval under "<name>_low" and "<name>_high".
    row: Row = {"head": str(head), **as_columns("induction", proportion(full_repeat))}
    row["match_length"] = _match_length(attention, lengths, full_repeat) if has_pattern else None
    row["curve"] = [
        {
            "length": length,
            **as_columns("attention", proportion(attention[_Condition("partial", length)])),
            "contested": _share_beside_longer_match(attention, length),  # When a longer match competes.
        }
        for length in lengths
    ]

    for kind, column in LOOSE_COLUMNS.items():
        exact = attention[_Condition("exact", kind)]
        loose = attention[_Condition("loose", kind)]
        row |= as_columns(column, estimate(loose, denominators=exact) if is_measurable(exact) else _UNMEASURED)

    row["prefers"] = None
    conflicting = attention[_Condition("conflicting")]  # To X, Y, Y and Z.
    if len(conflicting):
        by_follower = {"first": conflicting[:, 0], "frequent": conflicting[:, 1:3].sum(1), "nearest": conflicting[:, 3]}
        if is_measurable(conflicting.sum(1)):
            row["prefers"] = _preferred_follower(by_follower, total=conflicting.sum(1))
        for name in OCCURRENCES:
            row |= as_columns(name, proportion(by_follower[name]))
    else:
        for name in OCCURRENCES:
            row |= as_columns(name, _UNMEASURED)

    row["matches"] = has_pattern
    return row


def _has_induction_pattern(full_repeat: Float[np.ndarray, "sequence"], null: Float[np.ndarray, "sequence"]) -> bool:
    """Return whether attention exceeds the null faintly at the low end of its interval, or clearly on average.

    The second test admits a head that serves only a part of the vocabulary, and so has a wide interval.
    """
    excess = estimate(full_repeat - FAINT_RATIO * null)
    return excess.low > FAINT_MARGIN or excess.value > _CLEAR_EXCESS


def _match_length(
    attention: _AttentionByCondition, lengths: list[int], full_repeat: Float[np.ndarray, "sequence"]
) -> int | None:
    """Return the shortest match that gets half the attention of a full repeat, and is not a mere fallback."""
    for length in lengths:
        is_fallback = _share_beside_longer_match(attention, length) < _FALLBACK_SHARE  # False if that is NaN.
        if attention[_Condition("partial", length)].mean() >= full_repeat.mean() / 2 and not is_fallback:
            return length
    return None


def _share_beside_longer_match(attention: _AttentionByCondition, length: int) -> float:
    """Return the short match's share of the attention to both competing matches, or NaN if no longer one fits."""
    short_and_long = attention[_Condition("competing", length)]
    if not len(short_and_long):
        return np.nan
    return estimate(short_and_long[:, 0], denominators=short_and_long.sum(1)).value


def _preferred_follower(
    by_follower: dict[str, Float[np.ndarray, "sequence"]], total: Float[np.ndarray, "sequence"]
) -> str | None:
    """Return the follower that gets the most attention, if it clearly leads both others."""
    best = max(by_follower, key=lambda name: by_follower[name].mean())
    leads = [
        estimate(by_follower[best] - by_follower[name], denominators=total) for name in by_follower if name != best
    ]
    return best if all(lead.low > _MIN_LEAD for lead in leads) else None


def _notes(vocabulary: Vocabulary, rows: tuple[Row, ...], variants: dict[str, WordPairs]) -> list[str]:
    """Say which measurements are missing, and why."""
    notes = []
    if without_pattern := [row["head"] for row in rows if not row["matches"]]:
        notes.append(f"No induction pattern, and so no profile: {', '.join(without_pattern)}.")
    if vocabulary.tokenizer is None:
        notes.append("Without a tokenizer, letter case and spaces cannot be varied.")
    elif scarce_kinds := [kind for kind in ("case", "space") if len(variants[kind]) < case_variants.MIN_PAIRS]:
        notes.append(f"The vocabulary has too few words that differ only in {' or only in '.join(scarce_kinds)}.")
    return notes
