"""A hand-built model that does indirect object identification (IOI) by the three steps that Wang et al. 2022 found.

    When Mary and John went to the store, John gave a drink to → Mary
         IO       S1                      S2                END

1. A *duplicate-token* head attends from S2 to S1, and writes at S2 that this name is repeated.
2. An *inhibition* head attends from END to the position with that mark, and writes at END which name to avoid.
3. A *mover* head attends from END to the names that its query does not inhibit, and copies the one that it finds.

Each layer also has a decoy that attends as the real head does, and writes where nothing reads. The model has no
tokenizer: its words and names are ids. Heads talk through *blocks*, ranges of the residual stream that hold one thing.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from transformer_lens.model_bridge import TransformerBridge

from circuits.errors import require_seed
from circuits.handbuilt import rules
from circuits.handbuilt.components import POSITION, TOKEN, Copy, Head, Match
from circuits.handbuilt.planted_models import Design, PlantedNode, build_design, names_by_role
from circuits.handbuilt.rules import SHARPNESS

VOCAB_SIZE = 32
N_CTX = 16
FIRST_NAME = 8  # Token 0 is the BOS, the next seven are words, and the rest are names.
N_PAIRS = 48
MOVER_GAIN = 10.0  # The logit of the name that is moved.
# Where each kind of head reads, and where it writes.
SPANS_OF_ROLE = {"duplicate_token": ("S1", "S2"), "inhibition": ("S2", "END"), "mover": ("IO", "END")}
# Two wordings, each with places for three names.
_WORDINGS = ("0 1 {} 2 {} 3 4 {} 5 6", "0 7 1 {} 2 {} 3 {} 5 4 6")


@dataclass(frozen=True)
class PlantedTask:
    """A hand-built model, a task that it does, and the mechanism by which it does that.

    Attributes:
        pairs: The task, for `Task.from_prompts`. Each row's `word_idxs` names its spans.
        mechanism: For each role, its `nodes`, the span that they `reads`, and the span where they `writes`.
    """

    name: str
    mechanism: dict[str, dict[str, Any]]
    pairs: list[dict[str, Any]] = field(repr=False)
    model: TransformerBridge = field(repr=False)


def planted_ioi(*, seed: int = 0, disguise: int | None = None) -> PlantedTask:
    """Build a three-layer model that names the indirect object, together with its task and its ground truth.

    Args:
        seed: Draws the names of the task's 48 pairs. Their corrupt prompts have three other names.
        disguise: A seed. With one, the heads are shuffled within their layers, the residual basis is rotated at
            random, and every weight gets a little noise.

    Returns:
        The `model`, the `pairs` of its task, and its `mechanism`: the duplicate-token, inhibition and mover heads.

    Caveats:
        GPT-2 tells the repeated name by its position as well as by its token. This model uses the token alone.

    Example:
        >>> import circuits
        >>> ioi = circuits.handbuilt.planted_ioi()
        >>> circuits.Task.from_prompts(ioi.model, ioi.pairs).accuracy(ioi.model)
        1.0
        >>> ioi.mechanism["inhibition"]
        {'nodes': ['L1H0'], 'reads': 'S2', 'writes': 'END'}
    """
    disguise_rng = None if disguise is None else np.random.default_rng(require_seed(disguise))
    model, layers = build_design("ioi", _design(), disguise_rng)
    nodes = names_by_role(layers)
    mechanism = {
        role: {"nodes": nodes[role], "reads": reads, "writes": writes}
        for role, (reads, writes) in SPANS_OF_ROLE.items()
    }
    return PlantedTask("ioi", mechanism, _draw_pairs(np.random.default_rng(require_seed(seed))), model)


def _design() -> Design:
    is_name = (np.arange(VOCAB_SIZE) >= FIRST_NAME).astype(float)
    names_only = np.diag(is_name)  # As a gain, it copies a name and nothing else.
    to_any_name = np.tile(is_name, (VOCAB_SIZE, 1))  # As a score, it rewards a name whatever the query holds.
    to_first_position = rules.sink(N_CTX).looks

    duplicate_token = rules.duplicate_token(N_CTX, Copy(TOKEN, "repeated", names_only))
    # Without a repeated name it rests on the BOS, which carries no mark.
    to_repeated_name = Match(TOKEN, "repeated", 2 * SHARPNESS * to_any_name)
    inhibition = Head([to_repeated_name, *to_first_position], Copy("repeated", "inhibited"))
    mover = Head(
        [Match(TOKEN, TOKEN, SHARPNESS / 2 * to_any_name), Match("inhibited", TOKEN, -SHARPNESS / 2)],
        Copy(TOKEN, "output", names_only),
    )
    layers = [
        [PlantedNode(head, None, role), PlantedNode(replace(head, copies=Copy(TOKEN, "unread")), None)]
        for role, head in zip(SPANS_OF_ROLE, (duplicate_token, inhibition, mover), strict=True)
    ]
    blocks = dict.fromkeys((TOKEN, "repeated", "inhibited", "output", "unread"), VOCAB_SIZE) | {POSITION: N_CTX}
    return Design("the indirect object", blocks, layers, route=None, logits=Copy("output", TOKEN, MOVER_GAIN))


def _draw_pairs(rng: np.random.Generator) -> list[dict[str, Any]]:
    """Draw rows that take the two wordings, and the two orders of the first names, in turn."""
    pairs = []
    for row in range(N_PAIRS):
        indirect_object, subject, *others = rng.choice(np.arange(FIRST_NAME, VOCAB_SIZE), 5, replace=False).tolist()
        wording = _WORDINGS[row % 2]
        spans = ("IO", "S1", "S2") if row % 4 < 2 else ("S1", "IO", "S2")
        places = [position for position, word in enumerate(wording.split()) if word == "{}"]
        clean = wording.format(*(indirect_object if span == "IO" else subject for span in spans))
        pairs.append(
            {
                "clean": [int(token) for token in clean.split()],
                "corrupt": [int(token) for token in wording.format(*others).split()],
                "answer": indirect_object,
                "wrong_answer": subject,
                "word_idxs": dict(zip(spans, places, strict=True)),
            }
        )
    return pairs
