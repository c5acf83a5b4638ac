"""Configures glibc to reuse freed memory, which avoids page faults for each new CPU tensor.

The configuration lasts until the process exits, so only training and commands apply it.
"""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
_DISABLE_TRIMMING = -1
_MAX_MMAP_THRESHOLD = 32 * 2**20


def reuse_freed_memory(include_large_blocks: bool) -> None:
    """Without ``include_large_blocks``, blocks over 32 MiB are still returned to the system."""
    if platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_TRIM_THRESHOLD, _DISABLE_TRIMMING)
    mallopt(_MMAP_THRESHOLD, _MAX_MMAP_THRESHOLD)
    if include_large_blocks:
        mallopt(_MMAP_MAX, 0)
