"""A task: pairs of prompts that differ in what matters, and the answers to read off."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from circuits.errors import CircuitsError, require
from circuits.probe.model.loading import ModelLike
from circuits.probe.model.wiring import Wiring
from circuits.probe.tasks import prompts
from circuits.probe.tasks.pairs import Pairs, read

_PER_EXAMPLE = ("clean", "corrupt", "positions", "answers", "wrong_answers")


@dataclass(frozen=True, eq=False, repr=False)
class Task:
    """Token ids, as tensors, arrays or lists.

    The prediction made at `positions[i]` is scored against `answers[:, i]`. Positions are shared, [n], or
    given per example, [example, n]; negative ones count from the end. Pad shorter examples on the right,
    with any token: nothing after an example's last position is read.

    `rows` numbers the examples, also in the parts that a metric function gets: from 0, or as in the task's file.
    """

    clean: Int[Tensor, "example pos"]
    corrupt: Int[Tensor, "example pos"]
    positions: Int[Tensor, "*example n"]
    answers: Int[Tensor, "example n"]
    wrong_answers: Int[Tensor, "example n"] | None = None
    rows: tuple[int, ...] = field(default=(), init=False)
    _spelled: tuple[dict[str, Any], ...] = field(default=(), init=False)  # The tokens of a task made from text.

    def __post_init__(self) -> None:
        for name in _PER_EXAMPLE:
            if name != "wrong_answers" or self.wrong_answers is not None:
                object.__setattr__(self, name, token_ids(name, getattr(self, name)))
        require(self.clean.ndim == self.corrupt.ndim == 2, "clean and corrupt must be token ids [example, pos]")
        (examples, length), (others, other_length) = self.clean.shape, self.corrupt.shape
        require(examples == others, f"there are {examples} clean prompts and {others} corrupt ones")
        require(length == other_length, f"in every row, clean has {length} tokens and corrupt {other_length}")
        require(
            self.positions.ndim == 1 or self.positions.shape[:-1] == (examples,),
            f"positions must have shape [n] or [{examples}, n], not {list(self.positions.shape)}",
        )
        require(
            self.positions.min() >= -length and self.positions.max() < length,
            f"positions must lie inside the prompts, from 0 to {length - 1}",
        )
        object.__setattr__(self, "positions", self.positions % length)
        object.__setattr__(self, "rows", tuple(range(examples)))
        shape = [examples, self.positions.shape[-1]]
        for name, ids in (("answers", self.answers), ("wrong_answers", self.wrong_answers)):
            if ids is not None:
                require(
                    list(ids.shape) == shape, f"{name} must have shape [example, n] = {shape}, not {list(ids.shape)}"
                )

    @classmethod
    def from_prompts(cls, model: ModelLike, pairs: Pairs, *, verbatim: bool = False) -> Task:
        """From a CSV, TSV or JSON Lines file, or from dicts, with `clean`, `corrupt`, `answer` and
        optionally `wrong_answer`.

        Spaces around a cell are dropped, and an answer that starts a new word gets its leading space;
        `verbatim` turns both off. Every bad row is named in one error, before the model runs.
        """
        encoded = prompts.encode(model, read(pairs), verbatim)
        ids = encoded.ids
        task = cls(ids["clean"], ids["corrupt"], encoded.last, ids["answer"], ids.get("wrong_answer"))
        object.__setattr__(task, "rows", encoded.rows)
        object.__setattr__(task, "_spelled", encoded.spelled)
        return task

    def __len__(self) -> int:
        return len(self.clean)

    def __repr__(self) -> str:
        return f"Task({len(self)} pairs of up to {self.clean.shape[1]} tokens, {self.answers.shape[1]} answers each)"


def read_positions(task: Task) -> Int[Tensor, "example n"]:
    return task.positions.expand(task.answers.shape)


def lengths(task: Task) -> Int[Tensor, "example"]:
    """Up to each example's last position."""
    return read_positions(task).amax(1) + 1


def subset(task: Task, indices: Int[Tensor, "index"], length: int, device: torch.device) -> Task:
    """The first `length` tokens of some examples, on a device, with positions per example."""
    part = copy.copy(task)
    for name in _PER_EXAMPLE:
        if (ids := read_positions(task) if name == "positions" else getattr(task, name)) is not None:
            ids = ids[indices, :length] if name in ("clean", "corrupt") else ids[indices]
            object.__setattr__(part, name, ids.to(device))
    object.__setattr__(part, "rows", tuple(task.rows[index] for index in indices.tolist()))
    return part


def up_to_last(task: Task) -> Bool[Tensor, "example pos"]:
    position = torch.arange(task.clean.shape[1], device=task.clean.device)
    return position < lengths(task)[:, None]


def require_fit(task: Task, wiring: Wiring) -> None:
    require(
        isinstance(task, Task),
        f"the task must be a circuits.Task, not a {type(task).__name__}: Task.from_prompts makes one from a file",
    )
    length = int(task.positions.max()) + 1
    require(length <= wiring.n_ctx, f"the prompts have {length} tokens, past the model's context of {wiring.n_ctx}")
    for name in ("clean", "corrupt", "answers", "wrong_answers"):
        ids = getattr(task, name)
        require(
            ids is None or (ids.min() >= 0 and ids.max() < wiring.d_vocab),
            f"{name} holds a token id outside the model's vocabulary, 0 to {wiring.d_vocab - 1}",
        )


def token_ids(name: str, values: Any) -> Tensor:
    try:
        ids = (values if isinstance(values, Tensor) else torch.from_numpy(np.array(values))).cpu()
    except (TypeError, ValueError) as error:
        raise CircuitsError(
            f"{name} must be whole numbers, in rows of one length (for text: Task.from_prompts)"
        ) from error
    require(ids.numel(), f"{name} is empty")
    require(
        not (ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool),
        f"{name} must be whole numbers, not {ids.dtype}",
    )
    with torch.inference_mode(False):
        return ids.long().clone()
