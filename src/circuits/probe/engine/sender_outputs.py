"""A buffer of the senders' outputs, from which every receiver's input is one matrix product.

In a circuit, a sender is a node that writes to the residual stream (the embedding, a head or an MLP), and a receiver
reads a weighted sum of earlier senders. Stacking the earlier outputs anew for each layer would make autograd copy all
of them at every layer, forwards and backwards. Here the outputs and their gradients stay in two preallocated buffers.

Autograd cannot see dependencies that run through a buffer. So a dummy scalar, the `link`, is passed from each append to
the next and to every sum. It makes the backward pass visit all the sums that read an output before it takes that
output's gradient. Gradients accumulate in place, so only one backward pass is possible.
"""

from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor


class SenderOutputs:
    """The outputs of the senders that have run so far, in order. A row is one position of one example."""

    def __init__(self, n_senders: int, like: Float[Tensor, "row d_model"]) -> None:
        self.outputs: Float[Tensor, "sender row d_model"] = like.new_empty(n_senders, *like.shape)
        self.gradients = torch.zeros_like(self.outputs) if torch.is_grad_enabled() else self.outputs[:0]
        self.count = 0  # How many senders have been appended.
        self.link = like.new_zeros(())

    def append(self, outputs: Sequence[Float[Tensor, "row d_model"]]) -> None:
        """Copy the outputs of the next senders into the buffer."""
        senders = slice(self.count, self.count + len(outputs))
        self.link = _Append.apply(self.outputs[senders], self.gradients[senders], self.link, *outputs)
        self.count = senders.stop

    def gated_sums(
        self,
        gates: Float[Tensor, "receiver sender"],
        first_sender: int = 0,
        added_to: Float[Tensor, "row d_model"] | None = None,
    ) -> Float[Tensor, "receiver row d_model"]:
        """Return `added_to` + Σ gate · output for each receiver, over the senders from `first_sender` to the latest."""
        senders = slice(first_sender, self.count)
        return _GatedSums.apply(self.outputs[senders], self.gradients[senders], self.link, gates[:, senders], added_to)


class _Append(torch.autograd.Function):
    """Copies outputs into the buffer. Its backward pass hands on the gradients that the sums have accumulated."""

    @staticmethod
    def forward(context: Any, buffer: Tensor, gradients: Tensor, link: Tensor, *outputs: Tensor) -> Tensor:
        context.gradients = gradients
        for slot, output in zip(buffer, outputs, strict=True):
            slot.copy_(output)
        return link.clone()

    @staticmethod
    def backward(context: Any, link_gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, link_gradient, *context.gradients


class _GatedSums(torch.autograd.Function):
    """Computes `added_to + gates @ outputs`. Its backward pass adds the outputs' gradients to their buffer."""

    @staticmethod
    def forward(
        context: Any, outputs: Tensor, gradients: Tensor, _link: Tensor, gates: Tensor, added_to: Tensor | None
    ) -> Tensor:
        context.for_backward = outputs, gradients, gates.detach()
        flat_outputs = outputs.flatten(1)
        sums = gates @ flat_outputs if added_to is None else torch.addmm(added_to.flatten(), gates, flat_outputs)
        return sums.view(len(gates), *outputs.shape[1:])

    @staticmethod
    def backward(context: Any, sums_gradient: Tensor) -> tuple[Tensor | None, ...]:
        outputs, gradients, gates = context.for_backward
        flat_gradient = sums_gradient.flatten(1)
        gradients.flatten(1).addmm_(gates.T, flat_gradient)
        link_gradient = sums_gradient.new_zeros(())
        gates_gradient = flat_gradient @ outputs.flatten(1).T
        return None, None, link_gradient, gates_gradient, None
