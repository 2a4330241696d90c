"""The kinds of head. An entry of `KINDS` is all that scores, labels, figures and the report know of one.

The same rules name the heads of every model. The hues are Okabe and Ito's.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from jaxtyping import Bool, Int
from torch import Tensor

Row = Mapping[str, Any]
ABSENT = "no_attention"  # The label of a cell [layer, head] that holds no head.
LOCAL_KEYS = 5  # The query itself and the four tokens before it.


@dataclass(frozen=True)
class Grid:
    """What a mask is made of. Position 0 belongs to `sink` alone: a head at rest there has found no token."""

    key: Int[Tensor, "key"]
    back: Int[Tensor, "query key"]  # The query's position minus the key's.
    same: Bool[Tensor, "batch query key"]  # The key is an earlier occurrence of the query's token.
    late: Bool[Tensor, "query 1"]  # Before these queries, every head is local.


@dataclass(frozen=True)
class Kind:
    """A head's score is its attention to the keys of `mask`, at the queries that have any.

    It stands out when it exceeds its null by `margin`, and the low end of its interval does so by half as much.
    The null is even attention, or the same keys in a sequence that does not repeat. The label goes to the kind of
    lowest `rank` whose `rule` holds; without a rule, standing out is enough.
    """

    name: str
    rank: float
    colour: str
    meaning: str
    mask: Callable[[Grid], Bool[Tensor, "*batch query key"]] | None = None
    null: Literal["even", "unrepeated"] = "even"
    margin: float = 0.2
    rule: Callable[[Row], bool] | None = None
    scored: bool = True  # Results give its interval and its null, and figures a map of it.
    counts: str = ""  # What its score is attention to.


def stands_out(row: Row, name: str) -> bool:
    """A missing interval (one short text) does not count against a head; a missing score does."""
    null, margin = row[f"{name}_null"], KINDS[name].margin
    return row[name] - null >= margin and not row[f"{name}_low"] - null < margin / 2


def _induction(row: Row) -> bool:
    duplicate = stands_out(row, "duplicate_token") and row["duplicate_token"] > row["induction"]
    return stands_out(row, "induction") and not duplicate


# One token among many is hard to hit by accident, and weak induction heads can matter, so their margin is small.
KINDS = {
    kind.name: kind
    for kind in (
        Kind(
            "previous_token", 3, "#0072B2",
            "It looks at the token just before the current one.",
            lambda at: (at.back == 1) & (at.key > 0),
            rule=lambda row: row["offset"] == 1, counts="the token just before",
        ),
        Kind(
            "duplicate_token", 2, "#009E73",
            "It looks at the earlier occurrence of the current token.",
            lambda at: at.same & (at.key > 0),
            null="unrepeated", margin=0.1, counts="earlier copies of the current token, where it has any",
        ),
        Kind(
            "induction", 1, "#D55E00",
            "It looks at the token that followed the current token's earlier occurrence.",
            lambda at: at.same.roll(1, dims=-1),
            null="unrepeated", margin=0.1, rule=_induction, counts="the tokens after those copies, where it has any",
        ),
        Kind(
            "sink", 5, "#D5D8DD",
            "It rests on the first token, as idle heads do.",
            lambda at: (at.key == 0) & (at.back > 0),
            rule=lambda row: row["sink"] >= 0.5 and stands_out(row, "sink"), counts="the first token",
        ),
        Kind(
            "positional", 4, "#56B4E9",
            "It looks a fixed number of tokens back, whatever they are: {offset}.",
            rule=lambda row: row["offset"] is not None, scored=False,
        ),
        Kind(
            "local", 6, "#F0E442",
            "It looks at the last few tokens.",
            lambda at: (at.back < LOCAL_KEYS) & (at.key > 0) & at.late,
            rule=lambda row: row["local"] >= 0.6 and row["local"] - row["local_null"] >= 0.2, scored=False,
        ),
        Kind(
            "broad", 7, "#8A8F98",
            "It spreads its attention over the whole context.",
            rule=lambda row: row["broad"] >= 0.6, scored=False,
        ),
        Kind(
            "other", 8, "#F4F5F7",
            "No pattern stands out clearly enough to name.",
            rule=lambda row: True, scored=False,
        ),
        Kind(ABSENT, 9, "#FFFFFF", "There is no attention head here.", rule=lambda row: False, scored=False),
    )
}  # fmt: skip


def scored() -> tuple[str, ...]:
    return tuple(name for name, kind in KINDS.items() if kind.scored)


def ranked() -> tuple[str, ...]:
    return tuple(sorted(KINDS, key=lambda name: KINDS[name].rank))


def label(row: Row, barred: Collection[str] = ()) -> str:
    kinds = (KINDS[name] for name in ranked() if name not in barred)
    return next((kind.name for kind in kinds if (kind.rule(row) if kind.rule else stands_out(row, kind.name))), "other")


def fixed_offset(by_offset: list[float]) -> int | None:
    """How many tokens back a head looks, if one offset gets 0.4 of its attention and 1.5 times the next."""
    runner_up, best = sorted(by_offset)[-2:]
    return by_offset.index(best) if best >= max(0.4, 1.5 * runner_up) else None
