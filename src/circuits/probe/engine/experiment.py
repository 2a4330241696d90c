"""The one mechanism under ablation, activation patching and path patching.

For each part of the examples that fits the memory budget: run the source prompts and the base prompts
once and record them, then run the base prompts again under each intervention. Interventions that start
at the same site share a batch, and `shortcuts` leaves out what cannot change or cannot matter.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import numpy as np
from jaxtyping import Float, Int
from torch import Tensor

from circuits import memory, progress
from circuits.errors import CircuitsError, require_choice
from circuits.probe.engine.intervention_hooks import first_site
from circuits.probe.engine.interventions import Intervention, Reading
from circuits.probe.engine.mean_activations import Means
from circuits.probe.engine.paired_runs import Measurement, PairedRuns, WatchedAttention, readings
from circuits.probe.engine.shortcut_check import shortcuts_allowed
from circuits.probe.model.bridge import capabilities
from circuits.probe.model.bridge.adapter import Adapter, Site
from circuits.probe.model.pytorch.finite import NotFinite
from circuits.probe.model.running import memory_estimates, readout
from circuits.probe.tasks import batching
from circuits.probe.tasks.metrics import Metric
from circuits.probe.tasks.multi_token_answers import Unfolding, unfolding
from circuits.probe.tasks.task import Task, require_fit

Name = TypeVar("Name", bound=Hashable)
BASES = {"denoise": "corrupt", "noise": "clean"}
# A CPU multiplies matrices at full speed from about this many rows. Larger batches only cost page faults.
_CPU_ROWS = 1600


@dataclass(frozen=True)
class Outcome(Generic[Name]):
    """All in the order of the task's examples. `outcome[name]` is the run under the intervention of that name."""

    base: Measurement[np.ndarray]
    source: Float[np.ndarray, "example ..."]
    patched: dict[Name, Measurement[np.ndarray]]

    def __getitem__(self, name: Name) -> Measurement[np.ndarray]:
        return self.patched[name]

    def effect(self, name: Name) -> Float[np.ndarray, "example ..."]:
        return self[name].values - self.base.values


@dataclass(frozen=True)
class Experiment:
    """`denoise` puts clean activations into the corrupt run, `noise` the reverse.

    Without `score_source`, the source prompts only lend their activations, and their metric is NaN.
    """

    adapter: Adapter
    task: Task
    metric: Metric
    direction: str
    memory_mb: int | None = None
    watch: WatchedAttention | None = None
    score_source: bool = True

    def __post_init__(self) -> None:
        require_choice("direction", self.direction, BASES)
        require_fit(self.task, self.adapter)

    def run(
        self, interventions: Mapping[Name, Intervention], description: str = "Patching", shortcuts: bool = True
    ) -> Outcome[Name]:
        if unfolded := self.unfolded():
            outcome, fold = unfolded[0].run(interventions, description, shortcuts), unfolded[1].fold
            nothing = np.zeros((len(self.task), 0))
            patched = {name: Measurement(fold(run.values), nothing) for name, run in outcome.patched.items()}
            return Outcome(Measurement(fold(outcome.base.values), nothing), fold(outcome.source), patched)
        for intervention in interventions.values():
            intervention.require_possible(self.adapter)
        if shortcuts and shortcuts_allowed(self.adapter):
            # The trial is short. A module that mixes distant positions shows only now, by the NaN that it reads.
            with suppress(NotFinite):
                return self._run(interventions, description, fast=True)
        return self._run(interventions, description, fast=False)

    def _logits_bytes(self, fast: bool) -> int:
        wanted, on_cpu = self.metric.wants(self.task), self.adapter.device.type == "cpu"
        few = not (wanted.normalised or wanted.top) or (
            on_cpu and fast and capabilities.logits_are_uncapped(self.adapter)
        )
        copies = (
            0
            if fast and few and readout.can_select_columns(self.adapter) and wanted.columns is not None
            else 2 + 3 * self.metric.against_clean
        )
        picked = 0 if wanted.columns is None else wanted.columns[0].numel() * self.adapter.d_model * 4
        return picked + copies * memory_estimates.logits_bytes(self.adapter, wanted.positions.shape[-1])

    @memory.retried_in_smaller_batches
    def _run(self, interventions: Mapping[Name, Intervention], description: str, fast: bool) -> Outcome[Name]:
        adapter, reads = self.adapter, readings(self.adapter, interventions.values(), fast)
        budget, logits, outcome = memory_estimates.budget(adapter, self.memory_mb), self._logits_bytes(fast), None

        def recorded(length: int) -> int:
            return sum(memory_estimates.site_bytes(adapter, site, length) for run, site in reads if run != "mean")

        def running(length: int) -> int:
            own = max((one.bytes(adapter, length) for one in interventions.values()), default=0)
            return memory_estimates.run_bytes(adapter, length) + logits + own

        parts = batching.parts(adapter, self.task, lambda length: recorded(length) + running(length), budget)
        means = self.means(reads)
        with progress.step(description, len(self.task) * (len(interventions) + 2)) as advance:
            for indices, task in parts:
                watch = self.watch and WatchedAttention(self.watch.heads, self.watch.keys[indices].to(adapter.device))
                part = PairedRuns(
                    adapter,
                    task,
                    self.metric,
                    BASES[self.direction],
                    reads,
                    fast,
                    means.records(task),
                    watch,
                    self.score_source,
                )
                outcome = outcome or _blank(interventions, len(self.task), part.base)
                self._fill(outcome.base, indices, part.base)
                if part.source is not None:
                    outcome.source[indices] = self._checked(part.source, indices)
                advance(2 * len(task))

                length = task.clean.shape[1]
                room = (budget // len(task) - recorded(length)) // running(length) if fast else 1
                for names, idle in _batches(part, interventions, room):
                    found = [part.base] * len(names) if idle else part.patched([interventions[name] for name in names])
                    for name, measured in zip(names, found, strict=True):
                        self._fill(outcome[name], indices, measured)
                    advance(len(names) * len(task))
                del part  # Before the next one's records are made.
        assert outcome is not None
        return outcome

    def means(self, reads: Iterable[Reading]) -> Means:
        source = "corrupt" if self.direction == "noise" else "clean"
        return Means(
            self.adapter, self.task, source, list(reads), memory_estimates.budget(self.adapter, self.memory_mb)
        )

    def unfolded(self) -> "tuple[Experiment, Unfolding] | None":
        """The same on one row for each answer's tail, if the task and the metric need that."""
        found = unfolding(self.task, self.metric)
        return None if found is None else (replace(self, task=found.task, metric=found.metric), found)

    def _fill(
        self, whole: Measurement[np.ndarray], indices: Int[np.ndarray, "index"], part: Measurement[Tensor]
    ) -> None:
        whole.values[indices] = self._checked(part.values, indices)
        whole.attention[indices] = part.attention.cpu().numpy()
        if np.isnan(whole.attention[indices]).any():
            raise NotFinite("the attention of a watched head is not finite")

    def _checked(self, values: Float[Tensor, "example ..."], indices: Int[np.ndarray, "index"]) -> np.ndarray:
        return checked(values, self.metric.name, [self.task.rows[index] for index in indices])


def checked(values: Float[Tensor, "example ..."], metric: str, rows: Sequence[int]) -> Float[np.ndarray, "example ..."]:
    array = values.detach().cpu().double().numpy()
    if len(bad := np.argwhere(~np.isfinite(array))):
        what = "not a number" if np.isnan(array[tuple(bad[0])]) else "infinite, as when the model bans an answer,"
        raise CircuitsError(f"the metric {metric} is {what} for row {rows[bad[0][0]]}")
    return array


def _batches(
    part: PairedRuns, interventions: Mapping[Name, Intervention], room: int
) -> Iterator[tuple[list[Name], bool]]:
    """Names to run together, or that are idle: they change nothing that this part reads."""
    groups: dict[Site | None, list[Name]] = defaultdict(list)
    rows = {name: int(part.live(one).sum()) for name, one in interventions.items()}
    for name, one in interventions.items():
        groups[first_site([one]) if rows[name] else None].append(name)
    for site, names in groups.items():
        most = room
        if part.adapter.device.type == "cpu":
            most = min(room, _CPU_ROWS // max(1, *(rows[name] for name in names)))
        most = memory.batch_size(min(most, len(names)) * len(part.task)) // len(part.task)
        for chosen in np.array_split(np.arange(len(names)), -(-len(names) // max(1, most))):
            yield [names[index] for index in chosen], site is None


def _blank(interventions: Mapping[Name, Intervention], examples: int, like: Measurement[Tensor]) -> Outcome[Name]:
    """Allocated once: small results kept between large activations would stop the heap from being reused."""
    shapes = [(len(interventions) + 2, examples, *one.shape[1:]) for one in (like.values, like.attention)]
    # Whoever asked will arrange them, and find their intervals, in a few more arrays of this size.
    memory.require_room(6 * 8 * sum(int(np.prod(shape)) for shape in shapes), f"the results for {examples:,} examples")
    base, source, *patched = map(Measurement, *(np.full(shape, np.nan) for shape in shapes))
    return Outcome(base, source.values, dict(zip(interventions, patched, strict=True)))
