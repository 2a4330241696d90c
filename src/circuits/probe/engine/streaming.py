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

from circuits.probe.engine.batch import Batch, start
from circuits.probe.engine.interventions import Intervention, Scene, Together
from circuits.probe.engine.trial import shortcuts_allowed
from circuits.probe.model import footprint, readout, stream, trials
from circuits.probe.model.hooks import Hook
from circuits.probe.model.wiring import Record, Site, Wiring

Name = TypeVar("Name", bound=Hashable)
Hooks = Callable[[slice], Iterable[tuple[Site, Hook]]]  # For the chunk at these positions.
Stream = Float[Tensor, "batch pos d_model"]
_LOGITS_COPIES, _STREAM_COPIES = 3, 4


@dataclass(frozen=True)
class Streaming:
    """It takes the interventions that read nothing but `records`, which hold for all positions."""

    wiring: Wiring

    def batches(self, lengths: Int[np.ndarray, "sequence"]) -> list[Int[np.ndarray, "index"]]:
        """Sequences of like length. One is run even past the budget, but not past the memory that is free."""
        footprint.require_room(self.wiring, self._bytes(longest := int(lengths.max())), longest)
        trials.cover(self.wiring, longest)
        budget = footprint.budget(self.wiring)
        return list(stream.by_length(self.wiring, lengths, lambda length: budget // self._bytes(length)))

    def intact(self, tokens: Int[Tensor, "batch pos"], hooks: Hooks) -> Float[Tensor, "batch pos-1"]:
        """The loss of each token but the first."""
        return self._losses(tokens, self.final_stream(tokens, hooks))

    def patched(
        self, tokens: Int[Tensor, "batch pos"], interventions: Mapping[Name, Intervention], records: dict[str, Record]
    ) -> Iterator[tuple[Name, Float[Tensor, "batch pos-1"]]]:
        wiring, first = self.wiring, start(list(interventions.values()))[1]
        resumes = first > 0 and shortcuts_allowed(wiring)
        resumes = resumes and (not self._chunked(tokens.shape[1]) or _resumes_in_chunks(wiring))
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
        records: dict[str, Record] | None = None,
        first: int = 0,
        chunk: int | None = None,
    ) -> Stream:
        """The layers before `first` are skipped."""
        wiring, length, chunk, parts = self.wiring, tokens.shape[1], chunk or stream.CHUNK, []
        with ExitStack() as stack:
            for layer in range(first):
                stack.enter_context(wiring.skipped(layer, trials.block_returns(wiring)[layer]))
            for span, cache in stream.chunks(wiring, length, chunk if self._chunked(length, chunk) else length):
                everywhere = torch.ones_like(tokens[:, span], dtype=torch.bool, device=wiring.device)
                scene = Scene(wiring, records or {}, everywhere, everywhere, everywhere)
                with Batch([intervention or Together(())], [scene]).hooks(fast=False) as edits:
                    parts.append(wiring.final_stream(tokens[:, span], [*hooks(span), *edits], cache=cache))
                # A model reads its positions and masks off the length of the cache, which skipped layers leave empty.
                for layer in range(first) if cache is not None else ():
                    if wiring.layers[layer].heads:
                        cache.update(*[parts[-1][:, None, :, :1]] * 2, layer)
        return torch.cat(parts, 1)

    def _chunked(self, length: int, chunk: int | None = None) -> bool:
        """A caller's hook that collects a text's activations gets each window whole."""
        if length <= (chunk or stream.CHUNK):
            return False
        if self.wiring.has_unknown_hooks:
            self.wiring.slow_paths.add("Each window ran whole: the model carries hooks.")
            return False
        return stream.can_chunk(self.wiring, length)

    def _losses(self, tokens: Int[Tensor, "batch pos"], final: Stream) -> Float[Tensor, "batch pos-1"]:
        answers = tokens[:, 1:].to(self.wiring.device)
        return -readout.logprobs(self.wiring, final[:, :-1], answers, shortcuts_allowed(self.wiring))

    def _bytes(self, length: int) -> int:
        wiring, chunked = self.wiring, self._chunked(length)
        cache = sum(footprint.site_bytes(wiring, site, length) for site in wiring.everywhere("k", "v"))
        running = cache + footprint.run_bytes(wiring, length, stream.CHUNK) if chunked else 0
        reading = _LOGITS_COPIES * footprint.logits_bytes(wiring, min(length, readout.POSITIONS))
        streams = _STREAM_COPIES * length * wiring.d_model * max(4, wiring.dtype.itemsize)
        return streams + max(running or footprint.run_bytes(wiring, length), reading)


def _resumed(first: int, entering: Stream, span: slice) -> list[tuple[Site, Hook]]:
    return [(("resid", first), lambda _: entering[:, span].clone())]


@trials.remembered
@trials.false_if_the_model_raises
def _resumes_in_chunks(wiring: Wiring) -> bool:
    """From each of two layers on, in chunks, the stream must end as it does in one whole run."""
    tokens, firsts = trials.sample_tokens(wiring), {1, wiring.n_layers - 1}
    record, recorders = wiring.recording(("resid", first) for first in firsts)
    whole = wiring.final_stream(tokens, recorders)
    for first in firsts:
        entering = partial(_resumed, first, record["resid", first])
        if not trials.agree(wiring, whole, Streaming(wiring).final_stream(tokens, entering, first=first, chunk=3)):
            return False
    return True
