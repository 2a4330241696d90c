"""The result of `circuits.ov_table` and `circuits.qk_table`: a circuit of one head, as a table of tokens by tokens."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from jaxtyping import Float, Int

from circuits.errors import require
from circuits.probe.weights.token_circuits import OwnToken, rank_own_token
from circuits.results import Result, draw

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

_MIN_TOKENS_FOR_TOP_TEN = 50  # With fewer, more than a fifth of the tokens are among the top ten by chance.
_TOP_ENTRIES = 5  # Of each sign, in the repr and the JSON.


@dataclass(frozen=True, eq=False, repr=False)
class CircuitTable(Result):
    """A head's OV or QK circuit, with a row and a column for each of some tokens.

    Attributes:
        circuit: "ov": the row's token is attended to, and the entry is added to the logit of the column's.
            "qk": the row's token makes the query, the column's makes the key, and the entry is their attention score.
        head: The head, such as "L5H5".
        through: The earlier head whose output makes the key, or None.
        tokens: The text of each token, or its id if the model has no tokenizer.
        ids: The id of each token.
        table: The entries, in logits.
        notes: What the table leaves out on this model.
    """

    circuit: str
    head: str
    through: str | None
    tokens: tuple[str, ...]
    ids: Int[np.ndarray, "token"]
    table: Float[np.ndarray, "token token"]
    notes: tuple[str, ...]
    provenance: dict[str, Any]

    @property
    def top1(self) -> float:
        """The share of rows whose own token has the largest entry, with no tie."""
        return self._own_token.top1

    @property
    def top10(self) -> float:
        """The share of rows whose own token is among the ten largest entries."""
        return self._own_token.top10

    @property
    def bottom10(self) -> float:
        """The share of rows whose own token is among the ten smallest entries."""
        return self._own_token.bottom10

    @property
    def lead(self) -> float:
        """The mean, in logits, of a row's entry for its own token minus its largest other entry."""
        return self._own_token.lead

    @property
    def summary(self) -> str:
        """What the table shows, in a few sentences."""
        n_tokens = len(self.tokens)
        if self.circuit == "ov":
            own_token, unit = "the attended token's own logit", "logits"
        elif self.through:
            own_token, unit = f"the key where {self.through} has read the query's own token", "attention logits"
        else:
            own_token, unit = "the key of the query's own token", "attention logits"
        title = f"The {self._name} in {self.provenance['model']}, on {n_tokens:,} tokens"
        if not self.table.any():
            return f"{title}, is all zeros."
        ranks = f"{own_token} ranks first for {self.top1:.0%} of them"
        if n_tokens >= _MIN_TOKENS_FOR_TOP_TEN:
            ranks += f", in the top ten for {self.top10:.0%}, and in the bottom ten for {self.bottom10:.0%}"
        return f"{title}: {ranks}. Its lead over the best other is {self.lead:+z.2f} {unit}.{self._ov_meaning()}"

    def plot_beside(self, *others: CircuitTable) -> Figure:
        """Draw this table and others in one figure, two to a row.

        Args:
            *others: More results of `ov_table` or `qk_table`, of any models.

        Returns:
            A plotly figure with a heatmap for each table.

        Caveats:
            Each heatmap has a colour scale of its own, and shows 16 tokens of a table that has more than 50.

        Example:
            >>> import circuits
            >>> toy = circuits.load("toy")
            >>> figure = circuits.qk_table(toy, "L1H0", through="L0H0").plot_beside(circuits.ov_table(toy, "L1H0"))
            >>> len(figure.data)
            2
        """
        require(all(isinstance(other, CircuitTable) for other in others), "a table is drawn beside other tables only")
        return draw(SideBySide((self, *others)))

    @cached_property
    def _own_token(self) -> OwnToken:
        return rank_own_token(torch.tensor(self.table, device="cpu"))

    @property
    def _name(self) -> str:
        """Such as "QK circuit of L5H5 through L4H11"."""
        name = f"{self.circuit.upper()} circuit of {self.head}"
        if self.through:
            name += f" through {self.through}"
        if self.provenance["embedding"] == "raw":
            name += " (raw embeddings)"
        return name

    def _ov_meaning(self) -> str:
        """Return a sentence that calls the head a copier or a suppressor, if most of enough tokens say so."""
        if self.circuit != "ov" or len(self.tokens) < _MIN_TOKENS_FOR_TOP_TEN:
            return ""
        if self.top10 > 0.5:
            return f" {self.head} copies."
        if self.bottom10 > 0.5:
            return f" {self.head} suppresses copies."
        return ""

    def _top_entries(self) -> dict[str, list[dict[str, Any]]]:
        """Return the largest positive entries and the largest negative ones, each with its row's and column's token."""
        entries: dict[str, list[dict[str, Any]]] = {}
        for name, signed in (("highest", self.table.ravel()), ("lowest", -self.table.ravel())):
            count = min(_TOP_ENTRIES, signed.size)
            threshold = np.partition(signed, -count)[-count]
            candidates = np.flatnonzero((signed >= threshold) & (signed > 0))
            best = candidates[np.argsort(-signed[candidates], kind="stable")[:count]]
            entries[name] = [
                {"row": self.tokens[row], "column": self.tokens[column], "entry": float(self.table[row, column])}
                for row, column in zip(*np.unravel_index(best, self.table.shape), strict=True)
            ]
        return entries

    def _describe_entry(self, row: str, column: str, entry: float) -> str:
        if self.circuit == "ov":
            return f"attending to {row!r} {'raises' if entry > 0 else 'lowers'} {column!r} by {abs(entry):.2f}"
        key = f"where {self.through} has read" if self.through else "of"
        return f"the query of {row!r} gives the key {key} {column!r} {entry:+.2f}"

    def _rows(self) -> list[dict[str, Any]]:
        rows = []
        for index, entries in enumerate(self.table):
            others = np.where(np.arange(len(entries)) == index, -np.inf, entries)
            rows.append(
                {
                    "token": self.tokens[index],
                    "id": int(self.ids[index]),
                    "entry": float(entries[index]),
                    "rank": int((entries >= entries[index]).sum()),
                    "best_other": self.tokens[others.argmax()],
                    "lead": float(entries[index] - others.max()),
                }
            )
        return rows

    def _json_fields(self) -> dict[str, Any]:
        return {"summary": self.summary, **self._own_token._asdict(), **self._top_entries(), **super()._json_fields()}

    def _summary(self) -> str:
        lines = [self.summary]
        for name, entries in self._top_entries().items():
            if entries:
                lines.append(f"  The {name} entries:")
                lines += [f"    {self._describe_entry(**entry)}" for entry in entries]
        return "\n".join([*lines, *self.notes])


@dataclass(frozen=True)
class SideBySide:
    """Tables that are drawn in one figure."""

    tables: tuple[CircuitTable, ...]
