"""Attention patterns themselves, on a short text or a repeated sequence, to look at."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Float

from circuits.errors import require, require_seed
from circuits.probe.heads import Head, HeadLike
from circuits.probe.model import footprint
from circuits.probe.model.access import opened
from circuits.probe.model.loading import ModelLike
from circuits.probe.model.vocabulary import Vocabulary
from circuits.probe.tasks import sequences
from circuits.probe.tasks.corpora import require_text
from circuits.probe.tasks.task import token_ids
from circuits.results import Result

MAX_TOKENS, SHOWN_SEGMENT = 256, 10


@dataclass(frozen=True, eq=False, repr=False)
class Attention(Result):
    """`patterns["L5H1"][query, key]`."""

    tokens: tuple[str, ...]
    patterns: dict[str, Float[np.ndarray, "query key"]]
    provenance: dict[str, Any]

    def _rows(self) -> list[dict[str, Any]]:
        return [
            {"head": head, "query": query, "key": key, "attention": float(pattern[query, key])}
            for head, pattern in self.patterns.items()
            for query, key in zip(*np.tril_indices(len(self.tokens)), strict=True)
        ]

    def _summary(self) -> str:
        return f"Attention of {', '.join(self.patterns)} in {self.provenance['model']} on {len(self.tokens)} tokens"


def attention(
    model: ModelLike, heads: HeadLike | Iterable[HeadLike], text: str | Sequence[int] | None = None, *, seed: int = 0
) -> Attention:
    """On a text or a list of token ids, of at most 256 tokens; by default on a repeated random sequence."""
    seed = require_seed(seed)
    with opened(model) as wiring:
        vocabulary = Vocabulary(wiring)
        if isinstance(text, str):
            require_text(text)
            ids = vocabulary.encode(text)
        elif text is None:
            ids = repeated_ids(vocabulary, seed)
        else:
            given = token_ids("token ids", text).squeeze(0)
            require(given.ndim <= 1, f"attention is drawn for one sequence, and the ids have shape {list(given.shape)}")
            ids = given.flatten().tolist()
        return look(vocabulary, wiring.parse(heads), ids)


def repeated_ids(vocabulary: Vocabulary, seed: int) -> list[int]:
    return sequences.repeated(vocabulary, sequences.generator(seed, "show"), 1, SHOWN_SEGMENT).tokens[0].tolist()


def look(vocabulary: Vocabulary, heads: Iterable[Head], ids: list[int]) -> Attention:
    wiring, heads = vocabulary.wiring, list(heads)
    most = min(MAX_TOKENS, wiring.n_ctx)
    require(0 < len(ids) <= most, f"there are {len(ids)} tokens, and a pattern is drawn for 1 to {most}")
    require(min(ids) >= 0 and max(ids) < wiring.d_vocab, f"token ids must be from 0 to {wiring.d_vocab - 1}")
    sites = {("pattern", head.layer) for head in heads}
    footprint.require_room(wiring, footprint.recording_bytes(wiring, sites, len(ids)), len(ids))
    record, hooks = wiring.recording(sites)
    wiring.run(torch.tensor([ids]), hooks)
    patterns = {str(head): record["pattern", head.layer][0, head.head].float().cpu().numpy().copy() for head in heads}
    return Attention(vocabulary.spell(ids), patterns, wiring.provenance(first_token=vocabulary.describe_first(ids[0])))
