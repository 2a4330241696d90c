"""Reduces every head's attention pattern to a few sums while the model runs, so that no pattern is kept.

A *statistic* is a number for each head and query:

- for each kind of head that is defined by the keys it attends to, such as "induction", the attention on those keys;
- "broad": the overlap with even (uniform) attention, Σ min(attention, 1 / number of keys), from 0 to 1;
- "copying": the logits that the head adds to the tokens that it attends to.

A statistic counts only at the queries where it exists, such as those whose token has occurred before. Over all queries,
a perfect induction head would score under one half. Patterns are never renormalised.

Sums are kept for each *group* of queries, such as one sequence. Groups are independent of each other, so the confidence
intervals are over them. The sums stay on the model's device, so that a run never waits for a GPU.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from math import prod

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import pad

from circuits import memory
from circuits.cost.attention_windows import AttentionWindow
from circuits.errors import UnknownName, require_choice
from circuits.probe.attention.copying_score import CopyingScore
from circuits.probe.attention.head_kinds import KINDS, LOCAL_KEYS, MaskInputs
from circuits.probe.engine.driver import Driver
from circuits.probe.engine.intervention_hooks import Observer
from circuits.probe.model.bridge.adapter import Adapter, Site
from circuits.probe.model.running import kv_cache_chunks, memory_estimates
from circuits.probe.model.running.kv_cache_chunks import Chunk
from circuits.probe.stats import Interval, contributions, interval

MAX_OFFSET = 64  # Attention is also summed by its distance from the query, up to so many tokens.
# After the heads, the sums have two more columns: what even attention would score, and the number of queries.
_EVEN_COLUMN = -2
_COUNT_COLUMN = -1
# Bytes for each pair of a query and a key: their distance as int64, and each mask as booleans and floats.
_DISTANCE_BYTES = 8
_MASK_BYTES = 10


@dataclass(frozen=True)
class Corpus:
    """Sequences to run.

    Attributes:
        tokens: What the model reads.
        group: The group of each query, or -1 for padding.
        repeats_of: The tokens from which masks are made. They are `tokens`, except in a control in which nothing
            repeats. There they are the sequences with the repeat, so that attention is read at the same positions.
    """

    tokens: Int[Tensor, "example pos"]
    group: Int[Tensor, "example pos"]
    repeats_of: Int[Tensor, "example pos"]


class AttentionSums:
    """The sums of every statistic over a corpus. `run` fills them, and `mean` and the others read them."""

    def __init__(self, adapter: Adapter, corpus: Corpus) -> None:
        self.adapter = adapter
        self.corpus = corpus
        self.masks = {name: kind.mask for name, kind in KINDS.items() if kind.mask}
        self.statistics = [*self.masks, "broad", "copying"]

        n_groups = int(corpus.group.max()) + 1
        shape = (adapter.n_layers, n_groups + 1, adapter.n_heads + 2, len(self.statistics))  # Padding's group is last.
        memory.require_room(2 * 8 * prod(shape), f"the scores of {n_groups:,} sequences", adapter.device)
        dtype = torch.float32 if adapter.device.type == "mps" else torch.float64  # Apple's GPUs have no float64.
        # [layer, group, column, statistic]. The columns are the heads, then `_EVEN_COLUMN` and `_COUNT_COLUMN`.
        self.sums = torch.zeros(shape, dtype=dtype, device=adapter.device)
        self.n_offsets = min(MAX_OFFSET, max(2, corpus.tokens.shape[1] * 3 // 4))
        # [layer, column, offset]. These columns are the heads, then only `_COUNT_COLUMN`.
        self.offset_sums = self.sums.new_zeros(adapter.n_layers, adapter.n_heads + 1, self.n_offsets)
        after_first_token = [row[group >= 0][1:] for row, group in zip(corpus.repeats_of, corpus.group, strict=True)]
        self.has_repeats = any(len(row.unique()) < len(row) for row in after_first_token)

    def mean(self, statistic: str, even: bool = False) -> Interval:
        """A statistic's mean and the ends of its interval, each [layer, head]. NaN where no query has the statistic.

        With `even`, it is what a head would score that attends evenly to all keys.
        """
        require_choice("the statistic", statistic, self.statistics, UnknownName)
        sums = self._sums_of(statistic)
        totals, counts = sums[:, :_EVEN_COLUMN], sums[:, _COUNT_COLUMN, None]
        if even:
            totals = np.broadcast_to(sums[:, _EVEN_COLUMN, None], totals.shape)
        return interval(totals, counts, present=counts > 0)

    def by_group(self, statistic: str) -> Float[np.ndarray, "layer head group"]:
        """A number for each group, whose mean is the statistic's (the delta method), to compare two models in pairs."""
        sums = self._sums_of(statistic)
        return contributions(sums[:, :_EVEN_COLUMN], sums[:, _COUNT_COLUMN, None])

    def by_offset(self) -> Float[np.ndarray, "layer head offset"]:
        """The mean attention to the key that lies so many tokens before the query."""
        totals, counts = self.offset_sums[:, :_COUNT_COLUMN], self.offset_sums[:, _COUNT_COLUMN, None]
        return (totals / counts.clamp(min=1)).cpu().numpy()

    def _sums_of(self, statistic: str) -> Float[np.ndarray, "layer column group"]:
        without_padding = self.sums[:, :-1]
        return without_padding[..., self.statistics.index(statistic)].mT.cpu().numpy()

    def run(self, advance: Callable[[float], None], copying: bool, chunk_length: int | None = None) -> "AttentionSums":
        """Runs the corpus and returns itself. `advance` gets each step's token count. `copying` adds that statistic."""
        adapter, corpus = self.adapter, self.corpus
        driver = Driver(adapter)
        lengths = (corpus.group >= 0).sum(1).numpy()

        def extra_bytes(length: int, n_queries: int) -> int:
            masks = (_DISTANCE_BYTES + _MASK_BYTES * len(self.masks)) * n_queries * length
            copying_directions = 2 * memory_estimates.activation_bytes(adapter, adapter.sites("z"), length)
            return masks + copying_directions

        for indices in driver.chunked_batches(lengths, extra_bytes):
            length = int(lengths[indices].max())
            batch = Corpus(
                tokens=corpus.tokens[indices, :length].to(adapter.device),
                group=corpus.group[indices, :length].to(adapter.device),
                repeats_of=corpus.repeats_of[indices, :length].to(adapter.device),
            )
            copying_score = CopyingScore(adapter, batch.tokens) if copying else None
            for chunk in kv_cache_chunks.chunks(adapter, length, chunk_length):
                self._run_chunk(driver, batch, chunk, copying_score)
                advance(int((corpus.group[indices, chunk.positions] >= 0).sum()))
        return self

    def _run_chunk(self, driver: Driver, batch: Corpus, chunk: Chunk, copying_score: CopyingScore | None) -> None:
        group = batch.group[:, chunk.positions]
        masks_within = cache(partial(_KeyMasks, self.masks, batch.repeats_of, chunk.positions))  # By attention window.

        def add_pattern(layer: int, pattern: Float[Tensor, "batch head query key"]) -> None:
            self._add_pattern(layer, pattern.float(), masks_within(self.adapter.layers[layer].window), group)

        observers: list[tuple[Site, Observer]] = [
            ((name, layer), partial(add_pattern, layer)) for name, layer in self.adapter.sites("pattern")
        ]
        if copying_score is not None:
            observers += copying_score.hooks()
        driver.run(batch.tokens, observers=observers, chunk=chunk)

        if copying_score is not None:
            # Copying counts at the queries whose token has occurred before, or at all of them if no token repeats.
            # `AttentionWindow()` is no window at all, so an occurrence counts however far back it is.
            has_occurred = masks_within(AttentionWindow()).n_keys[..., self.statistics.index("induction"), None] > 0
            is_counted = has_occurred if self.has_repeats else torch.ones_like(has_occurred)
            for layer, logits in copying_score.logits().items():
                even = torch.zeros_like(is_counted)  # Copying has no score under even attention.
                self._add("copying", layer, logits.mT[..., None], even, is_counted, group)

    def _add_pattern(
        self,
        layer: int,
        pattern: Float[Tensor, "batch head query key"],
        keys: "_KeyMasks",
        group: Int[Tensor, "batch query"],
    ) -> None:
        attention_on_masks = pattern.transpose(1, 2) @ keys.masks  # All kinds of head in one product.
        even_on_masks = keys.n_keys / keys.n_visible
        self._add(self.statistics[0], layer, attention_on_masks, even_on_masks, keys.n_keys > 0, group)

        even_attention = 1 / keys.n_visible
        overlap = torch.stack([head.minimum(even_attention).sum(-1) for head in pattern.unbind(1)], dim=-1)
        is_late = keys.is_late.expand(*group.shape, 1)
        # Even attention overlaps fully with itself, so it scores 1 wherever the query counts.
        self._add("broad", layer, overlap[..., None], even=is_late, is_counted=is_late, group=group)

        key_at_offset = keys.queries[:, None] - torch.arange(self.n_offsets, device=pattern.device)
        is_counted = ((key_at_offset >= 1) & (group >= 0)[..., None]).float()[:, None]  # Key 0 counts as a sink.
        by_offset = pattern.gather(-1, key_at_offset.clamp(min=0).expand(*pattern.shape[:2], -1, -1))
        missing_heads = self.adapter.n_heads - pattern.shape[1]  # This layer may have fewer heads than others.
        by_offset = pad(by_offset, (0, 0, 0, 0, 0, missing_heads))
        self.offset_sums[layer] += torch.cat([by_offset * is_counted, is_counted], dim=1).sum((0, 2))

    def _add(
        self,
        first_statistic: str,
        layer: int,
        values: Float[Tensor, "batch query head statistic"],
        even: Float[Tensor, "batch query statistic"],
        is_counted: Bool[Tensor, "batch query statistic"],
        group: Int[Tensor, "batch query"],
    ) -> None:
        """Adds each query's values to its group's sums, for consecutive statistics from `first_statistic` on."""
        missing_heads = self.adapter.n_heads - values.shape[2]
        values = pad(values, (0, 0, 0, missing_heads), value=torch.nan)
        is_counted = is_counted[:, :, None]
        columns = torch.cat([values, even[:, :, None].to(values), is_counted.to(values)], dim=2).where(is_counted, 0)
        sums = self.sums[layer].narrow(-1, self.statistics.index(first_statistic), values.shape[-1])
        sums.index_add_(0, group.flatten() % len(sums), columns.flatten(0, 1).to(sums))  # Group -1 becomes the last.


class _KeyMasks:
    """For a chunk of queries, the keys that count for each kind of head, among those in a layer's sliding window."""

    def __init__(
        self,
        mask_functions: dict[str, Callable[[MaskInputs], Tensor]],
        tokens: Int[Tensor, "batch pos"],
        positions: slice,
        window: AttentionWindow,
    ) -> None:
        keys = torch.arange(positions.stop, device=tokens.device)
        self.queries: Int[Tensor, "query"] = keys[positions]
        is_visible = window.sees(self.queries[:, None], keys)
        self.n_visible: Int[Tensor, "query 1"] = is_visible.sum(-1, keepdim=True)
        # At the first few queries, every head is both local and broad. Those two statistics count only later ones.
        self.is_late: Bool[Tensor, "query 1"] = (self.queries >= min(2 * LOCAL_KEYS, tokens.shape[1] // 2))[:, None]

        distance = self.queries[:, None] - keys
        is_earlier_copy = (tokens[:, positions, None] == tokens[:, None, : positions.stop]) & (distance > 0)
        grid = MaskInputs(keys, distance, is_earlier_copy, self.is_late)
        masks = [(function(grid) & is_visible).expand(is_earlier_copy.shape) for function in mask_functions.values()]
        stacked = torch.stack(masks, dim=2).float()
        self.masks: Float[Tensor, "batch query key kind"] = stacked.mT
        self.n_keys: Float[Tensor, "batch query kind"] = stacked.sum(-1)
