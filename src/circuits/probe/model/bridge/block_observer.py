"""Watch one transformer block during a short forward pass, to learn what it computes.

The observer records the tensor at each of the block's TransformerLens hook points that fires. In the same pass it
tests whether anything other than attention, such as a convolution or a recurrence, moves information between
positions:

1. The pass has two examples. At the block's input, they are made to differ in their first position alone.
2. The outputs of the attention heads (`z`) are set to zero.
3. If the two examples then differ at a later position of the block's output, something else has mixed positions.

The pass is spoiled by these edits, so only the shapes of its tensors, and its causal masks, mean anything.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from circuits.probe.model.pytorch.temporary_hooks import output_hook

BATCH_SIZE = 2  # The two examples that are compared.
_SMALLEST_DIFFERENCE = 1e-5  # As a fraction of a vector's norm. Less than this is rounding.

# Hook points, by their paths inside a block.
_BLOCK_INPUT = "hook_in"
_BLOCK_OUTPUT = "hook_out"
_PATTERN = "attn.hook_pattern"
_Z = "attn.o.hook_in"


class BlockObserver:
    """The record of one block in a pass on tokens of the shape `[BATCH_SIZE, length]`.

    Attributes:
        hook_points: The hook points to watch, by their paths inside the block.
        activations: The last tensor seen at each of those that fired, by the hook point's path.
    """

    def __init__(self, hook_points: Mapping[str, nn.Module], length: int, d_model: int) -> None:
        self.hook_points = hook_points
        self.length = length
        self.d_model = d_model
        self.activations: dict[str, Tensor] = {}
        self._calls: Counter[str] = Counter()

    @contextmanager
    def observing(self) -> Iterator[None]:
        """Hook the block inside the `with` block, in which the model is to be run once."""
        with ExitStack() as stack:
            for path, hook_point in self.hook_points.items():
                stack.enter_context(output_hook(hook_point, partial(self._record_and_edit, path)))
            yield

    def _record_and_edit(self, path: str, activation: Any) -> Tensor | None:
        if not isinstance(activation, Tensor):
            return None
        self.activations[path] = activation
        self._calls[path] += 1
        if path == _BLOCK_INPUT and activation.shape == (BATCH_SIZE, self.length, self.d_model):
            return _pair_differing_at_first_position(activation[0])
        if path == _Z:
            return torch.zeros_like(activation)
        return None

    def ran_once(self) -> bool:
        """Return whether the block and its attention ran just once. It is also True if no hook point fired."""
        if not self.activations:
            return True
        return max(self._calls[path] for path in (_BLOCK_INPUT, _PATTERN, _Z)) == 1

    def mixes_positions(self) -> bool:
        """Return whether the change at the first position reached a later one, though the heads were zeroed."""
        output = self.activations.get(_BLOCK_OUTPUT)
        if output is None or output.ndim != 3:
            return False
        first_example, second_example = output[:, 1:].float()
        tolerance = max(_SMALLEST_DIFFERENCE, torch.finfo(output.dtype).eps)
        differs = (first_example - second_example).norm(dim=-1) > tolerance * first_example.norm(dim=-1)
        return bool(differs.any())

    def numbers_per_token(self, path: str) -> int:
        """Return the size of the activation at this hook point for one token, whatever its axes are."""
        return self.activations[path].numel() // (BATCH_SIZE * self.length)


def _pair_differing_at_first_position(resid: Float[Tensor, "pos d_model"]) -> Float[Tensor, "2 pos d_model"]:
    """Return `resid`, and a copy whose first position holds a different vector of the same norm."""
    other_first_vector = -resid[:1].roll(1, dims=-1)
    return torch.stack([resid, torch.cat([other_first_vector, resid[1:]])])
