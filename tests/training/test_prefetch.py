"""max_staleness: 1."""

import threading

import pytest
import torch

import train_grpo
from conf_train import load_config
from tests.tiny import ROOT, assert_same_weights, read_lines
from tests.toy_rewards import checksum

TOYS = ROOT / "tests/toy_rewards.py"


def run_recipe(recipe):
    recipe.make_trainer(*recipe.load_model(), recipe.load_data(recipe.config.train_data_path)).train()


def test_a_batch_is_scored_during_the_update_before_its_own_and_no_spare_one_is(keys):
    updating, calls = threading.Event(), []

    def reward(completion_ids, trainer_state):
        calls.append(trainer_state.global_step)
        assert len(calls) == 1 or updating.wait(30)  # it would wait in vain if the update waited for it
        return checksum(completion_ids)

    class Recipe(train_grpo.ModelTrainer):
        def loss(self, logprobs, rows):
            updating.set()
            return super().loss(logprobs, rows)

    run_recipe(Recipe(load_config(**keys(reward_funcs=[reward], max_staleness=1, max_steps=3, warm_start=False))))
    assert calls == [0, 0, 1]


def test_the_ratio_is_to_the_policy_that_sampled_which_is_one_update_old(keys):
    """Without an update between, the second batch has the probabilities of the first policy."""

    def second_step(name, rate):
        seen = []

        class Recipe(train_grpo.ModelTrainer):
            def loss(self, logprobs, rows):
                if logprobs.grad_fn:
                    seen.append((logprobs.detach(), rows))
                return super().loss(logprobs, rows)

        config = keys(max_staleness=1, learning_rate=rate, lr_scheduler_type="constant")
        run_recipe(Recipe(load_config(**config | {"output_dir": config["output_dir"] + name})))
        return seen[-1]

    (now, rows), (first_policy, same_rows) = second_step("moved", 1e-2), second_step("still", 1e-20)
    assert rows.completion_ids.equal(same_rows.completion_ids)
    torch.testing.assert_close(rows.old_logprobs * rows.mask, first_policy, atol=1e-4, rtol=0)
    assert rows.sampler_logprobs.equal(rows.old_logprobs)  # so the correction is made once
    assert (now - first_policy).abs().max() > 0.05


@pytest.mark.parametrize(
    "more",
    [
        {"skip_prompts": True, "dynamic_sampling": True, "reward_funcs": [f"{TOYS}:checksum_of_sums"]},
        {"num_iterations": 2, "beta": 0.1, "rollout_engine": "hf", "eval_fraction": 0.02, "eval_steps": 2},
        {"environment": "GuessingGame", "max_turns": 2, "train_data_path": str(ROOT / "data/guessing.jsonl")},
    ],
)
def test_it_resumes_bit_for_bit(train, tmp_path, more):
    keys = {"max_staleness": 1, "lr_scheduler_type": "constant", "max_steps": 5} | more
    for overrides in ({"max_steps": 3}, {}, {"output_dir": tmp_path / "unbroken"}):
        run = train(**keys | overrides)
    assert_same_weights(tmp_path / "run", run)
    assert read_lines(tmp_path / "run/samples.jsonl") == read_lines(run / "samples.jsonl")


def test_a_reward_that_fails_in_the_background_saves_the_run(train, tmp_path, capsys):
    (flag := tmp_path / "flag").touch()
    keys = {"reward_funcs": [f"{TOYS}:fails_at_step"], "reward_options": {"fails_at_step": {"flag": str(flag)}}}
    keys |= {"max_staleness": 1, "max_steps": 5}
    with pytest.raises(SystemExit):
        train(**keys)
    assert "saved at step 3" in capsys.readouterr().err
    flag.unlink()
    assert_same_weights(train(**keys), train(**keys, output_dir=tmp_path / "unbroken"))


def test_a_reward_that_hangs_is_left_behind(train, tmp_path, capsys):
    keys = {"reward_funcs": [f"{TOYS}:stalls"], "reward_options": {"stalls": {"flag": str(tmp_path / "flag")}}}
    with pytest.raises(SystemExit):
        train(**keys, max_staleness=1, max_steps=4, reward_timeout=0.5)
    assert "raise reward_timeout" in capsys.readouterr().err
