"""Work that a run need not do, left out of the bridge's own forward pass.

The model still runs from its embedding to its logits, so that its masks and rotary angles are its own. On the way:

- blocks before the first patched one are skipped, and that block starts from the recorded stream;
- a linear layer computes only the rows (example, position) that can both change and matter. The keys and values
  of other rows come from the record. Their other activations are NaN, so that a module which reads them after all
  spoils the logits, and is noticed.

Everything is undone when the block ends, however it ends.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool
from torch import Tensor

from circuits.probe.model.bridge import capabilities
from circuits.probe.model.bridge.adapter import Activations, Adapter, Site
from circuits.probe.model.bridge.layers import SITE_ORDER
from circuits.probe.model.pytorch.temporary_hooks import output_hook, wrap_forward

Forward = Callable[..., Tensor]
_DENSE_ENOUGH = 0.97  # Above this share of rows, picking them out costs more than computing them all.


@dataclass(frozen=True)
class Plan:
    """`live` rows are computed, and in the last layer only those `read`. A run that differs from a recorded one
    from the site `start` on takes the rest from `base`, of whose examples the batch holds whole copies."""

    live: Bool[Tensor, "batch pos"]
    read: Bool[Tensor, "batch pos"]
    start: Site | None = None
    base: Activations | None = None
    last_layer: int | None = None  # For a run whose logits are not wanted.
    supplied: Collection[Site] = ()  # A hook will replace these unseen.


def can_skip_layers(adapter: Adapter) -> bool:
    """Blocks can be skipped only if each is given nothing but the stream, and not an earlier one's keys."""
    return all("resid" in layer.layouts and (not layer.heads or "k" in layer.layouts) for layer in adapter.layers)


def can_skip_rows(adapter: Adapter) -> bool:
    """A convolution or a recurrent layer reads every row, and latent keys are no linear layer's output."""
    return all(not layer.mixes_positions and (layer.has_qkv_projections or not layer.heads) for layer in adapter.layers)


def sites_needed_to_resume(adapter: Adapter, start: Site) -> set[Site]:
    """What `planned` takes from the record."""
    later = {site for site in adapter.sites("k", "v") if site[1] >= start[1]}
    return {("resid", start[1]), *later} | ({("z", start[1])} & set(adapter.sites("z")))


def attention_is_unchanged(start: Site, layer: int) -> bool:
    """Whether this layer's attention comes before any change."""
    return (layer, SITE_ORDER.index("z")) <= (start[1], SITE_ORDER.index(start[0]))


@contextmanager
def following_plan(adapter: Adapter, plan: Plan) -> Iterator[None]:
    def from_record(site: Site, raw: Tensor) -> Tensor:
        assert plan.base is not None
        value = plan.base[site].to(raw.device)
        return value.flatten(2).repeat(len(plan.live) // len(value), 1, 1).view(raw.shape)

    first, returns = plan.start[1] if plan.start else 0, capabilities.block_output_lengths(adapter)
    everything = torch.ones_like(plan.live)
    live, none = _Rows(adapter, plan.live if can_skip_rows(adapter) else everything), _Rows(adapter, ~everything)
    read = _Rows(adapter, everything if adapter.layers[-1].mixes_positions else plan.read)

    def rows(site: Site, otherwise: "_Rows") -> "_Rows":
        return _Rows(adapter, ~everything, unseen=True) if site in plan.supplied else otherwise

    with ExitStack() as stack:
        stop = adapter.n_layers if plan.last_layer is None else plan.last_layer + 1
        for at in (*range(first), *range(stop, adapter.n_layers)):
            stack.enter_context(adapter.skipping_block(at, returns[at]))
        if plan.start:
            stack.enter_context(output_hook(adapter.hook_point("resid", first), partial(from_record, ("resid", first))))
        for at in range(first, stop):
            block, layer = adapter.blocks[at], adapter.layers[at]
            known = plan.start is not None and attention_is_unchanged(plan.start, at)
            keys, queries = none if known else live, read if at == adapter.n_layers - 1 else live
            if layer.has_qkv_projections:
                rows(("q", at), none if known else queries).restrict(stack, [block.attn.q], block.attn.q)
                for site in ("k", "v"):  # Never NaN: the mask hides a key by adding to its score.
                    linear = getattr(block.attn, site)
                    rows((site, at), keys).restrict(stack, [linear], linear, plan.base[site, at] if plan.base else 0.0)
            if layer.heads:
                if known:
                    stack.enter_context(output_hook(adapter.hook_point("z", at), partial(from_record, ("z", at))))
                rows(("attn_out", at), queries).restrict(stack, [block.attn.o], block.attn.o)
            if "mlp" in layer.layouts and "mlp" in block._modules and (parts := _dense_mlp(block.mlp)):
                rows(("resid_post", at), queries).restrict(stack, *parts)
        yield


@contextmanager
def projections_shared(
    adapter: Adapter, layer: int, stage: Callable[[], str], previewed: Callable[[str], bool]
) -> Iterator[None]:
    """Attention that runs several times projects its real input once, another input only to the sites
    `previewed`, and its output only in the end."""
    attention, points = adapter.blocks[layer].attn, adapter.layers[layer].layouts
    made: dict[str, Tensor] = {}

    def once(site: str, own: Forward, stream: Tensor) -> Tensor:
        if stage() == "preview":
            width = points[site].count * points[site].width * (1 + points[site].gated)
            return own(stream) if previewed(site) else stream.new_zeros(*stream.shape[:-1], width)
        if site not in made:
            made[site] = own(stream)
        return made.pop(site) if stage() == "run" else made[site].clone()

    def output(own: Forward, z: Tensor) -> Tensor:
        return own(z) if stage() == "run" else z.new_zeros(*z.shape[:-1], adapter.d_model)

    with ExitStack() as stack:
        for site in "qkv" if adapter.layers[layer].has_qkv_projections else ():
            stack.enter_context(wrap_forward(getattr(attention, site).original_component, partial(once, site)))
        stack.enter_context(wrap_forward(attention.o.original_component, output))
        yield


def _dense_mlp(mlp: Any) -> tuple[list[Any], Any] | None:
    """The linear layers that open and close an MLP. Mixtures of experts and fused gates simply run on all rows."""
    names = {name for name in mlp.submodules if getattr(mlp._modules.get(name), "original_component", None) is not None}
    if names != set(mlp.submodules) or names not in ({"in", "out"}, {"gate", "in", "out"}):
        return None
    return [mlp._modules[name] for name in names - {"out"}], mlp._modules["out"]


class _Rows:
    def __init__(self, adapter: Adapter, mask: Bool[Tensor, "batch pos"], unseen: bool = False) -> None:
        self.total, self.unseen = mask.numel(), unseen
        self.index, self.others = (rows.flatten().nonzero()[:, 0] for rows in (mask, ~mask))
        self.whole = self.picked = self.index
        # On some CPUs a quantised layer ends the process if it gets no rows, so it gets one of zeros.
        self.padded = bool(adapter.quantisation) and not len(self.index)

    def restrict(self, stack: ExitStack, firsts: list[Any], last: Any, rest: Tensor | float = torch.nan) -> None:
        """From the linear layers `firsts` to `last`, only these rows pass. The others leave as a number, or as
        they are in a recorded activation; if `unseen`, as whatever the memory held."""
        if len(self.index) > _DENSE_ENOUGH * self.total:
            return

        def gather(own: Forward, whole: Tensor) -> Tensor:
            # Queries, keys and values are made of one input, and so are the two halves of a gated MLP.
            if self.whole is not whole:
                self.whole, self.picked = (
                    whole,
                    whole.reshape(self.total, -1).index_select(0, self.index.to(whole.device)),
                )
            return own(whole.new_zeros(1, whole.shape[-1]) if self.padded else self.picked)

        def scatter(own: Forward, given: Tensor) -> Tensor:
            rows = own(given)[: len(self.index)] if self.padded else own(given)
            index, others = self.index.to(rows.device), self.others.to(rows.device)
            whole = rows.new_empty(self.total, rows.shape[-1]).index_copy_(0, index, rows)
            if self.unseen:
                whole = whole.detach()
            elif isinstance(rest, Tensor):
                recorded = rest.flatten(2).flatten(0, 1)
                whole.index_copy_(0, others, recorded[self.others % len(recorded)].to(rows.device))
            else:
                # A backward pass would spread NaN from rows that no forward pass reads.
                whole.index_fill_(0, others, 0.0 if torch.is_grad_enabled() else rest)
            return whole.view(*self.whole.shape[:-1], -1)

        # Just inside the bridge's hook points, which go on seeing whole tensors.
        for linear in firsts:
            stack.enter_context(wrap_forward(linear.original_component, gather))
        stack.enter_context(wrap_forward(last.original_component, scatter))
