"""Gives each row of a template that has no corrupt prompt a partner, whose values make that prompt.

A partner has another answer, and values that take as many tokens in each slot, so that both prompts have the same
spans. It is drawn at random among the rows that qualify.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np

from circuits.probe.tasks.files.pair_parsing import BadRow
from circuits.probe.tasks.files.templates import FilledPair
from circuits.probe.tasks.text.example import Example

_MOST_TRIES = 50  # For each row. One is usually enough, and the bound keeps a large file from taking quadratic time.


def with_partners(
    examples: Sequence[Example], rows: Mapping[int, FilledPair], encode: Callable[[FilledPair], Example], seed: int
) -> tuple[list[Example], dict[int, BadRow]]:
    """Return the examples with their corrupt prompts, and the fault of each row that has no partner.

    `rows` has each example's text by its number, and `encode` tokenises such a row.
    """
    paired = []
    bad_rows = {}
    for example, candidates in _candidates(examples, np.random.default_rng(seed)):
        row = rows[example.number]
        for partner in candidates:
            values = rows[partner.number].values
            text, _ = row.template.fill(values)
            try:
                corrupt = encode(replace(row, clean=text, corrupt=text, values=values))
            except BadRow:
                continue
            lines_up = len(corrupt.clean) == len(example.clean) and corrupt.named_spans == example.named_spans
            if lines_up and corrupt.clean != example.clean:
                paired.append(replace(example, corrupt=corrupt.clean))
                break
        else:
            reason = "no other row has as many tokens in each slot, and another answer"
            counts = ", ".join(f"{len(positions)} in {slot}" for slot, positions in example.named_spans.items())
            bad_rows[example.number] = BadRow(f"it cannot be paired: {reason} (it has {counts})", kind=reason)
    return sorted(paired, key=lambda example: example.number), bad_rows


def _candidates(examples: Sequence[Example], rng: np.random.Generator) -> Iterator[tuple[Example, list[Example]]]:
    """Yield each example with some others, in random order, whose slots are as long and whose answers differ."""
    by_lengths = defaultdict(list)
    for example in examples:
        by_lengths[frozenset((slot, len(span)) for slot, span in example.named_spans.items())].append(example)
    for alike in by_lengths.values():
        alike.sort(key=lambda example: example.as_new_word.right)
        start = 0
        for _, group in groupby(alike, key=lambda example: example.as_new_word.right):
            same_answer = list(group)
            start += len(same_answer)
            n_others = len(alike) - len(same_answer)  # They follow this group, if the list is read as a ring.
            for example in same_answer:
                drawn = rng.choice(n_others, min(n_others, _MOST_TRIES), replace=False)
                yield example, [alike[(start + index) % len(alike)] for index in drawn]
