"""Running text as token ids, in windows: BOS and the next `context` − 1 tokens of one document."""

import hashlib
import re
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from circuits import memory, progress
from circuits.errors import require
from circuits.probe.model.anatomy.vocabulary import Vocabulary
from circuits.probe.tasks.files.texts import Piece

BYTES_PER_TOKEN = 200  # The table, its DataFrame, and what is made on the way to its sums.
_BYTES_PER_CHARACTER = 300  # While a tokenizer works on it.
_ASK_EVERY = 10**5  # Tokens, between two checks of the free memory.
_MARGIN = 100  # Characters on each side of a cut, which the tokenizer sees too.
_MOST_TRIES = 8
_WORD_END = re.compile(r"(?<=\w)\W|(?<=\S)\s")


@dataclass(frozen=True)
class Windows:
    """End to end in `ids`. Window w is `ids[edges[w]:edges[w + 1]]`, of the document `names[document[w]]`."""

    ids: Int[np.ndarray, "token"]
    edges: Int[np.ndarray, "window+1"]
    document: Int[np.ndarray, "window"]
    names: tuple[str, ...]
    text_tokens: int  # Without the BOS of each window.
    cut: bool  # The text goes on.

    def __len__(self) -> int:
        return len(self.document)

    @property
    def lengths(self) -> Int[np.ndarray, "window"]:
        return np.diff(self.edges)

    def span(self, window: int) -> slice:
        return slice(self.edges[window], self.edges[window + 1])

    def padded(self, windows: Iterable[int]) -> Int[Tensor, "window pos"]:
        return pad_sequence([torch.from_numpy(self.ids[self.span(one)]).long() for one in windows], batch_first=True)

    def sha256(self) -> str:
        return hashlib.sha256(self.ids.astype("<i4").tobytes() + self.edges.astype("<i8").tobytes()).hexdigest()


def cut(vocabulary: Vocabulary, pieces: Iterable[Piece], context: int, max_tokens: int | None = None) -> Windows:
    """Little is read past `max_tokens`. A model without a BOS gets `context` tokens of the text."""
    ids, edges, document, names = array("i"), array("q"), array("i"), list[str]()
    opening, total, asked, more = [vocabulary.first_token] * vocabulary.has_bos, 0, -1, False
    with progress.step("Reading the text", max_tokens) as advance:
        for name, opens, tokens in _tokenised(vocabulary, pieces):
            if opens:
                tokens, room = tokens[1:] if tokens[:1] == opening else tokens, 0
            if max_tokens is not None and (more := total + len(tokens) > max_tokens):
                tokens = tokens[: max_tokens - total]
            names += [name] * (opens and bool(tokens))
            total, start = total + len(tokens), 0
            if total // _ASK_EVERY > asked:
                asked = total // _ASK_EVERY
                memory.require_room(BYTES_PER_TOKEN * total, f"the table of {total:,} tokens (see max_tokens)")
            while start < len(tokens):
                if not room:
                    edges.append(len(ids))
                    document.append(len(names) - 1)
                    ids.extend(opening)
                    room = context - len(opening)
                ids.extend(taken := tokens[start : start + room])
                start, room = start + len(taken), room - len(taken)
            advance(len(tokens))
            if more:
                break
    require(len(ids) > len(edges), "the text has no token to predict")
    return Windows(np.asarray(ids), np.append(edges, len(ids)), np.asarray(document), tuple(names), total, more)


def _tokenised(vocabulary: Vocabulary, pieces: Iterable[Piece]) -> Iterator[tuple[str, bool, list[int]]]:
    """Yields the tokens that each document has as a whole, a stretch at a time, with its name and whether it opens.

    Text is held back until it has a place that no token spans. In a run without one, that may be to its end.
    """
    count = 0

    def numbered(piece: Piece) -> tuple[int, str]:
        nonlocal count
        count += piece.opens
        return count, piece.name

    for (_, name), document in groupby(pieces, numbered):
        before, held = "", ""  # `before` ends what was given out, so that the rest does not seem to start a text.
        next_try = 3 * _MARGIN
        for piece in document:
            if len(held) > next_try:
                memory.require_room(_BYTES_PER_CHARACTER * 2 * len(held), f"tokenising {name}")
                if seam := _seam(vocabulary, before, held):
                    yield name, not before, seam.tokens
                    before, held = held[seam.at - _MARGIN : seam.at], held[seam.at :]
                next_try = 3 * _MARGIN if seam else 2 * len(held)
            held += piece.text
        yield name, not before, _after(vocabulary, before, held)


def _after(vocabulary: Vocabulary, before: str, text: str) -> list[int]:
    return vocabulary.tokenize(before + text)[len(vocabulary.tokenize(before)) if before else 0 :]


class _Seam(NamedTuple):
    at: int
    tokens: list[int]  # Of the text before it.


def _seam(vocabulary: Vocabulary, before: str, text: str) -> _Seam | None:
    """The end of a late word at which the text, cut in two, gives the tokens that it gives whole."""
    word_ends = [match.start() for match in _WORD_END.finditer(text, _MARGIN, len(text) - _MARGIN)]
    whole = _after(vocabulary, before, text) if word_ends else []
    for at in reversed(word_ends[-_MOST_TRIES:]):
        first = _after(vocabulary, before, text[:at])
        if first + _after(vocabulary, text[at - _MARGIN : at], text[at:]) == whole:
            return _Seam(at, first)
    return None
