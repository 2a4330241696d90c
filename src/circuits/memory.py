"""The one memory guard: what is free, the refusal of what cannot fit, and what follows when memory runs out anyway."""

import errno
import gc
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import ParamSpec, TypeVar

import psutil
import torch

from circuits.errors import CircuitsError, one_line

P = ParamSpec("P")
R = TypeVar("R")
CPU = torch.device("cpu")
_SYSTEM = Path("/")
# Where each version of Linux's control groups keeps a group's limit, its use, and the part of that which is file cache.
_GROUPS = {
    "": ("sys/fs/cgroup", "memory.max", "memory.current", ""),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
# On a CPU, and in CUDA's libraries, torch reports a failed allocation as a plain RuntimeError.
_ALLOCATION_FAILED = re.compile(
    r"out of memory|can(no|')t allocate memory|not enough memory|bad_alloc|ALLOC_FAILED", re.IGNORECASE
)


class NotEnoughMemory(CircuitsError):
    """A step was refused for its size, or ran out of memory."""


class _FailedAllocation(NotEnoughMemory):
    """Memory ran out in a step that was not yet tried in smaller batches."""


def require_room(need: int, what: str, device: torch.device = CPU, most: int | None = None) -> None:
    """Refuses `what` unless `need` bytes are free. `most` is a limit that holds however much is free."""
    free, where = free_bytes(device), "" if device.type == "cpu" else f" on {device}"
    sizes = f"{what} would need about {_shown(need)}, and {_shown(free)} is free{where}"
    if need > free:
        raise NotEnoughMemory(sizes)
    if most is not None and need > most:
        raise NotEnoughMemory(f"{sizes}, but the limit for it is {_shown(most)}")


def is_out_of_memory(error: BaseException) -> bool:
    """Whether the error is a lack of memory, which says nothing about the model."""
    if isinstance(error, NotEnoughMemory | MemoryError | torch.OutOfMemoryError):
        return True
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    return isinstance(error, RuntimeError) and bool(_ALLOCATION_FAILED.search(str(error)))


@contextmanager
def reporting_out_of_memory(doing: str) -> Iterator[None]:
    """Turns a failed allocation inside the block into a `NotEnoughMemory`."""
    try:
        yield
    except (MemoryError, RuntimeError, OSError) as error:
        if not is_out_of_memory(error):
            raise
        raise _FailedAllocation(f"memory ran out while {doing}: {one_line(error)}") from error


@contextmanager
def optional(step: str) -> Iterator[list[str]]:
    """For a step that a result can do without. If memory is short, the block ends, and the list gains a note."""
    notes: list[str] = []
    try:
        with reporting_out_of_memory("it ran"):
            yield notes
    except NotEnoughMemory as error:
        notes.append(f"{step} is missing for lack of memory: {error}.")


@dataclass
class _Batches:
    """The most sequences that a batch may hold, and the most that one has held in the present attempt."""

    limit: int | None = None
    largest: int = 0


_batches: ContextVar[_Batches | None] = ContextVar("batches", default=None)


def batch_size(wanted: int) -> int:
    """How many of the `wanted` sequences to run at once: all, unless memory has run out on so many."""
    size = max(1, wanted)
    if batches := _batches.get():
        size = min(size, batches.limit or size)
        batches.largest = max(batches.largest, size)
    return size


def retried_in_smaller_batches(work: Callable[P, R]) -> Callable[P, R]:
    """Decorates work that can be repeated. When memory runs out, it starts again with batches of half the size.

    Estimates can be too low, and another process can take what was free. At one sequence a batch it gives up.
    """

    @wraps(work)
    def retrying(*args: P.args, **kwargs: P.kwargs) -> R:
        batches = _batches.get() or _Batches()
        token, largest_before = _batches.set(batches), batches.largest
        try:
            while True:
                batches.largest = 0
                try:
                    return work(*args, **kwargs)
                except (MemoryError, RuntimeError, OSError, _FailedAllocation) as error:
                    if not is_out_of_memory(error):
                        raise
                    if batches.largest <= 1:
                        message = f"memory ran out, even in the smallest batch: {one_line(error.__cause__ or error)}"
                        raise NotEnoughMemory(message) from error
                batches.limit = batches.largest // 2
                gc.collect()
                torch.cuda.empty_cache()
        finally:
            batches.largest = largest_before
            _batches.reset(token)

    return retrying


def free_bytes(device: torch.device = CPU) -> int:
    """On a GPU, this includes what torch has cached and is not using. On the CPU, the tightest limit counts."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return max(0, min([psutil.virtual_memory().available, *_left_in_containers(), *_left_under_ulimit()]))


def _left_in_containers() -> Iterator[int]:
    """Docker, Kubernetes and Slurm limit a control group: the process's own, or any above it."""
    groups = _SYSTEM / "proc/self/cgroup"
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controllers, path = line.split(":", 2)
        for root, limit, used, prefix in (_GROUPS[name] for name in controllers.split(",") if name in _GROUPS):
            own = Path(path.lstrip("/"))
            for folder in (_SYSTEM / root / group for group in (own, *own.parents)):
                with suppress(OSError, ValueError):  # The group is not mounted here, or its limit is "max".
                    left = int((folder / limit).read_text()) - int((folder / used).read_text())
                    cache = re.findall(
                        rf"^{prefix}(?:in)?active_file (\d+)", (folder / "memory.stat").read_text(), re.M
                    )
                    yield left + sum(map(int, cache))


def _left_under_ulimit() -> Iterator[int]:
    if psutil.LINUX:
        process = psutil.Process()
        used = process.memory_info()
        for kind, taken in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                yield limit - taken


def _shown(count: int) -> str:
    return f"{count / 1e9:,.{2 if count < 1e10 else 0}f} GB"
