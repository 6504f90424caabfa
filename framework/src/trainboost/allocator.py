"""Settings for glibc's allocator. On a CPU, each fresh allocation of a large tensor costs page faults."""

import ctypes
import mmap
import os
import platform
from functools import cache

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_MAX_MAPS = 1 << 16  # glibc's default

returns_freed_memory = False
"""Whether the host has called `return_freed_memory`. Plugins then keep no pool of buffers."""


def keep_freed_memory() -> bool:
    """Have glibc reuse freed memory, in huge pages, instead of releasing it. Returns whether it could.

    This changes the whole process for good: its resident size no longer shrinks. Call it before loading the model.
    """
    libc = _glibc()
    if libc is None or not (libc.mallopt(_M_MMAP_MAX, 0) and libc.mallopt(_M_TRIM_THRESHOLD, -1)):
        return False
    size = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 2  # pages that are never touched cost nothing
    if block := libc.malloc(size):
        advise_huge_pages(block, size)
        libc.free(block)
    return True


def return_freed_memory(least_size: int = 1 << 20) -> bool:
    """Have glibc release every freed block of `least_size` bytes or more, process-wide. Returns whether it could.

    Otherwise small objects settle in the gaps that tensors leave, and the heap grows far past what is in use.
    """
    global returns_freed_memory
    libc, returns_freed_memory = _glibc(), True
    return libc is not None and bool(
        libc.mallopt(_M_MMAP_THRESHOLD, least_size) and libc.mallopt(_M_MMAP_MAX, _MAX_MAPS)
    )


def trim_heap() -> None:
    """Have glibc hand back the pages of its heap that are free right now."""
    if (libc := _glibc()) is not None:
        libc.malloc_trim(0)


def advise_huge_pages(address: int, size: int) -> None:
    """A hint for one block of memory, before it is first written: fault it in 2 MiB at a time."""
    if (libc := _glibc()) is not None:
        slack = -address % mmap.PAGESIZE
        libc.madvise(address + slack, (size - slack) // mmap.PAGESIZE * mmap.PAGESIZE, mmap.MADV_HUGEPAGE)


@cache
def _glibc() -> ctypes.CDLL | None:
    if platform.libc_ver()[0] != "glibc":
        return None
    libc = ctypes.CDLL(None)
    libc.malloc.argtypes, libc.malloc.restype = [ctypes.c_size_t], ctypes.c_void_p
    libc.free.argtypes = [ctypes.c_void_p]
    libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return libc
