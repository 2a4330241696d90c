"""The one memory guard: what is free, and the refusal of what cannot fit."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from circuits.errors import require

CPU = torch.device("cpu")
_SYSTEM = Path("/")
# Where each version of Linux's control groups keeps a group's limit, its use, and the part of that which is file cache.
_GROUPS = {
    "": ("sys/fs/cgroup", "memory.max", "memory.current", ""),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def require_room(need: int, what: str, device: torch.device = CPU, most: int | None = None) -> None:
    """Call before the memory is taken. `most` is a limit that holds however much is free."""
    free, where = free_bytes(device), "" if device.type == "cpu" else f" on {device}"
    sizes = f"{what} would need about {_shown(need)}, and {_shown(free)} is free{where}"
    require(need <= free, sizes)
    require(most is None or need <= most, f"{sizes}, but the limit for it is {_shown(most or 0)}")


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
