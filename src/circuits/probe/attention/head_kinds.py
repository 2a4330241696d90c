"""The kinds of attention head (previous-token, induction, ...), and the rules that label a head by its attention.

1. A kind has a mask, which picks keys for each query. A head's score is its mean attention to those keys.
2. The score is compared with a null: what a head would score by chance.
3. The kinds are tried in order of rank, and the head is labelled with the first whose rule it meets.

The rules are the same for every model. Scores, labels, figures and the report know a kind only by its entry in `KINDS`,
so adding an entry adds it to all of them. The hues are from Okabe and Ito's colour-blind-safe palette.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from jaxtyping import Bool, Int

if TYPE_CHECKING:
    from torch import Tensor

# One head's measurements. Each kind with a mask has its score under its name, the low end of the score's interval under
# "<name>_low", and its null under "<name>_null". "offset" is the result of `fixed_offset`, and "broad" is the overlap
# of the head's attention with uniform attention, Σ min(attention, 1 / number of keys).
Row = Mapping[str, Any]

ABSENT = "no_attention"  # The label of a [layer, head] entry where the model has no head.
LOCAL_KEYS = 5  # The query itself and the four tokens before it.

# The margin of the kinds that match tokens. It is small because one token among many is hard to hit by accident, and
# because weak induction heads can matter.
_TOKEN_MATCH_MARGIN = 0.1
_MIN_SINK = 0.5  # The share of its attention that a sink head gives to the first token.
_MIN_LOCAL = 0.6  # The share of its attention that a local head gives to the `LOCAL_KEYS`.
_LOCAL_MARGIN = 0.2  # By how much that share must exceed its null.
_MIN_BROAD = 0.6  # The share of its attention that a broad head has in common with uniform attention.
_MIN_OFFSET_SHARE = 0.4  # The share of its attention that a positional head gives to one offset.
_MIN_OFFSET_LEAD = 1.5  # That share must also be at least this many times the share of the next best offset.


@dataclass(frozen=True)
class MaskInputs:
    """The facts about each pair of a query and a key from which masks are built."""

    key: Int[Tensor, "key"]  # The key's position. Only "sink" counts key 0, where idle heads attend whatever its token.
    distance: Int[Tensor, "query key"]  # The query's position minus the key's.
    same_token: Bool[Tensor, "batch query key"]  # The key is an earlier occurrence of the query's token.
    late: Bool[Tensor, "query 1"]  # The query is far enough into the sequence that not every head looks local.


@dataclass(frozen=True)
class Kind:
    """A kind of head: how it is scored, when a head gets its label, and how it is shown.

    Attributes:
        name: The label, and the name of the score.
        rank: Of the kinds whose rule a head meets, it gets the label of the lowest rank.
        colour: For figures.
        meaning: A sentence that describes such a head.
        mask: The keys that count for each query. Queries with none are left out. None for a kind without such a score.
        null: The score by chance. "even" is that of uniform attention. "unrepeated" is the head's attention to the
            same positions in a sequence that does not repeat.
        margin: By how much a score must exceed its null to stand out.
        rule: Whether a head's measurements earn the label. By default, it is enough that the score `stands_out`.
        scored: Whether results give the score's interval and null, and figures a map of it.
        attends_to: The keys of the mask in words, to complete "Attention to ...".
    """

    name: str
    rank: float
    colour: str
    meaning: str
    mask: Callable[[MaskInputs], Bool[Tensor, "*batch query key"]] | None = None
    null: Literal["even", "unrepeated"] = "even"
    margin: float = 0.2
    rule: Callable[[Row], bool] | None = None
    scored: bool = True
    attends_to: str = ""


def stands_out(row: Row, name: str) -> bool:
    """Say whether a head's score stands out: score − null ≥ margin, and its interval's low end − null ≥ margin / 2.

    A missing interval (NaN, as from one short text) does not count against a head. A missing score does.
    """
    null = row[f"{name}_null"]
    margin = KINDS[name].margin
    interval_too_low = row[f"{name}_low"] - null < margin / 2
    return row[name] - null >= margin and not interval_too_low


def _is_induction_head(row: Row) -> bool:
    mostly_duplicate_token = stands_out(row, "duplicate_token") and row["duplicate_token"] > row["induction"]
    return stands_out(row, "induction") and not mostly_duplicate_token


KINDS = {
    kind.name: kind
    for kind in (
        Kind(
            "previous_token",
            rank=3,
            colour="#0072B2",
            meaning="It looks at the token just before the current one.",
            mask=lambda grid: (grid.distance == 1) & (grid.key > 0),
            rule=lambda row: row["offset"] == 1,
            attends_to="the token just before",
        ),
        Kind(
            "duplicate_token",
            rank=2,
            colour="#009E73",
            meaning="It looks at the earlier occurrence of the current token.",
            mask=lambda grid: grid.same_token & (grid.key > 0),
            null="unrepeated",
            margin=_TOKEN_MATCH_MARGIN,
            attends_to="earlier copies of the current token, where it has any",
        ),
        Kind(
            "induction",
            rank=1,
            colour="#D55E00",
            meaning="It looks at the token that followed the current token's earlier occurrence.",
            mask=lambda grid: grid.same_token.roll(1, dims=-1),  # One key after each earlier occurrence.
            null="unrepeated",
            margin=_TOKEN_MATCH_MARGIN,
            rule=_is_induction_head,
            attends_to="the tokens after those copies, where it has any",
        ),
        Kind(
            "sink",
            rank=5,
            colour="#D5D8DD",
            meaning="It gives most of its attention to the first token.",
            mask=lambda grid: (grid.key == 0) & (grid.distance > 0),
            rule=lambda row: row["sink"] >= _MIN_SINK and stands_out(row, "sink"),
            attends_to="the first token",
        ),
        Kind(
            "positional",
            rank=4,
            colour="#56B4E9",
            meaning="It looks a fixed number of tokens back.",
            rule=lambda row: row["offset"] is not None,
            scored=False,
        ),
        Kind(
            "local",
            rank=6,
            colour="#F0E442",
            meaning="It looks at the last few tokens.",
            mask=lambda grid: (grid.distance < LOCAL_KEYS) & (grid.key > 0) & grid.late,
            rule=lambda row: row["local"] >= _MIN_LOCAL and row["local"] - row["local_null"] >= _LOCAL_MARGIN,
            scored=False,
        ),
        Kind(
            "broad",
            rank=7,
            colour="#8A8F98",
            meaning="It spreads its attention over the whole context.",
            rule=lambda row: row["broad"] >= _MIN_BROAD,
            scored=False,
        ),
        Kind(
            "other",
            rank=8,
            colour="#F4F5F7",
            meaning="No pattern stands out clearly enough to name.",
            rule=lambda row: True,
            scored=False,
        ),
        Kind(
            ABSENT,
            rank=9,
            colour="#FFFFFF",
            meaning="There is no attention head here.",
            rule=lambda row: False,
            scored=False,
        ),
    )
}


def scored_kinds() -> tuple[str, ...]:
    """Return the names of the kinds whose scores are reported in full."""
    return tuple(name for name, kind in KINDS.items() if kind.scored)


def kinds_by_rank() -> tuple[str, ...]:
    """Return the names of all kinds, in the order in which their rules are tried."""
    return tuple(sorted(KINDS, key=lambda name: KINDS[name].rank))


def label(row: Row, barred: Collection[str] = ()) -> str:
    """Return the name of the first kind whose rule a head meets, passing over the kinds that are `barred`."""
    for name in kinds_by_rank():
        if name in barred:
            continue
        kind = KINDS[name]
        meets_rule = stands_out(row, kind.name) if kind.rule is None else kind.rule(row)
        if meets_rule:
            return kind.name
    return "other"


def fixed_offset(by_offset: list[float]) -> int | None:
    """Return how many tokens back a head looks, given its attention to each offset, or None if no offset dominates."""
    runner_up, best = sorted(by_offset)[-2:]
    if best >= max(_MIN_OFFSET_SHARE, _MIN_OFFSET_LEAD * runner_up):
        return by_offset.index(best)
    return None
