"""A model as a graph. A circuit is a mask over its edges."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float

from circuits.errors import require
from circuits.probe.nodes import EMBED, LOGITS, AnyNode, Edge, Head, OtherNode

Mask = Bool[np.ndarray, "edge"]
Scores = Float[np.ndarray, "edge"]


@dataclass(frozen=True)
class ModelShape:
    """By layer: its heads, whether it has an MLP, and whether that runs beside the heads and does not read them."""

    heads: Sequence[int]
    mlps: Sequence[bool]
    parallel: Sequence[bool]
    d_model: int


class Graph:
    """Nodes are in the model's order. For each edge, `sender` and `receiver` index them, and `slot` indexes `slots`."""

    def __init__(self, shape: ModelShape) -> None:
        self.shape, self.nodes = shape, list[AnyNode]([EMBED])
        seen: dict[tuple[AnyNode, str], int] = {}  # How many nodes each input reads: always the first so many.
        for at, (count, mlp, parallel) in enumerate(zip(shape.heads, shape.mlps, shape.parallel, strict=True)):
            heads, earlier = [Head(at, head) for head in range(count)], len(self.nodes)
            seen |= {(head, into): earlier for head in heads for into in "qkv"}
            self.nodes += heads
            if mlp:
                seen[OtherNode("mlp", at), "in"] = earlier if parallel else len(self.nodes)
                self.nodes.append(OtherNode("mlp", at))
        seen[LOGITS, "in"] = len(self.nodes)
        self.nodes.append(LOGITS)
        self.index, self.slots = {node: index for index, node in enumerate(self.nodes)}, list(seen)
        counts = np.array(list(seen.values()))
        self.slot, starts = np.repeat(np.arange(len(counts)), counts), counts.cumsum() - counts
        self.sender = np.arange(counts.sum()) - starts[self.slot]
        self.receiver = np.array([self.index[node] for node, _ in self.slots])[self.slot]
        self._spans = {slot: (int(start), seen[slot]) for slot, start in zip(seen, starts, strict=True)}

    def __len__(self) -> int:
        return len(self.slot)

    def everything(self) -> Mask:
        return np.ones(len(self), bool)

    def mask(self, edges: Iterable[int]) -> Mask:
        chosen = np.zeros(len(self), bool)
        chosen[edges if isinstance(edges, np.ndarray) else list(edges)] = True
        return chosen

    def edge(self, index: int | np.integer) -> Edge:
        receiver, into = self.slots[self.slot[index]]
        return Edge(str(self.nodes[self.sender[index]]), str(receiver), into)

    def find(self, sender: AnyNode, receiver: AnyNode, into: str) -> int:
        for node in (sender, receiver):
            require(node in self.index, f"the model has no {node}")
        inputs = "q, k or v" if isinstance(receiver, Head) else '"in"'
        require(receiver != EMBED, "embed can only send")
        require((receiver, into) in self._spans, f"an edge goes into {inputs} of {receiver}, not {into!r}")
        start, count = self._spans[receiver, into]
        require(self.index[sender] < count, f"there is no edge from {sender} to {receiver}: it must come before")
        return start + self.index[sender]

    def touching(self, nodes: Iterable[AnyNode]) -> Mask:
        chosen = [self.index[node] for node in nodes]
        return np.isin(self.sender, chosen) | np.isin(self.receiver, chosen)

    def inner(self, circuit: Mask) -> list[AnyNode]:
        """Its heads and MLPs."""
        used = np.union1d(self.sender[circuit], self.receiver[circuit])
        return [self.nodes[index] for index in used if 0 < index < len(self.nodes) - 1]

    def connected(self, circuit: Mask) -> Mask:
        """Without the edges that lie on no path from the embedding to the logits."""
        edges = np.flatnonzero(circuit)
        fed = self._spread([0], self.sender[edges], self.receiver[edges])
        read = self._spread([len(self.nodes) - 1], self.receiver[edges], self.sender[edges])
        return self.mask(edges[fed[self.sender[edges]] & read[self.receiver[edges]]])

    def best(self, scores: Scores, most: int) -> Mask:
        """The longest run of top scores that leaves at most so many edges once dangling ones are dropped."""
        order, low, high = np.argsort(-scores, kind="stable"), 0, int((scores > -np.inf).sum())
        while low < high:
            middle = (low + high + 1) // 2
            low, high = (middle, high) if self.connected(self.mask(order[:middle])).sum() <= most else (low, middle - 1)
        return self.connected(self.mask(order[:low]))

    def drawn(self, size: int, rng: np.random.Generator) -> Mask:
        """A random circuit of exactly so many edges, of which none dangles."""
        circuit = self.best(rng.random(len(self)), size)
        while missing := size - circuit.sum():
            used = [self.index[node] for node in (EMBED, LOGITS, *self.inner(circuit))]
            fed, read = np.isin(self.sender, used), np.isin(self.receiver, used)
            if missing == 1 and not (fed & read & ~circuit).any():  # No edge is left among them: make room for two.
                circuit[self.find(EMBED, LOGITS, "in")], choices = False, fed & ~read
            else:
                choices = fed & ~circuit & (read | (missing > 1))
            circuit[edge := rng.choice(np.flatnonzero(choices))] = True
            if not read[edge]:  # It reaches a new node, which must send too.
                circuit[rng.choice(np.flatnonzero((self.sender == self.receiver[edge]) & read))] = True
        return circuit

    def upstream(self, circuit: Mask, receivers: Iterable[AnyNode], into: str) -> set[AnyNode]:
        """The nodes with a path into this input of these receivers."""
        slots = [self.slots.index((node, into)) for node in receivers]
        last = self.sender[circuit & np.isin(self.slot, slots)]
        return self._among(self._spread(last, self.receiver[circuit], self.sender[circuit]))

    def downstream(self, circuit: Mask, senders: Iterable[AnyNode]) -> set[AnyNode]:
        first = self.receiver[circuit & np.isin(self.sender, [self.index[node] for node in senders])]
        return self._among(self._spread(first, self.sender[circuit], self.receiver[circuit]))

    def _among(self, chosen: Bool[np.ndarray, "node"]) -> set[AnyNode]:
        return {self.nodes[index] for index in np.flatnonzero(chosen)} - {EMBED, LOGITS}

    def _spread(
        self, starts: Sequence[int] | np.ndarray, tails: np.ndarray, tips: np.ndarray
    ) -> Bool[np.ndarray, "node"]:
        reached, count = np.zeros(len(self.nodes), bool), -1
        reached[starts] = True
        while count < (count := int(reached.sum())):
            reached[tips[reached[tails]]] = True
        return reached
