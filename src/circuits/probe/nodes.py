"""Names of nodes. `L5H10` is layer 5, head 10, from zero; a spreadsheet would turn `5.10` into `5.1`."""

import re
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

from circuits.errors import CircuitsError, require

HeadLike = str | tuple[int, int]


class Head(NamedTuple):
    layer: int
    head: int

    def __str__(self) -> str:
        return f"L{self.layer}H{self.head}"


class OtherNode(NamedTuple):
    """An MLP, the embedding or the logits."""

    kind: str
    layer: int

    def __str__(self) -> str:
        return f"MLP{self.layer}" if self.kind == "mlp" else self.kind


EMBED, LOGITS = OtherNode("embed", -1), OtherNode("logits", 10**9)
AnyNode = Head | OtherNode


def depth(node: AnyNode) -> tuple[int, bool]:
    """A node can read only what is less deep."""
    return node.layer, isinstance(node, OtherNode)


def execution_order(node: AnyNode) -> tuple[int, bool, int]:
    """For sorting nodes as the model runs them."""
    return *depth(node), node.head if isinstance(node, Head) else 0


def parse_node(node: HeadLike) -> AnyNode:
    if isinstance(node, str):
        if match := re.fullmatch(r"(?:mlp|m)[ _]?([0-9]{1,9})", word := node.strip().lower()):
            return OtherNode("mlp", int(match[1]))
        if word in (EMBED.kind, LOGITS.kind):
            return EMBED if word == EMBED.kind else LOGITS
    return parse_head(node)


def as_node_list(nodes: HeadLike | Iterable[HeadLike]) -> list[Any]:
    """One, or several."""
    several: list[Any] = list(nodes) if isinstance(nodes, Iterable) and not isinstance(nodes, str) else [nodes]
    require(several, "name at least one head")
    return [tuple(several)] if len(several) == 2 and all(isinstance(part, Integral) for part in several) else several


def parse_head(head: HeadLike) -> Head:
    if isinstance(head, str):
        if match := re.fullmatch(r"L(\d{1,9})H(\d{1,9})|(\d{1,9})\.(\d{1,9})", head.strip(), re.IGNORECASE):
            return Head(*(int(group) for group in match.groups() if group is not None))
    elif isinstance(head, tuple | list) and len(head) == 2 and all(isinstance(part, Integral) for part in head):
        return Head(int(head[0]), int(head[1]))
    raise CircuitsError(
        f'a head is written "L5H10", "5.10" or (5, 10), and where they are taken an MLP is "MLP4", not {head!r}'
    )


def parse_heads(heads: HeadLike | Iterable[HeadLike], n_layers: int, n_heads: int) -> tuple[Head, ...]:
    """One head or several, each once, all present in a model of this shape."""
    parsed = tuple(dict.fromkeys(map(parse_head, as_node_list(heads))))
    for head in parsed:
        require(
            0 <= head.layer < n_layers and 0 <= head.head < n_heads,
            f"there is no head {head}: they run from L0H0 to {Head(n_layers - 1, n_heads - 1)}",
        )
    return parsed


def names(heads: Iterable[AnyNode]) -> tuple[str, ...]:
    return tuple(str(head) for head in heads)


def grid_of(rows: Sequence[Mapping[str, Any]]) -> tuple[int, int]:
    """The layers and heads of a table that has a row for every cell, in order."""
    last = parse_head(rows[-1]["head"]) if rows else Head(-1, -1)
    return last.layer + 1, last.head + 1


class Edge(NamedTuple):
    """`into` is "q", "k" or "v" for a head, and "in" otherwise."""

    sender: str
    receiver: str
    into: str
