"""Work that a patched run need not do, left out of the bridge's own forward pass.

The model still runs from its embedding to its logits, so that its masks, rotary angles and soft caps
are its own. On the way:

- blocks before the first patched one are skipped, and that block starts from the recorded stream;
- a linear layer computes only the rows (example, position) that can both change and matter. The keys
  and values of other rows come from the record. Their other activations are never read;
- the unembedding computes only the tokens that the metric reads.

Everything is undone when the block ends, however it ends.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from circuits.probe.model.kernels import overridden
from circuits.probe.model.wiring import Record, Wiring, hooked

RECORDED = ("resid", "k", "v", "z")
_DENSE_ENOUGH = 0.9  # Above this share of rows, picking them out costs more than computing them all.


@dataclass(frozen=True)
class Plan:
    first_layer: int
    attention_known: bool  # In the first layer, nothing changes before `z`.
    live: Bool[Tensor, "batch pos"]
    read: Bool[Tensor, "batch pos"]


@contextmanager
def resumed(wiring: Wiring, base: Record, plan: Plan, returns_tuple: int) -> Iterator[None]:
    """`base` is the record of the unpatched examples, of which the batch holds whole copies."""
    copies = len(plan.live) // len(base["resid", 0])

    def recorded(site: str, layer: int) -> Callable[[], Tensor]:
        return lambda: base[site, layer].flatten(2).repeat(copies, 1, 1)

    def skip(hidden_states: Tensor, *_args: Any, **_kwargs: Any) -> Any:
        return (hidden_states, *[None] * (returns_tuple - 1)) if returns_tuple else hidden_states

    live, read, none = (_Rows(mask) for mask in (plan.live, plan.read, torch.zeros_like(plan.live)))
    with ExitStack() as stack:
        for block in wiring.blocks[: plan.first_layer]:
            stack.enter_context(overridden(block, "forward", skip))
        start = recorded("resid", plan.first_layer)
        stack.enter_context(hooked(wiring.point("resid", plan.first_layer), lambda _: start()))
        for layer in range(plan.first_layer, wiring.n_layers):
            block = wiring.blocks[layer]
            known = layer == plan.first_layer and plan.attention_known
            keys, queries = none if known else live, read if layer == wiring.n_layers - 1 else live
            (none if known else queries).restrict(stack, [block.attn.q], block.attn.q)
            keys.restrict(stack, [block.attn.k], block.attn.k, recorded("k", layer))
            keys.restrict(stack, [block.attn.v], block.attn.v, recorded("v", layer))
            if known:
                z = recorded("z", layer)
                stack.enter_context(hooked(wiring.point("z", layer), lambda _, z=z: z()))  # type: ignore[misc]
            queries.restrict(stack, [block.attn.o], block.attn.o)
            if wiring.has_mlp and (parts := _dense_mlp(block.mlp)):
                queries.restrict(stack, *parts)
        yield


def _dense_mlp(mlp: Any) -> tuple[list[Any], Any] | None:
    """The linear layers that open and close an MLP. Mixtures of experts and fused gates simply run on all rows."""
    names = set(mlp.submodules)
    if names not in ({"in", "out"}, {"gate", "in", "out"}):
        return None
    return [mlp._modules[name] for name in names - {"out"}], mlp._modules["out"]


class _Rows:
    def __init__(self, mask: Bool[Tensor, "batch pos"]) -> None:
        self.total, self.index = mask.numel(), mask.flatten().nonzero()[:, 0]

    def restrict(
        self, stack: ExitStack, firsts: list[Any], last: Any, rest: Callable[[], Tensor] | None = None
    ) -> None:
        """From the linear layers `firsts` to `last`, only these rows pass. The others leave as `rest`, or zero."""
        if len(self.index) > _DENSE_ENOUGH * self.total:
            return
        shape: list[int] = []

        def gather(_module: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
            shape[:] = inputs[0].shape[:-1]
            return inputs[0].reshape(self.total, -1).index_select(0, self.index)

        def scatter(rows: Tensor) -> Tensor:
            whole = rows.new_zeros(self.total, rows.shape[-1]) if rest is None else rest().view(self.total, -1)
            return whole.index_copy_(0, self.index, rows).view(*shape, -1)

        # Just inside the bridge's hook points, which go on seeing whole tensors.
        for linear in firsts:
            stack.enter_context(_inside(linear, gather, None))
        stack.enter_context(_inside(last, None, scatter))


@contextmanager
def _inside(linear: Any, before: Any, after: Any) -> Iterator[None]:
    module = linear.original_component
    with module.register_forward_pre_hook(before) if before else hooked(module, after):
        yield


@contextmanager
def only_columns(wiring: Wiring, columns: Int[Tensor, "batch n column"]) -> Iterator[None]:
    """The unembedding gives [batch, n, column]. What the model then does to its logits, it does to these."""
    head = wiring.bridge.unembed.original_component

    def forward(stream: Float[Tensor, "batch n d_model"]) -> Float[Tensor, "batch n column"]:
        logits = (head.weight[columns] @ stream[..., None])[..., 0]
        return logits if head.bias is None else logits + head.bias[columns]

    with overridden(head, "forward", forward):
        yield


@contextmanager
def block_returns(wiring: Wiring) -> Iterator[list[int]]:
    """Notes, during a run, the length of the tuple that a block returns; 0 for a bare tensor."""
    lengths: list[int] = []
    with hooked(wiring.blocks[0], lambda output: lengths.append(0 if isinstance(output, Tensor) else len(output))):
        yield lengths
