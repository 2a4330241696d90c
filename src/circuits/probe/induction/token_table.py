"""The values of every token of a text, and their means by kind, distance, match and position."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Bool, Float, Float32, Int, Int32

from circuits.probe.induction.token_repeats import NEW, TOKEN_KINDS, recurrence
from circuits.probe.model.anatomy.vocabulary import Vocabulary
from circuits.probe.stats import Estimate, as_columns, contributions, interval
from circuits.probe.tasks.text.windows import Windows

if TYPE_CHECKING:
    import pandas as pd

Row = dict[str, Any]
_MOST_PARTS = 3  # Tokens that a character can reach into, beyond its first.


@dataclass(frozen=True, eq=False)
class TokenTable:
    """A row for each token of each window. That at position 0 is not predicted, and has no values.

    `source` is the position that the heads attend to most, position 0 apart, when they predict the token.
    """

    window: Int32[np.ndarray, "token"]
    position: Int32[np.ndarray, "token"]
    token_id: Int32[np.ndarray, "token"]
    spelled: Int32[np.ndarray, "token"]  # In `spellings`.
    kind: Int32[np.ndarray, "token"]
    distance: Int32[np.ndarray, "token"]
    match: Int32[np.ndarray, "token"]
    loss: Float32[np.ndarray, "token"]
    effect: Float32[np.ndarray, "token"]
    random_effect: Float32[np.ndarray, "token"]
    attention: Float32[np.ndarray, "token"]
    source: Int32[np.ndarray, "token"]
    spellings: tuple[str, ...]
    document: Int[np.ndarray, "window"]  # In `names`.
    names: tuple[str, ...]

    def text(self, start: int, stop: int) -> str:
        return "".join(self.spellings[index] for index in self.spelled[start:stop])

    def frame(self) -> pd.DataFrame:
        import pandas as pd

        kept = self.position > 0
        optional = ("distance", "match", "source")
        numbers = {name: getattr(self, name)[kept] for name in ("loss", "effect", "random_effect", "attention")}
        return pd.DataFrame(
            {
                "document": np.array(self.names, object)[self.document[self.window[kept]]],
                "window": self.window[kept],
                "position": self.position[kept],
                "token": np.array(self.spellings, object)[self.spelled[kept]],
                "token_id": self.token_id[kept],
                "kind": np.array(list(TOKEN_KINDS), object)[self.kind[kept]],
                **{name: pd.Series(getattr(self, name)[kept]).replace(0, np.nan).astype(float) for name in optional},
                **numbers,
            }
        )

    def by_kind(self) -> tuple[Row, ...]:
        return tuple({"kind": kind, **self._means(self.kind == code)} for code, kind in enumerate(TOKEN_KINDS))

    def by_window(self, kind: int, column: str) -> Float[np.ndarray, "window"]:
        """The part in the mean of that kind of each window that has any."""
        chosen = (self.kind == kind) & (self.position > 0)
        counts, sums = (np.bincount(self.window[chosen], own) for own in (None, getattr(self, column)[chosen]))
        return contributions(sums[counts > 0], counts[counts > 0])

    def by(self, column: str) -> tuple[Row, ...]:
        """In bins that double: 1, 2, 3 to 4, 5 to 8. A bin without tokens has no row."""
        values = getattr(self, column)
        kinds = {
            kind: self.kind == code for code, kind in enumerate(TOKEN_KINDS) if code != NEW or column == "position"
        }
        kinds = ({"all": self.kind >= 0} if column == "position" else {}) | kinds
        most = int(values.max())
        bins = [(2**power // 2 + 1, min(most, 2**power)) for power in range((max(1, most) - 1).bit_length() + 1)]
        return tuple(
            {"kind": kind, "first": first, "last": last, **self._means(chosen)}
            for kind, own in kinds.items()
            for first, last in bins
            if (chosen := own & (values >= first) & (values <= last)).any()
        )

    def _means(self, chosen: Bool[np.ndarray, "token"]) -> Row:
        """Over these tokens, with intervals over the windows that hold any."""
        predicted, windows = self.position > 0, len(self.document)
        chosen = chosen & predicted
        own, everything = self.window[chosen], np.bincount(self.window[predicted], minlength=windows)
        counts = np.bincount(own, minlength=windows)
        sums = {
            name: np.bincount(own, getattr(self, name)[chosen], windows) for name in ("loss", "effect", "random_effect")
        }
        sums["excess"] = sums["effect"] - sums["random_effect"]
        found = {"share": np.clip(interval(counts, everything, everything > 0), 0, 1)}
        found |= {name: np.array(interval(values, counts, counts > 0)) for name, values in sums.items()}
        row: Row = {"tokens": len(own)}
        for name, three in found.items():
            row |= as_columns(name, Estimate(*three.tolist()))
        return row


def blank(vocabulary: Vocabulary, windows: Windows) -> TokenTable:
    """With all that can be said without running the model."""
    size = len(windows.ids)
    window, position, spelled, kind, distance, match, source = np.zeros((7, size), np.int32)
    loss, effect, random_effect, attention = np.full((4, size), np.nan, np.float32)
    spellings: dict[str, int] = {}
    for index in range(len(windows)):
        span = windows.span(index)
        window[span], position[span] = index, np.arange(span.stop - span.start)
        kind[span], distance[span], match[span] = recurrence(windows.ids[span])
        spelled[span] = [spellings.setdefault(text, len(spellings)) for text in _spelled(vocabulary, windows, span)]
    values = (kind, distance, match, loss, effect, random_effect, attention, source)
    return TokenTable(
        window, position, windows.ids, spelled, *values, tuple(spellings), windows.document, windows.names
    )


def _spelled(vocabulary: Vocabulary, windows: Windows, span: slice) -> tuple[str, ...]:
    """A character may begin in one window and end in the next."""
    ids, bos = windows.ids, int(vocabulary.has_bos)
    before, after = ids[max(0, span.start - _MOST_PARTS) : span.start], ids[span.stop + bos :][:_MOST_PARTS]
    texts = vocabulary.token_texts([*before, *ids[span][bos:], *after])
    return vocabulary.token_texts(ids[span][:bos]) + texts[len(before) : len(texts) - len(after)]
