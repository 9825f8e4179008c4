"""Dynamic sampling, and skipping prompts that teach nothing."""

import math
from collections import Counter
from types import SimpleNamespace

import pytest

from conf_train import load_config
from grpokit import Group, Rollout
from grpokit.training.selection import PromptSelector
from tests.tiny import ROOT, assert_same_weights, read_lines, write_lines

HALF_HAVE_A_SIGNAL = [f"{ROOT}/tests/toy_rewards.py:checksum_of_sums"]


def test_dynamic_sampling_fills_the_batch_with_groups_that_have_a_signal(train):
    keys = {"dynamic_sampling": True, "dynamic_sampling_rounds": 20, "gradient_accumulation_steps": 4}
    run = train(reward_funcs=HALF_HAVE_A_SIGNAL, **keys)
    samples = read_lines(run / "samples.jsonl")
    for row in read_lines(run / "metrics.jsonl"):
        own = [sample for sample in samples if sample["step"] == row["step"]]
        assert (row["frac_reward_zero_std"], len(own)) == (0, 4 * row["groups_sampled"])
        assert row["signal_rate"] == 4 / row["groups_sampled"]
        assert len({sample["group"] for sample in own if sample["advantage"] is not None}) == 4
    assert {sample["reward"] == pytest.approx(0.1) for sample in samples if sample["advantage"] is None} == {True}


def test_dynamic_sampling_gives_up_after_its_rounds(train):
    run = train(reward_funcs=[f"{ROOT}/tests/toy_rewards.py:constant"], dynamic_sampling=True, max_steps=1)
    assert read_lines(run / "metrics.jsonl")[0]["groups_sampled"] == 2 * (1 + 3)


def test_prompts_with_no_signal_are_sampled_less_and_less(train, tmp_path):
    (tmp_path / "few.jsonl").write_text(
        "".join(f'{{"question": "Q{n}", "answer": 1, "operation": "{("add", "divide")[n % 2]}"}}\n' for n in range(4))
    )
    keys = {"train_data_path": tmp_path / "few.jsonl", "max_steps": 16, "max_completion_length": 3}
    run = train(reward_funcs=HALF_HAVE_A_SIGNAL, skip_prompts=True, skip_prompts_exploration=0.3, **keys)
    asked = Counter(sample["prompt"][-1]["content"] for sample in read_lines(run / "samples.jsonl"))
    assert 0 < asked["Q1"] + asked["Q3"] < (asked["Q0"] + asked["Q2"]) / 2
    assert sum(row["prompts_skipped"] for row in read_lines(run / "metrics.jsonl")) > 0


def selector_of(rows, **keys):
    config = load_config(model_name="-", train_data_path="-", **keys)
    order = {"seed": 0, "shuffle_dataset": True, "steps_per_generation": 1, "num_iterations": 1}
    return PromptSelector(rows, config, SimpleNamespace(generation_batch_size=8, num_generations=8, **order))


def group_of(problem, *rewards):
    return Group(problem, [Rollout([], [], "", False, rewards=[reward], reward=reward) for reward in rewards])


def odds_of_first(selector):
    drawn = Counter(selector.draw(6000))
    return drawn[0] / drawn[1]


def test_a_skipped_prompt_is_still_explored_and_a_signal_clears_its_record():
    dull = {"prompt": "dull"}
    selector = selector_of([dull, {"prompt": "other"}], skip_prompts=True, skip_prompts_exploration=0.5)
    for rewards, expected in [((0, 0), 0.5), ((1, 1), 0.25), ((0, 1), 1)]:
        selector.record(group_of(dull, *rewards), 0)
        assert odds_of_first(selector) == pytest.approx(expected, rel=0.1)


def test_an_unseen_prompt_of_a_source_that_teaches_nothing_is_rare_until_the_source_does():
    hard, fair = ({"prompt": name, "data_source": name} for name in ("hard", "fair"))
    selector = selector_of([hard, fair], prioritize_prompts=True)
    for priority, expected in [(0, 0.1), (250, 0.5), (500, 1)]:  # on any scale
        for _ in range(20):
            selector.record(group_of(fair | {"prompt": "another"}), 500)
            selector.record(group_of(hard | {"prompt": "a third"}), priority)
        assert odds_of_first(selector) == pytest.approx(expected, rel=0.15)


def test_priorities_raise_the_share_of_tokens_that_is_learnt_from_and_resume_exactly(train, tmp_path):
    rows = [{"question": f"Q{n}", "answer": 1, "operation": ("add", "divide", "subtract")[n % 3]} for n in range(90)]
    data = write_lines(tmp_path / "rows.jsonl", [row | {"data_source": row["operation"]} for row in rows])
    keys = {"train_data_path": data, "reward_funcs": HALF_HAVE_A_SIGNAL, "prioritize_prompts": True}
    keys |= {"max_completion_length": 3, "lr_scheduler_type": "constant", "gradient_accumulation_steps": 8}
    for overrides in ({"max_steps": 3}, {}, {"output_dir": tmp_path / "unbroken"}):
        run = train(**keys | {"max_steps": 8} | overrides)
    assert_same_weights(tmp_path / "run", run)
    metrics = read_lines(run / "metrics.jsonl")
    assert sum(row["tokens/learnt"] for row in metrics[4:]) > 0.5 * sum(row["tokens/sampled"] for row in metrics[4:])
    assert all(row["tokens/sampled"] == 32 * row["completions/mean_length"] for row in metrics)
    assert "tokens that were learnt from" in (run / "report.html").read_text()


@pytest.mark.parametrize(("values", "expected"), [([2, 2, None], False), ([2, 0, None], True), ([None, None], False)])
def test_a_completion_with_no_reward_is_no_signal(values, expected):
    rollouts = [
        Rollout([], [], "", False, reward=value or 0, rewards=[math.nan if value is None else value])
        for value in values
    ]
    assert Group({}, rollouts).has_signal is expected
