"""Models whose answer is known: real circuits, and decoys that a careless method takes for one."""

from dataclasses import dataclass, field, replace

import numpy as np
from transformer_lens.model_bridge import TransformerBridge

from circuits.errors import require_choice, require_seed
from circuits.handbuilt import rules
from circuits.handbuilt.builder import POSITION, TOKEN, Copy, Head, Mlp, reader, to_model, write_down
from circuits.handbuilt.rules import EARLIER, GAIN, PREVIOUS
from circuits.handbuilt.toy_model import N_CTX, VOCAB_SIZE

V, T = VOCAB_SIZE, N_CTX
PERIOD = 24  # The period of the usual test, which the shortcut is made to pass.
NOISE = 0.005
ROLES = (
    "induction_heads",
    "suppressor_heads",
    "previous_token_heads",
    "positional_heads",
    "duplicate_token_heads",
    "relays",
)


@dataclass(frozen=True)
class Planted:
    """A model and its ground truth. `labels` names the heads' patterns; `circuit` has the keys of a verdict's JSON."""

    name: str
    description: str
    labels: dict[str, str]
    circuit: dict[str, str | list[str] | None]
    model: TransformerBridge = field(repr=False)


@dataclass(frozen=True)
class Cast:
    """A head or an MLP, the label of its pattern if that is sure, and the verdict's list in which it belongs."""

    part: Head | Mlp
    label: str | None
    role: str | None = None


@dataclass(frozen=True)
class Design:
    description: str
    blocks: dict[str, int]
    layers: list[list[Cast]]
    route: str | None = "key"
    logits: Copy | None = None  # From another block than the token's.


def _designs() -> dict[str, Design]:
    previous = Cast(rules.previous_token(T), "previous_token", "previous_token_heads")
    induction = Cast(rules.induction(), "induction", "induction_heads")
    slot = {PREVIOUS: V}
    menagerie = [
        Cast(rules.offset(T, 3), "positional"),
        Cast(rules.local(T, 4), "local"),
        Cast(rules.sink(T), "sink"),
        Cast(Head(), "broad"),
        Cast(rules.duplicate_token(T), "duplicate_token"),
    ]
    return {
        "toy": Design("the plain circuit", slot, [[previous], [induction]]),
        "zoo": Design("the circuit among one head of every other kind", slot, [[previous, *menagerie], [induction]]),
        "shortcut": Design(
            f"copies from {PERIOD - 1} tokens back, which is right only when the period is {PERIOD}",
            {},
            [[Cast(rules.offset(T, PERIOD - 1, Copy(TOKEN, TOKEN, GAIN)), "positional")]],
            route=None,
        ),
        "silent": Design(
            "a second head attends like the induction head and writes nothing",
            slot,
            [[previous], [induction, Cast(rules.induction(gain=0), "induction")]],
        ),
        "negative": Design(
            "a second head attends like the induction head and lowers the token",
            slot,
            [[previous], [induction, Cast(rules.induction(gain=-GAIN / 2), "induction", "suppressor_heads")]],
        ),
        "unread": Design(
            "a second previous-token head writes where nothing reads",
            {**slot, "unread": V},
            [[previous, Cast(rules.previous_token(T, "unread"), "previous_token")], [induction]],
        ),
        "backup": Design(
            "two induction heads, so that ablating either alone changes no prediction",
            slot,
            [[previous], [induction, induction]],
        ),
        "query_route": Design(
            "a duplicate-token head writes the earlier position, and the query steps one past it",
            {EARLIER: T},
            [
                [Cast(rules.duplicate_token(T, Copy(POSITION, EARLIER)), "duplicate_token", "duplicate_token_heads")],
                [Cast(rules.one_past_earlier(T), "induction", "induction_heads")],
            ],
            route="query",
        ),
        "order_2": Design(
            "the circuit matches the last two tokens",
            {**slot, rules.slot(2): V},
            [
                [previous, Cast(rules.offset(T, 2, Copy(TOKEN, rules.slot(2))), "positional", "positional_heads")],
                [Cast(rules.induction(order=2), "induction", "induction_heads")],
            ],
        ),
    }


PLANTED = tuple(_designs())


def planted(name: str, *, disguise: int | None = None) -> Planted:
    """One of `PLANTED`. With a seed as `disguise`, its heads are shuffled within their layers, its residual
    basis is rotated at random, and every weight gets a little noise."""
    require_choice("the planted model", name, PLANTED)
    rng = None if disguise is None else np.random.default_rng(require_seed(disguise))
    return grown(name, _designs()[name], rng)


def grown(name: str, design: Design, disguise: np.random.Generator | None) -> Planted:
    heads = [[cast for cast in layer if isinstance(cast.part, Head)] for layer in design.layers]
    mlps = [[cast for cast in layer if isinstance(cast.part, Mlp)] for layer in design.layers]
    width = max(map(len, heads))
    heads = [layer + [Cast(Head(), "broad")] * (width - len(layer)) for layer in heads]
    if disguise:
        heads = [[layer[index] for index in disguise.permutation(width)] for layer in heads]
    layers = [[cast.part for cast in own + more] for own, more in zip(heads, mlps, strict=True)]
    weights = write_down(blocks := {TOKEN: V, POSITION: T} | design.blocks, layers)
    if design.logits:
        weights = replace(weights, W_U=design.logits.gain * reader(blocks, design.logits.source))
    if disguise:
        weights = weights.rotated(disguise).noisy(disguise, NOISE)

    nodes = [
        (f"L{at}H{index}" if index < width else f"MLP{at}", cast)
        for at, (own, more) in enumerate(zip(heads, mlps, strict=True))
        for index, cast in enumerate(own + more)
    ]
    return Planted(
        name,
        design.description,
        {node: cast.label for node, cast in nodes if cast.label},
        {
            "verdict": "confirmed" if design.route else "absent",
            "route": design.route,
            **{role: list(dict.fromkeys(node for node, cast in nodes if cast.role == role)) for role in ROLES},
        },
        to_model(weights, name),
    )
