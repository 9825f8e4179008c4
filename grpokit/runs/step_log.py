"""Collect what the steps record, until the trainer logs it."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager


class StepLog:
    """The metrics, the timings and the sampled rows of the steps since the last line of the log."""

    def __init__(self, metrics: dict[str, dict[str, list[float]]]) -> None:
        """`metrics` is TRL's own store. TRL logs the mean of each list under "train", and then clears it."""
        self.samples: list[dict[str, object]] = []  # for samples.jsonl
        self.kept: list[dict[str, object]] = []  # for kept.jsonl
        self._metrics = metrics
        self._seconds: dict[str, float] = defaultdict(float)  # by phase
        self._steps = 0

    def record(self, metrics: dict[str, float]) -> None:
        """Record some metrics. The next line of the log has the mean of what was recorded under each name."""
        for name, value in metrics.items():
            self._metrics["train"][name].append(value)

    @contextmanager
    def muted(self) -> Iterator[None]:
        """Drop what is recorded meanwhile, by us or by TRL."""
        metrics = self._metrics["train"]
        self._metrics["train"] = defaultdict(list)
        try:
            yield
        finally:
            self._metrics["train"] = metrics

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._seconds[f"time/{phase}"] += time.perf_counter() - started

    def count_step(self) -> None:
        self._steps += 1

    def record_times(self) -> None:
        """Record each phase's mean seconds for a step, although not every step has every phase."""
        if self._steps:
            self.record({phase: seconds / self._steps for phase, seconds in self._seconds.items()})
            self._seconds = defaultdict(float, dict.fromkeys(self._seconds, 0.0))
            self._steps = 0
