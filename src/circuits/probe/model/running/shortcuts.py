"""Making a patched run faster, by leaving out the work whose result is already known or is never read.

The model's forward pass still runs from its embedding to its logits, so it makes its own masks and rotary angles.
Within it:

- Blocks before the first patched one are skipped, and that block starts from the recorded residual stream.
- A linear layer computes only the rows that can both change and affect the result. A row is one position of one
  example. A skipped row's keys and values come from the recorded run. Its other activations are NaN, so that a module
  which reads them after all spoils the logits, and is noticed. With gradients on, they are zero and not NaN.
- Attention that runs several times in one layer, as in path patching, does not repeat its projections.

The recorded run is the unpatched run of the same prompts. A site is the name of an activation with a layer, such as
`("z", 3)`; "resid" is TransformerLens's `resid_pre`. `adapter` wraps the model, and a layer's `layouts` has an entry,
with the shape, for each site that the layer has. Every change to the model is undone when the `with` block ends.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from circuits.probe.model.bridge import capabilities
from circuits.probe.model.bridge.adapter import Activations, Adapter, Site
from circuits.probe.model.bridge.layers import SITE_ORDER
from circuits.probe.model.pytorch.temporary_hooks import output_hook, wrap_forward

Forward = Callable[..., Tensor]
_MAX_SELECTED_SHARE = 0.97  # Above this share of rows, picking them out costs more than computing them all.


@dataclass(frozen=True, eq=False)
class Rows:
    """Some rows of a batch. Finding their indices makes the host wait for a GPU, so it is done only once."""

    mask: Bool[Tensor, "batch pos"]

    @cached_property
    def selected(self) -> Int[Tensor, "row"]:
        return self.mask.flatten().nonzero()[:, 0]

    @cached_property
    def skipped(self) -> Int[Tensor, "other_row"]:
        return (~self.mask).flatten().nonzero()[:, 0]


@dataclass(frozen=True)
class Plan:
    """What one run has to compute.

    Attributes:
        computed_rows: The rows that must be computed. A model that fails `can_skip_rows` computes the others too.
        read_rows: The rows whose logits are read. In the last layer, only these need queries and an MLP.
        start: The first site at which the run differs from the recorded one. None to run from the embedding.
        base: The activations of the recorded run. The batch holds one or more whole copies of that run's examples.
            With None, the keys and values of skipped rows are zero.
        last_layer: The layer after which all blocks are skipped, in a run whose logits are not needed.
        supplied: The sites that a hook overwrites without reading them, and which are therefore not computed.
    """

    computed_rows: Rows
    read_rows: Rows
    start: Site | None = None
    base: Activations | None = None
    last_layer: int | None = None
    supplied: Collection[Site] = ()


def can_skip_layers(adapter: Adapter) -> bool:
    """Say whether each block is given only the residual stream, and not the keys of an earlier block too."""
    has_inputs = all("resid" in layer.layouts for layer in adapter.layers)
    has_own_keys = all("k" in layer.layouts for layer in adapter.layers if layer.n_heads)
    return has_inputs and has_own_keys


def can_skip_rows(adapter: Adapter) -> bool:
    """Say whether positions meet only in attention, through keys and values that come straight from linear layers.

    A convolution or a recurrent layer reads every row. In multi-head latent attention (MLA, as in DeepSeek), keys and
    values are expanded from one compressed vector, and have no linear layer of their own.
    """
    if any(layer.mixes_positions for layer in adapter.layers):
        return False
    return all(layer.has_qkv_projections for layer in adapter.layers if layer.n_heads)


def sites_needed_to_resume(adapter: Adapter, start: Site) -> set[Site]:
    """Return the sites that `Plan.base` must hold for a run that first differs from it at `start`."""
    _, first_layer = start
    keys_and_values = {(name, layer) for name, layer in adapter.sites("k", "v") if layer >= first_layer}
    sites = {("resid", first_layer), *keys_and_values}
    if ("z", first_layer) in adapter.sites("z"):
        sites.add(("z", first_layer))
    return sites


def attention_is_unchanged(start: Site, layer: int) -> bool:
    """Say whether a layer's attention has computed `z` before the first change, which is at `start`."""
    start_name, start_layer = start
    return (layer, SITE_ORDER.index("z")) <= (start_layer, SITE_ORDER.index(start_name))


@contextmanager
def following_plan(adapter: Adapter, plan: Plan) -> Iterator[None]:
    """Make the runs inside the `with` block compute only what the plan asks for."""
    first_layer = 0 if plan.start is None else plan.start[1]
    last_layer = adapter.n_layers - 1 if plan.last_layer is None else plan.last_layer
    output_lengths = capabilities.block_output_lengths(adapter)  # A skipped block must return a tuple of this length.
    with ExitStack() as stack:
        shortcuts = _LayerShortcuts(adapter, plan, stack)
        for layer in (*range(first_layer), *range(last_layer + 1, adapter.n_layers)):
            stack.enter_context(adapter.skipping_block(layer, output_lengths[layer]))
        if plan.start is not None:
            shortcuts.take_from_record(("resid", first_layer))
        for layer in range(first_layer, last_layer + 1):
            shortcuts.skip_rows(layer)
        yield


@contextmanager
def projections_shared(
    adapter: Adapter, layer: int, stage: Callable[[], str], previewed: Callable[[str], bool]
) -> Iterator[None]:
    """Spare the extra passes of a layer's attention the projections that they do not need.

    To patch a path into the keys of L5H1 alone, path patching cannot just overwrite that head's keys: other heads may
    share them (grouped-query attention) or be normalised with them. So layer 5's attention runs three times, and
    `stage()` names the current pass:

    1. The "preview" runs on the patched residual stream, to get the patched keys. Of "q", "k" and "v", it computes only
       those for which `previewed(name)` is true. The others are zero.
    2. The "rehearsal" runs on the real stream with those keys given to every head, to get the patched `z` of L5H1.
    3. The "run" is the real pass, into which only that head's `z` is copied. It reuses the projections to q, k and v
       that the rehearsal computed, and it alone applies W_O.
    """
    attention = adapter.blocks[layer].attn
    info = adapter.layers[layer]
    projections: dict[str, Tensor] = {}

    def project(into: str, forward: Forward, normed: Tensor) -> Tensor:
        """Stand in for the linear layer that projects the normalised stream `into` "q", "k" or "v"."""
        if stage() == "preview":
            if previewed(into):
                return forward(normed)
            return normed.new_zeros(*normed.shape[:-1], info.layouts[into].raw_width)
        if into not in projections:
            projections[into] = forward(normed)
        return projections.pop(into) if stage() == "run" else projections[into].clone()

    def project_output(forward: Forward, z: Tensor) -> Tensor:
        return forward(z) if stage() == "run" else z.new_zeros(*z.shape[:-1], adapter.d_model)

    with ExitStack() as stack:
        if info.has_qkv_projections:
            for into in "qkv":
                stack.enter_context(wrap_forward(getattr(attention, into).original_component, partial(project, into)))
        stack.enter_context(wrap_forward(attention.o.original_component, project_output))
        yield


class _LayerShortcuts:
    """Applies a plan to the layers that run. Its changes to the model last until `stack` is closed."""

    def __init__(self, adapter: Adapter, plan: Plan, stack: ExitStack) -> None:
        self.adapter = adapter
        self.plan = plan
        self.stack = stack
        # The rows that really are computed: those of the plan, or None for all, if this model cannot skip any.
        self.live_rows = _RowSelection(adapter, plan.computed_rows) if can_skip_rows(adapter) else None
        self.read_rows = None if adapter.layers[-1].mixes_positions else _RowSelection(adapter, plan.read_rows)

    @cached_property
    def no_rows(self) -> "_RowSelection":
        return _RowSelection(self.adapter, Rows(torch.zeros_like(self.plan.computed_rows.mask)))

    def take_from_record(self, site: Site) -> None:
        """Replace the activation at a site with the recorded one."""

        def recorded(activation: Tensor) -> Tensor:
            assert self.plan.base is not None
            base = self.plan.base[site].to(activation.device)
            copies = len(self.plan.computed_rows.mask) // len(base)
            return base.flatten(2).repeat(copies, 1, 1).view(activation.shape)

        self.stack.enter_context(output_hook(self.adapter.hook_point(*site), recorded))

    def skip_rows(self, layer: int) -> None:
        """Restrict the layer's projections and its MLP to the rows that are needed."""
        plan = self.plan
        block = self.adapter.blocks[layer]
        info = self.adapter.layers[layer]
        output_rows = self.read_rows if layer == self.adapter.n_layers - 1 else self.live_rows
        z_is_recorded = plan.start is not None and attention_is_unchanged(plan.start, layer)

        if info.has_qkv_projections:
            query_rows = self.no_rows if z_is_recorded else output_rows
            key_rows = self.no_rows if z_is_recorded else self.live_rows
            self._restrict(("q", layer), query_rows, [block.attn.q], block.attn.q)
            for name in ("k", "v"):
                linear = getattr(block.attn, name)
                # Never NaN: the mask hides a key by adding to its score, which would leave it NaN.
                fill = plan.base[name, layer] if plan.base else 0.0
                self._restrict((name, layer), key_rows, [linear], linear, fill)
        if info.n_heads:
            if z_is_recorded:
                self.take_from_record(("z", layer))
            self._restrict(("attn_out", layer), output_rows, [block.attn.o], block.attn.o)
        # The MLP is left out only if a hook overwrites "resid_post", the block's output, which it is added to.
        if "mlp" in info.layouts and "mlp" in block._modules and _is_dense(block.mlp):
            input_linears = [block.mlp._modules[name] for name in block.mlp.submodules if name != "out"]
            self._restrict(("resid_post", layer), output_rows, input_linears, block.mlp._modules["out"])

    def _restrict(
        self,
        site: Site,
        rows: "_RowSelection | None",
        input_linears: list[Any],
        output_linear: Any,
        fill: Tensor | float = torch.nan,
    ) -> None:
        """Restrict the linear layers that lead to `site` to some rows, or to none if a hook will overwrite the site.

        The rows are picked out at `input_linears` and put back after `output_linear`, which may be the same layer.
        """
        if site in self.plan.supplied:
            self._leave_out(site, input_linears, output_linear)
            return
        if rows is None or len(rows.selected) > _MAX_SELECTED_SHARE * rows.n_rows:
            return
        # These wrap the modules inside TransformerLens's hook points, so hooks go on seeing whole tensors.
        for linear in input_linears:
            self.stack.enter_context(wrap_forward(linear.original_component, rows.gather_input))
        self.stack.enter_context(wrap_forward(output_linear.original_component, partial(rows.scatter_output, fill)))

    def _leave_out(self, site: Site, input_linears: list[Any], output_linear: Any) -> None:
        """Make these linear layers compute nothing. The site gets whatever the memory held, with no gradient."""
        name, layer = site
        width = self.adapter.layers[layer].layouts[name].raw_width

        def unset(width: int, _forward: Forward, layer_input: Tensor) -> Tensor:
            return layer_input.new_empty(*layer_input.shape[:-1], width)

        for linear in input_linears:
            if linear is not output_linear:
                self.stack.enter_context(wrap_forward(linear.original_component, partial(unset, 0)))
        self.stack.enter_context(wrap_forward(output_linear.original_component, partial(unset, width)))


def _is_dense(mlp: Any) -> bool:
    """Say whether an MLP is two or three linear layers. Any other, such as a mixture of experts, runs on all rows."""
    if set(mlp.submodules) not in ({"in", "out"}, {"gate", "in", "out"}):
        return False
    return all(getattr(mlp._modules.get(name), "original_component", None) is not None for name in mlp.submodules)


class _RowSelection:
    """Some rows of a batch, with wrappers for a linear layer's `forward` that pick them out and put them back."""

    def __init__(self, adapter: Adapter, rows: Rows) -> None:
        self.n_rows = rows.mask.numel()
        self.selected = rows.selected
        self.skipped = rows.skipped
        # On some CPUs a quantised layer ends the process if it gets no rows, so it gets one row of zeros.
        self.needs_dummy_row = bool(adapter.quantisation) and len(self.selected) == 0
        # The latest input and its selected rows, kept because W_Q, W_K and W_V read one input, as do W_gate and W_in.
        self.latest_input: Tensor | None = None
        self.latest_rows: Tensor | None = None

    def gather_input(self, forward: Forward, full_input: Tensor) -> Tensor:
        """Run a linear layer on the selected rows of its input."""
        if full_input is not self.latest_input:
            self.latest_input = full_input
            self.latest_rows = full_input.reshape(self.n_rows, -1).index_select(0, self.selected.to(full_input.device))
        if self.needs_dummy_row:
            return forward(full_input.new_zeros(1, full_input.shape[-1]))
        return forward(self.latest_rows)

    def scatter_output(self, fill: Tensor | float, forward: Forward, layer_input: Tensor) -> Tensor:
        """Run a linear layer that gives the selected rows, and spread them over an output of the full size.

        The skipped rows get `fill`: a recorded activation, or a number.
        """
        rows = forward(layer_input)
        if self.needs_dummy_row:
            rows = rows[:0]
        skipped = self.skipped.to(rows.device)
        output = rows.new_empty(self.n_rows, rows.shape[-1]).index_copy_(0, self.selected.to(rows.device), rows)
        if isinstance(fill, Tensor):
            recorded = fill.flatten(2).flatten(0, 1)  # [row, width]
            # The batch may be several copies of the recorded examples. The modulo finds a row's place in its copy.
            output.index_copy_(0, skipped, recorded[self.skipped % len(recorded)].to(rows.device))
        else:
            # Zero under gradients: a backward pass would spread NaN even from rows that the forward pass never reads.
            output.index_fill_(0, skipped, 0.0 if torch.is_grad_enabled() else fill)
        assert self.latest_input is not None
        return output.view(*self.latest_input.shape[:-1], -1)
