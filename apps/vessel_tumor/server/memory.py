"""Having glibc's allocator reuse one scan's memory for the next, and not hoard it once the work is done."""

import ctypes
import platform

# From malloc.h.
M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -4, -8
NEVER = -1
_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def share_one_heap() -> None:
    """Have new threads allocate from one heap. Otherwise each gets its own, which keeps what it once held."""
    if _glibc:
        _glibc.mallopt(M_ARENA_MAX, 1)


def reuse_free_memory() -> None:
    """Keep what is freed in the heap, large arrays too, until `return_free_memory`.

    Otherwise each array gets fresh pages. On a virtual machine, touching those takes longer than most arithmetic.
    """
    if _glibc:
        _glibc.mallopt(M_MMAP_MAX, 0)
        _glibc.mallopt(M_TRIM_THRESHOLD, NEVER)


def return_free_memory() -> None:
    if _glibc:
        _glibc.malloc_trim(0)
