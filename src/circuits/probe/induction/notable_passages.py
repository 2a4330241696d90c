"""Pick the passages of a text where a set of heads helps the model most, and where it hurts most.

The input is a table with a row for each token, and an `index` is a row of it. A token's `effect` is the rise in its
loss when the heads are ablated. Its *source* is the earlier token that the heads attend to most when they predict it.
The text was run in *windows*, separate sequences of one context length, and a passage never leaves its window.
Position 0 of a window is left out throughout: nothing predicts it, so it has no loss, and heads rest there when idle.

A passage has two extents. A few tokens before the notable one are *quoted*, as a string under "before". A longer
stretch is *shown*: listed under "tokens" with each token's values, for a figure to colour.
"""

import numpy as np

from circuits.probe.induction.token_repeats import TOKEN_KINDS
from circuits.probe.induction.token_table import Row, TokenTable

_PASSAGES_PER_DIRECTION = 5
_QUOTED_BEFORE = 8  # Tokens of context that are quoted before a token, or before its source.
_SHOWN_AFTER_SOURCE = 2  # Tokens that a figure shows after the source.
_SHOWN_BEFORE = 48  # Tokens that a figure shows before the notable token.
_SHOWN_AFTER = 8  # Tokens that it shows after it.
_MIN_EFFECT = 1e-4  # In nats. Less is rounding.


def find_notable_passages(table: TokenTable) -> tuple[Row, ...]:
    """Return a passage around each of the tokens with the largest positive effects, and then the largest negative.

    A passage's "direction" is "helps" or "hurts". Within a direction, no chosen token lies in another's quoted context.
    A token without a source, such as a window's first, is passed over, since the heads had nothing to look at. If only
    MLPs were ablated, no token has a source, and any may be chosen.
    """
    passages = []
    for direction, sign in (("helps", 1), ("hurts", -1)):
        strength = np.nan_to_num(sign * table.effect)
        if table.source.any():
            strength[table.source == 0] = 0  # A source of 0 means none.
        for _ in range(_PASSAGES_PER_DIRECTION):
            index = int(strength.argmax())
            if strength[index] <= _MIN_EFFECT:
                break
            passages.append({"direction": direction, **_describe_passage(table, index)})
            strength[_neighbours(table, index, before=_QUOTED_BEFORE, after=_QUOTED_BEFORE)] = 0
    return tuple(passages)


def _describe_passage(table: TokenTable, index: int) -> Row:
    """Describe a notable token, and under "tokens" the surroundings of it and of its source."""
    shown = set(_neighbours(table, index, before=_SHOWN_BEFORE, after=_SHOWN_AFTER))
    source = _source_index(table, index)
    if source is not None:
        shown.update(_neighbours(table, source, before=_QUOTED_BEFORE, after=_SHOWN_AFTER_SOURCE))
    window = int(table.window[index])
    return {
        "document": table.names[table.document[window]],
        "window": window,
        "before": _text_before(table, index),
        **_describe_token(table, index),
        "tokens": [_describe_token(table, shown_index) for shown_index in sorted(shown)],
    }


def _describe_token(table: TokenTable, index: int) -> Row:
    """Return one token's values.

    "kind" says whether copying predicts it: in `A B ... A ?`, B is a "repeat" and any other token is "misleading". If
    A has not come before, it is "new". "random_effect" is the effect with random other heads ablated instead.
    "attention" is the heads' mean attention to the source, and "source" is the source's position in the window.
    """
    source = _source_index(table, index)
    return {
        "position": int(table.position[index]),
        "token": table.text(index, index + 1),
        "kind": list(TOKEN_KINDS)[table.kind[index]],
        **{name: float(getattr(table, name)[index]) for name in ("loss", "effect", "random_effect", "attention")},
        "source": None if source is None else int(table.source[index]),
        "source_before": None if source is None else _text_before(table, source),
        "source_token": None if source is None else table.text(source, source + 1),
    }


def _neighbours(table: TokenTable, index: int, *, before: int, after: int) -> list[int]:
    """Return the indices around `index`, itself included, that lie in its window. Position 0 is left out."""
    nearby = range(max(0, index - before), min(len(table.window), index + after + 1))
    return [other for other in nearby if table.window[other] == table.window[index] and table.position[other] > 0]


def _source_index(table: TokenTable, index: int) -> int | None:
    """Return the index of a token's source. The table holds it as a position in the window, with 0 for none."""
    if table.source[index] == 0:
        return None
    window_start = index - table.position[index]
    return int(window_start + table.source[index])


def _text_before(table: TokenTable, index: int) -> str:
    start = _neighbours(table, index, before=_QUOTED_BEFORE, after=0)[0]
    return table.text(start, index)
