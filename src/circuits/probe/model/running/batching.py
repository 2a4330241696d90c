"""Batches of like length."""

from collections.abc import Callable, Iterator

import numpy as np
from jaxtyping import Int

from circuits import memory
from circuits.probe.model.bridge import capabilities
from circuits.probe.model.bridge.adapter import Adapter

_PADDING, _PADDING_SHARE = 8, 1 / 3  # A row is padded by at most this many tokens, or this share of its batch's length.


def by_length(
    adapter: Adapter, lengths: Int[np.ndarray, "example"], most: Callable[[int], int], mixed: bool = False
) -> Iterator[Int[np.ndarray, "index"]]:
    """Yields batches of like length, the longest first, of at most `most(length)` examples in their own order.

    No row is padded where that would change its numbers. If `mixed`, examples of like length are dealt out in turn,
    so that each of their batches is a fair sample.
    """
    left = np.argsort(-lengths, kind="stable")
    while len(left):
        longest = int(lengths[left[0]])
        alike = int((lengths[left] >= _shortest_beside(adapter, longest)).sum())
        count = -(-alike // memory.batch_size(min(alike, most(longest))))
        dealt = [left[first:alike:count] for first in range(count)] if mixed else np.array_split(left[:alike], count)
        yield from map(np.sort, dealt)
        left = left[alike:]


def _shortest_beside(adapter: Adapter, longest: int) -> float:
    """The length of the shortest row that may be padded to `longest`."""
    if not capabilities.is_causal(adapter):
        return longest
    shortest = longest - max(_PADDING, _PADDING_SHARE * longest)
    if adapter.rope_switch and longest > adapter.rope_switch:
        return max(shortest, adapter.rope_switch + 1)
    return shortest
