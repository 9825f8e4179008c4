import threading
from contextlib import suppress
from types import SimpleNamespace
from unittest import mock

import pytest

from grpokit.cpu import heap


@pytest.mark.skipif(not hasattr(heap._LIBC, "malloc_trim"), reason="needs glibc")
def test_memory_is_released_again_and_again_until_the_block_ends(monkeypatch):
    calls, before = threading.Semaphore(0), set(threading.enumerate())
    monkeypatch.setattr(heap, "RELEASE_EVERY", 0.001)
    trim = heap._LIBC.malloc_trim
    monkeypatch.setattr(heap._LIBC, "malloc_trim", lambda pad: (trim(pad), calls.release()))
    with suppress(MemoryError), heap.releasing_freed_memory():
        assert all(calls.acquire(timeout=30) for _ in range(3))
        raise MemoryError
    assert set(threading.enumerate()) <= before


def test_another_c_library_is_left_alone(monkeypatch):
    monkeypatch.setattr(heap, "_LIBC", SimpleNamespace())
    monkeypatch.setattr(threading, "excepthook", (faults := []).append)
    with heap.releasing_freed_memory():
        heap.keep_freed_memory()
    assert not faults


@pytest.mark.parametrize(("frozen_before", "calls"), [(375, ["collect", "freeze", "unfreeze"]), (50_000, [])])
def test_the_garbage_collector_is_left_as_it_was_found(monkeypatch, frozen_before, calls):
    monkeypatch.setattr(heap, "gc", collector := mock.Mock(get_freeze_count=lambda: frozen_before))
    with suppress(MemoryError), heap.frozen_collector():
        raise MemoryError
    assert [call[0] for call in collector.method_calls] == calls
