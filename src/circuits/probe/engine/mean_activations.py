"""Means of activations over a task's prompts: over all their tokens, or at each position among rows of one length."""

from collections.abc import Iterable
from functools import partial

import torch
from jaxtyping import Int
from torch import Tensor

from circuits import memory
from circuits.probe.engine.interventions import Reading
from circuits.probe.model.bridge.adapter import Activations, Adapter, Site
from circuits.probe.model.running import memory_estimates
from circuits.probe.tasks import batching
from circuits.probe.tasks.task import Task, example_lengths, read_mask


class Means:
    """Where a task is unfolded, each prompt still counts once, and answers' tails count only by position."""

    def __init__(self, adapter: Adapter, task: Task, prompts: str, reads: Iterable[Reading], budget: int) -> None:
        """`prompts` is "clean" or "corrupt"."""
        self.adapter = adapter
        overall, by_position = ({site for run, site in reads if run == kind} for kind in ("mean", "position_mean"))
        self.sums: Activations = dict.fromkeys(overall, torch.tensor(0.0))
        self.tables: dict[int, Activations] = {}
        self.counts: dict[int, Tensor] = {}
        self.count, self.tail = 0, int((example_lengths(task) - _prompt_lengths(task)).max())
        if not (sites := overall | by_position):
            return
        total = sum(length + self.tail for length in _prompt_lengths(task).unique().tolist())
        need = sum(2 * memory_estimates.site_bytes(adapter, site, total) for site in by_position)
        memory.require_room(need, "the means at every position", adapter.device)
        for _, part in batching.parts(adapter, task, partial(memory_estimates.recording_bytes, adapter, sites), budget):
            record, hooks = adapter.recording(sites)
            adapter.run(getattr(part, prompts), hooks)
            self._add(part, record, by_position)

    def records(self, part: Task) -> dict[str, Activations]:
        own, width, dtype = _prompt_lengths(part).tolist(), part.clean.shape[1], self.adapter.dtype
        by_position = {}
        for site in next(iter(self.tables.values()), ()):
            each = {
                length: _cut((self.tables[length][site].T / self.counts[length].clamp(min=1)).T, width)
                for length in set(own)
            }
            by_position[site] = (
                torch.stack([each[length] for length in own]).to(dtype).view(len(own), width, *self.shapes[site])
            )
        overall = {site: (total / self.count).to(dtype)[None, None] for site, total in self.sums.items()}
        return {"mean": overall, "position_mean": by_position}

    def _add(self, part: Task, record: Activations, by_position: set[Site]) -> None:
        own = _prompt_lengths(part)
        inside = torch.arange(part.clean.shape[1], device=own.device) < own[:, None]
        counted = inside & part._extras.get("first", inside[:, 0])[:, None]
        self.sums = {site: total + record[site][counted].float().sum(0) for site, total in self.sums.items()}
        self.count += int(counted.sum())
        self.shapes = {site: record[site].shape[2:] for site in by_position}
        weights = (counted | (read_mask(part) & ~inside)).float()
        for length in own.unique().tolist() if by_position else ():
            rows, table = own == length, self.tables.setdefault(length, {})
            self.counts[length] = self.counts.get(length, 0) + _cut(weights[rows].sum(0), length + self.tail)
            for site in by_position:
                total = (record[site][rows].flatten(2).float() * weights[rows, :, None]).sum(0)
                table[site] = table.get(site, 0) + _cut(total, length + self.tail)


def _prompt_lengths(task: Task) -> Int[Tensor, "example"]:
    return task._extras["prompt_length"] if "prompt_length" in task._extras else example_lengths(task)


def _cut(by_position: Tensor, length: int) -> Tensor:
    """Or filled up with zeros."""
    return torch.nn.functional.pad(by_position, (*[0] * (2 * by_position.ndim - 1), length - len(by_position)))
