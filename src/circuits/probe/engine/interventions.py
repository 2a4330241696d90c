"""Interventions, as values. Each changes one run (the base) with activations from the other (the source)."""

from dataclasses import dataclass
from typing import Literal

from circuits.probe.heads import Head
from circuits.probe.model.wiring import HEAD_SITES, Site

Fill = Literal["resample", "zero", "mean"]


@dataclass(frozen=True)
class Patch:
    """Replaces cells of one site: (layer, head) for `z`, `q`, `k` and `v`, (layer, position) for `resid` and `mlp`."""

    site: str
    cells: tuple[tuple[int, int], ...]
    fill: Fill = "resample"

    @property
    def sites(self) -> set[Site]:
        """What must be known of the source run."""
        return {(self.site, layer) for layer, _ in self.cells}

    @property
    def first_layer(self) -> int:
        return min(layer for layer, _ in self.cells)

    @property
    def first_position(self) -> int:
        return 0 if self.site in HEAD_SITES else min(position for _, position in self.cells)


@dataclass(frozen=True)
class Path:
    """The receivers compute their `q`, `k` or `v` as if the senders had written what they write in the source run.

    Only the direct path through the residual stream changes: every other head and MLP, and the receivers'
    other two inputs, read the stream as it is.
    """

    senders: tuple[Head, ...]
    receivers: tuple[Head, ...]
    into: str

    first_position = 0
    fill = "resample"

    @property
    def sites(self) -> set[Site]:
        return {("z", head.layer) for head in self.senders}

    @property
    def reached(self) -> tuple[Head, ...]:
        """The receivers that come after some sender."""
        return tuple(head for head in self.receivers if head.layer > min(self.senders).layer)

    @property
    def first_layer(self) -> int:
        return min(self.reached or self.receivers).layer


Intervention = Patch | Path
