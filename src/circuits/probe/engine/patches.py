"""Ablation and activation patching: cells of one site are replaced."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from jaxtyping import Bool
from torch import Tensor

from circuits.probe.engine.interventions import Edit, Intervention, Reading, Scene
from circuits.probe.model.layers import HEAD_SITES

Fill = Literal["resample", "zero", "mean"]
_TAKEN_FROM = {"resample": "source", "mean": "mean"}


@dataclass(frozen=True)
class Patch(Intervention):
    """Cells are (layer, head) for `z`, `q`, `k` and `v`, and (layer, position) for `resid` and `mlp`."""

    site: str
    cells: tuple[tuple[int, int], ...]
    fill: Fill = "resample"

    def edits(self) -> Iterator[Edit]:
        for layer in {layer for layer, _ in self.cells}:
            yield Edit((self.site, layer), partial(self._replace, layer))

    def reads(self) -> list[Reading]:
        return [(_TAKEN_FROM[self.fill], edit.site) for edit in self.edits() if self.fill != "zero"]

    def changes(self, scene: Scene) -> Bool[Tensor, "example pos"]:
        changed = scene.differs | (self.fill != "resample")
        if self.site in HEAD_SITES:
            return changed
        position = torch.arange(changed.shape[1], device=changed.device)
        return changed & torch.isin(position, position.new_tensor([position for _, position in self.cells]))

    def _replace(self, layer: int, value: Tensor, scene: Scene) -> Tensor:
        axis = 2 if self.site in HEAD_SITES else 1
        indices = [index for at, index in self.cells if at == layer and index < value.shape[axis]]
        cells: Any = (*[slice(None)] * axis, indices)
        value = value.clone()
        value[cells] = 0 if self.fill == "zero" else scene.records[_TAKEN_FROM[self.fill]][self.site, layer][cells]
        return value
