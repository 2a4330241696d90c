"""The positions at which an intervention acts, and which positions of different rows belong together."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from circuits.errors import as_list, require
from circuits.probe.tasks.task import Task, amended, as_token_ids, example_lengths

Positions = int | str | Iterable[Any] | None


def restricted(task: Task, positions: Positions) -> Task:
    """The task, with interventions confined to these positions.

    They are [n] or [example, n], or names that the task's file gave. A negative one counts from the row's own end,
    which is the last position that the task reads.
    """
    if positions is None:
        return task
    places, width = _places(task, positions), task.clean.shape[1]
    mask = torch.zeros(len(task), width, dtype=torch.bool).scatter(1, places, True)
    return amended(
        task, _extras=task._extras | {"chosen": mask & (torch.arange(width) < example_lengths(task)[:, None])}
    )


def in_columns(task: Task, positions: Positions) -> Task:
    """The `restricted` task for a sweep by position, in which each of the given positions is one column.

    A row may have it at a place of its own. The column is numbered by its place in the longest row.
    """
    task = restricted(task, positions)
    places = _places(task, positions)
    places = places[:, (places < example_lengths(task)[:, None]).any(0)].unique(dim=1)
    require(places.numel(), "all of these positions come after the last one that the task reads")
    _require_inside(task, places < example_lengths(task)[:, None])
    twice = (places.sort(1).values.diff(dim=1) == 0).any(1)
    require(not twice.any(), f"two of these positions are the same in row {task.rows[int(twice.int().argmax())]}")
    numbers = places[int(example_lengths(task).argmax())].expand_as(places)
    return amended(
        task, _extras=task._extras | {"columns": torch.full_like(task.clean, -1).scatter(1, places, numbers)}
    )


def of_commonest_length(row_lengths: Int[np.ndarray, "example"]) -> Int[np.ndarray, "index"]:
    """The rows whose positions can be averaged without names: those of the commonest length, or the longest such."""
    values, counts = np.unique(row_lengths, return_counts=True)
    return np.flatnonzero(row_lengths == values[counts == counts.max()].max())


def chosen(task: Task) -> Bool[Tensor, "example pos"]:
    if "chosen" not in task._extras:
        return torch.ones_like(task.clean, dtype=torch.bool)
    return _to_width(task._extras["chosen"], task, False)


def columns(task: Task) -> Int[Tensor, "example pos"] | None:
    """The column of each position, or -1. None if the task is not `in_columns`."""
    return _to_width(task._extras["columns"], task, -1) if "columns" in task._extras else None


def _to_width(values: Tensor, task: Task, fill: int) -> Tensor:
    return torch.nn.functional.pad(values, (0, task.clean.shape[1] - values.shape[1]), value=fill)


def _places(task: Task, positions: Positions) -> Int[Tensor, "example n"]:
    given = as_list(positions)
    if any(isinstance(position, str) for position in given):
        each = [
            _named(task, position) if isinstance(position, str) else as_token_ids("positions", [position] * len(task))
            for position in given
        ]
        places = torch.stack(each, dim=1)
    else:
        places = as_token_ids("positions", [as_list(row) if isinstance(row, Iterable) else row for row in given])
    require(
        places.ndim == 1 or places.shape[:-1] == (len(task),),
        f"positions must have shape [n] or [{len(task)}, n], not {list(places.shape)}",
    )
    require(
        not task._made.get("padding_moved") or (places < 0).all(),
        "this task's batch was padded on the left, so a position may count its padding or not: count from the end",
    )
    places = places.expand(len(task), -1)
    places = places.where(places >= 0, places + example_lengths(task)[:, None])
    ends = example_lengths(task)[:, None] if task._padded_here else task.clean.shape[1]
    _require_inside(task, (places >= 0) & (places < ends))
    return places


def _require_inside(task: Task, inside: Bool[Tensor, "example n"]) -> None:
    outside = ~inside.all(1)
    require(not outside.any(), f"a position lies outside the prompt of row {task.rows[int(outside.int().argmax())]}")


def _named(task: Task, name: str) -> Tensor:
    known = ", ".join(task._names) or "none"
    require(name in task._names, f"the task has no position named {name!r}; its word_idxs name {known}")
    return task._names[name]
