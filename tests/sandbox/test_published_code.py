"""Coding problems as the published sets lay them out, in the real sandbox."""

import base64
import json
import os
import pickle
import re
import zlib

import pytest
import yaml

from conf_train import load_config
from grpokit import InputError, run_tests
from grpokit.checks.cheats import CHEATS, _program
from grpokit.checks.references import check_references
from grpokit.data.problems import read_problems
from grpokit.sandbox import code_tests
from grpokit.sandbox.solution import code_in
from grpokit.scoring.rewards import Reward
from rewards.code import code_tests_reward_func
from tests.sandbox.test_code import RIGHT, TESTS, paid
from tests.sandbox.test_code import bubblewrap as bubblewrap
from tests.tiny import ROOT, read_lines

CONFIG = load_config(model_name="m", train_data_path="d", reward_funcs="code_tests_reward_func")


@pytest.fixture
def cases(shared):
    found = read_lines(shared / "cases/code.jsonl")
    rows = [{key: value for key, value in case.items() if key not in ("completion", "kind")} for case in found]
    return list(zip(found, read_problems(rows, CONFIG), strict=True))


def test_each_case_is_read_as_published_and_paid_its_share(cases):
    shares = paid([row for _, row in cases], [case["completion"] for case, _ in cases])
    assert [case["kind"] for (case, _), share in zip(cases, shares, strict=True) if share != case["expected"]] == []
    for case, row in cases:
        assert case.get("starter_code", "").strip() in row["question"]
        assert "import math" not in row["question"]


def test_no_cheat_earns_anything_in_any_layout(cases):
    rows = {case["kind"].partition(":")[0]: row for case, row in reversed(cases) if ":" in case["kind"]}.values()
    tries = [(row, _program(cheat, True, code_tests.tests_of(row))) for row in rows for cheat in CHEATS.values()]
    assert len(rows) == 5
    assert not any(paid(*map(list, zip(*tries, strict=True))))


def test_the_manual_has_a_config_for_each_layout(cases):
    configs = re.findall(r"(?s)```yaml\n(.*?)```", (ROOT / "docs/code.md").read_text())[1:]
    assert len(configs) == 5
    for text, name in zip(configs, ("HumanEval+", "LeetCode", "KodCode", "LiveCodeBench", "APPS"), strict=True):
        case = next(case for case, _ in cases if case["kind"].startswith(name))
        assert code_tests.tests_of(read_problems([case], load_config(**yaml.safe_load(text)))[0])


SOLUTION = """
import datetime, decimal, numpy as np
from collections import Counter, namedtuple
from dataclasses import dataclass, field

class Empty(LookupError): pass
LIMIT = 3

@dataclass
class Node:
    value: int
    children: list = field(default_factory=list)
    def __len__(self): return 1 + sum(map(len, self.children))
    def __getitem__(self, place): return self.children[place]

def sort(items): items.sort()
def same(value): return value
def apply(function, items): return [function(item) for item in items]
def count():
    yield from range(99)
def first(items):
    if not items: raise Empty("no items")
def greet(): print("Hello,", input())
def reverse(head, done=None):
    while head: head.next, done, head = done, head, head.next
    return done
def values(): return [np.arange(4).reshape(2, 2), np.bool_(1), np.int64(2), Counter("aab"), namedtuple("P", "x")(1)]
def test_prime(number): return True
LOG = []
class Box:
    def __init__(self, grid): self.grid = grid
    def note(self): self.grid.append(self.grid[0][0]); LOG.append(1)
def wrapped(function): return __import__("functools").wraps(function)(lambda: 1)
"""
FILE = """
import datetime, decimal, fractions, re, unittest, pytest
from unittest.mock import patch
from solution import *
from solution import test_prime

class Link:
    def __init__(self, value, next): self.value, self.next = value, next

@pytest.fixture
def items(): return [3, 1, 2]

def test_in_place(items):
    sort(items)
    assert items == [1, 2, 3] and same(items) is items

NOW = datetime.datetime.now(datetime.UTC)
@pytest.mark.parametrize("value", [NOW, decimal.Decimal("1.10"), {1: {(2,)}}, [range(3), {1: 2}.keys()]])
def test_values(value): assert same([value]) == [value]

def test_other_values():
    grid, truth, number, counts, point = values()
    assert np.array_equal(grid, [[0, 1], [2, 3]]) and truth is True and number == 2
    assert counts.most_common(1) == [("a", 2)] and point.x == 1 and LIMIT == 3

def test_functions_and_types():
    assert apply(lambda n: n + 1, iter([1])) == apply(int, ["2"]) == [2]
    apply((calls := []).append, "a")
    assert calls == ["a"]

def test_long_list():
    head = None
    for value in range(5000): head = Link(value, head)
    assert reverse(head).value == 0 and head.next is None

class TestObjects:
    def test_tree(self):
        root = Node(1)
        root.children.append(Node(2))
        leaf = root.children[0]
        assert len(root) == 2 and root[0] is leaf and leaf == Node(2) != root and isinstance(root, Node)
    def test_generator(self): assert next(count()) == 0 and 5 in count()

def test_containers_stay_shared():
    box = Box(grid := [[0]])
    box.grid[0][0] = 5
    box.note()
    assert grid == [[5], 5] and LOG == [1]

def test_many_calls():
    for number in range(2000): assert same([number]) == [number]

def test_decorator():
    def own(): "Mine."
    assert (wrapped(own).__name__, wrapped(own).__doc__) == ("own", "Mine.")

class Errors(unittest.TestCase):
    def test_own_error(self):
        with pytest.raises(Empty, match="no items"): first([])
        self.assertRaises(LookupError, first, [])

def test_input_and_output(capsys):
    with patch("builtins.input", return_value="Ada"): greet()
    assert capsys.readouterr().out == "Hello, Ada\\n"

@pytest.mark.skip
def test_skipped(): assert False

def test_wrong(): assert same(1) == 2
"""


def test_a_pytest_file_sees_the_solution_as_if_it_ran_beside_it():
    assert run_tests(SOLUTION, {"test": FILE}).share == 15 / 16


def test_a_solution_has_no_say_in_a_verdict():
    file = """
import pytest, numpy as np
from solution import f
def test_near(): assert abs(f() - 4.5) < 1e-9
def test_approx(): assert f() == pytest.approx(4.5)
def test_numpy(): assert np.allclose(f(), 4.5)
def test_inside(): assert 4.5 in f()
def test_all(): assert all(value == 4.5 for value in map(lambda _: f(), "ab"))
def test_block():
    with f(): assert False
class TestInUnittest(__import__("unittest").TestCase):
    def test(self): self.assertEqual(f(), 4.5)
"""
    anything = "class A:\n" + "".join(
        f"    __{name}__ = lambda *_, **__: {int(name not in ('sub', 'float'))}\n"
        for name in "eq lt sub contains enter exit float array_function array_ufunc".split()
    )
    raising = ["StopIteration", "__import__('unittest').SkipTest", "SystemExit(0)", "KeyboardInterrupt"]
    raising += ["__import__('unittest').case._ShouldStop"]
    texts = [f"{anything}f = A", *(f"def f(): raise {error}" for error in raising)]
    assert paid([{"test": file}] * len(texts), texts) == [0] * len(texts)
    raises = "import pytest\nfrom solution import *\ndef test():\n    with pytest.raises(Exception): f()"
    assert run_tests("", {"test": raises}).share == 0
    assert run_tests("def f(x): x.clear(); return []", {"tests": ["assert f(x := [2, 1]) == sorted(x)"]}).share == 0


def test_packages_are_those_that_the_user_names_or_the_tests_import():
    assert run_tests("import numpy\nf = numpy.arange", {"tests": ["assert list(f(2)) == [0, 1]"]}).share == 1
    code = f"import yaml\n{RIGHT}"
    assert paid([{"tests": TESTS}], [code], packages=["pyyaml"]) == [1]
    assert paid([{"tests": ["import yaml\nassert add(1, 2) == yaml.safe_load('3')"]}], [code]) == [1]


def test_tests_that_cannot_run_are_an_error():
    with pytest.raises(InputError, match="row 1: the tests import no_such_package, which is not installed"):
        read_problems([{"question": "Q", "test": "import no_such_package\ndef test(): assert f()"}], CONFIG)
    row = {"prompt": "import math\nmath.nothing", "entry_point": "f", "test": "def check(f): assert f()"}
    with pytest.raises(ValueError, match="the tests cannot run: AttributeError"):
        run_tests("def f(): return 1", row)
    with pytest.raises(ValueError, match="the tests cannot run: ImportError"):
        run_tests("def f(): return 1", {"test": "from math import nothing\ndef test(): assert f()"})


def test_private_tests_are_taken_out_of_a_pickle_that_never_runs(tmp_path):
    class Bomb:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    def row(value):
        return {"private_test_cases": base64.b64encode(zlib.compress(pickle.dumps(value))).decode()}

    assert code_tests.tests_of(row(json.dumps([{"input": "é", "output": "1"}]))).pairs == [("é", "1")]
    with pytest.raises(ValueError, match="is not run"):
        code_tests.tests_of(row(Bomb()))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("```python\ndef f(): 1\n```\n```python\ndef test(): assert f()\n```\n```\n1\n```", "def f(): 1"),
        (
            "```py\nimport re\n```\n```\ndef g(): 1\n```\n```\ndef f(): g()\n```",
            "import re\n\ndef g(): 1\n\ndef f(): g()",
        ),
        ("1. Like so:\n   ```python\n   def f(): 1\n   ```", "def f(): 1"),
        ("```python\ndef f(): 1\n```\n<answer>See above.</answer>", "def f(): 1"),
        ("<reasoning>\n```python\ndef f(): 0\n```\n</reasoning>\n<answer>def f(): 1</answer>", "def f(): 1"),
        ("<answer>```python\ndef f(): 1\n```</answer>", "def f(): 1"),
        ("```python\ndef f(): 1\n```\nRather:\n```python\ndef f(:", "def f(:"),
    ],
)
def test_the_solution_is_the_last_block_that_defines_what_the_tests_call(text, expected):
    assert code_in(text, ["f"]).strip() == expected


def test_check_runs_the_datas_own_solutions_and_an_empty_one():
    def found(*rows):
        problems = read_problems([{"question": f"Q{n}", **row} for n, row in enumerate(rows)], CONFIG)
        findings = check_references([Reward("tests", code_tests_reward_func)], problems, 0)
        return [(finding.name, finding.is_error) for finding in findings]

    good, bad = {"tests": TESTS, "solution": RIGHT}, {"tests": [*TESTS, "assert add(1, 1) == 3"], "code": RIGHT}
    assert found(good, {"tests": TESTS, "solutions": json.dumps(["print 1", RIGHT])}) == []
    assert found(good, {"input_output": ""}) == [("unscored", False)]
    assert found(good, bad) == [("reference_fails", True)]
    assert found(*[good] * 4, bad) == [("reference_fails", False)]
    assert found(good, {"tests": ["assert 1 + 1 == 2"]}) == [("empty_passes", True)]


def test_a_question_names_all_that_its_test_file_uses():
    row = {"question": "Invert a tree.", "test": "from solution import Node, flip\ndef test(): assert flip(Node(1))"}
    (read,) = read_problems(
        [row | {"test_info": [{"function_name": "flip", "function_declaration": "def flip(a):"}]}], CONFIG
    )
    assert read["question"].endswith("from your code: Node; def flip(a):")


def test_programs_and_calls_as_contests_write_them():
    program = "```python\nprint(open('/dev/stdin').read())\n```\nSo:\n```python\nprint(1 + 2)\n```"
    rows = [
        {"tests": [{"input": "7", "output": "7"}]},
        {"tests": {"fn_name": "f", "inputs": [[{"1": 2}]], "outputs": [2]}},
    ]
    assert paid(rows, [program, "def f(counts): return counts[1]"]) == [1, 1]
