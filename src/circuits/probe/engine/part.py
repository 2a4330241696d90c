"""One part of an experiment's examples: its two unpatched runs, and any number of patched ones."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Generic, TypeVar

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from circuits.probe.engine.batch import Batch, start, supplied
from circuits.probe.engine.interventions import Intervention, Reading, Scene
from circuits.probe.heads import Head
from circuits.probe.model import readout, shortcuts, trials
from circuits.probe.model.hooks import Hook
from circuits.probe.model.readout import Readout
from circuits.probe.model.wiring import Record, Site, Wiring
from circuits.probe.tasks import positions
from circuits.probe.tasks.metrics import NO_METRIC, Metric
from circuits.probe.tasks.task import Task, up_to_last

Array = TypeVar("Array")


@dataclass(frozen=True)
class Watch:
    """Heads whose attention, from the task's positions to `keys`, is measured beside the metric."""

    heads: tuple[Head, ...]
    keys: Int[Tensor, "example n"]


@dataclass(frozen=True)
class Measured(Generic[Array]):
    """Of one run: the metric [example, ...], and the attention of each watched head [example, watched]."""

    values: Array
    attention: Array


def readings(wiring: Wiring, interventions: Iterable[Intervention], fast: bool) -> set[Reading]:
    """All that these interventions and their shortcuts take from the unpatched runs."""
    interventions = [one for one in interventions if any(one.edits())]
    interventions += filter(None, [one.prelude() for one in interventions])
    starts = {start([one]) for one in interventions} if fast else set()
    resuming = {("base", site) for first in starts for site in shortcuts.recorded(wiring, first)}
    return resuming | {reading for one in interventions for reading in one.reads()}


def scene_of(wiring: Wiring, task: Task, records: Mapping[str, Record]) -> Scene:
    differs, matters = (task.clean != task.corrupt).cumsum(1) > 0, up_to_last(task)
    if not trials.causal(wiring):
        differs, matters = differs.any().expand_as(differs), torch.ones_like(matters)
    return Scene(wiring, records, differs, matters, positions.chosen(task), positions.columns(task))


class Part:
    def __init__(
        self,
        wiring: Wiring,
        task: Task,
        metric: Metric,
        base: str,
        reads: set[Reading],
        fast: bool,
        means: Mapping[str, Record] | None = None,
        watch: Watch | None = None,
        score_source: bool = True,
    ) -> None:
        """`base` names the prompts that are patched, "clean" or "corrupt". The others are the source."""
        self.wiring, self.task, self.metric, self.fast = wiring, task, metric, fast
        self.watch = watch or Watch((), task.positions)
        self.tokens, source_tokens = (task.clean, task.corrupt)[:: 1 if base == "clean" else -1]
        self.scene = scene_of(wiring, task, means or {})
        self.read = torch.zeros_like(self.scene.differs).scatter(1, task.positions, True)

        same = not self.scene.differs.any()
        sites = {run: {site for of, site in reads if of == run} for run in ("base", "source")}
        attention = torch.zeros(len(task), len(self.watch.heads), device=wiring.device)
        base_record, base_read = self._unpatched(
            self.tokens, sites["base"] | (sites["source"] if same else set()), metric, self._watching(attention)
        )
        source_record, source_read = base_record, base_read
        if not same:
            source_metric = metric if score_source else NO_METRIC
            source_record, source_read = self._unpatched(source_tokens, sites["source"], source_metric, [])
        self.scene = replace(self.scene, records={**self.scene.records, "base": base_record, "source": source_record})

        self.clean = (base_read if base == "clean" else source_read) if metric.against_clean else None
        self.base = Measured(metric.score(base_read, task, self.clean), attention)
        self.source = metric.score(source_read, task, self.clean) if score_source else None

    def live(self, intervention: Intervention) -> Bool[Tensor, "example pos"]:
        """Causal attention: nothing changes before the first edited position, nor matters after the last one read."""
        changed = intervention.changes(self.scene) & any(intervention.edits())
        return (changed.cumsum(1) > 0) & self.scene.matters

    def patched(self, interventions: Sequence[Intervention]) -> list[Measured[Tensor]]:
        copies, first = len(interventions), start(interventions)
        scenes = [replace(self.scene, notes={}) for _ in interventions]
        batch, attention = Batch(interventions, scenes), self.base.attention.repeat(copies, 1)
        live, read = torch.stack([self.live(one) | self.read for one in interventions]), self.read.repeat(copies, 1)
        if preludes := {copy: prelude for copy, one in enumerate(interventions) if (prelude := one.prelude())}:
            self._preludes(list(preludes.values()), [scenes[copy] for copy in preludes], live[list(preludes)])
        watchers = self._watching(attention, batch)
        if self.fast:
            watchers = [(site, hook) for site, hook in watchers if not shortcuts.attention_known(first, site[1])]
        plan = shortcuts.Plan(
            live.flatten(0, 1), read, first, self.scene.records["base"], None, supplied(interventions)
        )
        with self._planned(plan), batch.hooks(self.fast) as hooks:
            wanted = self.metric.wants(self.task).repeated(copies)
            found = readout.read(
                self.wiring, self.tokens.repeat(copies, 1), hooks + watchers, wanted, self.fast, not self.fast
            )
        each = (slice(copy * len(self.task), (copy + 1) * len(self.task)) for copy in range(copies))
        return [Measured(self.metric.score(found.rows(rows), self.task, self.clean), attention[rows]) for rows in each]

    def _preludes(
        self, preludes: list[Intervention], scenes: list[Scene], live: Bool[Tensor, "copy example pos"]
    ) -> None:
        copies, last = len(preludes), max(edit.site[1] for one in preludes for edit in one.edits())
        plan = shortcuts.Plan(
            live.flatten(0, 1), self.read.repeat(copies, 1), start(preludes), self.scene.records["base"], last
        )
        with self._planned(plan), Batch(preludes, scenes).hooks(self.fast) as hooks:
            self.wiring.run(self.tokens.repeat(copies, 1), hooks, whole=not self.fast)

    def _unpatched(
        self, tokens: Int[Tensor, "example pos"], sites: set[Site], metric: Metric, hooks: list[tuple[Site, Hook]]
    ) -> tuple[Record, Readout]:
        record, recorders = self.wiring.recording(sites)
        with self._planned(shortcuts.Plan(self.scene.matters, self.read)):
            return record, readout.read(
                self.wiring, tokens, recorders + hooks, metric.wants(self.task), self.fast, not self.fast
            )

    def _planned(self, plan: shortcuts.Plan) -> AbstractContextManager[None]:
        return shortcuts.planned(self.wiring, plan) if self.fast else nullcontext()

    def _watching(
        self, attention: Float[Tensor, "batch watched"], batch: Batch | None = None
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
