"""The runs of one batch of a task: the two unpatched ones, and then any number of patched ones.

The *base* prompts are those that get patched, and the *source* prompts lend their activations. One of the two is the
task's clean prompts, and the other its corrupt ones. Both are run once, and what the interventions need is recorded.
With shortcuts, a patched run then takes from the base run's record whatever its intervention cannot have changed.

A *site* is a hook point's name and its layer, such as ("z", 3). A *reading* is a site and where its activation comes
from, such as ("source", site). A `Plan` says which layers and which (example, position) pairs, or "rows", to compute.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Generic, TypeVar

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from circuits.probe.engine.driver import Driver
from circuits.probe.engine.intervention_hooks import Observer, first_edited_site
from circuits.probe.engine.interventions import Intervention, Reading, RunContext
from circuits.probe.model.bridge import capabilities
from circuits.probe.model.bridge.adapter import Activations, Adapter, Site
from circuits.probe.model.running import shortcuts
from circuits.probe.model.running.readout import Readout
from circuits.probe.model.running.shortcuts import Rows
from circuits.probe.nodes import Head
from circuits.probe.tasks.metrics import NO_METRIC, Metric
from circuits.probe.tasks.positions import SelectedPositions
from circuits.probe.tasks.task import Prompts, Task

Array = TypeVar("Array")


@dataclass(frozen=True)
class WatchedAttention:
    """Heads whose attention is measured as well as the metric: from the positions that the task reads, to `keys`."""

    heads: tuple[Head, ...]
    keys: Int[Tensor, "example n"]  # One key position for each of the `n` positions that the task reads.


@dataclass(frozen=True)
class Measurement(Generic[Array]):
    """What was measured in one run."""

    values: Array  # The metric, [example, ...].
    attention: Array  # The mean attention of each watched head, [example, watched head].


def required_readings(driver: Driver, interventions: Iterable[Intervention]) -> set[Reading]:
    """Every activation that these interventions, and the driver's shortcuts for them, take from unpatched runs."""
    readings: set[Reading] = set()
    first_sites = set()
    for intervention in interventions:
        if not any(intervention.edits()):
            continue
        for run in filter(None, (intervention, intervention.preliminary())):
            readings.update(run.reads())
            first_sites.add(first_edited_site([run]))
    if driver.shortcuts:
        for first_site in first_sites:
            readings.update(("base", site) for site in shortcuts.sites_needed_to_resume(driver.adapter, first_site))
    return readings


def context_for_batch(
    adapter: Adapter, batch: Task, recorded: Mapping[str, Activations], selected: SelectedPositions | None
) -> RunContext:
    """What an intervention sees of a batch. Without `selected`, it acts at every position."""
    differs = (batch.clean != batch.corrupt).cumsum(1) > 0
    unpadded = batch.unpadded
    everywhere = torch.ones_like(unpadded)
    if not capabilities.is_causal(adapter):  # Any token may then affect any position.
        differs = differs.any().expand_as(differs)
        unpadded = everywhere
    if selected is None:
        return RunContext(adapter, recorded, differs, unpadded, selected=everywhere)
    return RunContext(adapter, recorded, differs, unpadded, selected.mask, selected.columns)


def read_positions(batch: Task) -> Bool[Tensor, "example pos"]:
    """The positions whose predictions the task reads."""
    return torch.zeros_like(batch.unpadded).scatter(1, batch.positions, True)


class PairedRuns:
    """Makes the two unpatched runs of a batch when it is constructed, and patched ones on request.

    Attributes:
        base: The measurement of the unpatched base run.
        source: The metric of the source run, or None without `score_source`.
        context: What interventions see, with the recorded activations of both runs.
    """

    def __init__(
        self,
        driver: Driver,
        batch: Task,
        metric: Metric,
        base_prompts: Prompts,
        readings: set[Reading],
        *,
        means: Mapping[str, Activations] | None = None,
        selected: SelectedPositions | None = None,
        watch: WatchedAttention | None = None,
        score_source: bool = True,
    ) -> None:
        self.driver = driver
        self.batch = batch
        self.metric = metric
        self._watch = watch or WatchedAttention((), batch.positions)
        self._base_tokens = batch.prompts(base_prompts)
        recorded = dict(means or {})
        self.context = context_for_batch(driver.adapter, batch, recorded, selected)
        self._is_read = read_positions(batch)

        base_sites = {site for origin, site in readings if origin == "base"}
        source_sites = {site for origin, site in readings if origin == "source"}
        attention = torch.zeros(len(batch), len(self._watch.heads), device=driver.adapter.device)
        observers = self._attention_observers(attention)
        if self.context.differs.any():
            source_tokens = batch.corrupt if base_prompts == "clean" else batch.clean
            source_metric = metric if score_source else NO_METRIC
            recorded["base"], base_logits = self._run_unpatched(self._base_tokens, base_sites, metric, observers)
            recorded["source"], source_logits = self._run_unpatched(
                source_tokens, source_sites, source_metric, observers=[]
            )
        else:  # The prompts are the same, so one run serves as both.
            sites = base_sites | source_sites
            recorded["base"], base_logits = self._run_unpatched(self._base_tokens, sites, metric, observers)
            recorded["source"], source_logits = recorded["base"], base_logits

        self._clean_logits = None
        if metric.needs_clean_run:
            self._clean_logits = base_logits if base_prompts == "clean" else source_logits
        self.base = Measurement(self._score(base_logits), attention)
        self.source = self._score(source_logits) if score_source else None

    def affected_positions(self, intervention: Intervention) -> Bool[Tensor, "example pos"]:
        """The positions that a patched run must compute again: from the first edited one to the last one read."""
        edited = intervention.edited_positions(self.context) & any(intervention.edits())
        return (edited.cumsum(1) > 0) & self.context.unpadded

    def patched(self, interventions: Sequence[Intervention]) -> list[Measurement[Tensor]]:
        """Runs the base prompts under each intervention. They share one forward pass, on a copy of the batch each."""
        n_copies = len(interventions)
        contexts = [replace(self.context, scratch={}) for _ in interventions]
        to_compute = [self.affected_positions(intervention) | self._is_read for intervention in interventions]
        self._run_preliminaries(interventions, contexts, to_compute)

        first_site = first_edited_site(interventions)
        attention = self.base.attention.repeat(n_copies, 1)
        observers = self._attention_observers(attention)
        if self.driver.shortcuts:  # Attention before the first edit is not computed, and keeps the base run's value.
            observers = [
                ((name, layer), observer)
                for (name, layer), observer in observers
                if not shortcuts.attention_is_unchanged(first_site, layer)
            ]
        plan = shortcuts.Plan(
            computed_rows=Rows(torch.cat(to_compute)),
            read_rows=Rows(self._is_read.repeat(n_copies, 1)),
            start=first_site,
            base=self.context.recorded["base"],
        )
        logits = self.driver.run(
            self._base_tokens,
            interventions=list(zip(interventions, contexts, strict=True)),
            observers=observers,
            logits=self.metric.request(self.batch),
            plan=plan,
        ).logits
        assert logits is not None

        measurements = []
        for copy in range(n_copies):
            rows = slice(copy * len(self.batch), (copy + 1) * len(self.batch))
            measurements.append(Measurement(self._score(logits.rows(rows)), attention[rows]))
        return measurements

    def _run_preliminaries(
        self,
        interventions: Sequence[Intervention],
        contexts: Sequence[RunContext],
        to_compute: Sequence[Bool[Tensor, "example pos"]],
    ) -> None:
        """Makes the first pass of those interventions that need two. It fills their contexts' scratch."""
        preliminaries = []
        their_contexts = []
        their_positions = []
        for intervention, context, positions in zip(interventions, contexts, to_compute, strict=True):
            preliminary = intervention.preliminary()
            if preliminary is not None:
                preliminaries.append(preliminary)
                their_contexts.append(context)
                their_positions.append(positions)
        if not preliminaries:
            return
        edited_sites = [edit.site for preliminary in preliminaries for edit in preliminary.edits()]
        plan = shortcuts.Plan(
            computed_rows=Rows(torch.cat(their_positions)),
            read_rows=Rows(self._is_read.repeat(len(preliminaries), 1)),
            start=first_edited_site(preliminaries),
            base=self.context.recorded["base"],
            last_layer=max(layer for _, layer in edited_sites),
        )
        with_contexts = list(zip(preliminaries, their_contexts, strict=True))
        self.driver.run(self._base_tokens, interventions=with_contexts, plan=plan)

    def _run_unpatched(
        self,
        tokens: Int[Tensor, "example pos"],
        sites: set[Site],
        metric: Metric,
        observers: list[tuple[Site, Observer]],
    ) -> tuple[Activations, Readout]:
        plan = shortcuts.Plan(computed_rows=Rows(self.context.unpadded), read_rows=Rows(self._is_read))
        run = self.driver.run(tokens, record=sites, observers=observers, logits=metric.request(self.batch), plan=plan)
        assert run.logits is not None
        return run.activations, run.logits

    def _score(self, logits: Readout) -> Float[Tensor, "example ..."]:
        return self.metric.score(logits, self.batch, self._clean_logits)

    def _attention_observers(self, attention: Float[Tensor, "row watched_head"]) -> list[tuple[Site, Observer]]:
        """Observers that fill `attention`, which has a row for each example in each copy of the batch."""
        n_copies = len(attention) // len(self.batch)
        queries = self.batch.positions.repeat(n_copies, 1)
        keys = self._watch.keys.repeat(n_copies, 1)
        rows = torch.arange(len(attention), device=queries.device)[:, None]

        def measure(layer: int, pattern: Float[Tensor, "row head query key"]) -> None:
            by_head = pattern[rows, :, queries, keys].float().mean(1)
            for column, head in enumerate(self._watch.heads):
                if head.layer == layer:
                    attention[:, column] = by_head[:, head.head]

        layers = {head.layer for head in self._watch.heads}
        return [(("pattern", layer), partial(measure, layer)) for layer in layers]
