"""The one way in which analyses run a model: its own forward pass, with some activations replaced or recorded.

The driver does three things for every analysis.

1. It splits sequences into batches that keep to the memory budget, and refuses what cannot fit at all.
2. It runs a batch, with interventions that replace activations, and returns the activations and logits asked for.
3. It may take *shortcuts*: leave out layers and positions that an intervention cannot change or a metric does not
   read. If a model turns out not to allow them, it falls back to whole passes.

A *site* is a hook point's name and its layer, such as ("z", 3).
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import numpy as np
from jaxtyping import Float, Int
from torch import Tensor

from circuits.probe.engine.intervention_hooks import InterventionHooks, Observer
from circuits.probe.engine.interventions import Intervention, RunContext
from circuits.probe.model.bridge import capabilities
from circuits.probe.model.bridge.adapter import Activations, Adapter, Site
from circuits.probe.model.pytorch.finite import NotFinite
from circuits.probe.model.pytorch.temporary_hooks import Hook
from circuits.probe.model.running import batching, kv_cache_chunks, memory_estimates, readout
from circuits.probe.model.running.kv_cache_chunks import Chunk
from circuits.probe.model.running.readout import LogitRequest, Readout
from circuits.probe.model.running.shortcuts import Plan, following_plan
from circuits.probe.tasks.task import Prompts, Task

T = TypeVar("T")
Indices = Int[np.ndarray, "index"]
BytesForLength = Callable[[int], int]  # The memory that one sequence of a given length takes.
_WHOLE_SEQUENCE = Chunk(slice(None))


@dataclass(frozen=True)
class Run:
    """What one forward pass gave: the recorded activations, and either the requested logits or the final stream."""

    activations: Activations
    logits: Readout | None = None
    final_stream: Float[Tensor, "batch pos d_model"] | None = None  # The unembedding's input.


@dataclass(frozen=True)
class StartAt:
    """Starts a pass at this layer, from the residual stream that entered it in an earlier pass."""

    layer: int
    stream: Float[Tensor, "batch pos d_model"]


@dataclass(frozen=True)
class Driver:
    """Batches and runs sequences on one model.

    Attributes:
        adapter: The model, behind one interface to its layers and hook points.
        memory_mb: The user's bound on the activations held at once, or None for the device's default.
        shortcuts: Whether to take shortcuts. `shortcut_check.shortcuts_allowed` says if they are exact on the model.
        budget_share: The part of the budget that batches may use, if the caller needs the rest.
    """

    adapter: Adapter
    memory_mb: int | None = None
    shortcuts: bool = False
    budget_share: float = 1.0

    def budget(self) -> int:
        """The bytes that one batch may take, given the memory that is free now."""
        return int(self.budget_share * memory_estimates.budget(self.adapter, self.memory_mb))

    # Batches

    def batches(
        self, lengths: Int[np.ndarray, "sequence"], bytes_for: BytesForLength, rng: np.random.Generator | None = None
    ) -> Iterator[Indices]:
        """The indices of each batch of sequences of similar length.

        A single sequence is run even if it is past the budget. If it is past the free memory, this call refuses it.
        With `rng`, the sequences come in a random order, which is the same under any budget.
        """
        return batching.within_budget(self.adapter, lengths, bytes_for, self.budget(), rng)

    def lengths_to_run(self, task: Task) -> Int[np.ndarray, "example"]:
        """How many tokens of each example must be run: usually those up to the last position that is read."""
        if task.padding != "unknown" or capabilities.is_causal(self.adapter):
            return task.lengths.numpy()
        # The tokens after that position may be text and not padding, and a user's hook may read them.
        return np.full(len(task), task.width)

    def task_batches(self, task: Task, bytes_for: BytesForLength) -> Iterator[tuple[Indices, Task]]:
        """Like `batches`, with each batch as a task on the model's device, cut to `lengths_to_run`."""
        lengths = self.lengths_to_run(task)
        return (
            (indices, task.subset(indices, int(lengths[indices].max()), self.adapter.device))
            for indices in self.batches(lengths, bytes_for)
        )

    def chunked_batches(
        self, lengths: Int[np.ndarray, "sequence"], extra_bytes: Callable[[int, int], int]
    ) -> Iterator[Indices]:
        """Like `batches`, for long sequences that will be run in chunks, through the KV cache.

        `extra_bytes` gives what the caller holds for one sequence, from its length and that of its longest chunk.
        """

        def bytes_for(length: int) -> int:
            n_queries = kv_cache_chunks.longest_chunk(self.adapter, length)
            cache = memory_estimates.kv_cache_bytes(self.adapter, length)
            return cache + memory_estimates.run_bytes(self.adapter, length, n_queries) + extra_bytes(length, n_queries)

        batches = batching.within_budget(self.adapter, lengths, bytes_for, self.budget())
        # Checking a user's hooks takes an unchunked pass, which undoes what chunks save. Only editing hooks need it.
        if capabilities.user_hooks_edit(self.adapter):
            capabilities.prepare_checks_for_length(self.adapter, int(lengths.max()))
        return batches

    # Runs

    def run(
        self,
        tokens: Int[Tensor, "batch pos"],
        *,
        interventions: Sequence[tuple[Intervention, RunContext]] = (),
        record: Collection[Site] = (),
        observers: Sequence[tuple[Site, Observer]] = (),
        logits: LogitRequest | None = None,
        plan: Plan | None = None,
        chunk: Chunk = _WHOLE_SEQUENCE,
        start: StartAt | None = None,
        stop: int | None = None,
    ) -> Run:
        """Makes one forward pass.

        Args:
            tokens: One batch.
            interventions: Each acts on its own copy of the batch. The copies are stacked in this order, in all that
                is returned and observed.
            record: The sites whose activations are returned, as they are after the interventions.
            observers: Functions that are shown an activation, so that they can reduce it without its being kept.
            logits: Which logits to compute. Without it none are, and the final residual stream is returned.
            plan: The layers and positions that must be computed. It counts only if this driver takes shortcuts.
            chunk: The positions to run, if the sequences go through the KV cache in several passes.
            start: Skips the layers before this one.
            stop: Skips this layer and all later ones. Only what is recorded before it then has a meaning.
        """
        adapter = self.adapter
        n_copies = max(1, len(interventions))
        tokens = tokens[:, chunk.positions].repeat(n_copies, 1)
        follows_plan = self.shortcuts and plan is not None
        check_layers = not follows_plan  # That check looks for NaN, with which a plan fills what it leaves out.
        activations, recorders = adapter.recording(record)
        intervention_hooks = InterventionHooks(adapter, interventions)

        with ExitStack() as stack:
            hooks: list[tuple[Site, Hook]] = []
            if follows_plan and plan is not None:
                stack.enter_context(following_plan(adapter, plan))
            if start is not None:
                hooks.append(stack.enter_context(self._starting_at(start, chunk)))
            if stop is not None:
                stack.enter_context(self.skipping(range(stop, adapter.n_layers)))
            stack.enter_context(intervention_hooks.extra_passes(share_projections=follows_plan))
            hooks += intervention_hooks.hooks()
            hooks += intervention_hooks.observing_hooks([*recorders, *observers])

            if logits is None:
                stream = adapter.final_stream(tokens, hooks, check_layers=check_layers, cache=chunk.cache)
                return Run(activations, final_stream=stream)
            request = logits.repeated(n_copies)
            output = readout.read(
                adapter, tokens, hooks, request, fast=self.shortcuts, check_layers=check_layers, cache=chunk.cache
            )
            return Run(activations, logits=output)

    def record(
        self,
        task: Task,
        prompts: Prompts,
        sites: Collection[Site],
        *,
        keep: Callable[[Site, Tensor], Tensor] | None = None,
        extra_bytes: BytesForLength | None = None,
    ) -> Iterator[tuple[Indices, Task, Activations]]:
        """Runs a task's clean or corrupt prompts, and yields each batch with its activations at these sites.

        A batch's activations are freed when the next batch is asked for. With `keep`, only what that function copies
        out of an activation is recorded. `extra_bytes` is what the caller needs for an example of a given length while
        it works on a batch, and includes what `keep` returns.
        """
        adapter = self.adapter

        def bytes_for(length: int) -> int:
            recorded = 0 if keep else memory_estimates.activation_bytes(adapter, sites, length)
            return memory_estimates.run_bytes(adapter, length) + recorded + (extra_bytes(length) if extra_bytes else 0)

        for indices, batch in self.task_batches(task, bytes_for):
            tokens = batch.prompts(prompts)
            if keep is None:
                activations = self.run(tokens, record=sites).activations
            else:
                activations = {}
                self.run(tokens, observers=[(site, partial(_store, activations, keep, site)) for site in sites])
            yield indices, batch, activations
            activations.clear()

    def with_fallback(self, work: Callable[["Driver"], T]) -> T:
        """Calls `work` with this driver, and again with one that takes no shortcuts if those gave NaN.

        The check of the shortcuts uses a short input. A module that mixes distant positions shows only on a real one,
        when it reads a position that was left out.
        """
        if not self.shortcuts:
            return work(self)
        with suppress(NotFinite):
            return work(self)
        # `slow_paths` are notes for the result's provenance, on why a slower way was taken.
        self.adapter.slow_paths.add("Patched runs were whole passes: a module reads positions that shortcuts skip.")
        return work(replace(self, shortcuts=False))

    def edits_for_any_pass(
        self, intervention: Intervention, recorded: Mapping[str, Activations]
    ) -> dict[Site, Callable[[Tensor], Tensor]]:
        """An intervention as one function for each site, to leave in a model that the user runs.

        The intervention must act alike at every position. The functions take the model's own tensors, which may have
        any leading shape, and in which the heads lie side by side on the last axis.
        """
        context = RunContext.for_any_input(self.adapter, recorded)
        intervention_hooks = InterventionHooks(self.adapter, [(intervention, context)])

        def edit(site: Site, activation: Tensor) -> Tensor:
            name, layer = site
            layout = self.adapter.layers[layer].layouts[name]
            token_shape = (layout.n_heads, layout.width) if layout.n_heads else (layout.width,)
            changed = intervention_hooks.apply_edits(site, activation.reshape(1, -1, *token_shape))
            return activation if changed is None else changed.reshape(activation.shape)

        return {site: partial(edit, site) for site in intervention_hooks.edits_by_site}

    @contextmanager
    def skipping(self, layers: Iterable[int]) -> Iterator[None]:
        """Inside the block, these layers compute nothing and pass their input on."""
        output_lengths = capabilities.block_output_lengths(self.adapter)  # Of the tuple that each block returns.
        with ExitStack() as stack:
            for layer in layers:
                stack.enter_context(self.adapter.skipping_block(layer, output_lengths[layer]))
            yield

    @contextmanager
    def _starting_at(self, start: StartAt, chunk: Chunk) -> Iterator[tuple[Site, Hook]]:
        """Inside the block, the earlier layers are skipped. Yields the hook that hands the first layer its input."""
        stream = start.stream[:, chunk.positions]
        with self.skipping(range(start.layer)):
            yield ("resid", start.layer), lambda _: stream.clone()
        if chunk.cache is not None:
            # A model reads its positions and masks off the length of the cache, so skipped layers need entries too.
            placeholder = stream[:, None, :, :1]
            for layer in range(start.layer):
                if self.adapter.layers[layer].n_heads:
                    chunk.cache.update(placeholder, placeholder, layer)


def _store(activations: Activations, keep: Callable[[Site, Tensor], Tensor], site: Site, activation: Tensor) -> None:
    activations[site] = keep(site, activation)
