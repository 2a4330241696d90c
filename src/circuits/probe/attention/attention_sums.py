"""Attention patterns, reduced to sums as each layer runs, so that none is kept.

Each statistic is a number per head and query, counted only at the queries where it exists: over all
queries a perfect induction head would score under one half. Patterns are never renormalised. The sums stay on
the model's device, which is never waited for inside a run.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import pad

from circuits import memory
from circuits.cost.attention_windows import AttentionWindow
from circuits.errors import UnknownName, require_choice
from circuits.probe.attention.copying_score import Copying
from circuits.probe.attention.head_kinds import KINDS, LOCAL_KEYS, Grid
from circuits.probe.model.bridge.adapter import Adapter, Site
from circuits.probe.model.pytorch.temporary_hooks import Hook
from circuits.probe.model.running import kv_cache_chunks, memory_estimates
from circuits.probe.stats import Interval, contributions, interval

MAX_OFFSET = 64


@dataclass(frozen=True)
class Corpus:
    """Sequences to run. Queries of the same `group` are not independent; padding has group -1."""

    tokens: Int[Tensor, "example pos"]
    group: Int[Tensor, "example pos"]
    repeats_of: Int[Tensor, "example pos"]  # The tokens that say where to look: `tokens`, except for a null.


class AttentionSums:
    """The statistics are the kinds of head that have a mask, `broad` and `copying`."""

    def __init__(self, adapter: Adapter, corpus: Corpus) -> None:
        self.adapter, self.corpus = adapter, corpus
        self.masks = {name: kind.mask for name, kind in KINDS.items() if kind.mask}
        self.statistics = [*self.masks, "broad", "copying"]
        length = corpus.tokens.shape[1]
        directions = sum(memory_estimates.site_bytes(adapter, site, length) for site in adapter.sites("z"))
        kv_cache_chunks.require_room(adapter, length, per_pair=8 + 10 * len(self.masks), extra=2 * directions)

        # After the heads come two more columns: even attention, and the count. After the groups comes padding.
        shape = adapter.n_layers, int(corpus.group.max()) + 2, adapter.n_heads + 2, len(self.statistics)
        memory.require_room(2 * 8 * int(np.prod(shape)), f"the scores of {shape[1] - 1:,} sequences", adapter.device)
        dtype = torch.float32 if adapter.device.type == "mps" else torch.float64
        self.sums = torch.zeros(shape, dtype=dtype, device=adapter.device)
        self.n_offsets = min(MAX_OFFSET, max(2, length * 3 // 4))
        self.offset_sums = self.sums.new_zeros(adapter.n_layers, adapter.n_heads + 1, self.n_offsets)
        real = [row[kept >= 0][1:] for row, kept in zip(corpus.repeats_of, corpus.group, strict=True)]
        self.has_repeats = any(len(row.unique()) < len(row) for row in real)

    def mean(self, statistic: str, even: bool = False) -> Interval:
        """(estimate, low, high), each [layer, head]; NaN where no query has the statistic.

        With `even`, what a head would get that attends evenly.
        """
        require_choice("the statistic", statistic, self.statistics, UnknownName)
        sums = self.sums[:, :-1, :, self.statistics.index(statistic)].mT.cpu().numpy()
        heads, counts = sums[:, :-2], sums[:, -1:]
        return interval(np.broadcast_to(sums[:, -2:-1], heads.shape) if even else heads, counts, present=counts > 0)

    def by_group(self, statistic: str) -> Float[np.ndarray, "layer head group"]:
        """Each group's contribution to the mean."""
        sums = self.sums[:, :-1, :, self.statistics.index(statistic)].mT.cpu().numpy()
        return contributions(sums[:, :-2], sums[:, -1:])

    def by_offset(self) -> Float[np.ndarray, "layer head offset"]:
        return (self.offset_sums[:, :-1] / self.offset_sums[:, -1:].clamp(min=1)).cpu().numpy()

    def run(
        self, advance: Callable[[float], None], copying: bool, chunk: int = kv_cache_chunks.CHUNK
    ) -> "AttentionSums":
        for indices in kv_cache_chunks.batches(self.adapter, (self.corpus.group >= 0).sum(1).numpy()):
            rows = torch.from_numpy(indices)
            real = self.corpus.group[rows] >= 0
            length = int(real.sum(1).max())
            tokens, group, repeats_of = (
                part[rows, :length].to(self.adapter.device)
                for part in (self.corpus.tokens, self.corpus.group, self.corpus.repeats_of)
            )
            copier = Copying(self.adapter, tokens) if copying else None
            for span, kv_cache in kv_cache_chunks.chunks(self.adapter, length, chunk):
                self._run_chunk(tokens, repeats_of, group[:, span], span, kv_cache, copier)
                advance(int(real[:, span].sum()))
        return self

    def _run_chunk(
        self,
        tokens: Int[Tensor, "batch pos"],
        repeats_of: Int[Tensor, "batch pos"],
        group: Int[Tensor, "batch query"],
        span: slice,
        kv_cache: object,
        copier: Copying | None,
    ) -> None:
        geometry = cache(partial(_Geometry, self.masks, repeats_of, span))

        def reduce(layer: int, pattern: Float[Tensor, "batch head query key"]) -> None:
            self._reduce(layer, pattern.float(), geometry(self.adapter.layers[layer].window), group)

        hooks: list[tuple[Site, Hook]] = [(at, partial(reduce, at[1])) for at in self.adapter.sites("pattern")]
        self.adapter.run(tokens[:, span], hooks + (copier.hooks() if copier else []), cache=kv_cache)
        if copier:
            repeated = geometry(AttentionWindow()).n_keys[..., self.statistics.index("induction")] > 0
            counted = (repeated | (not self.has_repeats))[..., None]
            for layer, logits in copier.logits().items():
                self._add("copying", layer, logits.mT[..., None], torch.zeros_like(counted), counted, group)

    def _reduce(
        self, layer: int, pattern: Float[Tensor, "batch head query key"], at: "_Geometry", group: Tensor
    ) -> None:
        masses = pattern.transpose(1, 2) @ at.masks  # All kinds in one pass.
        self._add(self.statistics[0], layer, masses, at.n_keys / at.n_visible, at.n_keys > 0, group)
        overlap = torch.stack([head.minimum(1 / at.n_visible).sum(-1) for head in pattern.unbind(1)], dim=-1)
        late = at.late.expand(*group.shape, 1)
        self._add("broad", layer, overlap[..., None], late, late, group)

        keys = at.query[:, None] - torch.arange(self.n_offsets, device=pattern.device)
        exists = ((keys >= 1) & (group >= 0)[..., None]).float()[:, None]
        diagonals = pattern.gather(-1, keys.clamp(min=0).expand(*pattern.shape[:2], -1, -1))
        diagonals = pad(diagonals, (0, 0, 0, 0, 0, self.adapter.n_heads - pattern.shape[1]))
        self.offset_sums[layer] += torch.cat([diagonals * exists, exists], dim=1).sum((0, 2))

    def _add(
        self,
        first: str,
        layer: int,
        values: Float[Tensor, "batch query head statistic"],
        even: Float[Tensor, "batch query statistic"],
        exists: Bool[Tensor, "batch query statistic"],
        group: Int[Tensor, "batch query"],
    ) -> None:
        """To the statistics from `first` on."""
        exists, values = (
            exists[:, :, None],
            pad(values, (0, 0, 0, self.adapter.n_heads - values.shape[2]), value=torch.nan),
        )
        columns = torch.cat([values, even[:, :, None].to(values), exists.to(values)], dim=2).where(exists, 0)
        sums = self.sums[layer].narrow(-1, self.statistics.index(first), values.shape[-1])
        sums.index_add_(0, group.flatten() % len(sums), columns.flatten(0, 1).to(sums))


class _Geometry:
    """For a chunk of queries, the keys of each mask that lie inside the window."""

    def __init__(
        self,
        masks: dict[str, Callable[[Grid], Tensor]],
        tokens: Int[Tensor, "batch pos"],
        span: slice,
        sight: AttentionWindow,
    ) -> None:
        key = torch.arange(span.stop, device=tokens.device)
        self.query = key[span]
        back = self.query[:, None] - key
        visible = sight.sees(self.query[:, None], key)
        self.n_visible = visible.sum(-1, keepdim=True)
        self.late = (self.query >= min(2 * LOCAL_KEYS, tokens.shape[1] // 2))[:, None]
        same = (tokens[:, span, None] == tokens[:, None, : span.stop]) & (back > 0)
        grid = Grid(key, back, same, self.late)
        inside = torch.stack([(mask(grid) & visible).expand(same.shape) for mask in masks.values()], dim=2).float()
        self.masks: Float[Tensor, "batch query key kind"] = inside.mT
        self.n_keys: Float[Tensor, "batch query kind"] = inside.sum(-1)
