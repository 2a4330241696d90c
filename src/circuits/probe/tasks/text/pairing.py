"""Gives each row of a template that has no corrupt prompt a partner, whose values make that prompt.

A partner has another answer, and values that take as many tokens in each slot of the row's template, so that both
prompts have the same spans. It is drawn at random among the rows that qualify.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from circuits.errors import require
from circuits.probe.tasks.answers import Tokens
from circuits.probe.tasks.files.pair_parsing import BadRow
from circuits.probe.tasks.files.templates import FilledPair
from circuits.probe.tasks.text.example import Example

_MOST_TRIES = 30  # For each row. One is usually enough, and the bound keeps a large file from taking quadratic time.
_NO_PARTNER = "no other row has another prompt, another answer, and as many tokens in each slot"


def with_partners(
    examples: Sequence[Example], rows: Mapping[int, FilledPair], encode: Callable[[FilledPair], Example], seed: int
) -> tuple[list[Example], dict[int, BadRow]]:
    """Return the examples with their corrupt prompts, and the fault of each row that has no partner.

    `rows` has each example's text by its number, and `encode` tokenises such a row.
    """
    if not examples:
        return [], {}
    needs_corrupt = "so they cannot be paired with each other: give a template for corrupt"
    require(len(set(map(_answers, examples))) > 1, f"all rows have the same answer, {needs_corrupt}")
    rng = np.random.default_rng(seed)
    by_lengths = defaultdict(list)
    for example in examples:
        by_lengths[_slot_lengths(example)].append(example)
    alike = {lengths: _Pool(group) for lengths, group in by_lengths.items()}
    # A value may take other tokens in another template, so with several templates a row of any lengths may fit.
    has_several_templates = len({row.template for row in rows.values()}) > 1
    any_lengths = [_Pool(examples)] if has_several_templates else []

    paired = []
    bad_rows = {}
    for example in examples:
        partners = chain.from_iterable(
            pool.draw(example, rng) for pool in (alike[_slot_lengths(example)], *any_lengths)
        )
        prompts = (_corrupt_prompt(example, rows[example.number], rows[partner.number], encode) for partner in partners)
        if corrupt := next(filter(None, prompts), None):
            paired.append(replace(example, corrupt=corrupt))
        else:
            counts = ", ".join(f"{len(positions)} in {slot}" for slot, positions in example.named_spans.items())
            bad_rows[example.number] = BadRow(f"it cannot be paired: {_NO_PARTNER} (it has {counts})", kind=_NO_PARTNER)
    return paired, bad_rows


def _answers(example: Example) -> tuple[Tokens, ...]:
    return tuple(sorted(example.as_new_word.right))


def _slot_lengths(example: Example) -> frozenset[tuple[str, int]]:
    return frozenset((slot, len(span)) for slot, span in example.named_spans.items())


class _Pool:
    """Examples from which partners are drawn. They are sorted, so that those with one answer stand together."""

    def __init__(self, examples: Sequence[Example]) -> None:
        self._examples = sorted(examples, key=_answers)
        self._places = defaultdict(list)
        for place, example in enumerate(self._examples):
            self._places[_answers(example)].append(place)

    def draw(self, example: Example, rng: np.random.Generator) -> Iterator[Example]:
        """Yield some with other answers, in random order. Those whose sets of answers overlap its own come last."""
        same_answer = self._places[_answers(example)]
        n_others = len(self._examples) - len(same_answer)  # They follow those, if the list is read as a ring.
        steps = 1 + rng.choice(n_others, min(n_others, _MOST_TRIES), replace=False)
        drawn = [self._examples[(same_answer[-1] + step) % len(self._examples)] for step in steps]
        right = set(example.as_new_word.right)
        yield from sorted(drawn, key=lambda partner: not right.isdisjoint(partner.as_new_word.right))


def _corrupt_prompt(
    example: Example, row: FilledPair, partner: FilledPair, encode: Callable[[FilledPair], Example]
) -> list[int] | None:
    """Return the ids of the row's template with the partner's values, or None if they do not line up with its own."""
    if not set(row.template.slots) <= partner.values.keys():
        return None
    text, _ = row.template.fill(partner.values)
    if text == row.clean:
        return None
    try:
        corrupt = encode(replace(row, clean=text, corrupt=text, values=partner.values))
    except BadRow:
        return None
    lines_up = len(corrupt.clean) == len(example.clean) and corrupt.named_spans == example.named_spans
    return corrupt.clean if lines_up and corrupt.clean != example.clean else None
