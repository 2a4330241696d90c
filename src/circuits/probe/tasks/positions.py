"""The positions at which an intervention acts."""

from collections.abc import Iterable
from typing import Any

import torch
from jaxtyping import Bool
from torch import Tensor

from circuits.errors import require, several
from circuits.probe.tasks.task import Task, amended, lengths, token_ids

Positions = int | str | Iterable[Any] | None


def restricted(task: Task, positions: Positions) -> Task:
    """Positions are [n] or [example, n], or names that the task's file gave. A negative one counts from the row's
    own end, which is the last position that the task reads."""
    if positions is None:
        return task
    given = several(positions)
    if any(isinstance(one, str) for one in given):
        places = torch.stack(
            [_named(task, one) if isinstance(one, str) else token_ids("positions", [one] * len(task)) for one in given],
            dim=1,
        )
    else:
        places = token_ids("positions", [several(one) if isinstance(one, Iterable) else one for one in given])
    require(
        places.ndim == 1 or places.shape[:-1] == (len(task),),
        f"positions must have shape [n] or [{len(task)}, n], not {list(places.shape)}",
    )
    places, width = places.expand(len(task), -1), task.clean.shape[1]
    places = places.where(places >= 0, places + lengths(task)[:, None])
    outside = ((places < 0) | (places >= width)).any(1)
    require(not outside.any(), f"a position lies outside the prompt of row {task.rows[int(outside.int().argmax())]}")
    mask = torch.zeros(len(task), width, dtype=torch.bool).scatter(1, places, True)
    return amended(task, _extras=task._extras | {"chosen": mask & (torch.arange(width) < lengths(task)[:, None])})


def chosen(task: Task) -> Bool[Tensor, "example pos"]:
    if "chosen" not in task._extras:
        return torch.ones_like(task.clean, dtype=torch.bool)
    mask, width = task._extras["chosen"], task.clean.shape[1]
    return torch.nn.functional.pad(mask, (0, width - mask.shape[1]))


def _named(task: Task, name: str) -> Tensor:
    known = ", ".join(task._names) or "none"
    require(name in task._names, f"the task has no position named {name!r}; its word_idxs name {known}")
    return task._names[name]
