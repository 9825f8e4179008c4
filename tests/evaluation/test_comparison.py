import json
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom, binomtest

from grpokit.cli.main import main
from grpokit.evaluation.comparison import compare
from grpokit.evaluation.estimates import difference_interval, exact_p_value, pass_at, share_interval
from grpokit.evaluation.verdict_text import explain

KINDS = {  # correct, correct with tags ignored, formatted
    "right": (True, True, True),
    "wrong": (False, False, True),
    "right, untagged": (False, True, False),
    "wrong, untagged": (False, False, False),
}


def files(changes):
    """Two evaluations, from the number of problems that go from one kind of completion to another."""
    pairs = [pair for pair, count in changes.items() for _ in range(count)]
    keys = ("correct", "lenient_correct", "formatted")
    return [
        {
            "format_version": 2,
            "measure": "accuracy",
            "problems": [
                {"question": f"Q{n}", "answer": str(n), **dict(zip(keys, KINDS[kind], strict=True))}
                for n, kind in enumerate(kinds)
            ],
        }
        for kinds in zip(*pairs, strict=True)
    ]


@pytest.mark.parametrize(
    ("verdict", "changes"),
    [
        ("better", {("wrong", "right"): 30, ("right", "wrong"): 5}),
        ("better", {("wrong, untagged", "right"): 20, ("right, untagged", "right"): 60}),
        ("worse", {("wrong", "right"): 5, ("right", "wrong"): 30}),
        ("worse", {("right, untagged", "right"): 20, ("right, untagged", "wrong"): 20}),
        ("format_only", {("right, untagged", "right"): 40, ("wrong", "right"): 3, ("right", "wrong"): 2}),
        ("format_only", {("wrong, untagged", "wrong"): 23, ("wrong", "right"): 2}),
        ("no_clear_change", {("wrong", "right"): 12, ("right", "wrong"): 8}),
        ("no_clear_change", {("wrong", "right"): 5}),
        ("better", {("wrong, untagged", "right, untagged"): 40}),
        ("mixed", {("wrong", "right, untagged"): 30, ("right", "right, untagged"): 20}),
        ("no_clear_change", {}),
    ],
)
def test_each_verdict(verdict, changes):
    assert compare(*files(changes | {("right", "right"): 50, ("wrong", "wrong"): 50}))["verdict"] == verdict


@pytest.fixture
def paths(tmp_path):
    changes = {("wrong", "right"): 20, ("right, untagged", "right"): 7, ("right", "wrong"): 3, ("wrong", "wrong"): 70}
    before, after = files(changes)
    after["problems"].reverse()
    (tmp_path / "before.json").write_text(json.dumps(before), encoding="utf-16")
    (tmp_path / "after.json").write_text(json.dumps(after | {"chosen_on_these_problems": True}))
    return [str(tmp_path / "before.json"), str(tmp_path / "after.json")]


def test_the_command_pairs_by_problem_and_splits_the_gain(paths, capsys):
    main(["compare", *paths, "--json"])
    result = json.loads(capsys.readouterr().out)
    assert [result[key] for key in ("verdict", "newly_right", "newly_formatted", "newly_wrong")] == ["better", 20, 7, 3]
    assert result["accuracy"]["p_value"] == pytest.approx(binomtest(27, 30).pvalue)
    main(["compare", *paths])
    first, *lines = capsys.readouterr().out.splitlines()
    assert first.startswith("Better: the model now gets 27.0% of 100 held-out problems right, against 10.0% before")
    assert "This is optimistic" in lines[-1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (json.dumps(files({("right", "right"): 99})[0]), "different problems (100 and 99, of which 99 are in both"),
        ('{"format_version": 1, "problems": []}', "not an evaluation file (problems:"),
        ('{"format_version": 3}', "newer grpokit"),
        ("[1]", "not an evaluation file"),
        ("[" * 100_000, "not JSON"),
    ],
    ids=range(5),
)
def test_other_files_are_refused(paths, refusal, tmp_path, content, message):
    (tmp_path / "after.json").write_text(content)
    assert message in refusal(main, ["compare", *paths])


def test_pass_at_k_is_the_share_of_subsets_with_a_right_sample():
    for k in range(1, 8):
        subsets = list(combinations([True] * 2 + [False] * 5, k))
        assert pass_at(k, 2, 7) == pytest.approx(sum(map(any, subsets)) / len(subsets))


@given(st.integers(0, 60), st.integers(0, 60), st.integers(0, 500))
def test_the_interval_of_a_difference_holds_it_and_agrees_with_the_test(gained, lost, unchanged):
    n = max(1, gained + lost + unchanged)
    low, high = difference_interval(gained, lost, n)
    assert -1 <= low <= (gained - lost) / n <= high <= 1
    assert exact_p_value(gained, lost) >= 0.05 or not low <= 0 <= high


ACCURACIES = [0.1, 0.2, 0.35, 0.5, 0.75, 0.9]


@pytest.mark.parametrize("n", [200, 500, 1319])
def test_the_interval_of_a_score_covers_the_truth(n):
    """Exactly, over every count that can come up."""
    ends = np.array([share_interval([1.0] * right + [0.0] * (n - right)) for right in range(n + 1)])
    assert ends[n // 3] == pytest.approx(binomtest(n // 3, n).proportion_ci(method="wilson"))
    for truth in np.linspace(0.1, 0.9, 161):
        assert 0.93 <= binom.pmf(range(n + 1), n, truth) @ ((ends[:, 0] <= truth) & (truth <= ends[:, 1])) <= 0.97


@pytest.mark.parametrize("n", [200, 1319])
@pytest.mark.parametrize("shared", [0, 0.6])
def test_in_simulation_equal_models_are_seldom_called_better_and_differences_are_covered(n, shared):
    """The two models give the same result on a `shared` share of the problems, and independent ones on the rest."""
    rng = np.random.default_rng(0)
    for old in ACCURACIES:
        for new in (old, old + 0.08):
            gain, loss = (1 - shared) * (1 - old) * new, (1 - shared) * old * (1 - new)
            outcomes, counts = np.unique(rng.multinomial(n, [gain, loss, 0], 3000)[:, :2], axis=0, return_counts=True)
            covered = [
                low <= gain - loss <= high for low, high in (difference_interval(*o, n) for o in outcomes.tolist())
            ]
            assert 0.93 <= counts @ covered / 3000 <= 0.97
            if new == old:  # `better` needs a significant rise
                assert counts @ [g > lost and exact_p_value(g, lost) < 0.05 for g, lost in outcomes] / 3000 <= 0.05


def test_in_simulation_the_interval_of_pass_at_k_covers_the_truth():
    rng = np.random.default_rng(0)
    truth = 1 - 3 / 7  # each problem's chance is Beta(1, 3), so all of four samples fail with probability 3 / 7
    table = np.array([pass_at(4, right, 8) for right in range(9)])
    ends = [share_interval(table[rng.binomial(8, rng.beta(1, 3, 200))].tolist()) for _ in range(2000)]
    assert 0.93 <= np.mean([low <= truth <= high for low, high in ends]) <= 0.97


def test_copies_of_a_problem_count_once():
    before, after = files({("wrong", "right"): 60})
    for scores in (before, after):
        for place, result in enumerate(scores["problems"]):
            result["question"] = ("One?", "one? ", "Two?")[place % 3]
            result["answer"] = result["question"].strip().lower()
    found = compare(before, after)
    assert (found["lenient_accuracy"]["verdict"], found["n"]) == ("no_clear_change", 2)


@pytest.mark.parametrize(
    ("fall", "verdict", "words"),
    [
        ({("right", "wrong"): 12}, "mixed", "It got worse where topic is rare, from 100.0% to 0.0% (12 problems);"),
        ({("right, untagged", "wrong"): 12}, "mixed", "topic is rare, from 100.0% to 0.0%"),
        ({("right", "wrong"): 3, ("right", "right"): 9}, "better", "The largest fall is where topic is rare, from 100"),
    ],
)
def test_a_fall_in_one_value_of_a_column_is_named(fall, verdict, words):
    before, after = files(fall | {("wrong", "right"): 48})
    for scores in (before, after):
        for place, result in enumerate(scores["problems"]):
            result["columns"] = {"topic": "rare" if place < 12 else "usual", "id": place, "parity": place % 2}
    found = compare(before, after)
    assert found["verdict"] == verdict
    assert words in " ".join([found["sentence"], *explain(found)])
