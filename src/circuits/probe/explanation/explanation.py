"""The result of `explain`: a circuit told as groups of nodes, and as links between those."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from circuits.probe.discovery.circuit import Figures
from circuits.probe.stats import Estimate, estimate_from_row
from circuits.results import Result, null_to_nan

Row = dict[str, Any]
_MAY_BE_NULL = ("group", "reads", "writes", "promotes", "suppresses", "label_on_random_tokens", "position_in_example")


@dataclass(frozen=True, eq=False, repr=False)
class Explanation(Result):
    """A circuit as a mechanism.

    An `effect` is the faithfulness that the circuit loses when something is cut, and so carries what it did on the
    corrupt prompt. It is from an exact run on held-out examples, and `effect_low` and `effect_high` are its interval.

    Attributes:
        spans: The names of the task's spans.
        groups: Rows of `group` (its name, such as "G3"), `nodes`, `kind` ("heads" or "MLPs"), the spans that it `reads`
            and `writes` at, its `position_in_example`, its `sign`, its `attention` to what it reads, the span
            whose token it `promotes` or `suppresses`, its `effect`, the same in the whole model as `model_effect`, and
            a `summary`.
        links: Rows of `sender` and `receiver` (groups, "embed" or "logits"), `into`, the `span` at which most of it
            passes, its `flow` as estimated by gradients, and its `effect`.
        nodes: A row for each node in each of its groups, and one with no `group` for each other node. docs/explain.md
            lists their keys. Unless it `is_exact`, its `effect` is an estimate from gradients, with no interval.
        edges: Rows of `sender`, `receiver`, `into`, the `spans` at which the edge is placed, and its `flow`.
        conditions: The `faithfulness` and `kl`, with intervals, of the "circuit" as it was given, of the "placed" one,
            and of the circuit with only the nodes that are "grouped". It is empty if there was nothing to explain.
        remainder: The share of the circuit's faithfulness that is lost with the nodes in no group.
        unchanged: The spans whose tokens are the same in the clean and the corrupt prompt of every example.
        example: As in a `Circuit`, with the name of each token's span under `spans`.
        accuracy: The share of the examples in which the whole model's top token is the answer, or its deciding token.
        clean: The whole model's mean `metric` on the held-out examples.
        corrupt: The empty circuit's.
    """

    spans: tuple[str, ...]
    groups: tuple[Row, ...]
    links: tuple[Row, ...]
    nodes: tuple[Row, ...]
    edges: tuple[Row, ...]
    conditions: dict[str, Figures]
    remainder: float
    remainder_low: float
    remainder_high: float
    unchanged: tuple[str, ...]
    example: dict[str, Any]
    accuracy: float
    metric: str
    clean: float
    corrupt: float
    empty_kl: float
    provenance: dict[str, Any]
    notes: tuple[str, ...]
    _COLUMNS_IF_EMPTY = ("group", "nodes", "reads", "writes", "effect", "effect_low", "effect_high", "summary")

    @property
    def faithfulness(self) -> float:
        """That of the placed circuit, in which each edge is open only at its spans."""
        return self.conditions.get("placed", {}).get("faithfulness", np.nan)

    @property
    def kl(self) -> float:
        """The placed circuit's divergence from the whole model, in nats."""
        return self.conditions.get("placed", {}).get("kl", np.nan)

    @property
    def summary(self) -> str:
        """The result in two sentences."""
        if not self.conditions:
            return self._headline()
        if np.isnan(self.faithfulness):
            return f"{self._headline()} It has no faithfulness: clean and corrupt score the same on the held-out pairs."
        return (
            f"{self._headline()} Placed at their spans, its edges keep {self.faithfulness:z.0%} of the task's effect, "
            f"against {self.conditions['circuit']['faithfulness']:z.0%} at all positions."
        )

    def _headline(self) -> str:
        model = self.provenance["model"]
        if not self.conditions:
            return f"There is no circuit to explain in {model}: {self.provenance['nothing_to_explain']}."
        n_of_heads, n_of_mlps = (sum(group["kind"] == kind for group in self.groups) for kind in ("heads", "MLPs"))
        groups = f"{n_of_heads} group{'' if n_of_heads == 1 else 's'} of heads"
        if n_of_mlps:
            groups += f" and {n_of_mlps} of MLPs"
        return f"A circuit of {len(self.edges):,} edge{'' if len(self.edges) == 1 else 's'} in {model} has {groups}."

    def _remainder_sentence(self) -> str:
        n_weak = sum(row["group"] is None for row in self.nodes)
        if not n_weak:
            return "Every node is in a group."
        weak = "1 weak node is" if n_weak == 1 else f"{n_weak} weak nodes are"
        if np.isnan(self.remainder):  # The circuit has no faithfulness to share out.
            return f"{weak} in no group."
        remainder = Estimate(self.remainder, self.remainder_low, self.remainder_high)
        return f"{weak} in no group. This remainder holds {remainder:z.0%} of the circuit's faithfulness."

    def _blind_spot(self) -> str:
        """What the explanation cannot see."""
        sentence = "It cannot see what the corrupt prompts leave unchanged"
        if not self.unchanged:
            return f"{sentence}, such as the tokens' positions."
        return f"{sentence}: the tokens' positions, and the tokens themselves at {', '.join(self.unchanged)}."

    def _rows(self) -> list[Row]:
        return [
            {column: group[column] for column in self._COLUMNS_IF_EMPTY} | {"nodes": " ".join(group["nodes"])}
            for group in self.groups
        ]

    def _summary(self) -> str:
        lines = [self.summary]
        for group in self.groups:
            lines.append(f"  {group['group']}: {' '.join(group['nodes'])}")
            lines.append(f"    {group['summary']} Effect {estimate_from_row(group, 'effect'):+z.2f}.")
        if self.conditions:
            lines += [self._remainder_sentence(), self._blind_spot()]
        lines.append(f"The model's top token is the answer {self.accuracy:.0%} of the time.")
        return "\n".join([*lines, *self.notes])

    def _json_fields(self) -> dict[str, Any]:
        return {"summary": self.summary, "faithfulness": self.faithfulness, "kl": self.kl, **super()._json_fields()}

    @classmethod
    def _fields_from_json(cls, content: dict[str, Any]) -> dict[str, Any]:
        tables = ("groups", "links", "nodes", "edges")
        return {name: null_to_nan(content[name], nullable=_MAY_BE_NULL) for name in tables}
