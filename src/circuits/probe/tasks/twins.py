"""Pairs of words that mean the same and are other tokens: from the tokenizer's own vocabulary, or the user's."""

import csv
import os
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from numbers import Integral
from typing import Any

from circuits.errors import CircuitsWarning, require, several
from circuits.probe.model.vocabulary import Vocabulary
from circuits.probe.tasks.text_tables import SEPARATORS
from circuits.store import files

Word = tuple[int, ...]
Twins = list[tuple[Word, Word]]
Pairs = files.PathLike | Mapping[Any, Any] | Iterable[Any]
FEWEST, MAX_MB, MOST_TOKENS = 2, 5, 8
_HEADING = re.compile(
    r"[a-z]{1,2}|(word|token|term|lang|language|source|target|first|second|original|translation|synonym|variant|from|"
    r"left|right|src|tgt|english|french|german|spanish|italian|portuguese|dutch|russian|chinese|japanese)([ _]?\w)?"
)


def in_vocabulary(vocabulary: Vocabulary) -> dict[str, Twins]:
    """By "case", a word in lower case and capitalised; by "space", with its opening space and without."""
    if vocabulary.tokenizer is None:
        return {"case": [], "space": []}
    ids = {vocabulary.spell([token])[0]: token for token in vocabulary.ordinary.tolist()}
    words = [text for text in ids if text.removeprefix(" ").isalnum() and text.islower()]

    def twins(*changes: Callable[[str], str]) -> Twins:
        found: dict[str, tuple[Word, Word]] = {}  # A word counts once, and with its space if it has both forms.
        for word in sorted(words):
            for other in (change(word) for change in changes):
                if other != word and other in ids:
                    found.setdefault(word.strip(), ((ids[word],), (ids[other],)))
        return list(found.values())

    return {"case": twins(str.title, str.upper), "space": twins(str.lstrip)}


def read(pairs: Pairs) -> list[tuple[Any, Any]]:
    if isinstance(pairs, str | os.PathLike):
        rows: Iterable[Any] = _file(pairs)
    elif hasattr(pairs, "itertuples"):
        rows = pairs.dropna().itertuples(index=False, name=None)  # type: ignore[union-attr]
    else:
        rows = pairs.items() if isinstance(pairs, Mapping) else several(pairs)
    found = []
    for row in rows:
        own = several(row.values() if isinstance(row, Mapping) else row)
        require(len(own) == 2, f"a pair is two words, such as ('dog', 'chien'), not {str(row)[:60]}")
        found.append((own[0], own[1]))
    return found


def encoded(vocabulary: Vocabulary, pairs: list[tuple[Any, Any]]) -> Twins:
    """A word gets an opening space, and may be several tokens. A number is a token id."""
    unknown = getattr(vocabulary.tokenizer, "unk_token_id", None)

    def word(given: Any) -> Word:
        if isinstance(given, Integral):
            require(0 <= int(given) < vocabulary.size, f"token ids must be from 0 to {vocabulary.size - 1}")
            return (int(given),)
        require(isinstance(given, str) and given.strip(), f"a word is text or a token id, not {given!r}")
        return tuple(vocabulary.following("a", f" {given.strip()}"))

    kept: Twins = []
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
        warnings.warn(message, CircuitsWarning, stacklevel=3)
    return kept


def _file(path: files.PathLike) -> list[list[str]]:
    """Two words a row, apart by whichever separator most rows have. A title, a usual header and further
    columns of numbers are passed over."""
    lines = files.read_text(path, MAX_MB).split("\n")
    require("".join(lines).strip(), f"{path} is empty")

    def split(line: str, separator: str) -> list[str]:
        cells = next(csv.reader([line[:1000].strip()], delimiter=separator, skipinitialspace=True), [])
        cells = [cell.strip() for cell in cells if cell.strip()]
        return cells if len(cells) <= 2 else [cell for cell in cells if not re.fullmatch(r"-?[\d.]+", cell)]

    separator = max(SEPARATORS + " ", key=lambda one: sum(len(split(line, one)) == 2 for line in lines[:1000]))
    rows = [(number, own) for number, line in enumerate(lines, 1) if (own := split(line, separator))]
    pairs = [index for index, (_, own) in enumerate(rows) if len(own) == 2]
    require(pairs, f"{path} must have two words in each row, such as dog,chien")
    headers = [index for index in pairs[:2] if all(_HEADING.fullmatch(cell.lower()) for cell in rows[index][1])]
    rows = rows[headers[0] + 1 if headers else pairs[0] :]
    for number, own in rows:
        require(len(own) == 2, f"row {number} of {path} has {len(own)} cell{'s' * (len(own) > 1)}, and a pair has 2")
    return [own for _, own in rows]
