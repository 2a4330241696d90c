"""The loss that a small model is trained on, and what is measured on it at each recorded step of training.

The measures follow Olsson et al. 2022, "In-context Learning and Induction Heads".
"""

from typing import Any

from jaxtyping import Bool, Float, Int
from torch import Tensor
from transformer_lens.model_bridge import TransformerBridge

from circuits import progress
from circuits.probe.attention import head_kinds
from circuits.probe.attention.head_scores import score_on_repeats
from circuits.probe.model.anatomy.vocabulary import Vocabulary
from circuits.probe.model.running.open_model import open_model

# The in-context score is the mean loss at the late positions minus that at the early ones. Lower is better.
_EARLY_POSITIONS = slice(2, 8)  # Before any token of a training sequence repeats.
_LATE_POSITIONS = slice(-8, None)  # Where every token is a copy of an earlier one.


def next_token_losses(
    logits: Float[Tensor, "batch pos vocab"], tokens: Int[Tensor, "batch pos"]
) -> Float[Tensor, "batch pos-1"]:
    """Return the cross-entropy of each position's prediction of the next token."""
    return -logits[:, :-1].log_softmax(-1).gather(-1, tokens[:, 1:, None])[..., 0]


def evaluate(
    model: TransformerBridge, tokens: Int[Tensor, "batch pos"], predictable: Bool[Tensor, "batch pos-1"], seed: int
) -> dict[str, Any]:
    """Return the model's loss, accuracy and in-context score on held-out `tokens`, and its heads' scores.

    Accuracy counts only the `predictable` positions, where induction gives the next token. The heads are scored on
    other sequences: repeats of random tokens, drawn with `seed`. A head's score for a pattern, such as "induction", is
    its attention to that pattern's keys. "heads" holds `{"L1H0": {pattern: score}}`, and "induction" and
    "previous_token" are the best head's scores.
    """
    # Inside `open_model` the model is in eval mode, without gradients. The adapter is what runs it with hooks.
    with open_model(model) as adapter, progress.hidden():
        logits = model(tokens)
        vocabulary = Vocabulary(adapter)  # The tokens to draw from. It also carries the adapter, and so the model.
        scores = score_on_repeats(vocabulary, seed)
    losses = next_token_losses(logits, tokens)
    correct = logits[:, :-1].argmax(-1) == tokens[:, 1:]
    scores_by_head = {}
    for row in scores._rows():  # One for each head.
        scores_by_head[row["head"]] = {name: row[name] for name in head_kinds.scored_kinds()}
    return {
        "loss": losses.mean().item(),
        "accuracy": correct[predictable].float().mean().item(),
        "induction": float(scores["induction"].max()),
        "previous_token": float(scores["previous_token"].max()),
        "in_context": (losses[:, _LATE_POSITIONS].mean() - losses[:, _EARLY_POSITIONS].mean()).item(),
        "heads": scores_by_head,
    }
