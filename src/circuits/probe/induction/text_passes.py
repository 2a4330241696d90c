"""The forward passes of `study_text`. They fill in a table that has a row for each token of the text.

The text has been cut into windows, which are run in batches.

1. The intact pass gives each token's loss, where the studied heads look, and the means that ablation will need.
2. The ablated passes give the rise in each token's loss without the studied heads, and without random sets of heads
   (the *controls*).

A *site* is an activation's name and layer, such as `("z", 3)`. An *observer* is a hook that only reads one.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from circuits import progress
from circuits.errors import require
from circuits.probe.engine.activation_patching import Method, ablation
from circuits.probe.engine.intervention_hooks import Observer
from circuits.probe.engine.interventions import Intervention
from circuits.probe.engine.mean_activations import MeanOverTokens
from circuits.probe.engine.token_losses import TokenLosses
from circuits.probe.induction.token_table import TokenTable
from circuits.probe.model.bridge.adapter import Activations, Adapter, Site
from circuits.probe.nodes import AnyNode, Head
from circuits.probe.tasks.text.windows import Windows

Nodes = tuple[AnyNode, ...]


def fill_table(
    adapter: Adapter, text: Windows, table: TokenTable, studied: Nodes, controls: Sequence[Nodes], method: Method
) -> None:
    """Runs the text intact, without the studied nodes, and without each control, and writes the table's columns.

    Those are `loss`, its rise without the studied nodes (`effect`) and without the controls (`random_effect`), the
    position that the studied heads attend to most (`source`), and their `attention` to it.
    """
    ablations = {nodes: ablation(nodes, method) for nodes in (studied, *controls)} if studied else {}
    # The sites whose means the ablations will look up. Zero ablation has none.
    mean_sites = {site for intervention in ablations.values() for _, site in intervention.reads()}
    heads = [node for node in studied if isinstance(node, Head)]
    batches = TokenLosses(adapter).batches(text.lengths)  # The indices of the windows in each batch.

    with progress.step("Running the text", len(text.ids) * (1 + len(ablations))) as advance:
        means = _run_intact(adapter, _batches_of(text, batches), table, heads, mean_sites, advance)
        # The controls' effects are added up from 0. Position 0 is not predicted, and stays NaN.
        table.random_effect[table.position > 0] = 0 if controls else np.nan
        if ablations:
            _run_ablated(adapter, _batches_of(text, batches), table, ablations, studied, controls, means, advance)


@dataclass(frozen=True)
class _Batch:
    """Some windows of the text, padded to one length."""

    tokens: Int[Tensor, "batch pos"]
    is_token: Bool[np.ndarray, "batch pos"]  # False for padding.
    predicted_rows: Int[np.ndarray, "token"]  # The table's rows for all tokens but the first of each window.

    def by_predicted_token(self, values: Float[Tensor, "batch pos-1"]) -> Float[np.ndarray, "token"]:
        """From a value at each position that predicts a token, to one for each of `predicted_rows`."""
        return values.cpu().numpy()[self.is_token[:, 1:]]

    def checked_losses(self, losses: Float[Tensor, "batch pos-1"]) -> Float[np.ndarray, "token"]:
        by_token = self.by_predicted_token(losses)
        require(np.isfinite(by_token).all(), "the loss is infinite: the model bans a token of the text")
        return by_token


def _batches_of(text: Windows, batches: Iterable[Int[np.ndarray, "index"]]) -> Iterable[_Batch]:
    for windows in batches:
        starts, ends = text.boundaries[windows, None], text.boundaries[windows + 1, None]
        table_rows = starts + np.arange((ends - starts).max())
        is_token = table_rows < ends
        yield _Batch(text.padded(windows), is_token, table_rows[:, 1:][is_token[:, 1:]])


def _run_intact(
    adapter: Adapter,
    batches: Iterable[_Batch],
    table: TokenTable,
    heads: list[Head],
    mean_sites: Collection[Site],
    advance: Callable[[float], None],
) -> Activations:
    """Fills in the losses and where the heads look. Returns the means at these sites, over all tokens of the text."""
    means = MeanOverTokens(adapter)

    # A long window runs in chunks, through the KV cache. `positions` are those of one chunk.
    def observers(is_token: Tensor, attended: _MostAttendedKey, positions: slice) -> list[tuple[Site, Observer]]:
        for_means = [(site, partial(means.add, site, is_token[:, positions])) for site in mean_sites]
        return [*for_means, *attended.observers(positions)]

    for batch in batches:
        attended = _MostAttendedKey(adapter, heads, batch.tokens.shape)
        is_token = torch.from_numpy(batch.is_token).to(adapter.device)
        losses = TokenLosses(adapter).intact(batch.tokens, partial(observers, is_token, attended))
        table.loss[batch.predicted_rows] = batch.checked_losses(losses)
        if heads:
            table.source[batch.predicted_rows] = batch.by_predicted_token(attended.key[:, :-1])
            table.attention[batch.predicted_rows] = batch.by_predicted_token(attended.attention[:, :-1])
        advance(int(batch.is_token.sum()))
    return means.means()


def _run_ablated(
    adapter: Adapter,
    batches: Iterable[_Batch],
    table: TokenTable,
    ablations: dict[Nodes, Intervention],
    studied: Nodes,
    controls: Sequence[Nodes],
    means: Activations,
    advance: Callable[[float], None],
) -> None:
    """Fills in the effect of the studied nodes, and the mean effect of the controls."""
    for batch in batches:
        rows = batch.predicted_rows
        for nodes, losses in TokenLosses(adapter).patched(batch.tokens, ablations, {"mean": means}):
            rise = batch.checked_losses(losses) - table.loss[rows]
            if nodes == studied:
                table.effect[rows] = rise
            else:  # A control that was drawn twice is run once, and counts twice.
                table.random_effect[rows] += rise * controls.count(nodes) / len(controls)
            advance(int(batch.is_token.sum()))


class _MostAttendedKey:
    """For each query, the key that gets the most attention from some heads on average, and how much it gets.

    Position 0 does not count: heads rest there when they have found nothing. A `key` of 0 means that no other
    position gets any attention.
    """

    def __init__(self, adapter: Adapter, heads: list[Head], shape: tuple[int, ...]) -> None:
        self.key: Int[Tensor, "batch pos"] = torch.zeros(shape, dtype=torch.long, device=adapter.device)
        self.attention: Float[Tensor, "batch pos"] = torch.zeros(shape, device=adapter.device)
        self._heads = heads
        self._layers = sorted({head.layer for head in heads})
        self._summed_patterns: Tensor | float = 0.0

    def observers(self, positions: slice) -> list[tuple[Site, Observer]]:
        """The observers for one pass, over the queries at these positions."""
        self._summed_patterns = 0.0
        return [(("pattern", layer), partial(self._add_layer, positions, layer)) for layer in self._layers]

    def _add_layer(self, positions: slice, layer: int, pattern: Float[Tensor, "batch head query key"]) -> None:
        heads_in_layer = [head.head for head in self._heads if head.layer == layer]
        summed = self._summed_patterns + pattern[:, heads_in_layer].float().sum(1)
        self._summed_patterns = summed
        if layer == self._layers[-1]:
            summed[..., 0] = 0
            attention, key = summed.max(-1)
            self.attention[:, positions] = attention / len(self._heads)
            self.key[:, positions] = key.where(attention > 0, 0)
