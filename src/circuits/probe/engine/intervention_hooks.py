"""Several interventions in one run. The batch holds a copy of the examples for each, and each edits its own."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor

from circuits.probe.engine.interventions import Edit, Intervention, RunContext
from circuits.probe.model.bridge.adapter import Site
from circuits.probe.model.bridge.layers import SITE_ORDER
from circuits.probe.model.pytorch.temporary_hooks import Hook
from circuits.probe.model.running import shortcuts

_EXTRA = ("preview", "rehearsal")


def first_site(interventions: Sequence[Intervention]) -> Site:
    """The first site that any of them edits."""
    sites = (edit.site for one in interventions for edit in one.edits())
    return min(sites, key=lambda site: (site[1], SITE_ORDER.index(site[0])))


def overwritten_sites(interventions: Sequence[Intervention]) -> set[Site]:
    """The sites that all of them replace unseen."""
    each = ({edit.site for edit in one.edits() if edit.supplies and edit.stage == "run"} for one in interventions)
    return set.intersection(*each)


class InterventionHooks:
    def __init__(self, interventions: Sequence[Intervention], contexts: Sequence[RunContext]) -> None:
        self.adapter, self.stage, self.turn = contexts[0].adapter, "run", 0
        self.contexts = contexts
        self.edits: dict[Site, list[tuple[int, Edit]]] = defaultdict(list)
        for copy, intervention in enumerate(interventions):
            for edit in intervention.edits():
                self.edits[edit.site].append((copy, edit))

    @contextmanager
    def hooks(self, fast: bool) -> Iterator[list[tuple[Site, Hook]]]:
        with ExitStack() as stack:
            for layer in {layer for _, layer in self.edits}:
                own = [edit for site, edits in self.edits.items() if site[1] == layer for _, edit in edits]
                if passes := sorted({(edit.turn, edit.stage) for edit in own if edit.stage in _EXTRA}):
                    stack.enter_context(
                        self.adapter.extra_attention_passes(layer, [partial(self._staged, *one) for one in passes])
                    )
                    if fast:
                        previews = {(e.turn, e.site[0]) for e in own if e.stage == "preview" and not e.supplies}
                        previewed = partial(self._previewed, previews)
                        stack.enter_context(
                            shortcuts.projections_shared(self.adapter, layer, lambda: self.stage, previewed)
                        )
            yield [(site, partial(self._apply, site)) for site in self.edits]

    @contextmanager
    def _staged(self, turn: int, stage: str) -> Iterator[None]:
        self.stage, self.turn = stage, turn
        yield
        self.stage, self.turn = "run", 0

    def _previewed(self, previews: set[tuple[int, str]], site: str) -> bool:
        return (self.turn, site) in previews

    def watched(self, site: Site, value: Tensor) -> Tensor | None:
        """What to measure in place of this activation; None in an extra pass."""
        if self.stage in _EXTRA:
            return None
        edited = self._apply(site, value, "watch")
        return value if edited is None else edited

    def _apply(self, site: Site, value: Tensor, stage: str | None = None) -> Tensor | None:
        copies, edited = list(value.chunk(len(self.contexts))), False
        for copy, edit in self.edits.get(site, ()):
            if (edit.stage, edit.turn) == (stage or self.stage, self.turn):
                changed = edit.change(copies[copy], self.contexts[copy])
                if changed is not None:
                    copies[copy], edited = changed, True
        return torch.cat(copies) if edited else None
