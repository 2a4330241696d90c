"""Timing on a machine whose speed drifts: methods take turns, each in a process of its own."""

import multiprocessing
import resource
import sys
import time
import timeit
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partialmethod
from statistics import median
from typing import Any

import torch
from tqdm import tqdm


@dataclass(frozen=True)
class Runs:
    result: Any
    each: list[float]
    peak_gb: float

    @property
    def seconds(self) -> float:
        return median(self.each)

    def speed(self, peer: "Runs") -> str:
        """The median of the ratios within each round, and their range."""
        ratios = [theirs / ours for theirs, ours in zip(peer.each, self.each, strict=False)]
        return f"{median(ratios):.2f}" + f" ({min(ratios):.2f} to {max(ratios):.2f})" * (len(ratios) > 1)


def alternating(methods: dict[str, tuple], rounds: int) -> dict[str, Runs]:
    """A method is a function and its arguments. It is called once, untimed, and returns the function to time."""
    with ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        pools = {name: stack.enter_context(ProcessPoolExecutor(1, context)) for name in methods}
        turns = [{name: pools[name].submit(_timed, *methods[name]).result() for name in methods} for _ in range(rounds)]
    return {name: Runs(turns[0][name][0], [turn[name][1] for turn in turns], turns[-1][name][2]) for name in methods}


@cache
def _prepared(prepare, *arguments):
    tqdm.__init__ = partialmethod(tqdm.__init__, disable=True)
    return prepare(*arguments)


@torch.no_grad()
def _timed(prepare, *arguments):
    work = _prepared(prepare, *arguments)
    start = time.perf_counter()
    result = work()
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return result, seconds, peak / (1e9 if sys.platform == "darwin" else 1e9 / 1024)


def matrix_product_peak() -> float:
    a, b, out = torch.randn(3, 2048, 2048)
    return 2 * 2048**3 / min(timeit.repeat(lambda: torch.mm(a, b, out=out), number=1, repeat=30))
