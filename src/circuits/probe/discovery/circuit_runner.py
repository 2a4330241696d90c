"""Runs many circuits on one task, and scores each by the task's metric and by its KL from the whole model.

A circuit is a set of edges. It is run on the clean prompts' embeddings, and every edge outside it carries what its
sender gave on the corrupt prompts. So the empty circuit gives the corrupt run, and the whole graph the clean run.

The examples are split into batches. Each batch needs its two unpatched runs recorded. For a search, which comes back to
the same batches many times, those records are kept as far as they fit in half of the memory budget.

A circuit is run by *gates*: 1 on its edges, and 0 on all others. A *row* is one sequence that is run, usually an
example. If answers are sets or have several tokens, `unfold` makes rows of a prompt followed by an answer without its
last token, and `fold` combines the answers' values into the example's metric.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from circuits import memory
from circuits.probe.discovery import model_graph
from circuits.probe.discovery.graph import Mask
from circuits.probe.engine.driver import Driver
from circuits.probe.engine.edge_gates import EdgeGates
from circuits.probe.engine.experiment import finite_values
from circuits.probe.engine.paired_runs import PairedRuns, required_readings
from circuits.probe.engine.shortcut_check import shortcuts_allowed
from circuits.probe.model.bridge import capabilities
from circuits.probe.model.bridge.adapter import Adapter
from circuits.probe.model.running import memory_estimates, readout
from circuits.probe.model.running.readout import Readout
from circuits.probe.tasks import answers
from circuits.probe.tasks.metrics import Metric, all_logits, kl_from_clean
from circuits.probe.tasks.multi_token_answers import unfold
from circuits.probe.tasks.task import Task

Name = TypeVar("Name", bound=Hashable)
MetricAndKL = Float[np.ndarray, "example 2"]
METRIC_COLUMN = 0  # The two columns of a `MetricAndKL`.
KL_COLUMN = 1
CPU_BUDGET_MB = 1200  # More than for patching, since a run under gates holds every sender's output.
_LOGITS_COPIES = 6  # For the KL: both runs' logits and log-softmaxes, their difference, and a gradient.
_SMALLEST_KL = 1e-12  # Nats. Keeps a share of the empty circuit's KL finite.


@dataclass(frozen=True)
class CircuitScore:
    """How near a circuit comes to the whole model."""

    faithfulness: float  # (circuit − corrupt) / (clean − corrupt), on the mean metric.
    kl: float  # The circuit's KL from the whole model, divided by the empty circuit's.


class CircuitRunner:
    """A task on a model, ready to be run under circuits.

    Attributes:
        graph: The model's nodes and edges. A circuit is a mask over these edges.
        batches: The indices of each batch's examples, and those examples as a task.
        computed_positions: For each example, the number of positions that a run must compute.
        clean: Each example's metric and KL in the whole model. It is filled in by the first `run`.
        corrupt: Each example's metric and KL in the empty circuit.
    """

    def __init__(
        self,
        adapter: Adapter,
        task: Task,
        metric: Metric,
        memory_mb: int | None,
        search_batch_positions: int | None = None,
    ) -> None:
        """For a search, `search_batch_positions` is about how many positions a batch should compute."""
        self.adapter = adapter
        self.task = task
        self.metric = metric
        self.graph = model_graph.graph_of(adapter)
        self.clean: MetricAndKL = np.full((len(task), 2), np.nan)
        self.corrupt: MetricAndKL = np.full((len(task), 2), np.nan)
        if memory_mb is None and adapter.device.type == "cpu":
            memory_mb = CPU_BUDGET_MB
        self._driver = Driver(adapter, memory_mb, shortcuts_allowed(adapter), budget_share=0.5)
        self._kept_runs: dict[int, PairedRuns] = {}
        self._scores: dict[tuple[bytes, int], CircuitScore] = {}
        self._make_batches(search_batch_positions)

    def _make_batches(self, search_batch_positions: int | None) -> None:
        adapter, task = self.adapter, self.task
        is_search = search_batch_positions is not None
        all_gates = model_graph.gates_for(adapter, self.graph.everything())
        self._readings = required_readings(self._driver, [all_gates])  # The activations to record, as (run, site).
        recorded_sites = [site for _, site in self._readings]

        # If answers have several tokens, an example takes several rows, each with some answer tokens after the prompt.
        rows_per_example = 1
        n_read = task.positions.shape[-1]
        n_answer_tokens = 0
        unfolding = unfold(task, self.metric)
        if unfolding is not None:
            rows_per_example = int(unfolding.rows.example.bincount().max())
            n_read = unfolding.rows.n_steps
            n_answer_tokens = n_read - 1
        logits_bytes = memory_estimates.logits_bytes(adapter, n_read)
        n_differing = (((task.clean != task.corrupt).cumsum(1) > 0) & task.unpadded).sum(1)
        self.computed_positions = (n_differing.clamp(min=1) + n_answer_tokens).numpy() * rows_per_example

        def record_bytes(length: int) -> int:
            activations = memory_estimates.activation_bytes(adapter, recorded_sites, length + n_answer_tokens)
            return rows_per_example * (logits_bytes + activations)

        def bytes_for(length: int) -> int:
            row_length = length + n_answer_tokens
            n_computed = row_length
            if capabilities.is_causal(adapter):
                n_computed = min(length, int(n_differing.max())) + n_answer_tokens
            row_bytes = memory_estimates.run_bytes(adapter, row_length) + _LOGITS_COPIES * logits_bytes
            row_bytes += all_gates.scratch_bytes(adapter, n_computed)
            if is_search:
                row_bytes += all_gates.backward_bytes(row_length, n_computed)
            return record_bytes(length) + rows_per_example * row_bytes

        sample_size = None
        if search_batch_positions is not None:
            sample_size = max(1, round(search_batch_positions / self.computed_positions.mean()))
        self.batches = list(self._driver.task_batches(task, bytes_for, sample_size))
        total_record_bytes = np.cumsum([len(batch) * record_bytes(batch.width) for _, batch in self.batches])
        self._n_batches_to_keep = int((total_record_bytes <= self._driver.budget()).sum()) if is_search else 0

    def run(
        self, circuits: Mapping[Name, Mask], advance: Callable[[float], object] | None = None, every: int = 1
    ) -> dict[Name, MetricAndKL]:
        """Runs each circuit exactly. With `every=3`, only every third batch is run, and the other examples are NaN.

        `advance` moves a progress bar by the number of examples that are done under each circuit.
        """
        values, gates = {}, {}
        for name, circuit in circuits.items():
            if circuit.all():
                values[name] = self.clean
            elif not circuit.any():
                values[name] = self.corrupt
            else:
                values[name] = np.full((len(self.task), 2), np.nan)
                gates[name] = model_graph.gates_for(self.adapter, circuit)
        for index in range(0, len(self.batches), every):
            examples, batch = self.batches[index]
            runs = self._unpatched_runs(index)
            for name in gates:
                measured = self.measure(index, gates[name], runs)
                values[name][examples] = finite_values(measured, self.metric.name, batch.rows)
                if advance is not None:
                    advance(len(examples))
            del runs  # Frees this batch's activations before the next one's are recorded.
        return values

    def score(self, circuit: Mask, every: int = 1) -> CircuitScore:
        """A circuit's mean figures, on `batches[::every]`. They are remembered, since a search often asks again."""
        key = (np.packbits(circuit).tobytes(), every)
        if key not in self._scores:
            values = self.run({"circuit": circuit}, every=every)["circuit"]
            examples = np.concatenate([examples for examples, _ in self.batches[::every]])
            in_circuit, clean, corrupt = (run[examples].mean(0) for run in (values, self.clean, self.corrupt))
            self._scores[key] = CircuitScore(
                faithfulness=(in_circuit[METRIC_COLUMN] - corrupt[METRIC_COLUMN])
                / (clean[METRIC_COLUMN] - corrupt[METRIC_COLUMN]),
                kl=in_circuit[KL_COLUMN] / max(corrupt[KL_COLUMN], _SMALLEST_KL),
            )
        return self._scores[key]

    def measure(self, index: int, gates: EdgeGates, runs: PairedRuns | None = None) -> Float[Tensor, "example 2"]:
        """The metric and the KL of one batch under gates on the edges, which may require a gradient.

        `runs` are that batch's unpatched runs, if the caller has them.
        """

        def attempt(driver: Driver) -> Float[Tensor, "example 2"]:
            if driver is not self._driver:  # The shortcuts failed, so what was recorded with them is of no use.
                self._driver, self._kept_runs = driver, {}
            usable_runs = runs if runs is not None and runs.driver is driver else self._unpatched_runs(index)
            return usable_runs.patched([gates])[0].values

        # Shortcuts skip the positions that cannot change. If they give NaN, this tries again with whole passes.
        return self._driver.with_fallback(attempt)

    def free_kept_runs(self) -> None:
        self._n_batches_to_keep = 0
        self._kept_runs = {}

    def by_row(self, index: int, values: Float[Tensor, "example"]) -> Float[Tensor, "row"]:
        """Repeats a value of each example of a batch for each row that is run for that example."""
        unfolding = unfold(self.batches[index][1], self.metric)
        return values if unfolding is None else values[unfolding.rows.example]

    @torch.no_grad()
    def _unpatched_runs(self, index: int) -> PairedRuns:
        if index in self._kept_runs:
            return self._kept_runs[index]
        examples, batch = self.batches[index]
        rows, metric_and_kl = _with_kl(self.adapter, batch, self.metric)
        runs = PairedRuns(self._driver, rows, metric_and_kl, base_prompts="corrupt", readings=self._readings)
        for activation in runs.context.recorded["base"].values():
            activation.nan_to_num_()  # Shortcuts leave NaN at skipped positions, which would spoil a backward pass.
        assert runs.source is not None
        self.clean[examples] = finite_values(runs.source, self.metric.name, batch.rows)
        self.corrupt[examples] = finite_values(runs.base.values, self.metric.name, batch.rows)
        if index < self._n_batches_to_keep:
            self._kept_runs[index] = runs
        return runs


def _with_kl(adapter: Adapter, batch: Task, metric: Metric) -> tuple[Task, Metric]:
    """The rows to run for a batch, and a metric that gives both the task's metric and the KL for each example."""
    unfolding = unfold(batch, metric)
    row_metric = metric
    if unfolding is not None:
        batch = unfolding.task.subset(range(len(unfolding.task)), device=adapter.device)
        row_metric = unfolding.answer_metric

    def score(output: Readout, rows: Task, clean: Readout | None) -> Float[Tensor, "example 2"]:
        request = row_metric.request(rows)
        try:
            values = row_metric.score(readout.select_logits(output.logits, request), rows, clean)
        except RuntimeError as error:  # A user's function may leave torch. Gradients then come from the KL alone.
            if memory.is_out_of_memory(error):
                raise
            values = row_metric.score(readout.select_logits(output.logits.detach(), request), rows, clean)
        kl_by_position = kl_from_clean(output, clean)
        if unfolding is None:
            kl = kl_by_position.mean(-1)
        else:
            values = unfolding.fold(values.cpu())
            kl_by_answer = answers.sum_along_answers(kl_by_position.cpu(), unfolding.rows.tokens)
            kl = unfolding.rows.mean_over_right_answers(kl_by_answer).to(kl_by_position)
        return torch.stack([values.to(kl), kl], dim=-1)

    return batch, Metric(metric.name, all_logits, score, needs_clean_run=True)
