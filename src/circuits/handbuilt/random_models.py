"""Draws random hand-built models whose induction circuit is known, to test methods of finding circuits on many shapes.

A model has the *key route* (K-composition: a previous-token head feeds the induction heads' keys), the *query route*
(Q-composition: a duplicate-token head feeds their queries), both, or a broken key route and so no circuit. The parts
of a route are drawn independently:

1. One or two *feeders* in layer 0: the previous-token or duplicate-token heads.
2. Up to two *relays*: heads or MLPs that only pass on what the node before them wrote.
3. A *team* of induction heads, of one of the kinds in `TEAM_CHANCES`.
4. Up to two more relays, which lead to the logits.

Then come one to four *decoys*, which resemble parts of a circuit and do not help the prediction. A *wide* model gets
over a hundred more. Last, the model is disguised: its heads are shuffled, its residual basis is rotated, and its
weights get a little noise.

Nodes talk through *blocks*: named ranges of the residual stream, each of which holds one thing one-hot. `Match` is a
term of a head's attention score that compares two blocks, and `Copy` adds one block to another.

Each head or MLP is a `PlantedNode(component, label, role)`, with the ground truth: the label of its attention pattern,
and its role in the circuit. Either is None where it has none.

A seed names a model only as long as the random draws stay in their order.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise
from math import ceil
from typing import TypeVar

import numpy as np

from circuits.errors import require_seed
from circuits.handbuilt import rules
from circuits.handbuilt.components import POSITION, TOKEN, Copy, Head, Match, Mlp
from circuits.handbuilt.planted_models import DISGUISE_NOISE, Design, Planted, PlantedNode, build_planted
from circuits.handbuilt.rules import GAIN, SHARPNESS

VOCAB_SIZE = 26  # Tokens, of which token 0 is the BOS.
N_CTX = VOCAB_SIZE  # Positions. There are as many as tokens, so that any block can hold either.
# The block for predictions, which the unembedding reads and amplifies. If predictions went into the token block, later
# heads would mistake them for input tokens.
OUTPUT = "output"

ROUTE_CHANCES = {"key": 0.5, "query": 0.2, "both": 0.2, None: 0.1}
TEAM_CHANCES = {
    "one": 0.3,  # A single head.
    "redundant": 0.2,  # Two or three equal heads, any of which is enough.
    "sharing": 0.25,  # Heads that each serve only their share of the vocabulary.
    "faint": 0.25,  # Heads whose attention is too weak for the label "induction", and whose outputs add up.
}
SECOND_FEEDER_CHANCE = 0.2
TWO_LAYER_TEAM_CHANCE = 0.3  # The chance that a team may span two layers, in a model with one route.
RELAY_COUNT_CHANCES = (0.5, 0.35, 0.15)  # Of 0, 1 and 2 relays. Drawn once before the team, and once after it.
SMALL_RELAY_COUNT_CHANCES = (0.75, 0.25, 0)  # Of 0, 1 and 2 relays, where a model has two routes.
MAX_TEAM_SIZE = 10  # Heads.
SMALL_MAX_TEAM_SIZE = 4  # Heads, where a model has two routes.
FAINT_SHARPNESS = 1.0  # The attention score by which a faint head's intended key beats the others.
FAINT_TEAM_GAIN = 12.0  # The gain of a faint team's heads together, which makes up for their weak attention.
WIDE_HEADS = 144  # As many as GPT-2 has.
# Every head leaks through the noise on its weights. With the usual amount, so many would drown a faint team.
WIDE_NOISE = 0.002
WIDE_COPIERS = 3  # Weak copiers that a wide model gains. Many of them would add up to a way of predicting the repeat.

# As a `Copy`'s gain, this copies every token but the BOS, to which heads attend when they have nothing to do.
_ALL_BUT_BOS = np.diag(np.arange(VOCAB_SIZE) > 0).astype(float)

Choice = TypeVar("Choice")


def random_planted(seed: int, *, wide: bool = False) -> Planted:
    """Draw a disguised hand-built model with a random induction mechanism and decoys, together with its ground truth.

    Args:
        seed: Decides the mechanism, the decoys and the disguise.
        wide: Fill the layers with further decoys, until the model has at least GPT-2's 144 heads.

    Returns:
        The `model`, a `description` of what was drawn, the `labels` of its heads' attention patterns, and its
        `circuit`, which has the keys of the JSON of `circuits.confirm`.

    Caveats:
        About one model in ten has no circuit. `labels` leaves out the heads whose pattern is too weak to have a sure
        label. The models have only 26 tokens and 26 positions.

    Example:
        >>> import circuits
        >>> drawn = circuits.handbuilt.random_planted(76)
        >>> drawn.circuit["verdict"], drawn.circuit["route"]
        ('confirmed', 'both')
    """
    seed = require_seed(seed)
    rng = np.random.default_rng(seed)
    draft = _ModelDraft(rng)
    route = _draw(rng, ROUTE_CHANCES)
    if route is None:
        draft.add_route("key", broken=True)
    elif route == "both":
        draft.add_route("key", small=True)
        draft.add_route("query", small=True)
    else:
        draft.add_route(route)
    draft.add_decoys()
    if wide:
        draft.fill_with_decoys()

    design = Design(
        description="; ".join(draft.phrases),
        blocks=draft.blocks,
        layers=[draft.layers[layer] for layer in range(max(draft.layers) + 1)],
        route=route,
        logits=Copy(OUTPUT, TOKEN, GAIN),
        noise=WIDE_NOISE if wide else DISGUISE_NOISE,
    )
    return build_planted(f"random-{seed}", design, disguise_rng=rng)


def _draw(rng: np.random.Generator, chances: Mapping[Choice, float]) -> Choice:
    """Draw one key of `chances`, with its value as the probability."""
    index = rng.choice(len(chances), p=list(chances.values()))
    return list(chances)[index]


def _induction_match(route: str, fed_block: str, n_feeders: int, sharpness: float) -> Match:
    """Return the score term that finds the position after the current token's earlier occurrence.

    `fed_block` holds the sum of the feeders' outputs: on the key route the previous token, and on the query route
    the position of the earlier occurrence. `not_at_start` subtracts 1 from the key at position 0, which follows no
    token. That cancels what a single feeder writes there.
    """
    score = sharpness / n_feeders
    if route == "key":
        return Match(TOKEN, fed_block, score, not_at_start=n_feeders == 1)
    return Match(fed_block, POSITION, score * np.eye(N_CTX, k=1))


def _draw_team(
    rng: np.random.Generator, kind: str, match_with_sharpness: Callable[[float], Match], target: str, max_size: int
) -> list[Head]:
    """Draw induction heads of one of the kinds in `TEAM_CHANCES`, which write their prediction into `target`."""
    if kind == "faint":
        n_heads = rng.integers(3, 2 + max_size // 2)
        faint_copy = Copy(TOKEN, target, FAINT_TEAM_GAIN / n_heads * _ALL_BUT_BOS)
        return [Head([match_with_sharpness(FAINT_SHARPNESS)], faint_copy)] * n_heads

    match = match_with_sharpness(SHARPNESS)
    copy = Copy(TOKEN, target, _ALL_BUT_BOS)
    if kind == "one":
        return [Head([match], copy)]
    if kind == "redundant":
        return [Head([match], copy)] * rng.integers(2, 4)

    # Sharing: each token but the BOS belongs to one head. On all other tokens, a head attends to position 0.
    n_heads = rng.integers(3, max_size + 1)
    head_of_token = np.concatenate([[-1], rng.permutation(VOCAB_SIZE - 1) % n_heads])
    is_first_position = np.arange(N_CTX) == 0
    heads = []
    for head in range(n_heads):
        idle_on_other_tokens = 3 * SHARPNESS * np.outer(head_of_token != head, is_first_position)
        heads.append(Head([match, Match(TOKEN, POSITION, idle_on_other_tokens)], copy))
    return heads


class _ModelDraft:
    """The blocks and layers of a model while it is being drawn. Add the routes first, and then the decoys."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng
        self.blocks = {TOKEN: VOCAB_SIZE, POSITION: N_CTX, OUTPUT: VOCAB_SIZE}
        self.layers: dict[int, list[PlantedNode]] = defaultdict(list)
        self.phrases: list[str] = []  # The parts of the model's description.
        # The decoys imitate these two. First, the block that each route's feeders write.
        self.feeder_blocks: list[str] = []
        # Second, for each route that is not broken: the earliest layer for its team, and the team's score term.
        self.induction_matches: list[tuple[int, Match]] = []

    def add_route(self, route: str, *, broken: bool = False, small: bool = False) -> None:
        """Add the "key" or the "query" route.

        A `broken` route has one induction head, which reads a block that nothing writes, and no relays. A `small`
        route has fewer relays and a smaller team, in one layer.
        """
        fed_block, n_feeders = self._add_feeders(route, broken=broken)
        relay_chances = SMALL_RELAY_COUNT_CHANCES if small else RELAY_COUNT_CHANCES
        n_relays_before, n_relays_after = self.rng.choice(3, size=2, p=relay_chances)
        if broken:
            n_relays_before = n_relays_after = 0

        blocks_before = [fed_block, *self._new_blocks(n_relays_before)]
        team_layer = 1 + self._add_relays(layer=0, chain=blocks_before, side="before")
        team_input = self._new_block() if broken else blocks_before[-1]
        match_with_sharpness = partial(_induction_match, route, team_input, n_feeders)

        kind = "one" if broken else _draw(self.rng, TEAM_CHANCES)
        blocks_after = [*self._new_blocks(n_relays_after), OUTPUT]
        max_size = SMALL_MAX_TEAM_SIZE if small else MAX_TEAM_SIZE
        heads = _draw_team(self.rng, kind, match_with_sharpness, target=blocks_after[0], max_size=max_size)
        last_team_layer = self._add_team(heads, kind, team_layer, broken=broken, small=small)

        self._add_relays(last_team_layer, blocks_after, side="after")
        if not broken:
            self.induction_matches.append((team_layer, match_with_sharpness(SHARPNESS)))

    def _new_block(self) -> str:
        """Add a block to the residual stream, and return its name."""
        name = f"block {len(self.blocks)}"
        self.blocks[name] = VOCAB_SIZE
        return name

    def _new_blocks(self, count: int) -> list[str]:
        return [self._new_block() for _ in range(count)]

    def _add_feeders(self, route: str, *, broken: bool) -> tuple[str, int]:
        """Add one or two equal feeders to layer 0, and return the block that they write and their number."""
        block = self._new_block()
        self.feeder_blocks.append(block)
        if route == "key":
            head = rules.previous_token(N_CTX, block)
            label = "previous_token"
        else:
            head = rules.duplicate_token(N_CTX, Copy(POSITION, block))
            label = "duplicate_token"
        n_feeders = 2 if self.rng.random() < SECOND_FEEDER_CHANCE else 1
        self.layers[0] += [PlantedNode(head, label, role=None if broken else f"{label}_heads")] * n_feeders

        route_phrase = f"a broken {route} route" if broken else f"a {route} route"
        feeders_phrase = "1 feeder" if n_feeders == 1 else f"{n_feeders} feeders"
        self.phrases.append(f"{route_phrase} with {feeders_phrase}")
        return block, n_feeders

    def _add_team(self, heads: list[Head], kind: str, first_layer: int, *, broken: bool, small: bool) -> int:
        """Put each of a team's heads into `first_layer` or the next, and return the last layer that has one."""
        has_clear_pattern = kind in ("one", "redundant") and not broken
        label = "induction" if has_clear_pattern else None
        role = None if broken else "induction_heads"
        n_layers = 1
        if not small and self.rng.random() < TWO_LAYER_TEAM_CHANCE:
            n_layers = 2
        head_layers = (first_layer + self.rng.integers(0, n_layers, size=len(heads))).tolist()
        for layer, head in zip(head_layers, heads, strict=True):
            self.layers[layer].append(PlantedNode(head, label, role))
        self.phrases.append("one head" if kind == "one" else f"{len(heads)} {kind} heads")
        return max(head_layers)

    def _add_relays(self, layer: int, chain: list[str], side: str) -> int:
        """Add a relay from each block of `chain` to the next, and return the layer that writes the last block.

        Heads in `layer` write the first block. `side` says whether the relays are "before" or "after" the team.
        """
        follows_head = True
        for source, target in pairwise(chain):
            is_mlp = bool(self.rng.integers(2))
            # An MLP can read its own layer's heads. Every other relay needs the next layer.
            if not (is_mlp and follows_head):
                layer += 1
            copy = Copy(source, target)
            if is_mlp:
                self.layers[layer].append(PlantedNode(Mlp(copy), label=None, role="relays"))
                self.phrases.append(f"an MLP {side} them")
            else:
                self.layers[layer].append(PlantedNode(_self_attending_head(copy), "positional", role="relays"))
                self.phrases.append(f"a head {side} them")
            follows_head = not is_mlp
        return layer

    def add_decoys(self) -> None:
        """Add one to four different decoys, without adding a layer."""
        candidates = self._draw_decoy_candidates()
        n_decoys = self.rng.integers(1, 5)
        for index in self.rng.choice(len(candidates), n_decoys, replace=False):
            phrase, layer, decoy = candidates[index]
            self.layers[layer].append(decoy)
            self.phrases.append(phrase)

    def fill_with_decoys(self) -> None:
        """Add decoy heads to every layer, until all layers are equally full and have `WIDE_HEADS` between them."""
        n_layers = max(self.layers) + 1
        for steps_back in self.rng.choice(np.arange(5, 14), WIDE_COPIERS, replace=False):
            copier = rules.offset(N_CTX, int(steps_back), Copy(TOKEN, OUTPUT, 1 / GAIN))
            self.layers[int(self.rng.integers(n_layers))].append(PlantedNode(copier, "positional"))
        unread_block = self._new_block()
        for layer in range(n_layers):
            n_heads = sum(isinstance(node.component, Head) for node in self.layers[layer])
            n_missing = ceil(WIDE_HEADS / n_layers) - n_heads
            self.layers[layer] += [self._draw_filler(layer, unread_block) for _ in range(n_missing)]
        self.phrases.append(f"widened with decoys to {n_layers * ceil(WIDE_HEADS / n_layers)} heads")

    def _draw_filler(self, layer: int, unread_block: str) -> PlantedNode:
        """Draw a head that attends as a part of a circuit would, and writes nothing that is read."""
        sign = float(self.rng.choice([-1, 1]))  # So that dozens of them do not add up to one huge vector.
        token_copy = Copy(TOKEN, unread_block, sign)
        fillers = [
            PlantedNode(rules.offset(N_CTX, 1, token_copy), "previous_token"),
            PlantedNode(rules.offset(N_CTX, int(self.rng.integers(2, 14)), token_copy), "positional"),
            PlantedNode(rules.duplicate_token(N_CTX, Copy(POSITION, unread_block, sign)), "duplicate_token"),
            PlantedNode(_self_attending_head(Copy(self.feeder_blocks[0], unread_block, sign)), "positional"),
            PlantedNode(rules.local(N_CTX, 4), "local"),
            PlantedNode(rules.sink(N_CTX), "sink"),
        ]
        for team_layer, match in self.induction_matches:
            if layer >= team_layer:
                fillers.append(PlantedNode(Head([match], token_copy), "induction"))
        return fillers[self.rng.integers(len(fillers))]

    def _draw_decoy_candidates(self) -> list[tuple[str, int, PlantedNode]]:
        """Return every decoy that this model could have: its description, a layer for it, and the node."""
        last_layer = max(self.layers)
        unread_block = self._new_block()
        unread_relay = Copy(self.feeder_blocks[0], unread_block)
        unread_duplicate = rules.duplicate_token(N_CTX, Copy(POSITION, unread_block))
        weak_copier = rules.offset(N_CTX, int(self.rng.integers(5, 14)), Copy(TOKEN, OUTPUT, 1 / GAIN))
        for_any_layer = {
            "an unread previous-token head": PlantedNode(rules.previous_token(N_CTX, unread_block), "previous_token"),
            "an unread duplicate-token head": PlantedNode(unread_duplicate, "duplicate_token"),
            "an unread relay": PlantedNode(_self_attending_head(unread_relay), "positional"),
            "an unread MLP": PlantedNode(Mlp(unread_relay), label=None),
            "a weak copier at a fixed offset": PlantedNode(weak_copier, "positional"),
            "a local head": PlantedNode(rules.local(N_CTX, 4), "local"),
            "a sink": PlantedNode(rules.sink(N_CTX), "sink"),
        }
        candidates = []
        for phrase, decoy in for_any_layer.items():
            candidates.append((phrase, int(self.rng.integers(last_layer + 1)), decoy))

        if self.induction_matches:
            # Two more attend like the first route's team. One writes nothing, and one lowers the right token.
            team_layer, match = self.induction_matches[0]
            silent_layer = int(self.rng.integers(team_layer, last_layer + 1))
            candidates.append(("a silent induction pattern", silent_layer, PlantedNode(Head([match]), "induction")))
            suppressor = Head([match], Copy(TOKEN, OUTPUT, -_ALL_BUT_BOS / 8))
            suppressor_node = PlantedNode(suppressor, label="induction", role="suppressor_heads")
            candidates.append(("a suppressor", last_layer, suppressor_node))
        return candidates


def _self_attending_head(copy: Copy) -> Head:
    """Return a head that attends to its own position, and so copies within it as an MLP does."""
    return rules.offset(N_CTX, steps_back=0, copies=copy)
