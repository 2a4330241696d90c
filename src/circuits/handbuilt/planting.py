"""Models whose answer is known: real circuits, and decoys that a careless method takes for one."""

from dataclasses import dataclass, field

import numpy as np
from transformer_lens.model_bridge import TransformerBridge

from circuits.errors import require_choice, require_seed
from circuits.handbuilt import rules
from circuits.handbuilt.induction import N_CTX, VOCAB_SIZE
from circuits.handbuilt.kit import POSITION, TOKEN, Copy, Head, to_model, write_down
from circuits.handbuilt.rules import EARLIER, GAIN, PREVIOUS

V, T = VOCAB_SIZE, N_CTX
PERIOD = 24  # The period of the usual test, which the shortcut is made to pass.
NOISE = 0.005
ROLES = ("induction_heads", "suppressor_heads", "previous_token_heads", "positional_heads", "duplicate_token_heads")


@dataclass(frozen=True)
class Planted:
    """A model and its ground truth. `labels` names every head's pattern; `circuit` has the keys of a verdict's JSON."""

    name: str
    description: str
    labels: dict[str, str]
    circuit: dict[str, str | list[str] | None]
    model: TransformerBridge = field(repr=False)


@dataclass(frozen=True)
class _Cast:
    """A head with the label of its pattern, and the verdict's list in which it belongs, if any."""

    head: Head
    label: str
    role: str | None = None


@dataclass(frozen=True)
class _Design:
    description: str
    blocks: dict[str, int]
    layers: list[list[_Cast]]
    route: str | None = "key"


def _designs() -> dict[str, _Design]:
    previous = _Cast(rules.previous_token(T), "previous_token", "previous_token_heads")
    induction = _Cast(rules.induction(), "induction", "induction_heads")
    slot = {PREVIOUS: V}
    menagerie = [
        _Cast(rules.offset(T, 3), "positional"),
        _Cast(rules.local(T, 4), "local"),
        _Cast(rules.sink(T), "sink"),
        _Cast(Head(), "broad"),
        _Cast(rules.duplicate_token(T), "duplicate_token"),
    ]
    return {
        "toy": _Design("the plain circuit", slot, [[previous], [induction]]),
        "zoo": _Design("the circuit among one head of every other kind", slot, [[previous, *menagerie], [induction]]),
        "shortcut": _Design(
            f"copies from {PERIOD - 1} tokens back, which is right only when the period is {PERIOD}",
            {},
            [[_Cast(rules.offset(T, PERIOD - 1, Copy(TOKEN, TOKEN, GAIN)), "positional")]],
            route=None,
        ),
        "silent": _Design(
            "a second head attends like the induction head and writes nothing",
            slot,
            [[previous], [induction, _Cast(rules.induction(gain=0), "induction")]],
        ),
        "negative": _Design(
            "a second head attends like the induction head and lowers the token",
            slot,
            [[previous], [induction, _Cast(rules.induction(gain=-GAIN / 2), "induction", "suppressor_heads")]],
        ),
        "unread": _Design(
            "a second previous-token head writes where nothing reads",
            {**slot, "unread": V},
            [[previous, _Cast(rules.previous_token(T, "unread"), "previous_token")], [induction]],
        ),
        "backup": _Design(
            "two induction heads, so that ablating either alone changes no prediction",
            slot,
            [[previous], [induction, induction]],
        ),
        "query_route": _Design(
            "a duplicate-token head writes the earlier position, and the query steps one past it",
            {EARLIER: T},
            [
                [_Cast(rules.duplicate_token(T, Copy(POSITION, EARLIER)), "duplicate_token", "duplicate_token_heads")],
                [_Cast(rules.one_past_earlier(T), "induction", "induction_heads")],
            ],
            route="query",
        ),
        "order_2": _Design(
            "the circuit matches the last two tokens",
            {**slot, rules.slot(2): V},
            [
                [previous, _Cast(rules.offset(T, 2, Copy(TOKEN, rules.slot(2))), "positional", "positional_heads")],
                [_Cast(rules.induction(order=2), "induction", "induction_heads")],
            ],
        ),
    }


PLANTED = tuple(_designs())


def planted(name: str, *, disguise: int | None = None) -> Planted:
    """One of `PLANTED`. With a seed as `disguise`, its heads are shuffled within their layers, its residual
    basis is rotated at random, and every weight gets a little noise."""
    require_choice("the planted model", name, PLANTED)
    design = _designs()[name]
    width = max(map(len, design.layers))
    layers = [layer + [_Cast(Head(), "broad")] * (width - len(layer)) for layer in design.layers]
    if disguise is not None:
        disguise = require_seed(disguise)
        rng = np.random.default_rng(disguise)
        layers = [[layer[index] for index in rng.permutation(width)] for layer in layers]
    weights = write_down({TOKEN: V, POSITION: T, **design.blocks}, [[cast.head for cast in layer] for layer in layers])
    if disguise is not None:
        weights = weights.rotated(rng).noisy(rng, NOISE)

    heads = {f"L{layer}H{index}": cast for layer, casts in enumerate(layers) for index, cast in enumerate(casts)}
    return Planted(
        name,
        design.description,
        {head: cast.label for head, cast in heads.items()},
        {
            "verdict": "confirmed" if design.route else "absent",
            "route": design.route,
            **{role: [head for head, cast in heads.items() if cast.role == role] for role in ROLES},
        },
        to_model(weights, name),
    )
