"""Control how freed memory is treated, which decides a CPU run's page faults and much of its peak memory.

Without glibc, the functions that call it do nothing.
"""

import ctypes
import gc
import mmap
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Event, Thread

_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None
BUILT_IN_FROZEN = 1000  # Python 3.12 freezes a few hundred objects of its own
RELEASE_EVERY = 1.0  # seconds


def keep_freed_memory(keep: bool = True) -> None:
    """Have glibc reuse large blocks. By default each goes back to the system, and every tensor pays page faults.

    With `keep` off they always go back, because layers that are gathered one after another would leave gaps.
    """
    if mallopt := getattr(_LIBC, "mallopt", None):
        m_trim_threshold, m_mmap_threshold = -1, -3
        mallopt(m_trim_threshold, 2**31 - 1 if keep else 2**24)
        mallopt(m_mmap_threshold, 2**30 if keep else 2**20)


def use_huge_pages() -> None:
    """Ask for huge pages for the heap as it now is. Decoding reads all the weights for each token, and gains most."""
    with suppress(OSError):
        for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
            if _LIBC and line.endswith("[heap]"):
                start, end = (int(address, 16) for address in line.split()[0].split("-"))
                _LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_HUGEPAGE)


def release_freed_memory() -> None:
    if malloc_trim := getattr(_LIBC, "malloc_trim", None):
        malloc_trim(0)


@contextmanager
def releasing_freed_memory() -> Iterator[None]:
    """Give freed memory back to the system meanwhile, because large tensors do not fit the gaps that others left.

    The gaps open all through the forward and the backward pass, so a thread releases the memory at intervals.
    """
    done = Event()

    def release() -> None:
        release_freed_memory()
        while not done.wait(RELEASE_EVERY):
            release_freed_memory()

    thread = Thread(target=release, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@contextmanager
def frozen_collector() -> Iterator[None]:
    """Keep the garbage collector from walking the libraries' objects again, which takes 0.4 s each time."""
    if gc.get_freeze_count() > BUILT_IN_FROZEN:  # the program has done so itself, and that must outlast this
        yield
        return
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
