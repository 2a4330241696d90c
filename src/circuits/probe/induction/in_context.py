"""The in-context learning score of Olsson et al. 2022: the loss late in a text minus the loss early. Lower is better.

1. Cut the text into consecutive passages that end at the late token.
2. In each, take the mean loss of the last few tokens up to the late token, minus that of the last few tokens up to
   the early token.
3. Do so again with the induction heads mean-ablated, and with *controls*: random sets of as many other heads.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Float

from circuits.errors import CircuitsError, require, require_count, require_seed
from circuits.probe.attention.head_scores import score_on_repeats
from circuits.probe.engine import rounding
from circuits.probe.engine.activation_patching import ablation
from circuits.probe.engine.experiment import Experiment
from circuits.probe.engine.known_tokens import probe_vocabulary
from circuits.probe.induction import candidates
from circuits.probe.induction.studied_heads import StudiedHeads
from circuits.probe.model.anatomy.vocabulary import Vocabulary
from circuits.probe.model.loading.any_model import ModelLike
from circuits.probe.model.running.open_model import open_model
from circuits.probe.nodes import HeadLike, names
from circuits.probe.stats import Estimate, estimate
from circuits.probe.tasks.files import texts
from circuits.probe.tasks.generated.repeated_sequences import draw_repeated, random_generator
from circuits.probe.tasks.metrics import Metric, answer_logprobs
from circuits.probe.tasks.task import Task
from circuits.probe.tasks.text import encode_documents
from circuits.probe.tasks.text.encode_documents import EncodedText
from circuits.provenance import records_options, sha256
from circuits.results import Result

EARLY = 50  # The position of the early token, as in the paper.
LATE = 500  # The position of the late token, as in the paper.
SPAN = 10  # Tokens whose losses are averaged at each of the two, since one token's loss is very noisy.
MAX_PASSAGES = 8  # Enough for a confidence interval, and few enough to run quickly.
_CONTROL_DRAWS = 5  # Random sets of heads.

# `answer_logprobs` asks for one column of `logits`, which then holds the right token's log-probability.
_TOKEN_LOSSES = Metric("loss", answer_logprobs, lambda readout, _task, _clean: -readout.logits[..., 0])


@dataclass(frozen=True, eq=False, repr=False)
class InContext(Result):
    """In-context learning scores, in nats, with 95% confidence intervals over passages.

    Attributes:
        intact: The score of the model as it is.
        without_heads: The score with `heads` mean-ablated. None if there are no such heads.
        random_heads: The mean score with random other heads ablated instead. None if there are no other heads.
        heads: The heads that were ablated.
        difference: `without_heads` minus `intact`, paired by passage.
        random_difference: `random_heads` minus `intact`, paired by passage.
    """

    intact: Estimate
    without_heads: Estimate | None
    random_heads: Estimate | None
    heads: tuple[str, ...]
    provenance: dict[str, Any]
    difference: Estimate | None = None
    random_difference: Estimate | None = None

    def _measured_scores(self) -> dict[str, Estimate]:
        scores = {
            "intact": self.intact,
            "without the induction heads": self.without_heads,
            "without random heads": self.random_heads,
        }
        return {condition: score for condition, score in scores.items() if score is not None}

    def _rows(self) -> list[dict[str, Any]]:
        return [{"condition": condition, **vars(score)} for condition, score in self._measured_scores().items()]

    def _summary(self) -> str:
        provenance = self.provenance
        lines = [
            f"Loss at token {provenance['late']} minus loss at token {provenance['early']} in {provenance['model']}, "
            f"over {provenance['passages']} passage(s) of the text"
        ]
        lines += [f"  {condition:<30}{score:+.2f}" for condition, score in self._measured_scores().items()]
        changes = {"the heads change it by": self.difference, "random heads change it by": self.random_difference}
        lines += [f"  {label:<30}{change:+.2f}" for label, change in changes.items() if change is not None]
        return "\n".join(lines)


@records_options
def in_context_score(
    model: ModelLike,
    text: texts.TextLike,
    *,
    heads: HeadLike | Iterable[HeadLike] | None = None,
    early: int = EARLY,
    late: int = LATE,
    span: int = SPAN,
    max_passages: int = MAX_PASSAGES,
    seed: int = 0,
) -> InContext:
    """Measure the loss late in a text minus the loss early, with and without the induction heads.

    This is the in-context learning score of Olsson et al. 2022, so lower is better. Heads are removed by mean ablation,
    and compared with five random sets of as many others.

    Args:
        model: A name, a folder, or a loaded model.
        text: A string, token ids, a `Path` to a file, or a list of those. Each is cut into passages that end at token
            `late`. Ids get a BOS where text would, so none if the model has no tokenizer.
        heads: The heads to ablate. By default, those that attend like induction heads and raise the token they find.
        early: The position of the early token.
        late: The position of the late token. It must lie within the model's context and within the text.
        span: The number of tokens, ending at each of the two, whose losses are averaged. At most `early` are used.
        max_passages: The most passages to use, from the start of the text.
        seed: The seed for finding the induction heads and for drawing the random ones.

    Returns:
        An `InContext` with the scores `intact`, `without_heads` and `random_heads`, and the changes `difference` and
        `random_difference`. Each has a `value` in nats, and the `low` and `high` ends of its 95% interval.

    Caveats:
        A score includes how hard those two places in the text happen to be. The differences do not, since they are
        paired by passage. One passage gives no interval. The default heads are not put through `confirm`'s checks.

    Example:
        >>> import circuits
        >>> ids = [[0, *range(first, first + 10), *range(first, first + 10)] for first in (1, 11, 21, 31)]
        >>> score = circuits.in_context_score(circuits.load("toy"), ids, early=5, late=20, span=5)
        >>> score.heads, score.provenance["passages"]
        (('L1H0',), 4)
    """
    seed = require_seed(seed)
    short_text = texts.read_short_in_default_column(text)
    early, late = require_early_and_late(early, late)
    span = require_count("span", span)
    max_passages = require_count("the number of passages", max_passages)
    with open_model(model) as adapter:
        vocabulary = Vocabulary(adapter)
        encoded = encode_documents.encode(vocabulary, short_text)
        passages = full_length_passages(vocabulary, encoded, early, late)[:max_passages]
        nodes = None if heads is None else adapter.parse_nodes(heads)
        known = probe_vocabulary(adapter)
        scores = score_on_repeats(known, seed)
        if nodes is None:
            probes = draw_repeated(known, random_generator(seed, "choose"), candidates.CHOOSING_SEQUENCES)
            # Of the heads with the induction pattern, those that raise the token they find. "Suppressors" lower it.
            nodes, _suppressors = candidates.choose_by_label(adapter, scores, probes)
        return score_passages(vocabulary, passages, StudiedHeads(nodes, scores), seed, early, span)


def require_early_and_late(early: int, late: int) -> tuple[int, int]:
    """Check the positions of the early and the late token, and return them as Python ints."""
    early = require_count("early", early)
    late = require_count("late", late, low=2)
    require(early < late, f"early is {early}, and must lie before late: {_advice(early, late)}")
    return early, late


def full_length_passages(vocabulary: Vocabulary, text: EncodedText, early: int, late: int) -> list[list[int]]:
    """Cut the text into passages of token ids that end at position `late`. A shorter remainder is dropped.

    If there is no such passage, the error says which positions to pass instead. A report's page quotes that error, so
    it does not name the model, whose name may be a path.
    """
    adapter = vocabulary.adapter
    longest = max(map(len, text.sequences))
    if late >= adapter.n_ctx:
        problem = f"token {late} lies past the context of the model, which is {adapter.n_ctx}"
    elif late >= longest:
        subject = "the text" if len(text.sequences) == 1 else "the longest document"
        problem = f"{subject} has {longest} tokens, and token {late} needs {late + 1}"
    else:
        return [passage for passage in text.passages(late + 1) if len(passage) > late]
    last_position = min(adapter.n_ctx, longest) - 1
    raise CircuitsError(f"{problem}: {_advice(early, last_position)}" if last_position >= 2 else problem)


def _advice(early: int, late: int) -> str:
    """Say how to ask for this late token, with an early one at most as far into the passage as the paper's."""
    early = max(1, min(early, round(late * EARLY / LATE)))
    return f"pass early={early}, late={late} (--early {early} --late {late})"


def score_passages(
    vocabulary: Vocabulary,
    passages: list[list[int]],
    studied: StudiedHeads,
    seed: int,
    early: int = EARLY,
    span: int = SPAN,
) -> InContext:
    """Score passages of equal length: intact, without the studied heads, and without controls.

    The late token is each passage's last. `vocabulary` carries the model, as its `adapter`.
    """
    adapter = vocabulary.adapter
    tokens = torch.tensor(passages)
    late = tokens.shape[1] - 1
    span = min(span, early)
    # The prediction of token t is made at position t - 1.
    positions = torch.cat([torch.arange(early - span, early), torch.arange(late - span, late)])
    task = Task(clean=tokens, corrupt=tokens, positions=positions, answers=tokens[:, positions + 1])

    heads = studied.nodes
    control_sets = studied.draw_controls(adapter, seed, _CONTROL_DRAWS)
    control_ablations = {f"control {draw}": ablation(nodes, "mean") for draw, nodes in enumerate(control_sets)}
    head_ablation = {"heads": ablation(heads, "mean")} if heads else {}
    # Mean ablation needs no corrupt prompt. "noise" only says that the runs are of the clean one.
    experiment = Experiment(adapter, task, _TOKEN_LOSSES, "noise")
    outcome = experiment.run(head_ablation | control_ablations, "Measuring in-context learning")

    def late_minus_early(losses: Float[np.ndarray, "passage position"]) -> Float[np.ndarray, "passage"]:
        return losses[:, span:].mean(-1) - losses[:, :span].mean(-1)

    intact = late_minus_early(outcome.base.values)
    without_heads = None
    if heads:
        without_heads = late_minus_early(outcome["heads"].values)
    without_controls = None
    if control_sets:
        without_controls = np.mean([late_minus_early(outcome[name].values) for name in control_ablations], 0)

    main_effect = intact if without_heads is None else without_heads - intact
    # In reduced precision this reruns some passages in float32, and warns if the effect may be rounding.
    rounding_noise = rounding.measure_noise(experiment, outcome, main_effect.mean(), late_minus_early)
    return InContext(
        intact=estimate(intact),
        without_heads=None if without_heads is None else estimate(without_heads),
        random_heads=None if without_controls is None else estimate(without_controls),
        heads=names(heads),
        provenance=adapter.provenance(
            seed=seed,
            early=early,
            late=late,
            span=span,
            passages=len(passages),
            text_sha256=sha256(tokens),
            tokenizer_sha256=vocabulary.sha256(),
            rounding_noise=rounding_noise,
        ),
        difference=None if without_heads is None else estimate(without_heads - intact),
        random_difference=None if without_controls is None else estimate(without_controls - intact),
    )
