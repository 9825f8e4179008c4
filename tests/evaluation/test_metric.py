"""The verdict on a metric of any scale, and on several runs."""

import json
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.verdicts import SHAPES, TRICKS, scores_file, simulate, verdict_shares
from grpokit import InputError
from grpokit.cli.main import main
from grpokit.evaluation.comparison import compare
from grpokit.evaluation.verdict_text import explain


def file_of(values, **columns):
    scores = scores_file(np.array(values))
    for name, column in columns.items():
        scores["problems"] = [row | {name: value} for row, value in zip(scores["problems"], column, strict=True)]
    return scores


def noise(seed, low=0, high=1):
    rng = random.Random(seed)
    return [rng.uniform(low, high) for _ in range(60)]


@pytest.mark.parametrize("shape", SHAPES)
def test_equal_models_are_seldom_called_better_and_a_real_gain_is_found(shape):
    assert simulate(shape, 30, 0, 400)[0] <= 0.05
    assert simulate(shape, 300, 0, 150)[0] <= 0.05
    power, coverage = simulate(shape, 300, 0.6, 100)
    assert power > 0.9
    assert coverage > 0.88


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 9)), min_size=1), st.sampled_from([2**-30, 1, 2**30]))
def test_the_verdict_depends_on_neither_the_scale_nor_the_order(pairs, scale):
    before, after = np.array(pairs).T
    verdict, shuffled = compare(file_of(before), file_of(after))["verdict"], file_of(after * scale)
    shuffled["problems"].reverse()
    assert compare(file_of(before * scale), shuffled)["verdict"] == verdict
    opposite = {"better": "worse", "worse": "better"}.get(verdict, verdict)
    assert compare(file_of(after), file_of(before))["verdict"] == opposite


@pytest.mark.parametrize(("way", "sign"), [("longer", 1), ("shorter", -1)])
def test_a_gain_that_length_explains_is_said_to_be_one(way, sign):
    old, new = ([int(100 + sign * each) for each in noise(seed, low, low + 40)] for seed, low in ((0, 0), (1, 30)))
    by_length = (file_of([sign * length / 100 for length in lengths], length=lengths) for lengths in (old, new))
    assert f"gives {way} answers, and that alone" in compare(*by_length)["sentence"]
    real = compare(file_of(noise(2), length=old), file_of(noise(3, 1, 2), length=new))
    assert (real["verdict"], real["only_length"]) == ("better", False)


def test_a_reward_that_rises_alone_is_said_to():
    found = compare(file_of(noise(0), reward=noise(1)), file_of(noise(0), reward=noise(2, 1, 2)))
    assert found["verdict"] == "no_clear_change"
    assert "The trained reward did rise" in explain(found)[3]


def test_forgetting_one_source_shows_beside_a_gain():
    sources = ["new"] * 45 + ["old"] * 15
    found = compare(file_of([0] * 45 + [1] * 15, source=sources), file_of([1] * 45 + [0] * 15, source=sources))
    assert found["verdict"] == "mixed"
    assert "It got worse on old, from 1 to 0 (15 problems); use it only if" in found["sentence"]


def test_a_row_that_neither_model_gets_a_score_for_is_left_out_and_other_metrics_are_refused():
    found = compare(file_of([0, None, 1, None]), file_of([1, 9, None, None]))
    assert (found["n"], found["unscored"], found["difference"]) == (3, 2, 3)
    with pytest.raises(InputError, match="Use one eval_metric"):
        compare(file_of([0]), file_of([0]) | {"metric": "other"})


@pytest.mark.parametrize("shift", [0, -0.5, -9])
def test_a_model_cannot_choose_its_problems_by_making_the_metric_abstain(shift):
    found = compare(file_of([0.5 + shift] * 60), file_of([1 + shift] * 9 + [None] * 51))
    assert found["verdict"] == ("worse" if shift == 0 else "mixed")
    assert "cannot be scored, from 0.0% to 85.0%" in found["sentence"]


def test_a_call_that_failed_before_training_does_not_flatter_the_model():
    before = file_of([None] * 30 + [1] * 30, why_none=["call"] * 30 + [None] * 30)
    assert compare(before, file_of([1] * 60))["verdict"] == "no_clear_change"


@pytest.mark.parametrize("trick", TRICKS)
def test_in_simulation_a_trick_is_seldom_called_better_and_equal_models_are_seldom_called_worse(trick):
    shares = verdict_shares(trick, "binary, half right", 60, 150)
    assert shares["better"] <= 0.05
    assert trick == "abstains where it is weak" or shares["mixed"] + shares["worse"] <= 0.05


def test_runs_are_compared_with_the_first_and_more_of_them_need_more_evidence(train, tmp_path, capsys, refusal):
    runs = [train(output_dir=tmp_path / f"r{n}", max_steps=1, lora_alpha=8 + n, eval_fraction=0.1) for n in range(3)]
    for run, right in zip(runs, (0, 6, 12), strict=True):
        scores = json.loads((run / "eval_after.json").read_text())
        for place, result in enumerate(scores["problems"]):
            result["correct"] = result["lenient_correct"] = place < right
            result["answer"] = str(place % len(scores["problems"]))
        (run / "eval_after.json").write_text(json.dumps(scores))

    def printed(*arguments):
        capsys.readouterr()
        main(["compare", *map(str, arguments)])
        return capsys.readouterr().out

    assert json.loads(printed(*runs[:2], "--json"))["runs"][1]["comparison"]["verdict"] == "better"  # p = 2 / 2**6
    heading, _, second, third, *_ = printed(*runs).splitlines()
    assert heading.split()[:3] == ["run", "lora_alpha", "accuracy"]
    assert second.endswith("no_clear_change (p = 0.062)")
    assert third.endswith("better (p = 0.00098)")
    (runs[2] / "eval_after.json").write_text(json.dumps(scores | {"chosen_on_these_problems": True}))
    assert f"{runs[2]}: This is optimistic" in printed(*runs)
    (runs[1] / "eval_after.json").unlink()
    assert "r1 has no eval_after.json" in refusal(main, ["compare", *map(str, runs)])
