"""What kind of induction head each one is: how much must repeat, how exactly, and which occurrence it follows."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float

from circuits import progress
from circuits.errors import require_count, require_seed
from circuits.probe.attention.patterns import record_patterns
from circuits.probe.induction.confirm import make_verdict
from circuits.probe.induction.role_tracing import ABOVE_NULL, FAINTEST
from circuits.probe.induction.studied_heads import StudiedHeads
from circuits.probe.model.anatomy.vocabulary import Vocabulary
from circuits.probe.model.loading.any_model import ModelLike
from circuits.probe.model.running.access import open_model
from circuits.probe.nodes import Head, HeadLike
from circuits.probe.stats import Estimate, as_columns, estimate, proportion
from circuits.probe.tasks.files import word_pairs
from circuits.probe.tasks.generated import case_variants, repeat_variations
from circuits.probe.tasks.generated.repeat_variations import Variation
from circuits.probe.tasks.generated.repeated_sequences import draw_repeated, random_generator
from circuits.provenance import records_options
from circuits.results import Result, null_to_nan

Row = dict[str, Any]
LENGTHS, SEGMENT, SEQUENCES = (1, 2, 4, 8, 16), 24, 32
LOOSE = {"case": "loose", "space": "loose_space", "pairs": "loose_pairs"}
OCCURRENCES = ("first", "frequent", "nearest")
_CLEAR, _LEAD, _AT_ONCE = 0.03, 0.02, 32
_IGNORED = 0.01  # A match that keeps less, beside a longer one, is only what a head falls back on.
_UNMEASURED = Estimate(np.nan, np.nan, np.nan)


@dataclass(frozen=True, eq=False, repr=False)
class Profiles(Result):
    """A row for each head. What could not be measured is None, or in a column of numbers NaN."""

    heads: tuple[Row, ...]
    notes: tuple[str, ...]
    provenance: dict[str, Any]
    _ALWAYS = ("head", "induction", "match_length", *LOOSE.values(), "prefers")

    @classmethod
    def _restored(cls, content: dict[str, Any]) -> dict[str, Any]:
        return {"heads": null_to_nan(content["heads"], ("match_length", "prefers"))}

    def _rows(self) -> list[Row]:
        return [
            {key: value for key, value in row.items() if key != "curve"}
            | {f"attention_at_{point['length']}": point["attention"] for point in row["curve"]}
            for row in self.heads
        ]

    def _summary(self) -> str:
        lines = [f"Profiles of {len(self.heads)} head{'s' * (len(self.heads) != 1)} of {self.provenance['model']}"]
        if self.heads:
            table = self.to_frame()[list(self._ALWAYS)].astype({"match_length": "Int64"}).dropna(axis=1, how="all")
            lines.append(table.round(2).astype(object).fillna("-").to_string(index=False, max_rows=40))
        return "\n".join([*lines, *self.notes])


@records_options
def profile_heads(
    model: ModelLike,
    heads: HeadLike | Iterable[HeadLike] | None = None,
    *,
    pairs: word_pairs.Pairs | None = None,
    seed: int = 0,
    n_sequences: int = SEQUENCES,
) -> Profiles:
    """Of the verdict's induction heads, unless `heads` are given. All is attention, on random tokens or words.

    `match_length` is the fewest repeated tokens at which a head has half of its attention on a full repeat, and
    which it does not drop altogether for a longer match. `loose` is
    the share that it keeps when the second copy is in another letter case, `loose_space` when that lacks its opening
    spaces, and `loose_pairs` when it is the second words of your own `pairs`: a list, a dict or a file of two columns.
    `prefers` is the `first`, the `nearest` or the most `frequent` of followers that disagree.
    """
    seed, count = require_seed(seed), require_count("the number of sequences", n_sequences, 4, 10_000)
    given = None if pairs is None else word_pairs.read(pairs)
    with open_model(model) as adapter:
        vocabulary, chosen = Vocabulary(adapter), None if heads is None else adapter.parse_heads(heads)
        words = {
            "pairs": [] if given is None else case_variants.encode_user_pairs(vocabulary, given),
            **case_variants.pairs_in_vocabulary(vocabulary),
        }
        subjects = StudiedHeads.of(make_verdict(vocabulary, seed)) if chosen is None else None
        chosen = chosen or tuple(node for node in subjects.nodes if isinstance(node, Head))  # type: ignore[union-attr]
        probes = draw_repeated(vocabulary, random_generator(seed, "profile"), count, SEGMENT)
        lengths = [length for length in LENGTHS if length <= probes.segment_length]
        sets: dict[Any, Sequence[Variation | None]] = {
            length: repeat_variations.partial_matches(probes, length) for length in (0, *lengths, probes.segment_length)
        }
        for index, name in enumerate(LOOSE, 1):
            rng = random_generator(seed, "profile", index)
            both = list(
                filter(
                    None, (repeat_variations.draw_loose_match(vocabulary, rng, words[name]) for _ in range(count // 2))
                )
            )
            sets["exact", name], sets[name] = [one[0] for one in both], [one[1] for one in both]
        rng = random_generator(seed, "profile", len(LOOSE) + 1)
        sets["disagreeing"] = [repeat_variations.draw_conflicting_followers(vocabulary, rng) for _ in range(count)]
        rng = random_generator(seed, "profile", len(LOOSE) + 2)
        for length in lengths:
            sets["contested", length] = [
                repeat_variations.draw_competing_matches(vocabulary, rng, length, LENGTHS[-1])
                for _ in range(count // 2)
            ]

        found = {}
        with progress.step("Profiling heads", sum(map(len, sets.values()))) as advance:
            for key, own in sets.items() if chosen else ():
                each = key == "disagreeing" or key in [("contested", length) for length in lengths]
                found[key] = _attention(vocabulary, chosen, list(filter(None, own)), each)
                advance(len(own))
        rows = tuple(
            _row(head, {key: own[index] for key, own in found.items()}, lengths, probes.segment_length)
            for index, head in enumerate(chosen)
        )
        provenance = adapter.provenance(
            seed=seed,
            first_token=vocabulary.describe_first(vocabulary.first_token),
            **probes.settings(),
            verdict=subjects and subjects.verdict,
            word_pairs={name: len(own) for name, own in words.items()},
        )
    return Profiles(rows, (*(subjects.notes if subjects else ()), *_notes(vocabulary, rows, words)), provenance)


def _attention(
    vocabulary: Vocabulary, heads: tuple[Head, ...], probes: list[Variation], each: bool
) -> Float[np.ndarray, "head sequence *key"]:
    """To `each` of a sequence's keys, or their mean."""
    found: list[list[np.ndarray]] = [[] for _ in heads]
    for start in range(0, len(probes), _AT_ONCE):
        some = probes[start : start + _AT_ONCE]
        patterns = record_patterns(vocabulary, heads, *(one.tokens for one in some)).per_example
        for own, head in zip(found, heads, strict=True):
            cells = (pattern[one.queries, one.keys] for pattern, one in zip(patterns[str(head)], some, strict=True))
            own += (one if each else one.mean() for one in cells)
    return np.array(found, float)


def _row(head: Head, found: dict[Any, Float[np.ndarray, "sequence *key"]], lengths: list[int], segment: int) -> Row:
    full = found[segment]
    matches = _above(full, found[0])
    contests = {length: found["contested", length] for length in lengths}
    kept = {length: estimate(own[:, 0], own.sum(1)) if len(own) else _UNMEASURED for length, own in contests.items()}
    enough = (one for one in lengths if found[one].mean() >= full.mean() / 2 and not kept[one].value < _IGNORED)
    row: Row = {"head": str(head), **as_columns("induction", proportion(full))}
    row["match_length"] = next(enough, None) if matches else None
    row["curve"] = [
        {"length": length, **as_columns("attention", proportion(found[length])), "contested": kept[length].value}
        for length in lengths
    ]
    for name, column in LOOSE.items():
        exact = found["exact", name]
        measured = matches and len(exact) and exact.mean() >= full.mean() / 4
        row |= as_columns(column, estimate(found[name], per=exact) if measured else _UNMEASURED)

    keys = found["disagreeing"]
    shares = dict(zip(OCCURRENCES, (keys[:, 0], keys[:, 1:3].sum(1), keys[:, 3]), strict=True)) if len(keys) else {}
    row["prefers"] = None
    if matches and shares and keys.sum(1).mean() >= full.mean() / 4:
        best = max(shares, key=lambda name: shares[name].mean())
        leads = all(
            estimate(shares[best] - shares[name], per=keys.sum(1)).low > _LEAD for name in shares if name != best
        )
        row["prefers"] = best if leads else None
    for name in OCCURRENCES:
        row |= as_columns(name, proportion(shares[name]) if shares else _UNMEASURED)
    row["matches"] = matches
    return row


def _above(full: Float[np.ndarray, "sequence"], null: Float[np.ndarray, "sequence"]) -> bool:
    """Faintly on every sequence, or clearly on some, as a head that has only a part of the vocabulary does."""
    gain = estimate(full - ABOVE_NULL * null)
    return gain.low > FAINTEST or gain.value > _CLEAR


def _notes(vocabulary: Vocabulary, rows: tuple[Row, ...], words: dict[str, case_variants.WordPairs]) -> list[str]:
    notes = []
    if idle := [row["head"] for row in rows if not row["matches"]]:
        notes.append(f"No induction pattern, and so no profile: {', '.join(idle)}.")
    if vocabulary.tokenizer is None:
        notes.append("Without a tokenizer, letter case and spaces cannot be varied.")
    elif few := [name for name in ("case", "space") if len(words[name]) < case_variants.MIN_PAIRS]:
        notes.append(f"The vocabulary has too few words that differ only in {' or only in '.join(few)}.")
    return notes
