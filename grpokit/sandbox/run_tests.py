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
    """The outcome of running one solution against a row's tests."""

    share: float  # of the tests that pass
    timed_out: bool


@cache
def _compile_harness() -> None:
    """Compile the harness to bytecode ahead of time, because the sandbox cannot write it."""
    compileall.compile_dir(_FOLDER, quiet=2)


def _run_in_harness(code: str, tests: CodeTests, seconds: int, packages: Sequence[str]) -> tuple[float, bool]:
    """Return how many of the tests that call the code pass, and whether time ran out."""
    both: dict[str, object] = {"beginning": tests.beginning, "copied": tests.needs.classes + tests.given.classes}
    solution_job = both | {"code": code, "limits": [seconds, CLOCK_FACTOR * seconds]}
    test_job = both | {
        "setup": tests.setup,
        "tests": tests.tests,
        "calls": tests.calls,
        "function": tests.entry_point,
        "wanted": tests.needs.names,
        "modules": tests.needs.modules,
        "entry_point": tests.entry_point,
        "imports": tests.needs.import_lines,
    }
    all_packages = [*packages, *tests.packages, *default_packages(code)]
    limits = SandboxLimits(ROW_FACTOR * seconds, all_packages, [_FOLDER])
    require_sandbox()
    _compile_harness()
    with free_core(), ExitStack() as stack:
        questions, answers = os.pipe(), os.pipe()
        # Each side gets the end that it reads, and then the end that it writes.
        solution_pipes = (questions[0], answers[1])
        suite_pipes = (answers[0], questions[1])
        try:
            solution = stack.enter_context(started(_START, json.dumps(solution_job), limits, solution_pipes))
            suite = stack.enter_context(started(_START, json.dumps(test_job), limits, suite_pipes))
        finally:
            for end in (*questions, *answers):
                os.close(end)
        result = suite.result()
        shares, is_faulty, fault = result.output.partition("!")
        if is_faulty:
            raise ValueError(f"the tests cannot run: {fault.strip()[:200]}")
        passed = sum(map(float, shares.split()))
        some_failed = passed < len(tests.tests) + len(tests.calls)
        timed_out = some_failed and (result.timed_out or solution.result().timed_out)
        return passed, timed_out


def _prints_the_same(output: str, wanted: str, has_floats: bool) -> bool:
    """Compare the words on each line. Where a problem's results are floats, numbers need only be close."""

    def is_same(given: str, expected: str) -> bool:
        if given == expected:
            return True
        if not (has_floats and _NUMBER.fullmatch(given) and _NUMBER.fullmatch(expected)):
            return False
        if not (_DECIMAL.fullmatch(expected) or _DECIMAL.fullmatch(given)):
            return False
        return math.isclose(float(given), float(expected), rel_tol=TOLERANCE, abs_tol=TOLERANCE)

    output_lines = [line.split() for line in output.strip().splitlines()]
    wanted_lines = [line.split() for line in wanted.strip().splitlines()]
    if output_lines == wanted_lines:
        return True
    same_shape = list(map(len, output_lines)) == list(map(len, wanted_lines))
    return same_shape and all(map(is_same, output.split(), wanted.split()))


def run_tests(code: str, row: Mapping[str, Any], seconds: int = 5, packages: Sequence[str] = ()) -> SuiteResult | None:
    """Run code against a row's tests, or return None if it has none. After a timeout, the tests that are left fail."""
    tests = tests_of(row)
    if not tests:
        return None
    passed, timed_out = 0.0, False
    if tests.tests or tests.calls:
        passed, timed_out = _run_in_harness(code, tests, seconds, packages)
    code = re.sub(r"(?<=open\()(['\"])/dev/stdin\1", "0", code)  # that link leads into /proc, which the sandbox lacks
    has_floats = any(_DECIMAL.search(wanted) for _, wanted in tests.pairs)
    for given, wanted in tests.pairs:
        if timed_out:
            break
        limits = SandboxLimits(seconds, packages, output_bytes=OUTPUT_BYTES + 4 * len(wanted))
        result = run_program(code, given, limits)
        if result.status == 0 and _prints_the_same(result.output, wanted, has_floats):
            passed += 1
        timed_out = result.timed_out
    return SuiteResult(passed / len(tests), timed_out)
