"""The results of `faithfulness` and `discover`: how faithful a circuit is, and the circuit itself.

The methods with a leading underscore serve `Result`, which makes a table, JSON and a repr of them: `_rows` is the
table, `_json_fields` the JSON, `_fields_from_json` reads back what `_json_fields` reshaped, and `_summary` is the repr.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jaxtyping import Float, Int32

from circuits.errors import require, require_count
from circuits.probe.discovery import graph_files
from circuits.probe.discovery.example_text import example_lines
from circuits.probe.discovery.graph import Graph, ModelShape
from circuits.probe.nodes import Edge, execution_order, parse_node
from circuits.probe.stats import estimate_from_row
from circuits.results import Result, null_to_nan
from circuits.store import disk, outputs

Figures = dict[str, float]  # `faithfulness` and `kl`, each also with the ends of its interval, `_low` and `_high`.
# What is run: the circuit, and its three controls. Random circuits have as many edges as the circuit.
CONDITIONS = {
    "circuit": "the circuit alone",
    "random": "random circuits",
    "removed": "all but the circuit",
    "random_removed": "all but random ones",
}
STORED_EDGES = 10_000  # The top of the ranking that a result's JSON keeps, unless the circuit is larger.


@dataclass(frozen=True, eq=False, repr=False)
class Faithfulness(Result):
    """How much of a model's behaviour on a task a circuit keeps.

    Faithfulness is (circuit − empty circuit) / (whole model − empty circuit), on the mean of the metric. The KL is the
    divergence of the circuit's predictions from the whole model's, in nats.
    """

    size: int  # The number of edges.
    conditions: dict[str, Figures]  # For the circuit and its controls; the keys are those of CONDITIONS.
    metric: str
    clean: float  # The mean metric of the whole model.
    corrupt: float  # That of the empty circuit.
    empty_kl: float  # The KL of the empty circuit, in which every edge is closed.
    provenance: dict[str, Any]
    notes: tuple[str, ...]
    per_example: dict[str, Float[np.ndarray, "example"]]  # Numbers whose means are the "faithfulness" and the "kl".

    @property
    def faithfulness(self) -> float:
        """The circuit's own, or NaN if it was not measured."""
        return self.conditions.get("circuit", {}).get("faithfulness", np.nan)

    @property
    def kl(self) -> float:
        """The circuit's own, or NaN if it was not measured."""
        return self.conditions.get("circuit", {}).get("kl", np.nan)

    @property
    def summary(self) -> str:
        """The result in a sentence."""
        return self._sentence(with_interval=False)

    def _sentence(self, with_interval: bool) -> str:
        edges = f"{self.size:,} of the {self.provenance['edges']:,} edges of {self.provenance['model']}"
        if np.isnan(self.faithfulness):
            return f"{edges} have a KL of {self.kl:z.2g} nats, and no faithfulness: clean and corrupt score the same."
        faithfulness = estimate_from_row(self.conditions["circuit"], "faithfulness")
        kept = faithfulness if with_interval else faithfulness.value
        return f"{edges} keep {kept:z.0%} of the task's effect, at a KL of {self.kl:z.2g} nats."

    def _rows(self) -> list[dict[str, Any]]:
        return [{"condition": name, **figures} for name, figures in self.conditions.items()]

    def _json_fields(self) -> dict[str, Any]:
        return {"summary": self.summary, "faithfulness": self.faithfulness, "kl": self.kl, **super()._json_fields()}

    def _summary(self) -> str:
        lines = [self.summary]
        for name, figures in self.conditions.items():
            faithfulness, kl = estimate_from_row(figures, "faithfulness"), estimate_from_row(figures, "kl")
            lines.append(f"  {CONDITIONS[name]:<21}faithfulness {faithfulness:z.2f}, KL {kl:z.3f}")
        lines += [f"  {note}" for note in self.notes]
        return "\n".join(lines)


@dataclass(frozen=True, eq=False, repr=False)
class Circuit(Faithfulness):
    """A circuit that a search found, with its faithfulness on held-out examples.

    Attributes:
        status: "found"; "not_found", in which case the edges are the nearest miss; or "no_behaviour", if the model
            does not do the task. A search for a given number of edges gives "found" however unfaithful they are.
        interrupted: Whether Ctrl-C ended the search. The scores may then only rank the edges.
        accuracy: The share of the task's predictions in which the whole model's top token is the answer.
        example: The task's first example: its `clean` and `corrupt` tokens, the `positions` that are read, the
            `answer` and any `wrong_answer` that are scored, and the model's top tokens there, as `predicted`.
        edges: As (sender, receiver, into), the strongest first. `into` is a head's "q", "k" or "v", or else "in".
        backups: Edges outside the circuit that take over when a node of it is knocked out: resample-ablated.
        replaces: For each backup, the nodes that were knocked out when it took over. If it starts at one of them, only
            that node's outgoing edges in the circuit were.
        scores: For an edge, the faithfulness that is lost when it alone is cut. For a backup, that loss while the nodes
            that it replaces are knocked out. In a large circuit only the best-ranked are exact, as a note then says.
        curve: Rows of `edges`, `faithfulness` and `kl`, for this circuit and for `at` each of MIB's ten sizes.
        cmd: MIB's area between that curve and 1. Lower is better.
        cpr: MIB's area under it.
        labels: Each head's attention pattern, such as "induction", as seen on repeated random tokens.
    """

    status: str
    interrupted: bool
    accuracy: float
    example: dict[str, Any]
    edges: tuple[Edge, ...]
    backups: tuple[Edge, ...]
    replaces: dict[Edge, tuple[str, ...]]
    scores: dict[Edge, float]
    curve: tuple[Figures, ...]
    cmd: float
    cpr: float
    labels: dict[str, str]
    _shape: ModelShape = field(repr=False)
    _ranking: Int32[np.ndarray, "place"] = field(repr=False)  # Edges' numbers in the model's graph, the best first.
    _COLUMNS_IF_EMPTY = (*Edge._fields, "score")

    @property
    def nodes(self) -> tuple[str, ...]:
        """Its heads and MLPs, in the model's order."""
        return self._nodes_of(self.edges)

    def _sentence(self, with_interval: bool) -> str:
        if self.status == "no_behaviour":
            return (
                f"{self.provenance['model']} does not do this task, so there was no search: {self.metric} is "
                f"{self.clean:z.2f} on the clean prompts and {self.corrupt:z.2f} on the corrupt ones."
            )
        if self.interrupted and not self.edges:
            return "The search was interrupted at its start."
        if not self.conditions:
            return f"{self.size:,} of the {self.provenance['edges']:,} edges were chosen, and not measured."
        measured = super()._sentence(with_interval)
        if self.interrupted:
            return f"The search was interrupted. So far, {measured}"
        if self.status == "not_found":
            return f"No faithful circuit was found. At best, {measured}"
        return measured

    def at(self, size: int) -> tuple[Edge, ...]:
        """Return the circuit of at most so many edges, from the search's ranking and without running the model.

        Args:
            size: How many of the top edges to take. Those that lie on no path to the logits are then dropped.

        Returns:
            Edges as `(sender, receiver, into)`, in the ranking's order. Each circuit is a part of all larger ones, and
            `at(self.size)` has this result's own edges. `circuits.faithfulness` measures it.

        Caveats:
            The ranking is best from an eighth to 1.4 times the size of this circuit. A result that was loaded
            from a file has only the top 10,000 edges, or none if it was saved before there were rankings.

        Example:
            >>> import circuits
            >>> circuit = circuits.discover(circuits.load("toy"))
            >>> set(circuit.at(4)) == set(circuit.edges), len(circuit.at(1000))
            (True, 12)
        """
        size = require_count("the size", size, low=0)
        require(self.status != "no_behaviour", f"there is no ranking: {self.summary}")
        with self._reporting_file_damage():
            graph = Graph(self._shape)
            top = graph_files.top_of_stored_ranking(graph, self._ranking, size)
            return tuple(map(graph.edge, top[graph.top_circuit(top, size)[top]]))

    def export(self, path: disk.PathLike, *, overwrite: bool = False) -> None:
        """Write the circuit and the ranking as a graph file of EAP-IG, which the MIB benchmark also takes.

        The circuit's edges are marked `in_graph`. The scores count down the ranking to 1, so that the top k by score
        are `at(k)`. They are not the edges' effects.

        Args:
            path: The JSON file to write.
            overwrite: Replace a file that is not an earlier export of this package.

        Returns:
            Nothing.

        Caveats:
            The file lists every edge of the model, so it is large for a large model. Where a result was loaded from a
            file, edges beyond its stored ranking have the score 0.

        Example:
            >>> import circuits, json, pathlib
            >>> model = circuits.load("toy")
            >>> circuits.discover(model).export("graph.json")
            >>> json.loads(pathlib.Path("graph.json").read_text())["edges"]["a0.h0->a1.h0<k>"]["in_graph"]
            True
        """
        require(self.edges, f"there is no circuit to export: {self.summary}")
        outputs.check_output_path(path, outputs.GRAPH, overwrite)
        graph = Graph(self._shape)
        numbers = [graph.find(parse_node(edge.sender), parse_node(edge.receiver), edge.into) for edge in self.edges]
        ranking = self._ranking if len(self._ranking) else np.array(numbers)
        graph_files.write_graph_file(path, graph, ranking, circuit=graph.mask(numbers))

    def _nodes_of(self, edges: tuple[Edge, ...]) -> tuple[str, ...]:
        """The heads and MLPs that these edges touch, in the model's order."""
        names = {name for edge in edges for name in (edge.sender, edge.receiver)} - {"embed", "logits"}
        return tuple(str(node) for node in sorted(map(parse_node, names), key=execution_order))

    def _backup_sentences(self) -> list[str]:
        """A sentence for each set of nodes that backup edges replace."""
        sentences = []
        for replaced in dict.fromkeys(self.replaces.values()):
            edges = tuple(edge for edge in self.backups if self.replaces[edge] == replaced)
            count = "1 backup edge takes" if len(edges) == 1 else f"{len(edges)} backup edges take"
            new_nodes = [node for node in self._nodes_of(edges) if node not in self.nodes]
            through = f", through {', '.join(new_nodes)}" if new_nodes else ""
            missing = " and ".join(replaced) or "a part of it"
            if any(edge.sender in replaced for edge in edges):
                missing = f"the circuit's edges from {missing}"
            sentences.append(f"Without {missing}, {count} over{through}.")
        return sentences

    def _listed(self, edges: tuple[Edge, ...]) -> list[dict[str, Any]]:
        """These edges as rows, with their scores."""
        return [edge._asdict() | {"score": self.scores[edge]} for edge in edges]

    def _rows(self) -> list[dict[str, Any]]:
        return self._listed(self.edges)

    def _summary(self) -> str:
        lines = [super()._summary()]
        if self.example and not np.isnan(self.accuracy):
            lines.append(f"The task: the model's top token is the answer {self.accuracy:.0%} of the time. For example,")
            lines += [f"  {line}" for line in example_lines(self.example, self.metric)]
        return "\n".join(lines)

    def _json_fields(self) -> dict[str, Any]:
        content = super()._json_fields()
        del content["scores"], content["replaces"]  # They are in the rows.
        backups = [
            row | {"replaces": self.replaces[edge]}
            for edge, row in zip(self.backups, self._listed(self.backups), strict=True)
        ]
        return content | {
            "edges": self._listed(self.edges),
            "backups": backups,
            "nodes": self.nodes,
            "shape": self._shape,
            "ranking": self._ranking[: max(STORED_EDGES, self.size)],
        }

    @classmethod
    def _fields_from_json(cls, content: dict[str, Any]) -> dict[str, Any]:
        restored: dict[str, Any] = {"edges": [], "backups": [], "scores": {}, "replaces": {}}
        for name in ("edges", "backups"):
            for row in null_to_nan(content[name]):
                edge = (row["sender"], row["receiver"], row["into"])
                restored[name].append(edge)
                restored["scores"][edge] = row["score"]
                if name == "backups":
                    restored["replaces"][edge] = row["replaces"]
        return restored | {"_shape": content["shape"], "_ranking": content["ranking"]}
