"""Measures a task's metric under many interventions, for ablation, activation patching and path patching alike.

The *base* prompts are those that get patched, and the *source* prompts lend their activations. For each batch of
examples that fits the memory budget:

1. Run the source prompts and the base prompts once, and record what the interventions need.
2. Run the base prompts again under each intervention. Interventions that start at the same hook point share a pass.

If answers are sets or have several tokens, the task is first *unfolded* into rows: a prompt followed by an answer
without its last token. The rows give a value for each answer, and those are *folded* back into each example's metric.
*Shortcuts* leave out of a pass the layers and positions that an intervention cannot change or the metric does not read.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import ceil, prod
from typing import Generic, TypeVar

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from circuits import memory, progress
from circuits.errors import CircuitsError, require_choice
from circuits.probe.engine.driver import Driver, Indices
from circuits.probe.engine.intervention_hooks import first_edited_site
from circuits.probe.engine.interventions import Intervention
from circuits.probe.engine.mean_activations import MeanActivations
from circuits.probe.engine.paired_runs import Measurement, PairedRuns, WatchedAttention, required_readings
from circuits.probe.engine.shortcut_check import shortcuts_allowed
from circuits.probe.model.bridge import capabilities
from circuits.probe.model.bridge.adapter import Adapter, Site
from circuits.probe.model.pytorch.finite import NotFinite
from circuits.probe.model.running import memory_estimates, readout
from circuits.probe.tasks.metrics import Metric
from circuits.probe.tasks.multi_token_answers import Unfolding, unfold
from circuits.probe.tasks.positions import SelectedPositions
from circuits.probe.tasks.task import Prompts, Task
from circuits.probe.tasks.validation import require_task_fits

Name = TypeVar("Name", bound=Hashable)
DIRECTIONS = ("denoise", "noise")
_CPU_TOKENS_PER_PASS = 1600  # A CPU multiplies at full speed from about so many. More only cost page faults.
_LOGITS_COPIES = 2  # The logits, and their log-softmax.
_LOGITS_COPIES_FOR_KL = 5  # Also the clean run's, their log-softmax, and the difference.
_BYTES_PER_RESULT = 48  # A float64, and a few more when the caller arranges the results and finds their intervals.


@dataclass(frozen=True)
class Outcome(Generic[Name]):
    """The measurements of an experiment, in the order of the task's examples. `outcome[name]` is a patched run's."""

    base: Measurement[np.ndarray]
    source: Float[np.ndarray, "example ..."]  # The metric of the source run.
    patched: dict[Name, Measurement[np.ndarray]]

    def __getitem__(self, name: Name) -> Measurement[np.ndarray]:
        return self.patched[name]

    def effect(self, name: Name) -> Float[np.ndarray, "example ..."]:
        """The metric under this intervention, minus that of the unpatched base run."""
        return self[name].values - self.base.values


@dataclass(frozen=True)
class Experiment:
    """A task on a model, ready to be run under interventions.

    Attributes:
        adapter: The model, behind one interface to its layers and hook points.
        direction: "denoise" puts clean activations into the corrupt run, and "noise" corrupt ones into the clean run.
        memory_mb: The user's bound on the activations held at once.
        watch: Heads whose attention is measured too.
        score_source: Without it, the source prompts only lend their activations, and their metric is NaN.
        selected: The positions at which interventions act; by default, all.
    """

    adapter: Adapter
    task: Task
    metric: Metric
    direction: str
    memory_mb: int | None = None
    watch: WatchedAttention | None = None
    score_source: bool = True
    selected: SelectedPositions | None = None

    def __post_init__(self) -> None:
        require_choice("direction", self.direction, DIRECTIONS)
        require_task_fits(self.task, self.adapter)

    @property
    def base_prompts(self) -> Prompts:
        return "clean" if self.direction == "noise" else "corrupt"

    @property
    def source_prompts(self) -> Prompts:
        return "corrupt" if self.direction == "noise" else "clean"

    def unpatched_values(self, outcome: Outcome[Name]) -> dict[Prompts, Float[np.ndarray, "example ..."]]:
        """The metric of the "clean" and of the "corrupt" run."""
        return {self.base_prompts: outcome.base.values, self.source_prompts: outcome.source}

    def on_examples(self, indices: Int[Tensor | np.ndarray, "index"], task: Task) -> "Experiment":
        """A copy that runs on another task, whose rows stand for the examples at `indices`. It watches no head."""
        return replace(self, task=task, watch=None, selected=self.selected_in(indices, task))

    def selected_in(self, indices: Int[Tensor | np.ndarray, "index"], batch: Task) -> SelectedPositions | None:
        return None if self.selected is None else self.selected.subset(indices, batch)

    def unfolded(self) -> "tuple[Experiment, Unfolding] | None":
        """If answers are sets or have several tokens: an experiment on the rows, and how to fold them. Else None."""
        unfolding = unfold(self.task, self.metric)
        if unfolding is None:
            return None
        experiment = self.on_examples(unfolding.rows.example, unfolding.task)
        return replace(experiment, metric=unfolding.answer_metric), unfolding

    def run(
        self, interventions: Mapping[Name, Intervention], description: str = "Patching", shortcuts: bool = True
    ) -> Outcome[Name]:
        """Runs each intervention by itself. `description` labels the progress bar."""
        unfolded = self.unfolded()
        if unfolded is not None:
            experiment, unfolding = unfolded
            return _folded(experiment.run(interventions, description, shortcuts), unfolding)
        for intervention in interventions.values():
            intervention.require_possible(self.adapter)
        driver = Driver(self.adapter, self.memory_mb, shortcuts and shortcuts_allowed(self.adapter))
        return driver.with_fallback(partial(self._run_batches, interventions, description))

    @memory.retried_in_smaller_batches
    def _run_batches(
        self, interventions: Mapping[Name, Intervention], description: str, driver: Driver
    ) -> Outcome[Name]:
        adapter = self.adapter
        readings = required_readings(driver, interventions.values())  # Each is (which run or mean, hook point).
        recorded_sites = [site for origin, site in readings if origin != "mean"]  # One mean serves all examples.
        logits_bytes = self._logits_bytes(driver)

        def record_bytes(length: int) -> int:
            return memory_estimates.activation_bytes(adapter, recorded_sites, length)

        def pass_bytes(length: int) -> int:
            scratch = [intervention.scratch_bytes(adapter, length) for intervention in interventions.values()]
            return memory_estimates.run_bytes(adapter, length) + logits_bytes + max(scratch, default=0)

        budget = driver.budget()
        batches = driver.task_batches(self.task, lambda length: record_bytes(length) + pass_bytes(length))
        means = MeanActivations(driver, self.task, self.source_prompts, readings)
        outcome: Outcome[Name] | None = None
        with progress.step(description, len(self.task) * (len(interventions) + 2)) as advance:  # 2 unpatched runs.
            for indices, batch in batches:
                runs = PairedRuns(
                    driver,
                    batch,
                    self.metric,
                    self.base_prompts,
                    readings,
                    means=means.for_batch(batch),
                    selected=self.selected_in(indices, batch),
                    watch=self._watched_in(indices),
                    score_source=self.score_source,
                )
                if outcome is None:
                    outcome = _empty_outcome(interventions, len(self.task), like=runs.base)
                self._store(outcome.base, indices, batch, runs.base)
                if runs.source is not None:
                    outcome.source[indices] = finite_values(runs.source, self.metric.name, batch.rows)
                advance(2 * len(batch))

                max_copies = 1
                if driver.shortcuts:
                    max_copies = (budget // len(batch) - record_bytes(batch.width)) // pass_bytes(batch.width)
                for name, measurement in _patched_runs(runs, interventions, max_copies):
                    self._store(outcome[name], indices, batch, measurement)
                    advance(len(batch))
                del runs  # Frees this batch's activations before the next one's are recorded.
        assert outcome is not None
        return outcome

    def _watched_in(self, indices: Indices) -> WatchedAttention | None:
        if self.watch is None:
            return None
        return WatchedAttention(self.watch.heads, self.watch.keys[indices].to(self.adapter.device))

    def _store(
        self, whole_task: Measurement[np.ndarray], indices: Indices, batch: Task, measurement: Measurement[Tensor]
    ) -> None:
        whole_task.values[indices] = finite_values(measurement.values, self.metric.name, batch.rows)
        whole_task.attention[indices] = measurement.attention.cpu().numpy()
        if np.isnan(whole_task.attention[indices]).any():
            raise NotFinite("the attention of a watched head is not finite")

    def _logits_bytes(self, driver: Driver) -> int:
        """The memory that reading the metric takes for one example."""
        adapter = self.adapter
        request = self.metric.request(self.task)
        copies = _LOGITS_COPIES_FOR_KL if self.metric.needs_clean_run else _LOGITS_COPIES
        all_logits = copies * memory_estimates.logits_bytes(adapter, request.positions.shape[-1])
        if request.token_ids is None:
            return all_logits
        # Only some tokens' logits are asked for, which may take just their rows of the unembedding, in float32.
        unembedding_rows = 4 * request.token_ids[0].numel() * adapter.d_model
        if driver.shortcuts and readout.can_select_columns(adapter):
            needs_whole_vocabulary = request.normalised or request.top
            # On a CPU, the softmax is then taken over one slice of the vocabulary at a time.
            if not needs_whole_vocabulary or (
                adapter.device.type == "cpu" and capabilities.logits_are_uncapped(adapter)
            ):
                return unembedding_rows
        return unembedding_rows + all_logits


def finite_values(
    values: Float[Tensor, "example ..."], metric_name: str, rows: Sequence[int]
) -> Float[np.ndarray, "example ..."]:
    """A batch's metric as float64 on the host. If a value is not finite, the error gives its number in `rows`."""
    array = values.detach().cpu().double().numpy()
    not_finite = np.argwhere(~np.isfinite(array))
    if len(not_finite):
        first = tuple(not_finite[0])
        problem = "not a number" if np.isnan(array[first]) else "infinite, as when the model bans an answer,"
        raise CircuitsError(f"the metric {metric_name} is {problem} for row {rows[first[0]]}")
    return array


def _patched_runs(
    runs: PairedRuns, interventions: Mapping[Name, Intervention], max_copies: int
) -> Iterator[tuple[Name, Measurement[Tensor]]]:
    """Yields the measurement under each intervention. Up to `max_copies` of them share a forward pass."""
    n_affected = {name: int(runs.affected_positions(interventions[name]).sum()) for name in interventions}
    names_by_first_site: dict[Site, list[Name]] = defaultdict(list)
    for name, intervention in interventions.items():
        if n_affected[name]:
            names_by_first_site[first_edited_site([intervention])].append(name)
        else:  # It changes nothing that this batch reads.
            yield name, runs.base

    n_examples = len(runs.batch)
    for names in names_by_first_site.values():
        n_copies = min(max_copies, len(names))
        if runs.driver.adapter.device.type == "cpu":
            n_copies = min(n_copies, _CPU_TOKENS_PER_PASS // max(n_affected[name] for name in names))
        # `batch_size` lowers the number of sequences if an earlier attempt ran out of memory.
        n_copies = max(1, memory.batch_size(n_copies * n_examples) // n_examples)
        for group in np.array_split(np.arange(len(names)), ceil(len(names) / n_copies)):
            group_names = [names[index] for index in group]
            yield from zip(group_names, runs.patched([interventions[name] for name in group_names]), strict=True)


def _empty_outcome(names: Iterable[Name], n_examples: int, like: Measurement[Tensor]) -> Outcome[Name]:
    """An outcome full of NaN, in two arrays. Small arrays made between large activations would fragment the heap."""
    names = list(names)
    values_shape = (len(names) + 2, n_examples, *like.values.shape[1:])
    attention_shape = (len(names) + 2, n_examples, *like.attention.shape[1:])
    n_numbers = prod(values_shape) + prod(attention_shape)
    memory.require_room(_BYTES_PER_RESULT * n_numbers, f"the results for {n_examples:,} examples")
    base, source, *patched = map(Measurement, np.full(values_shape, np.nan), np.full(attention_shape, np.nan))
    return Outcome(base, source.values, dict(zip(names, patched, strict=True)))


def _folded(outcome: Outcome[Name], unfolding: Unfolding) -> Outcome[Name]:
    """From a value for each answer to the metric of each example."""
    no_attention = np.zeros((unfolding.rows.n_examples, 0))

    def fold(values: Float[np.ndarray, "row answer"]) -> Measurement[np.ndarray]:
        return Measurement(unfolding.fold(torch.from_numpy(values)).numpy(), no_attention)

    patched = {name: fold(measurement.values) for name, measurement in outcome.patched.items()}
    return Outcome(fold(outcome.base.values), fold(outcome.source).values, patched)
