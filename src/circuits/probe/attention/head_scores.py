"""Every head, scored for the patterns of an induction circuit (Olsson et al. 2022)."""

import warnings
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch.nn.utils.rnn import pad_sequence

from circuits import memory, progress
from circuits.errors import CircuitsWarning, UnknownName, require, require_choice, require_count, require_seed
from circuits.probe.attention import head_kinds
from circuits.probe.attention.attention_sums import AttentionSums, Corpus
from circuits.probe.attention.head_kinds import KINDS
from circuits.probe.model.anatomy import folding
from circuits.probe.model.anatomy.vocabulary import Vocabulary
from circuits.probe.model.loading.any_model import ModelLike
from circuits.probe.model.running import kv_cache_chunks
from circuits.probe.model.running.access import open_model
from circuits.probe.nodes import Head, grid_of
from circuits.probe.tasks.files import texts
from circuits.probe.tasks.generated import repeated_sequences
from circuits.provenance import records_options, sha256
from circuits.results import Result, null_to_nan

SEQUENCES, SEGMENT = 8, 32
TEXT_STRETCHES = 16
FEWEST_TOKENS, FEWEST_REPEATS = 20, 8  # Of a text, for any label; and for those that are about repeats.


@dataclass(frozen=True, eq=False, repr=False)
class HeadScores(Result):
    """`scores["induction"]`, like any other column, is an array [layer, head]."""

    _heads: tuple[dict[str, Any], ...]
    shape: tuple[int, int]
    provenance: dict[str, Any]
    notes: tuple[str, ...] = ()
    _per_sequence: dict[str, Float[np.ndarray, "layer head sequence"]] = field(default_factory=dict)

    def __getitem__(self, column: str) -> Float[np.ndarray, "layer head"]:
        require_choice("the column", column, self._heads[0], UnknownName)
        return np.array([row[column] for row in self._heads]).reshape(self.shape)

    def heads(self, label: str) -> tuple[str, ...]:
        """The heads with this label, the clearest first."""
        require_choice("label", label, head_kinds.ranked())
        rows = [row for row in self._heads if row["label"] == label]
        return tuple(row["head"] for row in sorted(rows, key=lambda row: -row.get(label, 0)))

    def _rows(self) -> list[dict[str, Any]]:
        return list(self._heads)

    def _content(self) -> dict[str, Any]:
        content = {"heads": self._heads, "notes": self.notes, "provenance": self.provenance}
        return content | {"per_sequence": self._per_sequence}

    @classmethod
    def _restored(cls, content: dict[str, Any]) -> dict[str, Any]:
        rows = null_to_nan(content["heads"], ("offset",))
        return {"_heads": rows, "shape": grid_of(rows), "_per_sequence": content.get("per_sequence", {})}

    def _summary(self) -> str:
        lines = [f"Head scores of {self.provenance['model']}: {self.shape[0]} layers of {self.shape[1]} heads"]
        for label in head_kinds.ranked():
            if label != head_kinds.ABSENT and (heads := self.heads(label)):
                lines.append(f"  {label:<16}{len(heads):>4}  {' '.join(heads[:8])}{' ...' * (len(heads) > 8)}")
        if layers := self.provenance["layers_without_attention"]:
            lines.append(f"  without attention: layers {', '.join(map(str, layers))}")
        return "\n".join([*lines, *(f"  {note}" for note in self.notes)])


@records_options
def score_heads(
    model: ModelLike, *, seed: int = 0, text: texts.Whole | None = None, n_sequences: int = SEQUENCES
) -> HeadScores:
    """Scores and labels every head, on repeated random sequences or on `text`, which is a string or a `Path`.

    A score is attention, not function: a head can look like an induction head and do nothing. `confirm` tests that.
    """
    seed = require_seed(seed)
    n_sequences = require_count("the number of sequences", n_sequences, 2, 10_000)
    left_out = texts.LeftOut()
    words = None if text is None else texts.whole(text, left_out)
    with open_model(model) as adapter:
        vocabulary = Vocabulary(adapter)
        scores = score_on_repeats(vocabulary, seed, n_sequences) if words is None else score_text(vocabulary, words)
    for note in scores.notes:
        warnings.warn(note, CircuitsWarning, stacklevel=3)
    return replace(scores, notes=scores.notes + left_out.notes())


@memory.retried_in_smaller_batches
def score_on_repeats(vocabulary: Vocabulary, seed: int, count: int = SEQUENCES) -> HeadScores:
    adapter = vocabulary.adapter
    probes = repeated_sequences.draw_repeated(
        vocabulary, repeated_sequences.random_generator(seed, "score"), count, SEGMENT
    )
    real = torch.arange(probes.tokens.shape[1]) < probes.lengths[:, None]
    group = torch.where(real, torch.arange(count)[:, None], -1)
    with progress.step("Scoring heads", 2 * int(real.sum())) as advance:
        tally = AttentionSums(adapter, Corpus(probes.tokens, group, probes.tokens)).run(
            advance, copying=not folding.why_not_foldable(adapter)
        )
        null = AttentionSums(adapter, Corpus(probes.unrepeated, group, probes.tokens)).run(advance, copying=False)
    first = vocabulary.describe_first(vocabulary.first_token)
    return _scores(tally, null, adapter.provenance(seed=seed, first_token=first, **probes.settings()))


@memory.retried_in_smaller_batches
def score_text(vocabulary: Vocabulary, text: str, chunk: int = kv_cache_chunks.CHUNK) -> HeadScores:
    """A text has no independent sequences, so its intervals are over consecutive stretches of it."""
    adapter = vocabulary.adapter
    passages = [torch.tensor(passage) for passage in vocabulary.passages(text, adapter.n_ctx)]
    total = sum(map(len, passages))
    require(total >= 4, f"the text has {total} tokens; scoring heads needs at least 4")

    stretch = torch.arange(total) * min(TEXT_STRETCHES, max(1, total // 8)) // total
    group = pad_sequence(list(stretch.split([len(p) for p in passages])), batch_first=True, padding_value=-1)
    tokens = pad_sequence(passages, batch_first=True, padding_value=vocabulary.first_token)
    with progress.step("Scoring heads", total) as advance:
        tally = AttentionSums(adapter, Corpus(tokens, group, tokens)).run(
            advance, not folding.why_not_foldable(adapter), chunk
        )
    first = vocabulary.describe_first(int(tokens[0, 0]))
    provenance = adapter.provenance(
        text_tokens=total, text_sha256=sha256(text), sequences=len(passages), first_token=first
    )
    if total < FEWEST_TOKENS:
        note = f"The text is too short to label any head: it has {total} tokens, and a label needs {FEWEST_TOKENS}."
        return _scores(tally, None, provenance, KINDS, note)
    if (repeats := sum(len(own) - len(own.unique()) for own in passages)) < FEWEST_REPEATS:
        note = (
            f"The text is too short to label induction or duplicate-token heads: {repeats} of its tokens have come "
            f"before, and those labels need {FEWEST_REPEATS}."
        )
        return _scores(tally, None, provenance, [name for name in KINDS if KINDS[name].null == "unrepeated"], note)
    return _scores(tally, None, provenance)


def _scores(
    tally: AttentionSums,
    unrepeated: AttentionSums | None,
    provenance: dict[str, Any],
    barred: Collection[str] = (),
    *notes: str,
) -> HeadScores:
    """The labels that are `barred` are not given."""
    columns: dict[str, np.ndarray] = {}
    for name in tally.masks:
        columns[name], columns[f"{name}_low"], columns[f"{name}_high"] = np.clip(tally.mean(name), 0, 1)
        apart = unrepeated if KINDS[name].null == "unrepeated" else None
        columns[f"{name}_null"] = (apart.mean(name) if apart else tally.mean(name, even=True))[0]
    columns["copying"], columns["copying_low"], columns["copying_high"] = tally.mean("copying")
    columns["broad"] = tally.mean("broad")[0]
    shown = [name + end for name in (*head_kinds.scored(), "copying") for end in ("", "_low", "_high", "_null")]
    shown = [name for name in dict.fromkeys([*shown, *KINDS]) if name in columns]

    by_offset, rows = tally.by_offset(), []
    for at in np.ndindex(by_offset.shape[:2]):
        row: dict[str, Any] = {name: float(values[at]) for name, values in columns.items()}
        row["offset"] = head_kinds.fixed_offset(by_offset[at].tolist())
        if absent := at[1] >= tally.adapter.layers[at[0]].heads:
            row = dict.fromkeys(row, np.nan)
        label = head_kinds.ABSENT if absent else head_kinds.label(row, barred)
        rows.append(
            {
                "head": str(Head(*at)),
                "label": label,
                **{name: row[name] for name in shown},
                "offset": row["offset"] if label in ("previous_token", "positional") else None,
                "out_of_reach": tally.has_repeats and not absent and bool(np.isnan(row["induction"])),
            }
        )
    each = {name: tally.by_group(name).round(6) for name in (*head_kinds.scored(), "copying")}
    return HeadScores(tuple(rows), (tally.adapter.n_layers, tally.adapter.n_heads), provenance, notes, each)
