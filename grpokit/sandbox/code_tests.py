"""The tests of a coding problem, in our own `tests` column or in the layout of a published set."""

import ast
import base64
import json
import pickletools
import re
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

from grpokit.sandbox.asserts import Needs, Test, definitions, needs_of_source, parsed, read_test
from grpokit.sandbox.packages import is_installed

LAYOUTS = "Give it `tests`, a list of assert statements or of objects with input and output"
TEST_COLUMNS = ("tests", "test_list", "test", "public_test_cases", "private_test_cases", "input_output")
SOLUTION_COLUMNS = ("canonical_solution", "code", "data_completion", "solution", "solutions")
_BEGINNINGS = ("data_prompt", "prompt", "prompts", "question")
_COLUMNS = (*TEST_COLUMNS, "entry_point", "test_imports", "test_setup_code", "metadata", "fn_name")
ROW_COLUMNS = (*_COLUMNS, *SOLUTION_COLUMNS, "prompt", "starter_code", "test_info", "challenge_test_list")
MAX_PACKED_BYTES = 1 << 28  # of LiveCodeBench's private tests, once they are unpacked
# A problem that names a function comes from a site which imports these modules for every solution.
_SITE_IMPORTS = "import bisect, collections, functools, heapq, itertools, math, operator, re, string, sys\n" + "".join(
    f"from {module} import *\n" for module in "typing bisect collections functools heapq itertools math string".split()
)
_CODE_LINE = re.compile(r"(?m)^(?:def|class|import|from) \w")


@dataclass(frozen=True)
class CodeTests:
    """The tests of one coding problem, with the code that runs before them."""

    tests: list[Test] = field(default_factory=list)
    pairs: list[tuple[str, str]] = field(default_factory=list)  # what a program reads, and what it must print
    calls: list[tuple[list[object], list[object]]] = field(default_factory=list)  # arguments, and the accepted results
    setup: str = ""  # runs before the tests
    beginning: str = ""  # runs before the tests, and before the solution, which may continue it
    entry_point: str | None = None  # a function's name, or an expression such as Solution().f

    def __len__(self) -> int:
        return len(self.tests) + len(self.pairs) + len(self.calls)

    @cached_property
    def needs(self) -> Needs:
        return needs_of_source([self.setup, *(test.source for test in self.tests)])

    @cached_property
    def given(self) -> Needs:
        """The classes and imports of `beginning`, the code that the row supplies."""
        return needs_of_source([self.beginning])

    @property
    def packages(self) -> set[str]:
        packages = self.needs.imports | self.given.imports
        if any(test.kind != "statements" for test in self.tests):
            packages.add("pytest")
        return packages

    @property
    def names(self) -> list[str]:
        """The names that a solution has to define. A program that reads its input has none."""
        return [self.entry_point.rpartition(".")[2]] if self.entry_point else self.needs.names


def _text(value: object) -> str:
    return "\n".join(map(str, value)) if isinstance(value, list) else str(value)


def _loaded(value: Any) -> Any:
    """Parse a field that holds JSON or a Python literal as text. Any other value is returned as it is."""
    if not (isinstance(value, str) and value.lstrip()[:1] in ("[", "{")):
        return value
    try:
        return json.loads(value)
    except ValueError:
        return ast.literal_eval(value.strip())


def _unpacked(packed: Any) -> Any:
    """Read LiveCodeBench's private tests, which may be a pickle of one text. The pickle is read, and never run."""
    if not isinstance(packed, str) or packed.lstrip()[:1] in ("[", ""):
        return _loaded(packed) or []
    unpacker = zlib.decompressobj()
    data = unpacker.decompress(base64.b64decode(packed), MAX_PACKED_BYTES)
    if not unpacker.eof:
        raise ValueError(f"private_test_cases is cut short, or holds more than {MAX_PACKED_BYTES >> 20} MiB")
    framing = ("PROTO", "FRAME", "MEMOIZE", "BINPUT", "PUT", "STOP")
    match [(code.name, value) for code, value, _ in pickletools.genops(data) if code.name not in framing]:
        case [(name, str(text))] if "UNICODE" in name:
            return json.loads(text)
    raise ValueError("private_test_cases is a pickle of something other than one text, and is not run")


def _call(given: Any, wanted: Any, is_wrapped: bool) -> tuple[list[object], list[object]]:
    """Return the arguments of one call, and the results that are accepted for it."""
    if isinstance(given, str):  # one argument a line, each as JSON
        arguments = [json.loads(line) for line in given.split("\n") if line.strip()]
        return arguments, [json.loads(_text(wanted))]
    accepted = [wanted, *wanted] if is_wrapped else [wanted]
    return list(given), accepted


def _from_cases(cases: Any, function: str | None, setup: str = "") -> CodeTests:
    """Read a list of assert statements and input-output pairs, or a mapping with a column for each side of a pair."""
    if isinstance(cases, Mapping):
        names = (("input", "inputs", "stdin"), ("output", "outputs", "stdout"))
        sides = (cases[next((name for name in side if name in cases), side[0])] for side in names)
        function = cases.get("fn_name") or function
        cases = [{"input": given, "output": wanted} for given, wanted in zip(*sides, strict=True)]
    tests = [read_test(case.strip()) for case in cases if isinstance(case, str)]
    pairs = [(case["input"], case["output"]) for case in cases if not isinstance(case, str)]
    if not (function and pairs):
        return CodeTests(tests, [(_text(given), _text(wanted)) for given, wanted in pairs], setup=setup)
    is_wrapped = all(isinstance(wanted, list) and len(wanted) == 1 for _, wanted in pairs)  # as in much of APPS
    calls = [_call(given, wanted, is_wrapped) for given, wanted in pairs]
    return CodeTests(tests, calls=calls, setup=setup, beginning=_SITE_IMPORTS, entry_point=function)


def _beginning(texts: list[str]) -> str:
    """Return the first of these texts that is code, or an empty string if they are all prose."""
    for text in filter(_CODE_LINE.search, texts):
        for ending in ("\n", "\n    pass\n"):  # it may end with a bare signature
            with suppress(SyntaxError, ValueError):
                parsed(text + ending)
                return text + ending
    return ""


def _read(row: Mapping[str, Any], beginnings: list[str]) -> CodeTests | None:
    """Read a row's tests in the first layout that its columns fit."""
    file = _loaded(row.get("test"))
    entry_point = row.get("entry_point")
    function = row.get("fn_name")
    setup = _text([*(row.get("test_imports") or ()), row.get("test_setup_code") or ""])
    if entry_point and isinstance(file, str) and "check" in (node.name for node in definitions(parsed(file))):
        check = Test("statements", f"check({entry_point})", shares_changes=False)
        return CodeTests([check], setup=file, beginning=_beginning(beginnings), entry_point=entry_point)

    cases = _loaded(row.get("tests") or row.get("test_list"))
    if cases:
        return _from_cases([cases] if isinstance(cases, str) else cases, function, setup)

    cases = [*_unpacked(row.get("public_test_cases")), *_unpacked(row.get("private_test_cases"))]
    if cases:
        metadata = _loaded(row.get("metadata")) or {}
        return _from_cases(cases, metadata.get("func_name") or function)

    if isinstance(file, str) and file.strip():
        return CodeTests([read_test(file, is_file=True)], setup=setup, entry_point=entry_point or None)

    cases = file or _loaded(row.get("input_output"))
    return _from_cases(cases, function, setup) if cases else None


@lru_cache(maxsize=16)
def _cached(fields: tuple[tuple[str, str], ...], lists: str, beginnings: tuple[str, ...]) -> CodeTests | None:
    """Read a row's tests from hashable parts: its text fields as pairs, and its other fields as JSON in `lists`."""
    try:
        tests = _read(dict(fields) | json.loads(lists), list(beginnings))
        missing = [name for name in sorted(tests.packages) if not is_installed(name)] if tests else []
    except (LookupError, TypeError, ValueError, AttributeError, SyntaxError, RecursionError, zlib.error) as error:
        raise ValueError(f"the tests cannot be read ({type(error).__name__}: {error}). {LAYOUTS}") from None
    if missing:
        raise ValueError(f"the tests import {missing[0]}, which is not installed. Install it with pip")
    return tests or None


def tests_of(row: Mapping[str, Any]) -> CodeTests | None:
    """Return a row's tests, or None if it has none. Raise ValueError if they cannot be read."""
    if not any(row.get(name) for name in TEST_COLUMNS):
        return None
    texts = tuple((name, row[name]) for name in _COLUMNS if isinstance(row.get(name), str))
    others = {name: row[name] for name in _COLUMNS if isinstance(row.get(name), list | tuple | dict)}
    beginnings = tuple(row[name] for name in _BEGINNINGS if isinstance(row.get(name), str))
    return _cached(texts, json.dumps(others, default=str), beginnings)


def reference_solutions(row: Mapping[str, Any]) -> list[str]:
    """Return the solutions that come with a row."""
    for value in filter(None, map(row.get, SOLUTION_COLUMNS)):
        with suppress(ValueError, SyntaxError):
            value = _loaded(value)
        candidates = value if isinstance(value, list) else [value]
        solutions = [candidate for candidate in candidates if isinstance(candidate, str)]
        if solutions:
            return solutions
    return []


def _with_names(question: str, names: list[str], info: object) -> str:
    """Name all that a test file takes from the solution, with the signatures that KodCode gives in `test_info`."""
    records = [record for record in info if isinstance(record, dict)] if isinstance(info, list) else []
    declared = {record.get("function_name"): record.get("function_declaration") for record in records}
    missing = [declared.get(name) or name for name in names if not re.search(rf"\b{name}[(`]", question)]
    return f"{question}\nThe tests use these from your code: {'; '.join(missing)}" if missing else question


def with_call(question: str, row: Mapping[str, Any]) -> str:
    """Add the starter code, or one call without its result, to a question that does not name the function."""
    tests = tests_of(row)
    starter = str(row.get("starter_code") or "").strip()
    if not tests:
        return question
    if starter and "".join(starter.split()) not in "".join(question.split()):
        return f"{question}\nStart from this code:\n```python\n{starter}\n```"
    if tests.calls and not starter and f"{tests.entry_point}(" not in question:
        return f"{question}\nCall the function {tests.entry_point}."
    if tests.tests and tests.tests[0].kind == "file":
        return _with_names(question, tests.names, row.get("test_info"))
    if tests.entry_point:
        return question
    trees = [parsed(test.source) for test in tests.tests]
    calls = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Call))
    call = next((node for node in calls if getattr(node.func, "id", None) in tests.names), None)
    if call and not re.search(rf"\b{ast.unparse(call.func)}[(`]", question):
        return f"{question}\nIt is called like this: {ast.unparse(call)}"
    return question
