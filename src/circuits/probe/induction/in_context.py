"""The in-context score of Olsson et al. 2022: the loss late in a text minus the loss early. Lower is better."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from circuits.errors import require, require_count, require_seed
from circuits.probe.attention.head_scores import score_on_repeats
from circuits.probe.engine import rounding
from circuits.probe.engine.activation_patching import ablation
from circuits.probe.engine.experiment import Experiment
from circuits.probe.induction import candidates
from circuits.probe.induction.studied_heads import StudiedHeads
from circuits.probe.model.anatomy.vocabulary import Vocabulary
from circuits.probe.model.loading.any_model import ModelLike
from circuits.probe.model.running.access import open_model
from circuits.probe.nodes import HeadLike, names
from circuits.probe.stats import Estimate, estimate
from circuits.probe.tasks.files import texts
from circuits.probe.tasks.generated.repeated_sequences import draw_repeated, random_generator
from circuits.probe.tasks.metrics import Metric, answer_logprobs
from circuits.probe.tasks.task import Task
from circuits.provenance import records_options, sha256
from circuits.results import Result

EARLY, LATE, SPAN, MAX_PASSAGES, DRAWS = 50, 500, 10, 8, 5
_LOSSES = Metric("loss", answer_logprobs, lambda read, _task, _: -read.logits[..., 0])


@dataclass(frozen=True, eq=False, repr=False)
class InContext(Result):
    """Scores in nats, with intervals over passages. `random_heads` is None where there are no other heads.

    `difference` is `without_heads` minus `intact`, paired by passage, and `random_difference` is its like.
    """

    intact: Estimate
    without_heads: Estimate | None
    random_heads: Estimate | None
    heads: tuple[str, ...]
    provenance: dict[str, Any]
    difference: Estimate | None = None
    random_difference: Estimate | None = None

    def _rows(self) -> list[dict[str, Any]]:
        conditions = {
            "intact": self.intact,
            "without the induction heads": self.without_heads,
            "without random heads": self.random_heads,
        }
        return [{"condition": name, **vars(score)} for name, score in conditions.items() if score is not None]

    def _summary(self) -> str:
        about = self.provenance
        lines = [f"  {row.pop('condition'):<30}{Estimate(**row):+.2f}" for row in self._rows()]
        paired = {"the heads change it by": self.difference, "random heads change it by": self.random_difference}
        lines += [f"  {name:<30}{change:+.2f}" for name, change in paired.items() if change is not None]
        title = f"Loss at token {about['late']} minus loss at token {about['early']} in {about['model']}"
        return "\n".join([f"{title}, over {about['passages']} passage(s) of the text", *lines])


@records_options
def in_context_score(
    model: ModelLike,
    text: texts.Whole,
    *,
    heads: HeadLike | Iterable[HeadLike] | None = None,
    early: int = EARLY,
    late: int = LATE,
    span: int = SPAN,
    max_passages: int = MAX_PASSAGES,
    seed: int = 0,
) -> InContext:
    """With and without `heads` (by default the induction heads), and without as many random ones.

    The text is cut into passages that end at token `late`. One token's loss is very noisy, so each loss is the mean
    over the `span` tokens that end there. Heads are removed by mean ablation.
    """
    seed = require_seed(seed)
    text = texts.whole(text)
    early = require_count("early", early)
    late = require_count("late", late, early + 1)
    span = require_count("span", span)
    max_passages = require_count("the number of passages", max_passages)
    with open_model(model) as adapter:
        vocabulary = Vocabulary(adapter)
        require(late < adapter.n_ctx, f"token {late} lies past the context of {adapter.name}, which is {adapter.n_ctx}")
        passages = whole_passages(vocabulary, text, late)[:max_passages]
        require(passages, f"the text has {len(vocabulary.encode(text))} tokens, and token {late} needs {late + 1}")
        chosen = None if heads is None else adapter.parse_nodes(heads)
        scores = score_on_repeats(vocabulary, seed)
        if chosen is None:
            choosing = draw_repeated(vocabulary, random_generator(seed, "choose"), candidates.SEQUENCES)
            chosen, _ = candidates.by_function(adapter, scores, choosing)
        return measure(vocabulary, passages, StudiedHeads(chosen, scores), seed, early, span)


def whole_passages(vocabulary: Vocabulary, text: str, late: int = LATE) -> list[list[int]]:
    return [passage for passage in vocabulary.passages(text, late + 1) if len(passage) > late]


def measure(
    vocabulary: Vocabulary,
    passages: list[list[int]],
    subjects: StudiedHeads,
    seed: int,
    early: int = EARLY,
    span: int = SPAN,
) -> InContext:
    adapter, tokens = vocabulary.adapter, torch.tensor(passages)
    late, span = tokens.shape[1] - 1, min(span, early)
    positions = torch.cat([torch.arange(end - span, end) for end in (early, late)])
    heads = subjects.nodes
    removed = {"heads": heads} if heads else {}
    controls = {f"control {draw}": group for draw, group in enumerate(subjects.controls(adapter, seed, DRAWS))}
    experiment = Experiment(adapter, Task(tokens, tokens, positions, tokens[:, positions + 1]), _LOSSES, "noise")
    patches = {name: ablation(group, "mean") for name, group in (removed | controls).items()}
    outcome = experiment.run(patches, "Measuring in-context learning")

    def late_minus_early(losses: np.ndarray) -> np.ndarray:
        return losses[:, span:].mean(-1) - losses[:, :span].mean(-1)

    score = {name: late_minus_early(run.values) for name, run in {"intact": outcome.base, **outcome.patched}.items()}
    effect = score["heads"] - score["intact"] if heads else score["intact"]
    noise = rounding.measure_noise(experiment, outcome, effect.mean(), late_minus_early)
    by_chance = np.mean([score[name] for name in controls], 0) if controls else None
    return InContext(
        estimate(score["intact"]),
        estimate(score["heads"]) if heads else None,
        None if by_chance is None else estimate(by_chance),
        names(heads),
        adapter.provenance(
            seed=seed,
            early=early,
            late=late,
            span=span,
            passages=len(passages),
            text_sha256=sha256(tokens),
            tokenizer_sha256=vocabulary.sha256(),
            rounding_noise=noise,
        ),
        estimate(effect) if heads else None,
        None if by_chance is None else estimate(by_chance - score["intact"]),
    )
