"""Spans: named sets of positions, by which examples of different lengths and wordings line up.

Each position of an example belongs to one span. Where several would fit, the first of these takes it:

    END                     the position that is read
    the user's names        a template's slots, or a file's `word_idxs`
    answer, wrong_answer    where that text stands in the clean prompt; `answer2` is its second place
    changed                 the other tokens that differ between the two prompts
    NAME+1                  the token after one of those spans
    other                   the rest

A name of the user's that is `END`, `changed` or `other` is written in braces, to tell it from the span above.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from circuits.probe.tasks.task import Task

END = "END"
CHANGED = "changed"
OTHER = "other"
_NUMBERED_PLACES = 3  # `answer3` is the answer's third place and all later ones.


@dataclass(frozen=True, eq=False)
class Spans:
    """Which span each position of a task belongs to.

    Attributes:
        names: The spans that some example has, roughly from the start of a prompt to its end. `other` is the first.
        at: The index into `names` at each position. Positions after the last one that is read count as `END`.
    """

    names: tuple[str, ...]
    at: Int[Tensor, "example pos"]

    def named_as(self, names: tuple[str, ...]) -> "Spans":
        """These spans with the indices of another task's. One that the other task lacks becomes `other`."""
        indices = torch.tensor([names.index(name if name in names else OTHER) for name in self.names])
        return Spans(names, indices[self.at])


def spans_of(task: Task) -> Spans:
    """Divide each of a task's examples into spans. A row that is read at several positions has no span of answers."""
    by_example = [_span_of_each_position(task, example) for example in range(len(task))]
    relative_places: dict[str, list[float]] = {OTHER: [-1.0]}
    for names in by_example:
        for position, name in enumerate(names):
            if name != OTHER:
                relative_places.setdefault(name, []).append((position + 1) / len(names))
    in_order = sorted(relative_places, key=lambda name: (name == END, np.mean(relative_places[name])))

    index_of = {name: index for index, name in enumerate(in_order)}
    at = torch.full_like(task.clean, index_of[END])
    for example, names in enumerate(by_example):
        at[example, : len(names)] = torch.tensor([index_of[name] for name in names])
    return Spans(tuple(in_order), at)


def _span_of_each_position(task: Task, example: int) -> list[str]:
    read = task.positions_by_example[example].tolist()
    length = max(read) + 1
    claims: list[tuple[str, Sequence[int]]] = [(END, read)]
    user_spans = task.named_spans[example] if task.named_spans else {}
    claims += [(f"{{{name}}}" if name in (END, CHANGED, OTHER) else name, at) for name, at in user_spans.items()]
    if len(read) == 1:
        claims += [claim for claim in _places_of_answers(task, example, length) if claim[0] not in user_spans]
    differs = task.clean[example, :length] != task.corrupt[example, :length]
    claims.append((CHANGED, differs.nonzero()[:, 0].tolist()))

    span_at: dict[int, str] = {}
    for name, positions in claims:
        for position in positions:
            span_at.setdefault(position, name)
    for position, name in list(span_at.items()):
        if name != END and not name.endswith("+1"):
            span_at.setdefault(position + 1, f"{name}+1")
    return [span_at.get(position, OTHER) for position in range(length)]


def _places_of_answers(task: Task, example: int, length: int) -> Iterator[tuple[str, range]]:
    """Yield each place at which the answer or the wrong answer stands in the prompt. Of a set, the first is sought."""
    # Text is compared where there is any, since a word has other tokens at the start of a prompt than after a space.
    has_text = task.encoding is not None and task.encoding.has_tokenizer
    if has_text:
        tokens = task.token_texts[example]["clean"][:length]
    else:
        tokens = [f" {token}" for token in task.clean[example, :length].tolist()]

    for index, (name, ids) in enumerate((("answer", task.answers), ("wrong_answer", task.wrong_answers))):
        if ids is None:
            continue
        if has_text:
            texts = task.token_texts[example]
            answer = "".join(texts[name]) if name in texts else texts[f"{name}s"][0]
        else:
            answer_ids = task.full_answers[example][index][0] if task.full_answers else ids[example].tolist()
            answer = "".join(f" {token}" for token in answer_ids)
        for number, positions in enumerate(_occurrences(answer, tokens), start=1):
            yield (name if number == 1 else f"{name}{min(number, _NUMBERED_PLACES)}"), positions


def _occurrences(text: str, tokens: Sequence[str]) -> Iterator[range]:
    """Yield each run of whole tokens that spells this text, apart from spaces around it.

    A text that starts with a space is a word of its own, and is not found at the end of a longer word.
    """
    if not text.strip():
        return
    ends = np.cumsum([len(token) for token in tokens])
    pattern = (r"(?<!\w)" if text[0].isspace() else "") + re.escape(text.strip())
    for match in re.finditer(pattern, "".join(tokens)):
        first, last = np.searchsorted(ends, [match.start(), match.end() - 1], side="right").tolist()
        if "".join(tokens[first : last + 1]).strip() == match[0]:
            yield range(first, last + 1)
