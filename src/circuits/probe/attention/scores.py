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
from circuits.probe.attention import kinds
from circuits.probe.attention.kinds import KINDS
from circuits.probe.attention.tally import Tally
from circuits.probe.heads import Head, grid_of
from circuits.probe.model import folding, stream
from circuits.probe.model.access import opened
from circuits.probe.model.loading import ModelLike
from circuits.probe.model.vocabulary import Vocabulary
from circuits.probe.tasks import sequences
from circuits.probe.tasks.corpora import Corpus
from circuits.probe.tasks.files import texts
from circuits.provenance import recorded, sha256
from circuits.results import Result, with_nan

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
        require_choice("label", label, kinds.ranked())
        rows = [row for row in self._heads if row["label"] == label]
        return tuple(row["head"] for row in sorted(rows, key=lambda row: -row.get(label, 0)))

    def _rows(self) -> list[dict[str, Any]]:
        return list(self._heads)

    def _content(self) -> dict[str, Any]:
        content = {"heads": self._heads, "notes": self.notes, "provenance": self.provenance}
        return content | {"per_sequence": self._per_sequence}

    @classmethod
    def _restored(cls, content: dict[str, Any]) -> dict[str, Any]:
        rows = with_nan(content["heads"], ("offset",))
        return {"_heads": rows, "shape": grid_of(rows), "_per_sequence": content.get("per_sequence", {})}

    def _summary(self) -> str:
        lines = [f"Head scores of {self.provenance['model']}: {self.shape[0]} layers of {self.shape[1]} heads"]
        for label in kinds.ranked():
            if label != kinds.ABSENT and (heads := self.heads(label)):
                lines.append(f"  {label:<16}{len(heads):>4}  {' '.join(heads[:8])}{' ...' * (len(heads) > 8)}")
        if layers := self.provenance["layers_without_attention"]:
            lines.append(f"  without attention: layers {', '.join(map(str, layers))}")
        return "\n".join([*lines, *(f"  {note}" for note in self.notes)])


@recorded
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
    with opened(model) as wiring:
        vocabulary = Vocabulary(wiring)
        scores = score_probes(vocabulary, seed, n_sequences) if words is None else score_text(vocabulary, words)
    for note in scores.notes:
        warnings.warn(note, CircuitsWarning, stacklevel=3)
    return replace(scores, notes=scores.notes + left_out.notes())


@memory.retried_in_smaller_batches
def score_probes(vocabulary: Vocabulary, seed: int, count: int = SEQUENCES) -> HeadScores:
    wiring = vocabulary.wiring
    probes = sequences.repeated(vocabulary, sequences.generator(seed, "score"), count, SEGMENT)
    real = torch.arange(probes.tokens.shape[1]) < probes.lengths[:, None]
    group = torch.where(real, torch.arange(count)[:, None], -1)
    with progress.step("Scoring heads", 2 * int(real.sum())) as advance:
        tally = Tally(wiring, Corpus(probes.tokens, group, probes.tokens)).run(
            advance, copying=not folding.obstacle(wiring)
        )
        null = Tally(wiring, Corpus(probes.unrepeated, group, probes.tokens)).run(advance, copying=False)
    first = vocabulary.describe_first(vocabulary.start)
    return _scores(tally, null, wiring.provenance(seed=seed, first_token=first, **probes.settings()))


@memory.retried_in_smaller_batches
def score_text(vocabulary: Vocabulary, text: str, chunk: int = stream.CHUNK) -> HeadScores:
    """A text has no independent sequences, so its intervals are over consecutive stretches of it."""
    wiring = vocabulary.wiring
    passages = [torch.tensor(passage) for passage in vocabulary.passages(text, wiring.n_ctx)]
    total = sum(map(len, passages))
    require(total >= 4, f"the text has {total} tokens; scoring heads needs at least 4")

    stretch = torch.arange(total) * min(TEXT_STRETCHES, max(1, total // 8)) // total
    group = pad_sequence(list(stretch.split([len(p) for p in passages])), batch_first=True, padding_value=-1)
    tokens = pad_sequence(passages, batch_first=True, padding_value=vocabulary.start)
    with progress.step("Scoring heads", total) as advance:
        tally = Tally(wiring, Corpus(tokens, group, tokens)).run(advance, not folding.obstacle(wiring), chunk)
    first = vocabulary.describe_first(int(tokens[0, 0]))
    provenance = wiring.provenance(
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
    tally: Tally, unrepeated: Tally | None, provenance: dict[str, Any], barred: Collection[str] = (), *notes: str
) -> HeadScores:
    """The labels that are `barred` are not given."""
    columns: dict[str, np.ndarray] = {}
    for name in tally.masks:
        columns[name], columns[f"{name}_low"], columns[f"{name}_high"] = np.clip(tally.mean(name), 0, 1)
        apart = unrepeated if KINDS[name].null == "unrepeated" else None
        columns[f"{name}_null"] = (apart.mean(name) if apart else tally.mean(name, even=True))[0]
    columns["copying"], columns["copying_low"], columns["copying_high"] = tally.mean("copying")
    columns["broad"] = tally.mean("broad")[0]
    shown = [name + end for name in (*kinds.scored(), "copying") for end in ("", "_low", "_high", "_null")]
    shown = [name for name in dict.fromkeys([*shown, *KINDS]) if name in columns]

    by_offset, rows = tally.by_offset(), []
    for at in np.ndindex(by_offset.shape[:2]):
        row: dict[str, Any] = {name: float(values[at]) for name, values in columns.items()}
        row["offset"] = kinds.fixed_offset(by_offset[at].tolist())
        if absent := at[1] >= tally.wiring.layers[at[0]].heads:
            row = dict.fromkeys(row, np.nan)
        label = kinds.ABSENT if absent else kinds.label(row, barred)
        rows.append(
            {
                "head": str(Head(*at)),
                "label": label,
                **{name: row[name] for name in shown},
                "offset": row["offset"] if label in ("previous_token", "positional") else None,
                "out_of_reach": tally.has_repeats and not absent and bool(np.isnan(row["induction"])),
            }
        )
    each = {name: tally.by_group(name).round(6) for name in (*kinds.scored(), "copying")}
    return HeadScores(tuple(rows), (tally.wiring.n_layers, tally.wiring.n_heads), provenance, notes, each)
