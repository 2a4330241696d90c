"""Random planted models. A route is a feeder, relays, a team of induction heads and more relays, each drawn apart
from the others. A model has the key route, the query route, both or neither, among decoys."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np

from circuits.errors import require_seed
from circuits.handbuilt import rules
from circuits.handbuilt.builder import POSITION, TOKEN, Copy, Head, Match, Mlp
from circuits.handbuilt.planted_models import Cast, Design, Planted, grown
from circuits.handbuilt.rules import GAIN, SHARPNESS

V = T = 26
# Predictions have a block of their own, which the unembedding amplifies. In the token's, later heads would read them.
OUTPUT = "output"
ROUTES = {"key": 0.5, "query": 0.2, "both": 0.2, None: 0.1}
TEAMS = {"one": 0.3, "redundant": 0.2, "sharing": 0.25, "faint": 0.25}
FAINT, FAINT_GAIN = 1.0, 12.0  # The score by which a faint head's key leads, and the gain of all such heads together.
_OF_TOKENS = np.diag(np.arange(V) > 0).astype(float)  # Copies every token but the BOS, on which heads rest.


def random_planted(seed: int) -> Planted:
    """A disguised model whose mechanism and decoys are drawn from `seed`. Its `labels` leave out the heads whose
    pattern is too weak to have a sure label."""
    seed = require_seed(seed)
    plan = _Plan(np.random.default_rng(seed))
    route = plan.draw(ROUTES)
    for own in ("key", "query") if route == "both" else (route,):
        plan.route(own or "key", works=route is not None, alone=route != "both")
    plan.decoys()
    layers = [plan.layers[at] for at in range(max(plan.layers) + 1)]
    return grown(
        f"random-{seed}", Design("; ".join(plan.words), plan.blocks, layers, route, Copy(OUTPUT, TOKEN, GAIN)), plan.rng
    )


class _Plan:
    def __init__(self, rng: np.random.Generator) -> None:
        self.rng, self.blocks, self.words = rng, {TOKEN: V, POSITION: T, OUTPUT: V}, list[str]()
        self.layers: dict[int, list[Cast]] = defaultdict(list)
        self.finders: list[tuple[int, Match]] = []  # The layer of each working team, and how it finds its key.

    def draw(self, chances: dict[str | None, float] | dict[str, float]) -> str | None:
        return list(chances)[self.rng.choice(len(chances), p=list(chances.values()))]

    def block(self) -> str:
        name = f"block {len(self.blocks)}"
        self.blocks[name] = V
        return name

    def route(self, route: str, works: bool, alone: bool) -> None:
        """If it does not work, its feeders write where its heads do not read. One of two routes is smaller."""
        slot, kind = self.block(), "previous_token" if route == "key" else "duplicate_token"
        feeder = rules.previous_token(T, slot) if route == "key" else rules.duplicate_token(T, Copy(POSITION, slot))
        feeders = 1 + (self.rng.random() < 0.2)
        self.layers[0] += [Cast(feeder, kind, f"{kind}_heads" if works else None)] * feeders
        self.words.append(f"{'a' if works else 'a broken'} {route} route with {feeders} feeder{'s' * (feeders > 1)}")

        before, after = self.rng.choice(3, 2, p=[0.5, 0.35, 0.15] if alone else [0.75, 0.25, 0]) * works
        at, slot = self.relays(0, slot, [self.block() for _ in range(before)], "before")
        slot = slot if works else self.block()
        team, targets = self.draw(TEAMS) if works else "one", [*(self.block() for _ in range(after)), OUTPUT]

        def finding(score: float) -> Match:
            if route == "key":
                return Match(TOKEN, slot, score / feeders, not_at_start=feeders == 1)
            return Match(slot, POSITION, score / feeders * np.eye(T, k=1))

        heads = self.team(str(team), finding, targets[0], 10 if alone else 4)
        label = "induction" if team in ("one", "redundant") and works else None
        spread = at + 1 + self.rng.integers(0, 1 + (alone and self.rng.random() < 0.3), len(heads))
        for layer, head in zip(spread.tolist(), heads, strict=True):
            self.layers[layer].append(Cast(head, label, "induction_heads" if works else None))
        self.words.append("one head" if team == "one" else f"{len(heads)} {team} heads")
        self.relays(int(spread.max()), targets[0], targets[1:], "after")
        self.finders += [(at + 1, finding(SHARPNESS))] * works

    def team(self, team: str, finding: Callable[[float], Match], target: str, most: int) -> list[Head]:
        if team == "faint":
            count = self.rng.integers(3, 2 + most // 2)
            return [Head([finding(FAINT)], Copy(TOKEN, target, FAINT_GAIN / count * _OF_TOKENS))] * count
        copy = Copy(TOKEN, target, _OF_TOKENS)
        if team != "sharing":
            return [Head([finding(SHARPNESS)], copy)] * (1 if team == "one" else self.rng.integers(2, 4))
        count, start = self.rng.integers(3, most + 1), np.arange(T) == 0
        owner = np.concatenate([[-1], self.rng.permutation(V - 1) % count])
        rests = (Match(TOKEN, POSITION, 3 * SHARPNESS * np.outer(owner != own, start)) for own in range(count))
        return [Head([finding(SHARPNESS), rest], copy) for rest in rests]

    def relays(self, at: int, source: str, targets: list[str], where: str) -> tuple[int, str]:
        """Heads and MLPs that pass on what layer `at` wrote. Gives the layer and the block where it then is."""
        mlp = False
        for target in targets:
            follows, mlp = mlp, bool(self.rng.integers(2))
            at += follows or not mlp  # An MLP can read its own layer's heads.
            copy = Copy(source, target)
            self.layers[at].append(
                Cast(Mlp(copy), None, "relays") if mlp else Cast(rules.offset(T, 0, copy), "positional", "relays")
            )
            self.words.append(f"{'an MLP' if mlp else 'a head'} {where} them")
            source = target
        return at, source

    def decoys(self) -> None:
        unread, last = self.block(), max(self.layers)
        anywhere = {
            "an unread previous-token head": Cast(rules.previous_token(T, unread), "previous_token"),
            "an unread duplicate-token head": Cast(rules.duplicate_token(T, Copy(POSITION, unread)), "duplicate_token"),
            "an unread relay": Cast(rules.offset(T, 0, Copy("block 3", unread)), "positional"),
            "an unread MLP": Cast(Mlp(Copy("block 3", unread)), None),
            "a weak copier at a fixed offset": Cast(
                rules.offset(T, int(self.rng.integers(5, 14)), Copy(TOKEN, OUTPUT, 1 / GAIN)), "positional"
            ),
            "a local head": Cast(rules.local(T, 4), "local"),
            "a sink": Cast(rules.sink(T), "sink"),
        }
        decoys = [(name, int(self.rng.integers(last + 1)), cast) for name, cast in anywhere.items()]
        for at, finder in self.finders[:1]:
            lowering = Head([finder], Copy(TOKEN, OUTPUT, -_OF_TOKENS / 8))
            decoys.append(
                ("a silent induction pattern", int(self.rng.integers(at, last + 1)), Cast(Head([finder]), "induction"))
            )
            decoys.append(("a suppressor", last, Cast(lowering, "induction", "suppressor_heads")))
        for index in self.rng.choice(len(decoys), self.rng.integers(1, 5), replace=False):
            name, layer, cast = decoys[index]
            self.layers[layer].append(cast)
            self.words.append(name)
