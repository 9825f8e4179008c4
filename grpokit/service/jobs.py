"""The queue of calls. Requests add to it from any thread, and one thread works through it."""

import threading
import time
import traceback
import uuid
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from grpokit.errors import InputError, RunError, first_line

# A call waits this long for an earlier call of its run, which may have been lost or refused unread.
GAP_SECONDS = 3.0
# A batch starts once no call has joined it for LINGER_SECONDS, or its first call has waited MAX_LINGER_SECONDS.
LINGER_SECONDS = 0.05
MAX_LINGER_SECONDS = 1.0
# The queue holds as many tokens as this many of the largest calls. A batch holds as many as one of them.
QUEUED_FULL_CALLS = 8
KEPT_SECONDS = 600  # the longest that a result is kept, even if nobody has fetched it
KEPT_FETCHED = 64  # the latest fetched results stay, in case the reply was lost


class BusyError(Exception):
    """The error with which a full queue refuses a call."""


@dataclass(frozen=True)
class Failure:
    """The result of a call that failed. `is_clients` says whether the client was at fault."""

    message: str
    is_clients: bool = True


@dataclass(eq=False)
class Job:
    """A call in the queue, with the future that gets its result."""

    kind: str
    # Without a `batch`, this takes nothing. With one, it takes the jobs' `argument`s and returns their results.
    work: Callable[..., Any]
    id: str = field(default_factory=lambda: uuid.uuid4().hex)  # a retried call has the same id
    run_id: str | None = None
    turn: int | None = None  # a run's calls go in this order, from 1
    batch: Hashable = None  # equal for the calls that can be worked together
    argument: Any = None
    tokens: int = 0
    future: Future[Any] = field(default_factory=Future)
    time: float = field(default_factory=time.monotonic)  # when it came, and then when it finished


def _outcomes(jobs: list[Job]) -> list[object]:
    """Run a single job or a batch, and return each job's result or `Failure`."""
    try:
        first = jobs[0]
        if first.batch is None:
            return [first.work()]
        return first.work([job.argument for job in jobs])
    except (InputError, RunError) as error:
        return [Failure(str(error), isinstance(error, InputError))] * len(jobs)
    except Exception as error:  # such as a lack of memory, or a fault in the owner's loss
        traceback.print_exc()
        return [Failure(f"The call failed, and changed nothing ({first_line(error)}).", False)] * len(jobs)


class Jobs:
    """A queue of calls that keeps each run's calls in order, batches similar calls, and holds their results."""

    def __init__(self, limit: int, call_tokens: int) -> None:
        self._limit = limit
        self._call_tokens = call_tokens
        self._changed = threading.Condition()
        self._waiting: list[Job] = []
        self._working: list[Job] = []
        self._unfetched: dict[str, Job] = {}
        self._fetched: OrderedDict[str, Job] = OrderedDict()
        self._turns: dict[str | None, int] = {}  # the next turn of each run

    def submit(self, job: Job, remember: bool = True) -> None:
        """Queue a call, unless it came before. Without `remember`, only `job.future` gets the result."""
        with self._changed:
            if self.find(job.id) or (job.turn and job.turn < self._turns.get(job.run_id, 1)):
                return
            waiting_tokens = sum(other.tokens for other in self._waiting)
            is_heavy = waiting_tokens >= QUEUED_FULL_CALLS * self._call_tokens
            if is_heavy or len(self._waiting) >= self._limit or len(self._unfetched) >= 4 * self._limit:
                raise BusyError(f"The queue is full, at {len(self._waiting):,} calls. Try again later.")
            self._waiting.append(job)
            if remember:
                self._unfetched[job.id] = job
            self._changed.notify()

    def find(self, job_id: str) -> Job | None:
        with self._changed:
            return self._unfetched.get(job_id) or self._fetched.get(job_id)

    def mark_fetched(self, job: Job) -> None:
        with self._changed:
            self._fetched[job.id] = job
            self._unfetched.pop(job.id, None)
            if len(self._fetched) > KEPT_FETCHED:
                self._fetched.popitem(last=False)

    def is_awaited(self, run_id: str) -> bool:
        with self._changed:
            return any(job.run_id == run_id for job in self._waiting)

    def forget(self, run_id: str) -> None:
        with self._changed:
            self._turns.pop(run_id, None)

    def summary(self) -> dict[str, object]:
        with self._changed:
            return {
                "working": Counter(job.kind for job in self._working),
                "waiting": Counter(job.kind for job in self._waiting),
                "results": len(self._unfetched) + len(self._fetched),
            }

    def _is_due(self, job: Job, now: float) -> bool:
        """Say whether a job's turn has come, or it has waited long enough for an earlier call that is missing."""
        if not job.turn or job.turn <= self._turns.get(job.run_id, 1):
            return True
        earlier = (other for other in self._waiting if other.run_id == job.run_id and (other.turn or 0) < job.turn)
        return now - job.time > GAP_SECONDS and not any(earlier)

    def _take(self) -> list[Job]:
        """Remove the next job or batch from the queue and return it. The list is empty if none is ready."""
        now = time.monotonic()
        first = next((job for job in self._waiting if self._is_due(job, now)), None)
        if not first:
            return []
        jobs = [first] if first.batch is None else [job for job in self._waiting if job.batch == first.batch]
        running_totals = accumulate(job.tokens for job in jobs)
        fitting = sum(total <= self._call_tokens for total in running_totals)
        jobs = jobs[: max(1, fitting)]
        more_may_join = now - jobs[-1].time < LINGER_SECONDS and now - first.time < MAX_LINGER_SECONDS
        if first.batch is not None and more_may_join:
            return []
        self._waiting = [job for job in self._waiting if job not in jobs]
        if first.turn:
            self._turns[first.run_id] = first.turn + 1
        return jobs

    def work(self) -> list[Job]:
        """Do the next call or batch, if there is one within a moment, and return it."""
        with self._changed:
            self._working = self._take()
            if not self._working:
                self._changed.wait(LINGER_SECONDS / 5 if self._waiting else 0.5)
                return []
        jobs = [job for job in self._working if not job.future.done()]  # a refused call only takes its turn
        outcomes = _outcomes(jobs) if jobs else []
        for job, outcome in zip(jobs, outcomes, strict=True):
            job.time = time.monotonic()
            # The job is kept for its result, so drop what refers to the request's data.
            job.work = lambda: None
            job.argument = None
            job.future.set_result(outcome)
        self._working = []
        return jobs

    def free_results(self, seconds: float) -> None:
        oldest = time.monotonic() - min(seconds, KEPT_SECONDS)
        with self._changed:
            for held in (self._unfetched, self._fetched):
                expired = [job for job in held.values() if job.future.done() and job.time < oldest]
                for job in expired:
                    del held[job.id]
