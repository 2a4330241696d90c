"""Parses nodes and edges as other circuit-discovery tools name them.

| tool         | embedding               | head      | a head's input        | MLP      | logits             |
| EAP-IG, MIB  | input                   | a3.h10    | a3.h10<v>             | m0       | logits             |
| Edge Pruning | tok_embeds              | a3.h10    | a3.h10.v              | m0       | resid_post         |
| auto-circuit | Resid Start             | A3.10     | A3.10.V               | MLP 0    | Resid End          |
| ACDC, drawn  | embed                   | <a3.10>   | <a3.10_v>             | <m0>     | <resid_post>       |
| ACDC         | blocks.0.hook_resid_pre | TransformerLens's hook names, each with an index such as [:, :, 10] |

This package's own names are embed, L3H10, MLP0 and logits, and an edge is (sender, receiver, into). `into` is the
receiver's input: "q", "k" or "v" for a head, and "in" for other nodes.
"""

import re
from typing import Any, NamedTuple

from circuits.errors import CircuitsError, require
from circuits.probe.nodes import EMBED, LOGITS, AnyNode, Edge, Head, OtherNode, parse_node

# The positional embedding. It is the same for both prompts of a pair, so an edge from it carries no difference.
POSITIONS = OtherNode("positions", -1)
_FIXED_NAMES = {
    **dict.fromkeys(("input", "tok_embeds", "token_embeds", "resid start", "hook_embed"), EMBED),
    **dict.fromkeys(("pos_embeds", "hook_pos_embed"), POSITIONS),
    **dict.fromkeys(("resid_post", "resid end"), LOGITS),
}
_INPUT_WORDS = {"query": "q", "key": "k", "value": "v", "none": "", "nan": ""}  # As a table's column may have them.
_MAX_NAME_LENGTH = 200  # Longer text is no edge, and is cut before it is searched.

_HEAD = re.compile(r"a(\d{1,9})\.h?(\d{1,9})")  # a3.h10, a3.10
_WITH_INPUT = re.compile(r"(.*\d)\s*(?:[._]([qkv])|<(\w)>)")  # a3.h10.v, a3.10_v, a3.h10<v>
_HOOK = re.compile(r"blocks\.(\d{1,9})\.(?:attn\.)?hook_(\w+)")  # blocks.3.attn.hook_result
_HOOK_WITH_INDEX = re.compile(r"((?:blocks\.\d+\.(?:attn\.)?)?hook_\w+?)\s*([\[(][^\])]*[\])])")  # ...[:, :, 10]
_ENDS_IN_WHOLE_HEAD = re.compile(r"(->|['\"])\s*A\d+\.\d+['\"]?[\])]?$")  # A0.1->A3.10, ('A0.1', 'A3.10')


class _End(NamedTuple):
    """One end of an edge."""

    node: AnyNode
    into: str = ""  # The receiver's input, if its name gives one.
    is_inside_node: bool = False  # ACDC also lists steps inside a node, such as a head's queries.


def parse_any_node(name: Any) -> AnyNode:
    return _parse_end(name).node


def is_node(name: Any) -> bool:
    """Whether this names a node, and not an edge or a head's input."""
    try:
        return not _parse_end(name).into
    except CircuitsError:
        return False


def eap_name(node: AnyNode) -> str:
    """A node's name in EAP-IG."""
    if isinstance(node, Head):
        return f"a{node.layer}.h{node.head}"
    if node == EMBED:
        return "input"
    if node == LOGITS:
        return "logits"
    return f"m{node.layer}"


def parse_edges(item: Any, n_layers: int) -> list[Edge]:
    """The edges that one name stands for, in this package's names.

    That is usually one. It is none for a step inside a node, and for an edge from the positional embedding. It is three
    for an edge of auto-circuit's into a whole head.
    """
    parts = _split_edge(item)
    require(
        isinstance(parts, tuple | list) and len(parts) >= 2 and parts[0] is not None and parts[1] is not None,
        f'an edge is (sender, receiver, into), such as ("L4H11", "L5H5", "k"), not {str(item)[:80]}',
    )
    sender, receiver = _parse_end(parts[0], n_layers), _parse_end(parts[1], n_layers)
    has_inner_end = sender.is_inside_node or receiver.is_inside_node
    is_step_inside_node = sender.node == receiver.node and (has_inner_end or bool(sender.into))
    if is_step_inside_node or sender.node == POSITIONS:
        return []
    require(not has_inner_end and receiver.node != POSITIONS, f"{str(item)[:80]} is no edge of the residual stream")

    into = _stated_input(parts) or receiver.into
    if into:
        inputs = [into]
    elif _ENDS_IN_WHOLE_HEAD.search(str(item).strip()):  # Without separate inputs, auto-circuit's edge feeds all three.
        inputs = ["q", "k", "v"]
    else:
        inputs = ["in"]
    return [Edge(str(sender.node), str(receiver.node), name) for name in inputs]


def _split_edge(item: Any) -> Any:
    """An edge as a sequence of its sender, its receiver and perhaps its input. What is no edge is returned as it is."""
    if hasattr(item, "src") and hasattr(item, "dest"):  # An Edge object of auto-circuit.
        require(getattr(item, "seq_idx", None) is None, "an edge here is in or out at every position, and not at one")
        return item.src.name, item.dest.name
    if isinstance(item, str):
        text = item[:_MAX_NAME_LENGTH]
        if "->" in item:
            return text.split("->")
        hooks = _HOOK_WITH_INDEX.findall(text)
        return [name + index for name, index in hooks] if len(hooks) == 2 else item

    if _is_acdc_key(item):
        receiver_hook, receiver_index, sender_hook, sender_index = item
        return f"{sender_hook}{sender_index}", f"{receiver_hook}{receiver_index}"
    return item


def _is_acdc_key(item: Any) -> bool:
    """Whether this is ACDC's name of an edge: (receiver's hook, its index, sender's hook, its index)."""
    return isinstance(item, tuple | list) and len(item) == 4 and "hook_" in str(item[0]) and "hook_" in str(item[2])


def _stated_input(parts: Any) -> str:
    """The input that an edge's third part names, or nothing."""
    if len(parts) < 3:
        return ""
    word = str(parts[2]).strip().lower()[:20]
    return _INPUT_WORDS.get(word, word)


def _parse_end(name: Any, n_layers: int | None = None) -> _End:
    if not isinstance(name, str):
        return _End(parse_node(name))
    word = name.strip().lower()
    if word.startswith("<") and word.endswith(">"):
        word = word[1:-1]

    before_index, _, index = word.replace("(", "[").partition("[")
    if before_index.strip() in _FIXED_NAMES:
        return _End(_FIXED_NAMES[before_index.strip()])
    if match := _HOOK.fullmatch(before_index.strip()):
        return _parse_hook_point(name, int(match[1]), match[2], re.findall(r"\d+", index), n_layers)

    into = ""
    if match := _WITH_INPUT.fullmatch(word):
        word, into = match[1], match[2] or match[3]
    if match := _HEAD.fullmatch(word):
        return _End(Head(int(match[1]), int(match[2])), into)
    is_unchanged = word == name.strip().lower()  # An error then quotes the name as it was typed.
    return _End(parse_node(name if is_unchanged else word), into)


def _parse_hook_point(name: str, layer: int, hook: str, numbers: list[str], n_layers: int | None) -> _End:
    """One of TransformerLens's hook points. `numbers` are those in its index, which may choose only a head."""
    if not numbers:
        if hook == "resid_pre" and layer == 0:
            return _End(EMBED)
        if hook == "resid_post" and n_layers in (None, layer + 1):
            return _End(LOGITS)
        if hook in ("mlp_in", "resid_mid"):
            return _End(OtherNode("mlp", layer), "in")
        if hook == "mlp_out":
            return _End(OtherNode("mlp", layer))
    elif len(numbers) == 1:
        head = Head(layer, int(numbers[0][:9]))
        if hook == "result":
            return _End(head)
        if hook in ("q_input", "k_input", "v_input"):
            return _End(head, into=hook[0])
        if hook in ("q", "k", "v"):
            return _End(head, is_inside_node=True)
    raise CircuitsError(f"{name[:80]} is no node of this model's graph")
