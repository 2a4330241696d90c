"""Groups sequences into batches of similar length, so that short ones are not run at the length of long ones."""

from collections.abc import Callable, Iterator
from math import ceil

import numpy as np
from jaxtyping import Int

from circuits import memory
from circuits.probe.model.bridge import capabilities
from circuits.probe.model.bridge.adapter import Adapter
from circuits.probe.model.running import memory_estimates

# A sequence is padded by at most so many tokens, or by this share of its batch's length if that is more.
_MAX_PADDING_TOKENS = 8
_MAX_PADDING_SHARE = 1 / 3


def within_budget(
    adapter: Adapter,
    lengths: Int[np.ndarray, "sequence"],
    bytes_for: Callable[[int], int],
    budget: int,
    rng: np.random.Generator | None = None,
) -> Iterator[Int[np.ndarray, "index"]]:
    """Batches that take at most `budget` bytes, if one sequence of a given length takes `bytes_for(length)`.

    A sequence that exceeds the budget runs alone. If it exceeds the free memory, this raises `NotEnoughMemory`.
    `rng` shuffles, as in `by_length`.
    """
    longest = int(lengths.max())
    memory_estimates.require_room(adapter, bytes_for(longest), longest)
    return by_length(adapter, lengths, lambda length: budget // bytes_for(length), rng)


def by_length(
    adapter: Adapter,
    lengths: Int[np.ndarray, "sequence"],
    max_batch_size: Callable[[int], int],
    rng: np.random.Generator | None = None,
) -> Iterator[Int[np.ndarray, "index"]]:
    """Yields each batch as indices into `lengths`. The batches of the longest sequences come first.

    `max_batch_size` says how many sequences of a given length may run at once; one always may. Without `rng`, a batch's
    indices are sorted. With it, sequences of similar length are shuffled, and the order in which they come does not
    depend on the batches' sizes.
    """
    remaining = np.argsort(-lengths, kind="stable")
    while len(remaining):
        longest = int(lengths[remaining[0]])
        n_similar = int((lengths[remaining] >= _shortest_in_batch(adapter, longest)).sum())
        similar, remaining = remaining[:n_similar], remaining[n_similar:]
        # `memory.batch_size` raises a size of 0 to 1, and lowers the size if this is a retry after memory ran out.
        batch_size = memory.batch_size(min(n_similar, max_batch_size(longest)))
        n_batches = ceil(n_similar / batch_size)
        if rng is None:
            yield from map(np.sort, np.array_split(similar, n_batches))
        else:
            yield from np.array_split(rng.permutation(similar), n_batches)


def _shortest_in_batch(adapter: Adapter, longest: int) -> float:
    """The length of the shortest sequence that may be padded to `longest`. Padding must not change its activations."""
    if not capabilities.is_causal(adapter):  # Padding could then be read, as by a hook that edits "the last position".
        return longest
    shortest = longest - max(_MAX_PADDING_TOKENS, _MAX_PADDING_SHARE * longest)
    # LongRoPE changes the rotary frequencies of every sequence in a batch once the batch is longer than this.
    if adapter.longrope_switch_length and longest > adapter.longrope_switch_length:
        return max(shortest, adapter.longrope_switch_length + 1)
    return shortest
