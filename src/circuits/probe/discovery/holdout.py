"""Which of a task's examples a search sees, and which are held out to judge it."""

import numpy as np
import torch
from jaxtyping import Int
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from circuits.probe.tasks.task import Task, read_mask, subset

HELD_SHARE, FEWEST_HELD, MOST_HELD, MOST_SEARCHED = 1 / 4, 3, 512, 256


def split(task: Task, rng: np.random.Generator) -> tuple[Task, Task | None, tuple[str, ...]]:
    """The examples to search and to hold out, and notes. Pairs of one kind stay on one side."""
    kinds = _kinds(task)
    count = int(kinds.max()) + 1
    held = rng.permutation(count)[kinds] < (wanted := int(HELD_SHARE * count)) * (wanted >= FEWEST_HELD)
    sides = (rng.permutation(np.flatnonzero(side))[:most] for side, most in ((~held, MOST_SEARCHED), (held, MOST_HELD)))
    searched, unseen = (
        subset(task, torch.from_numpy(np.sort(side)), task.clean.shape[1], task.clean.device) for side in sides
    )
    if not held.any():
        few = (
            f"With only {count} different pair{'s' * (count > 1)} (a repeat or a reverse counts once), none is held out"
        )
        return searched, None, (f"{few}: these figures are from the search's own examples, and flatter the circuit.",)
    unused = len(task) - len(searched) - len(unseen)
    more = f", and {unused:,} were not needed" * bool(unused)
    return (
        searched,
        unseen,
        (f"The search saw {len(searched)} pairs. The figures are from {len(unseen)} others{more}.",),
    )


def _kinds(task: Task) -> Int[np.ndarray, "example"]:
    """The same number for pairs with the same clean prompt, and for a pair and its reverse."""
    prompts = torch.cat([side.where(read_mask(task), -1) for side in (task.clean, task.corrupt)])
    clean, corrupt = prompts.unique(dim=0, return_inverse=True)[1].view(2, -1).numpy()
    pairs = coo_array((np.ones(len(task)), (clean, corrupt)), shape=(len(prompts),) * 2).tocsr()
    _, groups = connected_components(pairs.multiply(pairs.T), directed=False)
    return np.unique(groups[clean], return_inverse=True)[1]
