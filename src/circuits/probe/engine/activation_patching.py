"""Activation patching and ablation: some heads' or positions' activations are replaced.

The replacement is the same activation in the other run of the pair ("resample"), zero, or a mean over the other run's
prompts: over all their tokens ("mean"), or at the same position ("position_mean").

A *site* is a hook point's name and its layer, such as ("z", 3). An `Edit` is one hook at a site. Its `context` holds
the recorded activations, the positions that the user `selected`, and those at which the two runs can differ.
"""

from collections import defaultdict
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

Method = Literal["resample", "zero", "mean", "position_mean"]
METHODS = get_args(Method)
_RECORDED_AS = {"resample": "source", "mean": "mean", "position_mean": "position_mean"}  # Keys of `context.recorded`.


@dataclass(frozen=True)
class Patch(Intervention):
    """Replaces parts of one kind of activation.

    Attributes:
        site: The activation's name: "z", "q", "k" or "v" of heads, or the whole "resid" or "mlp" of a layer.
        cells: The parts, as (layer, head) or (layer, position). With None in second place it is the whole layer.
            If `context.columns` labels each example's positions, a label stands in place of the position. So one cell
            can mean "the last token" in prompts of different lengths.
        method: What replaces them.
    """

    site: str
    cells: tuple[tuple[int, int | None], ...]
    method: Method = "resample"

    def edits(self) -> Iterator[Edit]:
        for layer in {layer for layer, _ in self.cells}:
            yield Edit((self.site, layer), partial(self._replace, layer))

    def reads(self) -> list[Reading]:
        if self.method == "zero":
            return []
        return [(_RECORDED_AS[self.method], edit.site) for edit in self.edits()]

    def edited_positions(self, context: RunContext) -> Bool[Tensor, "example pos"]:
        edited = context.selected
        if self.method == "resample":  # Where the two runs agree, it replaces a value by itself.
            edited = edited & context.differs
        if self.site not in PER_HEAD_SITES:
            edited = edited & _position_mask([position for _, position in self.cells], context)
        return edited

    def _replace(self, layer: int, activation: Tensor, context: RunContext) -> Tensor:
        indices = [index for cell_layer, index in self.cells if cell_layer == layer]
        if self.site in PER_HEAD_SITES:
            n_heads = activation.shape[2]
            is_replaced = context.selected[..., None] & _index_mask(indices, n_heads, context.selected.device)
        else:
            is_replaced = context.selected & _position_mask(indices, context)
        is_kept = ~is_replaced[..., None].to(activation.device)
        if self.method == "zero":
            return activation.where(is_kept, 0)
        replacement = context.recorded[_RECORDED_AS[self.method]][self.site, layer]
        return activation.where(is_kept, replacement.to(activation))


def ablation(nodes: Iterable[AnyNode], method: Method = "resample") -> Intervention:
    """The intervention that replaces the outputs of these heads, MLPs or the embedding, all in the same run."""
    cells_by_site: dict[str, list[tuple[int, int | None]]] = defaultdict(list)
    for node in nodes:
        site, layer = output_site(node)
        head = node.head if isinstance(node, Head) else None
        cells_by_site[site].append((layer, head))
    return Combined(tuple(Patch(site, tuple(cells), method) for site, cells in cells_by_site.items()))


def _position_mask(positions: list[int | None], context: RunContext) -> Bool[Tensor, "*example pos"]:
    if context.columns is None or None in positions:
        return _index_mask(positions, context.selected.shape[1], context.selected.device)
    return torch.isin(context.columns, context.columns.new_tensor(positions))


def _index_mask(indices: list[int | None], size: int, device: torch.device) -> Bool[Tensor, "size"]:
    """True at these indices, or everywhere if one of them is None."""
    index_set = set(indices)
    return torch.tensor([None in index_set or index in index_set for index in range(size)], device=device)
