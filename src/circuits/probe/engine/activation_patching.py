"""Ablation and activation patching: cells of one site are replaced."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal, get_args

import torch
from jaxtyping import Bool
from torch import Tensor

from circuits.probe.engine.interventions import Combined, Edit, Intervention, Reading, RunContext
from circuits.probe.model.bridge.adapter import output_site
from circuits.probe.model.bridge.layers import PER_HEAD_SITES
from circuits.probe.nodes import AnyNode, Head

Fill = Literal["resample", "zero", "mean", "position_mean"]
_TAKEN_FROM = {"resample": "source", "mean": "mean", "position_mean": "position_mean"}
FILLS = get_args(Fill)


@dataclass(frozen=True)
class Patch(Intervention):
    """Cells are (layer, head) for `z`, `q`, `k` and `v`, and (layer, column) for `resid` and `mlp`. A column is a
    position, unless the context says which positions of the rows belong together.

    With None in second place, a cell is the whole of its layer.
    """

    site: str
    cells: tuple[tuple[int, int | None], ...]
    fill: Fill = "resample"

    def edits(self) -> Iterator[Edit]:
        for layer in {layer for layer, _ in self.cells}:
            yield Edit((self.site, layer), partial(self._replace, layer))

    def reads(self) -> list[Reading]:
        return [(_TAKEN_FROM[self.fill], edit.site) for edit in self.edits() if self.fill != "zero"]

    def changes(self, context: RunContext) -> Bool[Tensor, "example pos"]:
        changed = context.chosen & (context.differs | (self.fill != "resample"))
        if self.site in PER_HEAD_SITES:
            return changed
        return changed & self._in_columns([column for _, column in self.cells], context)

    def _replace(self, layer: int, value: Tensor, context: RunContext) -> Tensor:
        indices = [index for at, index in self.cells if at == layer]
        if self.site in PER_HEAD_SITES:
            cells = context.chosen[..., None] & self._among(indices, value.shape[2], value.device)
        else:
            cells = context.chosen & self._in_columns(indices, context)
        fill = 0 if self.fill == "zero" else context.records[_TAKEN_FROM[self.fill]][self.site, layer]
        return value.where(~cells[..., None], fill)

    def _in_columns(self, columns: list[int | None], context: RunContext) -> Bool[Tensor, "*example pos"]:
        if context.columns is None or None in columns:
            return self._among(columns, context.chosen.shape[1], context.chosen.device)
        return torch.isin(context.columns, context.columns.new_tensor(columns))

    @staticmethod
    def _among(indices: list[int | None], size: int, device: torch.device) -> Bool[Tensor, "size"]:
        wanted = set(indices)
        return torch.tensor([None in wanted or index in wanted for index in range(size)], device=device)


def ablation(nodes: Iterable[AnyNode], fill: Fill = "resample") -> Intervention:
    """Of the outputs of heads, MLPs and the embedding."""
    cells: dict[str, list[tuple[int, int | None]]] = {}
    for node in nodes:
        site, layer = output_site(node)
        cells.setdefault(site, []).append((layer, node.head if isinstance(node, Head) else None))
    return Combined(tuple(Patch(site, tuple(own), fill) for site, own in cells.items()))
