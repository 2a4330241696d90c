"""One part of an experiment's examples: its two unpatched runs, and any number of patched ones."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Generic, TypeVar

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from circuits.probe.engine.intervention_hooks import InterventionHooks, first_site, overwritten_sites
from circuits.probe.engine.interventions import Intervention, Reading, RunContext
from circuits.probe.model.bridge import capabilities
from circuits.probe.model.bridge.adapter import Activations, Adapter, Site
from circuits.probe.model.pytorch.temporary_hooks import Hook
from circuits.probe.model.running import readout, shortcuts
from circuits.probe.model.running.readout import Readout
from circuits.probe.nodes import Head
from circuits.probe.tasks import positions
from circuits.probe.tasks.metrics import NO_METRIC, Metric
from circuits.probe.tasks.task import Task, read_mask

Array = TypeVar("Array")


@dataclass(frozen=True)
class WatchedAttention:
    """Heads whose attention, from the task's positions to `keys`, is measured beside the metric."""

    heads: tuple[Head, ...]
    keys: Int[Tensor, "example n"]


@dataclass(frozen=True)
class Measurement(Generic[Array]):
    """Of one run: the metric [example, ...], and the attention of each watched head [example, watched]."""

    values: Array
    attention: Array


def readings(adapter: Adapter, interventions: Iterable[Intervention], fast: bool) -> set[Reading]:
    """All that these interventions and their shortcuts take from the unpatched runs."""
    interventions = [one for one in interventions if any(one.edits())]
    interventions += filter(None, [one.prelude() for one in interventions])
    starts = {first_site([one]) for one in interventions} if fast else set()
    resuming = {("base", site) for first in starts for site in shortcuts.sites_needed_to_resume(adapter, first)}
    return resuming | {reading for one in interventions for reading in one.reads()}


def scene_of(adapter: Adapter, task: Task, records: Mapping[str, Activations]) -> RunContext:
    differs, matters = (task.clean != task.corrupt).cumsum(1) > 0, read_mask(task)
    if not capabilities.is_causal(adapter):
        differs, matters = differs.any().expand_as(differs), torch.ones_like(matters)
    return RunContext(adapter, records, differs, matters, positions.chosen(task), positions.columns(task))


class PairedRuns:
    def __init__(
        self,
        adapter: Adapter,
        task: Task,
        metric: Metric,
        base: str,
        reads: set[Reading],
        fast: bool,
        means: Mapping[str, Activations] | None = None,
        watch: WatchedAttention | None = None,
        score_source: bool = True,
    ) -> None:
        """`base` names the prompts that are patched, "clean" or "corrupt". The others are the source."""
        self.adapter, self.task, self.metric, self.fast = adapter, task, metric, fast
        self.watch = watch or WatchedAttention((), task.positions)
        self.tokens, source_tokens = (task.clean, task.corrupt)[:: 1 if base == "clean" else -1]
        self.context = scene_of(adapter, task, means or {})
        self.read = torch.zeros_like(self.context.differs).scatter(1, task.positions, True)

        same = not self.context.differs.any()
        sites = {run: {site for of, site in reads if of == run} for run in ("base", "source")}
        attention = torch.zeros(len(task), len(self.watch.heads), device=adapter.device)
        base_record, base_read = self._unpatched(
            self.tokens, sites["base"] | (sites["source"] if same else set()), metric, self._watching(attention)
        )
        source_record, source_read = base_record, base_read
        if not same:
            source_metric = metric if score_source else NO_METRIC
            source_record, source_read = self._unpatched(source_tokens, sites["source"], source_metric, [])
        self.context = replace(
            self.context, records={**self.context.records, "base": base_record, "source": source_record}
        )

        self.clean = (base_read if base == "clean" else source_read) if metric.against_clean else None
        self.base = Measurement(metric.score(base_read, task, self.clean), attention)
        self.source = metric.score(source_read, task, self.clean) if score_source else None

    def live(self, intervention: Intervention) -> Bool[Tensor, "example pos"]:
        """Causal attention: nothing changes before the first edited position, nor matters after the last one read."""
        changed = intervention.changes(self.context) & any(intervention.edits())
        return (changed.cumsum(1) > 0) & self.context.matters

    def patched(self, interventions: Sequence[Intervention]) -> list[Measurement[Tensor]]:
        copies, first = len(interventions), first_site(interventions)
        contexts = [replace(self.context, notes={}) for _ in interventions]
        batch, attention = InterventionHooks(interventions, contexts), self.base.attention.repeat(copies, 1)
        live, read = torch.stack([self.live(one) | self.read for one in interventions]), self.read.repeat(copies, 1)
        if preludes := {copy: prelude for copy, one in enumerate(interventions) if (prelude := one.prelude())}:
            self._preludes(list(preludes.values()), [contexts[copy] for copy in preludes], live[list(preludes)])
        watchers = self._watching(attention, batch)
        if self.fast:
            watchers = [(site, hook) for site, hook in watchers if not shortcuts.attention_is_unchanged(first, site[1])]
        plan = shortcuts.Plan(
            live.flatten(0, 1), read, first, self.context.records["base"], None, overwritten_sites(interventions)
        )
        with self._planned(plan), batch.hooks(self.fast) as hooks:
            wanted = self.metric.wants(self.task).repeated(copies)
            found = readout.read(
                self.adapter, self.tokens.repeat(copies, 1), hooks + watchers, wanted, self.fast, not self.fast
            )
        each = (slice(copy * len(self.task), (copy + 1) * len(self.task)) for copy in range(copies))
        return [
            Measurement(self.metric.score(found.rows(rows), self.task, self.clean), attention[rows]) for rows in each
        ]

    def _preludes(
        self, preludes: list[Intervention], contexts: list[RunContext], live: Bool[Tensor, "copy example pos"]
    ) -> None:
        copies, last = len(preludes), max(edit.site[1] for one in preludes for edit in one.edits())
        plan = shortcuts.Plan(
            live.flatten(0, 1), self.read.repeat(copies, 1), first_site(preludes), self.context.records["base"], last
        )
        with self._planned(plan), InterventionHooks(preludes, contexts).hooks(self.fast) as hooks:
            self.adapter.run(self.tokens.repeat(copies, 1), hooks, check_layers=not self.fast)

    def _unpatched(
        self, tokens: Int[Tensor, "example pos"], sites: set[Site], metric: Metric, hooks: list[tuple[Site, Hook]]
    ) -> tuple[Activations, Readout]:
        record, recorders = self.adapter.recording(sites)
        with self._planned(shortcuts.Plan(self.context.matters, self.read)):
            return record, readout.read(
                self.adapter, tokens, recorders + hooks, metric.wants(self.task), self.fast, not self.fast
            )

    def _planned(self, plan: shortcuts.Plan) -> AbstractContextManager[None]:
        return shortcuts.following_plan(self.adapter, plan) if self.fast else nullcontext()

    def _watching(
        self, attention: Float[Tensor, "batch watched"], batch: InterventionHooks | None = None
    ) -> list[tuple[Site, Hook]]:
        """Hooks that fill `attention`."""
        copies = len(attention) // len(self.task)
        queries, keys = self.task.positions.repeat(copies, 1), self.watch.keys.repeat(copies, 1)
        examples = torch.arange(len(attention), device=queries.device)[:, None]

        def note(layer: int, pattern: Float[Tensor, "batch head query key"]) -> None:
            if (seen := batch.watched(("pattern", layer), pattern) if batch else pattern) is not None:
                each = seen[examples, :, queries, keys].float().mean(1)
                for column, head in enumerate(self.watch.heads):
                    if head.layer == layer:
                        attention[:, column] = each[:, head.head]

        return [(("pattern", layer), partial(note, layer)) for layer in {head.layer for head in self.watch.heads}]
