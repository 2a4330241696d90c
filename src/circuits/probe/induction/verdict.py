"""The verdict, as it is given."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float

from circuits.probe.attention.head_scores import HeadScores
from circuits.probe.checks import FAIL, Check
from circuits.results import Result, to_json_value

_GUIDES = {"key": ("previous-token",), "query": ("duplicate-token",), "both": ("previous-token", "duplicate-token")}


@dataclass(frozen=True)
class PathEffect:
    """Into a `key` or `query`, `effect` is attention to the right token; into the `output`, logits. It goes
    `through` these relays."""

    sender: str
    receiver: str
    into: str
    effect: float
    through: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False, repr=False)
class Verdict(Result):
    """`verdict` is `confirmed`, `unconfirmed` (it predicts repeats, and a check failed) or `absent`."""

    verdict: str
    checks: tuple[Check, ...]
    scores: HeadScores
    accuracy_by_position: Float[np.ndarray, "n"]
    provenance: dict[str, Any]
    route: str | None = None
    induction_heads: tuple[str, ...] = ()
    suppressor_heads: tuple[str, ...] = ()
    previous_token_heads: tuple[str, ...] = ()
    positional_heads: tuple[str, ...] = ()
    duplicate_token_heads: tuple[str, ...] = ()
    edges: tuple[PathEffect, ...] = ()
    weight_evidence: dict[str, Any] | None = None
    notes: tuple[str, ...] = ()
    relays: tuple[str, ...] = ()

    @property
    def summary(self) -> str:
        """The verdict in a sentence."""
        model, accuracy = self.provenance["model"], self.checks[0].value
        if self.verdict == "absent":
            return f"{model} shows no induction: it predicts {accuracy:.0%} of a repeat, not far above chance."
        if self.verdict == "unconfirmed":
            failed = " and ".join(check.name for check in self.checks if check.status == FAIL)
            return f"{model} predicts {accuracy:.0%} of a repeat, but no circuit is confirmed: {failed} failed."
        count = len(self.induction_heads)
        heads = f"{self.induction_heads[0]} finds" if count == 1 else f"{count} heads find"
        sentence = f"{model} has an induction circuit: {heads} the token that came next last time"
        if self.route is not None:
            feeders = {"previous-token": self.previous_token_heads or self.positional_heads}
            feeders["duplicate-token"] = self.duplicate_token_heads
            guides = (
                f"the {kind} head {_some(feeders[kind], 1)}{' feeding them' * (len(feeders[kind]) > 1)}"
                for kind in _GUIDES[self.route]
            )
            sentence += f", guided by {' and by '.join(guides)}"
        return f"{sentence}{f', and relayed by {_some(self.relays, 3)}' if self.relays else ''}."

    def _rows(self) -> list[dict[str, Any]]:
        nested = ("measurements", "bars", "per_sequence")
        return [{key: value for key, value in vars(check).items() if key not in nested} for check in self.checks]

    def _content(self) -> dict[str, Any]:
        return {
            "summary": self.summary,
            **{key: to_json_value(value) for key, value in vars(self).items() if key != "scores"},
        }

    @classmethod
    def _restored(cls, content: dict[str, Any]) -> dict[str, Any]:
        """Earlier releases printed no scores."""
        return {} if "scores" in content else {"scores": {"heads": [], "provenance": content["provenance"]}}

    def _also(self) -> dict[str, Any]:
        return {"scores": self.scores}

    def _summary(self) -> str:
        lines = [f"{self.verdict}: {self.summary}"]
        lines += [f"  {check.name} [{check.status.replace('_', ' ')}]: {check.summary}" for check in self.checks]
        return "\n".join([*lines, *(f"  {note}" for note in self.notes)])


def _some(names: tuple[str, ...], most: int) -> str:
    shown = [*names[:most], *[f"{len(names) - most} more"] * (len(names) > most)]
    return " and ".join(filter(None, (", ".join(shown[:-1]), shown[-1])))
