"""The places in a text where the heads help most and hurt most."""

import numpy as np

from circuits.probe.induction.token_repeats import TOKEN_KINDS
from circuits.probe.induction.token_table import Row, TokenTable

EACH = 5
_QUOTED, _QUOTED_AFTER = 8, 2  # Tokens before a token, and after it.
_SHOWN, _SHOWN_AFTER = 48, 8
_SMALLEST = 1e-4  # In nats. Less is rounding.


def strongest(table: TokenTable) -> tuple[Row, ...]:
    """Each is around one token, and no two of a direction quote each other's. Where the heads had nothing to look at,
    as at a window's first token, there is none."""
    found = []
    for direction, sign in (("helps", 1), ("hurts", -1)):
        left = np.nan_to_num(sign * table.effect) * ((table.source > 0) | (not table.source.any()))
        for _ in range(EACH):
            if left[at := int(left.argmax())] > _SMALLEST:
                found.append({"direction": direction, **_passage(table, at)})
                left[_around(table, at, _QUOTED, _QUOTED)] = 0
    return tuple(found)


def _around(table: TokenTable, at: int, before: int, after: int) -> list[int]:
    """The predicted tokens of its own window."""
    near = range(max(0, at - before), min(len(table.window), at + after + 1))
    return [one for one in near if table.window[one] == table.window[at] and table.position[one]]


def _source(table: TokenTable, at: int) -> int | None:
    return int(at - table.position[at] + table.source[at]) if table.source[at] else None


def _before(table: TokenTable, at: int) -> str:
    return table.text(_around(table, at, _QUOTED, 0)[0], at)


def _token(table: TokenTable, at: int) -> Row:
    source = _source(table, at)
    return {
        "position": int(table.position[at]),
        "token": table.text(at, at + 1),
        "kind": list(TOKEN_KINDS)[table.kind[at]],
        **{name: float(getattr(table, name)[at]) for name in ("loss", "effect", "random_effect", "attention")},
        "source": None if source is None else int(table.source[at]),
        "source_before": None if source is None else _before(table, source),
        "source_token": None if source is None else table.text(source, source + 1),
    }


def _passage(table: TokenTable, at: int) -> Row:
    source, window = _source(table, at), int(table.window[at])
    earlier = [] if source is None else _around(table, source, _QUOTED, _QUOTED_AFTER)
    shown = sorted({*earlier, *_around(table, at, _SHOWN, _SHOWN_AFTER)})
    return {
        "document": table.names[table.document[window]],
        "window": window,
        "before": _before(table, at),
        **_token(table, at),
        "tokens": [_token(table, one) for one in shown],
    }
