"""Hand-built models with a planted, and so known, answer: real induction circuits, and decoys that resemble one.

They serve to test a method of finding circuits. A `Design` lists each layer's heads and MLPs, together with what a
correct analysis says about each. `build_planted` turns it into a model and its ground truth.

Heads are written as rules over *blocks*: named ranges of the residual stream, each of which holds one thing one-hot.
`Copy(source, target)` says which block a head adds to which.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
from transformer_lens.model_bridge import TransformerBridge

from circuits.errors import require_choice, require_seed
from circuits.handbuilt import rules
from circuits.handbuilt.builder import block_selector, model_weights, to_model
from circuits.handbuilt.components import POSITION, TOKEN, Copy, Head, Mlp
from circuits.handbuilt.rules import EARLIER_POSITION, GAIN, PREVIOUS
from circuits.handbuilt.toy_model import N_CTX, VOCAB_SIZE

# In tokens. The usual induction test repeats a segment of one fixed length. The design "shortcut" has no induction
# circuit, and still passes that test if the segment has this length.
FIXED_PERIOD = 24
DISGUISE_NOISE = 0.005  # The standard deviation added to each weight: no weight stays zero, and the circuit survives.
# The lists of nodes in the result of `circuits.confirm`, and so in the ground truth.
ROLES = (
    "induction_heads",
    "suppressor_heads",  # They attend like induction heads, and lower the right token's logit.
    "previous_token_heads",
    "positional_heads",  # They feed the induction heads a token from further back.
    "duplicate_token_heads",
    "relays",  # Heads and MLPs that only pass on what another node of the circuit wrote.
)


@dataclass(frozen=True)
class Planted:
    """A hand-built model and its ground truth.

    Attributes:
        labels: The kind of each head's attention pattern, as `circuits.score_heads` should label it.
        circuit: What `circuits.confirm` should return, under the keys of its JSON: "verdict" ("confirmed", or
            "absent" without a circuit), "route" (as in `Design`), and a list of nodes for each of `ROLES`.
    """

    name: str
    description: str
    labels: dict[str, str]
    circuit: dict[str, str | list[str] | None]
    model: TransformerBridge = field(repr=False)


@dataclass(frozen=True)
class PlantedNode:
    """A head or an MLP, with what a correct analysis says about it."""

    component: Head | Mlp
    label: str | None  # The kind of its attention pattern. None for an MLP, or a pattern too weak for a sure label.
    role: str | None = None  # Such as one of `ROLES`, or None if it is outside the circuit.


@dataclass(frozen=True)
class Design:
    """Everything from which a planted model is built.

    Attributes:
        blocks: The widths of its blocks. "token" and "position" are 64 wide unless they are listed.
        route: The input through which the induction heads read the earlier layer: "key" (K-composition), "query"
            (Q-composition) or "both". None if the model has no induction circuit.
        logits: Its `source` is the block that the unembedding reads, and its `gain` multiplies the logits. With None,
            the logits are the token block.
        noise: The standard deviation that a disguise adds to each weight.
    """

    description: str
    blocks: dict[str, int]
    layers: list[list[PlantedNode]]
    route: str | None = "key"
    logits: Copy | None = None
    noise: float = DISGUISE_NOISE


def _designs() -> dict[str, Design]:
    """Return the named designs."""
    toy_blocks = {PREVIOUS: VOCAB_SIZE}
    previous = PlantedNode(rules.previous_token(N_CTX), "previous_token", role="previous_token_heads")
    induction = PlantedNode(rules.induction(), "induction", role="induction_heads")

    other_kinds = [
        PlantedNode(rules.offset(N_CTX, 3), "positional"),
        PlantedNode(rules.local(N_CTX, 4), "local"),
        PlantedNode(rules.sink(N_CTX), "sink"),
        PlantedNode(Head(), "broad"),
        PlantedNode(rules.duplicate_token(N_CTX), "duplicate_token"),
    ]
    fixed_offset_copier = PlantedNode(rules.offset(N_CTX, FIXED_PERIOD - 1, Copy(TOKEN, TOKEN, GAIN)), "positional")
    silent_induction = PlantedNode(rules.induction(gain=0), "induction")
    suppressor = PlantedNode(rules.induction(gain=-GAIN / 2), "induction", role="suppressor_heads")
    unread_previous = PlantedNode(rules.previous_token(N_CTX, "unread"), "previous_token")

    duplicate = PlantedNode(
        rules.duplicate_token(N_CTX, Copy(POSITION, EARLIER_POSITION)), "duplicate_token", role="duplicate_token_heads"
    )
    induction_by_query = PlantedNode(rules.one_past_earlier(N_CTX), "induction", role="induction_heads")

    two_back_block = rules.token_block(2)
    two_back = PlantedNode(rules.offset(N_CTX, 2, Copy(TOKEN, two_back_block)), "positional", role="positional_heads")
    induction_on_two_tokens = PlantedNode(rules.induction(order=2), "induction", role="induction_heads")

    return {
        "toy": Design("the plain circuit", toy_blocks, [[previous], [induction]]),
        "zoo": Design(
            "the circuit among one head of every other kind",
            toy_blocks,
            [[previous, *other_kinds], [induction]],
        ),
        "shortcut": Design(
            f"copies from {FIXED_PERIOD - 1} tokens back, which is right only when the period is {FIXED_PERIOD}",
            {},
            [[fixed_offset_copier]],
            route=None,
        ),
        "silent": Design(
            "a second head attends like the induction head and writes nothing",
            toy_blocks,
            [[previous], [induction, silent_induction]],
        ),
        "negative": Design(
            "a second head attends like the induction head and lowers the token",
            toy_blocks,
            [[previous], [induction, suppressor]],
        ),
        "unread": Design(
            "a second previous-token head writes where nothing reads",
            toy_blocks | {"unread": VOCAB_SIZE},
            [[previous, unread_previous], [induction]],
        ),
        "backup": Design(
            "two induction heads, so that ablating either alone changes no prediction",
            toy_blocks,
            [[previous], [induction, induction]],
        ),
        "query_route": Design(
            "a duplicate-token head writes the earlier position, and the query steps one past it",
            {EARLIER_POSITION: N_CTX},
            [[duplicate], [induction_by_query]],
            route="query",
        ),
        "order_2": Design(
            "the circuit matches the last two tokens",
            toy_blocks | {two_back_block: VOCAB_SIZE},
            [[previous, two_back], [induction_on_two_tokens]],
        ),
    }


PLANTED = tuple(_designs())


def planted(name: str, *, disguise: int | None = None) -> Planted:
    """Build one of the named models whose circuit is known, together with its ground truth.

    Args:
        name: One of `PLANTED`: "toy", "zoo", "shortcut", "silent", "negative", "unread", "backup", "query_route"
            or "order_2".
        disguise: A seed. With one, the heads are shuffled within their layers, the residual basis is rotated at
            random, and every weight gets a little noise.

    Returns:
        The `model`, its `description`, the `labels` of its heads' attention patterns, and its `circuit`, which has
        the keys of the JSON of `circuits.confirm`.

    Caveats:
        A disguise changes the heads' names, so read the truth from the same object as the model. These models have
        no norms and very sharp attention: a method that is right on them can still fail on a trained model.

    Example:
        >>> import circuits
        >>> negative = circuits.handbuilt.planted("negative")
        >>> negative.circuit["induction_heads"], negative.circuit["suppressor_heads"]
        (['L1H0'], ['L1H1'])
    """
    require_choice("the planted model", name, PLANTED)
    disguise_rng = None if disguise is None else np.random.default_rng(require_seed(disguise))
    return build_planted(name, _designs()[name], disguise_rng)


def build_planted(name: str, design: Design, disguise_rng: np.random.Generator | None) -> Planted:
    """Build a design's model and its ground truth. With a generator, the model is disguised as in `planted`."""
    model, layers = build_design(name, design, disguise_rng)
    labels = {node_name: node.label for node_name, node in _named_nodes(layers) if node.label is not None}
    nodes = names_by_role(layers)
    circuit = {"verdict": "absent" if design.route is None else "confirmed", "route": design.route}
    return Planted(
        name, design.description, labels, {**circuit, **{role: nodes.get(role, []) for role in ROLES}}, model
    )


def build_design(
    name: str, design: Design, disguise_rng: np.random.Generator | None
) -> tuple[TransformerBridge, list[list[PlantedNode]]]:
    """Return a design's model, and its layers in the order in which their heads now stand."""
    layers = _pad_and_shuffle_heads(design.layers, disguise_rng)
    blocks = {TOKEN: VOCAB_SIZE, POSITION: N_CTX} | design.blocks
    weights = model_weights(blocks, [[node.component for node in layer] for layer in layers])
    if design.logits is not None:
        weights = replace(weights, W_U=design.logits.gain * block_selector(blocks, design.logits.source))
    if disguise_rng is not None:
        weights = weights.rotated(disguise_rng).noisy(disguise_rng, design.noise)
        blocks = {}  # In the rotated basis, no range of dimensions holds one thing.
    return to_model(weights, name, blocks), layers


def _pad_and_shuffle_heads(layers: list[list[PlantedNode]], rng: np.random.Generator | None) -> list[list[PlantedNode]]:
    """Return each layer as equally many heads and then its MLPs. The heads are shuffled only if there is an `rng`."""
    heads_by_layer = [[node for node in layer if isinstance(node.component, Head)] for layer in layers]
    n_heads = max(map(len, heads_by_layer))
    idle_head = PlantedNode(Head(), "broad")  # It attends evenly, and writes nothing.
    arranged = []
    for layer, heads in zip(layers, heads_by_layer, strict=True):
        padded = heads + [idle_head] * (n_heads - len(heads))
        if rng is not None:
            padded = [padded[index] for index in rng.permutation(n_heads)]
        mlps = [node for node in layer if isinstance(node.component, Mlp)]
        arranged.append(padded + mlps)
    return arranged


def names_by_role(layers: list[list[PlantedNode]]) -> dict[str, list[str]]:
    """Return the names of the nodes of each role that some node has."""
    names: dict[str, list[str]] = {}
    for name, node in _named_nodes(layers):
        if node.role is not None and name not in names.setdefault(node.role, []):
            names[node.role].append(name)
    return names


def _named_nodes(layers: list[list[PlantedNode]]) -> Iterator[tuple[str, PlantedNode]]:
    """Yield each node with its name. A layer's heads must come before its `Mlp`s, which are one MLP with one name."""
    for layer, nodes in enumerate(layers):
        for index, node in enumerate(nodes):
            yield f"L{layer}H{index}" if isinstance(node.component, Head) else f"MLP{layer}", node
