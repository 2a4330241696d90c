"""Decide whether a model has an induction circuit, `[A][B] ... [A] -> [B]` (Elhage et al. 2021, Olsson et al. 2022).

The model is run on *probe sequences*: random tokens in which one segment occurs twice, so that only induction can
predict the second copy. Heads are always chosen on some sequences and tested on others. The steps of `make_verdict`:

1. Score every head's attention. The candidate *induction heads* attend to B and raise its logit.
2. Check the behaviour: does the model predict the repeat at all? If not, the verdict is "absent".
3. Make the four causal checks (necessity, sufficiency, composition and copying) on the *direct circuit*. In that,
   earlier heads write straight into the induction heads' keys or queries, and these write straight to the logits.
   If no check fails, the verdict is "confirmed".
4. If one fails, search the model's graph for the circuit, which may pass through other heads and MLPs, and make the
   same checks on what is found. If no circuit is found, or it fails a check too, the verdict is "unconfirmed".
"""

from dataclasses import replace

import numpy as np

from circuits import memory
from circuits.errors import require, require_count, require_seed, warn
from circuits.probe.attention.head_scores import HeadScores, score_on_repeats
from circuits.probe.checks import FAIL
from circuits.probe.engine import rounding
from circuits.probe.engine.activation_patching import Patch
from circuits.probe.engine.known_tokens import TokenIds, probe_vocabulary
from circuits.probe.induction import candidates, check_runs, five_checks
from circuits.probe.induction.direct_circuit import check_direct_circuit
from circuits.probe.induction.searched_circuit import search_and_check
from circuits.probe.induction.shared_evidence import SharedEvidence, layers_mixing_positions, skip_remaining_checks
from circuits.probe.induction.verdict import Verdict, with_note
from circuits.probe.model.anatomy.vocabulary import Vocabulary
from circuits.probe.model.bridge.adapter import Adapter
from circuits.probe.model.loading.any_model import ModelLike
from circuits.probe.model.running.open_model import open_model
from circuits.probe.tasks.generated.repeated_sequences import MIN_TOKENS, draw_repeated, random_generator
from circuits.provenance import records_options
from circuits.token_ranges import format_ranges

SEQUENCES = 16  # Probe sequences that the checks are made on, by default.
_ALWAYS_SEARCHED_WEIGHTS = 50_000_000  # Up to this size, a search takes seconds on a CPU.


@records_options
def confirm(
    model: ModelLike,
    *,
    seed: int = 0,
    n_sequences: int = SEQUENCES,
    search: bool = True,
    tokens: TokenIds | None = None,
    context: int | None = None,
) -> Verdict:
    """Find the heads of an induction circuit, and test them causally on repeated random tokens.

    There are five checks. The model predicts a repeat (behaviour), and needs these heads for it (necessity). Their
    outputs are enough (sufficiency). Previous-token or duplicate-token heads tell them where to look (composition).
    They raise the right token's logit (copying).

    Args:
        model: A name, a folder, or a loaded model.
        seed: The seed of the random sequences, and of the random heads that serve as controls.
        n_sequences: The number of sequences that the checks are made on, at least 4. Heads are chosen on others.
        search: Whether to search for a circuit of another shape if a causal check fails. On a model of GPT-2's size
            that takes minutes. A model of up to 50 million weights is searched even if no check fails.
        tokens: The ids to draw random tokens from, such as `range(1, 64)`. By default, all that the model knows.
        context: The greatest length of a random sequence. By default the model's context, or less if it fails at that.

    Returns:
        A `Verdict`. Its `verdict` is "confirmed", "absent" (the model does not predict the repeat) or "unconfirmed"
        (it does, but another check failed). `checks` holds the evidence, and `induction_heads`, `previous_token_heads`
        and the like name the circuit.

    Caveats:
        The checks concern sets of heads on repeated random tokens. They do not show that each head is needed, nor
        what the heads do on natural text. A check that the architecture rules out is "not_applicable", and does not
        stand in the way of "confirmed".

    Example:
        >>> import circuits
        >>> verdict = circuits.confirm(circuits.load("toy"))
        >>> verdict.verdict, verdict.previous_token_heads, verdict.induction_heads
        ('confirmed', ('L0H0',), ('L1H0',))
    """
    seed = require_seed(seed)
    n_sequences = require_count("the number of sequences", n_sequences, 4, 10_000)
    with open_model(model) as adapter:
        return make_verdict(probe_vocabulary(adapter, tokens, context), seed, n_sequences, search)


def make_verdict(vocabulary: Vocabulary, seed: int, n_sequences: int = SEQUENCES, search: bool = True) -> Verdict:
    """Do the work of `confirm` on the model that `vocabulary` carries. That comes from `probe_vocabulary`."""
    adapter = vocabulary.adapter
    choosing_probes = draw_repeated(vocabulary, random_generator(seed, "choose"), candidates.CHOOSING_SEQUENCES)
    test_probes = draw_repeated(vocabulary, random_generator(seed, "test"), n_sequences)

    # 1. The candidates. Suppressors attend to B as well, but lower its logit.
    scores = score_on_repeats(vocabulary, seed)
    heads, suppressors = candidates.choose_by_label(adapter, scores, choosing_probes)

    # 2. The behaviour. `outcome.source` is the accuracy on the probe sequences, and `outcome.base.values` that with
    # their first copy replaced, both [sequence, position]. The check of sufficiency patches the heads' outputs from the
    # first run into the second, so that patch, "restored", is made along with them.
    experiment = check_runs.restoring_experiment(adapter, test_probes, score_intact=True)
    outcome = experiment.run({"restored": Patch("z", heads)} if heads else {}, "Testing the behaviour")
    intact_accuracy = outcome.source.mean(-1)
    unrepeated_accuracy = outcome.base.values.mean(-1)
    behaviour = five_checks.check_behaviour(intact_accuracy, unrepeated_accuracy, len(vocabulary.ordinary_ids))

    gain_from_repeat = (intact_accuracy - unrepeated_accuracy).mean()
    # In reduced precision this reruns some sequences in float32, and warns if the gain may be rounding.
    rounding_noise = rounding.measure_noise(experiment, outcome, gain_from_repeat, lambda hits: hits.mean(-1))
    verdict = Verdict(
        verdict="absent",
        checks=(behaviour,),
        scores=scores,
        accuracy_by_position=outcome.source.mean(0),
        provenance=adapter.provenance(
            seed=seed,
            first_token=vocabulary.describe_token(vocabulary.first_token),
            **test_probes.settings(),
            **vocabulary.settings,
            skipped=int(test_probes.scored_offsets[0]),
            rounding_noise=rounding_noise,
        ),
        notes=vocabulary.notes + _notes_on_short_windows(scores) + _notes_on_other_mixing(adapter),
    )
    if behaviour.status == FAIL:
        require(
            not vocabulary.too_few_known,
            f"{adapter.name} knows {len(vocabulary.too_few_known)} tokens ({format_ranges(vocabulary.too_few_known)}), "
            f"and a verdict needs {MIN_TOKENS}: name others with `tokens`, or to study a text, name its `heads`",
        )
        return replace(verdict, checks=skip_remaining_checks([behaviour], "There is no behaviour to explain."))

    # 3. The direct circuit.
    evidence = SharedEvidence(
        adapter=adapter,
        seed=seed,
        choosing_probes=choosing_probes,
        test_probes=test_probes,
        intact_accuracy=intact_accuracy,
        unrepeated_accuracy=unrepeated_accuracy,
        draft=verdict,
    )
    verdict = check_direct_circuit(evidence, heads, suppressors, restoring=outcome)

    # 4. The search. In a small model it is cheap, so it runs even after a confirmation, to find overlooked heads.
    if not search or (verdict.verdict == "confirmed" and adapter.n_weights > _ALWAYS_SEARCHED_WEIGHTS):
        return verdict
    with memory.optional("The search for other shapes of circuit") as out_of_memory_notes:
        return search_and_check(vocabulary, evidence, verdict)
    # `memory.optional` swallows an out-of-memory error and leaves a note. Only then is this reached.
    warn(out_of_memory_notes[0])
    verdict.provenance["search_missing"] = True
    return with_note(verdict, out_of_memory_notes[0])


def _notes_on_short_windows(scores: HeadScores) -> tuple[str, ...]:
    """Name the layers whose sliding attention window cannot see the first copy from the second."""
    layers = np.flatnonzero(scores["out_of_reach"].any(-1))  # From [layer, head], true where the window is too short.
    if not len(layers):
        return ()
    return (
        f"Layers {', '.join(map(str, layers))} have a window shorter than the distance between the copies: "
        "induction at shorter distances would not be seen there.",
    )


def _notes_on_other_mixing(adapter: Adapter) -> tuple[str, ...]:
    """Name the layers that move information between positions by other means than attention."""
    layers = layers_mixing_positions(adapter, before=adapter.n_layers)
    if not layers:
        return ()
    noun = "Layer" if len(layers) == 1 else "Layers"
    return (
        f"{noun} {', '.join(map(str, layers))} can mix positions without attention, by a convolution or a linear "
        "recurrence. That may do the work of a previous-token or an induction head, and was not tested.",
    )
