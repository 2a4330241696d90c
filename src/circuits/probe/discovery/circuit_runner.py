"""A task on which many circuits are run, each measured by the task's metric and by its KL from the whole model.

The examples are in small parts, which are also the batches of the search. A part's two unpatched runs are kept
while they fit in half of the memory budget, and are otherwise made again.
"""

from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from circuits import memory
from circuits.probe.discovery import model_graph
from circuits.probe.discovery.graph import Mask
from circuits.probe.engine.edge_gates import EdgeGates
from circuits.probe.engine.experiment import checked
from circuits.probe.engine.paired_runs import PairedRuns, readings
from circuits.probe.engine.shortcut_check import shortcuts_allowed
from circuits.probe.model.bridge import capabilities
from circuits.probe.model.bridge.adapter import Adapter
from circuits.probe.model.pytorch.finite import NotFinite
from circuits.probe.model.running import memory_estimates, readout
from circuits.probe.model.running.readout import Readout
from circuits.probe.tasks import answers, batching
from circuits.probe.tasks.metrics import Metric, all_logits, kl_from_clean
from circuits.probe.tasks.multi_token_answers import unfolding
from circuits.probe.tasks.task import Task, read_mask, subset

Name = TypeVar("Name", bound=Hashable)
Values = Float[np.ndarray, "example 2"]  # The metric, and the KL.
CPU_BUDGET_MB = 1200
_LOGITS_COPIES = 6
_TINY = 1e-12


@dataclass(frozen=True)
class CircuitScore:
    """A circuit's faithfulness, and its KL as a share of the empty circuit's."""

    faithfulness: float
    kl: float


class CircuitRunner:
    def __init__(
        self, adapter: Adapter, task: Task, metric: Metric, memory_mb: int | None, rows: int | None = None
    ) -> None:
        """With `rows` it is for a search: parts compute about so many positions, are kept, and leave room for
        gradients."""
        searching = rows is not None
        self.adapter, self.task, self.metric, self.graph = adapter, task, metric, model_graph.graph_of(adapter)
        self.fast, whole = shortcuts_allowed(adapter), model_graph.gates_for(adapter, self.graph.everything())
        self.reads = readings(adapter, [whole], self.fast)
        on_cpu = memory_mb is None and adapter.device.type == "cpu"
        budget = memory_estimates.budget(adapter, CPU_BUDGET_MB if on_cpu else memory_mb) // 2

        unfolded = unfolding(task, metric)
        copies = int(unfolded.rows.owner.bincount().max()) if unfolded else 1
        read = unfolded.task.positions.shape[-1] if unfolded else task.positions.shape[-1]
        tail, logits = read - 1 if unfolded else 0, memory_estimates.logits_bytes(adapter, read)
        changed = (((task.clean != task.corrupt).cumsum(1) > 0) & read_mask(task)).sum(1)
        self.rows = (changed.clamp(min=1) + tail).numpy() * copies  # By example, the positions that a run computes.

        def recorded(length: int) -> int:
            return copies * (
                logits + sum(memory_estimates.site_bytes(adapter, site, length + tail) for _, site in self.reads)
            )

        def running(length: int) -> int:
            live = min(length, int(changed.max())) + tail if capabilities.is_causal(adapter) else length + tail
            own = whole.bytes(adapter, live) + (searching and whole.backward_bytes(length + tail, live))
            return recorded(length) + copies * (
                memory_estimates.run_bytes(adapter, length + tail) + _LOGITS_COPIES * logits + own
            )

        most = max(1, round(rows / self.rows.mean())) if rows else None
        self.parts = list(batching.parts(adapter, task, running, budget, most))
        sizes = np.cumsum([len(part) * recorded(part.clean.shape[1]) for _, part in self.parts])
        self._keeps, self._kept = int((sizes <= budget).sum()) * searching, dict[int, PairedRuns]()
        self.clean, self.corrupt = np.full((2, len(task), 2), np.nan)  # Filled in by the first `run`.
        self._fits: dict[tuple[bytes, int], CircuitScore] = {}

    def run(
        self, circuits: Mapping[Name, Mask], advance: Callable[[float], object] = id, every: int = 1
    ) -> dict[Name, Values]:
        """Exact runs, on `every` so many parts. `advance` is told of each example under each circuit."""
        some = {name: circuit for name, circuit in circuits.items() if circuit.any() and not circuit.all()}
        gates = {name: model_graph.gates_for(self.adapter, circuit) for name, circuit in some.items()}
        found = {name: np.full((len(self.task), 2), np.nan) for name in some}
        for index, (examples, _) in list(enumerate(self.parts))[::every]:
            part = self._part(index)
            for name in some:
                found[name][examples] = self._checked(self.measure(index, gates[name], part), index)
                advance(len(examples))
            del part  # Before the next one's records are made.
        return {name: self.clean if one.any() else self.corrupt for name, one in circuits.items()} | found

    def fit(self, circuit: Mask, every: int = 1) -> CircuitScore:
        if (key := (np.packbits(circuit).tobytes(), every)) not in self._fits:
            values, ran = (
                self.run({0: circuit}, every=every)[0],
                np.concatenate([one for one, _ in self.parts[::every]]),
            )
            own, clean, corrupt = (one[ran].mean(0) for one in (values, self.clean, self.corrupt))
            self._fits[key] = CircuitScore(
                (own[0] - corrupt[0]) / (clean[0] - corrupt[0]), own[1] / max(corrupt[1], _TINY)
            )
        return self._fits[key]

    def measure(self, index: int, gates: EdgeGates, part: PairedRuns | None = None) -> Float[Tensor, "example 2"]:
        """One part under gates, with their gradient if torch is recording."""
        part = part or self._part(index)
        if part.fast:
            with suppress(NotFinite):  # A module that mixes distant positions has read one that was left out.
                return part.patched([gates])[0].values
            self.fast, self._kept = False, {}
            part = self._part(index)
        return part.patched([gates])[0].values

    def forget(self) -> None:
        """Frees the parts that were kept."""
        self._keeps, self._kept = 0, {}

    def spread(self, index: int, values: Float[Tensor, "example"]) -> Float[Tensor, "row"]:
        """To the rows that run: an example has one for each of its answers' tails."""
        unfolded = unfolding(self.parts[index][1], self.metric)
        return values if unfolded is None else values[unfolded.rows.owner]

    @torch.no_grad()
    def _part(self, index: int) -> PairedRuns:
        if index in self._kept:
            return self._kept[index]
        examples, task = self.parts[index]
        part = PairedRuns(self.adapter, *_with_kl(self.adapter, task, self.metric), "corrupt", self.reads, self.fast)
        for recorded in part.context.records["base"].values():
            recorded.nan_to_num_()  # Rows that were not computed would spoil a backward pass.
        assert part.source is not None
        self.clean[examples], self.corrupt[examples] = (
            self._checked(one, index) for one in (part.source, part.base.values)
        )
        if index < self._keeps:
            self._kept[index] = part
        return part

    def _checked(self, values: Tensor, index: int) -> Values:
        return checked(values, self.metric.name, self.parts[index][1].rows)


def _with_kl(adapter: Adapter, task: Task, metric: Metric) -> tuple[Task, Metric]:
    """The rows to run, and one metric that gives both numbers for each example."""
    unfolded = unfolding(task, metric)
    if unfolded:
        task = subset(unfolded.task, torch.arange(len(unfolded.task)), unfolded.task.clean.shape[1], adapter.device)
    own = unfolded.metric if unfolded else metric

    def score(read: Readout, part: Task, clean: Readout | None) -> Float[Tensor, "example 2"]:
        assert clean is not None
        try:
            values = own.score(readout.select_logits(read.logits, own.wants(part)), part, clean)
        except RuntimeError as error:  # A caller's function may leave torch. Gradients then come from the KL alone.
            if memory.is_out_of_memory(error):
                raise
            values = own.score(readout.select_logits(read.logits.detach(), own.wants(part)), part, clean)
        each = kl_from_clean(read, clean)
        if unfolded:
            values = unfolded.folded(values.cpu())
            kl = unfolded.rows.mean_over_right(answers.along(each.cpu(), unfolded.rows.tokens)).to(each)
        else:
            kl = each.mean(-1)
        return torch.stack([values.to(kl), kl], dim=-1)

    return task, Metric(metric.name, all_logits, score, against_clean=True)
