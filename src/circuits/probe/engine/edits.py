"""Interventions as hooks. A batch holds one copy of the examples for each intervention, in order."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from circuits.probe.engine.interventions import Intervention, Patch, Path
from circuits.probe.heads import Head
from circuits.probe.model.wiring import HEAD_SITES, Hook, Record, Site, Wiring


class Edits:
    def __init__(
        self,
        wiring: Wiring,
        batch: Sequence[Intervention],
        differs: Bool[Tensor, "example pos"],
        base: Record,
        source: Record,
        means: Record,
    ) -> None:
        self.wiring, self.differs, self.base, self.source, self.means = wiring, differs, base, source, means
        self.patches: dict[Site, list[tuple[slice, Patch]]] = defaultdict(list)
        self.paths: dict[int, list[tuple[slice, Path]]] = defaultdict(list)
        for copy, intervention in enumerate(batch):
            rows = slice(copy * len(differs), (copy + 1) * len(differs))
            if isinstance(intervention, Patch):
                for site in intervention.sites:
                    self.patches[site].append((rows, intervention))
            else:
                for layer in {head.layer for head in intervention.reached}:
                    self.paths[layer].append((rows, intervention))
        self.changes: dict[tuple[Path, int], Tensor] = {}
        self.resid: Tensor | None = None
        self.rehearsing = False
        self.rehearsed: dict[str, Tensor] = {}

    def hooks(self) -> list[tuple[Site, Hook]]:
        hooks: list[tuple[Site, Hook]] = [(site, partial(self._patch, site)) for site in self.patches]
        for layer, paths in self.paths.items():
            hooks.append((("resid", layer), partial(setattr, self, "resid")))
            hooks += [((site, layer), partial(self._feed, site, layer)) for site in {path.into for _, path in paths}]
            hooks.append((("z", layer), partial(self._receive, "z", layer)))
        return hooks

    def _patch(self, site: Site, value: Tensor) -> Tensor:
        value = value.clone()
        axis = 2 if site[0] in HEAD_SITES else 1
        for rows, patch in self.patches[site]:
            indices = [index for layer, index in patch.cells if layer == site[1] and index < value.shape[axis]]
            cells: Any = (*[slice(None)] * axis, indices)
            if patch.fill == "zero":
                value[rows][cells] = 0
            else:
                value[rows][cells] = (self.means if patch.fill == "mean" else self.source)[site][cells]
        return value

    # A path is patched by running the receivers' attention twice. The rehearsal gives *every* head the changed
    # input, and the real pass takes only the receivers' results from it. Writing to one head's key instead
    # would reach its whole group, and through a norm over all heads (OLMo 2) every other head too.

    @contextmanager
    def rehearsals(self) -> Iterator[None]:
        def rehearse(attention: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            self.rehearsing = True
            attention.forward(*args, **kwargs)
            self.rehearsing = False

        with ExitStack() as stack:
            for layer in self.paths:
                stack.enter_context(
                    self.wiring.blocks[layer].attn.register_forward_pre_hook(rehearse, with_kwargs=True)
                )
            yield

    def _feed(self, site: str, layer: int, value: Tensor) -> Tensor | None:
        if not self.rehearsing:
            return None
        assert self.resid is not None
        value = value.clone()
        for rows, path in self.paths[layer]:
            if path.into == site:
                change = sum(self._change(path, earlier) for _, earlier in sorted(path.sites) if earlier < layer)
                changed = self.wiring.project(site, layer, self.resid[rows] + change).view(value[rows].shape)
                # Before the prompts differ nothing changes, and the shortcuts keep no stream to project.
                value[rows] = changed.where(self.differs[..., None, None], value[rows])
        return value

    def _change(self, path: Path, layer: int) -> Float[Tensor, "example pos d_model"]:
        """How a layer's write changes when its senders give their source outputs. Exact under a post-norm too."""
        if (path, layer) not in self.changes:
            heads = [head.head for head in path.senders if head.layer == layer]
            z = self.base["z", layer].clone()
            z[:, :, heads] = self.source["z", layer][:, :, heads]
            self.changes[path, layer] = self.wiring.write(layer, z) - self.wiring.write(layer, self.base["z", layer])
        return self.changes[path, layer]

    def _receive(self, what: str, layer: int, value: Float[Tensor, "batch pos head ..."]) -> Tensor:
        if self.rehearsing:
            self.rehearsed[what] = value
            return value
        value = value.clone()
        for rows, path in self.paths.get(layer, ()):
            heads = [head.head for head in path.receivers if head.layer == layer]
            value[rows][:, :, heads] = self.rehearsed[what][rows][:, :, heads]
        return value

    def watching(
        self, heads: Sequence[Head], queries: Int[Tensor, "batch n"], keys: Int[Tensor, "batch n"], after: int
    ) -> tuple[dict[Head, Float[Tensor, "batch"]], list[tuple[Site, Hook]]]:
        """Hooks that note the mean attention from `queries` to `keys` of those heads that lie past layer `after`."""
        seen: dict[Head, Tensor] = {}
        examples = torch.arange(len(queries), device=queries.device)[:, None]

        def note(layer: int, pattern: Float[Tensor, "batch head query key"]) -> None:
            attention = self._receive("pattern", layer, pattern[examples, :, queries, keys]).float().mean(1)
            seen.update({head: attention[:, head.head] for head in heads if head.layer == layer})

        layers = {head.layer for head in heads if head.layer > after}
        return seen, [(("pattern", layer), partial(note, layer)) for layer in layers]
