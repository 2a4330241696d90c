"""A task in parts of like length, so that short prompts are not run at the length of long ones."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from jaxtyping import Int

from circuits.probe.model import footprint, trials
from circuits.probe.model.wiring import Wiring
from circuits.probe.tasks.task import Task, lengths, subset

_PADDING, _PADDING_SHARE = 8, 1 / 3  # A row is padded by at most this many tokens, or this share of its batch's length.


def parts(
    wiring: Wiring, task: Task, bytes_for: Callable[[int], int], budget: int
) -> Iterator[tuple[Int[np.ndarray, "index"], Task]]:
    """Each part with the indices of its examples. `bytes_for` gives what one example of some length takes.

    One example is run even past the budget, but not past the memory that is free: that is refused at once.
    """
    width = int(task.positions.max()) + 1 if trials.causal(wiring) else task.clean.shape[1]
    footprint.require_room(wiring, bytes_for(width), width)
    own = lengths(task).numpy() if trials.causal(wiring) else np.full(len(task), width)
    return (
        (indices, subset(task, torch.from_numpy(indices), int(own[indices].max()), wiring.device))
        for indices in by_length(own, lambda length: budget // bytes_for(length))
    )


def by_length(own: Int[np.ndarray, "example"], most: Callable[[int], int]) -> Iterator[Int[np.ndarray, "index"]]:
    """The longest first, in equal batches of at most `most(length)`. Each keeps the examples' order."""
    left = np.argsort(-own, kind="stable")
    while len(left):
        longest = int(own[left[0]])
        alike = int((longest - own[left] <= max(_PADDING, _PADDING_SHARE * longest)).sum())
        yield from map(np.sort, np.array_split(left[:alike], -(-alike // max(1, most(longest)))))
        left = left[alike:]
