"""Nodes and edges as other tools name them.

| tool         | embedding               | head      | a head's input        | MLP      | logits             |
| EAP-IG, MIB  | input                   | a3.h10    | a3.h10<v>             | m0       | logits             |
| Edge Pruning | tok_embeds              | a3.h10    | a3.h10.v              | m0       | resid_post         |
| auto-circuit | Resid Start             | A3.10     | A3.10.V               | MLP 0    | Resid End          |
| ACDC, drawn  | embed                   | <a3.10>   | <a3.10_v>             | <m0>     | <resid_post>       |
| ACDC         | blocks.0.hook_resid_pre | TransformerLens's hook names, each with an index such as [:, :, 10] |
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from circuits.errors import CircuitsError, require
from circuits.probe.nodes import EMBED, LOGITS, AnyNode, Head, OtherNode, parse_node

# Both prompts have the same positions, so an edge from their embedding carries no difference.
POSITIONS = OtherNode("positions", -1)
_WHOLE_NAMES = {
    **dict.fromkeys(("input", "tok_embeds", "token_embeds", "resid start", "hook_embed"), EMBED),
    **dict.fromkeys(("pos_embeds", "hook_pos_embed"), POSITIONS),
    **dict.fromkeys(("resid_post", "resid end"), LOGITS),
}
_HEAD = re.compile(r"a(\d{1,9})\.h?(\d{1,9})")
_WITH_INPUT = re.compile(r"(.*\d)\s*(?:[._]([qkv])|<(\w)>)")
_HOOK = re.compile(r"blocks\.(\d{1,9})\.(?:attn\.)?hook_(\w+)")
_HOOK_WITH_INDEX = re.compile(r"((?:blocks\.\d+\.(?:attn\.)?)?hook_\w+?)\s*([\[(][^\])]*[\])])")
_INPUTS = {"query": "q", "key": "k", "value": "v", "none": "", "nan": ""}


class End(NamedTuple):
    """One end of an edge. `into` is the input of a receiver, if its name gives one."""

    node: AnyNode
    into: str = ""
    is_inner: bool = False  # A step inside a node, such as a head's queries, which ACDC lists too.


class NamedEdge(NamedTuple):
    sender: AnyNode
    receiver: AnyNode
    into: str  # Empty if it was not given.


def node(name: Any) -> AnyNode:
    return _end(name).node


def is_node(name: Any) -> bool:
    try:
        return not _end(name).into
    except CircuitsError:
        return False


def eap_name(node: AnyNode) -> str:
    if isinstance(node, Head):
        return f"a{node.layer}.h{node.head}"
    if node == EMBED:
        return "input"
    return f"m{node.layer}" if node.kind == "mlp" else str(node)


def edges(item: Any, n_layers: int) -> list[NamedEdge]:
    """The edges that one item stands for: usually one, and none for a step inside a node or from the positions."""
    sender, receiver, into = _ends(item, n_layers)
    inside_a_node = sender.node == receiver.node and (sender.is_inner or receiver.is_inner or sender.into)
    if inside_a_node or sender.node == POSITIONS:
        return []
    require(not sender.is_inner and not receiver.is_inner, f"{str(item)[:80]} is no edge of the residual stream")
    into = into or receiver.into
    # Without separate inputs, auto-circuit's edge into a head goes into all three.
    is_joint = not into and re.search(r"(->|['\"])\s*A\d+\.\d+['\"]?[\])]?$", str(item).strip())
    return [NamedEdge(sender.node, receiver.node, letter) for letter in ("qkv" if is_joint else [into])]


def _ends(item: Any, n_layers: int) -> tuple[End, End, str]:
    parts = item
    if hasattr(item, "src") and hasattr(item, "dest"):  # auto-circuit's own object.
        require(getattr(item, "seq_idx", None) is None, "an edge here is in or out at every position, and not at one")
        parts = item.src.name, item.dest.name
    elif isinstance(item, str) and "->" in item:
        parts = item[:200].split("->")
    elif isinstance(item, str) and len(hooks := _HOOK_WITH_INDEX.findall(item[:200])) == 2:
        parts = ["".join(hook) for hook in hooks]
    elif isinstance(item, Mapping):
        parts = [item.get(name) for name in ("sender", "receiver", "into")]
    if isinstance(parts, tuple | list) and len(parts) == 2 and _is_acdc_key(parts[0]):  # With its effect's size.
        parts = parts[0]
    if _is_acdc_key(parts):  # The receiver comes first.
        parts = f"{parts[2]}{parts[3]}", f"{parts[0]}{parts[1]}"
    require(
        isinstance(parts, tuple | list) and len(parts) >= 2 and parts[0] is not None and parts[1] is not None,
        f'an edge is (sender, receiver, into), such as ("L4H11", "L5H5", "k"), not {str(item)[:80]}',
    )
    has_input = len(parts) > 2 and not isinstance(parts[2], int | float)  # A number there is the edge's score.
    into = str(parts[2]).strip().lower()[:20] if has_input else ""
    return _end(parts[0], n_layers), _end(parts[1], n_layers), _INPUTS.get(into, into)


def _is_acdc_key(parts: Any) -> bool:
    return isinstance(parts, tuple | list) and len(parts) == 4 and all("hook_" in str(parts[at]) for at in (0, 2))


def _end(name: Any, n_layers: int | None = None) -> End:
    if not isinstance(name, str):
        return End(parse_node(name))
    word = name.strip().lower()
    if word.startswith("<") and word.endswith(">"):
        word = word[1:-1]
    hook, _, index = word.replace("(", "[").partition("[")
    if hook.strip() in _WHOLE_NAMES:
        return End(_WHOLE_NAMES[hook.strip()])
    if match := _HOOK.fullmatch(hook.strip()):
        return _hook_end(name, int(match[1]), match[2], re.findall(r"\d+", index), n_layers)
    into = ""
    if match := _WITH_INPUT.fullmatch(word):
        word, into = match[1], match[2] or match[3]
    if match := _HEAD.fullmatch(word):
        return End(Head(int(match[1]), int(match[2])), into)
    return End(parse_node(word if into or word != name.strip().lower() else name), into)


def _hook_end(name: str, layer: int, hook: str, numbers: list[str], n_layers: int | None) -> End:
    """One of TransformerLens's hook points. `numbers` are those of its index, in which only a head may be chosen."""
    if not numbers:
        if hook == "resid_pre" and layer == 0:
            return End(EMBED)
        if hook == "resid_post" and n_layers in (None, layer + 1):
            return End(LOGITS)
        if hook in ("mlp_in", "resid_mid"):
            return End(OtherNode("mlp", layer), "in")
        if hook == "mlp_out":
            return End(OtherNode("mlp", layer))
    elif len(numbers) == 1:
        head = Head(layer, int(numbers[0][:9]))
        if hook == "result":
            return End(head)
        if hook in ("q_input", "k_input", "v_input"):
            return End(head, hook[0])
        if hook in ("q", "k", "v"):
            return End(head, is_inner=True)
    raise CircuitsError(f"{name[:80]} is no node of this model's graph")
