"""Try each fast path as a run starts, and remember how that went. A path is used only if its proof passes."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from accelerate.utils import gather_object

from grpokit.errors import InputError, first_line


class ProofError(Exception):
    """The error raised when a fast path does not give the plain path's result. The message says how it differs."""


@dataclass(frozen=True)
class Proof:
    """The result of trying one fast path."""

    passed: bool
    finding: str
    seconds: float = 0.0


def failure(error: Exception) -> Proof:
    return Proof(False, str(error) if isinstance(error, ProofError | InputError) else first_line(error))


@dataclass
class Proofs:
    """The proofs of a run, by name. One that has failed, in an earlier start of the run too, is not tried again."""

    results: dict[str, Proof] = field(default_factory=dict)

    def has_failed(self, name: str) -> bool:
        return name in self.results and not self.results[name].passed

    def prove(self, name: str, attempt: Callable[[], str]) -> str | None:
        """Run an attempt, which returns what it found or raises, and return why it failed, if it did on any rank.

        Every rank calls this. It leaves torch's random state as it was.
        """
        proof = self.results.get(name)
        started = time.monotonic()
        if not any(gather_object([self.has_failed(name)])):
            try:
                devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
                with torch.random.fork_rng(devices):
                    finding = attempt()
                    proof = Proof(True, finding, round(time.monotonic() - started, 2))
            except Exception as error:  # an unknown model or machine may fail in any way
                proof = failure(error)
        # Every rank keeps the same result: the first failure, if there is one.
        of_all_ranks = [result for result in gather_object([proof]) if result]
        self.results[name] = min(of_all_ranks, key=lambda result: result.passed)
        return self.results[name].finding if self.has_failed(name) else None
