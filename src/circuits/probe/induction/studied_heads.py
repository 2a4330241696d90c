"""The heads that an analysis of text or of attention studies, and the random controls that it compares them with.

They are either the user's choice, which may include MLPs, or the induction heads that `circuits.confirm` names in its
verdict. A *control* is a random set of as many other heads and MLPs, ablated in their place.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from circuits.probe.attention.head_scores import HeadScores
from circuits.probe.induction.controls import draw_control_heads
from circuits.probe.induction.verdict import Verdict, feeder_names
from circuits.probe.model.bridge.adapter import Adapter
from circuits.probe.nodes import AnyNode, Head, OtherNode, parse_head
from circuits.probe.tasks.generated.repeated_sequences import random_generator

_CHOOSE_HEADS_HINT = "The commands `text` and `profile` also take `heads` of your choice."


@dataclass(frozen=True)
class StudiedHeads:
    """The nodes under study, and what is known of the model's other heads.

    Attributes:
        nodes: The heads and MLPs under study.
        scores: Every head's attention scores, and the label of its pattern, such as "induction".
        verdict: None if the user chose the nodes. Otherwise "absent" (the model does not predict repeats),
            "unconfirmed" (it does, but a causal check of the circuit failed) or "confirmed".
        other_circuit_heads: The verdict's other heads: *feeders*, which tell the induction heads where to look,
            *relays*, which pass a signal on, and *suppressors*, which attend like induction heads and lower the token.
        search_missing: Whether that verdict had to skip its circuit search for lack of memory.
    """

    nodes: tuple[AnyNode, ...]
    scores: HeadScores
    verdict: str | None = None
    other_circuit_heads: tuple[Head, ...] = ()
    search_missing: bool = False

    @classmethod
    def from_verdict(cls, verdict: Verdict) -> "StudiedHeads":
        """Take the induction heads of a verdict."""
        relay_heads = [name for name in verdict.relays if name.startswith("L")]  # The other relays are MLPs.
        return cls(
            nodes=_parse_heads(verdict.induction_heads),
            scores=verdict.scores,
            verdict=verdict.verdict,
            other_circuit_heads=_parse_heads([*verdict.suppressor_heads, *feeder_names(verdict), *relay_heads]),
            search_missing=verdict.provenance.get("search_missing", False),
        )

    @property
    def notes(self) -> tuple[str, ...]:
        """What the reader of a result should know about where these heads came from."""
        notes = []
        if self.verdict == "absent":
            notes.append(f"The model shows no induction, so no heads were measured. {_CHOOSE_HEADS_HINT}")
        elif self.verdict == "unconfirmed" and not self.nodes:
            notes.append(f"The verdict found no induction heads, so none was measured. {_CHOOSE_HEADS_HINT}")
        elif self.verdict == "unconfirmed":
            notes.append("The verdict is unconfirmed: these heads are only its candidates.")
        if self.search_missing:
            notes.append("The verdict's search for other shapes of circuit is missing for lack of memory.")
        return tuple(notes)

    def draw_controls(self, adapter: Adapter, seed: int, draws: int) -> list[tuple[AnyNode, ...]]:
        """Draw random sets of as many other heads and MLPs. No head with a known part in induction is drawn.

        Where the model has too few others, the sets are smaller, or there are none.
        """
        rng = random_generator(seed, "control")
        heads = tuple(node for node in self.nodes if isinstance(node, Head))
        labelled = _parse_heads(self.scores.heads("induction") + self.scores.heads("previous_token"))
        excluded = {*self.other_circuit_heads, *labelled}
        head_sets = draw_control_heads(adapter, heads, excluded, rng, draws) if heads else []
        if not head_sets:
            head_sets = [() for _ in range(draws)]

        n_mlps = len([node for node in self.nodes if isinstance(node, OtherNode) and node.kind == "mlp"])
        other_mlps = [mlp for mlp in adapter.mlps if mlp not in self.nodes]
        control_sets = []
        for head_set in head_sets:
            indices = sorted(rng.permutation(len(other_mlps))[:n_mlps])
            control_set = (*head_set, *(other_mlps[index] for index in indices))
            if control_set:
                control_sets.append(control_set)
        return control_sets


def _parse_heads(names: Iterable[str]) -> tuple[Head, ...]:
    return tuple(map(parse_head, names))
