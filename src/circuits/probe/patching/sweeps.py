"""The two kinds of sweep behind `patch_heads`: one patch for each head, or one for each layer and position.

A sweep's result is a grid of effects [layer, column], in which a column is a head or a position.
"""

from dataclasses import replace

import numpy as np

from circuits.errors import warn
from circuits.probe.engine.activation_patching import Method, Patch
from circuits.probe.engine.attribution_patching import estimate_heads
from circuits.probe.engine.experiment import Experiment
from circuits.probe.patching.effects import Sweep
from circuits.probe.patching.result_building import sweep_result
from circuits.probe.patching.top_heads import patch_top_heads
from circuits.probe.tasks.positions import NO_COLUMN, Positions, examples_of_commonest_length, select_columns


def sweep_heads(experiment: Experiment, site: str, method: Method, positions: Positions, top: int | None) -> Sweep:
    """Patches the "z", "q", "k" or "v" of one head at a time: of all heads, or of the `top` by attribution patching.

    Under grouped queries, several heads share their keys and values. A column of the sweep is then such a group.
    """
    adapter = experiment.adapter
    patches = {}
    axis = "head"
    n_columns = 0
    for _, index in adapter.sites(site):
        layer = adapter.layers[index]
        count = layer.layouts[site].n_heads  # On this activation's head axis.
        n_columns = max(n_columns, count)
        if count < layer.n_heads:
            axis = "group"
        for head in range(count):
            # If one norm spans all heads, `per_head_site` is the hook after it, where a patch reaches no other head.
            patches[index, head] = Patch(layer.per_head_site(site), cells=((index, head),), method=method)

    estimates = None
    if top is None:
        outcome = experiment.run(patches)
    else:
        by_gradients = estimate_heads(experiment, site, method)
        estimates = by_gradients.effects
        outcome = patch_top_heads(experiment, patches, by_gradients.ranking_scores, top)
    return sweep_result(
        experiment, outcome, n_columns, positions, site=site, axis=axis, method=method, estimates=estimates
    )


def sweep_positions(experiment: Experiment, site: str, method: Method, positions: Positions) -> Sweep:
    """Patches the "resid" or "mlp" of one layer at one position at a time: at every position, or at those given."""
    task = experiment.task
    columns = list(range(task.width))
    if positions is not None:
        # A given position, such as -1, is one column, though it lies elsewhere in a prompt of another length.
        selected = select_columns(task, positions)
        assert selected.columns is not None
        experiment = replace(experiment, selected=selected)
        columns = [column for column in selected.columns.unique().tolist() if column != NO_COLUMN]
    patches = {
        (layer, column): Patch(site, cells=((layer, column),), method=method)
        for _, layer in experiment.adapter.sites(site)
        for column in columns
    }
    outcome = experiment.run(patches)
    sweep = sweep_result(experiment, outcome, task.width, positions, site=site, axis="position", method=method)

    if experiment.selected is not None and (experiment.selected.mask.sum(1) > len(columns)).any():
        note = "A span of several tokens is patched as a whole, and stands in the column of its first token."
        sweep = replace(sweep, notes=(*sweep.notes, note))
    # What a column means needs saying if the prompts differ in length.
    lengths = task.lengths.numpy()
    if len(set(lengths)) == 1:
        return sweep
    if positions is not None:
        sweep.provenance["aligned_by_positions"] = True
        note = "Each column is one of the given positions in every row, numbered by its place in the longest."
        return replace(sweep, notes=(*sweep.notes, note))
    if task.padding != "unknown":  # What follows an example's last read position is known to be padding.
        sweep.per_example[:, ~task.unpadded.numpy().T] = np.nan
    averaged = examples_of_commonest_length(lengths)
    sweep.provenance["averaged_examples"] = averaged.tolist()
    note = (
        f"The prompts differ in length, so the means are over the {len(averaged):,} of {len(task):,} that have "
        f"{lengths[averaged[0]]} tokens. To average all, give positions that count from the end, or their names."
    )
    warn(note)
    return replace(sweep, notes=(*sweep.notes, note))
