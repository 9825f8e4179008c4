"""Run a model's code against a row's tests. The verdict is reached outside the code's own process."""

import compileall
import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from grpokit.sandbox import harness
from grpokit.sandbox.bubblewrap import (
    CLOCK_FACTOR,
    OUTPUT_BYTES,
    SandboxLimits,
    default_packages,
    free_core,
    require_sandbox,
    run_program,
    started,
)
from grpokit.sandbox.code_tests import CodeTests, tests_of

ROW_FACTOR = 6  # all the calls of a row together may take this many times the limit of one
TOLERANCE = 1e-6  # for a printed float, relative or absolute
_FOLDER = str(Path(harness.__file__).parent)
_START = f"""import sys
sys.modules["harness"] = package = type(sys)("harness")
package.__path__ = [{_FOLDER!r}]
from harness.start import main
main()"""
_NUMBER = re.compile(r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?")
_DECIMAL = re.compile(r"(?<!\S)[-+]?\d*\.\d+(?:[eE][-+]?\d+)?(?!\S)")


class SuiteResult(NamedTuple):
    share: float  # of the tests that pass
    timed_out: bool


@cache
def _compile_harness() -> None:
    """Keep its bytecode, which the sandbox cannot write."""
    compileall.compile_dir(_FOLDER, quiet=2)


def _run_in_harness(code: str, tests: CodeTests, seconds: int, packages: Sequence[str]) -> tuple[float, bool]:
    """Return how many of the tests that call the code pass, and whether time ran out."""
    both: dict[str, object] = {"beginning": tests.beginning, "copied": tests.needs.classes + tests.given.classes}
    solution_job = both | {"code": code, "limits": [seconds, CLOCK_FACTOR * seconds]}
    test_job = both | {"setup": tests.setup, "tests": tests.tests, "calls": tests.calls, "function": tests.entry_point}
    test_job |= {"wanted": tests.needs.names, "modules": tests.needs.modules, "entry_point": tests.entry_point}
    test_job["imports"] = tests.needs.import_lines
    room = SandboxLimits(ROW_FACTOR * seconds, [*packages, *tests.packages, *default_packages(code)], [_FOLDER])
    require_sandbox()
    _compile_harness()
    with free_core(), ExitStack() as stack:
        questions, answers = os.pipe(), os.pipe()
        try:
            solution = stack.enter_context(started(_START, json.dumps(solution_job), room, (questions[0], answers[1])))
            suite = stack.enter_context(started(_START, json.dumps(test_job), room, (answers[0], questions[1])))
        finally:
            for end in (*questions, *answers):
                os.close(end)
        shares, is_faulty, fault = (ran := suite.result()).output.partition("!")
        if is_faulty:
            raise ValueError(f"the tests cannot run: {fault.strip()[:200]}")
        passed = sum(map(float, shares.split()))
        return passed, passed < len(tests.tests + tests.calls) and (ran.timed_out or solution.result().timed_out)


def _prints_the_same(output: str, wanted: str, has_floats: bool) -> bool:
    """Compare the words on each line. Where a problem's results are floats, numbers need only be close."""

    def is_same(given: str, due: str) -> bool:
        are_numbers = has_floats and _NUMBER.fullmatch(given) and _NUMBER.fullmatch(due)
        tolerance = TOLERANCE if _DECIMAL.fullmatch(due) or _DECIMAL.fullmatch(given) else None
        return given == due or bool(
            are_numbers and tolerance and math.isclose(float(given), float(due), rel_tol=tolerance, abs_tol=tolerance)
        )

    ours, theirs = ([line.split() for line in text.strip().splitlines()] for text in (output, wanted))
    return ours == theirs or (
        list(map(len, ours)) == list(map(len, theirs)) and all(map(is_same, output.split(), wanted.split()))
    )


def run_tests(code: str, row: Mapping[str, Any], seconds: int = 5, packages: Sequence[str] = ()) -> SuiteResult | None:
    """Run code against a row's tests, or return None if it has none. After a timeout, the tests that are left fail."""
    if not (tests := tests_of(row)):
        return None
    passed, timed_out = _run_in_harness(code, tests, seconds, packages) if tests.tests or tests.calls else (0.0, False)
    code = re.sub(r"(?<=open\()(['\"])/dev/stdin\1", "0", code)  # that link leads into /proc, which the sandbox lacks
    has_floats = any(_DECIMAL.search(wanted) for _, wanted in tests.pairs)
    for given, wanted in tests.pairs:
        if not timed_out:
            ran = run_program(
                code, given, SandboxLimits(seconds, packages, output_bytes=OUTPUT_BYTES + 4 * len(wanted))
            )
            passed += ran.status == 0 and _prints_the_same(ran.output, wanted, has_floats)
            timed_out = ran.timed_out
    return SuiteResult(passed / len(tests), timed_out)
