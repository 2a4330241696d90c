"""Path patching: the receivers read the stream plus the change that the senders make to it, and nothing else does.

A receiving head's attention runs three times. A preview on the changed stream gives the queries, keys or values. A
rehearsal gives those to *every* head, and the real pass takes only the receivers' results from it. Writing to one
head's key instead would reach its whole group, and through a norm over all heads (OLMo 2) every other head too.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from jaxtyping import Bool, Float
from torch import Tensor

from circuits.errors import require
from circuits.probe.engine.activation_patching import ablation
from circuits.probe.engine.interventions import Edit, Intervention, Reading, RunContext
from circuits.probe.model.anatomy import residual_sum
from circuits.probe.model.bridge.adapter import Adapter, Site, output_site
from circuits.probe.model.running import memory_estimates
from circuits.probe.nodes import LOGITS, AnyNode, Head, depth

_HEAD_AXIS = {"z": 2, "pattern": 1}


@dataclass(frozen=True)
class PathPatch(Intervention):
    """Heads compute their `q`, `k` or `v`, and MLPs and the logits their input, as if the senders had written what
    they write in the source run. The receivers' outputs then flow on, so a later receiver sees an earlier one's change.

    Directly, only the residual stream carries the change. With `held`, it is what a first run leaves in the stream
    when those sites are held fixed, but for the heads that are `free`, and all else recomputes. `path` makes one.
    `into` may name several inputs, such as "kq".
    """

    senders: tuple[AnyNode, ...]
    receivers: tuple[AnyNode, ...]
    into: str
    n_layers: int = 0
    held: tuple[Site, ...] | None = None
    free: tuple[Head, ...] = ()

    @property
    def reached(self) -> tuple[AnyNode, ...]:
        """The receivers that come after some sender."""
        return tuple(node for node in self.receivers if depth(node) > min(map(depth, self.senders)))

    @property
    def entries(self) -> set[Site]:
        """Where the receivers read the stream."""
        return {
            ("resid_post", self.n_layers - 1)
            if node == LOGITS
            else ("resid" if isinstance(node, Head) else "mlp_in", node.layer)
            for node in self.reached
        }

    def edits(self) -> Iterator[Edit]:
        for site, layer in self.entries:
            if site != "resid_post":
                yield Edit(("resid", layer), partial(_note, "resid"))
            if site != "resid":
                yield Edit((site, layer), partial(self._read, (site, layer)))
                continue
            yield Edit(("ln1_out", layer), partial(self._read, (site, layer)), "preview")
            for into in self.into:
                yield Edit((into, layer), partial(_note, into), "preview")
                yield Edit((into, layer), partial(self._feed, into), "rehearsal")
            for own in _HEAD_AXIS:
                yield Edit((own, layer), partial(_note, own), "rehearsal")
                yield Edit((own, layer), partial(self._receive, own, layer), "run" if own == "z" else "watch")

    def reads(self) -> list[Reading]:
        return [(run, output_site(node)) for run in ("base", "source") for node in self.senders]

    def changes(self, context: RunContext) -> Bool[Tensor, "example pos"]:
        return context.differs & context.chosen

    def prelude(self) -> Intervention | None:
        return None if self.held is None else _Through(self)

    def bytes(self, adapter: Adapter, length: int) -> int:
        streams = len({*map(output_site, self.senders)}) + 2 * len(self.entries)
        kept = [(site, node.layer) for node in self.reached[-1:] if isinstance(node, Head) for site in _HEAD_AXIS]
        return sum(memory_estimates.site_bytes(adapter, site, length) for site in [*[("resid", 0)] * streams, *kept])

    def require_possible(self, adapter: Adapter) -> None:
        found = why_path_unsupported(adapter, self.reached, self.into, self.senders)
        require(found is None, f"path patching is not possible on {adapter.name}: {found}")

    def _read(self, entry: Site, value: Tensor, context: RunContext) -> Tensor:
        adapter, gains, (site, layer) = context.adapter, residual_sum.multipliers(context.adapter), entry
        normed = site == "resid" or (site == "mlp_in" and layer in gains.behind_norm)
        if self.held is not None:
            change = context.notes["through", ("resid", layer) if normed else entry]
        else:
            arrives = (layer, site == "mlp_in") if site != "resid_post" else depth(LOGITS)
            sites = sorted({output_site(node) for node in self.senders if depth(node) < arrives})
            target = None if site == "resid_post" else entry
            change = sum(gains.between(at, target) * self._change(at, context) for at in sites)
        changed = value + change
        if normed:
            changed = adapter.call_module(adapter.norm("pre", layer), context.notes["resid"] + change)
            changed = changed * (gains.read[layer] if site == "resid" else 1)
        # Elsewhere nothing changes, and the shortcuts keep no stream.
        return changed.where((self.changes(context).cumsum(1).bool() & context.matters)[..., None], value)

    def _feed(self, into: str, _value: Tensor, context: RunContext) -> Tensor:
        return context.notes.pop(into)

    def _change(self, site: Site, context: RunContext) -> Float[Tensor, "example pos d_model"]:
        """How a site's write changes when its senders give their source outputs. Exact under a post-norm too."""
        if site not in context.notes:
            base = context.records["base"][site]
            (edit,) = ablation(node for node in self.senders if output_site(node) == site).edits()
            write = partial(context.adapter.attn_out, site[1]) if site[0] == "z" else Tensor.detach
            context.notes[site] = write(edit.change(base, context)) - write(base)  # type: ignore[arg-type]
        return context.notes[site]

    def _receive(self, site: str, layer: int, value: Tensor, context: RunContext) -> Tensor:
        own = [node.head for node in self.receivers if isinstance(node, Head) and node.layer == layer]
        heads: Any = (*[slice(None)] * _HEAD_AXIS[site], own)
        value = value.clone()
        value[heads] = context.notes.pop(site)[heads]
        return value


@dataclass(frozen=True)
class _Through(Intervention):
    """The first run of a path through other nodes (Wang et al. 2022). It notes how the stream changes at each entry."""

    path: PathPatch

    @property
    def entries(self) -> set[Site]:
        return self.path.entries | {("resid", layer) for site, layer in self.path.entries if site == "mlp_in"}

    def edits(self) -> Iterator[Edit]:
        last = max(layer for _, layer in self.entries)
        yield from (Edit(site, partial(self._hold, site)) for site in self.path.held or ())
        yield from (edit for edit in ablation(self.path.senders).edits() if edit.site[1] <= last)
        yield from (Edit(site, partial(self._note, site)) for site in self.entries)

    def reads(self) -> list[Reading]:
        return [("base", site) for site in (*(self.path.held or ()), *self.entries)]

    def _hold(self, site: Site, value: Tensor, context: RunContext) -> Tensor:
        held = context.records["base"][site]
        if free := [node.head for node in self.path.free if output_site(node) == site]:
            held = held.clone()
            held[:, :, free] = value[:, :, free]
        return held

    def _note(self, site: Site, value: Tensor, context: RunContext) -> None:
        context.notes["through", site] = value - context.records["base"][site]


def path_patch(
    adapter: Adapter,
    senders: tuple[AnyNode, ...],
    receivers: tuple[AnyNode, ...],
    into: str,
    through: Iterable[AnyNode] = (),
) -> PathPatch:
    """The nodes that it goes `through` recompute."""
    if not (free := set(through) - set(receivers)):
        return PathPatch(senders, receivers, into, adapter.n_layers)
    first, last = min(node.layer for node in senders), max(node.layer for node in receivers)
    mlps = {output_site(node) for node in free if not isinstance(node, Head)}
    held = tuple(site for site in adapter.sites("z", "mlp") if first <= site[1] <= last and site not in mlps)
    return PathPatch(
        senders, receivers, into, adapter.n_layers, held, tuple(sorted(n for n in free if isinstance(n, Head)))
    )


def why_path_unsupported(
    adapter: Adapter, receivers: Iterable[AnyNode], inputs: str, senders: Iterable[AnyNode] = ()
) -> str | None:
    """Why no path can be patched from these senders into these receivers, by some of these `inputs`."""
    if found := residual_sum.why_not_additive(adapter):
        return found
    gains = residual_sum.multipliers(adapter)
    for node in receivers:
        if isinstance(node, Head) and not adapter.layers[node.layer].layouts.keys() >= set(inputs):
            return f"layer {node.layer} takes keys and values from an earlier layer, or does not expose its own"
        if not isinstance(node, Head) and node != LOGITS and ("resid", node.layer) not in gains.mlp_read:
            return f"{node} has no single input that is the residual stream"
    lost = [node for node in senders if output_site(node)[0] == "mlp" and output_site(node) not in gains.written]
    return f"the output of {lost[0]} is not simply added to the residual stream" if lost else None


def _note(site: str, value: Tensor, context: RunContext) -> None:
    context.notes[site] = value.clone() if site in "qkv" else value  # Attention may go on to scale those in place.
