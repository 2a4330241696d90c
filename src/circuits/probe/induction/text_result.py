"""The result of `circuits.study_text`: how ablating a set of heads changes the loss of each token of a text."""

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
    """The effect of a set of heads on a text, by kind of token. `to_frame()` has every token.

    In `A B ... A ?`, the token at `?` is of the kind "repeat" if it is B, and "misleading" if it is not. If A has not
    come before, it is "new". An effect is the rise in loss under ablation, in nats, so heads that help have a positive
    one.

    `kinds` and the `by_` tables have a row for each group of tokens. It holds their `share` of all tokens, their mean
    `loss`, `effect` and `random_effect`, and `excess`, which is `effect` minus `random_effect`. Each of these has the
    ends of its 95% interval in columns such as `effect_low` and `effect_high`. `tokens` is the group's size.

    Attributes:
        heads: The heads, or MLPs, that were ablated.
        random_heads: Random sets of as many other heads or MLPs. Their mean effect is `random_effect`.
        kinds: A row each for "repeat", "misleading" and "new".
        by_distance: Rows by kind, and by the distance back to the earlier A.
        by_match: Rows by kind, and by the length of the match: 1 for `A B ... A ?`, 2 for `X A B ... X A ?`.
        by_position: Rows by kind, and by position in the context. This is the in-context learning curve.
        passages: The places where the heads help most and hurt most.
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
    _table: TokenTable | None = None  # Every token's values. A study that was loaded from `--json` output has none.

    @property
    def summary(self) -> str:
        """The effect on repeated tokens, in a sentence."""
        repeats = self.kinds[0]
        model = self.provenance["model"]
        if not repeats["tokens"]:
            return "No pair of tokens repeats within a window of this text."
        if not self.heads:
            return f"{repeats['share']:.0%} of the tokens repeat a pair, and no head of {model} was ablated."
        ablated = self.heads[0] if len(self.heads) == 1 else f"{len(self.heads)} {self._noun}"
        sentence = (
            f"On the {repeats['share']:.0%} of tokens that repeat a pair, the loss of {model} changes by "
            f"{repeats['effect']:+z.2f} nats without {ablated}"
        )
        if self.random_heads:
            sentence += f", and by {repeats['random_effect']:+z.2f} without random ones"
        return f"{sentence}."

    @property
    def _noun(self) -> str:
        """The word for what was ablated: "heads" if all have names like L5H1, and otherwise "nodes"."""
        return "heads" if all(name.startswith("L") for name in self.heads) else "nodes"

    def to_frame(self) -> pd.DataFrame:
        """Return a table with a row for each predicted token."""
        require(self._table, "--json output has no row for each token: --csv and save_result keep them")
        assert self._table is not None
        return self._table.to_frame()

    def _json_fields(self) -> dict[str, Any]:
        return {"summary": self.summary, **super()._json_fields()}

    def _bulky_json_fields(self) -> dict[str, Any]:
        return {"table": self._table}

    @classmethod
    def _fields_from_json(cls, content: dict[str, Any]) -> dict[str, Any]:
        # JSON writes NaN as null. Under these keys a null is a true None, and under all others it becomes NaN again.
        nullable = ("source", "source_before", "source_token")
        tables = ("kinds", "by_distance", "by_match", "by_position", "passages")
        return {name: null_to_nan(content[name], nullable) for name in tables} | {"_table": content.get("table")}

    def _summary(self) -> str:
        lines = [self.summary]
        for row in self.kinds:
            if not row["tokens"]:
                continue
            line = f"  {row['kind']:<11}{row['share']:>4.0%}, loss {row['loss']:.2f}"
            if self.heads:
                line += f", effect {estimate_from_row(row, 'effect'):+z.2f}"
            if self.random_heads:
                line += f", random {estimate_from_row(row, 'random_effect'):+z.2f}"
            lines.append(line)
        lines += [f"  {note}" for note in self.notes]
        return "\n".join(lines)
