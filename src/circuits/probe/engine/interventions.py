"""What the engine needs to know of an intervention, and all that it knows.

An intervention changes one run (the base), usually with activations from another (the source). It is a small
frozen value, and `patches.py` and `paths.py` hold examples.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from circuits.probe.model.bridge.adapter import Activations, Adapter, Site

# Where an activation is taken from: "base", "source", or one of the source prompts' `means`.
Reading = tuple[str, Site]


@dataclass(frozen=True)
class RunContext:
    """What an intervention sees of one part of the examples. `notes` is its own, for the length of one run."""

    adapter: Adapter
    records: Mapping[str, Activations]
    differs: Bool[Tensor, "example pos"]  # Where the base and the source run can differ.
    matters: Bool[Tensor, "example pos"]  # What is not padding.
    chosen: Bool[Tensor, "example pos"]  # Where the caller wants it to act.
    columns: Int[Tensor, "example pos"] | None = None  # Of a sweep by position, if they are not the positions.
    notes: dict[Any, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Edit:
    """`change` gets the activation of this intervention's own examples, and returns a new one or None.

    In the stages "preview" and then "rehearsal" it acts on extra passes of the layer's attention, just before the real
    one, whose output is dropped; each `turn` has passes of its own. A preview may change the site "ln1_out". In the
    stage "watch" it changes only the pattern that an experiment measures.

    One that `supplies` its site never looks at the activation, which then need not be computed.
    """

    site: Site
    change: Callable[[Tensor, RunContext], Tensor | None]
    stage: Literal["run", "preview", "rehearsal", "watch"] = "run"
    turn: int = 0
    supplies: bool = False


class Intervention(ABC):
    @abstractmethod
    def edits(self) -> Iterable[Edit]:
        """Its hooks, each at its site."""

    def reads(self) -> Iterable[Reading]:
        """What its edits look up in `context.records`."""
        return ()

    def changes(self, context: RunContext) -> Bool[Tensor, "example pos"]:
        """The positions that it edits. Those before the first need not be computed."""
        return torch.ones_like(context.differs)

    def prelude(self) -> "Intervention | None":
        """Another intervention, whose run comes first and only leaves this one its `context.notes`."""
        return None

    def bytes(self, adapter: Adapter, length: int) -> int:
        """What it keeps in `context.notes` for one example."""
        return 0

    def require_possible(self, adapter: Adapter) -> None:  # noqa: B027
        """Refuses a model on which it would not be exact."""


@dataclass(frozen=True)
class Combined(Intervention):
    """Several at once, of those that keep no notes."""

    parts: tuple[Intervention, ...]

    def edits(self) -> list[Edit]:
        return [edit for part in self.parts for edit in part.edits()]

    def reads(self) -> list[Reading]:
        return [reading for part in self.parts for reading in part.reads()]

    def changes(self, context: RunContext) -> Bool[Tensor, "example pos"]:
        return torch.stack([part.changes(context) for part in self.parts]).any(0)
