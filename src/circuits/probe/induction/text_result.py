"""A study of running text, as it is given."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from circuits.errors import require
from circuits.probe.induction.token_table import Row, TokenTable
from circuits.probe.stats import estimate_from_row
from circuits.results import Result, null_to_nan

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False)
class TextStudy(Result):
    """Rows of `share`, `loss`, `effect`, `random_effect` and their difference `excess`, each with `_low` and `_high`.

    An effect is the rise in loss, in nats, so heads that help have a positive one. `to_frame()` has every token.
    """

    heads: tuple[str, ...]
    random_heads: tuple[tuple[str, ...], ...]
    kinds: tuple[Row, ...]
    by_distance: tuple[Row, ...]
    by_match: tuple[Row, ...]
    by_position: tuple[Row, ...]
    passages: tuple[Row, ...]
    notes: tuple[str, ...]
    provenance: dict[str, Any]
    _table: TokenTable | None = None

    @property
    def summary(self) -> str:
        repeat, model = self.kinds[0], self.provenance["model"]
        if not repeat["tokens"]:
            return "No pair of tokens repeats within a window of this text."
        if not self.heads:
            return f"{repeat['share']:.0%} of the tokens repeat a pair, and no head of {model} was ablated."
        which = self.heads[0] if len(self.heads) == 1 else f"{len(self.heads)} {self._noun}"
        others = f", and by {repeat['random_effect']:+z.2f} without random ones" * bool(self.random_heads)
        return (
            f"On the {repeat['share']:.0%} of tokens that repeat a pair, the loss of {model} changes by "
            f"{repeat['effect']:+z.2f} nats without {which}{others}."
        )

    @property
    def _noun(self) -> str:
        return "heads" if all(name.startswith("L") for name in self.heads) else "nodes"

    def to_frame(self) -> pd.DataFrame:
        """A row for each predicted token."""
        require(self._table, "--json output has no row for each token: --csv and save_result keep them")
        assert self._table is not None
        return self._table.frame()

    def _whole_frame(self) -> pd.DataFrame:
        return self.to_frame()

    def _content(self) -> dict[str, Any]:
        return {"summary": self.summary, **super()._content()}

    def _bulk(self) -> dict[str, Any]:
        return {"table": self._table}

    @classmethod
    def _restored(cls, content: dict[str, Any]) -> dict[str, Any]:
        nullable, rows = (
            ("source", "source_before", "source_token"),
            ("kinds", "by_distance", "by_match", "by_position", "passages"),
        )
        return {name: null_to_nan(content[name], nullable) for name in rows} | {"_table": content.get("table")}

    def _summary(self) -> str:
        lines = [self.summary]
        for row in (row for row in self.kinds if row["tokens"]):
            effects = [f"effect {estimate_from_row(row, 'effect'):+z.2f}"] * bool(self.heads)
            effects += [f"random {estimate_from_row(row, 'random_effect'):+z.2f}"] * bool(self.random_heads)
            lines.append(", ".join([f"  {row['kind']:<11}{row['share']:>4.0%}", f"loss {row['loss']:.2f}", *effects]))
        return "\n".join([*lines, *(f"  {note}" for note in self.notes)])
