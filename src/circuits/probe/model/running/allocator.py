"""glibc hands freed memory back to the system, and every layer of a run then pays to have it mapped again."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # mallopt's names for them.
# The largest block that glibc will take from its heap. Left alone, it comes to use this and to keep twice as much.
_LARGEST = 32 * 2**20
_KEPT = 512 * 2**20


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Freed memory is kept until the block ends. It saves up to a tenth of a sweep's time on a CPU."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_THRESHOLD, _LARGEST)
    libc.mallopt(_TRIM_THRESHOLD, _KEPT)
    try:
        yield
    finally:
        libc.mallopt(_TRIM_THRESHOLD, 2 * _LARGEST)
