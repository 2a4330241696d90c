"""Attention patterns, reduced to sums as each layer runs, so that none is kept.

Each statistic is a number per head and query, counted only at the queries where it exists: over all
queries a perfect induction head would score under one half. Patterns are never renormalised.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import torch
from einops import einsum
from jaxtyping import Bool, Float, Int
from torch import Tensor

from circuits.probe.model import folding, stream
from circuits.probe.model.wiring import Hook, Site, Wiring, require_finite
from circuits.probe.stats import Interval, interval

LOCAL_KEYS = 5  # The query itself and the four tokens before it.
MAX_OFFSET = 64


@dataclass(frozen=True)
class Corpus:
    """Sequences to run. Queries of the same `group` are not independent; padding has group -1."""

    tokens: Int[Tensor, "example pos"]
    group: Int[Tensor, "example pos"]
    repeats_of: Int[Tensor, "example pos"]  # The tokens that say where to look: `tokens`, except for a null.


class Tally:
    def __init__(self, wiring: Wiring, corpus: Corpus) -> None:
        self.wiring, self.corpus = wiring, corpus
        layers, heads, groups = wiring.n_layers, wiring.n_heads, int(corpus.group.max()) + 1
        self.sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros(layers, heads, groups, dtype=torch.float64))
        self.counts: dict[str, Tensor] = defaultdict(lambda: torch.zeros(layers, 1, groups, dtype=torch.float64))
        self.n_offsets = min(MAX_OFFSET, max(2, corpus.tokens.shape[1] * 3 // 4))
        self.offset_sums = torch.zeros(layers, heads, self.n_offsets)
        self.offset_counts = torch.zeros(layers, 1, self.n_offsets)
        real = [row[kept >= 0][1:] for row, kept in zip(corpus.repeats_of, corpus.group, strict=True)]
        self.has_repeats = any(len(row.unique()) < len(row) for row in real)

    def mean(self, statistic: str) -> Interval:
        """(estimate, low, high), each [layer, head]; NaN where no query has the statistic."""
        counts = self.counts[statistic].numpy()
        return interval(self.sums[statistic].numpy(), counts, present=counts > 0)

    def by_offset(self) -> Float[np.ndarray, "layer head offset"]:
        return (self.offset_sums / self.offset_counts.clamp(min=1)).numpy()

    def run(self, advance: Callable[[float], None], copying: bool, chunk: int = stream.CHUNK) -> "Tally":
        for rows in stream.batches(*self.corpus.tokens.shape):
            length = int((self.corpus.group[rows] >= 0).sum(1).max())
            tokens, group, repeats_of = (
                part[rows, :length].to(self.wiring.device)
                for part in (self.corpus.tokens, self.corpus.group, self.corpus.repeats_of)
            )
            copier = _Copying(self.wiring, tokens) if copying else None
            for span, kv_cache in stream.chunks(self.wiring, length, chunk):
                self._run_chunk(tokens, repeats_of, group[:, span], span, kv_cache, copier)
                advance(int((group[:, span] >= 0).sum()))
        return self

    def _run_chunk(
        self,
        tokens: Int[Tensor, "batch pos"],
        repeats_of: Int[Tensor, "batch pos"],
        group: Int[Tensor, "batch query"],
        span: slice,
        kv_cache: object,
        copier: "_Copying | None",
    ) -> None:
        geometry = cache(partial(_Geometry, repeats_of, span))

        def reduce(layer: int, pattern: Float[Tensor, "batch head query key"]) -> None:
            require_finite(pattern, "pattern", layer)
            self._reduce(layer, pattern.float(), geometry(self.wiring.windows[layer]), group)

        hooks: list[tuple[Site, Hook]] = [
            (site, partial(reduce, site[1])) for site in self.wiring.everywhere("pattern")
        ]
        self.wiring.run(tokens[:, span], hooks + (copier.hooks() if copier else []), cache=kv_cache)
        if copier:
            counted = geometry(None).n_keys["induction"] > 0 if self.has_repeats else group >= 0
            for layer, logits in copier.logits().items():
                self._add("copying", layer, logits, counted, group)

    def _reduce(
        self, layer: int, pattern: Float[Tensor, "batch head query key"], at: "_Geometry", group: Tensor
    ) -> None:
        masses = pattern.transpose(1, 2) @ at.masks  # [batch, query, head, pattern], in one pass.
        for index, (name, keys) in enumerate(at.n_keys.items()):
            self._add(name, layer, masses[..., index].mT, keys > 0, group)
            self._add(f"{name}_uniform", layer, (keys / at.n_visible)[:, None], keys > 0, group)
        overlap = torch.stack([head.minimum(1 / at.n_visible[:, None]).sum(-1) for head in pattern.unbind(1)], dim=1)
        self._add("broad", layer, overlap, at.late.expand(group.shape), group)

        keys = at.query[:, None] - torch.arange(self.n_offsets, device=pattern.device)
        exists = ((keys >= 1) & (group >= 0)[..., None]).float()
        diagonals = pattern.gather(-1, keys.clamp(min=0).expand(*pattern.shape[:2], -1, -1))
        self.offset_sums[layer] += (diagonals * exists[:, None]).sum((0, 2)).cpu()
        self.offset_counts[layer] += exists.sum((0, 1)).cpu()

    def _add(
        self,
        statistic: str,
        layer: int,
        values: Float[Tensor, "batch #head query"],
        exists: Bool[Tensor, "batch query"],
        group: Int[Tensor, "batch query"],
    ) -> None:
        counted = exists & (group >= 0)
        index, kept = group[counted].cpu(), values.transpose(0, 1)[:, counted].cpu().double()
        self.sums[statistic][layer].index_add_(1, index, kept.expand(self.wiring.n_heads, -1))
        self.counts[statistic][layer].index_add_(1, index, torch.ones(1, len(index), dtype=torch.float64))


class _Geometry:
    """For a chunk of queries, the keys of each pattern that lie inside the window.

    Position 0 belongs to `sink` alone: a head at rest there has not found a previous or a duplicate token.
    """

    def __init__(self, tokens: Int[Tensor, "batch pos"], span: slice, window: int | None) -> None:
        key = torch.arange(span.stop, device=tokens.device)
        self.query = key[span]
        back = self.query[:, None] - key
        visible = (back >= 0) & (back < (window or span.stop))
        self.n_visible = visible.sum(-1)
        self.late = self.query >= min(2 * LOCAL_KEYS, tokens.shape[1] // 2)  # Earlier, every head is local.
        same = (tokens[:, span, None] == tokens[:, None, : span.stop]) & (back > 0)
        masks = {
            "previous_token": (back == 1) & (key > 0),
            "duplicate_token": same & (key > 0),
            "induction": same.roll(1, dims=-1),
            "sink": (key == 0) & (back > 0),
            "local": (back < LOCAL_KEYS) & (key > 0) & self.late[:, None],
        }
        inside = torch.stack([(mask & visible).expand(same.shape) for mask in masks.values()], dim=2).float()
        self.masks: Float[Tensor, "batch query key pattern"] = inside.mT
        self.n_keys = dict(zip(masks, inside.sum(-1).unbind(-1), strict=True))


class _Copying:
    """The logits that a head's output adds directly to the tokens it attends to, weighted by that attention."""

    def __init__(self, wiring: Wiring, tokens: Int[Tensor, "batch pos"]) -> None:
        self.wiring = wiring
        directions = folding.token_directions(wiring, tokens)
        directions[:, 0] = 0  # Resting on the first token is not attending to it.
        # Each token's direction as each head's z would have to point to raise it. Made on first use, once.
        self.wanted = cache(
            lambda layer: einsum(
                directions, folding.writer(wiring, layer), "batch key d, head d_head d -> batch head key d_head"
            )
        )
        self.halves: dict[int, Tensor] = {}
        self.unscaled: dict[int, Tensor] = {}

    def hooks(self) -> list[tuple[Site, Hook]]:
        def pattern(layer: int, value: Tensor) -> None:
            self._meet(layer, value.float() @ self.wanted(layer)[:, :, : value.shape[-1]])

        def z(layer: int, value: Tensor) -> None:
            scaled = value.float() / folding.post_scale(self.wiring, layer, value)[..., None, None]
            self._meet(layer, scaled.transpose(1, 2))

        def final(resid: Tensor) -> None:
            self.scale = folding.scale(self.wiring.norm("final"), resid)

        layers = range(self.wiring.n_layers)
        hooks: list[tuple[Site, Hook]] = [(("resid_post", layers[-1]), final)]
        hooks += [(("pattern", layer), partial(pattern, layer)) for layer in layers]
        return hooks + [(("z", layer), partial(z, layer)) for layer in layers]

    def _meet(self, layer: int, half: Float[Tensor, "batch head query d_head"]) -> None:
        """The two halves of the dot product arrive in either order, depending on the family."""
        if layer in self.halves:
            self.unscaled[layer] = (self.halves.pop(layer) * half).sum(-1)
        else:
            self.halves[layer] = half

    def logits(self) -> dict[int, Float[Tensor, "batch head query"]]:
        return {layer: value / self.scale[:, None] for layer, value in self.unscaled.items()}
