"""Wait for a reward: with a time limit, and ready to stop. Async ones share one event loop, so their clients last."""

import asyncio
import signal
import threading
from collections.abc import Awaitable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any


class TimeLimitReached(BaseException):
    """Not an `Exception`, so that a reward which catches those cannot swallow it."""


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """In a thread, because a notebook's own loop is already running."""
    loop = asyncio.new_event_loop()

    def serve() -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # a task that raises these would end the loop for all
                loop.run_forever()

    threading.Thread(target=serve, name="rewards", daemon=True).start()
    return loop


def started(work: Awaitable[Any], seconds: float | None) -> Future[Any]:
    async def limited() -> Any:
        try:
            return await asyncio.wait_for(work, seconds)
        except SystemExit as error:
            raise RuntimeError(f"it called sys.exit({error.code!r})") from error

    return asyncio.run_coroutine_threadsafe(limited(), _loop())


@contextmanager
def time_limit(seconds: float | None) -> Iterator[None]:
    """A plain reward stays in the main thread, where its own signals and connections work. So a signal ends it.

    It is not SIGALRM, which rewards use themselves. In another thread there is no limit.
    """
    if not seconds or threading.current_thread() is not threading.main_thread():
        yield
        return

    def expire(*_: object) -> None:
        raise TimeLimitReached

    earlier = signal.signal(signal.SIGVTALRM, expire)
    timer = threading.Timer(seconds, signal.pthread_kill, (threading.get_ident(), signal.SIGVTALRM))
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        signal.signal(signal.SIGVTALRM, earlier)
