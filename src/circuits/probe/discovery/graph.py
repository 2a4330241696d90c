"""A transformer as a graph, in which a circuit is a set of edges.

The nodes are the embedding, the heads, the MLPs and the logits. Every node reads the residual stream, which is the sum
of what all earlier nodes wrote. So an edge runs from each earlier node, its *sender*, to each *input* of a later one,
its *receiver*. A head has three inputs, "q", "k" and "v". Other nodes have one, "in".

Edges are numbered, and a circuit is a boolean mask over those numbers. An edge *dangles* if it lies on no path from the
embedding to the logits, and then it has no effect. A *ranking* lists edges' numbers, the best first.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.sparse import csr_array
from scipy.sparse.csgraph import breadth_first_order

from circuits.errors import require
from circuits.probe.nodes import EMBED, LOGITS, AnyNode, Edge, Head, OtherNode

Mask = Bool[np.ndarray, "edge"]
Scores = Float[np.ndarray, "edge"]
Ranking = Int[np.ndarray, "place"]
Input = tuple[AnyNode, str]


@dataclass(frozen=True)
class ModelShape:
    """All that decides a model's graph. The first three have an entry for each layer."""

    heads: Sequence[int]  # How many heads it has.
    mlps: Sequence[bool]  # Whether it has an MLP.
    parallel: Sequence[bool]  # Whether its MLP runs in parallel with its heads, and so does not read them.
    d_model: int


class Graph:
    """All nodes and edges of a model.

    Attributes:
        nodes: In the order in which the model runs them, from the embedding to the logits.
        index: Each node's place in `nodes`.
        inputs: Each input of each node, in the same order.
        sender: For each edge, its sender's place in `nodes`.
        receiver: For each edge, its receiver's place in `nodes`.
        input: For each edge, its place in `inputs`. The edges into one input have consecutive numbers.
    """

    def __init__(self, shape: ModelShape) -> None:
        self.shape = shape
        self.nodes: list[AnyNode] = [EMBED]
        self._n_senders: dict[Input, int] = {}  # Each input reads `nodes[:n_senders]`.
        for layer, n_heads in enumerate(shape.heads):
            n_before_layer = len(self.nodes)
            for head in range(n_heads):
                self.nodes.append(Head(layer, head))
                self._n_senders |= {(Head(layer, head), into): n_before_layer for into in "qkv"}
            if shape.mlps[layer]:
                mlp = OtherNode("mlp", layer)
                self._n_senders[mlp, "in"] = n_before_layer if shape.parallel[layer] else len(self.nodes)
                self.nodes.append(mlp)
        self._n_senders[LOGITS, "in"] = len(self.nodes)
        self.nodes.append(LOGITS)
        self.index = {node: index for index, node in enumerate(self.nodes)}
        self.inputs = list(self._n_senders)

        counts = np.array(list(self._n_senders.values()))
        first_edges = counts.cumsum() - counts
        self._first_edge = dict(zip(self.inputs, first_edges.tolist(), strict=True))
        self.input = np.repeat(np.arange(len(self.inputs)), counts)
        self.sender = np.arange(counts.sum()) - first_edges[self.input]
        self.receiver = np.array([self.index[node] for node, _ in self.inputs])[self.input]

    def __len__(self) -> int:
        """The number of edges."""
        return len(self.input)

    def everything(self) -> Mask:
        """The circuit that has every edge."""
        return np.ones(len(self), bool)

    def nothing(self) -> Mask:
        """The empty circuit."""
        return np.zeros(len(self), bool)

    def mask(self, edges: Iterable[int]) -> Mask:
        """The circuit of the edges that have these numbers."""
        circuit = np.zeros(len(self), bool)
        circuit[edges if isinstance(edges, np.ndarray) else list(edges)] = True
        return circuit

    def edge(self, number: int | np.integer) -> Edge:
        receiver, into = self.inputs[self.input[number]]
        return Edge(str(self.nodes[self.sender[number]]), str(receiver), into)

    def find(self, sender: AnyNode, receiver: AnyNode, into: str) -> int:
        """The number of an edge. One that the model does not have is refused."""
        for node in (sender, receiver):
            require(node in self.index, f"the model has no {node}")
        require(receiver != EMBED, "embed can only send")
        its_inputs = "q, k or v" if isinstance(receiver, Head) else '"in"'
        require((receiver, into) in self._n_senders, f"an edge goes into {its_inputs} of {receiver}, not {into!r}")
        require(
            self.index[sender] < self._n_senders[receiver, into],
            f"there is no edge from {sender} to {receiver}: it must come before",
        )
        return self._first_edge[receiver, into] + self.index[sender]

    def touching(self, nodes: Iterable[AnyNode]) -> Mask:
        """The edges into or out of these nodes."""
        is_given = np.zeros(len(self.nodes), bool)
        is_given[[self.index[node] for node in nodes]] = True
        return is_given[self.sender] | is_given[self.receiver]

    def among(self, nodes: Iterable[AnyNode]) -> Mask:
        """The edges among these nodes, the embedding and the logits."""
        return ~self.touching(set(self.nodes[1:-1]) - set(nodes))

    def heads_and_mlps(self, circuit: Mask) -> list[AnyNode]:
        """The nodes that a circuit's edges touch, without the embedding and the logits."""
        is_touched = np.zeros(len(self.nodes), bool)
        is_touched[self.sender[circuit]] = is_touched[self.receiver[circuit]] = True
        return [self.nodes[1 + index] for index in np.flatnonzero(is_touched[1:-1])]

    def connected(self, circuit: Mask) -> Mask:
        """The circuit without its dangling edges."""
        edges = np.flatnonzero(circuit)
        senders, receivers = self.sender[edges], self.receiver[edges]
        is_fed = self._reachable([self.index[EMBED]], senders, receivers)
        reaches_logits = self._reachable([self.index[LOGITS]], receivers, senders)
        return self.mask(edges[is_fed[senders] & reaches_logits[receivers]])

    def ranking(self, scores: Scores) -> Ranking:
        """All edges, in the order in which they join the circuit as a threshold on the scores is lowered.

        An edge joins once it lies on a whole path above the threshold. So hardly any of the top edges dangle.
        """
        return np.lexsort((-scores, -self._entry_scores(scores)))

    def top_circuit(self, ranking: Ranking, size: int) -> Mask:
        """The first `size` edges of a ranking, without those that dangle."""
        return self.connected(self.mask(ranking[:size]))

    def _entry_scores(self, scores: Scores) -> Scores:
        """For each edge, the lowest score on the best path through it from the embedding to the logits."""
        # The edges into each node after the embedding, as [input, sender].
        starts = np.searchsorted(self.receiver, np.arange(1, len(self.nodes) + 1))
        into_node = [scores[start:stop].reshape(-1, self.sender[stop - 1] + 1) for start, stop in pairwise(starts)]
        best_edges = dict(enumerate((edges.max(0) for edges in into_node), start=1))

        from_embedding, to_logits = np.full((2, len(self.nodes)), -np.inf)
        from_embedding[0] = to_logits[-1] = np.inf
        for node, best in best_edges.items():
            from_embedding[node] = np.minimum(from_embedding[: len(best)], best).max()
        for node, best in reversed(best_edges.items()):
            to_logits[: len(best)] = np.maximum(to_logits[: len(best)], np.minimum(to_logits[node], best))
        return np.minimum(scores, np.minimum(from_embedding[self.sender], to_logits[self.receiver]))

    def random_circuit(self, size: int, rng: np.random.Generator) -> Mask:
        """A random circuit of exactly so many edges, none of which dangles.

        Edges that were drawn freely would mostly dangle, and would be a control that any circuit beats. So this takes
        the top circuit of random scores, and then adds edges that keep it connected until it has its size.
        """
        entry = self._entry_scores(rng.random(len(self)))
        circuit = entry > np.sort(np.append(entry, -np.inf))[-1 - size]
        while circuit.sum() < size:
            n_missing = size - circuit.sum()
            used_nodes = [self.index[node] for node in (EMBED, LOGITS, *self.heads_and_mlps(circuit))]
            from_used, into_used = np.isin(self.sender, used_nodes), np.isin(self.receiver, used_nodes)
            among_used = from_used & into_used & ~circuit
            if n_missing > 1:
                choices = from_used & ~circuit
            elif among_used.any():
                choices = among_used
            else:  # The last edge would reach a new node, which takes two. Dropping embed → logits makes room.
                circuit[self.find(EMBED, LOGITS, "in")] = False
                choices = from_used & ~into_used
            edge = rng.choice(np.flatnonzero(choices))
            circuit[edge] = True
            if not into_used[edge]:  # It reaches a new node, which must send to the circuit too.
                onward = (self.sender == self.receiver[edge]) & into_used
                circuit[rng.choice(np.flatnonzero(onward))] = True
        return circuit

    def upstream(self, circuit: Mask, receivers: Iterable[AnyNode], into: str) -> set[AnyNode]:
        """The heads and MLPs that have a path, inside the circuit, into this input of these receivers."""
        inputs = [self.inputs.index((node, into)) for node in receivers]
        direct_senders = self.sender[circuit & np.isin(self.input, inputs)]
        return self._heads_and_mlps_among(self._reachable(direct_senders, self.receiver[circuit], self.sender[circuit]))

    def downstream(self, circuit: Mask, senders: Iterable[AnyNode]) -> set[AnyNode]:
        """The heads and MLPs that these senders have a path to, inside the circuit."""
        from_senders = np.isin(self.sender, [self.index[node] for node in senders])
        direct_receivers = self.receiver[circuit & from_senders]
        reached = self._reachable(direct_receivers, self.sender[circuit], self.receiver[circuit])
        return self._heads_and_mlps_among(reached)

    def _heads_and_mlps_among(self, is_included: Bool[np.ndarray, "node"]) -> set[AnyNode]:
        return {self.nodes[index] for index in np.flatnonzero(is_included)} - {EMBED, LOGITS}

    def _reachable(
        self,
        starts: Sequence[int] | Int[np.ndarray, "start"],
        arrows_from: Int[np.ndarray, "arrow"],
        arrows_to: Int[np.ndarray, "arrow"],
    ) -> Bool[np.ndarray, "node"]:
        """The nodes that can be reached from any of the starts by following these arrows, the starts included."""
        root = len(self.nodes)  # An extra node with an arrow to each start, so that one search covers them all.
        rows = np.concatenate([arrows_from, np.full(len(starts), root)])
        columns = np.concatenate([arrows_to, starts])
        adjacency = csr_array((np.ones(len(rows)), (rows, columns)), shape=(root + 1, root + 1))
        is_reached = np.zeros(root + 1, bool)
        is_reached[breadth_first_order(adjacency, root, return_predecessors=False)] = True
        return is_reached[:root]
