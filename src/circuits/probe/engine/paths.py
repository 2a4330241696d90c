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
from circuits.probe.engine.interventions import Edit, Intervention, Reading, Scene
from circuits.probe.engine.patches import ablation
from circuits.probe.heads import LOGITS, AnyNode, Head, depth
from circuits.probe.model import additivity, footprint
from circuits.probe.model.wiring import Site, Wiring, output_of

_HEAD_AXIS = {"z": 2, "pattern": 1}


@dataclass(frozen=True)
class Path(Intervention):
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
            yield Edit(("input", layer), partial(self._read, (site, layer)), "preview")
            for into in self.into:
                yield Edit((into, layer), partial(_note, into), "preview")
                yield Edit((into, layer), partial(self._feed, into), "rehearsal")
            for own in _HEAD_AXIS:
                yield Edit((own, layer), partial(_note, own), "rehearsal")
                yield Edit((own, layer), partial(self._receive, own, layer), "run" if own == "z" else "watch")

    def reads(self) -> list[Reading]:
        return [(run, output_of(node)) for run in ("base", "source") for node in self.senders]

    def changes(self, scene: Scene) -> Bool[Tensor, "example pos"]:
        return scene.differs & scene.chosen

    def prelude(self) -> Intervention | None:
        return None if self.held is None else _Through(self)

    def bytes(self, wiring: Wiring, length: int) -> int:
        streams = len({*map(output_of, self.senders)}) + 2 * len(self.entries)
        kept = [(site, node.layer) for node in self.reached[-1:] if isinstance(node, Head) for site in _HEAD_AXIS]
        return sum(footprint.site_bytes(wiring, site, length) for site in [*[("resid", 0)] * streams, *kept])

    def require_possible(self, wiring: Wiring) -> None:
        found = obstacle(wiring, self.reached, self.into, self.senders)
        require(found is None, f"path patching is not possible on {wiring.name}: {found}")

    def _read(self, entry: Site, value: Tensor, scene: Scene) -> Tensor:
        wiring, gains, (site, layer) = scene.wiring, additivity.known_gains(scene.wiring), entry
        normed = site == "resid" or (site == "mlp_in" and layer in gains.behind_norm)
        if self.held is not None:
            change = scene.notes["through", ("resid", layer) if normed else entry]
        else:
            arrives = (layer, site == "mlp_in") if site != "resid_post" else depth(LOGITS)
            sites = sorted({output_of(node) for node in self.senders if depth(node) < arrives})
            target = None if site == "resid_post" else entry
            change = sum(gains.between(at, target) * self._change(at, scene) for at in sites)
        changed = value + change
        if normed:
            changed = wiring.call(wiring.norm("pre", layer), scene.notes["resid"] + change)
            changed = changed * (gains.read[layer] if site == "resid" else 1)
        # Elsewhere nothing changes, and the shortcuts keep no stream.
        return changed.where((self.changes(scene).cumsum(1).bool() & scene.matters)[..., None], value)

    def _feed(self, into: str, _value: Tensor, scene: Scene) -> Tensor:
        return scene.notes.pop(into)

    def _change(self, site: Site, scene: Scene) -> Float[Tensor, "example pos d_model"]:
        """How a site's write changes when its senders give their source outputs. Exact under a post-norm too."""
        if site not in scene.notes:
            base = scene.records["base"][site]
            (edit,) = ablation(node for node in self.senders if output_of(node) == site).edits()
            write = partial(scene.wiring.write, site[1]) if site[0] == "z" else Tensor.detach
            scene.notes[site] = write(edit.change(base, scene)) - write(base)  # type: ignore[arg-type]
        return scene.notes[site]

    def _receive(self, site: str, layer: int, value: Tensor, scene: Scene) -> Tensor:
        own = [node.head for node in self.receivers if isinstance(node, Head) and node.layer == layer]
        heads: Any = (*[slice(None)] * _HEAD_AXIS[site], own)
        value = value.clone()
        value[heads] = scene.notes.pop(site)[heads]
        return value


@dataclass(frozen=True)
class _Through(Intervention):
    """The first run of a path through other nodes (Wang et al. 2022). It notes how the stream changes at each entry."""

    path: Path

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

    def _hold(self, site: Site, value: Tensor, scene: Scene) -> Tensor:
        held = scene.records["base"][site]
        if free := [node.head for node in self.path.free if output_of(node) == site]:
            held = held.clone()
            held[:, :, free] = value[:, :, free]
        return held

    def _note(self, site: Site, value: Tensor, scene: Scene) -> None:
        scene.notes["through", site] = value - scene.records["base"][site]


def path(
    wiring: Wiring,
    senders: tuple[AnyNode, ...],
    receivers: tuple[AnyNode, ...],
    into: str,
    through: Iterable[AnyNode] = (),
) -> Path:
    """The nodes that it goes `through` recompute."""
    if not (free := set(through) - set(receivers)):
        return Path(senders, receivers, into, wiring.n_layers)
    first, last = min(node.layer for node in senders), max(node.layer for node in receivers)
    mlps = {output_of(node) for node in free if not isinstance(node, Head)}
    held = tuple(site for site in wiring.everywhere("z", "mlp") if first <= site[1] <= last and site not in mlps)
    return Path(senders, receivers, into, wiring.n_layers, held, tuple(sorted(n for n in free if isinstance(n, Head))))


def obstacle(wiring: Wiring, receivers: Iterable[AnyNode], inputs: str, senders: Iterable[AnyNode] = ()) -> str | None:
    """Why no path can be patched from these senders into these receivers, by some of these `inputs`."""
    if found := additivity.obstacle(wiring):
        return found
    gains = additivity.known_gains(wiring)
    for node in receivers:
        if isinstance(node, Head) and not wiring.layers[node.layer].points.keys() >= set(inputs):
            return f"layer {node.layer} takes keys and values from an earlier layer, or does not expose its own"
        if not isinstance(node, Head) and node != LOGITS and ("resid", node.layer) not in gains.mlp_read:
            return f"{node} has no single input that is the residual stream"
    lost = [node for node in senders if output_of(node)[0] == "mlp" and output_of(node) not in gains.written]
    return f"the output of {lost[0]} is not simply added to the residual stream" if lost else None


def _note(site: str, value: Tensor, scene: Scene) -> None:
    scene.notes[site] = value.clone() if site in "qkv" else value  # Attention may go on to scale those in place.
