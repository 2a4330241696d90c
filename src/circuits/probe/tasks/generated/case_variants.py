"""Pairs of words that mean the same and have different tokens, such as " cat" and " Cat".

They test whether an induction head matches tokens exactly or loosely. The pairs come from the tokenizer's own
vocabulary, by a change of letter case or of the leading space, or from the user, who might give translations.
"""

from collections.abc import Callable, Sequence
from typing import Any

from circuits.errors import require, warn
from circuits.probe.model.anatomy.vocabulary import Vocabulary
from circuits.probe.tasks.files import token_ids

Word = tuple[int, ...]  # Its token ids.
WordPairs = list[tuple[Word, Word]]

MIN_PAIRS = 2  # A repeat needs one word to match and another to follow it.
MAX_WORD_TOKENS = 8  # Longer words would leave room for few pairs in a sequence.


def pairs_in_vocabulary(vocabulary: Vocabulary) -> dict[str, WordPairs]:
    """Find the lower-case words of one token that have a variant of one token.

    Under the key "case", the variant is capitalised or in capitals. Under "space", it lacks the word's leading space.
    Special and untrained tokens are left out. For a model without a tokenizer, both lists are empty.
    """
    if vocabulary.tokenizer is None:
        return {"case": [], "space": []}
    id_by_text = {vocabulary.token_texts([token])[0]: token for token in vocabulary.ordinary_ids.tolist()}
    words = sorted(text for text in id_by_text if text.removeprefix(" ").isalnum() and text.islower())
    return {
        "case": _pair_with_variants(words, id_by_text, [str.title, str.upper]),
        "space": _pair_with_variants(words, id_by_text, [str.lstrip]),
    }


def _pair_with_variants(
    words: list[str], id_by_text: dict[str, int], respellings: Sequence[Callable[[str], str]]
) -> WordPairs:
    """Pair each word with the first of its respellings that is another token.

    A word that is a token both with and without a leading space counts once. `words` is sorted, so the form with the
    space comes first and is kept.
    """
    pair_by_word: dict[str, tuple[Word, Word]] = {}
    for word in words:
        for respell in respellings:
            variant = respell(word)
            if variant != word and variant in id_by_text:
                pair_by_word.setdefault(word.strip(), ((id_by_text[word],), (id_by_text[variant],)))
    return list(pair_by_word.values())


def encode_user_pairs(vocabulary: Vocabulary, pairs: list[tuple[Any, Any]]) -> WordPairs:
    """Tokenize the user's pairs of words, and drop with a warning those that cannot be used."""
    unknown_token = getattr(vocabulary.tokenizer, "unk_token_id", None)

    def is_usable(word: Word) -> bool:
        return 0 < len(word) <= MAX_WORD_TOKENS and unknown_token not in word

    kept: WordPairs = []
    seen: set[Word] = set()
    for given_word, given_variant in pairs:
        word = _encode_word(vocabulary, given_word)
        variant = _encode_word(vocabulary, given_variant)
        are_new = word != variant and word not in seen and variant not in seen
        if is_usable(word) and is_usable(variant) and are_new:
            kept.append((word, variant))
            seen |= {word, variant}

    rule = f"a word must be known to the tokenizer, in at most {MAX_WORD_TOKENS} tokens, and appear once"
    require(len(kept) >= MIN_PAIRS, f"{len(kept)} of the word pairs can be used, and {MIN_PAIRS} are needed: {rule}")
    if len(kept) < len(pairs):
        message = f"{len(pairs) - len(kept):,} of {len(pairs):,} word pairs were left out: {rule}"
        warn(message)
    return kept


def _encode_word(vocabulary: Vocabulary, word: Any) -> Word:
    """Tokenize a word as it would be in mid-sentence, with a leading space. Token ids stay as they are."""
    if token_ids.is_number(word) or token_ids.is_sequence(word):
        ids = token_ids.checked("a word", [word] if token_ids.is_number(word) else word)
        require(
            all(0 <= token < vocabulary.size for token in ids), f"token ids must be from 0 to {vocabulary.size - 1}"
        )
        return tuple(ids)
    require(isinstance(word, str) and word.strip(), f"a word is text or a token id, not {word!r}")
    # "a" stands for any word before it. Only the tokens of `word` are returned.
    return tuple(vocabulary.tokenize_after("a", f" {word.strip()}"))
