"""Turns interventions into the hooks of one forward pass.

Several interventions can share a pass. The batch then holds one copy of the examples for each of them, and each edits
only its own copy. A *site* is a hook point's name and its layer, such as ("z", 3).

Some edits act in *extra passes* of a layer's attention, which run just before the real one and whose output is
dropped. That is how path patching gives a single head another input. An edit's *stage* names its pass. To patch the
path from L4H11 into the keys of L5H1, layer 5's attention runs three times:

1. "preview": on a stream in which L4H11's output is patched. An edit keeps the keys.
2. "rehearsal": on the real stream, with those keys given to every head. An edit keeps L5H1's `z` and pattern.
3. "run": the real pass. An edit puts that `z` in the place of L5H1's.

The real pass never computes L5H1's patched pattern, so an edit of a fourth stage, "watch", shows it to whoever records
patterns, and changes nothing in the model. Where the heads of one layer need different inputs, there are several pairs
of a preview and a rehearsal, and an edit's `pass_index` says to which pair it belongs.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor

from circuits.probe.engine.interventions import Edit, Intervention, RunContext, Stage
from circuits.probe.model.bridge.adapter import Adapter, Site
from circuits.probe.model.bridge.layers import SITE_ORDER
from circuits.probe.model.pytorch.temporary_hooks import Hook
from circuits.probe.model.running import shortcuts

Observer = Callable[[Tensor], object]  # A hook that only looks.
_EXTRA_STAGES = ("preview", "rehearsal")  # In the order in which they run.


def first_edited_site(interventions: Sequence[Intervention]) -> Site:
    """The earliest site in the forward pass that any of these interventions edits."""
    sites = [edit.site for intervention in interventions for edit in intervention.edits()]

    def place_in_pass(site: Site) -> tuple[int, int]:
        name, layer = site
        return layer, SITE_ORDER.index(name)

    return min(sites, key=place_in_pass)


class InterventionHooks:
    """The hooks of some interventions, each with its context. It keeps track of which pass of attention is running."""

    def __init__(self, adapter: Adapter, interventions: Sequence[tuple[Intervention, RunContext]]) -> None:
        self.adapter = adapter
        self.contexts = [context for _, context in interventions]
        self.edits_by_site: dict[Site, list[tuple[int, Edit]]] = defaultdict(list)  # Each with the copy that it edits.
        for copy, (intervention, _) in enumerate(interventions):
            for edit in intervention.edits():
                self.edits_by_site[edit.site].append((copy, edit))
        self.stage: Stage = "run"
        self.pass_index = 0

    def hooks(self) -> list[tuple[Site, Hook]]:
        return [(site, partial(self.apply_edits, site)) for site in self.edits_by_site]

    def apply_edits(self, site: Site, activation: Tensor, stage: Stage | None = None) -> Tensor | None:
        """The activation after the edits of this stage, by default the running one. None if none of them changed it."""
        current_pass = (stage or self.stage, self.pass_index)
        copies = list(activation.chunk(len(self.contexts))) if len(self.contexts) > 1 else [activation]
        is_changed = False
        for copy, edit in self.edits_by_site[site]:
            if (edit.stage, edit.pass_index) != current_pass:
                continue
            changed = edit.change(copies[copy], self.contexts[copy])
            if changed is not None:
                copies[copy] = changed
                is_changed = True
        return torch.cat(copies) if is_changed else None

    def observing_hooks(self, observers: Sequence[tuple[Site, Observer]]) -> list[tuple[Site, Hook]]:
        """Hooks that show the observers the activations of the real pass, and never those of an extra one."""
        observers_by_site = defaultdict(list)
        for site, observer in observers:
            observers_by_site[site].append(observer)

        def show(site: Site, activation: Tensor) -> None:
            if self.stage in _EXTRA_STAGES:
                return
            watched = self.apply_edits(site, activation, "watch") if site in self.edits_by_site else None
            for observer in observers_by_site[site]:
                observer(activation if watched is None else watched)

        return [(site, partial(show, site)) for site in observers_by_site]

    @contextmanager
    def extra_passes(self, share_projections: bool) -> Iterator[None]:
        """Inside the block, each layer's attention makes the extra passes that its edits ask for.

        With `share_projections`, the passes on the real stream apply W_Q, W_K and W_V once between them.
        """
        edits_by_layer: dict[int, list[Edit]] = defaultdict(list)
        for (_, layer), edits in self.edits_by_site.items():
            edits_by_layer[layer] += [edit for _, edit in edits if edit.stage in _EXTRA_STAGES]
        with ExitStack() as stack:
            for layer, extra_edits in edits_by_layer.items():
                if not extra_edits:
                    continue
                passes = sorted(
                    {(edit.pass_index, edit.stage) for edit in extra_edits},
                    key=lambda extra_pass: (extra_pass[0], _EXTRA_STAGES.index(extra_pass[1])),
                )
                in_each_pass = [partial(self._in_pass, pass_index, stage) for pass_index, stage in passes]
                stack.enter_context(self.adapter.extra_attention_passes(layer, in_each_pass))
                if share_projections:
                    stack.enter_context(self._sharing_projections(layer, extra_edits))
            yield

    @contextmanager
    def _in_pass(self, pass_index: int, stage: Stage) -> Iterator[None]:
        self.stage, self.pass_index = stage, pass_index
        try:
            yield
        finally:
            self.stage, self.pass_index = "run", 0

    @contextmanager
    def _sharing_projections(self, layer: int, extra_edits: Sequence[Edit]) -> Iterator[None]:
        # (pass, hook name) for each activation that a preview reads, and so must compute.
        needed_in_previews = {
            (edit.pass_index, edit.site[0]) for edit in extra_edits if edit.stage == "preview" and not edit.overwrites
        }

        def is_needed_now(site_name: str) -> bool:
            return (self.pass_index, site_name) in needed_in_previews

        with shortcuts.projections_shared(self.adapter, layer, lambda: self.stage, is_needed_now):
            yield
