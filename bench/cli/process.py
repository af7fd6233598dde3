"""Process-wide settings that suit the command, and that the Python API must not change."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # From malloc.h.


def retain_freed_memory() -> None:
    """Keep glibc from unmapping each pass's activations, which the next pass faults in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, 2**25)  # Its maximum.
        mallopt(M_TRIM_THRESHOLD, 2**30)


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Imports create a million long-lived objects. Searching them takes half a second."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
