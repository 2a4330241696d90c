"""Running a circuit: an intervention that puts a gate from 0 to 1 on every edge of the model's graph.

An edge leads from a sender (the embedding, a head or an MLP) to a receiver (a head's query, key or value input, an
MLP's input, or the logits). There are two recorded runs: the base run, which is patched, and the source run, which
supplies the embedding. Each receiver reads

    the base run's residual stream + Σ over senders of gate · (the sender's output now − its output in the base run)

So closing every gate gives the base run, and opening every gate gives the source run. In each layer:

1. Compute the input of each of the layer's receivers by that formula.
2. Replace the block's residual stream with the MLP's input.
3. Compute each head's `z` from its three inputs, in one of two ways.
   - *Sliced*: apply the head's rows of W_Q, W_K and W_V here. Attention then runs once, or with grouped queries once
     for each head of a group. This is not exact on every model (a norm across heads breaks it), so the caller checks.
   - *Unsliced*: run the layer's attention three times for each head, once on each input.
4. Store how each head's output changed, and add the gated changes to the MLP's input.
5. Store the rest of the change in the block's output as the MLP's. So "the MLP" stands for all that a block adds
   apart from its heads, including experts, or a convolution over positions.

An `Edit` is one hook at a *site*, such as ("z", layer). Its stage says in which pass of a layer's attention it acts:
"run" is the real pass, "preview" an extra pass on a changed input, and "rehearsal" an extra pass on the real input with
replaced queries, keys or values. `into` names one of a receiver's inputs.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from circuits.probe.engine.interventions import Edit, Intervention, Reading, RunContext
from circuits.probe.engine.sender_outputs import SenderOutputs
from circuits.probe.model.anatomy import per_head, residual_sum
from circuits.probe.model.bridge.adapter import Adapter, Site
from circuits.probe.model.running import memory_estimates
from circuits.probe.nodes import EMBED, LOGITS, AnyNode, Head, OtherNode

Receiver = tuple[AnyNode, str]  # A head with "q", "k" or "v", or another node with "in".
# Tensors per receiver. The forward pass holds its input before and after the norm, and the backward pass two gradients.
_TENSORS_PER_RECEIVER = 2


@dataclass(frozen=True, eq=False)
class EdgeGates(Intervention):
    """The gates on the edges of a circuit.

    Attributes:
        senders: In the order in which the model runs them. A node that is not listed sends no change.
        receivers: One that is not listed reads the base run.
        values: The gates. They may require a gradient.
        sliced: Whether to compute heads in the sliced way, in the layers whose weights allow it.
        embed_scale: Scales the embedding's change in each example, to interpolate from the base run to the source run.
    """

    adapter: Adapter = field(repr=False)
    senders: tuple[AnyNode, ...]
    receivers: tuple[Receiver, ...]
    values: Float[Tensor, "receiver sender"]
    sliced: bool
    embed_scale: Float[Tensor, "example"] | None = None

    @cached_property
    def receivers_by_layer(self) -> dict[int, dict[Receiver, int]]:
        """For each layer, its receivers and the index of each in `values`."""
        by_layer: dict[int, dict[Receiver, int]] = defaultdict(dict)
        for index, (node, into) in enumerate(self.receivers):
            by_layer[node.layer][node, into] = index
        return by_layer

    def edits(self) -> list[Edit]:
        return self._edits

    def reads(self) -> list[Reading]:
        adapter = self.adapter
        sites = [*adapter.sites("resid", "q", "k", "v", "z", "attn_out"), _site_after(adapter, adapter.n_layers - 1)]
        return [("source", ("resid", 0)), *(("base", site) for site in sites)]

    def edited_positions(self, context: RunContext) -> Bool[Tensor, "example pos"]:
        return context.differs

    def scratch_bytes(self, adapter: Adapter, length: int) -> int:
        receivers_at_once = max(map(len, self.receivers_by_layer.values()), default=0)
        n_tensors = len(self.senders) + _TENSORS_PER_RECEIVER * receivers_at_once
        return n_tensors * length * _position_bytes(adapter)

    def backward_bytes(self, length: int, changed: int) -> int:
        """Estimate the memory that a backward pass adds for one example, in which `changed` positions can change."""
        adapter = self.adapter
        n_tensors = len(self.senders) + _TENSORS_PER_RECEIVER * len(self.receivers)
        turns_by_layer = defaultdict(set)
        for edit in self._edits:
            _, layer = edit.site
            turns_by_layer[layer].add(edit.pass_index)
        attention_passes = max(map(len, turns_by_layer.values()))
        saved_by_autograd = adapter.n_layers * memory_estimates.run_bytes(adapter, length) * (1 + attention_passes) // 2
        return n_tensors * changed * _position_bytes(adapter) + saved_by_autograd

    @cached_property
    def _edits(self) -> list[Edit]:
        """The hooks of every layer. One that `overwrites` its activation spares the model from computing it."""
        edits = []
        for layer in range(self.adapter.n_layers):
            edits.append(Edit(("resid", layer), self._hook(_GatedRun.start_layer, layer)))
            if self.adapter.layers[layer].n_heads:
                sliced = self.sliced and per_head.is_sliceable(self.adapter, layer)
                edits += self._sliced_attention(layer) if sliced else self._unsliced_attention(layer)
                edits.append(Edit(("z", layer), self._hook(_GatedRun.store_head_outputs, layer)))
                edits.append(Edit(("attn_out", layer), self._hook(_GatedRun.send_heads_to_mlp, layer), overwrites=True))
            mlp_sends = OtherNode("mlp", layer) in self.senders
            edits.append(
                Edit(("resid_post", layer), self._hook(_GatedRun.finish_layer, layer), overwrites=not mlp_sends)
            )
        return edits

    def _sliced_attention(self, layer: int) -> Iterator[Edit]:
        """Yield the hooks of the sliced way. Heads that share keys need different keys here, so they take turns.

        Turn 0 is the model's real pass of attention. The others are extra passes before it, whose output is dropped.
        """
        info = self.adapter.layers[layer]
        groups = defaultdict(list)  # The heads that share each key-value head.
        for head in self._receiving_heads(layer):
            groups[head * info.layouts["k"].n_heads // info.n_heads].append(head)
        for turn in range(max(map(len, groups.values()), default=1)):
            heads = [group[turn] for group in groups.values() if turn < len(group)]
            edit = partial(Edit, stage="run" if turn == 0 else "rehearsal", pass_index=turn)
            for into in "qkv":
                yield edit((into, layer), self._hook(_GatedRun.project_inputs, into, layer, heads), overwrites=True)
            yield edit(("z", layer), self._hook(_GatedRun.save_z, heads))

    def _unsliced_attention(self, layer: int) -> Iterator[Edit]:
        """Yield the hooks of three extra passes of attention for each head, which give its keys, values and queries.

        The third pass gets the saved keys and values, and so gives `z`. It is the queries' pass, so that a model which
        gates a head's output (Qwen3-Next) computes that gate from the queries' input.
        """
        for head in self._receiving_heads(layer):
            for turn, into in enumerate("kvq", start=3 * head):
                edit = partial(Edit, stage="preview", pass_index=turn)
                yield edit(("ln1_out", layer), self._hook(_GatedRun.attention_input, Head(layer, head), into))
                yield edit((into, layer), self._hook(_GatedRun.save_projection, into))
            for into in "kv":
                yield edit((into, layer), self._hook(_GatedRun.restore_projection, into), overwrites=True)
            yield edit(("z", layer), self._hook(_GatedRun.save_z, [head]))

    def _receiving_heads(self, layer: int) -> list[int]:
        return sorted({node.head for node, _ in self.receivers_by_layer[layer] if isinstance(node, Head)})

    def _hook(
        self, method: Callable[..., Tensor | None], *arguments: object
    ) -> Callable[[Tensor, RunContext], Tensor | None]:
        """Make a hook that calls `method(run, *arguments, activation)`. The first hook to fire creates the run."""

        def hook(activation: Tensor, context: RunContext) -> Tensor | None:
            if "run" not in context.scratch:
                context.scratch["run"] = _GatedRun(self, context)
            return method(context.scratch["run"], *arguments, activation)

        return hook


class _GatedRun:
    """The state of one forward pass under gates. Its public methods are the hooks, in the order in which they fire.

    It computes only on "rows": the (example, position) pairs that are not padding and can differ between the two runs.
    Some models multiply the residual stream, or what is added to it, by constants, the `multipliers`. The gates are
    scaled by those. `multipliers.between(site)` is their product on the direct path from that site to the final norm.
    """

    def __init__(self, gates: EdgeGates, context: RunContext) -> None:
        self.gates = gates
        self.adapter = gates.adapter
        self.base = context.recorded["base"]
        self.multipliers = residual_sum.multipliers(self.adapter)
        self.rows = (context.differs & context.unpadded).nonzero(as_tuple=True)
        self.dtype = torch.promote_types(self.adapter.dtype, torch.float32)
        self.saved_projections: dict[str, Tensor] = {}

        embed_change = context.recorded["source"]["resid", 0][self.rows] - self._base_rows(("resid", 0))
        self.sender_changes = SenderOutputs(len(gates.senders), embed_change)
        if gates.embed_scale is not None:
            examples, _ = self.rows
            embed_change = embed_change * gates.embed_scale.to(embed_change)[examples, None]
        self.sender_changes.append([embed_change] if EMBED in gates.senders else [])

        # The gates are scaled as if each receiver were the final norm. An earlier one divides by its own `between`.
        to_final_norm = [self.multipliers.between(_change_site(node)) for node in gates.senders]
        self.scaled_gates = gates.values.to(embed_change) * embed_change.new_tensor(to_final_norm)

    def start_layer(self, layer: int, _resid: Tensor) -> Tensor:
        """Compute the inputs of the layer's receivers, and return the MLP's as the block's residual stream."""
        gate_index = self.gates.receivers_by_layer[layer]
        mlp = (OtherNode("mlp", layer), "in")
        head_receivers = [receiver for receiver in gate_index if receiver != mlp]
        mlp_receivers = [mlp] if mlp in gate_index else []
        indices = [gate_index[receiver] for receiver in (*head_receivers, *mlp_receivers)]
        base_resid = self._base_rows(("resid", layer))
        gates = self.scaled_gates[indices] / self.multipliers.between(("resid", layer))
        inputs = self.sender_changes.gated_sums(gates, added_to=base_resid)
        head_inputs, mlp_inputs = inputs.split([len(head_receivers), len(mlp_receivers)])
        resid = mlp_inputs[0] if mlp_receivers else base_resid

        self.first_sender_of_layer = self.sender_changes.count
        self.z_by_head: dict[int, Tensor] = {}
        # The part of the change in the block's output that these hooks put there, and so is not the MLP's.
        self.injected_change = self.multipliers.skip_connection[layer] * (resid - base_resid)
        self.normed_inputs: dict[Receiver, Tensor] = {}
        if head_receivers:
            self.normed_inputs = dict(zip(head_receivers, self._ln1(layer, head_inputs).unbind(), strict=True))
        return self._base_with_rows(("resid", layer), resid)

    def project_inputs(self, into: str, layer: int, heads: list[int], projection: Tensor) -> Tensor:
        """Return the layer's queries, keys or values, with those of `heads` computed from their inputs (sliced way)."""
        group_size = self.adapter.layers[layer].n_heads // projection.shape[2]
        projected = {}
        for head in heads:
            normed = self.normed_inputs.get((Head(layer, head), into))
            if normed is not None:
                projected[head // group_size] = per_head.project_head(self.adapter, into, layer, head, normed)
        return self._base_with_heads((into, layer), projected)

    def attention_input(self, head: Head, into: str, _normed: Tensor) -> Tensor:
        """Return one input of one head, for the whole layer's attention to run on (unsliced way)."""
        base_input = self._ln1(head.layer, self.base["resid", head.layer])
        if (head, into) not in self.normed_inputs:
            return base_input
        return base_input.index_put(self.rows, self.normed_inputs[head, into])

    def save_projection(self, into: str, projection: Tensor) -> None:
        self.saved_projections[into] = projection.clone()

    def restore_projection(self, into: str, _projection: Tensor) -> Tensor:
        return self.saved_projections.pop(into)

    def save_z(self, heads: list[int], z: Tensor) -> None:
        self.z_by_head |= dict(zip(heads, z[:, :, heads][self.rows].unbind(1), strict=True))

    def store_head_outputs(self, layer: int, _z: Tensor) -> Tensor:
        """Store how the output of each sending head changed, and return the layer's new `z`."""
        z = self._base_with_heads(("z", layer), self.z_by_head)
        heads = [node.head for node in self.gates.senders if isinstance(node, Head) and node.layer == layer]
        if heads:
            base_z = self.base["z", layer]
            self.sender_changes.append(
                per_head.output_changes(self.adapter, layer, heads, z[self.rows], base_z[self.rows])
            )
        return z

    def send_heads_to_mlp(self, layer: int, _attn_out: Tensor) -> Tensor:
        """Return the base run's attention output, plus the changes that the layer's heads send to its MLP."""
        index = self.gates.receivers_by_layer[layer].get((OtherNode("mlp", layer), "in"))
        if index is None:
            return self.base["attn_out", layer]
        gates = self.scaled_gates[index : index + 1] / self.multipliers.between(("z", layer))
        change = self.sender_changes.gated_sums(gates, first_sender=self.first_sender_of_layer)[0]
        self.injected_change = self.injected_change + self.multipliers.written["z", layer] * change
        return self._base_with_rows(("attn_out", layer), self._base_rows(("attn_out", layer)) + change)

    def finish_layer(self, layer: int, resid_post: Tensor) -> Tensor | None:
        """Store how the MLP's output changed. After the last layer, return what the logits read."""
        site = _site_after(self.adapter, layer)
        base_resid = self._base_rows(site)
        if OtherNode("mlp", layer) in self.gates.senders:
            self.sender_changes.append([resid_post[self.rows] - base_resid - self.injected_change])
        if layer < self.adapter.n_layers - 1:
            return None
        indices = list(self.gates.receivers_by_layer[LOGITS.layer].values())
        gates = self.scaled_gates[indices].sum(0, keepdim=True)  # Zeros, if no edge reaches the logits.
        return self._base_with_rows(site, self.sender_changes.gated_sums(gates, added_to=base_resid)[0])

    def _base_rows(self, site: Site) -> Float[Tensor, "row d_model"]:
        return self.base[site][self.rows].to(self.dtype)

    def _base_with_rows(self, site: Site, rows: Float[Tensor, "row d_model"]) -> Float[Tensor, "example pos d_model"]:
        """Return the base run's activation with its rows replaced."""
        return self.base[site].index_put(self.rows, rows.to(self.base[site]))

    def _base_with_heads(
        self, site: Site, rows_by_head: dict[int, Float[Tensor, "row d_head"]]
    ) -> Float[Tensor, "example pos head d_head"]:
        """Return the base run's activation with the rows of some heads replaced."""
        if not rows_by_head:
            return self.base[site]
        examples, positions = self.rows
        index = examples[:, None], positions[:, None], examples.new_tensor(list(rows_by_head))
        return self.base[site].index_put(index, torch.stack(list(rows_by_head.values()), dim=1))

    def _ln1(self, layer: int, resid: Float[Tensor, "*any d_model"]) -> Float[Tensor, "*any d_model"]:
        """Turn a residual stream into the input of the layer's attention."""
        normed = self.adapter.call_module(self.adapter.norm("pre", layer), resid.to(self.adapter.dtype))
        multiplier = self.multipliers.attention_read[layer]
        return normed if multiplier == 1 else normed * multiplier


def _site_after(adapter: Adapter, layer: int) -> Site:
    """Return where the residual stream that leaves a layer is recorded."""
    return ("resid", layer + 1) if layer < adapter.n_layers - 1 else ("resid_post", layer)


def _change_site(node: AnyNode) -> Site:
    """Return where a sender's change is measured: a head's in `z`, any other in the residual stream after it."""
    return ("z", node.layer) if isinstance(node, Head) else ("resid", node.layer + 1)


def _position_bytes(adapter: Adapter) -> int:
    """Return the size of one position of the residual stream, which is held here in at least 32 bits."""
    return adapter.d_model * max(4, adapter.dtype.itemsize)
