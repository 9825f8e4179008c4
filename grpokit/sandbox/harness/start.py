"""Start one side of the harness: the tests or the solution.

The job comes as JSON on standard input, and the two arguments are the file descriptors of the pipes to the other side.
"""

from __future__ import annotations

import json
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import IO, Any


def _test(job: dict[str, Any], incoming: IO[str], outgoing: IO[str]) -> None:
    """Print a line for each test, with the share of it that passed. A line that starts with ! names a fault."""
    from .suite import CannotRun, Suite, run_given
    from .suite_side import SuiteSide

    with open(os.dup(1), "w", buffering=1) as verdicts, open(os.devnull, "w") as sys.stdout:
        os.dup2(sys.stdout.fileno(), 1)
        try:
            side = SuiteSide(incoming, outgoing, job["copied"])
            side.shares_changes = any(shares for _, _, shares in job["tests"])
            run_given(job["imports"], {})
            suite = Suite(side, job["beginning"], job["wanted"], job["modules"], job["entry_point"])
            if not suite.run_statements(job["setup"], "tests"):
                return
            for kind, source, shares_changes in job["tests"]:
                side.shares_changes = shares_changes
                share = suite.run_statements(source) if kind == "statements" else suite.run_file(source)
                credit = share if kind == "file" else share == 1  # only a "file" can pass in part
                verdicts.write(f"{float(credit)}\n")
            side.shares_changes = False
            for arguments, accepted in job["calls"]:
                passed = suite.run_call(job["function"], arguments, accepted)
                verdicts.write(f"{float(passed)}\n")
        except CannotRun as error:
            verdicts.write(f"!{error}\n")


def main() -> None:
    with open(int(sys.argv[1])) as incoming, open(int(sys.argv[2]), "w") as outgoing:
        job = json.load(sys.stdin)
        if "code" not in job:
            _test(job, incoming, outgoing)
            os._exit(0)  # without waiting for a test's threads
        from .solution_side import SolutionSide

        SolutionSide(incoming, outgoing, job["copied"], job["limits"]).run(job["beginning"], job["code"])
