"""Keeps a process from holding on to the memory that loading a tokenizer takes for a moment."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # from malloc.h
_HAS_GLIBC = platform.libc_ver()[0] == "glibc"


def tune_allocator() -> None:
    """Left to itself, glibc keeps a heap for each thread, and in them much of what loading a tokenizer has freed."""
    if _HAS_GLIBC:
        for option, value in (_M_ARENA_MAX, 1), (_M_MMAP_THRESHOLD, 8 << 20), (_M_TRIM_THRESHOLD, 32 << 20):
            ctypes.CDLL(None).mallopt(option, value)


def release_freed_memory() -> None:
    """Unless it is asked, glibc gives the system back only what is free at the very end of its heap."""
    if _HAS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def loading() -> Iterator[None]:
    """For work that makes a great many objects and no garbage cycles, which the collector would search in vain."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
        release_freed_memory()
