"""Interventions on sequences that are too long, and too many, to be a task.

A run goes through the KV cache in chunks, so its memory is linear in its length. Only the first intervention runs the
layers that none of them touches, and the others start from its stream.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from circuits.probe.engine.intervention_hooks import InterventionHooks, first_site
from circuits.probe.engine.interventions import Combined, Intervention, RunContext
from circuits.probe.engine.shortcut_check import shortcuts_allowed
from circuits.probe.model.bridge import capabilities
from circuits.probe.model.bridge.adapter import Activations, Adapter, Site
from circuits.probe.model.pytorch.temporary_hooks import Hook
from circuits.probe.model.running import kv_cache_chunks, memory_estimates, readout
from circuits.probe.model.running.batching import by_length

Name = TypeVar("Name", bound=Hashable)
Hooks = Callable[[slice], Iterable[tuple[Site, Hook]]]  # For the chunk at these positions.
Stream = Float[Tensor, "batch pos d_model"]
_LOGITS_COPIES, _STREAM_COPIES = 3, 4


@dataclass(frozen=True)
class Streaming:
    """It takes the interventions that read nothing but `records`, which hold for all positions."""

    adapter: Adapter

    def batches(self, lengths: Int[np.ndarray, "sequence"]) -> list[Int[np.ndarray, "index"]]:
        """Sequences of like length. One is run even past the budget, but not past the memory that is free."""
        memory_estimates.require_room(self.adapter, self._bytes(longest := int(lengths.max())), longest)
        capabilities.extend_to_length(self.adapter, longest)
        budget = memory_estimates.budget(self.adapter)
        return list(by_length(self.adapter, lengths, lambda length: budget // self._bytes(length)))

    def intact(self, tokens: Int[Tensor, "batch pos"], hooks: Hooks) -> Float[Tensor, "batch pos-1"]:
        """The loss of each token but the first."""
        return self._losses(tokens, self.final_stream(tokens, hooks))

    def patched(
        self,
        tokens: Int[Tensor, "batch pos"],
        interventions: Mapping[Name, Intervention],
        records: dict[str, Activations],
    ) -> Iterator[tuple[Name, Float[Tensor, "batch pos-1"]]]:
        adapter, first = self.adapter, first_site(list(interventions.values()))[1]
        resumes = first > 0 and shortcuts_allowed(adapter)
        resumes = resumes and (not self._chunked(tokens.shape[1]) or _resumes_in_chunks(adapter))
        kept: list[Tensor] = []

        def keeping(_span: slice) -> list[tuple[Site, Hook]]:
            return [(("resid", first), lambda value: kept.append(value.clone()))] * resumes

        for name, one in interventions.items():
            if kept:
                final = self.final_stream(tokens, partial(_resumed, first, torch.cat(kept, 1)), one, records, first)
            else:
                final = self.final_stream(tokens, keeping, one, records)
            yield name, self._losses(tokens, final)

    def final_stream(
        self,
        tokens: Int[Tensor, "batch pos"],
        hooks: Hooks,
        intervention: Intervention | None = None,
        records: dict[str, Activations] | None = None,
        first: int = 0,
        chunk: int | None = None,
    ) -> Stream:
        """The layers before `first` are skipped."""
        adapter, length, chunk, parts = self.adapter, tokens.shape[1], chunk or kv_cache_chunks.CHUNK, []
        with ExitStack() as stack:
            for layer in range(first):
                stack.enter_context(adapter.skipping_block(layer, capabilities.block_output_lengths(adapter)[layer]))
            for span, cache in kv_cache_chunks.chunks(
                adapter, length, chunk if self._chunked(length, chunk) else length
            ):
                everywhere = torch.ones_like(tokens[:, span], dtype=torch.bool, device=adapter.device)
                context = RunContext(adapter, records or {}, everywhere, everywhere, everywhere)
                with InterventionHooks([intervention or Combined(())], [context]).hooks(fast=False) as edits:
                    parts.append(adapter.final_stream(tokens[:, span], [*hooks(span), *edits], cache=cache))
                # A model reads its positions and masks off the length of the cache, which skipped layers leave empty.
                for layer in range(first) if cache is not None else ():
                    if adapter.layers[layer].heads:
                        cache.update(*[parts[-1][:, None, :, :1]] * 2, layer)
        return torch.cat(parts, 1)

    def _chunked(self, length: int, chunk: int | None = None) -> bool:
        """A caller's hook that collects a text's activations gets each window whole."""
        if length <= (chunk or kv_cache_chunks.CHUNK):
            return False
        if self.adapter.has_unknown_hooks:
            self.adapter.slow_paths.add("Each window ran whole: the model carries hooks.")
            return False
        return kv_cache_chunks.can_chunk(self.adapter, length)

    def _losses(self, tokens: Int[Tensor, "batch pos"], final: Stream) -> Float[Tensor, "batch pos-1"]:
        answers = tokens[:, 1:].to(self.adapter.device)
        return -readout.logprobs(self.adapter, final[:, :-1], answers, shortcuts_allowed(self.adapter))

    def _bytes(self, length: int) -> int:
        adapter, chunked = self.adapter, self._chunked(length)
        cache = sum(memory_estimates.site_bytes(adapter, site, length) for site in adapter.sites("k", "v"))
        running = cache + memory_estimates.run_bytes(adapter, length, kv_cache_chunks.CHUNK) if chunked else 0
        reading = _LOGITS_COPIES * memory_estimates.logits_bytes(adapter, min(length, readout.POSITIONS))
        streams = _STREAM_COPIES * length * adapter.d_model * max(4, adapter.dtype.itemsize)
        return streams + max(running or memory_estimates.run_bytes(adapter, length), reading)


def _resumed(first: int, entering: Stream, span: slice) -> list[tuple[Site, Hook]]:
    return [(("resid", first), lambda _: entering[:, span].clone())]


@capabilities.once_per_model
@capabilities.false_if_the_model_raises
def _resumes_in_chunks(adapter: Adapter) -> bool:
    """From each of two layers on, in chunks, the stream must end as it does in one whole run."""
    tokens, firsts = capabilities.sample_tokens(adapter), {1, adapter.n_layers - 1}
    record, recorders = adapter.recording(("resid", first) for first in firsts)
    whole = adapter.final_stream(tokens, recorders)
    for first in firsts:
        entering = partial(_resumed, first, record["resid", first])
        if not capabilities.outputs_agree(
            adapter, whole, Streaming(adapter).final_stream(tokens, entering, first=first, chunk=3)
        ):
            return False
    return True
