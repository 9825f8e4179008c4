"""Run a row's tests against the solution's process, and report the share of each that passes."""

from __future__ import annotations

import collections
import json
import math
import os
import re
import sys
import types
from collections.abc import Callable
from importlib import import_module

from .rpc import NoAnswer
from .suite_side import Remote, SuiteSide

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


TOLERANCE = 1e-5  # for a float that a function returns, because published results are rounded to five places


class CannotRun(BaseException):
    """The error for tests that cannot run, whatever the solution is."""


def run_given(source: str, names: dict[str, Any]) -> None:
    """Run code of the row's own that does not touch the solution."""
    try:
        exec(source, names)
    except Exception as error:
        raise CannotRun(repr(error)) from None


def agrees(got: Any, wanted: Any) -> bool:
    """Compare a result with one that was stored as JSON, which has no tuples and only texts as keys."""
    got = got.tolist() if type(got).__module__ == "numpy" else got
    if isinstance(wanted, list):
        return isinstance(got, list | tuple) and len(got) == len(wanted) and all(map(agrees, got, wanted))
    if isinstance(wanted, dict) and isinstance(got, dict):
        got = {key if isinstance(key, str) else json.dumps(key): value for key, value in got.items()}
        return got.keys() == wanted.keys() and all(agrees(got[key], wanted[key]) for key in wanted)
    if isinstance(wanted, float) and isinstance(got, int | float):
        return math.isclose(got, wanted, rel_tol=1e-9, abs_tol=TOLERANCE)
    return bool(got == wanted)


def _with_number_keys(value: object) -> object:
    """Give an argument back the integer keys that JSON made texts of."""
    if isinstance(value, dict) and all(re.fullmatch(r"0|-?[1-9]\d*", key) for key in value):
        return {int(key): item for key, item in value.items()}
    return value


class Suite:
    """The runner of one row's tests, which holds the namespace that they run in.

    The tests use some names that they do not define: `modules`, which they forgot to import, and the `wanted` names,
    which are taken from the solution.
    """

    def __init__(
        self, side: SuiteSide, beginning: str, wanted: list[str], modules: dict[str, str], entry_point: str | None
    ) -> None:
        self._side = side
        self._names = side.names
        self._names["__name__"] = "tests"
        run_given(beginning, self._names)
        # The standard library comes before the solution, so that it cannot replace `math` or `Counter`.
        self._names |= {name: import_module(module) for name, module in modules.items() if name not in self._names}
        for name in wanted:
            if name not in self._names or name == entry_point:
                is_standard = name in collections.__all__ and name != entry_point
                self._names[name] = getattr(collections, name) if is_standard else side.find(name)
        sys.modules["solution"] = types.ModuleType("solution")
        vars(sys.modules["solution"]).update(__all__=[], __getattr__=self._imported)

    def _imported(self, name: str) -> object:
        if name.startswith(("__", "pytest")):
            raise AttributeError(name)
        return self._side.find(name)

    def passes(self, test: Callable[[], object]) -> bool:
        try:
            return test() is not False
        except (Exception, NoAnswer, SystemExit):
            return False
        except BaseException as error:  # pytest's own failures do not derive from Exception
            if type(error).__name__ not in ("Failed", "Skipped"):
                raise
            return False

    def run_statements(self, source: str, name: str = "__main__") -> bool:
        """Run asserts. Those under `if __name__ == "__main__"` run too, because they would otherwise pass."""
        self._names["__name__"] = name
        self._side.is_watching = _watches(source)
        return self.passes(lambda: exec(source, self._names))

    def run_call(self, name: str, arguments: list[object], accepted: list[object]) -> bool:
        def test() -> bool:
            owner = self._side.find("Solution")
            method = getattr(owner(), name, None) if isinstance(owner, Remote) else None
            function: Any = self._side.find(name) if method is None else method
            got = function(*map(_with_number_keys, arguments))
            return any(agrees(got, wanted) for wanted in accepted)

        return self.passes(test)

    def run_file(self, source: str) -> float:
        """Run a file with pytest. Tests that are marked as skipped or as failing do not count."""
        import pytest

        tally = _Tally(self._side)
        self._side.is_watching = _watches(source)
        given = {name: value for name, value in self._names.items() if name[:2] != "__"}
        sys.modules["given"] = types.ModuleType("given")
        vars(sys.modules["given"]).update(given, __all__=list(given))
        futures = "".join(re.findall(r"(?m)^from __future__ import .*\n", source))
        with open(f"test_{len(os.listdir())}.py", "w") as file:
            file.write(f"{futures}from given import *\n{source.replace(futures, '')}")
        options = ["--assert=plain", "--tb=no", "--capture=sys", "--noconftest", "-c", os.devnull]
        options += [f"-pno:{plugin}" for plugin in ("cacheprovider", "faulthandler")]
        os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        pytest.main([file.name, *options], [tally])
        if not (tally.counted or tally.is_broken):
            raise CannotRun("pytest finds no test to run")
        passed = tally.counted & (tally.passed - tally.failed)
        return len(passed) / max(1, len(tally.counted))


def _watches(source: str) -> bool:
    """Say whether a test looks at what the solution prints, or feeds it input."""
    return any(word in source for word in ("capsys", "capfd", "stdout", "builtins"))


class _Tally:
    """A pytest plugin that records which tests count, and which of them pass and fail."""

    def __init__(self, side: SuiteSide) -> None:
        self._side = side
        self.is_broken = False  # whether pytest failed to collect the file
        self.counted: set[str] = set()
        self.passed: set[str] = set()
        self.failed: set[str] = set()

    def pytest_pycollect_makeitem(self, obj: object) -> list[object] | None:
        return [] if isinstance(obj, Remote) else None  # a solution's own `test_prime` is not a test

    def pytest_collectreport(self, report: Any) -> None:
        self.is_broken |= not report.passed

    def pytest_itemcollected(self, item: Any) -> None:
        if not any(map(item.get_closest_marker, ("skip", "xfail"))):
            self.counted.add(item.nodeid)
        self._side.names = vars(item.module)

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.skipped and report.when == "setup" and "skipif" in report.keywords:
            self.counted.discard(report.nodeid)
        elif not report.passed:  # in its set-up, its call, a subtest or its teardown
            self.failed.add(report.nodeid)
        elif report.when == "call":
            self.passed.add(report.nodeid)
