"""Tokenises documents of any size a block at a time, and gives exactly the tokens that each would have as a whole.

Tokenising a book at once takes much memory, and is wasted if only its start is needed. But a cut at an arbitrary place
could split a token. So:

1. Text is collected in a buffer.
2. A word's end near the end of the buffer is tried as a place to cut. It is safe if the two sides, tokenised apart,
   give the same tokens as the whole buffer.
3. The tokens before a safe cut are yielded, and the rest stays in the buffer. If no cut is safe, the buffer grows,
   if need be to the document's end.

The text after a cut is always tokenised with a *context*, the last characters before the cut, put in front of it.
That is because many tokenizers treat the start of a text specially.
"""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from circuits import memory
from circuits.probe.model.anatomy.vocabulary import Vocabulary
from circuits.probe.tasks.files import texts
from circuits.probe.tasks.files.texts import Piece
from circuits.probe.tasks.text import encode_documents

_MARGIN = 100  # Characters on each side of a cut that the tokenizer sees too, which is more than a token spans.
_MIN_BUFFER = 3 * _MARGIN  # Characters: a margin at each end, and room between them for a cut.
_MAX_CUTS_TRIED = 8  # In one buffer. Each try tokenises all of it.
_BYTES_PER_CHARACTER = 300  # The memory that a tokenizer takes while it works.
_WORD_END = re.compile(r"(?<=\w)\W|(?<=\S)\s")


class TokenBlock(NamedTuple):
    """Consecutive tokens of one document. No BOS has been added."""

    document_name: str
    tokens: list[int]
    starts_document: bool


def tokenize_pieces(vocabulary: Vocabulary, pieces: Iterable[Piece]) -> Iterator[TokenBlock]:
    """Yield the tokens of each document in blocks, reading its pieces (of text or ids) only as they are needed."""
    for first_piece, document in texts.by_document(encode_documents.for_model(vocabulary, pieces)):
        if first_piece.text:
            yield from _tokenize_document(vocabulary, first_piece.name, document)
        else:
            yield from (TokenBlock(piece.name, list(piece.ids), piece.starts_document) for piece in document)


def _tokenize_document(vocabulary: Vocabulary, name: str, pieces: Iterable[Piece]) -> Iterator[TokenBlock]:
    context = ""  # The end of the text whose tokens have been yielded.
    buffer = ""
    length_for_next_try = _MIN_BUFFER
    for piece in pieces:
        if len(buffer) > length_for_next_try:
            memory.require_room(_BYTES_PER_CHARACTER * 2 * len(buffer), f"tokenising {name}")
            cut = _find_safe_cut(vocabulary, context, buffer)
            if cut is None:
                length_for_next_try = 2 * len(buffer)  # Doubling keeps the total work linear in the text's length.
            else:
                yield TokenBlock(name, cut.tokens_before, starts_document=not context)
                context = buffer[cut.offset - _MARGIN : cut.offset]
                buffer = buffer[cut.offset :]
                length_for_next_try = _MIN_BUFFER
        buffer += piece.text
    yield TokenBlock(name, _tokenize_in_context(vocabulary, context, buffer), starts_document=not context)


def _tokenize_in_context(vocabulary: Vocabulary, context: str, text: str) -> list[int]:
    """Return the tokens that `text` adds to those of the `context` before it."""
    tokens = vocabulary.tokenize(context + text)
    if not context:
        return tokens
    return tokens[len(vocabulary.tokenize(context)) :]


class _Cut(NamedTuple):
    """A place in a text that no token spans."""

    offset: int  # The number of characters before it.
    tokens_before: list[int]


def _find_safe_cut(vocabulary: Vocabulary, context: str, text: str) -> _Cut | None:
    """Return a word's end, late in the text, at which cutting it changes no token. None if the last few all fail."""
    word_ends = [match.start() for match in _WORD_END.finditer(text, _MARGIN, len(text) - _MARGIN)]
    if not word_ends:
        return None
    uncut_tokens = _tokenize_in_context(vocabulary, context, text)
    for offset in reversed(word_ends[-_MAX_CUTS_TRIED:]):
        tokens_before = _tokenize_in_context(vocabulary, context, text[:offset])
        tokens_after = _tokenize_in_context(vocabulary, text[offset - _MARGIN : offset], text[offset:])
        if tokens_before + tokens_after == uncut_tokens:
            return _Cut(offset, tokens_before)
    return None
