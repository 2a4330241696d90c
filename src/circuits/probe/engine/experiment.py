"""The one mechanism under ablation, activation patching and path patching.

For each part of the examples that fits the memory budget: run the source prompts and the base prompts
once and record them, then run the base prompts again under each intervention. Interventions that start
in the same layer share a batch, and `shortcuts` leaves out what cannot change or cannot matter.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from weakref import WeakKeyDictionary

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from circuits import progress
from circuits.errors import require_choice, require_count
from circuits.probe.engine.interventions import Intervention, Patch, Path
from circuits.probe.engine.part import Part, Watch
from circuits.probe.model.wiring import Record, Site, Wiring
from circuits.probe.tasks.metrics import Metric
from circuits.probe.tasks.task import Task, require_fit, subset, up_to_last

DIRECTIONS = ("denoise", "noise")
MEMORY_MB = 256
_RECORD_SHARE = 0.3  # Of the budget; the rest goes to the batch that is running.
# A CPU multiplies matrices at full speed from about this many rows. Larger batches only cost page faults.
_CPU_ROWS = 800
_tried: WeakKeyDictionary[object, bool] = WeakKeyDictionary()


@dataclass(frozen=True)
class Outcome:
    base: Float[np.ndarray, "example ..."]
    source: Float[np.ndarray, "example ..."]
    patched: Float[np.ndarray, "intervention example ..."]
    base_attention: Float[np.ndarray, "example watched"]
    attention: Float[np.ndarray, "intervention example watched"]


@dataclass(frozen=True)
class Experiment:
    """`denoise` puts clean activations into the corrupt run, `noise` the reverse."""

    wiring: Wiring
    task: Task
    metric: Metric
    direction: str
    memory_mb: int = MEMORY_MB
    watch: Watch | None = None

    def __post_init__(self) -> None:
        require_choice("direction", self.direction, DIRECTIONS)
        require_count("the memory budget in MB", self.memory_mb)
        require_fit(self.task, self.wiring)

    def prompts(self, task: Task) -> tuple[Int[Tensor, "example pos"], Int[Tensor, "example pos"]]:
        """Base, then source."""
        return (task.corrupt, task.clean) if self.direction == "denoise" else (task.clean, task.corrupt)

    def run(self, interventions: Sequence[Intervention], description: str = "Patching") -> Outcome:
        wiring = self.wiring
        if any(isinstance(intervention, Path) for intervention in interventions):
            wiring.require_additive("path patching")
        means = self._means({site for one in interventions if one.fill == "mean" for site in one.sites})
        sites = {site for one in interventions if one.fill == "resample" for site in one.sites}
        order = sorted(range(len(interventions)), key=lambda index: interventions[index].first_layer)
        fast, whole = self.fast(), None
        with progress.step(description, len(self.task) * (len(order) + 2)) as advance:
            for rows in self.parts():
                part = self.part(rows, fast, sites, means)
                whole = whole or _blank(len(interventions), len(self.task), part)
                whole.base[rows], whole.source[rows] = _array(part.base_values), _array(part.source_values)
                whole.base_attention[rows] = _array(part.base_attention)
                advance(2 * len(part.task))
                for indices in _batches(order, lambda index: interventions[index].first_layer, self._copies(part)):
                    measured = part.patched([interventions[index] for index in indices])
                    whole.patched[indices, rows], whole.attention[indices, rows] = map(_array, measured)
                    advance(len(indices) * len(part.task))
                del part  # Before the next one's records are made.
        assert whole is not None
        return whole

    def _copies(self, part: Part) -> int:
        if not part.fast:
            return 1
        copies = self._runs_in_budget() // len(part.task)
        if self.wiring.device.type == "cpu":
            copies = min(copies, _CPU_ROWS // max(1, int((part.differs & up_to_last(part.task)).sum())))
        return max(1, copies)

    def fast(self) -> bool:
        """A caller's hooks may read or edit anything, so under them every run is whole, and has one copy."""
        return not self.wiring.watched() and _shortcuts_hold(self.wiring)

    def part(self, rows: slice, fast: bool, sites: set[Site], means: Record) -> Part:
        task = subset(self.task, rows, self.wiring.device)
        watch = self.watch and Watch(self.watch.heads, self.watch.keys[rows].to(self.wiring.device))
        return Part(self.wiring, task, self.prompts(task), self.metric, fast, sites, means, watch)

    def parts(self, bytes_per_token: int = 0) -> list[slice]:
        """The examples, in equal parts whose records fit the budget, as does `bytes_per_token` more in a run."""
        wiring, length, count = self.wiring, int(self.task.positions.max()) + 1, len(self.task)
        record = 5 * length * wiring.n_layers * wiring.d_model * wiring.dtype.itemsize
        most = min(int(_RECORD_SHARE * self.memory_mb * 10**6 / record), self._runs_in_budget(bytes_per_token))
        size = -(-count // -(-count // max(1, most)))
        return [slice(start, start + size) for start in range(0, count, size)]

    def _runs_in_budget(self, bytes_per_token: int = 0) -> int:
        wiring, length = self.wiring, int(self.task.positions.max()) + 1
        numbers = length * (3 * wiring.d_mlp + 10 * wiring.d_model + 3 * wiring.n_heads * length)
        if self.metric.columns is None:
            numbers += self.task.answers.shape[1] * wiring.d_vocab * (1 + self.metric.against_clean)
        return int((1 - _RECORD_SHARE) * self.memory_mb * 10**6 / (4 * numbers + length * bytes_per_token))

    def _means(self, sites: set[Site]) -> Record:
        """Each head's mean over all tokens of the source prompts, up to each example's last position."""
        if not sites:
            return {}
        sums, count = dict.fromkeys(sites, torch.tensor(0.0)), 0
        for rows in self.parts():
            task = subset(self.task, rows, self.wiring.device)
            record, hooks = self.wiring.recording(sites)
            self.wiring.run(self.prompts(task)[1], hooks)
            real = up_to_last(task)
            sums = {site: total + record[site][real].float().sum(0) for site, total in sums.items()}
            count += int(real.sum())
        return {site: (total / count).to(self.wiring.dtype)[None, None] for site, total in sums.items()}


def _shortcuts_hold(wiring: Wiring) -> bool:
    """Tried once per model: patching a run with itself, from its middle layer and third token on, must change nothing.

    In a family that breaks the shortcuts' assumptions, every run is whole.
    """
    if wiring.bridge not in _tried:
        tokens = wiring.sample_tokens()
        task = subset(Task(tokens, tokens, torch.tensor([-1]), tokens[:, :1]), slice(None), wiring.device)
        patch = Patch("z", ((wiring.n_layers // 2, 0),))
        some_logits = Metric("trial", lambda logits, _task, _: logits[:, 0], columns=lambda task: task.clean[:, None])
        part = Part(wiring, task, (task.clean, task.corrupt), some_logits, False, patch.sites)
        part.fast, part.differs[:, 2:] = True, True
        try:
            _tried[wiring.bridge] = wiring.agree(part.base_values, part.patched([patch])[0][0])
        except (RuntimeError, TypeError, ValueError, AttributeError):
            _tried[wiring.bridge] = False
    return _tried[wiring.bridge]


def _batches(order: list[int], layer: Callable[[int], int], most: int) -> Iterator[list[int]]:
    for _, group in groupby(order, layer):
        indices = list(group)
        yield from (batch.tolist() for batch in np.array_split(indices, -(-len(indices) // most)))


def _blank(interventions: int, examples: int, part: Part) -> Outcome:
    """Allocated once: small results kept between large activations would stop the heap from being reused."""
    values, attention = ((examples, *one.shape[1:]) for one in (part.base_values, part.base_attention))
    return Outcome(*map(np.zeros, (values, values, (interventions, *values), attention, (interventions, *attention))))


def _array(values: Tensor) -> np.ndarray:
    return values.detach().cpu().double().numpy()
