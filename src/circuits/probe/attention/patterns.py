"""Attention patterns themselves, on prompts or a repeated sequence, to look at."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Float32
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from circuits import memory
from circuits.errors import as_list, require, require_seed
from circuits.probe.model.anatomy.vocabulary import Vocabulary
from circuits.probe.model.bridge import capabilities
from circuits.probe.model.loading.any_model import ModelLike
from circuits.probe.model.running import memory_estimates
from circuits.probe.model.running.access import open_model
from circuits.probe.model.running.batching import by_length
from circuits.probe.nodes import Head, HeadLike
from circuits.probe.tasks import positions
from circuits.probe.tasks.files import sources, texts
from circuits.probe.tasks.generated import repeated_sequences
from circuits.probe.tasks.task import Task, as_token_ids, example_lengths, require_usable
from circuits.provenance import records_options, sha256
from circuits.results import Result

SHOWN_SEGMENT = 10


@dataclass(frozen=True, eq=False, repr=False)
class Attention(Result):
    """`patterns["L5H1"][query, key]`. Of several prompts it is the mean over those of the commonest length, since
    positions of others do not line up with theirs. `tokens` are the first of those, and `per_example` has all."""

    tokens: tuple[str, ...]
    patterns: dict[str, Float32[np.ndarray, "query key"]]
    provenance: dict[str, Any]
    _each: dict[str, list[Float32[np.ndarray, "query key"]]]

    @property
    def per_example(self) -> dict[str, list[Float32[np.ndarray, "query key"]]]:
        """For each head, each prompt's own pattern."""
        return self._each

    def _bulk(self) -> dict[str, Any]:
        return {"per_example": self._each} if self.provenance["examples"] > 1 else {}

    @classmethod
    def _restored(cls, content: dict[str, Any]) -> dict[str, Any]:
        alone = {
            head: [own] for head, own in content["patterns"].items() if content["provenance"].get("examples", 1) == 1
        }
        return {"_each": content.get("per_example", alone)}

    def _rows(self) -> list[dict[str, Any]]:
        return [
            {"head": head, "query": query, "key": key, "attention": float(pattern[query, key])}
            for head, pattern in self.patterns.items()
            for query, key in zip(*np.tril_indices(len(self.tokens)), strict=True)
        ]

    def _summary(self) -> str:
        summary = f"Attention of {', '.join(self.patterns)} in {self.provenance['model']} on {len(self.tokens)} tokens"
        return f"{summary}: {self._mean_of}" if self._mean_of else summary

    @property
    def _mean_of(self) -> str:
        """Words on the prompts in the mean, if there are several."""
        count = self.provenance.get("examples", 1)
        averaged = len(self.provenance.get("averaged_examples", range(count)))
        if averaged < count:
            return f"the mean of the {averaged} of {count} prompts that have this length"
        return f"the mean of {count} prompts" if count > 1 else ""


@records_options
def attention(
    model: ModelLike,
    heads: HeadLike | Iterable[HeadLike],
    text: texts.Whole | Sequence[int] | Sequence[texts.Whole] | Task | None = None,
    *,
    seed: int = 0,
) -> Attention:
    """On a text, a `Path`, a list of those, token ids or a task's clean prompts; by default on a random repeat."""
    seed = require_seed(seed)
    with open_model(model) as adapter:
        vocabulary = Vocabulary(adapter)
        if text is None:
            prompts = [repeated_ids(vocabulary, seed)]
        elif isinstance(text, Task):
            require_usable(text, adapter)
            prompts = [
                ids[:length] for ids, length in zip(text.clean.tolist(), example_lengths(text).tolist(), strict=True)
            ]
        elif each := _texts_in(text):
            prompts = [vocabulary.encode(document) for item in each for document in texts.documents_by_default(item)]
        else:
            given = as_token_ids("token ids", text).squeeze(0)
            require(
                given.ndim <= 1, f"token ids are one sequence, and these have shape {list(given.shape)}: make a Task"
            )
            prompts = [given.flatten().tolist()]
        return record_patterns(vocabulary, adapter.parse_heads(heads), *prompts)


def _texts_in(given: Any) -> list[Any]:
    """One text or several, as a list. It is empty if these are token ids."""
    items = [given] if sources.is_file(given) else as_list(given)
    return items if all(isinstance(item, str) or sources.is_file(item) for item in items) else []


def repeated_ids(vocabulary: Vocabulary, seed: int) -> list[int]:
    return (
        repeated_sequences.draw_repeated(
            vocabulary, repeated_sequences.random_generator(seed, "show"), 1, SHOWN_SEGMENT
        )
        .tokens[0]
        .tolist()
    )


@memory.retried_in_smaller_batches
def record_patterns(vocabulary: Vocabulary, heads: Iterable[Head], *prompts: list[int]) -> Attention:
    adapter, heads, longest = vocabulary.adapter, list(heads), max(prompts, key=len)
    sizes, size = np.array([len(ids) for ids in prompts]), len(longest)
    require(sizes.min() > 0, "a prompt has no tokens")
    require(size <= adapter.n_ctx, f"there are {size:,} tokens, past the model's context of {adapter.n_ctx:,}")
    require(
        all(min(ids) >= 0 and max(ids) < adapter.d_vocab for ids in prompts),
        f"token ids must be from 0 to {adapter.d_vocab - 1}",
    )
    kept = 4 * len(heads) * (int((sizes**2).sum()) + size**2)
    memory.require_room(kept, f"the patterns of {len(heads)} heads on {size:,} tokens")
    memory_estimates.require_room(
        adapter, memory_estimates.run_bytes(adapter, size) + kept * (adapter.device.type == "cpu"), size
    )
    each: dict[str, list[np.ndarray]] = {str(head): [np.empty(0)] * len(prompts) for head in heads}

    def keep(rows: np.ndarray, layer: int, pattern: Float[Tensor, "batch head query key"]) -> None:
        for head in (head for head in heads if head.layer == layer):
            for row, own in zip(rows, pattern[:, head.head].float().cpu().numpy(), strict=True):
                each[str(head)][row] = own[: sizes[row], : sizes[row]].copy()

    capabilities.extend_to_length(adapter, size)
    budget = memory_estimates.budget(adapter)
    for rows in by_length(adapter, sizes, lambda length: budget // memory_estimates.run_bytes(adapter, length)):
        tokens = pad_sequence([torch.tensor(prompts[row]) for row in rows], batch_first=True)
        adapter.run(
            tokens, [(("pattern", layer), partial(keep, rows, layer)) for layer in {head.layer for head in heads}]
        )
    averaged = positions.of_commonest_length(sizes).tolist()
    patterns = {head: np.mean([found[index] for index in averaged], axis=0) for head, found in each.items()}
    provenance = adapter.provenance(
        first_token=vocabulary.describe_first(prompts[averaged[0]][0]),
        examples=len(prompts),
        averaged_examples=averaged,
        text_sha256=sha256(prompts),
    )
    return Attention(vocabulary.token_texts(prompts[averaged[0]]), patterns, provenance, each)
