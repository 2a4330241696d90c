"""How far induction reaches: one segment at the start of a sequence, filler, and the segment again at its end."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from circuits import memory, progress
from circuits.errors import as_list, require, require_count, require_seed
from circuits.probe.model.anatomy.vocabulary import Vocabulary
from circuits.probe.model.bridge.adapter import Adapter, Site
from circuits.probe.model.loading.any_model import ModelLike
from circuits.probe.model.pytorch.temporary_hooks import Hook
from circuits.probe.model.running import kv_cache_chunks, memory_estimates
from circuits.probe.model.running.access import open_model
from circuits.probe.nodes import Head
from circuits.probe.stats import proportion
from circuits.probe.tasks.generated.repeated_sequences import FAR_SEGMENT, draw_far_apart, random_generator
from circuits.provenance import records_options
from circuits.results import Result, null_to_nan

MIN_LENGTH, TOKENS_PER_LENGTH, MOST_SEQUENCES = 8, 2048, 8


@dataclass(frozen=True, eq=False, repr=False)
class Reach(Result):
    """A row per length. Its `heads` maps each head to its induction score: NaN where a window is too short."""

    lengths: tuple[dict[str, Any], ...]
    provenance: dict[str, Any]

    @classmethod
    def _restored(cls, content: dict[str, Any]) -> dict[str, Any]:
        return {"lengths": null_to_nan(content["lengths"])}

    def _strongest(self, count: int) -> list[str]:
        best = {
            head: max(np.nan_to_num(row["heads"][head], nan=-1) for row in self.lengths)
            for head in self.lengths[0]["heads"]
        }
        return sorted(best, key=lambda head: -best[head])[:count]

    def _rows(self) -> list[dict[str, Any]]:
        return [
            {**{key: value for key, value in row.items() if key != "heads"}, **row["heads"]} for row in self.lengths
        ]

    def _summary(self) -> str:
        table = self.to_frame()[["length", "distance", "accuracy", *self._strongest(5)]]
        lines = [f"Reach of {self.provenance['model']}", table.round(2).to_string(index=False, na_rep="–")]
        return "\n".join([*lines, *self.provenance.get("slow_paths", ())])


@records_options
def reach(
    model: ModelLike, lengths: int | Iterable[int] | None = None, *, n_sequences: int | None = None, seed: int = 0
) -> Reach:
    """Accuracy on the repeat, and every head's induction score, at each total length.

    By default the lengths double up to the model's context, and long ones get fewer sequences, down to one.
    """
    seed = require_seed(seed)
    if n_sequences is not None:
        n_sequences = require_count("the number of sequences", n_sequences, 1, 10_000)
    with open_model(model) as adapter:
        context = adapter.n_ctx
        doubling = [
            context >> shift for shift in range(context.bit_length()) if context >> shift >= min(128, context // 4)
        ]
        wanted = [length for length in doubling if length >= MIN_LENGTH] if lengths is None else as_list(lengths)
        wanted = [require_count("a length", length, MIN_LENGTH) for length in wanted]
        require(wanted, "give at least one length")
        for length in wanted:
            require(
                length <= context, f"a length of {length:,} is past the context of {adapter.name}, which is {context:,}"
            )
        for length in set(wanted):
            kv_cache_chunks.require_room(
                adapter, length, extra=memory_estimates.logits_bytes(adapter, min(FAR_SEGMENT, length // 3))
            )

        vocabulary, rows = Vocabulary(adapter), []
        counts = {n: n_sequences or min(MOST_SEQUENCES, max(1, TOKENS_PER_LENGTH // n)) for n in sorted(set(wanted))}
        with progress.step("Measuring reach", sum(length * count for length, count in counts.items())) as advance:
            for length, count in counts.items():
                tokens, segment = draw_far_apart(vocabulary, random_generator(seed, "reach", length), count, length)
                rows.append(_row(adapter, tokens, segment, advance))
        return Reach(
            tuple(rows), adapter.provenance(seed=seed, first_token=vocabulary.describe_first(vocabulary.first_token))
        )


@memory.retried_in_smaller_batches
def _row(
    adapter: Adapter, tokens: Int[Tensor, "count length"], segment: int, advance: Callable[[float], None]
) -> dict[str, Any]:
    count, length = tokens.shape
    batches = kv_cache_chunks.batches(adapter, np.full(count, length))
    parts = [measure(adapter, tokens[torch.from_numpy(rows)], segment, advance) for rows in batches]
    hits, scores = (torch.cat(column).numpy() for column in zip(*parts, strict=True))
    distance, accuracy = length - 1 - segment, proportion(hits)
    return {
        "length": length,
        "distance": distance,
        "sequences": count,
        "accuracy": accuracy.value,
        "accuracy_low": accuracy.low,
        "accuracy_high": accuracy.high,
        "heads": {str(Head(*at)): float(s) for at, s in np.ndenumerate(scores.mean(0))},
    }


def measure(
    adapter: Adapter,
    tokens: Int[Tensor, "batch length"],
    segment: int,
    advance: Callable[[float], None],
    chunk: int = kv_cache_chunks.CHUNK,
) -> tuple[Float[Tensor, "batch"], Float[Tensor, "batch layer head"]]:
    batch, length = tokens.shape
    distance = length - 1 - segment
    queries = torch.arange(length - segment + min(2, segment // 4), length)
    hits, scores = torch.zeros(batch), torch.zeros(batch, adapter.n_layers, adapter.n_heads, device=adapter.device)

    def note(rows: Tensor, keys: Tensor, layer: int, pattern: Float[Tensor, "batch head query key"]) -> None:
        scores[:, layer, : pattern.shape[1]] += pattern[:, :, rows, keys].float().sum(-1)

    for span, cache in kv_cache_chunks.chunks(adapter, length, chunk):
        here = queries[(queries >= span.start) & (queries < span.stop)]
        rows, keys = here - span.start, here - distance + 1
        on_device = rows.to(adapter.device), keys.to(adapter.device)
        hooks: list[tuple[Site, Hook]] = [(at, partial(note, *on_device, at[1])) for at in adapter.sites("pattern")]
        logits = adapter.run(tokens[:, span], hooks, rows.expand(batch, -1), cache)
        hits += (logits.argmax(-1).cpu() == tokens[:, keys]).sum(-1)
        advance(tokens[:, span].numel())
    counts = torch.zeros(adapter.n_layers, adapter.n_heads)  # Of the queries that can see their key; none gives NaN.
    for at, layer in enumerate(adapter.layers):
        counts[at, : layer.heads] = layer.window.sees(queries, queries - distance + 1).sum()
    return hits / len(queries), scores.cpu() / counts.where(counts > 0, torch.nan)
