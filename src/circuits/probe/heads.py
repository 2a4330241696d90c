"""Names of heads. `L5H10` is layer 5, head 10, from zero; a spreadsheet would turn `5.10` into `5.1`."""

import re
from collections.abc import Iterable
from numbers import Integral
from typing import Any, NamedTuple

from circuits.errors import CircuitsError, require

HeadLike = str | tuple[int, int]


class Head(NamedTuple):
    layer: int
    head: int

    def __str__(self) -> str:
        return f"L{self.layer}H{self.head}"


def parse_head(head: HeadLike) -> Head:
    if isinstance(head, str):
        if match := re.fullmatch(r"L(\d+)H(\d+)|(\d+)\.(\d+)", head.strip(), re.IGNORECASE):
            return Head(*(int(group) for group in match.groups() if group is not None))
    elif isinstance(head, tuple | list) and len(head) == 2 and all(isinstance(part, Integral) for part in head):
        return Head(int(head[0]), int(head[1]))
    raise CircuitsError(f'a head is written "L5H10", "5.10" or (5, 10), not {head!r}')


def parse_heads(heads: HeadLike | Iterable[HeadLike], n_layers: int, n_heads: int) -> tuple[Head, ...]:
    """One head or several, each once, all present in a model of this shape."""
    several: list[Any] = list(heads) if isinstance(heads, Iterable) and not isinstance(heads, str) else [heads]
    if len(several) == 2 and all(isinstance(part, Integral) for part in several):
        several = [tuple(several)]
    parsed = tuple(dict.fromkeys(parse_head(head) for head in several))
    require(parsed, "name at least one head")
    for head in parsed:
        require(
            0 <= head.layer < n_layers and 0 <= head.head < n_heads,
            f"there is no head {head}: they run from L0H0 to {Head(n_layers - 1, n_heads - 1)}",
        )
    return parsed


def names(heads: Iterable[Head]) -> tuple[str, ...]:
    return tuple(str(head) for head in heads)
