"""The nodes of a circuit (heads, MLPs, the embedding and the logits), and how their names are written and read.

`L5H10` is layer 5, head 10, both counted from zero. Input may also say "5.10", but output never does, because a
spreadsheet would turn that into 5.1.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

from circuits.errors import CircuitsError, require

HeadLike = str | tuple[int, int]  # What a user may write for a head: "L5H10", "5.10" or (5, 10).


class Head(NamedTuple):
    """An attention head."""

    layer: int
    head: int

    def __str__(self) -> str:
        return f"L{self.layer}H{self.head}"


class OtherNode(NamedTuple):
    """An MLP, the embedding or the logits."""

    kind: str  # "mlp", "embed" or "logits".
    layer: int

    def __str__(self) -> str:
        return f"MLP{self.layer}" if self.kind == "mlp" else self.kind


EMBED = OtherNode("embed", -1)  # Its layer is before the first of any model.
LOGITS = OtherNode("logits", 10**9)  # Its layer is after the last of any model.
AnyNode = Head | OtherNode


class Edge(NamedTuple):
    """A direct path from one node's output to one input of a later node. The nodes are given by name."""

    sender: str
    receiver: str
    into: str  # The receiver's input: "q", "k" or "v" for a head, and "in" otherwise.


def depth(node: AnyNode) -> tuple[int, int]:
    """Return (layer, 0) for a head, and (layer, 1) for other nodes. A node reads only from nodes of smaller depth."""
    return node.layer, 0 if isinstance(node, Head) else 1


def execution_order(node: AnyNode) -> tuple[int, int, int]:
    """Return a key that sorts nodes as the model runs them, and a layer's heads by their index."""
    return *depth(node), node.head if isinstance(node, Head) else 0


def parse_node(node: HeadLike) -> AnyNode:
    """Read a head, an MLP ("MLP4", "mlp_4" or "m4"), "embed" or "logits"."""
    if isinstance(node, str):
        name = node.strip().lower()
        if match := re.fullmatch(r"(?:mlp|m)[ _]?([0-9]{1,9})", name):
            return OtherNode("mlp", int(match[1]))
        if name == EMBED.kind:
            return EMBED
        if name == LOGITS.kind:
            return LOGITS
    return parse_head(node)


def parse_head(head: HeadLike) -> Head:
    """Read "L5H10", "5.10" or (5, 10). Whether a model has this head is not checked."""
    if isinstance(head, str):
        for pattern in (r"L(\d{1,9})H(\d{1,9})", r"(\d{1,9})\.(\d{1,9})"):
            if match := re.fullmatch(pattern, head.strip(), re.IGNORECASE):
                return Head(int(match[1]), int(match[2]))
    elif isinstance(head, tuple | list) and _is_integer_pair(head):
        return Head(int(head[0]), int(head[1]))
    raise CircuitsError(
        f'a head is written "L5H10", "5.10" or (5, 10), and where they are taken an MLP is "MLP4", not {head!r}'
    )


def parse_heads(heads: HeadLike | Iterable[HeadLike], n_layers: int, n_heads: int) -> tuple[Head, ...]:
    """Read one head or several, drop repeats, and refuse any that a model of this shape does not have."""
    parsed = tuple(dict.fromkeys(map(parse_head, as_node_list(heads))))
    for head in parsed:
        require(
            0 <= head.layer < n_layers and 0 <= head.head < n_heads,
            f"there is no head {head}: they run from L0H0 to {Head(n_layers - 1, n_heads - 1)}",
        )
    return parsed


def as_node_list(nodes: HeadLike | Iterable[HeadLike]) -> list[Any]:
    """Turn one node or several into a list, without parsing them. Two integers are one head, and not two nodes."""
    if isinstance(nodes, str) or not isinstance(nodes, Iterable):
        return [nodes]
    items: list[Any] = list(nodes)
    require(items, "name at least one head")
    return [tuple(items)] if _is_integer_pair(items) else items


def names(nodes: Iterable[AnyNode]) -> tuple[str, ...]:
    return tuple(str(node) for node in nodes)


def head_grid_shape(rows: Sequence[Mapping[str, Any]]) -> tuple[int, int]:
    """Return (n_layers, n_heads) from a table that has a row for every head, in order, with its name under "head"."""
    if not rows:
        return 0, 0
    last = parse_head(rows[-1]["head"])
    return last.layer + 1, last.head + 1


def _is_integer_pair(items: Sequence[Any]) -> bool:
    return len(items) == 2 and all(isinstance(item, Integral) for item in items)
