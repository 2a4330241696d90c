"""What each sender writes now, less what it wrote in the base run, in one buffer that receivers read by one product.

Autograd would copy all earlier rows for every layer, forwards and backwards. Here the rows and their slopes stay in
place, and a scalar `link` from each step to the next keeps the backward pass in order. It allows one backward pass.
"""

from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor


class SenderOutputs:
    def __init__(self, senders: int, like: Float[Tensor, "row d_model"]) -> None:
        self.rows: Float[Tensor, "sender row d_model"] = like.new_empty(senders, *like.shape)
        self.slopes = torch.zeros_like(self.rows) if torch.is_grad_enabled() else self.rows[:0]
        self.count, self.link = 0, like.new_zeros(())

    def append(self, writes: Sequence[Float[Tensor, "row d_model"]]) -> None:
        span = slice(self.count, self.count + len(writes))
        self.link, self.count = _Append.apply(self.rows[span], self.slopes[span], self.link, *writes), span.stop

    def mix(
        self, gates: Float[Tensor, "receiver sender"], first: int = 0, onto: Float[Tensor, "row d_model"] | None = None
    ) -> Float[Tensor, "receiver row d_model"]:
        """The gated sums of the senders from `first` to the latest, each added to `onto`."""
        span = slice(first, self.count)
        return _Mix.apply(self.rows[span], self.slopes[span], self.link, gates[:, span], onto)


class _Append(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, slopes: Tensor, link: Tensor, *writes: Tensor) -> Tensor:
        context.slopes = slopes
        for row, write in zip(rows, writes, strict=True):
            row.copy_(write)
        return link.clone()

    @staticmethod
    def backward(context: Any, link: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, link, *context.slopes


class _Mix(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, rows: Tensor, slopes: Tensor, _link: Tensor, gates: Tensor, onto: Tensor | None
    ) -> Tensor:
        context.kept, flat = (rows, slopes, gates.detach()), rows.flatten(1)
        mixed = gates @ flat if onto is None else torch.addmm(onto.flatten(), gates, flat)
        return mixed.view(len(gates), *rows.shape[1:])

    @staticmethod
    def backward(context: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        (rows, slopes, gates), flat = context.kept, slope.flatten(1)
        slopes.flatten(1).addmm_(gates.T, flat)
        return None, None, slope.new_zeros(()), flat @ rows.flatten(1).T, None
