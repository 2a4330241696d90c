"""Path patching. The receivers' attention runs three times. A preview on the changed stream gives the queries, keys
or values. A rehearsal gives those to *every* head, and the real pass takes only the receivers' results from it.
Writing to one head's key instead would reach its whole group, and through a norm over all heads (OLMo 2) every
other head too."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from jaxtyping import Bool, Float
from torch import Tensor

from circuits.errors import require
from circuits.probe.engine.interventions import Edit, Intervention, Reading, Scene
from circuits.probe.heads import Head
from circuits.probe.model import additivity, footprint
from circuits.probe.model.wiring import Wiring

_HEAD_AXIS = {"z": 2, "pattern": 1}


@dataclass(frozen=True)
class Path(Intervention):
    """The receivers compute their `q`, `k` or `v` as if the senders had written what they write in the source run.

    Only the direct path through the residual stream changes: every other head and MLP, and the receivers'
    other two inputs, read the stream as it is.
    """

    senders: tuple[Head, ...]
    receivers: tuple[Head, ...]
    into: str

    @property
    def reached(self) -> tuple[Head, ...]:
        """The receivers that come after some sender."""
        return tuple(head for head in self.receivers if head.layer > min(self.senders).layer)

    def edits(self) -> Iterator[Edit]:
        for layer in {head.layer for head in self.reached}:
            yield Edit(("resid", layer), partial(_note, "resid"))
            yield Edit(("input", layer), partial(self._read, layer), "preview")
            yield Edit((self.into, layer), partial(_note, self.into), "preview")
            yield Edit((self.into, layer), self._feed, "rehearsal")
            for site in _HEAD_AXIS:
                yield Edit((site, layer), partial(_note, site), "rehearsal")
                yield Edit((site, layer), partial(self._receive, site, layer), "run" if site == "z" else "watch")

    def reads(self) -> list[Reading]:
        return [(run, ("z", head.layer)) for run in ("base", "source") for head in self.senders]

    def changes(self, scene: Scene) -> Bool[Tensor, "example pos"]:
        return scene.differs

    def bytes(self, wiring: Wiring, length: int) -> int:
        last = max(self.receivers).layer
        kept = [*(("resid", layer) for layer in {head.layer for head in self.senders}), ("z", last), ("pattern", last)]
        return sum(footprint.site_bytes(wiring, site, length) for site in kept)

    def require_possible(self, wiring: Wiring) -> None:
        found = obstacle(wiring, self.reached, self.into)
        require(found is None, f"path patching is not possible on {wiring.name}: {found}")

    def _read(self, layer: int, value: Tensor, scene: Scene) -> Tensor:
        wiring, gains = scene.wiring, additivity.known_gains(scene.wiring)
        layers = sorted({head.layer for head in self.senders if head.layer < layer})
        stream = scene.notes["resid"] + sum(gains.between(at, layer) * self._change(at, scene) for at in layers)
        changed = gains.read[layer] * wiring.call(wiring.norm("pre", layer), stream)
        # Elsewhere nothing changes, and the shortcuts keep no stream.
        return changed.where((scene.differs & scene.matters)[..., None], value)

    def _feed(self, _value: Tensor, scene: Scene) -> Tensor:
        return scene.notes.pop(self.into)

    def _change(self, layer: int, scene: Scene) -> Float[Tensor, "example pos d_model"]:
        """How a layer's write changes when its senders give their source outputs. Exact under a post-norm too."""
        if layer not in scene.notes:
            base, source = (scene.records[run]["z", layer] for run in ("base", "source"))
            heads, z = [head.head for head in self.senders if head.layer == layer], base.clone()
            z[:, :, heads] = source[:, :, heads]
            scene.notes[layer] = scene.wiring.write(layer, z) - scene.wiring.write(layer, base)
        return scene.notes[layer]

    def _receive(self, site: str, layer: int, value: Tensor, scene: Scene) -> Tensor:
        heads: Any = (*[slice(None)] * _HEAD_AXIS[site], [head.head for head in self.receivers if head.layer == layer])
        value = value.clone()
        value[heads] = scene.notes.pop(site)[heads]
        return value


def obstacle(wiring: Wiring, receivers: Iterable[Head], inputs: str) -> str | None:
    """Why no path can be patched into some of these `inputs` of these heads."""
    for head in receivers:
        if not wiring.layers[head.layer].points.keys() >= set(inputs):
            return f"layer {head.layer} takes keys and values from an earlier layer, or does not expose its own"
    return additivity.obstacle(wiring)


def _note(site: str, value: Tensor, scene: Scene) -> None:
    scene.notes[site] = value.clone() if site in "qkv" else value  # Attention may go on to scale those in place.
