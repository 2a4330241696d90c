"""The interface of an intervention: a small frozen value that says which activations of a run to replace, and by what.

An intervention acts on one run, the *base*, and usually takes activations from another, the *source*. One of the two
is the run on the clean prompts, and the other that on the corrupt ones. A *site* is a hook point's name and its layer,
such as ("z", 3). `activation_patching.py` has the simplest intervention.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from circuits.probe.model.bridge.adapter import Activations, Adapter, Site

# An activation that an intervention needs, and where it comes from: the "base" run, the "source" run, or the source
# prompts' "mean" over all tokens or "position_mean".
Reading = tuple[str, Site]
Stage = Literal["run", "preview", "rehearsal", "watch"]


@dataclass(frozen=True)
class RunContext:
    """What an intervention can see while it acts on one batch of examples.

    Attributes:
        adapter: The model, behind one interface to its layers and hook points.
        recorded: The activations that it asked for, by where they come from and then by site.
        differs: The positions at which the base and the source run can differ: from the first differing token on.
        unpadded: The positions that can affect the metric.
        selected: The positions at which the user wants it to act.
        columns: In a sweep by position, the column of the result in which each position counts, so that prompts of
            different lengths line up. None if columns are the positions themselves.
        scratch: For values that one of its edits passes to a later one. It lasts for one run.
    """

    adapter: Adapter
    recorded: Mapping[str, Activations]
    differs: Bool[Tensor, "example pos"]
    unpadded: Bool[Tensor, "example pos"]
    selected: Bool[Tensor, "example pos"]
    columns: Int[Tensor, "example pos"] | None = None
    scratch: dict[Any, Any] = field(default_factory=dict)

    @classmethod
    def for_any_input(cls, adapter: Adapter, recorded: Mapping[str, Activations]) -> "RunContext":
        """The context of an intervention that acts alike at every position, and so fits inputs of any shape."""
        everywhere = torch.ones(1, 1, dtype=torch.bool, device=adapter.device)
        return cls(adapter, recorded, differs=everywhere, unpadded=everywhere, selected=everywhere)


@dataclass(frozen=True)
class Edit:
    """One hook of an intervention.

    To give one head an input of its own, a layer's attention can be run extra times just before its real pass. The
    output of an extra pass is dropped, so an edit in it only leaves values in `context.scratch`.

    Attributes:
        site: Where it acts.
        change: From the activation and the context to a new activation, or to None, which changes nothing.
        stage: The pass in which it acts.
            "run": the real pass.
            "preview": an extra pass whose input is changed, at "ln1_out", to get its queries, keys or values.
            "rehearsal": an extra pass on the real input, in which queries, keys or values are replaced.
            "watch": no pass. It changes only the value that is recorded or measured.
        pass_index: Tells apart the extra passes of one layer, which run in this order.
        overwrites: Whether `change` ignores the activation's value, so that the model need not compute it.
    """

    site: Site
    change: Callable[[Tensor, RunContext], Tensor | None]
    stage: Stage = "run"
    pass_index: int = 0
    overwrites: bool = False


class Intervention(ABC):
    """A change to a run. Only `edits` must be written; the other methods help to prepare and speed up the run."""

    @abstractmethod
    def edits(self) -> Iterable[Edit]:
        """Its hooks, each at its site."""

    def reads(self) -> Iterable[Reading]:
        """The activations that its edits look up in `context.recorded`."""
        return ()

    def edited_positions(self, context: RunContext) -> Bool[Tensor, "example pos"]:
        """The positions that it may change. Those before the first of them need not be computed again."""
        return torch.ones_like(context.differs)

    def preliminary(self) -> "Intervention | None":
        """Another intervention to run first, in a pass of its own, only to fill this one's `context.scratch`."""
        return None

    def scratch_bytes(self, adapter: Adapter, length: int) -> int:
        """The most that it keeps in `context.scratch` for one example of this length."""
        return 0

    def require_possible(self, adapter: Adapter) -> None:  # noqa: B027
        """Refuses a model on which it would not be exact."""


@dataclass(frozen=True)
class Combined(Intervention):
    """Several interventions in the same run. They must not need `context.scratch`."""

    interventions: tuple[Intervention, ...]

    def edits(self) -> list[Edit]:
        return [edit for intervention in self.interventions for edit in intervention.edits()]

    def reads(self) -> list[Reading]:
        return [reading for intervention in self.interventions for reading in intervention.reads()]

    def edited_positions(self, context: RunContext) -> Bool[Tensor, "example pos"]:
        return torch.stack([intervention.edited_positions(context) for intervention in self.interventions]).any(0)
