"""Score every head for the attention patterns of an induction circuit, and label it (Olsson et al. 2022).

A score is the share of a head's attention that goes to certain keys:

- `previous_token`: the position before the query.
- `duplicate_token`: the earlier occurrences of the query's token.
- `induction`: the positions after those occurrences.
- `sink`: position 0.

`local` and `broad` describe attention to the last few tokens and to all. `copying` is no share of attention: it is what
the head's output adds directly to the logits of the tokens that it attends to.

By default the model runs on *probe sequences*, random tokens in which one segment occurs twice. A label needs a score
well above its *null*, which is what those keys get from a head without the pattern. For `duplicate_token` and
`induction`, that is the head's own attention to the same positions once the segment's first copy is replaced by other
tokens. For the other scores, and on a user's text, it is what uniform attention would give those keys.
"""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from circuits import memory, progress
from circuits.errors import UnknownName, require, require_choice, require_count, require_seed, warn
from circuits.probe.attention import head_kinds
from circuits.probe.attention.attention_sums import AttentionSums, Corpus
from circuits.probe.attention.head_kinds import KINDS
from circuits.probe.engine.known_tokens import TokenIds, probe_vocabulary
from circuits.probe.model.anatomy import folding
from circuits.probe.model.anatomy.vocabulary import Vocabulary
from circuits.probe.model.loading.any_model import ModelLike
from circuits.probe.model.running.open_model import open_model
from circuits.probe.nodes import Head, head_grid_shape
from circuits.probe.tasks.files import texts
from circuits.probe.tasks.generated.repeated_sequences import draw_repeated, random_generator
from circuits.probe.tasks.text import encode_documents
from circuits.provenance import records_options
from circuits.results import Result, null_to_nan

SEQUENCES = 8  # Probe sequences, by default.
SEGMENT = 32  # Tokens in their repeated segment.

_MAX_STRETCHES = 16  # Consecutive parts of a text that stand in for independent sequences.
_MIN_STRETCH_TOKENS = 8  # A short text gets fewer stretches, so that each has this many tokens.
_MIN_TEXT_TOKENS = 20  # On a shorter text, no head is labelled.
_MIN_REPEATED_TOKENS = 8  # With fewer tokens that have come before, none is labelled "induction" or "duplicate_token".
_HEADS_LISTED = 8  # For each label, in the printed summary.
_BYTES_PER_PADDED_TOKEN = 16  # Its id and its group, as int64.
_PADDING = -1  # The group of a position that belongs to no sequence.


@dataclass(frozen=True, eq=False, repr=False)
class HeadScores(Result):
    """Every head's attention scores and label. `scores["induction"]`, like any other column, is an array [layer, head].

    A score's 95% confidence interval is in the columns that end in `_low` and `_high`, and its null in `_null`.
    `offset` is how many tokens back a previous-token or positional head looks, and None for other heads. `out_of_reach`
    marks a head whose sliding window is too short to see any earlier copy of a token, so its induction score is NaN.
    """

    _heads: tuple[dict[str, Any], ...]  # A row for each head, layer by layer.
    shape: tuple[int, int]  # The numbers of layers and of heads.
    provenance: dict[str, Any]
    notes: tuple[str, ...] = ()
    # For each score, a number for each sequence, whose mean is the score. For paired comparisons of two models.
    _per_sequence: dict[str, Float[np.ndarray, "layer head sequence"]] = field(default_factory=dict)

    def __getitem__(self, column: str) -> Float[np.ndarray, "layer head"]:
        require_choice("the column", column, self._heads[0], UnknownName)
        return np.array([row[column] for row in self._heads]).reshape(self.shape)

    def heads(self, label: str) -> tuple[str, ...]:
        """Return the names of the heads that have this label, highest score first.

        Args:
            label: "induction", "duplicate_token", "previous_token", "positional", "sink", "local", "broad" or "other".
                "no_attention" gives the places in the [layer, head] grid that hold no head.

        Returns:
            Names such as "L5H1". For a label without a score, such as "positional", they are in the model's order.

        Caveats:
            A head has only one label, so one with two patterns is listed under just one of them.

        Example:
            >>> import circuits
            >>> circuits.score_heads(circuits.load("toy")).heads("previous_token")
            ('L0H0',)
        """
        require_choice("label", label, head_kinds.kinds_by_rank())
        rows = [row for row in self._heads if row["label"] == label]
        return tuple(row["head"] for row in sorted(rows, key=lambda row: -row.get(label, 0)))

    def _rows(self) -> list[dict[str, Any]]:
        return list(self._heads)

    def _json_fields(self) -> dict[str, Any]:
        return {
            "heads": self._heads,
            "notes": self.notes,
            "provenance": self.provenance,
            "per_sequence": self._per_sequence,
        }

    @classmethod
    def _fields_from_json(cls, content: dict[str, Any]) -> dict[str, Any]:
        rows = null_to_nan(content["heads"], nullable=("offset",))
        return {"_heads": rows, "shape": head_grid_shape(rows), "_per_sequence": content["per_sequence"]}

    def _summary(self) -> str:
        lines = [f"Head scores of {self.provenance['model']}: {self.shape[0]} layers of {self.shape[1]} heads"]
        for label in head_kinds.kinds_by_rank():
            heads = self.heads(label)
            if heads and label != head_kinds.ABSENT:
                ellipsis = " ..." if len(heads) > _HEADS_LISTED else ""
                lines.append(f"  {label:<16}{len(heads):>4}  {' '.join(heads[:_HEADS_LISTED])}{ellipsis}")
        if layers := self.provenance["layers_without_attention"]:
            lines.append(f"  without attention: layers {', '.join(map(str, layers))}")
        lines += [f"  {note}" for note in self.notes]
        return "\n".join(lines)


@records_options
def score_heads(
    model: ModelLike,
    *,
    seed: int = 0,
    text: texts.TextLike | None = None,
    n_sequences: int = SEQUENCES,
    tokens: TokenIds | None = None,
    context: int | None = None,
) -> HeadScores:
    """Score and label every head by where it attends, on repeated random tokens or on your text.

    Args:
        model: A name, a folder, or a loaded model.
        seed: The seed of the random sequences.
        text: A string, token ids, a `Path` to a file, or a list of those, to use in place of the random sequences.
        n_sequences: The number of random sequences, at least 2.
        tokens: The ids to draw random tokens from, such as `range(1, 64)`. By default, all that the model knows.
        context: The greatest length of a random sequence. By default the model's context, or less if it fails at that.

    Returns:
        `HeadScores`. Indexing it by "induction", "previous_token", "duplicate_token", "sink", "copying" or "label"
        gives an array [layer, head]. `heads(label)` names the heads with a label.

    Caveats:
        A label describes attention, not function: a head can look like an induction head and do nothing. `confirm`
        tests that. On a text, the intervals are over consecutive stretches, which are not independent, and a very
        short text gives no labels.

    Example:
        >>> import circuits
        >>> scores = circuits.score_heads(circuits.load("toy"))
        >>> scores.heads("induction"), round(float(scores["induction"][1, 0]), 2)
        (('L1H0',), 1.0)
    """
    seed = require_seed(seed)
    n_sequences = require_count("the number of sequences", n_sequences, 2, 10_000)
    require(
        text is None or (tokens is None and context is None),
        "tokens and context describe the random sequences, which a text replaces",
    )
    left_out = texts.LeftOut()  # Counts the rows and files of `text` that are empty or cannot be read.
    content = None if text is None else texts.read_short_in_default_column(text, left_out)
    with open_model(model) as adapter:
        if content is None:
            vocabulary = probe_vocabulary(adapter, tokens, context)
            return replace(score_on_repeats(vocabulary, seed, n_sequences), notes=vocabulary.notes)
        scores = score_text(Vocabulary(adapter), content)
    for note in scores.notes:
        warn(note)
    return replace(scores, notes=scores.notes + left_out.notes())


@memory.retried_in_smaller_batches
def score_on_repeats(vocabulary: Vocabulary, seed: int, count: int = SEQUENCES) -> HeadScores:
    """Score the heads on `count` probe sequences, and run them again without their first copy for the nulls."""
    adapter = vocabulary.adapter
    probes = draw_repeated(vocabulary, random_generator(seed, purpose="score"), count, SEGMENT)
    is_token = torch.arange(probes.tokens.shape[1]) < probes.lengths[:, None]
    group = torch.where(is_token, torch.arange(count)[:, None], _PADDING)  # Each sequence is one independent sample.
    repeated = Corpus(tokens=probes.tokens, group=group, repeats_of=probes.tokens)
    # The null reads attention at the positions where the repeat would have been.
    unrepeated = Corpus(tokens=probes.unrepeated, group=group, repeats_of=probes.tokens)
    with progress.step("Scoring heads", 2 * int(is_token.sum())) as advance:
        # `copying` needs the norms folded into W_O and W_U. Where that fails, as in a quantised model, it is NaN.
        sums = AttentionSums(adapter, repeated).run(advance, copying=not folding.why_not_foldable(adapter))
        unrepeated_sums = AttentionSums(adapter, unrepeated).run(advance, copying=False)
    first_token = vocabulary.describe_token(vocabulary.first_token)
    provenance = adapter.provenance(seed=seed, first_token=first_token, **probes.settings(), **vocabulary.settings)
    return _label_heads(sums, provenance, unrepeated_sums=unrepeated_sums)


@memory.retried_in_smaller_batches
def score_text(vocabulary: Vocabulary, text: texts.ShortText) -> HeadScores:
    """Score the heads on a text, which is cut into passages of the model's context.

    A text has no independent sequences, so its intervals are over consecutive stretches of it.
    """
    adapter = vocabulary.adapter
    encoded = encode_documents.encode(vocabulary, text)
    passages = [torch.tensor(passage) for passage in encoded.passages(adapter.n_ctx)]
    lengths = [len(passage) for passage in passages]
    n_tokens = sum(lengths)
    require(n_tokens >= 4, f"the text has {n_tokens} tokens; scoring heads needs at least 4")
    require(max(lengths) > 1, "each document of the text has only one token")
    memory.require_room(_BYTES_PER_PADDED_TOKEN * len(passages) * max(lengths), "these documents, padded")

    n_stretches = min(_MAX_STRETCHES, max(1, n_tokens // _MIN_STRETCH_TOKENS))
    stretch_of_token = torch.arange(n_tokens) * n_stretches // n_tokens
    group = pad_sequence(list(stretch_of_token.split(lengths)), batch_first=True, padding_value=_PADDING)
    tokens = pad_sequence(passages, batch_first=True, padding_value=vocabulary.first_token)
    corpus = Corpus(tokens=tokens, group=group, repeats_of=tokens)
    with progress.step("Scoring heads", n_tokens) as advance:
        sums = AttentionSums(adapter, corpus).run(advance, copying=not folding.why_not_foldable(adapter))

    provenance = adapter.provenance(
        text_tokens=n_tokens,
        text_sha256=encoded.sha256,
        sequences=len(passages),
        first_token=vocabulary.describe_token(int(tokens[0, 0])),
    )
    withheld_labels, notes = _labels_needing_more_text(passages)
    return _label_heads(sums, provenance, withheld_labels=withheld_labels, notes=notes)


def _labels_needing_more_text(passages: list[Tensor]) -> tuple[list[str], tuple[str, ...]]:
    """Return the labels that these passages are too short to support, and a note that says so."""
    n_tokens = sum(len(passage) for passage in passages)
    if n_tokens < _MIN_TEXT_TOKENS:
        note = (
            f"The text is too short to label any head: it has {n_tokens} tokens, and a label needs {_MIN_TEXT_TOKENS}."
        )
        return list(KINDS), (note,)
    n_repeated = sum(len(passage) - len(passage.unique()) for passage in passages)
    if n_repeated < _MIN_REPEATED_TOKENS:
        note = (
            f"The text is too short to label induction or duplicate-token heads: {n_repeated} of its tokens have come "
            f"before, and those labels need {_MIN_REPEATED_TOKENS}."
        )
        return [name for name, kind in KINDS.items() if kind.null == "unrepeated"], (note,)
    return [], ()


def _label_heads(
    sums: AttentionSums,
    provenance: dict[str, Any],
    *,
    unrepeated_sums: AttentionSums | None = None,
    withheld_labels: Collection[str] = (),
    notes: tuple[str, ...] = (),
) -> HeadScores:
    """Turn the attention that was summed over the runs into a row of scores and a label for each head."""
    adapter = sums.adapter
    columns = _score_columns(sums, unrepeated_sums)
    reported = [name for name in _reported_columns() if name in columns]
    attention_by_offset = sums.by_offset()

    rows = []
    for layer, head in np.ndindex(attention_by_offset.shape[:2]):
        scores: dict[str, Any] = {name: float(values[layer, head]) for name, values in columns.items()}
        scores["offset"] = head_kinds.fixed_offset(attention_by_offset[layer, head].tolist())
        exists = head < adapter.layers[layer].n_heads  # A layer may have fewer heads than the widest, or none.
        if exists:
            label = head_kinds.label(scores, barred=withheld_labels)
        else:
            label = head_kinds.ABSENT
            scores = dict.fromkeys(scores, np.nan)
        rows.append(
            {
                "head": str(Head(layer, head)),
                "label": label,
                **{name: scores[name] for name in reported},
                "offset": scores["offset"] if label in ("previous_token", "positional") else None,
                # There are repeats and yet no score: the layer's sliding window ends before the earlier copy.
                "out_of_reach": sums.has_repeats and exists and bool(np.isnan(scores["induction"])),
            }
        )
    return HeadScores(
        _heads=tuple(rows),
        shape=(adapter.n_layers, adapter.n_heads),
        provenance=provenance,
        notes=notes,
        _per_sequence={name: sums.by_group(name).round(6) for name in (*head_kinds.scored_kinds(), "copying")},
    )


def _score_columns(
    sums: AttentionSums, unrepeated_sums: AttentionSums | None
) -> dict[str, Float[np.ndarray, "layer head"]]:
    """Compute every score, its interval and its null. Without `unrepeated_sums`, all nulls are uniform attention."""
    columns = {}
    for name in sums.masks:  # The scores that are a share of attention. `mean` gives (estimate, low, high).
        columns[name], columns[f"{name}_low"], columns[f"{name}_high"] = np.clip(sums.mean(name), 0, 1)
        if unrepeated_sums is not None and KINDS[name].null == "unrepeated":
            columns[f"{name}_null"], _, _ = unrepeated_sums.mean(name)
        else:
            columns[f"{name}_null"], _, _ = sums.mean(name, even=True)
    columns["copying"], columns["copying_low"], columns["copying_high"] = sums.mean("copying")
    columns["broad"], _, _ = sums.mean("broad")
    return columns


def _reported_columns() -> list[str]:
    """List the columns that a result may hold, in order: the main scores with interval and null, then the others."""
    columns = []
    for name in (*head_kinds.scored_kinds(), "copying"):
        columns += [name, f"{name}_low", f"{name}_high", f"{name}_null"]
    return columns + [name for name in KINDS if name not in columns]
