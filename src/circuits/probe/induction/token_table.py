"""A table of what ablating a set of heads does to each token of a text, and its means over groups of tokens.

The text is run in *windows*: each document is cut into separate sequences of at most one context length. Confidence
intervals treat the windows as the independent samples.

Tokens are of three *kinds*. In `A B ... A ?`, the token at `?` is a "repeat" if it is B, and "misleading" if it is not.
If A has not come before in the window, it is "new".
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Bool, Float, Float32, Int, Int32

from circuits.probe.induction.token_repeats import TOKEN_KINDS, find_repeats
from circuits.probe.stats import Estimate, as_columns, contributions, interval

if TYPE_CHECKING:
    import pandas as pd

    from circuits.probe.model.anatomy.vocabulary import Vocabulary
    from circuits.probe.tasks.text.windows import Windows

Row = dict[str, Any]
_MAX_CONTINUATION_TOKENS = 3  # A character has up to four bytes in UTF-8, and each can be a token.


@dataclass(frozen=True, eq=False)
class TokenTable:
    """A row for each token of each window. The token at position 0 is not predicted, and has no values.

    Attributes:
        window: The index of the token's window.
        position: Its position in that window.
        token_id: Its id.
        spelled: The index of its text in `spellings`.
        kind: The index of its kind in `TOKEN_KINDS`.
        distance: How many tokens back the earlier A is. 0 for a new token.
        match: The length of the match: 1 for `A B ... A ?`, 2 for `X A B ... X A ?`. 0 for a new token.
        loss: The intact model's loss on it, in nats.
        effect: The rise in that loss with the heads ablated.
        random_effect: The mean rise with random sets of other heads ablated instead.
        attention: The heads' mean attention to `source`.
        source: The position, other than 0, that the heads attend to most when they predict the token. 0 for none.
        spellings: The distinct texts of the tokens.
        document: For each window, the index of its document in `names`.
        names: The names of the documents.
    """

    window: Int32[np.ndarray, "token"]
    position: Int32[np.ndarray, "token"]
    token_id: Int32[np.ndarray, "token"]
    spelled: Int32[np.ndarray, "token"]
    kind: Int32[np.ndarray, "token"]
    distance: Int32[np.ndarray, "token"]
    match: Int32[np.ndarray, "token"]
    loss: Float32[np.ndarray, "token"]
    effect: Float32[np.ndarray, "token"]
    random_effect: Float32[np.ndarray, "token"]
    attention: Float32[np.ndarray, "token"]
    source: Int32[np.ndarray, "token"]
    spellings: tuple[str, ...]
    document: Int[np.ndarray, "window"]
    names: tuple[str, ...]

    def text(self, start: int, stop: int) -> str:
        """Return the text of the rows from `start` up to `stop`."""
        return "".join(self.spellings[index] for index in self.spelled[start:stop])

    def to_frame(self) -> pd.DataFrame:
        """Return the predicted tokens as a DataFrame, with text in place of indices, and NaN where 0 means none."""
        import pandas as pd

        predicted = self.position > 0
        columns = {
            "document": np.array(self.names, object)[self.document[self.window[predicted]]],
            "window": self.window[predicted],
            "position": self.position[predicted],
            "token": np.array(self.spellings, object)[self.spelled[predicted]],
            "token_id": self.token_id[predicted],
            "kind": np.array(list(TOKEN_KINDS), object)[self.kind[predicted]],
        }
        for name in ("distance", "match", "source"):
            columns[name] = pd.Series(getattr(self, name)[predicted]).replace(0, np.nan).astype(float)
        for name in ("loss", "effect", "random_effect", "attention"):
            columns[name] = getattr(self, name)[predicted]
        return pd.DataFrame(columns)

    def by_kind(self) -> tuple[Row, ...]:
        """Return the means over the tokens of each kind."""
        return tuple({"kind": kind, **self._means(self.kind == code)} for code, kind in enumerate(TOKEN_KINDS))

    def window_contributions(self, kind: int, column: str) -> Float[np.ndarray, "window"]:
        """Return each window's contribution to the mean of `column` over one kind, for paired comparisons.

        That mean is a ratio over windows, sum(totals) / sum(counts). The contributions linearise it (the delta method),
        so they average to it. `kind` is an index into `TOKEN_KINDS`. A window without tokens of the kind is left out.
        """
        selected = (self.kind == kind) & (self.position > 0)
        counts = np.bincount(self.window[selected])
        sums = np.bincount(self.window[selected], weights=getattr(self, column)[selected])
        return contributions(sums[counts > 0], denominators=counts[counts > 0])

    def by_bins_of(self, column: str) -> tuple[Row, ...]:
        """Return the means for each kind and each bin of `column`, which is "distance", "match" or "position".

        A bin runs from `first` to `last`. One without tokens has no row. Positions also get rows of the kind "all".
        """
        masks = {kind: self.kind == code for code, kind in enumerate(TOKEN_KINDS)}
        if column == "position":
            masks = {"all": np.ones(len(self.kind), bool), **masks}
        else:
            del masks["new"]  # A new token has no distance and no match.

        values = getattr(self, column)
        bins = _doubling_bins(int(values.max()))
        rows = []
        for kind, is_of_kind in masks.items():
            for first, last in bins:
                selected = is_of_kind & (values >= first) & (values <= last)
                if selected.any():
                    rows.append({"kind": kind, "first": first, "last": last, **self._means(selected)})
        return tuple(rows)

    def _means(self, selected: Bool[np.ndarray, "token"]) -> Row:
        """Return the share of the selected tokens and their means, with intervals over the windows that hold any."""
        n_windows = len(self.document)
        predicted = self.position > 0
        selected = selected & predicted
        windows = self.window[selected]
        n_selected = np.bincount(windows, minlength=n_windows)
        n_predicted = np.bincount(self.window[predicted], minlength=n_windows)

        sums = {}
        for name in ("loss", "effect", "random_effect"):
            sums[name] = np.bincount(windows, weights=getattr(self, name)[selected], minlength=n_windows)
        sums["excess"] = sums["effect"] - sums["random_effect"]

        # `interval` gives (value, low, high) for sum(values) / sum(denominators), over the windows that are `present`.
        share = np.clip(interval(n_selected, denominators=n_predicted, present=n_predicted > 0), 0, 1)
        row: Row = {"tokens": len(windows), **as_columns("share", Estimate(*share.tolist()))}
        for name, sum_by_window in sums.items():
            mean = interval(sum_by_window, denominators=n_selected, present=n_selected > 0)
            row |= as_columns(name, Estimate(*map(float, mean)))
        return row


def _doubling_bins(largest: int) -> list[tuple[int, int]]:
    """Return the first and last value of the bins 1, 2, 3 to 4, 5 to 8 and so on. The last bin ends at `largest`."""
    bins = []
    first = 1
    last = 1
    while first <= largest:
        bins.append((first, min(last, largest)))
        first = last + 1
        last *= 2
    return bins


def unmeasured_table(vocabulary: Vocabulary, windows: Windows) -> TokenTable:
    """Make the table of a text, with every column that needs no run of the model. The others are NaN, or 0."""
    n_tokens = len(windows.ids)
    window, position, spelled, kind, distance, match, source = np.zeros((7, n_tokens), np.int32)
    loss, effect, random_effect, attention = np.full((4, n_tokens), np.nan, np.float32)
    index_by_spelling: dict[str, int] = {}
    for index in range(len(windows)):
        span = windows.span(index)
        window[span] = index
        position[span] = np.arange(span.stop - span.start)
        kind[span], distance[span], match[span] = find_repeats(windows.ids[span])
        token_texts = _token_texts(vocabulary, windows, span)
        spelled[span] = [index_by_spelling.setdefault(text, len(index_by_spelling)) for text in token_texts]
    return TokenTable(
        window=window,
        position=position,
        token_id=windows.ids,
        spelled=spelled,
        kind=kind,
        distance=distance,
        match=match,
        loss=loss,
        effect=effect,
        random_effect=random_effect,
        attention=attention,
        source=source,
        spellings=tuple(index_by_spelling),
        document=windows.document,
        names=windows.names,
    )


def _token_texts(vocabulary: Vocabulary, windows: Windows, span: slice) -> tuple[str, ...]:
    """Decode each token of the window at `span`.

    A character may begin in one window and end in the next. So the window's text is decoded together with a few tokens
    on each side, and without the BOS tokens that stand between them.
    """
    n_bos = 1 if vocabulary.has_bos else 0
    bos = windows.ids[span][:n_bos]
    body = windows.ids[span][n_bos:]
    before = windows.ids[max(0, span.start - _MAX_CONTINUATION_TOKENS) : span.start]
    after = windows.ids[span.stop + n_bos :][:_MAX_CONTINUATION_TOKENS]
    texts = vocabulary.joinable_texts([*before, *body, *after])
    return vocabulary.token_texts(bos) + texts[len(before) : len(texts) - len(after)]
