"""Path patching. The receivers' attention runs twice: a rehearsal gives *every* head the changed input, and the
real pass takes only the receivers' results from it. Writing to one head's key instead would reach its whole
group, and through a norm over all heads (OLMo 2) every other head too."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from jaxtyping import Bool, Float
from torch import Tensor

from circuits.probe.engine.interventions import Edit, Intervention, Reading, Scene
from circuits.probe.heads import Head
from circuits.probe.model import footprint, trials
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
            yield Edit((self.into, layer), partial(self._feed, layer), "rehearsal")
            for site in _HEAD_AXIS:
                yield Edit((site, layer), partial(_note, site), "rehearsal")
                yield Edit((site, layer), partial(self._receive, site, layer), "run" if site == "z" else "watch")

    def reads(self) -> list[Reading]:
        return [(run, ("z", head.layer)) for run in ("base", "source") for head in self.senders]

    def changes(self, scene: Scene) -> Bool[Tensor, "example pos"]:
        return scene.differs

    def bytes(self, wiring: Wiring, length: int) -> int:
        kept = [*(("resid", layer) for layer in {head.layer for head in self.senders}), ("z", 0), ("pattern", 0)]
        return sum(footprint.site_bytes(wiring, site, length) for site in kept)

    def require_possible(self, wiring: Wiring) -> None:
        trials.require_additive(wiring, "path patching")

    def _feed(self, layer: int, value: Tensor, scene: Scene) -> Tensor:
        layers = sorted({head.layer for head in self.senders if head.layer < layer})
        stream = scene.notes["resid"] + sum(self._change(earlier, scene) for earlier in layers)
        changed = scene.wiring.project(self.into, layer, stream).view(value.shape)
        # Elsewhere nothing changes, and the shortcuts keep no stream to project.
        return changed.where((scene.differs & scene.matters)[..., None, None], value)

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


def _note(site: str, value: Tensor, scene: Scene) -> None:
    scene.notes[site] = value
