"""What the tests of any proposed induction circuit have in common, from the sequences to the final verdict.

`circuits.confirm` tests up to two proposals for a model. The *direct circuit* is read off the attention patterns: heads
that attend like induction heads, and the heads that write straight into them. If it fails, a search over all edges
proposes another. Both are tested on the same *probe sequences* (random tokens in which one segment occurs twice), and
both name

- *induction heads*, which attend to the token that followed the current token before, and raise its logit;
- *suppressors*, which attend there too, and lower it;
- *feeders*, which tell the induction heads where to look, by one of two *routes*: "key" for previous-token heads that
  write into their keys, and "query" for duplicate-token heads that write into their queries;
- *relays*, which are other heads and MLPs that pass the signal on. The direct circuit has none.

There are five checks. *Behaviour*, that the model predicts the repeat, is made once. The four *causal* ones (necessity,
sufficiency, composition and copying) are made on each proposal.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from circuits.probe.checks import FAIL, NOT_APPLICABLE, PASS, Check
from circuits.probe.engine.experiment import Outcome
from circuits.probe.induction import controls, five_checks
from circuits.probe.induction.check_runs import PerSequence
from circuits.probe.induction.feeders import ROUTE_INPUTS, candidate_feeders
from circuits.probe.induction.questions import QUESTIONS
from circuits.probe.induction.verdict import Verdict
from circuits.probe.model.anatomy import folding
from circuits.probe.model.bridge.adapter import Adapter
from circuits.probe.nodes import AnyNode, Head, names
from circuits.probe.tasks.generated.repeated_sequences import RepeatedSequences, random_generator

_CONTROL_DRAWS = 10  # Random sets of heads that the induction heads are compared with.
_FED_WITHOUT_ATTENTION = (
    "No head feeds them directly. Earlier layers mix positions without attention and may do that work, but paths "
    "from those layers are not tested."
)


@dataclass(frozen=True)
class SharedEvidence:
    """What is known of a model once it has shown that it predicts repeats.

    Attributes:
        choosing_probes: The sequences on which feeders are chosen and single edges are measured.
        test_probes: The sequences on which the checks are made.
        intact_accuracy: For each test sequence, the share of its second copy that the model predicts.
        unrepeated_accuracy: The same with the first copy replaced by other random tokens, so that nothing repeats.
        draft: The verdict so far. It has every head's scores, the provenance and the check of behaviour.
    """

    adapter: Adapter
    seed: int
    choosing_probes: RepeatedSequences
    test_probes: RepeatedSequences
    intact_accuracy: PerSequence
    unrepeated_accuracy: PerSequence
    draft: Verdict

    def draw_controls(self, heads: tuple[Head, ...], excluded: Iterable[AnyNode]) -> list[tuple[Head, ...]]:
        """Draw random sets of other heads to compare `heads` with. A head that looks like a feeder is never drawn."""
        excluded = set(excluded)
        for route in ROUTE_INPUTS:
            excluded.update(candidate_feeders(self.draft.scores, route, heads))
        rng = random_generator(self.seed, "control")
        return controls.draw_control_heads(self.adapter, heads, excluded, rng, _CONTROL_DRAWS)

    def check_sufficiency(self, restoring: Outcome[str]) -> Check:
        """Judge the run named "restored", which has the first copy replaced and the induction heads' outputs intact."""
        restored_accuracy = restoring["restored"].values.mean(-1)
        return five_checks.check_sufficiency(self.intact_accuracy, self.unrepeated_accuracy, restored_accuracy)

    def check_copying(
        self, heads: tuple[Head, ...], suppressors: tuple[Head, ...], relays: tuple[AnyNode, ...] = ()
    ) -> Check:
        """Check that `heads` raise the right token.

        Without relays this is direct logit attribution, which needs the final norm to fold into the unembedding. On a
        model where it does not, the check is not applicable.
        """
        if not relays:
            reason = folding.why_not_foldable(self.adapter)
            if reason:
                return five_checks.unmeasurable_check("copying", reason)
        return five_checks.check_copying(self.adapter, self.test_probes, heads, suppressors, relays)

    def conclude(
        self,
        causal_checks: Sequence[Check],
        *,
        heads: tuple[Head, ...],
        suppressors: tuple[Head, ...],
        feeders_by_route: dict[str, tuple[Head, ...]],
        route: str,
    ) -> Verdict:
        """Complete the draft with the four causal checks and the heads' names. It is "confirmed" if no check failed."""
        checks = {check.name: check for check in (*self.draft.checks, *causal_checks)}
        # In a hybrid model, a convolution or a recurrence can take the feeders' place. Then finding none is no failure.
        lacks_feeders = checks["composition"].status == FAIL and not any(feeders_by_route.values())
        if lacks_feeders and layers_mixing_positions(self.adapter, before=max(heads).layer):
            checks["composition"] = Check("composition", NOT_APPLICABLE, _FED_WITHOUT_ATTENTION)
        confirmed = all(check.status != FAIL for check in checks.values())

        # Feeders of the keys are listed in two groups: "positional" heads, which look a fixed distance back other than
        # one token, and all the rest, as previous-token heads.
        key_feeders = feeders_by_route.get("key", ())
        positional = tuple(head for head in key_feeders if self.draft.scores["label"][head] == "positional")
        return replace(
            self.draft,
            verdict="confirmed" if confirmed else "unconfirmed",
            route=route if confirmed and checks["composition"].status == PASS else None,
            checks=tuple(checks.values()),
            induction_heads=names(heads),
            suppressor_heads=names(suppressors),
            previous_token_heads=names(head for head in key_feeders if head not in positional),
            positional_heads=names(positional),
            duplicate_token_heads=names(feeders_by_route.get("query", ())),
        )


def skip_remaining_checks(completed: list[Check], reason: str) -> tuple[Check, ...]:
    """Return all five checks: the `completed` ones, and the others marked as not applicable."""
    completed_names = {check.name for check in completed}
    remaining = [name for name in QUESTIONS if name not in completed_names]
    return (*completed, *(Check(name, NOT_APPLICABLE, reason) for name in remaining))


def layers_mixing_positions(adapter: Adapter, before: int) -> list[int]:
    """Return the layers below `before` that mix positions without attention, by a convolution or a recurrence."""
    return [index for index, layer in enumerate(adapter.layers[:before]) if layer.mixes_positions]
