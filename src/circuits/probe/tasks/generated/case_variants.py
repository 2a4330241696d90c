"""Pairs of words that mean the same and are other tokens: from the tokenizer's own vocabulary, or the user's."""

import warnings
from collections.abc import Callable
from numbers import Integral
from typing import Any

from circuits.errors import CircuitsWarning, require
from circuits.probe.model.anatomy.vocabulary import Vocabulary

Word = tuple[int, ...]
WordPairs = list[tuple[Word, Word]]
FEWEST, MOST_TOKENS = 2, 8


def in_vocabulary(vocabulary: Vocabulary) -> dict[str, WordPairs]:
    """By "case", a word in lower case and capitalised; by "space", with its opening space and without."""
    if vocabulary.tokenizer is None:
        return {"case": [], "space": []}
    ids = {vocabulary.token_texts([token])[0]: token for token in vocabulary.ordinary.tolist()}
    words = [text for text in ids if text.removeprefix(" ").isalnum() and text.islower()]

    def twins(*changes: Callable[[str], str]) -> WordPairs:
        found: dict[str, tuple[Word, Word]] = {}  # A word counts once, and with its space if it has both forms.
        for word in sorted(words):
            for other in (change(word) for change in changes):
                if other != word and other in ids:
                    found.setdefault(word.strip(), ((ids[word],), (ids[other],)))
        return list(found.values())

    return {"case": twins(str.title, str.upper), "space": twins(str.lstrip)}


def encoded(vocabulary: Vocabulary, pairs: list[tuple[Any, Any]]) -> WordPairs:
    """A word gets an opening space, and may be several tokens. A number is a token id."""
    unknown = getattr(vocabulary.tokenizer, "unk_token_id", None)

    def word(given: Any) -> Word:
        if isinstance(given, Integral):
            require(0 <= int(given) < vocabulary.size, f"token ids must be from 0 to {vocabulary.size - 1}")
            return (int(given),)
        require(isinstance(given, str) and given.strip(), f"a word is text or a token id, not {given!r}")
        return tuple(vocabulary.tokenize_after("a", f" {given.strip()}"))

    kept: WordPairs = []
    seen: set[Word] = set()
    for first, second in ((word(first), word(second)) for first, second in pairs):
        usable = all(0 < len(own) <= MOST_TOKENS and unknown not in own for own in (first, second))
        if usable and first != second and not {first, second} & seen:
            kept.append((first, second))
            seen |= {first, second}
    why = f"a word must be known to the tokenizer, in at most {MOST_TOKENS} tokens, and appear once"
    require(len(kept) >= FEWEST, f"{len(kept)} of the word pairs can be used, and {FEWEST} are needed: {why}")
    if len(kept) < len(pairs):
        message = f"{len(pairs) - len(kept):,} of {len(pairs):,} word pairs were left out: {why}"
        warnings.warn(message, CircuitsWarning, stacklevel=4)
    return kept
