"""Guards against running out of memory, on the CPU and on GPUs.

- Before a large allocation, `require_room` compares its estimated size with `free_bytes`, and refuses it in advance.
- If memory runs out anyway, `retried_in_smaller_batches` repeats the work with half the batch size.
- Work that has no batches reports the failure in one line (`reporting_out_of_memory`), or is left out of its result
  with a note (`optional`).
"""

import errno
import gc
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import NamedTuple, ParamSpec, TypeVar

import psutil
import torch

from circuits.errors import CircuitsError, one_line

P = ParamSpec("P")
R = TypeVar("R")
CPU = torch.device("cpu")
_FILESYSTEM_ROOT = Path("/")  # Tests put a folder with made-up /proc and /sys files in its place.
# On a CPU, and in CUDA's libraries, torch reports a failed allocation as a plain RuntimeError with one of these texts.
_ALLOCATION_FAILED = re.compile(
    r"out of memory|can(no|')t allocate memory|not enough memory|bad_alloc|ALLOC_FAILED", re.IGNORECASE
)


class NotEnoughMemory(CircuitsError):
    """A step was refused for its size, or ran out of memory."""


class _FailedAllocation(NotEnoughMemory):
    """Memory ran out in a step that has not yet been tried in smaller batches."""


def require_room(need: int, what: str, device: torch.device = CPU, limit: int | None = None) -> None:
    """Raise `NotEnoughMemory` unless `need` bytes are free on the device.

    `what` names the allocation in the message. A `need` above `limit` bytes is refused even if that much is free.
    """
    free = free_bytes(device)
    where = "" if device.type == "cpu" else f" on {device}"
    message = f"{what} would need about {_format_gb(need)}, and {_format_gb(free)} is free{where}"
    if need > free:
        raise NotEnoughMemory(message)
    if limit is not None and need > limit:
        raise NotEnoughMemory(f"{message}, but the limit for it is {_format_gb(limit)}")


def _format_gb(n_bytes: int) -> str:
    decimals = 2 if n_bytes < 1e10 else 0
    return f"{n_bytes / 1e9:,.{decimals}f} GB"


def is_out_of_memory(error: BaseException) -> bool:
    """Tell whether an error comes from a lack of memory, and so shows no fault in the model."""
    if isinstance(error, NotEnoughMemory | MemoryError | torch.OutOfMemoryError):
        return True
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    return isinstance(error, RuntimeError) and bool(_ALLOCATION_FAILED.search(str(error)))


@contextmanager
def reporting_out_of_memory(doing: str) -> Iterator[None]:
    """Turn a failed allocation inside the block into a `NotEnoughMemory` that says "memory ran out while {doing}"."""
    try:
        yield
    except (MemoryError, RuntimeError, OSError) as error:
        if not is_out_of_memory(error):
            raise
        raise _FailedAllocation(f"memory ran out while {doing}: {one_line(error)}") from error


@contextmanager
def optional(step: str) -> Iterator[list[str]]:
    """Run a step that a result can do without, and skip the rest of it if memory is short.

    Yields an empty list, which gains a note for the user if the step was skipped.
    """
    notes: list[str] = []
    try:
        with reporting_out_of_memory("it ran"):
            yield notes
    except NotEnoughMemory as error:
        notes.append(f"{step} is missing for lack of memory: {error}.")


@dataclass
class _RetryState:
    """What `batch_size` and `retried_in_smaller_batches` tell each other. Both sizes count sequences."""

    batch_limit: int | None = None  # None until memory has run out.
    largest_batch: int = 0  # The largest size that `batch_size` has returned in the present attempt.


_retry_state: ContextVar[_RetryState | None] = ContextVar("retry_state", default=None)


def batch_size(requested: int) -> int:
    """Return how many sequences to run at once: as many as requested, or fewer if memory has run out before.

    The answer is at least 1. It is recorded, so that `retried_in_smaller_batches` knows which size to halve.
    """
    size = max(1, requested)
    state = _retry_state.get()
    if state is not None:
        if state.batch_limit is not None:
            size = min(size, state.batch_limit)
        state.largest_batch = max(state.largest_batch, size)
    return size


def retried_in_smaller_batches(work: Callable[P, R]) -> Callable[P, R]:
    """Decorate a function so that it starts again with half the batch size whenever memory runs out.

    Estimates of memory can be too low, and another process can take what was free. The function must be safe to
    repeat, and must size its batches with `batch_size`. If a batch of one sequence fails, `NotEnoughMemory` is raised.
    Decorated functions that call each other share one limit on the batch size.
    """

    @wraps(work)
    def retrying(*args: P.args, **kwargs: P.kwargs) -> R:
        state = _retry_state.get()
        if state is None:
            state = _RetryState()
        reset_token = _retry_state.set(state)
        callers_largest_batch = state.largest_batch
        try:
            while True:
                state.largest_batch = 0
                try:
                    return work(*args, **kwargs)
                except (MemoryError, RuntimeError, OSError, _FailedAllocation) as error:
                    if not is_out_of_memory(error):
                        raise
                    if state.largest_batch <= 1:
                        message = f"memory ran out, even in the smallest batch: {one_line(error.__cause__ or error)}"
                        raise NotEnoughMemory(message) from error
                # Free memory after the `except` block: inside it, the traceback holds the failed attempt's tensors.
                state.batch_limit = state.largest_batch // 2
                gc.collect()
                torch.cuda.empty_cache()
        finally:
            state.largest_batch = callers_largest_batch
            _retry_state.reset(reset_token)

    return retrying


def free_bytes(device: torch.device = CPU) -> int:
    """Return how many more bytes this process can allocate on the device.

    On a GPU, that includes what torch has cached and is not using. On the CPU, it is the least of what the machine,
    the process's containers and its ulimits have left.
    """
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free, _total = torch.cuda.mem_get_info(device)
        return free + cached
    return max(0, min([psutil.virtual_memory().available, *_free_in_cgroups(), *_free_under_ulimits()]))


class _CgroupFiles(NamedTuple):
    """Where one version of Linux's control groups (cgroups) reports a group's memory."""

    mount: str
    limit_file: str
    usage_file: str
    stat_prefix: str  # Of the lines in memory.stat that count the group together with those below it.


# By the name of the controller in /proc/self/cgroup, which is empty in version 2 and "memory" in version 1.
_CGROUP_FILES = {
    "": _CgroupFiles("sys/fs/cgroup", "memory.max", "memory.current", stat_prefix=""),
    "memory": _CgroupFiles(
        "sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", stat_prefix="total_"
    ),
}


def _free_in_cgroups() -> Iterator[int]:
    """Yield the bytes left in each control group that limits this process: its own group, and all those above it.

    This is how Docker, Kubernetes and Slurm limit memory.
    """
    memberships = _FILESYSTEM_ROOT / "proc/self/cgroup"
    if not memberships.exists():
        return
    for line in memberships.read_text().splitlines():
        _, controllers, group_path = line.split(":", 2)
        process_group = Path(group_path.lstrip("/"))
        for controller in controllers.split(","):
            if controller not in _CGROUP_FILES:
                continue
            for group in (process_group, *process_group.parents):
                with suppress(OSError, ValueError):  # The group is not mounted here, or its limit is "max".
                    yield _free_in_cgroup(group, _CGROUP_FILES[controller])


def _free_in_cgroup(group: Path, files: _CgroupFiles) -> int:
    """Return the bytes left in one control group. Its file cache counts as free, since the kernel can drop that."""
    folder = _FILESYSTEM_ROOT / files.mount / group
    limit = int((folder / files.limit_file).read_text())
    usage = int((folder / files.usage_file).read_text())
    statistics = (folder / "memory.stat").read_text()
    file_cache = re.findall(rf"^{files.stat_prefix}(?:in)?active_file (\d+)", statistics, re.MULTILINE)
    return limit - usage + sum(map(int, file_cache))


def _free_under_ulimits() -> Iterator[int]:
    """Yield the bytes left under `ulimit -v` and `ulimit -d`, where they are set. They are read only on Linux."""
    if not psutil.LINUX:
        return
    import resource  # Windows has no such module.

    for limit, usage_field in ((resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data")):
        soft_limit, _hard_limit = resource.getrlimit(limit)
        if soft_limit != resource.RLIM_INFINITY:
            yield soft_limit - getattr(psutil.Process().memory_info(), usage_field)
