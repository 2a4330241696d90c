"""Which heads an analysis is about, and the random ones that it compares them with."""

from collections.abc import Iterable
from dataclasses import dataclass

from circuits.probe.attention.head_scores import HeadScores
from circuits.probe.induction import candidates
from circuits.probe.induction.verdict import Verdict
from circuits.probe.model.bridge.adapter import Adapter
from circuits.probe.nodes import AnyNode, Head, OtherNode, parse_head
from circuits.probe.tasks.generated.repeated_sequences import random_generator

_OWN = "The commands `text` and `profile` also take `heads` of your choice."
_NOTES = {
    "absent": f"The model shows no induction, so no heads were measured. {_OWN}",
    "unconfirmed": "The verdict is unconfirmed: these heads are only its candidates.",
}


@dataclass(frozen=True)
class StudiedHeads:
    nodes: tuple[AnyNode, ...]
    scores: HeadScores
    verdict: str | None = None  # Where they are a verdict's.
    spared: tuple[Head, ...] = ()
    search_missing: bool = False

    @classmethod
    def of(cls, verdict: Verdict) -> "StudiedHeads":
        feeders = verdict.previous_token_heads + verdict.positional_heads + verdict.duplicate_token_heads
        others = (*verdict.suppressor_heads, *feeders, *(name for name in verdict.relays if name[0] == "L"))
        search_missing = verdict.provenance.get("search_missing", False)
        return cls(_parsed(verdict.induction_heads), verdict.scores, verdict.verdict, _parsed(others), search_missing)

    @property
    def notes(self) -> tuple[str, ...]:
        notes = [_NOTES[self.verdict]] if self.verdict in _NOTES else []
        if self.verdict == "unconfirmed" and not self.nodes:
            notes = [f"The verdict found no induction heads, so none was measured. {_OWN}"]
        if self.search_missing:
            notes.append("The verdict's search for other shapes of circuit is missing for lack of memory.")
        return tuple(notes)

    def controls(self, adapter: Adapter, seed: int, draws: int) -> list[tuple[AnyNode, ...]]:
        """Random sets of as many other heads and MLPs. None has a part in induction that is known."""
        rng, heads = random_generator(seed, "control"), tuple(node for node in self.nodes if isinstance(node, Head))
        spared = {*self.spared, *_parsed(self.scores.heads("induction") + self.scores.heads("previous_token"))}
        drawn = (heads and candidates.controls(adapter, heads, spared, rng, draws)) or [()] * draws
        others = [mlp for mlp in adapter.mlps if mlp not in self.nodes]
        count = sum(isinstance(node, OtherNode) and node.kind == "mlp" for node in self.nodes)
        sets = [(*own, *(others[at] for at in sorted(rng.permutation(len(others))[:count]))) for own in drawn]
        return [one for one in sets if one]


def _parsed(names: Iterable[str]) -> tuple[Head, ...]:
    return tuple(map(parse_head, names))
