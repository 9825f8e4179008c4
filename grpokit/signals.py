"""Stop on Ctrl-C or SIGTERM, at a point where the run can be saved and all ranks agree."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_asked_at: list[float] = []
_waiting = threading.Event()


class Stopped(KeyboardInterrupt):
    """The interruption of a run that was asked to stop, raised where its state can be saved."""


def _handle(number: int, frame: object) -> None:
    _asked_at.append(time.monotonic())
    if number == signal.SIGINT and _asked_at[-1] - _asked_at[0] > 1:  # a launcher may pass one Ctrl-C on twice
        raise KeyboardInterrupt
    if _waiting.is_set():
        raise Stopped


@contextmanager
def deferred_signals() -> Iterator[None]:
    """Have a signal only ask for a stop, inside the block. A second Ctrl-C interrupts at once."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
    handlers = {number: signal.signal(number, _handle) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        _asked_at.clear()


def stop_if_asked() -> None:
    """Raise `Stopped` in long work on one rank, if a signal asked. The caller goes on to `stop_together`."""
    if _asked_at:
        raise Stopped


@contextmanager
def interruptible() -> Iterator[None]:
    """Let a signal abandon a wait, by raising `Stopped` at once. The caller goes on to `stop_together`."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    waiting = _waiting if is_main_thread else threading.Event()
    waiting.set()  # a signal reaches only the main thread, whatever another one waits for
    try:
        stop_if_asked()
        yield
    finally:
        waiting.clear()


def stop_together() -> None:
    """Stop all ranks if one was asked to. Every rank calls this at the same point."""
    from accelerate.utils import gather_object  # it loads torch, which a reward alone does not need

    if any(gather_object([bool(_asked_at)])):
        _asked_at.append(time.monotonic())
        raise Stopped
