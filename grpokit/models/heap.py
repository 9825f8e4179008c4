"""How glibc treats freed memory, which decides a CPU run's page faults and much of its peak. Elsewhere, nothing."""

import ctypes
import sys

_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None


def keep_freed_memory() -> None:
    """Reuse large blocks. By default each goes back to the system, and every tensor pays page faults."""
    if mallopt := getattr(_LIBC, "mallopt", None):
        m_trim_threshold, m_mmap_threshold = -1, -3
        mallopt(m_trim_threshold, 2**31 - 1)
        mallopt(m_mmap_threshold, 2**30)


def release_freed_memory() -> None:
    """Large tensors do not fit the gaps that earlier ones left. Giving those back keeps them out of the peak."""
    if malloc_trim := getattr(_LIBC, "malloc_trim", None):
        malloc_trim(0)
