"""The results of `faithfulness` and `discover`: how faithful a circuit is, and the circuit itself.

The methods with a leading underscore serve `Result`, which makes a table, JSON and a repr of them: `_rows` is the
table, `_json_fields` the JSON, `_fields_from_json` reads back what `_json_fields` reshaped, and `_summary` is the repr.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jaxtyping import Float

from circuits.errors import require
from circuits.probe.discovery import graph_files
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
    empty_kl: float  # The KL of the empty circuit, in which every edge carries its value from the corrupt prompt.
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
        edges = f"{self.size:,} of the {self.provenance['edges']:,} edges of {self.provenance['model']}"
        if np.isnan(self.faithfulness):
            return f"{edges} have a KL of {self.kl:z.2g} nats, and no faithfulness: clean and corrupt score the same."
        return f"{edges} keep {self.faithfulness:z.0%} of the task's effect, at a KL of {self.kl:z.2g} nats."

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
        edges: As (sender, receiver, into), the strongest first. `into` is a head's "q", "k" or "v", or else "in".
        backups: Edges outside the circuit that take over when a node of it is knocked out: resample-ablated.
        scores: For an edge, the faithfulness that is lost when it alone is cut. For a backup, that loss while the node
            that it stands in for is knocked out. Where exact runs would cost too much, these are first-order estimates.
        curve: Rows of `edges`, `faithfulness` and `kl`, for circuits of several sizes.
        labels: Each head's attention pattern, such as "induction", as seen on repeated random tokens.
    """

    status: str
    interrupted: bool
    edges: tuple[Edge, ...]
    backups: tuple[Edge, ...]
    scores: dict[Edge, float]
    curve: tuple[Figures, ...]
    labels: dict[str, str]
    _shape: ModelShape = field(repr=False)
    _COLUMNS_IF_EMPTY = (*Edge._fields, "score")

    @property
    def nodes(self) -> tuple[str, ...]:
        """Its heads and MLPs, in the model's order."""
        return self._nodes_of(self.edges)

    @property
    def summary(self) -> str:
        """The result in a sentence."""
        if self.status == "no_behaviour":
            return (
                f"{self.provenance['model']} does not do this task, so there was no search: {self.metric} is "
                f"{self.clean:z.2f} on the clean prompts and {self.corrupt:z.2f} on the corrupt ones."
            )
        if self.interrupted and not self.edges:
            return "The search was interrupted at its start."
        if self.interrupted:
            return f"The search was interrupted. So far, {super().summary}"
        if self.status == "not_found":
            return f"No faithful circuit was found. At best, {super().summary}"
        return super().summary

    def export(self, path: disk.PathLike, *, overwrite: bool = False) -> None:
        """Write the circuit as a graph file of EAP-IG, which the MIB benchmark also takes.

        Args:
            path: The JSON file to write.
            overwrite: Replace a file that is not an earlier export of this package.

        Returns:
            Nothing.

        Caveats:
            The file lists every edge of the model, so it is large for a large model. Edges outside the circuit have
            the score 0, and the backups are among them.

        Example:
            >>> import circuits, json, pathlib
            >>> model = circuits.load("toy")
            >>> circuits.discover(model).export("graph.json")
            >>> json.loads(pathlib.Path("graph.json").read_text())["edges"]["a0.h0->a1.h0<k>"]["in_graph"]
            True
        """
        require(self.edges, f"there is no circuit to export: {self.summary}")
        outputs.check_output_path(path, outputs.GRAPH, overwrite)
        graph_files.write_graph_file(path, Graph(self._shape), {edge: self.scores[edge] for edge in self.edges})

    def _nodes_of(self, edges: tuple[Edge, ...]) -> tuple[str, ...]:
        """The heads and MLPs that these edges touch, in the model's order."""
        names = {name for edge in edges for name in (edge.sender, edge.receiver)} - {"embed", "logits"}
        return tuple(str(node) for node in sorted(map(parse_node, names), key=execution_order))

    def _listed(self, edges: tuple[Edge, ...]) -> list[dict[str, Any]]:
        """These edges as rows, with their scores."""
        return [edge._asdict() | {"score": self.scores[edge]} for edge in edges]

    def _rows(self) -> list[dict[str, Any]]:
        return self._listed(self.edges)

    def _json_fields(self) -> dict[str, Any]:
        content = super()._json_fields()
        del content["scores"]  # They are in the rows.
        return content | {
            "edges": self._listed(self.edges),
            "backups": self._listed(self.backups),
            "nodes": self.nodes,
            "shape": self._shape,
        }

    @classmethod
    def _fields_from_json(cls, content: dict[str, Any]) -> dict[str, Any]:
        restored: dict[str, Any] = {"edges": [], "backups": [], "scores": {}, "_shape": content["shape"]}
        for name in ("edges", "backups"):
            for row in null_to_nan(content[name]):
                edge = (row["sender"], row["receiver"], row["into"])
                restored[name].append(edge)
                restored["scores"][edge] = row["score"]
        return restored
