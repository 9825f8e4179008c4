import re
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import pytest

from conf_train import load_config
from data.make_problems import DIFFICULTIES, make_problems

ROOT = Path(__file__).parents[2]
STEP = re.compile(r"(\d+) ([-+*/]) (\d+) = (\d+)")


def test_the_bundled_files_are_what_the_generator_writes(tmp_path):
    subprocess.run([sys.executable, ROOT / "data/make_problems.py", "--out", tmp_path], check=True)
    for name in ("train.jsonl", "test.jsonl"):
        assert (tmp_path / name).read_bytes() == (ROOT / "data" / name).read_bytes()


@pytest.mark.parametrize("difficulty", DIFFICULTIES)
def test_solutions_are_right_and_the_sets_share_no_calculation(difficulty):
    calculations = []
    for test in (False, True):
        problems = make_problems(800, difficulty, seed=0, test=test)
        for problem in problems:
            steps = STEP.findall(problem["answer"])
            assert len(steps) == DIFFICULTIES[difficulty][2]
            for a, symbol, b, result in steps:
                a, b = int(a), int(b)
                assert {"+": a + b, "-": a - b, "*": a * b, "/": Fraction(a, b)}[symbol] == int(result) > 0
            assert problem["answer"].endswith(f"#### {result}")
            assert {steps[0][0], steps[0][2]} <= set(re.findall(r"\d+", problem["question"]))
        calculations.append({tuple(sorted(STEP.search(problem["answer"]).groups())) for problem in problems})
    assert not calculations[0] & calculations[1]


def test_half_of_the_test_wordings_are_unseen_and_the_demos_examples_are_in_neither_set():
    train, test = make_problems(800, 1, 0, test=False), make_problems(200, 1, 0, test=True)

    def skeleton(problem):
        return " ".join(re.findall(r"\b[a-z]{1,4}\b", problem["question"]))  # leaves out names, things and numbers

    seen = set(map(skeleton, train))
    assert [skeleton(problem) not in seen for problem in test] == [problem["wording"] == "unseen" for problem in test]
    assert sum(problem["wording"] == "unseen" for problem in test) == 100
    for example in load_config(ROOT / "configs/demo.yaml").examples:
        assert not any(example.reasoning in problem["answer"] for problem in train + test)
