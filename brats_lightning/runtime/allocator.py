"""The C allocator. Its settings last for the process, so only the command line changes them."""

import ctypes
import platform

# The parameters of glibc's mallopt.
_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8


def configure_allocator() -> None:
    """Have glibc reuse large blocks, across threads too. It otherwise maps and zeroes each array afresh."""
    if platform.libc_ver()[0] == "glibc":
        for setting, value in ((_TRIM_THRESHOLD, 2**30), (_MMAP_MAX, 0), (_ARENA_MAX, 1)):
            ctypes.CDLL(None).mallopt(setting, value)
