"""Measure where a run's time goes, and tell the user how far a long phase has come."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from grpokit.console import note

SECONDS_BETWEEN_LINES = 10
LEAST_DONE = 32  # items, or a tenth of them, before the time left can be told


def clock(seconds: float) -> str:
    """Write a duration as hours, minutes and seconds."""
    minutes, seconds = divmod(round(max(seconds, 0)), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


class Stopwatch:
    """A tally of the seconds that each phase has taken. A phase inside another counts only as the inner one."""

    def __init__(self) -> None:
        self._seconds: dict[str, float] = defaultdict(float)
        self._open: list[str] = []
        self._since = time.monotonic()

    @property
    def seconds(self) -> dict[str, float]:
        self._update()
        return dict(self._seconds)

    @property
    def total(self) -> float:
        return sum(self.seconds.values())

    def add(self, seconds: dict[str, float]) -> None:
        for name, value in seconds.items():
            self._seconds[name] += value

    def _update(self) -> None:
        now = time.monotonic()
        elapsed = now - self._since
        self._since = now
        if self._open:
            self._seconds[self._open[-1]] += elapsed

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self._update()
        self._open.append(name)
        try:
            yield
        finally:
            self._update()
            self._open.pop()


class ProgressLines:
    """A context manager that prints a line every ten seconds. With a `total`, it has the count and the time left."""

    def __init__(self, label: str, total: int | None = None, done: int = 0) -> None:
        self.done = self._first = done
        self._label = label
        self._total = total
        self._started = time.monotonic()
        self._ended = threading.Event()

    def __enter__(self) -> Self:
        threading.Thread(target=self._show, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()

    def advance(self, count: int) -> None:
        self.done += count

    def line(self) -> str:
        seconds = time.monotonic() - self._started
        if self._total is None:
            return f"{self._label}: {clock(seconds)} so far"
        done = min(self.done, self._total)
        count = f"{self._label}: {done:,} of {self._total:,}"
        can_estimate = self._first + min(LEAST_DONE, self._total / 10) <= done < self._total
        if not can_estimate:
            return f"{count}, {clock(seconds)} so far"
        seconds_left = seconds * (self._total - done) / (done - self._first)
        return f"{count}, about {clock(seconds_left)} left"

    def _show(self) -> None:
        while not self._ended.wait(SECONDS_BETWEEN_LINES):
            note(self.line())
