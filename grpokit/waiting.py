"""Wait for a reward or a tool: with a time limit, and ready to stop. Async ones share one lasting event loop."""

import asyncio
import inspect
import signal
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, partial
from queue import SimpleQueue
from typing import Any, NamedTuple

# The limit on batches in a row in which every call of an async reward or of an agent fails.
MAX_FAILED_BATCHES = 3


class TimeLimitReached(BaseException):
    """The interruption of a reward that ran out of time.

    It is not an `Exception`, so that a reward which catches those cannot swallow it.
    """


class _Raised(NamedTuple):
    """An exception that is returned as a result, because asyncio cannot pass on some, such as `StopIteration`."""

    error: BaseException


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """Start an event loop in a thread, because a notebook's own loop is already running."""
    loop = asyncio.new_event_loop()

    def serve() -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # a task that raises these would end the loop for all
                loop.run_forever()

    threading.Thread(target=serve, name="rewards", daemon=True).start()
    return loop


def started(work: Awaitable[object], seconds: float | None) -> Future[object]:
    """Start the work on the shared event loop, with a time limit, and return its future."""

    async def limited() -> Any:
        try:
            return await asyncio.wait_for(work, seconds)
        except SystemExit as error:
            raise RuntimeError(f"it called sys.exit({error.code!r})") from error

    return asyncio.run_coroutine_threadsafe(limited(), _loop())


def in_background(work: Callable[[], object]) -> Future[Any]:
    """Do the work in a thread of its own, which the process does not wait for at its exit."""
    outcome: Future[object] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome


# Inside `Worker.call`, this holds a function that stops the call's clock with True, and starts it again with False.
_pause: ContextVar[Callable[[bool], object]] = ContextVar("pause", default=lambda _: None)


@contextmanager
def off_the_clock() -> Iterator[None]:
    """Keep a wait in a queue from counting against the time limit of the tool that waits."""
    _pause.get()(True)
    try:
        yield
    finally:
        _pause.get()(False)


class _Clock:
    """The clock of a time limit, which another thread can stop and start."""

    def __init__(self, limit: asyncio.Timeout) -> None:
        self._limit = limit
        self._loop = asyncio.get_running_loop()
        self._left = 0.0  # the seconds that remained when the clock was stopped

    def _set(self, is_paused: bool) -> None:
        deadline = self._limit.when()
        now = self._loop.time()
        with suppress(RuntimeError):  # the call is over
            if is_paused and deadline is not None:
                self._left = deadline - now
                self._limit.reschedule(None)
            elif not is_paused and deadline is None:
                self._limit.reschedule(now + self._left)

    def pause(self, is_paused: bool) -> None:
        self._loop.call_soon_threadsafe(self._set, is_paused)


class Worker:
    """A runner of calls with a time limit: plain functions in one thread of its own, and async ones on the loop.

    An executor would not do: it waits at exit for a function that hangs.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._jobs: SimpleQueue[tuple[Callable[[], object], Future[object]] | None] | None = None

    @staticmethod
    def _serve(jobs: SimpleQueue[Any]) -> None:
        for function, outcome in iter(jobs.get, None):
            if outcome.set_running_or_notify_cancel():
                try:
                    outcome.set_result(function())
                except BaseException as error:
                    outcome.set_result(_Raised(error))

    @staticmethod
    def _with_clock(pause: Callable[[bool], object], function: Callable[[], object]) -> object:
        _pause.set(pause)
        return function()

    async def call(self, function: Callable[[], Any]) -> Any:
        if self._jobs is None:
            self._jobs = SimpleQueue()
            threading.Thread(target=self._serve, args=(self._jobs,), daemon=True).start()
        outcome: Future[Any] = Future()
        try:
            async with asyncio.timeout(self._seconds) as limit:
                pause = _Clock(limit).pause
                _pause.set(pause)
                self._jobs.put((partial(self._with_clock, pause, function), outcome))
                value = await asyncio.wrap_future(outcome)
                if isinstance(value, _Raised):
                    raise value.error
                return await value if inspect.isawaitable(value) else value
        except SystemExit as error:
            raise RuntimeError(f"it called sys.exit({error.code!r})") from error
        except TimeoutError:
            if not limit.expired():
                raise
            if not outcome.done():
                self.close()  # a thread cannot be stopped, so it is left behind
            raise TimeoutError(f"there was no result within {self._seconds:g} s") from None

    def close(self) -> None:
        if jobs := self._jobs:
            self._jobs = None
            jobs.put(None)


@contextmanager
def time_limit(seconds: float | None) -> Iterator[None]:
    """Raise `TimeLimitReached` in the block once the time is up. Outside the main thread there is no limit.

    A plain reward stays in the main thread, where its signals and connections work, so a signal has to end it.
    That signal is not SIGALRM, which rewards use themselves.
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
