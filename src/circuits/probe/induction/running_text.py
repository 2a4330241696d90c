"""`circuits.study_text`: what a set of heads does on real text, from each token's loss with them and without.

1. Tokenise the text, and cut it into *windows*: separate sequences of at most one context length.
2. Choose the heads, by default the model's induction heads, and random sets of as many others as controls.
3. Run the windows intact and under each ablation, which gives a table with a row for each token.
4. Summarise the table by the kind of token, the distance to its earlier occurrence, the length of the match, and
   its position. In `A B ... A ?`, the *kind* of the token at `?` is "repeat" if it is B, and "misleading" if it is not.
   If A has not come before, it is "new".
"""

from collections.abc import Iterable, Sequence

import numpy as np
import torch

from circuits import memory
from circuits.errors import require_choice, require_count, require_seed
from circuits.probe.attention.head_scores import score_on_repeats
from circuits.probe.engine import rounding
from circuits.probe.engine.experiment import Experiment
from circuits.probe.engine.known_tokens import probe_vocabulary
from circuits.probe.engine.token_losses import TokenLosses
from circuits.probe.induction import notable_passages, text_passes, token_table
from circuits.probe.induction.confirm import make_verdict
from circuits.probe.induction.studied_heads import StudiedHeads
from circuits.probe.induction.text_result import TextStudy
from circuits.probe.model.anatomy.vocabulary import Vocabulary
from circuits.probe.model.bridge.adapter import Adapter
from circuits.probe.model.loading.any_model import ModelLike
from circuits.probe.model.running.open_model import open_model
from circuits.probe.nodes import AnyNode, HeadLike, names
from circuits.probe.tasks.files import texts
from circuits.probe.tasks.metrics import METRICS
from circuits.probe.tasks.task import Task
from circuits.probe.tasks.text import windows
from circuits.probe.tasks.text.windows import Windows
from circuits.provenance import records_options

CONTEXT = 1024  # The default length of a window, in tokens, unless the model's context is shorter.
DRAWS = 3  # The default number of random sets of heads.
_ROUNDING_TOKENS = 128  # In 16 bits, rounding is measured on so many tokens of one window.


@records_options
def study_text(
    model: ModelLike,
    text: texts.TextLike,
    heads: HeadLike | Iterable[HeadLike] | None = None,
    method: str = "mean",
    context: int | None = None,
    max_tokens: int | None = None,
    *,
    column: str | None = None,
    draws: int = DRAWS,
    seed: int = 0,
) -> TextStudy:
    """Measure how much the loss of each token of a text rises when some heads are ablated at every position.

    Args:
        model: A name, a folder, or a loaded model.
        text: A string, a list or an array of token ids, a `Path` or an open file (plain text, a folder, or a table), or
            any iterable of those or of records. Each is a document. Ids get a BOS where text would, so none if the
            model has no tokenizer.
        heads: The heads or MLPs to ablate. By default, the induction heads that `confirm` finds.
        method: What they output instead: their "mean" over this text, or "zero".
        context: The length of the windows into which each document is cut. By default 1,024 tokens, or the model's
            context if that is shorter.
        max_tokens: Read no more than so many tokens.
        column: In a table or in records, the column that holds the text.
        draws: How many random sets of other heads are ablated for comparison.
        seed: Draws those sets, and the sequences that choose the default heads.

    Returns:
        `kinds` has the mean loss and effect for each kind of token, such as those that complete a repeat.
        `by_distance`, `by_match` and `by_position` split the effect further, and `passages` shows where it is largest.
        `to_frame()` has a row for each token.

    Caveats:
        An effect is the total one: it includes whatever later layers do to make up for the heads. Intervals are over
        windows, so a text of one window has none. Nothing before a window's start is seen from inside it.

    Example:
        >>> import circuits
        >>> study = circuits.study_text(circuits.load("toy"), [0, 1, 2, 3, 1, 2, 4], heads="L1H0")
        >>> study.to_frame()["kind"].tolist()
        ['new', 'new', 'new', 'new', 'repeat', 'misleading']
    """
    seed = require_seed(seed)
    draws = require_count("draws", draws, 0, 100)
    require_choice("method", method, ("mean", "zero"))
    if max_tokens is not None:
        max_tokens = require_count("max_tokens", max_tokens)
    left_out = texts.LeftOut()  # As the pieces are read, it counts the rows and files that hold no text.
    pieces = texts.pieces(text, column, left_out)
    with open_model(model) as adapter:
        vocabulary = Vocabulary(adapter)
        nodes = None if heads is None else adapter.parse_nodes(heads)
        if context is None:
            context = min(CONTEXT, adapter.n_ctx)
        context = require_count("context", context, 2, adapter.n_ctx)
        text_windows = windows.split_into_windows(vocabulary, pieces, context, max_tokens)
        TokenLosses(adapter).batches(text_windows.lengths)  # Refuses windows too long for memory, before any slow work.

        if nodes is None:
            studied = StudiedHeads.from_verdict(make_verdict(probe_vocabulary(adapter), seed))
        else:
            studied = StudiedHeads(nodes, score_on_repeats(probe_vocabulary(adapter), seed))
        left_out.warn()
        return study_windows(
            vocabulary, text_windows, left_out, studied, seed, method, draws, context=context, max_tokens=max_tokens
        )


@memory.retried_in_smaller_batches
def study_windows(
    vocabulary: Vocabulary,
    text: Windows,
    left_out: texts.LeftOut,
    studied: StudiedHeads,
    seed: int,
    method: str = "mean",
    draws: int = DRAWS,
    **settings: int | None,
) -> TextStudy:
    """Draw the controls and do steps 3 and 4, on a text that is already cut.

    `vocabulary` carries the model, as its `adapter`. `left_out` counts the rows and files that held no text.
    `settings` are only recorded in the provenance.
    """
    adapter = vocabulary.adapter
    nodes = studied.nodes
    controls = studied.draw_controls(adapter, seed, draws)
    table = token_table.unmeasured_table(vocabulary, text)
    text_passes.fill_table(adapter, text, table, nodes, controls, "mean" if method == "mean" else "zero")

    kinds = table.by_kind()
    rounding_noise = None
    if nodes:
        largest_effect = np.abs(np.nan_to_num([row["effect"] for row in kinds])).max()
        rounding_noise = _rounding_noise(adapter, text, largest_effect)
    provenance = adapter.provenance(
        seed=seed,
        method=method,
        draws=draws,
        **settings,
        verdict=studied.verdict,
        documents=len(text.names),
        left_out={"rows": left_out.rows, "files": left_out.files},
        windows=len(text),
        text_tokens=text.text_tokens,
        text_sha256=text.sha256(),
        tokenizer_sha256=vocabulary.sha256(),
        first_token=vocabulary.describe_token(int(text.ids[0])),
        rounding_noise=rounding_noise,
    )
    return TextStudy(
        names(nodes),
        random_heads=tuple(map(names, controls)),
        kinds=kinds,
        by_distance=table.by_bins_of("distance"),
        by_match=table.by_bins_of("match"),
        by_position=table.by_bins_of("position"),
        passages=notable_passages.find_notable_passages(table),
        notes=studied.notes + left_out.notes() + _notes(text, nodes, controls, draws),
        provenance=provenance,
        _table=table,
    )


def _rounding_noise(adapter: Adapter, text: Windows, largest_effect: float) -> float | None:
    """In 16 bits, the rounding error of the loss on the start of the longest window.

    It warns unless `largest_effect` is well above that error. It is None for a model in full precision.
    """
    tokens = text.padded([int(text.lengths.argmax())])[:, :_ROUNDING_TOKENS]
    task = Task(tokens, tokens, positions=torch.arange(tokens.shape[1] - 1), answers=tokens[:, 1:])
    return rounding.measure_noise(Experiment(adapter, task, METRICS["logprob"], "noise"), None, largest_effect)


def _notes(
    text: Windows, nodes: tuple[AnyNode, ...], controls: Sequence[tuple[AnyNode, ...]], draws: int
) -> tuple[str, ...]:
    """Sentences on what limits this study."""
    notes = []
    if text.is_truncated:
        notes.append(f"The text was read only up to token {text.text_tokens:,}.")
    if len(text) == 1:
        notes.append("One window gives no intervals: use more text, or a shorter context.")
    if nodes and draws and not controls:
        notes.append("There are no other heads to compare with.")
    control_size = min(map(len, controls), default=len(nodes))
    if control_size < len(nodes):
        notes.append(f"The random sets have only {control_size}, not {len(nodes)}: there are too few others.")
    return tuple(notes)
