"""Controls: random sets of heads that are ablated in place of the heads under study.

Ablating any heads does some damage. An effect belongs to the heads under study only if it exceeds the controls'.
"""

from collections.abc import Set

import numpy as np

from circuits.probe.model.bridge.adapter import Adapter
from circuits.probe.nodes import AnyNode, Head


def draw_control_heads(
    adapter: Adapter, heads: tuple[Head, ...], excluded: Set[AnyNode], rng: np.random.Generator, n_draws: int
) -> list[tuple[Head, ...]]:
    """Draw `n_draws` random sets, each of as many heads as `heads`, that avoid both `heads` and `excluded`.

    They come from the layers that `heads` span. Later layers are added until the pool to draw from has twice as many
    heads as `heads`. Earlier layers are never used, since they prepare the circuit's input. With too few other heads
    the sets are smaller, and with none there are no sets.
    """
    pool: list[Head] = []
    for layer in range(min(heads).layer, adapter.n_layers):
        if layer <= max(heads).layer or len(pool) < 2 * len(heads):
            in_layer = {head for head in adapter.heads if head.layer == layer}
            pool += sorted(in_layer - excluded - set(heads))
    if not pool:
        return []
    control_sets = []
    for _ in range(n_draws):
        indices = sorted(rng.permutation(len(pool))[: len(heads)])
        control_sets.append(tuple(pool[index] for index in indices))
    return control_sets
