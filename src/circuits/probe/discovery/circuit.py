"""A circuit, and how faithful it is."""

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

Row = dict[str, float]  # `faithfulness` and `kl`, each also with `_low` and `_high`.
CONDITIONS = {
    "circuit": "the circuit alone",
    "random": "random circuits",
    "removed": "all but the circuit",
    "random_removed": "all but random ones",
}


@dataclass(frozen=True, eq=False, repr=False)
class Faithfulness(Result):
    """Faithfulness is (circuit − empty) / (whole − empty) on the mean `metric`, which is `clean` in the whole model
    and `corrupt` in the empty circuit. The KL is from the whole model, in nats.

    `conditions` has both, with intervals, for the circuit, for the model with the circuit `removed`, and the same
    for `random` circuits of equal `size`.
    """

    size: int
    conditions: dict[str, Row]
    metric: str
    clean: float
    corrupt: float
    empty_kl: float
    provenance: dict[str, Any]
    notes: tuple[str, ...]
    per_example: dict[str, Float[np.ndarray, "example"]]  # Each example's part in the faithfulness and the KL.

    @property
    def faithfulness(self) -> float:
        return self.conditions.get("circuit", {}).get("faithfulness", np.nan)

    @property
    def kl(self) -> float:
        return self.conditions.get("circuit", {}).get("kl", np.nan)

    @property
    def summary(self) -> str:
        """The result in a sentence."""
        whole = f"{self.size:,} of the {self.provenance['edges']:,} edges of {self.provenance['model']}"
        if np.isnan(self.faithfulness):
            return f"{whole} have a KL of {self.kl:z.2g} nats, and no faithfulness: clean and corrupt score the same."
        return f"{whole} keep {self.faithfulness:z.0%} of the task's effect, at a KL of {self.kl:z.2g} nats."

    def _rows(self) -> list[dict[str, Any]]:
        return [{"condition": name, **row} for name, row in self.conditions.items()]

    def _content(self) -> dict[str, Any]:
        return {"summary": self.summary, "faithfulness": self.faithfulness, "kl": self.kl, **super()._content()}

    def _summary(self) -> str:
        lines = [
            f"  {CONDITIONS[name]:<21}faithfulness {estimate_from_row(row, 'faithfulness'):z.2f}, "
            f"KL {estimate_from_row(row, 'kl'):z.3f}"
            for name, row in self.conditions.items()
        ]
        return "\n".join([self.summary, *lines, *(f"  {note}" for note in self.notes)])


@dataclass(frozen=True, eq=False, repr=False)
class Circuit(Faithfulness):
    """`status` is `found`, `not_found` (the edges are then the nearest miss) or `no_behaviour`.

    `edges` and `backups` come strongest first. An edge's score is the faithfulness that is lost when it alone is cut;
    a backup's, when the node that it stands in for is out. Those of an interrupted search may only rank the edges.
    `curve` has rows of `edges`, `faithfulness` and `kl`.
    """

    status: str
    interrupted: bool
    edges: tuple[Edge, ...]
    backups: tuple[Edge, ...]
    scores: dict[Edge, float]
    curve: tuple[Row, ...]
    labels: dict[str, str]
    _shape: ModelShape = field(repr=False)
    _ALWAYS = (*Edge._fields, "score")

    @property
    def nodes(self) -> tuple[str, ...]:
        """Its heads and MLPs, in the model's order."""
        return self._among(self.edges)

    @property
    def summary(self) -> str:
        model = self.provenance["model"]
        if self.status == "no_behaviour":
            return (
                f"{model} does not do this task, so there was no search: {self.metric} is {self.clean:z.2f} on the "
                f"clean prompts and {self.corrupt:z.2f} on the corrupt ones."
            )
        if self.interrupted:
            return "The search was interrupted" + (f". So far, {super().summary}" if self.edges else " at its start.")
        return "No faithful circuit was found. At best, " * (self.status == "not_found") + super().summary

    def export(self, path: disk.PathLike, *, overwrite: bool = False) -> None:
        """Writes EAP-IG's graph file, whose circuit leaves out the backups.

        A file that is no earlier export of this package is replaced only with `overwrite`.
        """
        require(self.edges, f"there is no circuit to export: {self.summary}")
        outputs.check(path, outputs.GRAPH, overwrite)
        graph_files.write(path, Graph(self._shape), {edge: self.scores[edge] for edge in self.edges})

    def _among(self, edges: tuple[Edge, ...]) -> tuple[str, ...]:
        names = {name for edge in edges for name in edge[:2]}
        return tuple(str(node) for node in sorted(map(parse_node, names - {"embed", "logits"}), key=execution_order))

    def _listed(self, edges: tuple[Edge, ...]) -> list[dict[str, Any]]:
        return [edge._asdict() | {"score": self.scores[edge]} for edge in edges]

    def _rows(self) -> list[dict[str, Any]]:
        return self._listed(self.edges)

    def _content(self) -> dict[str, Any]:
        content = {name: value for name, value in super()._content().items() if name != "scores"}
        return content | {
            "edges": self._rows(),
            "backups": self._listed(self.backups),
            "nodes": self.nodes,
            "shape": self._shape,
        }

    @classmethod
    def _restored(cls, content: dict[str, Any]) -> dict[str, Any]:
        rows = {name: null_to_nan(content[name]) for name in ("edges", "backups")}
        edges = {name: [tuple(row[key] for key in Edge._fields) for row in own] for name, own in rows.items()}
        scores = {edge: row["score"] for name in rows for edge, row in zip(edges[name], rows[name], strict=True)}
        return edges | {"scores": scores, "_shape": content["shape"]}
