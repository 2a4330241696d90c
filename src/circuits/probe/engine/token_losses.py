"""The next-token loss at every position of long sequences, with and without interventions.

Two things keep this affordable on a long text:

- A sequence goes through the KV cache in chunks, and its logits are computed a few positions at a time. So memory is
  linear in its length.
- Of several interventions, only the first runs the layers that none of them touches. The others start from the
  residual stream that it recorded after those layers.

A *site* is a hook point's name and its layer, such as ("z", 3). An *observer* is a hook that only looks.
"""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from circuits.probe.engine.driver import Driver, Indices, Run, StartAt
from circuits.probe.engine.intervention_hooks import Observer, first_edited_site
from circuits.probe.engine.interventions import Intervention, RunContext
from circuits.probe.engine.shortcut_check import shortcuts_allowed
from circuits.probe.model.bridge import capabilities
from circuits.probe.model.bridge.adapter import Activations, Adapter, Site
from circuits.probe.model.running import kv_cache_chunks, memory_estimates, readout

Name = TypeVar("Name", bound=Hashable)
ChunkObservers = Callable[[slice], Sequence[tuple[Site, Observer]]]  # The observers for the chunk at these positions.
_LOGITS_COPIES = 3  # The logits, in float32, and their log-softmax.
_STREAM_COPIES = 4  # The final stream and the one to start from, each in chunks and joined.


@dataclass(frozen=True)
class TokenLosses:
    """Measures losses on one model. The loss at a position is that of predicting the token after it."""

    adapter: Adapter

    def batches(self, lengths: Int[np.ndarray, "sequence"]) -> list[Indices]:
        """The indices of each batch. Sequences that cannot fit in memory are refused."""
        batches = Driver(self.adapter).batches(lengths, self._bytes_for)
        # A user's hook may act only on late positions, so the short runs that test the model must then be this long.
        capabilities.prepare_checks_for_length(self.adapter, int(lengths.max()))
        return list(batches)

    def intact(self, tokens: Int[Tensor, "batch pos"], observers: ChunkObservers) -> Float[Tensor, "batch pos-1"]:
        """The losses of the model as it is."""
        return self._losses(tokens, self._run_in_chunks(tokens, observers=observers))

    def patched(
        self,
        tokens: Int[Tensor, "batch pos"],
        interventions: Mapping[Name, Intervention],
        recorded: Mapping[str, Activations],
    ) -> Iterator[tuple[Name, Float[Tensor, "batch pos-1"]]]:
        """Yields the losses under each intervention. They must act alike at all positions, and read only `recorded`."""
        site_name, first_layer = first_edited_site(list(interventions.values()))
        stream_site = ("resid", first_layer)
        shares_early_layers = site_name != "resid" and first_layer > 0 and self._can_start_late(tokens.shape[1])
        start = None
        for name, intervention in interventions.items():
            with_context = [(intervention, RunContext.for_any_input(self.adapter, recorded))]
            if shares_early_layers and start is None:
                run = self._run_in_chunks(tokens, interventions=with_context, record=[stream_site])
                start = StartAt(first_layer, run.activations[stream_site])
            else:
                run = self._run_in_chunks(tokens, interventions=with_context, start=start)
            yield name, self._losses(tokens, run)

    def _run_in_chunks(
        self,
        tokens: Int[Tensor, "batch pos"],
        *,
        interventions: Sequence[tuple[Intervention, RunContext]] = (),
        record: Collection[Site] = (),
        observers: ChunkObservers | None = None,
        start: StartAt | None = None,
        chunk_length: int | None = None,
    ) -> Run:
        """Runs each chunk, and joins their final streams and recorded activations."""
        driver = Driver(self.adapter)
        length = tokens.shape[1]
        if not self._is_chunked(length, chunk_length):
            chunk_length = length
        streams, activations = [], []
        for chunk in kv_cache_chunks.chunks(self.adapter, length, chunk_length):
            run = driver.run(
                tokens,
                interventions=interventions,
                record=record,
                observers=observers(chunk.positions) if observers else (),
                chunk=chunk,
                start=start,
            )
            assert run.final_stream is not None
            streams.append(run.final_stream)
            activations.append(run.activations)
        joined = {site: torch.cat([of_chunk[site] for of_chunk in activations], dim=1) for site in record}
        return Run(joined, final_stream=torch.cat(streams, dim=1))

    def _losses(self, tokens: Int[Tensor, "batch pos"], run: Run) -> Float[Tensor, "batch pos-1"]:
        assert run.final_stream is not None
        next_tokens = tokens[:, 1:].to(self.adapter.device)
        fast = shortcuts_allowed(self.adapter)
        return -readout.logprobs(self.adapter, run.final_stream[:, :-1], next_tokens, fast=fast)

    def _is_chunked(self, length: int, chunk_length: int | None = None) -> bool:
        if length <= (chunk_length or kv_cache_chunks.CHUNK_LENGTH):
            return False
        if self.adapter.has_unknown_hooks:  # A user's hook that collects a text's activations expects whole sequences.
            self.adapter.slow_paths.add("Each window ran whole: the model carries hooks.")  # For the provenance.
            return False
        return kv_cache_chunks.can_chunk(self.adapter, length)

    def _can_start_late(self, length: int) -> bool:
        """Whether a run can skip its first layers, and start from a recorded residual stream."""
        if not shortcuts_allowed(self.adapter):
            return False
        return not self._is_chunked(length) or _chunks_can_start_late(self.adapter)

    def _bytes_for(self, length: int) -> int:
        """One sequence's streams, and the larger of its run and its logits, which are not held together."""
        adapter = self.adapter
        if self._is_chunked(length):
            cache = memory_estimates.kv_cache_bytes(adapter, length)
            run = cache + memory_estimates.run_bytes(adapter, length, kv_cache_chunks.CHUNK_LENGTH)
        else:
            run = memory_estimates.run_bytes(adapter, length)
        logits = _LOGITS_COPIES * memory_estimates.logits_bytes(adapter, min(length, readout.POSITIONS_AT_ONCE))
        streams = _STREAM_COPIES * length * adapter.d_model * memory_estimates.bytes_per_number(adapter)
        return streams + max(run, logits)


@capabilities.once_per_model
@capabilities.false_if_the_model_raises
def _chunks_can_start_late(adapter: Adapter) -> bool:
    """Whether chunks that start at the second or the last layer end in the stream that one whole run gives."""
    tokens = capabilities.sample_tokens(adapter)
    layers = {1, adapter.n_layers - 1}
    whole = Driver(adapter).run(tokens, record=[("resid", layer) for layer in layers])
    for layer in layers:
        start = StartAt(layer, whole.activations["resid", layer])
        chunked = TokenLosses(adapter)._run_in_chunks(tokens, start=start, chunk_length=3)
        assert whole.final_stream is not None and chunked.final_stream is not None
        if not capabilities.outputs_agree(adapter, whole.final_stream, chunked.final_stream):
            return False
    return True
