"""Times attention's scores and weighted sum on this machine, to show that the time grows with the length squared."""

import timeit
from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from circuits import progress
from circuits.cost import core_flops, score_bytes
from circuits.errors import require
from circuits.limits.curves import Curves, sorted_counts
from circuits.results import versions

N_HEADS = 4  # Few, so that the scores of the default lengths fit in a small machine's memory.
D_HEAD = 64  # A head's width, as in GPT-2.
N_REPEATS = 3  # Runs of each kernel, of which the fastest counts, since other work can only slow one down.
MAX_SCORE_BYTES = 2**30  # The naive kernel's scores at 8,192 tokens. In all, it needs about three times their size.


def time_attention(lengths: Iterable[int] = (256, 512, 1024, 2048, 4096)) -> Curves:
    """Time causal attention at several lengths, both written out in PyTorch and in its fused kernel.

    It runs 4 heads of width 64 in float32 on the CPU, without projections, and keeps the best of three runs.

    Args:
        lengths: The numbers of tokens, from 2 to 8,192.

    Returns:
        `Curves` over the lengths. `measured` has the seconds of "naive" and "fused". `predicted` scales the time at
        the longest length by the FLOPs.

    Caveats:
        The times depend on the machine and on its other work. At short lengths, fixed overheads outweigh the FLOPs.

    Example:
        >>> import circuits
        >>> predicted = circuits.limits.time_attention([64, 128]).predicted["naive"]
        >>> round(float(predicted[1] / predicted[0]), 2)
        4.0
    """
    # Imported here, so that importing this module does not load torch.
    import torch

    from circuits import memory, torch_modes

    # This upper bound is loose, so that a length past 8,192 gets the clearer message about the size of its scores.
    T = sorted_counts("a length", lengths, low=2, high=2**20)
    longest = T.max()
    longest_score_bytes = score_bytes(longest, N_HEADS, bytes_per_val=4)
    require(
        longest_score_bytes <= MAX_SCORE_BYTES,
        f"naive attention on {longest:,} tokens holds {longest_score_bytes:,} bytes of scores; the limit is 1 GiB",
    )
    # Below that fixed limit, the run must also fit into the memory that is free now.
    memory.require_room(3 * longest_score_bytes, f"naive attention on {longest:,} tokens")

    def naive_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        length = q.shape[-2]
        is_future = torch.ones(length, length, dtype=torch.bool).triu(1)
        return (q @ k.mT / D_HEAD**0.5).masked_fill_(is_future, -torch.inf).softmax(-1) @ v

    kernels: dict[str, Callable[..., torch.Tensor]] = {
        "naive": naive_attention,
        "fused": partial(torch.nn.functional.scaled_dot_product_attention, is_causal=True),
    }
    seconds = {name: np.zeros(len(T)) for name in kernels}
    with (
        progress.step("Timing attention", len(T)) as advance,
        torch_modes.default_modes(),  # float32 on the CPU, without gradients or autocast, whatever the caller set.
        memory.reporting_out_of_memory("timing attention"),
    ):
        for index, length in enumerate(T):
            q, k, v = torch.randn(3, 1, N_HEADS, length, D_HEAD, generator=torch.Generator().manual_seed(0))
            for name, kernel in kernels.items():
                seconds[name][index] = min(timeit.repeat(partial(kernel, q, k, v), number=1, repeat=N_REPEATS))
            advance(1)

    # The naive kernel computes the masked scores too, and the fused one skips them.
    flops = {
        "naive": np.array([core_flops(length, N_HEADS * D_HEAD, causal=False) for length in T]),
        "fused": np.array([core_flops(length, N_HEADS * D_HEAD, causal=True) for length in T]),
    }
    return Curves(
        title="Attention's time grows with the square of the length",
        x_label="tokens",
        y_label="seconds",
        x=T,
        measured=seconds,
        predicted={name: seconds[name][-1] * flops[name] / flops[name][-1] for name in kernels},
        provenance={"threads": torch.get_num_threads(), "versions": versions(["torch"])},
        _log_y=True,
    )
