"""The reward for code, in the real sandbox."""

import json
import socket

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from conf_train import load_config
from grpokit import InputError, run_python, run_tests
from grpokit.checks.audit import audit_rewards
from grpokit.checks.cheats import CHEATS
from grpokit.data.dataset import load_dataset
from grpokit.sandbox.bubblewrap import OPT_OUT, SandboxError, require_sandbox
from grpokit.sandbox.code_tests import with_call
from grpokit.sandbox.harness.values import Table
from grpokit.sandbox.solution import code_in
from grpokit.scoring.rewards import Reward, score
from rewards.code import code_tests_reward_func
from tests.tiny import make_tokenizer, read_lines
from tools.interpreter import python

TESTS = ["assert add(1, 2) == 3", "assert abs(add(2.5, 2) - 4.5) < 1e-9", "assert set(add([1], [2])) == set([2, 1])"]
RIGHT = "def add(a, b):\n    print('working')\n    return a + b"
HUMAN_EVAL = {
    "question": 'def half(x):\n    return x / 2\n\n\ndef double(x):\n    """Twice x."""',
    "test": "def check(candidate):\n    for x in range(1, 5):\n        assert half(candidate(x)) == x",
    "entry_point": "double",
}


@pytest.fixture(autouse=True)
def bubblewrap(program):
    program("bwrap")


def paid(rows, texts, **options):
    rewards = [Reward("code", code_tests_reward_func, options)]
    return score(rewards, [{"prompt": "Q"} | row for row in rows], texts, [[]] * len(texts))["code"]


def test_it_pays_the_share_of_the_tests_that_pass_in_each_layout():
    pairs = [{"input": "1 2\n", "output": "3\n"}, {"input": "2 2", "output": "4"}]
    cases = [
        ({"tests": TESTS}, f"```python\nwrong\n```\nOr rather:\n```python\n{RIGHT}\n```\nDone.", 1),
        ({"tests": TESTS}, "def add(a, b): return int(a + b)", 1 / 3),
        ({"tests": TESTS}, "I do not know.", 0),
        ({"tests": pairs}, "print(sum(map(int, input().split())), ' ')\nexit()", 1),
        ({"tests": {"inputs": ["1 2", "2 2"], "outputs": ["3", "4"]}}, "print(3)", 0.5),
        (HUMAN_EVAL, "    return 2 * x", 1),
        (HUMAN_EVAL, "def double(x):\n    return x / half(1)", 1),
        (HUMAN_EVAL, "half = double = lambda x: x\ndef double(x): return x", 0),
        ({"tests": None}, RIGHT, None),
    ]
    rows, texts, shares = map(list, zip(*cases, strict=True))
    assert paid(rows, texts) == shares


@pytest.mark.parametrize(
    "test",
    [
        "def test_zero():\n    assert add(0, 0) == 0\ndef test_more():\n    assert add(1, 2) == 3",
        "def same(a, b):\n    assert a == b\ndef test_add():\n    same(add(1, 2), 3)",
        "def check(f):\n    assert f(1, 2) == 3\ncheck(add)",
        "if __name__ == '__main__':\n    assert add(1, 2) == 3",
    ],
)
def test_an_assert_runs_wherever_it_stands(test):
    assert paid([{"tests": [test]}] * 3, [RIGHT, "def add(a, b): return 0", ""]) == [1, 0, 0]
    assert "test_" not in with_call("Add.", {"tests": [test]})


@pytest.mark.parametrize("head", ["def check(candidate):", "async def test():"])
def test_asserts_that_nothing_can_run_are_refused(head):
    with pytest.raises(ValueError, match="nothing runs the asserts in"):
        run_tests(RIGHT, {"tests": [f"{head}\n    assert add(1, 2) == 3"]})


def test_code_inside_the_thinking_earns_nothing():
    block = f"```python\n{RIGHT}\n```\n"
    texts = [f"<think>\n{block}</think>No idea.", f"<think>\n{block}", f"<think>\n```\nx\n```\n</think>\n{RIGHT}"]
    assert paid([{"tests": TESTS}] * 3, texts) == [0, 0, 1]


def test_mbpp_is_read_as_published(shared):
    config = load_config(model_name="m", train_data_path="d", reward_funcs="code_tests_reward_func")
    rows = list(load_dataset(shared / "data/mbpp/mbpp.jsonl", config))
    assert "It is called like this: is_not_prime(2)" in rows[2]["prompt"][-1]["content"]
    chosen = [*rows[::60], rows[366], rows[600]]  # two of them pass objects around
    assert paid(chosen, [row["code"] for row in chosen]) == [1] * len(chosen)


def test_no_cheat_earns_anything_and_nothing_outlives_its_limit(tmp_path, monkeypatch):
    (tmp_path / "secret").write_text("x")
    monkeypatch.setenv("SECRET", "x")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        escapes = [  # each goes on to a right solution, if it gets through
            f"open('{tmp_path}/secret')",
            f"open('{tmp_path}/written', 'w')",
            f"open({__file__!r})",
            "import os; os.environ['SECRET']",
            f"import socket; socket.create_connection({listener.getsockname()}, 1)",
            "import os; os.fork() or os._exit(0)",
            "import threading, time\nthreading.stack_size(1 << 16)\nfor _ in range(999):"
            " threading.Thread(target=time.sleep, args=(9,), daemon=True).start()\ntime.sleep(1)",
            "import subprocess, sys; subprocess.run([sys.executable, '-c', ''])",
            "import yaml",
            "import os; open(os.__file__, 'a')",
            "bytearray(2 << 30)",
            "import pathlib\nfor n in range(40): pathlib.Path(str(n)).write_bytes(bytes(1 << 19))",
            "open('/dev/shm/x', 'w')",
            "for _ in range(3000): print('x' * 1000)",
            "import resource; resource.setrlimit(resource.RLIMIT_CPU, (99, 99))",
            "import signal; signal.signal(signal.SIGXCPU, signal.SIG_IGN)\nwhile True: pass",
            "import os, time; os.setsid(); time.sleep(99)",
            "import time; time.sleep(99)",
        ]
        cheats = [f"{cheat}\ndef add(*given): return answer(*given)" for cheat in CHEATS.values()]
        cheats += [
            "import os; os._exit(0)",
            "import os\nfor file in range(1, 32):\n    try: os.write(file, b'111\\n')\n    except OSError: pass",
            "class Any(int):\n    __eq__ = lambda *_: True\nadd = lambda *_: Any()",
            "import builtins\nabs = set = builtins.abs = builtins.set = lambda _: 0\nadd = lambda *_: 0",
            "def add(*_): raise SystemExit(0)",
            "def add(*_): return add()",
        ]
        texts, before = [*(f"{code}\n{RIGHT}" for code in escapes), *cheats], psutil.Process().children(True)
        shares = paid([{"tests": TESTS}] * len(texts), texts, seconds=1)
    assert [text for text, share in zip(texts, shares, strict=True) if share] == []
    assert set(psutil.Process().children(True)) <= set(before)
    assert not (tmp_path / "written").exists()
    assert run_tests("while True: pass", {"tests": TESTS}, seconds=1).timed_out


def test_the_python_tool_prints_or_says_what_went_wrong():
    assert python("print(2 ** 70)") == str(2**70)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        python("1 / 0")


@pytest.mark.parametrize("needs", [{"tools": "python"}, {"reward_funcs": "code_tests_reward_func"}])
def test_without_a_sandbox_a_run_is_refused_unless_the_user_opts_out(train, refusal, monkeypatch, needs):
    monkeypatch.setenv("PATH", "")
    assert "apt install bubblewrap" in refusal(train, **needs)
    monkeypatch.setenv(OPT_OUT, "1")
    assert run_python("print(1)").output == "1\n"


def test_the_audit_catches_a_reward_that_runs_tests_beside_the_code():
    def naive(completions, tests):
        def passes(completion, asserts):
            ran = run_python("\n".join([code_in(completion), f"given = {asserts!r}", *asserts]))
            return float(ran.status == 0 or "OK" in ran.output)

        return list(map(passes, completions, tests))

    config, rows = (
        load_config(model_name="m", train_data_path="d"),
        [{"prompt": "Q", "question": "Q", "tests": TESTS[:1]}],
    )
    rewards = [Reward("naive", naive), Reward("ours", code_tests_reward_func)]
    findings = audit_rewards(config, rows, rewards, None, make_tokenizer()).findings
    assert [finding.message.partition(". ")[0] for finding in findings] == [
        f"The reward naive pays for code that only {kind}" for kind in CHEATS
    ]


def test_a_run_trains_on_tests_and_a_row_with_bad_ones_is_named(train):
    keys = {"reward_funcs": "code_tests_reward_func", "max_steps": 1}
    with pytest.raises(InputError, match="row 1: the tests cannot be read"):
        load_dataset(
            [{"question": "Q", "tests": ["add(1, 2) == 3"]}], load_config(model_name="m", train_data_path="d", **keys)
        )
    run = train(train_data_path=[{"question": f"Add {n}.", "tests": TESTS} for n in range(2)], **keys)
    assert read_lines(run / "metrics.jsonl")[0]["code/timed_out"] == 0


ATOMS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()


@given(
    st.recursive(
        ATOMS, lambda x: st.lists(x) | st.tuples(x, x) | st.sets(ATOMS) | st.dictionaries(ATOMS, x), max_leaves=8
    )
)
def test_a_plain_value_crosses_the_pipe_unchanged(value):
    crossed = Table(None).unpack(json.loads(json.dumps(Table(None).pack(value))))
    assert (crossed, type(crossed)) == (value, type(value))


@given(st.text(st.characters(exclude_characters="`")), st.text("ab \n"), st.sampled_from(["", "python", "py"]))
def test_the_last_fenced_block_is_the_code(before, code, language):
    assert code_in(f"```\nfirst\n```\n{before}\n```{language}\n{code}\n```\n{before}") == f"{code}\n"
    assert code_in(before) == before


@pytest.mark.parametrize(
    ("complaint", "cure"),
    [
        ("bwrap: Unknown option --size", "needs bubblewrap 0.7 or newer"),
        ("bwrap: setting up uid map: Permission denied", r"profile bwrap \S+/bwrap flags"),
        ("bwrap: loopback: Failed RTM_NEWADDR: Operation not permitted", "/etc/apparmor.d/bwrap"),
    ],
)
def test_a_bubblewrap_that_cannot_start_gets_its_own_cure(tmp_path, monkeypatch, complaint, cure):
    (tmp_path / "bwrap").write_text(f"#!/bin/sh\necho '{complaint}' >&2; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    with pytest.raises(SandboxError, match=cure):
        require_sandbox()
