"""The `positions=` argument of patching: at which tokens of each example an intervention acts.

A user gives positions as [n] or [example, n] numbers, where n is how many are given for each example, or by the names
in the task's file, such as "S2". A negative number counts from the example's own end, which is the last position that
the task reads.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor
from torch.nn.functional import pad

from circuits.errors import as_list, require
from circuits.probe.tasks.task import Task, as_token_ids

Positions = int | str | Iterable[Any] | None
NO_COLUMN = -1


@dataclass(frozen=True)
class SelectedPositions:
    """The positions at which interventions act, for each example of a task.

    A sweep by position gives a table with a column for each position, averaged over examples. One column may stand
    for different positions in different examples: "S2" may be token 10 of one and token 12 of another. `columns` then
    gives the column of each selected position, and NO_COLUMN elsewhere. It is None outside such a sweep.
    """

    mask: Bool[Tensor, "example pos"]
    columns: Int[Tensor, "example pos"] | None = None

    def subset(self, indices: Int[Tensor | np.ndarray, "index"], like: Task) -> "SelectedPositions":
        """The selection for these examples, cut or extended to the width of the task `like`, and on its device."""
        added = (0, like.width - self.mask.shape[1])
        device = like.clean.device
        mask = pad(self.mask[indices], added, value=False).to(device)
        if self.columns is None:
            return SelectedPositions(mask)
        return SelectedPositions(mask, pad(self.columns[indices], added, value=NO_COLUMN).to(device))


def select_positions(task: Task, positions: Positions) -> SelectedPositions | None:
    """The given positions in each example, or None if there is no restriction."""
    if positions is None:
        return None
    return SelectedPositions(_as_mask(task, _resolve(task, positions)))


def select_columns(task: Task, positions: Positions) -> SelectedPositions:
    """The given positions, each as one column of a sweep. A column is numbered by its place in the longest example."""
    resolved = _resolve(task, positions)
    lengths = task.lengths[:, None]
    is_ever_read = (resolved < lengths).any(0)
    places = resolved[:, is_ever_read].unique(dim=1)  # [example, column]. A position given twice counts once.
    require(places.numel(), "all of these positions come after the last one that the task reads")
    _require_inside_prompts(task, places < lengths)
    has_duplicates = (places.sort(1).values.diff(dim=1) == 0).any(1)
    require(not has_duplicates.any(), f"two of these positions are the same in row {_first_row(task, has_duplicates)}")

    column_numbers = places[int(task.lengths.argmax())].expand_as(places)
    columns = torch.full_like(task.clean, NO_COLUMN).scatter(1, places, column_numbers)
    return SelectedPositions(_as_mask(task, resolved), columns)


def examples_of_commonest_length(lengths: Int[np.ndarray, "example"]) -> Int[np.ndarray, "index"]:
    """The largest group of examples whose positions line up. In a tie, the group with longer prompts wins."""
    distinct_lengths, counts = np.unique(lengths, return_counts=True)
    commonest = distinct_lengths[counts == counts.max()].max()
    return np.flatnonzero(lengths == commonest)


def _resolve(task: Task, positions: Positions) -> Int[Tensor, "example n"]:
    """A user's positions as indices from the start of each example."""
    given = as_list(positions)
    if any(isinstance(position, str) for position in given):
        places = torch.stack([_in_every_example(task, position) for position in given], dim=1)
    else:
        places = as_token_ids("positions", [as_list(row) if isinstance(row, Iterable) else row for row in given])
    require(
        places.ndim == 1 or places.shape[:-1] == (len(task),),
        f"positions must have shape [n] or [{len(task)}, n], not {list(places.shape)}",
    )
    require(
        task.padding != "moved_right" or (places < 0).all(),
        "this task's batch was padded on the left, so a position may count its padding or not: count from the end",
    )
    lengths = task.lengths[:, None]
    places = places.expand(len(task), -1)
    places = places.where(places >= 0, places + lengths)
    # Token ids that came without a mask may have text after the last position that is read.
    prompt_ends = task.width if task.padding == "unknown" else lengths
    _require_inside_prompts(task, (places >= 0) & (places < prompt_ends))
    return places


def _in_every_example(task: Task, position: int | str) -> Int[Tensor, "example"]:
    """One position, given by its number or its name, for each example."""
    if not isinstance(position, str):
        return as_token_ids("positions", [position] * len(task))
    names = set.intersection(*map(set, task.named_positions)) if task.named_positions else set()
    listed = ", ".join(sorted(names)) or "none"
    require(position in names, f"the task has no position named {position!r}; its word_idxs name {listed}")
    return torch.tensor([named[position] for named in task.named_positions])


def _as_mask(task: Task, places: Int[Tensor, "example n"]) -> Bool[Tensor, "example pos"]:
    return torch.zeros_like(task.clean, dtype=torch.bool).scatter(1, places, True) & task.unpadded


def _require_inside_prompts(task: Task, is_inside: Bool[Tensor, "example n"]) -> None:
    has_outside = ~is_inside.all(1)
    require(not has_outside.any(), f"a position lies outside the prompt of row {_first_row(task, has_outside)}")


def _first_row(task: Task, condition: Bool[Tensor, "example"]) -> int:
    """The row number of the first example for which the condition holds."""
    return task.rows[int(condition.int().argmax())]
