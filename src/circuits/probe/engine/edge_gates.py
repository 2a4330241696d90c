"""A circuit as an intervention: a gate from 0 to 1 on each edge. A receiver reads

    the base run's stream + Σ over its senders of gate · (what the sender writes now − what it wrote in the base run)

and the embedding writes the source run's. So no edges give the base run, and all edges the source run.

The model's own stream through a block is made the input of its MLP. That node's write is then whatever the block
adds beside its heads, so that it also holds experts, or a mixer of positions. The heads get inputs of their own, in
one of two ways. By *previews*, attention runs three times for each head. By *slices*, a head's rows of the projections
are applied here, and attention runs once for each head of a group that shares keys. Slices are tried before they are
trusted: a norm across heads, for one, defeats them.
"""

from collections import defaultdict
from collections.abc import Iterator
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
_LAYER_COPIES = 4  # Of a layer's inputs: mixed, normalised, and the slopes of both.


@dataclass(frozen=True, eq=False)
class EdgeGates(Intervention):
    """Senders come in the model's order. One that is not listed sends nothing, and a receiver that is not listed reads
    the base run. `values` may require a gradient. `strength` scales the embedding's change in each example."""

    adapter: Adapter = field(repr=False)
    senders: tuple[AnyNode, ...]
    receivers: tuple[Receiver, ...]
    values: Float[Tensor, "receiver sender"]
    sliced: bool
    strength: Float[Tensor, "example"] | None = None

    @cached_property
    def inputs(self) -> dict[int, dict[Receiver, int]]:
        """By layer, each receiver's row in `values`."""
        found: dict[int, dict[Receiver, int]] = defaultdict(dict)
        for row, receiver in enumerate(self.receivers):
            found[receiver[0].layer][receiver] = row
        return found

    def heads(self, layer: int) -> list[int]:
        """Those that read some edge."""
        return sorted({node.head for node, _ in self.inputs[layer] if isinstance(node, Head)})

    def edits(self) -> list[Edit]:
        return self._edits

    def reads(self) -> list[Reading]:
        sites = [*self.adapter.sites("resid", "q", "k", "v", "z", "attn_out"), after(self.adapter)]
        return [("source", ("resid", 0)), *(("base", site) for site in sites)]

    def changes(self, context: RunContext) -> Bool[Tensor, "example pos"]:
        return context.differs

    def bytes(self, adapter: Adapter, length: int) -> int:
        streams = len(self.senders) + _LAYER_COPIES // 2 * max(map(len, self.inputs.values()), default=0)
        return streams * length * adapter.d_model * max(4, adapter.dtype.itemsize)

    def backward_bytes(self, length: int, changed: int) -> int:
        """What a backward pass adds, for one example of which so many positions change."""
        adapter = self.adapter
        streams = len(self.senders) + _LAYER_COPIES // 2 * len(self.receivers)
        passes = max(len({edit.turn for edit in self._edits if edit.site[1] == at}) for at in range(adapter.n_layers))
        kept = adapter.n_layers * memory_estimates.run_bytes(adapter, length) * (1 + passes) // 2
        return streams * changed * adapter.d_model * max(4, adapter.dtype.itemsize) + kept

    @cached_property
    def _edits(self) -> list[Edit]:
        edits = []
        for at, layer in enumerate(self.adapter.layers):
            edits.append(Edit(("resid", at), self._step(_Run.enter, at)))
            if layer.heads:
                sliced = self.sliced and per_head.is_sliceable(self.adapter, at)
                edits += self._by_slices(at) if sliced else self._by_previews(at)
                edits.append(Edit(("z", at), self._step(_Run.write, at)))
                edits.append(Edit(("attn_out", at), self._step(_Run.pass_on, at), supplies=True))
            unread = OtherNode("mlp", at) not in self.senders
            edits.append(Edit(("resid_post", at), self._step(_Run.leave, at), supplies=unread))
        return edits

    def _by_slices(self, at: int) -> Iterator[Edit]:
        layer, groups = self.adapter.layers[at], defaultdict(list)
        for head in self.heads(at):
            groups[head * layer.layouts["k"].count // layer.heads].append(head)
        for turn in range(max(map(len, groups.values()), default=1)):
            heads = [group[turn] for group in groups.values() if turn < len(group)]
            staged = partial(Edit, stage="rehearsal" if turn else "run", turn=turn)
            for site in "qkv":
                yield staged((site, at), self._step(_Run.project, (site, at), heads), supplies=True)
            yield staged(("z", at), self._step(_Run.take, heads))

    def _by_previews(self, at: int) -> Iterator[Edit]:
        """The last pass has the queries' input, so that a gate on the head's output follows its queries."""
        for head in self.heads(at):
            for turn, site in enumerate("kvq", 3 * head):
                staged = partial(Edit, stage="preview", turn=turn)
                yield staged(("ln1_out", at), self._step(_Run.normed, Head(at, head), site))
                yield staged((site, at), self._step(_Run.hold, site))
            yield from (staged((site, at), self._step(_Run.release, site), supplies=True) for site in "kv")
            yield staged(("z", at), self._step(_Run.take, [head]))

    def _step(self, method: object, *arguments: object) -> "partial[Tensor | None]":
        return partial(self._call, method, arguments)

    def _call(self, method: object, arguments: tuple[object, ...], value: Tensor, context: RunContext) -> Tensor | None:
        if "run" not in context.notes:
            context.notes["run"] = _Run(self, context)
        return method(context.notes["run"], *arguments, value)  # type: ignore[operator]


def after(adapter: Adapter, layer: int = -1) -> Site:
    """Where the stream that leaves a layer is recorded; by default, the last."""
    return ("resid", layer + 1) if 0 <= layer < adapter.n_layers - 1 else ("resid_post", adapter.n_layers - 1)


class _Run:
    """One run under gates, on the rows (example, position) that can both change and matter.

    The ledger holds each write as its node gives it. Multipliers on the stream go into the gates.
    """

    def __init__(self, gates: EdgeGates, context: RunContext) -> None:
        self.gates, self.adapter, self.base = gates, gates.adapter, context.records["base"]
        self.gains = residual_sum.multipliers(self.adapter)
        self.rows = (context.differs & context.matters).nonzero(as_tuple=True)
        self.dtype = torch.promote_types(self.adapter.dtype, torch.float32)
        change = context.records["source"]["resid", 0][self.rows] - self.recorded(("resid", 0))
        self.ledger = SenderOutputs(len(gates.senders), change)
        if gates.strength is not None:
            change = change * gates.strength.to(change)[self.rows[0], None]
        self.ledger.append([change] * (EMBED in gates.senders))
        reaching = [self.gains.between(self._origin(node)) for node in gates.senders]
        self.values = gates.values.to(change) * change.new_tensor(reaching)  # As they would reach the last norm.
        self.held: dict[str, Tensor] = {}

    def recorded(self, site: Site) -> Tensor:
        return self.base[site][self.rows].to(self.dtype)

    def whole(self, site: Site, rows: Tensor) -> Tensor:
        """The base run's activation, with these rows."""
        return self.base[site].index_put(self.rows, rows.to(self.base[site]))

    def enter(self, at: int, _stream: Tensor) -> Tensor:
        inputs, mlp, before = self.gates.inputs[at], (OtherNode("mlp", at), "in"), self.recorded(("resid", at))
        order = sorted(inputs, key=lambda receiver: receiver == mlp)
        gates = self.values[[inputs[receiver] for receiver in order]] / self.gains.between(("resid", at))
        mixed, count = self.ledger.mix(gates, onto=before), len(order) - (mlp in inputs)
        heads, own = mixed.split([count, len(order) - count])
        stream, self.first, self.z = own[0] if len(own) else before, self.ledger.count, dict[int, Tensor]()
        self.accounted = self.gains.carried[at] * (stream - before)
        self.inputs = dict(zip(order, self._norm(at, heads).unbind(), strict=False)) if count else {}
        return self.whole(("resid", at), stream)

    def with_heads(self, site: Site, heads: dict[int, Tensor]) -> Tensor:
        """The base run's activation, with these heads' rows."""
        if not heads:
            return self.base[site]
        cells = *(index[:, None] for index in self.rows), self.rows[0].new_tensor(list(heads))
        return self.base[site].index_put(cells, torch.stack(list(heads.values()), dim=1))

    def project(self, site: Site, heads: list[int], own: Tensor) -> Tensor:
        (into, at), group = site, self.adapter.layers[site[1]].heads // own.shape[2]
        fed = {head: self.inputs[key] for head in heads if (key := (Head(at, head), into)) in self.inputs}
        return self.with_heads(
            site, {head // group: per_head.project_head(self.adapter, into, at, head, fed[head]) for head in fed}
        )

    def normed(self, head: Head, into: str, _own: Tensor) -> Tensor:
        before = self._norm(head.layer, self.base["resid", head.layer])
        return before.index_put(self.rows, self.inputs[head, into]) if (head, into) in self.inputs else before

    def hold(self, site: str, value: Tensor) -> None:
        self.held[site] = value.clone()

    def release(self, site: str, _own: Tensor) -> Tensor:
        return self.held.pop(site)

    def take(self, heads: list[int], z: Tensor) -> None:
        self.z |= dict(zip(heads, z[:, :, heads][self.rows].unbind(1), strict=True))

    def write(self, at: int, _own: Tensor) -> Tensor:
        now = self.with_heads(("z", at), self.z)
        if sending := [node.head for node in self.gates.senders if isinstance(node, Head) and node.layer == at]:
            self.ledger.append(
                per_head.output_changes(self.adapter, at, sending, now[self.rows], self.base["z", at][self.rows])
            )
        return now

    def pass_on(self, at: int, _own: Tensor) -> Tensor:
        """What this layer's heads send to its MLP."""
        if (row := self.gates.inputs[at].get((OtherNode("mlp", at), "in"))) is None:
            return self.base["attn_out", at]
        change = self.ledger.mix(self.values[row : row + 1] / self.gains.between(("z", at)), self.first)[0]
        self.accounted = self.accounted + self.gains.written["z", at] * change
        return self.whole(("attn_out", at), self.recorded(("attn_out", at)) + change)

    def leave(self, at: int, stream: Tensor) -> Tensor | None:
        before = self.recorded(after(self.adapter, at))
        if OtherNode("mlp", at) in self.gates.senders:
            self.ledger.append([stream[self.rows] - before - self.accounted])
        if at < self.adapter.n_layers - 1:
            return None
        gates = self.values[list(self.gates.inputs[LOGITS.layer].values())].sum(0, keepdim=True)
        return self.whole(after(self.adapter), self.ledger.mix(gates, onto=before)[0])

    def _norm(self, at: int, stream: Tensor) -> Tensor:
        normed = self.adapter.call_module(self.adapter.norm("pre", at), stream.to(self.adapter.dtype))
        return normed if self.gains.read[at] == 1 else normed * self.gains.read[at]

    @staticmethod
    def _origin(node: AnyNode) -> Site:
        """The site whose multiplier applies to the node's row in the ledger."""
        return ("z", node.layer) if isinstance(node, Head) else ("resid", node.layer + 1)
