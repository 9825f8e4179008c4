"""Try each fast path as a run starts, and remember how that went. A path is used only if its proof passes."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from accelerate.utils import gather_object

from grpokit.errors import InputError, first_line


class ProofError(Exception):
    """A fast path does not give the plain path's result. The message says how it differs."""


@dataclass(frozen=True)
class Proof:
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
        proof, started = self.results.get(name), time.monotonic()
        if not any(gather_object([self.has_failed(name)])):
            try:
                with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
                    proof = Proof(True, attempt(), round(time.monotonic() - started, 2))
            except Exception as error:  # an unknown model or machine may fail in any way
                proof = failure(error)
        self.results[name] = min(filter(None, gather_object([proof])), key=lambda each: each.passed)
        return self.results[name].finding if self.has_failed(name) else None
