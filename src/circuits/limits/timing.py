"""Attention's core, timed on this machine as the length doubles."""

import timeit
from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from circuits import progress
from circuits.cost import core_flops, score_bytes
from circuits.errors import require
from circuits.limits.curves import Curves, counts
from circuits.results import versions

HEADS, HEAD_DIM, REPEATS, MAX_SCORE_BYTES = 4, 64, 3, 2**30


def time_attention(lengths: Iterable[int] = (256, 512, 1024, 2048, 4096)) -> Curves:
    """Causal attention of 4 heads of width 64 in float32 on the CPU, at best of three: spelled out, and in torch's
    fused kernel. The prediction scales the time at the longest length by the FLOPs."""
    import torch

    from circuits import memory, torch_modes

    T = counts("a length", lengths, 2, 2**20)
    need = score_bytes(T.max(), HEADS, 4)
    require(
        need <= MAX_SCORE_BYTES,
        f"naive attention on {T.max():,} tokens holds {need:,} bytes of scores; the limit is 1 GiB",
    )

    memory.require_room(3 * need, f"naive attention on {T.max():,} tokens")

    def naive(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        future = torch.ones(q.shape[-2], q.shape[-2], dtype=torch.bool).triu(1)
        return (q @ k.mT / HEAD_DIM**0.5).masked_fill_(future, -torch.inf).softmax(-1) @ v

    kernels: dict[str, Callable[..., torch.Tensor]] = {
        "naive": naive,
        "fused": partial(torch.nn.functional.scaled_dot_product_attention, is_causal=True),
    }
    seconds = {name: np.zeros(len(T)) for name in kernels}
    with (
        progress.step("Timing attention", len(T)) as advance,
        torch_modes.default_modes(),
        memory.reporting_out_of_memory("timing attention"),
    ):
        for index, length in enumerate(T):
            qkv = torch.randn(3, 1, HEADS, length, HEAD_DIM, generator=torch.Generator().manual_seed(0))
            for name, kernel in kernels.items():
                seconds[name][index] = min(timeit.repeat(partial(kernel, *qkv), number=1, repeat=REPEATS))
            advance(1)
    flops = {name: np.array([core_flops(n, HEADS * HEAD_DIM, causal=name == "fused") for n in T]) for name in kernels}
    predicted = {name: seconds[name][-1] * flops[name] / flops[name][-1] for name in kernels}
    provenance = {"threads": torch.get_num_threads(), "versions": versions(["torch"])}
    return Curves(
        "Attention's time grows with the square of the length",
        "tokens",
        "seconds",
        T,
        seconds,
        predicted,
        provenance,
        _log_y=True,
    )
