"""What the senders of a gated run have written so far, from which each receiver's input is a weighted sum.

A sender is a node that writes to the residual stream: the embedding, a head or an MLP. A *row* is one position of one
example. Gates have a leading axis `rows_or_1`, of length 1 if they are the same in every row.

`StoredWrites` is fast. `RecomputedWrites` keeps each head's `z`, which is n_heads times smaller than what it writes.
"""

from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.utils.checkpoint import checkpoint

Writes = Float[Tensor, "sender row d_model"]
Gates = Float[Tensor, "rows_or_1 receiver sender"]
Write = Callable[[Float[Tensor, "sender row width"]], Writes]  # From what is kept of some senders to what they write.


class StoredWrites:
    """Keeps all writes in one buffer, so that the inputs of a layer's receivers are one matrix product.

    Stacking the earlier writes anew for each layer would make autograd copy all of them at every layer, forwards and
    backwards. Here their gradients have a buffer too. Autograd cannot see dependencies that run through a buffer, so a
    dummy scalar, the `link`, is passed from each append to the next and to every sum. It makes the backward pass visit
    all the sums that read a write before it takes that write's gradient. Only one backward pass is possible.
    """

    def __init__(self, n_senders: int, like: Float[Tensor, "row d_model"]) -> None:
        self.writes: Writes = like.new_empty(n_senders, *like.shape)
        self.gradients = torch.zeros_like(self.writes) if torch.is_grad_enabled() else self.writes[:0]
        self.count = 0  # How many senders have been appended.
        self.link = like.new_zeros(())

    def append(self, kept: Float[Tensor, "sender row width"], write: Write) -> None:
        senders = slice(self.count, self.count + len(kept))
        self.link = _Append.apply(self.writes[senders], self.gradients[senders], self.link, write(kept))
        self.count = senders.stop

    def gated_sums(
        self, gates: Gates, first_sender: int, added_to: Float[Tensor, "row d_model"]
    ) -> Float[Tensor, "receiver row d_model"]:
        """Return `added_to` + Σ gate · write for each receiver. The gates are those of `first_sender` and onwards."""
        senders = slice(first_sender, first_sender + gates.shape[-1])
        return _GatedSums.apply(self.writes[senders], self.gradients[senders], self.link, gates, added_to)


class RecomputedWrites:
    """Like `StoredWrites`, but computes each layer's writes again whenever they are read, forwards and backwards."""

    def __init__(self) -> None:
        self._blocks: dict[int, tuple[Tensor, Write]] = {}  # The senders that were appended together, by the first.
        self.count = 0

    def append(self, kept: Float[Tensor, "sender row width"], write: Write) -> None:
        self._blocks[self.count] = kept, write
        self.count += len(kept)

    def gated_sums(
        self, gates: Gates, first_sender: int, added_to: Float[Tensor, "row d_model"]
    ) -> Float[Tensor, "receiver row d_model"]:
        def gated_sum(write: Write, kept: Tensor, block_gates: Gates) -> Tensor:
            writes = write(kept).to(added_to)
            return _by_receiver(block_gates @ _by_gates(writes, block_gates), added_to)

        sums, n_summed = added_to, 0
        while n_summed < gates.shape[-1]:
            kept, write = self._blocks[first_sender + n_summed]
            sums = sums + recomputed(gated_sum, write, kept, gates[..., n_summed : n_summed + len(kept)])
            n_summed += len(kept)
        return sums


def recomputed(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function without keeping its intermediate tensors. A backward pass calls it again."""
    if not torch.is_grad_enabled():
        return function(*arguments)
    # `checkpoint` would set up autocast for its arguments' device. That is off here, and not every device has it.
    no_device = torch.empty(0, device="meta")
    return checkpoint(lambda _: function(*arguments), no_device, use_reentrant=False, preserve_rng_state=False)


def _by_gates(vectors: Float[Tensor, "node row d_model"], gates: Gates) -> Float[Tensor, "rows_or_1 node rest"]:
    """Arrange vectors for a batched product with these gates."""
    return vectors.reshape(len(vectors), len(gates), -1).transpose(0, 1)


def _by_receiver(
    sums: Float[Tensor, "rows_or_1 receiver rest"], like: Float[Tensor, "row d_model"]
) -> Float[Tensor, "receiver row d_model"]:
    return sums.transpose(0, 1).reshape(-1, *like.shape)


class _Append(torch.autograd.Function):
    """Copies writes into the buffer. Its backward pass hands on the gradients that the sums have accumulated."""

    @staticmethod
    def forward(context: Any, buffer: Tensor, gradients: Tensor, link: Tensor, writes: Tensor) -> Tensor:
        context.gradients = gradients
        buffer.copy_(writes)
        return link.detach()

    @staticmethod
    def backward(context: Any, _link_gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, _link_gradient, context.gradients


class _GatedSums(torch.autograd.Function):
    """Computes `added_to + gates @ writes`. Its backward pass adds the writes' gradients to their buffer."""

    @staticmethod
    def forward(
        context: Any, writes: Tensor, gradients: Tensor, _link: Tensor, gates: Tensor, added_to: Tensor
    ) -> Tensor:
        context.for_backward = writes, gradients, gates.detach()
        return _by_receiver(gates @ _by_gates(writes, gates), added_to).add_(added_to)

    @staticmethod
    def backward(context: Any, sums_gradient: Tensor) -> tuple[Tensor | None, ...]:
        writes, gradients, gates = context.for_backward
        sums_gradient = _by_gates(sums_gradient, gates)
        _by_gates(gradients, gates).baddbmm_(gates.mT, sums_gradient)
        # The link needs no gradient of its own: autograd keeps to the order of its dependencies all the same.
        return None, None, None, sums_gradient @ _by_gates(writes, gates).mT, None
