"""A task in parts of like length, so that short prompts are not run at the length of long ones."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from jaxtyping import Int

from circuits.probe.model.bridge import capabilities
from circuits.probe.model.bridge.adapter import Adapter
from circuits.probe.model.running import memory_estimates
from circuits.probe.model.running.batching import by_length
from circuits.probe.tasks.task import Task, example_lengths, subset


def parts(
    adapter: Adapter, task: Task, bytes_for: Callable[[int], int], budget: int, sample: int | None = None
) -> Iterator[tuple[Int[np.ndarray, "index"], Task]]:
    """Each part with the indices of its examples. `bytes_for` gives what one example of some length takes.

    One example is run even past the budget, but not past the memory that is free: that is refused at once.
    With `sample`, each part is a fair sample of at most so many examples of its length.
    """
    if task._padded_here or capabilities.is_causal(adapter):
        own = example_lengths(task).numpy()
    else:  # A caller's hook may read the tokens after the last position.
        own = np.full(len(task), task.clean.shape[1])
    memory_estimates.require_room(adapter, bytes_for(int(own.max())), int(own.max()))

    def most(length: int) -> int:
        return min(budget // bytes_for(length), sample or budget)

    return (
        (indices, subset(task, torch.from_numpy(indices), int(own[indices].max()), adapter.device))
        for indices in by_length(adapter, own, most, mixed=bool(sample))
    )
