"""One forward pass of a model under gates on its edges.

A sender (the embedding, a head or an MLP) writes to the residual stream, and a receiver reads it. Each receiver gets

    the baseline's residual stream + Σ over senders of gate · (what the sender writes now − its baseline)

The embedding writes that of the clean prompt. So opening every gate gives the clean run. In each layer:

1. Compute the inputs of all the layer's receivers by that formula.
2. Replace the block's residual stream with the MLP's input.
3. Compute each head's `z` from its three inputs, in one of two ways.
   - *Sliced*: apply all heads' slices of W_Q, W_K and W_V in one batched product, and run attention once. This is not
     exact on every model (a norm across heads breaks it), so the caller checks.
   - *Unsliced*: run the layer's attention three times for each head, once on each input.
4. Store how each head's write changed, and add the gated changes to the MLP's input.
5. Store the rest of the change in the block's output as the MLP's. So "the MLP" stands for all that a block adds
   apart from its heads, including experts, or a convolution over positions.

All this is done only on *rows*: the (example, position) pairs that can differ from the baseline. An `Edit` is one hook
at a *site*, such as ("z", layer). It acts in the real pass of a layer's attention, or in a "preview": an extra pass.
"""

from __future__ import annotations  # Or each pass would evaluate the shapes of the functions that it defines.

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from circuits.probe.engine import sender_outputs
from circuits.probe.engine.edge_gates import EdgeGates
from circuits.probe.engine.interventions import Edit, Intervention
from circuits.probe.model.anatomy import per_head, residual_sum
from circuits.probe.model.bridge.adapter import Activations, Adapter, Site


@dataclass(frozen=True)
class EarlierWrites:
    """What the embedding and a run's nodes before a `layer` write, as another run stored it. The run starts there."""

    layer: int
    changes: sender_outputs.Writes


class GatedRun(Intervention):
    """The hooks of one pass, and the state that they share.

    Some models multiply the residual stream, or what is added to it, by constants. Changes are stored as they would
    reach the final norm, and `multipliers.between(site)` is the product of the constants from a site to there.
    """

    def __init__(
        self,
        adapter: Adapter,
        gates: EdgeGates,
        baseline: Activations,
        clean_embedding: Float[Tensor, "example pos d_model"],
        rows: tuple[Int[Tensor, "row"], Int[Tensor, "row"]],
        *,
        sliced: bool,
        keep_z: bool,
        keys_and_values: Activations | None = None,
        earlier: EarlierWrites | None = None,
    ) -> None:
        """`rows` are their examples and positions. `keep_z` saves memory, by computing heads' writes again.

        A sliced run leaves each head's keys and values in `keys_and_values`, if that is given.
        """
        self.keys_and_values = keys_and_values
        self.first_layer = 0 if earlier is None else earlier.layer
        self.adapter = adapter
        self.subgraph = gates.subgraph
        self.baseline = baseline
        self.rows = rows
        self.keep_z = keep_z
        self.sliced_layers = {
            layer for _, layer in adapter.sites("z") if sliced and per_head.is_sliceable(adapter, layer)
        }
        self.multipliers = residual_sum.multipliers(adapter)
        self.dtype = torch.promote_types(adapter.dtype, torch.float32)
        examples, positions = rows

        self.blocks = gates.values.to(self.dtype).split(self.subgraph.block_sizes, dim=-1)
        self.span_of_row = None
        if gates.spans is not None:
            self.span_of_row = gates.spans[examples, positions.clamp(max=gates.spans.shape[1] - 1)]

        embed_change = clean_embedding[rows] - self._baseline_rows(("resid", 0))
        if gates.embed_scale is not None:
            embed_change = embed_change * gates.embed_scale[examples, None]
        self.changes: sender_outputs.RecomputedWrites | sender_outputs.StoredWrites
        if keep_z:
            self.changes = sender_outputs.RecomputedWrites()
        else:
            self.changes = sender_outputs.StoredWrites(self.subgraph.n_senders, like=embed_change)
        if earlier is None:
            self.changes.append(embed_change[None], partial(_times, self.multipliers.between(("resid", 0))))
        else:
            self.changes.append(earlier.changes, lambda stored: stored)

    def edits(self) -> list[Edit]:
        """An edit that `overwrites` its activation spares the model from computing it."""
        edits = []
        for layer, nodes in enumerate(self.subgraph.layers[self.first_layer :], start=self.first_layer):
            edits.append(Edit(("resid", layer), _hook(self._start_layer, layer)))
            if self.adapter.layers[layer].n_heads:
                edits += self._sliced_edits(layer) if layer in self.sliced_layers else self._unsliced_edits(layer)
                edits.append(Edit(("z", layer), _hook(self._store_head_changes, layer)))
                edits.append(Edit(("attn_out", layer), _hook(self._send_heads_to_mlp, layer), overwrites=True))
            edits.append(Edit(("resid_post", layer), _hook(self._finish_layer, layer), overwrites=not nodes.has_mlp))
        return edits

    def _start_layer(self, layer: int, _resid: Tensor) -> Tensor:
        """Compute the inputs of the layer's receivers, and return the MLP's as the block's residual stream."""
        nodes = self.subgraph.layers[layer]
        if not nodes.n_receivers:
            return self.baseline["resid", layer]
        baseline_resid = self._baseline_rows(("resid", layer))
        if self.keep_z:
            self.head_inputs, mlp_input = sender_outputs.recomputed(self._receiver_inputs, layer, baseline_resid)
        else:
            self.head_inputs, mlp_input = self._receiver_inputs(layer, baseline_resid)
        if not nodes.has_mlp:
            return self.baseline["resid", layer]
        # The part of the change in the block's output that these hooks put there, and so is not the MLP's.
        self.injected_change = _times(self.multipliers.skip_connection[layer], mlp_input - baseline_resid)
        return self._baseline_with_rows(("resid", layer), mlp_input)

    def _receiver_inputs(
        self, layer: int, baseline_resid: Float[Tensor, "row d_model"]
    ) -> tuple[dict[str, Float[Tensor, "head row width"]], Float[Tensor, "row d_model"]]:
        """Return the heads' "q", "k" and "v" (if unsliced, their normalised inputs), and the MLP's input."""
        nodes = self.subgraph.layers[layer]
        gates = self._gates(2 * layer, nodes.n_receivers, read_at=("resid", layer))
        inputs = self.changes.gated_sums(gates, first_sender=0, added_to=baseline_resid)
        mlp_input = baseline_resid
        if nodes.has_mlp:
            inputs, mlp_inputs = inputs.split([nodes.n_receivers - 1, 1])
            mlp_input = mlp_inputs.squeeze(0).clone()  # A view would keep the heads' inputs in memory.
        if not nodes.heads:
            return {}, mlp_input
        inputs = self._ln1(layer, inputs)
        if layer in self.sliced_layers:
            inputs = self._weights(per_head.input_weights, layer).project(inputs)
        return dict(zip("qkv", inputs.unflatten(0, (-1, 3)).unbind(1), strict=True)), mlp_input

    # The sliced way

    def _sliced_edits(self, layer: int) -> list[Edit]:
        return [Edit((into, layer), _hook(self._supply_projection, into, layer), overwrites=True) for into in "qkv"]

    def _supply_projection(self, into: str, layer: int, _projection: Tensor) -> Tensor:
        """Return a query, key or value for each head, even where a group of heads has one key and value."""
        nodes = self.subgraph.layers[layer]
        projection = self.baseline[into, layer]
        if (group_size := self.adapter.layers[layer].n_heads // projection.shape[2]) > 1:
            projection = projection.repeat_interleave(group_size, dim=2)
        if not nodes.heads:
            return projection
        projection = projection.index_put(self._cells(layer), self.head_inputs[into])
        if self.keys_and_values is not None and into != "q":
            self.keys_and_values[into, layer] = projection.clone()  # Some models go on to write to it in place.
        return projection

    # The unsliced way

    def _unsliced_edits(self, layer: int) -> Iterator[Edit]:
        """Yield the hooks of three previews for each head, which give its keys, values and queries.

        The third gets the saved keys and values, and so gives `z`. It is the queries' pass, so that a model which gates
        a head's output (Qwen3-Next) computes that gate from the queries' input. The real pass gives the other heads.
        """
        saved: dict[str, Tensor] = {}
        new_z = []

        def read_input(index: int, into: str, _normed: Tensor) -> Tensor:
            return baseline_input(_normed).index_put(self.rows, self.head_inputs[into][index])

        def baseline_input(_normed: Tensor) -> Tensor:
            return self._ln1(layer, self.baseline["resid", layer])

        def save(into: str, projection: Tensor) -> None:
            saved[into] = projection.clone()

        def restore(into: str, _projection: Tensor) -> Tensor:
            return saved.pop(into)

        def save_z(head: int, z: Tensor) -> None:
            new_z.append(z[:, :, head][self.rows])

        def insert_z(z: Tensor) -> Tensor | None:
            return z.index_put(self._cells(layer), torch.stack(new_z)) if new_z else None

        for index, head in enumerate(self.subgraph.layers[layer].heads):
            for pass_index, into in enumerate("kvq", start=3 * index):
                preview = partial(Edit, stage="preview", pass_index=pass_index)
                yield preview(("ln1_out", layer), _hook(read_input, index, into))
                yield preview((into, layer), _hook(save, into))
            for into in "kv":
                yield preview((into, layer), _hook(restore, into), overwrites=True)
            yield preview(("z", layer), _hook(save_z, head))
        yield Edit(("ln1_out", layer), _hook(baseline_input))
        yield Edit(("z", layer), _hook(insert_z))

    # After the attention

    def _store_head_changes(self, layer: int, z: Float[Tensor, "example pos head d_head"]) -> None:
        if not self.subgraph.layers[layer].heads:
            return
        cells = self._cells(layer)
        z_change = per_head.linear_z(self.adapter, layer, z)[cells] - self.baseline["z", layer][cells]

        def write(z_change: Float[Tensor, "head row width"]) -> Float[Tensor, "head row d_model"]:
            W_O = self._weights(per_head.output_weights, layer)
            writes = (z_change.to(W_O) @ W_O).to(self.adapter.device)
            return _times(self.multipliers.between(("z", layer)), writes)

        self.changes.append(z_change, write)

    def _send_heads_to_mlp(self, layer: int, _attn_out: Tensor) -> Tensor:
        """Return the baseline of attention's output, plus the changes that the layer's heads send to its MLP."""
        nodes, site = self.subgraph.layers[layer], ("attn_out", layer)
        if not nodes.mlp_reads_heads:
            return self.baseline[site]
        baseline_out = self._baseline_rows(site)
        gates = self._gates(2 * layer + 1, n_receivers=1, read_at=("z", layer))
        attn_out = self.changes.gated_sums(gates, first_sender=nodes.n_earlier, added_to=baseline_out).squeeze(0)
        self.injected_change = self.injected_change.add(
            attn_out - baseline_out, alpha=self.multipliers.written["z", layer]
        )
        return self._baseline_with_rows(site, attn_out)

    def _finish_layer(self, layer: int, resid_post: Tensor) -> Tensor | None:
        """Store how the MLP's write changed. After the last layer, return what the logits read."""
        site = site_after(self.adapter, layer)
        if self.subgraph.layers[layer].has_mlp:
            change = resid_post[self.rows] - self._baseline_rows(site) - self.injected_change
            self.changes.append(change[None], partial(_times, self.multipliers.between(("resid", layer + 1))))
        if layer < self.adapter.n_layers - 1:
            return None
        gates = self._gates(-1, n_receivers=1, read_at=("resid", layer + 1))
        final = self.changes.gated_sums(gates, first_sender=0, added_to=self._baseline_rows(site))
        return self._baseline_with_rows(site, final.squeeze(0))

    # What the hooks share

    def _gates(self, block: int, n_receivers: int, read_at: Site) -> sender_outputs.Gates:
        """Return one dense block of the gates, scaled for receivers that read at this site."""
        gates = self.blocks[block].unflatten(-1, (n_receivers, -1))
        gates = gates[None] if self.span_of_row is None else gates[self.span_of_row]
        return _times(1 / self.multipliers.between(read_at), gates)

    def _weights(self, copy_weights: Callable[[Adapter, int, Tensor], Any], layer: int) -> Any:
        """Return the weights of the layer's heads. They are kept if a backward pass would hold them anyway."""
        key = (copy_weights.__name__, layer)
        if key in self.subgraph.weights:
            return self.subgraph.weights[key]
        weights = copy_weights(self.adapter, layer, self.subgraph.layers[layer].head_indices)
        if torch.is_grad_enabled() and not self.keep_z:
            self.subgraph.weights[key] = weights
        return weights

    def _cells(self, layer: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return the index that takes [head, row, ...] out of an activation [example, pos, head, ...]."""
        return *self.rows, self.subgraph.layers[layer].head_indices[:, None]

    def _baseline_rows(self, site: Site) -> Float[Tensor, "row d_model"]:
        return self.baseline[site][self.rows].to(self.dtype)

    def _baseline_with_rows(
        self, site: Site, rows: Float[Tensor, "row d_model"]
    ) -> Float[Tensor, "example pos d_model"]:
        return self.baseline[site].index_put(self.rows, rows.to(self.baseline[site]))

    def _ln1(self, layer: int, resid: Float[Tensor, "*any d_model"]) -> Float[Tensor, "*any d_model"]:
        """Turn a residual stream into the input of the layer's attention."""
        normed = self.adapter.call_module(self.adapter.norm("pre", layer), resid.to(self.adapter.dtype))
        return _times(self.multipliers.attention_read[layer], normed)


def site_after(adapter: Adapter, layer: int) -> Site:
    """Return where the residual stream that leaves a layer is recorded."""
    return ("resid", layer + 1) if layer < adapter.n_layers - 1 else ("resid_post", layer)


def _hook(method: Callable[..., Tensor | None], *arguments: object) -> Callable[[Tensor, object], Tensor | None]:
    """Make an edit's function that calls `method(*arguments, activation)`."""
    return lambda activation, _context: method(*arguments, activation)


def _times(constant: float, tensor: Tensor) -> Tensor:
    return tensor if constant == 1 else constant * tensor
