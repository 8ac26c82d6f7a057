"""Keeping glibc's allocator from hoarding the memory of scans that are long done with."""

import ctypes
import platform

# From malloc.h.
M_ARENA_MAX = -8
_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def share_one_heap() -> None:
    """Have new threads allocate from one heap. Otherwise each gets its own, which keeps what it once held."""
    if _glibc:
        _glibc.mallopt(M_ARENA_MAX, 1)


def return_free_memory() -> None:
    if _glibc:
        _glibc.malloc_trim(0)
