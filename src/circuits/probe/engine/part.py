"""One part of an experiment's examples: its two unpatched runs, and any number of patched ones."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from circuits.errors import require
from circuits.probe.engine.edits import Edits
from circuits.probe.engine.interventions import Intervention, Patch
from circuits.probe.heads import Head
from circuits.probe.model import shortcuts
from circuits.probe.model.wiring import Hook, Record, Site, Wiring
from circuits.probe.tasks.metrics import Metric
from circuits.probe.tasks.task import Task, up_to_last


@dataclass(frozen=True)
class Watch:
    """Heads whose attention, from the task's positions to `keys`, is measured beside the metric."""

    heads: tuple[Head, ...]
    keys: Int[Tensor, "example n"]


def read_logits(
    wiring: Wiring, task: Task, metric: Metric, tokens: Tensor, hooks: Iterable[tuple[Site, Hook]], fast: bool
) -> Float[Tensor, "batch n column"]:
    """The logits that the metric reads, for `tokens` that are whole copies of the task's examples."""
    copies = len(tokens) // len(task)
    read = task.positions.repeat(copies, 1)
    if metric.columns is None:
        return wiring.run(tokens, hooks, read)
    columns = metric.columns(task).repeat(copies, 1, 1)
    if not fast:
        return wiring.run(tokens, hooks, read).gather(-1, columns)
    with shortcuts.only_columns(wiring, columns):
        return wiring.run(tokens, hooks, read)


class Part:
    def __init__(
        self,
        wiring: Wiring,
        task: Task,
        prompts: tuple[Int[Tensor, "example pos"], Int[Tensor, "example pos"]],
        metric: Metric,
        fast: bool,
        sites: set[Site],
        means: Record | None = None,
        watch: Watch | None = None,
    ) -> None:
        """`prompts` are the base and the source; `sites` are what to record of the source."""
        self.wiring, self.task, self.metric, self.fast, self.means = wiring, task, metric, fast, means or {}
        self.watch = watch or Watch((), task.positions)
        self.tokens, source_tokens = prompts
        self.differs = (self.tokens != source_tokens).cumsum(1) > 0

        self.base, hooks = wiring.recording([*wiring.everywhere(*shortcuts.RECORDED), *sites])
        seen, watchers = self._watching(Edits(wiring, (), self.differs, {}, {}, {}), copies=1, after=-1)
        with shortcuts.block_returns(wiring) as returns:
            base_logits = self.logits(self.tokens, hooks + watchers)
        self.source, source_logits = self.base, base_logits
        if self.differs.any():
            self.source, hooks = wiring.recording(sites)
            source_logits = self.logits(source_tokens, hooks)
        self.returns_tuple = returns[0]

        clean_logits = source_logits if source_tokens is task.clean else base_logits
        self.clean_logits = clean_logits if self.metric.against_clean else None
        self.base_values, self.source_values = self.score(base_logits), self.score(source_logits)
        self.base_attention = torch.zeros(len(task), len(seen), device=wiring.device)
        self.base_attention = self._attention(seen, copies=1)[0]

    def logits(self, tokens: Tensor, hooks: list[tuple[Site, Hook]]) -> Float[Tensor, "batch n column"]:
        return read_logits(self.wiring, self.task, self.metric, tokens, hooks, self.fast)

    def score(self, logits: Float[Tensor, "example n column"]) -> Float[Tensor, "example ..."]:
        widened = logits.to(torch.promote_types(logits.dtype, torch.float32))
        values = self.metric.score(widened, self.task, self.clean_logits)
        require(not values.isnan().any(), f"the metric {self.metric.name} is not a number for some example")
        return values

    def patched(
        self, batch: Sequence[Intervention]
    ) -> tuple[Float[Tensor, "copy example ..."], Float[Tensor, "copy example watched"]]:
        edits = Edits(self.wiring, batch, self.differs, self.base, self.source, self.means)
        with ExitStack() as stack:
            unchanged_up_to = -1
            if self.fast:
                plan = self._plan(batch)
                stack.enter_context(shortcuts.resumed(self.wiring, self.base, plan, self.returns_tuple))
                unchanged_up_to = plan.first_layer - (not plan.attention_known)
            seen, watchers = self._watching(edits, len(batch), unchanged_up_to)
            stack.enter_context(edits.rehearsals())
            logits = self.logits(self.tokens.repeat(len(batch), 1), edits.hooks() + watchers)
        return torch.stack([self.score(copy) for copy in logits.chunk(len(batch))]), self._attention(seen, len(batch))

    def _plan(self, batch: Sequence[Intervention]) -> shortcuts.Plan:
        """Causal attention: nothing changes before the first changed position, nor matters after the last one read."""
        position = torch.arange(self.tokens.shape[1], device=self.tokens.device)
        read = torch.zeros_like(self.differs).scatter(1, self.task.positions, True)
        matters = up_to_last(self.task)
        live = [
            read | (matters & (position >= one.first_position) & (self.differs | (one.fill != "resample")))
            for one in batch
        ]
        known = all(isinstance(one, Patch) and one.site in ("z", "mlp") for one in batch)
        return shortcuts.Plan(batch[0].first_layer, known, torch.cat(live), read.repeat(len(batch), 1))

    def _watching(self, edits: Edits, copies: int, after: int) -> tuple[dict[Head, Tensor], list[tuple[Site, Hook]]]:
        queries, keys = self.task.positions.repeat(copies, 1), self.watch.keys.repeat(copies, 1)
        return edits.watching(self.watch.heads, queries, keys, after)

    def _attention(self, seen: dict[Head, Tensor], copies: int) -> Float[Tensor, "copy example watched"]:
        attention = self.base_attention.repeat(copies, 1, 1)
        for column, head in enumerate(self.watch.heads):
            if head in seen:
                attention[:, :, column] = seen[head].view(copies, -1)
        return attention
