"""Path patching (Wang et al. 2022): patch the effect of some senders on some receivers, and on nothing else.

Senders are heads, MLPs or the embedding. Receivers are heads, MLPs or the logits. There are two recorded runs: the base
run, which is patched, and the source run, which supplies the senders' outputs. As in an ablation, a `method` may put
zero or a mean over the source prompts in the place of those outputs.

1. Find how the residual stream changes at each receiver when the senders give their source outputs. For a direct path,
   that is the sum of the changes in their outputs. For a path through other nodes, it takes a first run in which the
   senders are patched, the nodes on the path recompute, and all others are frozen at their base outputs.
2. Run the base prompts, and add that change to what the receivers read.

For a receiving head, step 2 runs its layer's attention three times. The first extra pass (the stage "preview") runs on
the changed stream, and gives the queries, keys or values. The second (the stage "rehearsal") gives those to *every*
head. The real pass then takes only the receivers' `z` from it. Writing to one head's key instead would reach its whole
group under grouped-query attention, and every other head too if one norm spans all heads (OLMo 2).

Hooks are placed at sites, which are pairs such as `("z", layer)`. They hand values to each other in `context.scratch`.
Some models scale a layer's output or the residual stream by constants. `residual_sum.multipliers` measures those.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

from jaxtyping import Bool, Float
from torch import Tensor

from circuits.errors import require
from circuits.probe.engine.activation_patching import Method, ablation
from circuits.probe.engine.interventions import Edit, Intervention, Reading, RunContext
from circuits.probe.model.anatomy import residual_sum
from circuits.probe.model.bridge.adapter import Adapter, Site, output_site
from circuits.probe.model.running import memory_estimates
from circuits.probe.nodes import LOGITS, AnyNode, Head, OtherNode, depth


@dataclass(frozen=True)
class PathPatch(Intervention):
    """Makes the receivers read the residual stream as if the senders had given their source outputs.

    The receivers' outputs then flow on, so a later receiver sees an earlier one's change. Build one with `path_patch`.

    Attributes:
        into: Which inputs of a receiving head are patched: "q", "k", "v", or several, such as "kq".
        frozen: The sites that keep their base values in the first run. None for a direct path, which has no first run.
        unfrozen_heads: The heads that recompute in the first run, though the rest of their layer's `z` is frozen.
        method: What replaces the senders' outputs on these paths.
    """

    senders: tuple[AnyNode, ...]
    receivers: tuple[AnyNode, ...]
    into: str
    n_layers: int = 0
    frozen: tuple[Site, ...] | None = None
    unfrozen_heads: tuple[Head, ...] = ()
    method: Method = "resample"

    @property
    def reached_receivers(self) -> tuple[AnyNode, ...]:
        """The receivers that come after some sender."""
        return tuple(node for node in self.receivers if depth(node) > min(map(depth, self.senders)))

    @property
    def input_sites(self) -> set[Site]:
        """Where the receivers read the residual stream: heads at "resid", MLPs at "mlp_in", logits at "resid_post"."""
        sites = set()
        for node in self.reached_receivers:
            if isinstance(node, Head):
                sites.add(("resid", node.layer))
            elif node == LOGITS:
                sites.add(("resid_post", self.n_layers - 1))
            else:
                sites.add(("mlp_in", node.layer))
        return sites

    def edits(self) -> Iterator[Edit]:
        for site in self.input_sites:
            name, layer = site
            if name != "resid_post":
                yield Edit(("resid", layer), partial(_save, "resid"))
            if name == "resid":
                yield from self._attention_edits(layer)
            else:
                yield Edit(site, partial(self._patch_input, site))

    def reads(self) -> list[Reading]:
        base_outputs = [("base", output_site(node)) for node in self.senders]
        return [*base_outputs, *ablation(self.senders, self.method).reads()]

    def edited_positions(self, context: RunContext) -> Bool[Tensor, "example pos"]:
        if self.method == "resample":  # Where the two runs agree, it replaces a value by itself.
            return context.differs & context.selected
        return context.selected

    def preliminary(self) -> Intervention | None:
        return None if self.frozen is None else _FirstRun(self)

    def scratch_bytes(self, adapter: Adapter, length: int) -> int:
        n_streams = len({output_site(node) for node in self.senders}) + 2 * len(self.input_sites)
        total = n_streams * memory_estimates.activation_bytes(adapter, [("resid", 0)], length)
        if self.reached_receivers and isinstance(self.reached_receivers[-1], Head):
            layer = self.reached_receivers[-1].layer
            total += memory_estimates.activation_bytes(adapter, [("z", layer), ("pattern", layer)], length)
        return total

    def require_possible(self, adapter: Adapter) -> None:
        reason = why_path_unsupported(adapter, self.reached_receivers, self.into, self.senders)
        require(reason is None, f"path patching is not possible on {adapter.name}: {reason}")

    def _attention_edits(self, layer: int) -> Iterator[Edit]:
        """Yield the hooks of the three passes of attention, for a layer that has receiving heads."""
        yield Edit(("ln1_out", layer), partial(self._patch_input, ("resid", layer)), stage="preview")
        for into in self.into:
            yield Edit((into, layer), partial(_save_copy, into), stage="preview")
            yield Edit((into, layer), partial(_restore, into), stage="rehearsal")
        yield Edit(("z", layer), partial(_save, "z"), stage="rehearsal")
        yield Edit(("z", layer), partial(self._restore_receivers, "z", layer))
        # The pattern is replaced only in what an experiment measures: the model goes on from `z`.
        yield Edit(("pattern", layer), partial(_save, "pattern"), stage="rehearsal")
        yield Edit(("pattern", layer), partial(self._restore_receivers, "pattern", layer), stage="watch")

    def _patch_input(
        self, input_site: Site, activation: Float[Tensor, "example pos d_model"], context: RunContext
    ) -> Float[Tensor, "example pos d_model"]:
        """Return a receiver's input with the senders' change in it."""
        adapter = context.adapter
        multipliers = residual_sum.multipliers(adapter)
        name, layer = input_site
        # Heads are hooked after their norm, and so is an MLP that shares that norm. The change goes in before it.
        after_norm = name == "resid" or (name == "mlp_in" and layer in multipliers.shared_norm_layers)
        if self.frozen is None:
            change = self._direct_change(input_site, context)
        else:
            change = context.scratch["first run", ("resid", layer) if after_norm else input_site]

        if after_norm:
            patched = adapter.call_module(adapter.norm("pre", layer), context.scratch["resid"] + change)
            if name == "resid":
                patched = patched * multipliers.attention_read[layer]
        else:
            patched = activation + change
        # Other positions cannot change, and a run that skips them has no valid residual stream there.
        can_change = self.edited_positions(context).cumsum(1).bool() & context.unpadded
        return patched.where(can_change[..., None], activation)

    def _direct_change(self, input_site: Site, context: RunContext) -> Float[Tensor, "example pos d_model"] | int:
        """Sum the changes in the outputs of the senders before a receiver, each scaled as the model scales it."""
        name, layer = input_site
        receiver: AnyNode = LOGITS
        if name == "resid":
            receiver = Head(layer, 0)  # All heads of a layer read the same senders.
        elif name == "mlp_in":
            receiver = OtherNode("mlp", layer)
        sender_sites = sorted({output_site(node) for node in self.senders if depth(node) < depth(receiver)})
        target = None if receiver == LOGITS else input_site  # None stands for the final norm.
        multipliers = residual_sum.multipliers(context.adapter)
        return sum(multipliers.between(site, target) * self._output_change(site, context) for site in sender_sites)

    def _output_change(self, site: Site, context: RunContext) -> Float[Tensor, "example pos d_model"]:
        """Return how a site's output changes when its senders are patched. It is exact under a post-norm too."""
        if site not in context.scratch:
            name, layer = site
            base = context.recorded["base"][site]
            (edit,) = ablation([node for node in self.senders if output_site(node) == site], self.method).edits()
            patched = edit.change(base, context)
            assert patched is not None
            if name == "z":
                context.scratch[site] = context.adapter.attn_out(layer, patched) - context.adapter.attn_out(layer, base)
            else:
                context.scratch[site] = patched.detach() - base.detach()
        return context.scratch[site]

    def _restore_receivers(self, name: str, layer: int, activation: Tensor, context: RunContext) -> Tensor:
        """Return `z` or the pattern, with the receiving heads' part taken from the rehearsal."""
        heads = [node.head for node in self.receivers if isinstance(node, Head) and node.layer == layer]
        saved = context.scratch.pop(name)
        activation = activation.clone()
        if name == "z":
            activation[:, :, heads] = saved[:, :, heads]
        else:
            activation[:, heads] = saved[:, heads]
        return activation


@dataclass(frozen=True)
class _FirstRun(Intervention):
    """The first run of a path through other nodes. It saves how the residual stream changes at each receiver."""

    path: PathPatch

    @property
    def saved_sites(self) -> set[Site]:
        """The receivers' inputs, and the input of each receiving MLP's block, in case it shares attention's norm."""
        input_sites = self.path.input_sites
        return input_sites | {("resid", layer) for name, layer in input_sites if name == "mlp_in"}

    def edits(self) -> Iterator[Edit]:
        last_layer = max(layer for _, layer in self.saved_sites)
        for site in self.path.frozen or ():
            yield Edit(site, partial(self._freeze, site))
        for edit in ablation(self.path.senders, self.path.method).edits():
            _, layer = edit.site
            if layer <= last_layer:
                yield edit
        for site in self.saved_sites:
            yield Edit(site, partial(self._save_change, site))

    def reads(self) -> list[Reading]:
        frozen = self.path.frozen or ()
        return [("base", site) for site in (*frozen, *self.saved_sites)]

    def _freeze(self, site: Site, activation: Tensor, context: RunContext) -> Tensor:
        frozen = context.recorded["base"][site]
        unfrozen = [node.head for node in self.path.unfrozen_heads if output_site(node) == site]
        if unfrozen:
            frozen = frozen.clone()
            frozen[:, :, unfrozen] = activation[:, :, unfrozen]
        return frozen

    def _save_change(self, site: Site, activation: Tensor, context: RunContext) -> None:
        context.scratch["first run", site] = activation - context.recorded["base"][site]


def path_patch(
    adapter: Adapter,
    senders: tuple[AnyNode, ...],
    receivers: tuple[AnyNode, ...],
    into: str,
    through: Iterable[AnyNode] = (),
    method: Method = "resample",
) -> PathPatch:
    """Build the patch of the paths from senders to receivers: the direct ones, and those `through` other nodes."""
    on_path = set(through) - set(receivers)
    if not on_path:
        return PathPatch(senders, receivers, into, adapter.n_layers, method=method)
    first_layer = min(node.layer for node in senders)
    last_layer = max(node.layer for node in receivers)
    mlps_on_path = {output_site(node) for node in on_path if not isinstance(node, Head)}
    heads_on_path = sorted(node for node in on_path if isinstance(node, Head))
    between = [(name, layer) for name, layer in adapter.sites("z", "mlp") if first_layer <= layer <= last_layer]
    frozen = tuple(site for site in between if site not in mlps_on_path)
    return PathPatch(
        senders, receivers, into, adapter.n_layers, frozen=frozen, unfrozen_heads=tuple(heads_on_path), method=method
    )


def why_path_unsupported(
    adapter: Adapter, receivers: Iterable[AnyNode], inputs: str, senders: Iterable[AnyNode] = ()
) -> str | None:
    """Say why this model cannot patch such paths exactly, or return None. `inputs` are the heads', such as "qk"."""
    if reason := residual_sum.why_not_additive(adapter):
        return reason
    multipliers = residual_sum.multipliers(adapter)
    for node in receivers:
        if isinstance(node, Head):
            hook_points = adapter.layers[node.layer].layouts
            if not all(into in hook_points for into in inputs):
                return f"layer {node.layer} takes keys and values from an earlier layer, or does not expose its own"
        elif node != LOGITS and ("resid", node.layer) not in multipliers.mlp_read:
            return f"{node} has no single input that is the residual stream"
    for node in senders:
        name, layer = output_site(node)
        if name == "mlp" and (name, layer) not in multipliers.written:
            return f"the output of {node} is not simply added to the residual stream"
    return None


def _save(name: str, activation: Tensor, context: RunContext) -> None:
    context.scratch[name] = activation


def _save_copy(name: str, activation: Tensor, context: RunContext) -> None:
    """Save a copy of queries, keys or values, which attention may go on to scale in place."""
    context.scratch[name] = activation.clone()


def _restore(name: str, _activation: Tensor, context: RunContext) -> Tensor:
    return context.scratch.pop(name)
