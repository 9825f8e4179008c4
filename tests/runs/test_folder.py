import json
import os
import shutil

import pytest

from grpokit.console import printable
from grpokit.training.stages import run as run_module
from tests.tiny import ROOT, assert_same_weights, read_lines

TOYS = ROOT / "tests/toy_rewards.py"


@pytest.fixture
def flaky(tmp_path):
    """The keys of a run whose reward fails at step 3 while a file exists, and that file."""
    flag = tmp_path / "flag"
    flag.touch()
    keys = {"reward_funcs": [f"{TOYS}:fails_at_step"], "reward_options": {"fails_at_step": {"flag": str(flag)}}}
    return keys | {"max_steps": 4}, flag


@pytest.mark.parametrize("beta", [0, 0.1])
def test_a_failing_reward_saves_the_run_and_the_same_command_continues_it(train, refusal, flaky, tmp_path, beta):
    keys, flag = flaky
    message = refusal(train, **keys, beta=beta)
    assert "The reward fails_at_step raised KeyError: “'boom'”" in message
    assert "toy_rewards.py, line" in message
    assert "saved at step 2" in message
    assert json.loads((tmp_path / "run/run.json").read_text())["state"] == "failed"
    assert (tmp_path / "run/report.html").is_file()

    assert "a different run: learning_rate was 0.01, and is now 0.5" in refusal(
        train, **keys, beta=beta, learning_rate=0.5
    )
    flag.unlink()
    resumed = train(**keys, beta=beta)
    assert [row["step"] for row in read_lines(resumed / "metrics.jsonl")] == [1, 2, 3, 4]
    assert_same_weights(resumed, train(**keys, beta=beta, output_dir=tmp_path / "unbroken"))


@pytest.mark.parametrize("name", ["optimizer.pt", "adapter_model.safetensors", "checkpoint.json"])
def test_a_truncated_checkpoint_gives_way_to_the_one_before(train, refusal, flaky, tmp_path, capsys, name):
    keys, flag = flaky
    refusal(train, **keys, save_steps=1)
    os.truncate(tmp_path / "run/checkpoint-2" / name, 100)
    flag.unlink()
    run = train(**keys)
    errors = capsys.readouterr().err
    assert f"checkpoint-2 is damaged ({name}" in errors
    assert "from step 1" in errors
    assert [row["step"] for row in read_lines(run / "metrics.jsonl")] == [1, 2, 3, 4]
    assert len(read_lines(run / "samples.jsonl")) == 4 * 8
    assert not (run / "checkpoint-3").exists()  # save_steps may change
    assert_same_weights(run, train(**keys, output_dir=tmp_path / "unbroken"))


def test_changed_data_and_changed_reward_code_are_explained(train, refusal, tmp_path, capsys):
    data, reward = tmp_path / "data.jsonl", tmp_path / "mine.py"
    data.write_text(rows := (ROOT / "data/test.jsonl").read_text())
    reward.write_text(code := "def f(completion_ids):\n    return [ids[0] for ids in completion_ids]\n")
    keys = {"train_data_path": data, "reward_funcs": [f"{reward}:f"]}
    train(**keys, max_steps=1)
    data.write_text(rows.replace("How", "Say how", 1))
    assert "the problems in its data files have changed" in refusal(train, **keys)
    data.write_text(rows)
    reward.write_text(f"# A comment changes nothing.\n{code}")
    train(**keys)
    reward.write_text(code.replace("[0]", "[-1]"))
    assert "The code of f has changed" in refusal(train, **keys, max_steps=3)
    train(**keys, max_steps=3, accept_changed_rewards=True)
    assert "goes on with the new code" in capsys.readouterr().err


def test_raising_max_steps_extends_a_finished_run(train, refusal, tmp_path):
    constant = {"lr_scheduler_type": "constant", "eval_fraction": 0.02}
    train(**constant)
    assert "finished run" in refusal(train, **constant, max_steps=1)
    assert_same_weights(train(**constant, max_steps=4), train(**constant, max_steps=4, output_dir=tmp_path / "whole"))

    linear = {"lr_scheduler_type": "linear", "output_dir": tmp_path / "linear"}
    train(**linear)
    rates = [row["learning_rate"] for row in read_lines(train(**linear, max_steps=4) / "metrics.jsonl")]
    assert rates == pytest.approx([0.01, 0.005, 0.005, 0.0025])


def test_a_run_stopped_in_its_last_evaluation_takes_no_further_step(train, tmp_path, monkeypatch):
    real = run_module.score_rows

    def interrupt_after_training(*arguments):
        if (tmp_path / "run/eval_before.json").exists():
            raise KeyboardInterrupt
        return real(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(run_module, "score_rows", interrupt_after_training)
        with pytest.raises(SystemExit):
            train(eval_fraction=0.02)
    assert_same_weights(train(eval_fraction=0.02), train(eval_fraction=0.02, output_dir=tmp_path / "unbroken"))


def test_nothing_is_replaced_without_overwrite(train, refusal, tmp_path):
    run = train(max_steps=3)
    (run / "notes.txt").write_text("mine")
    assert "holds a finished run. Pass --overwrite" in refusal(train, max_steps=3)
    assert "already holds an adapter" in refusal(train, output_dir=tmp_path / "other", save_path=run / "adapter")
    assert "would delete init_adapter" in refusal(train, overwrite=True, init_adapter=str(run))
    assert "would delete init_adapter" in refusal(train, overwrite=True, init_adapter=str(run / "adapter/inner"))
    train(overwrite=True)
    assert len(read_lines(run / "metrics.jsonl")) == 2
    assert not (run / "checkpoint-3").exists()
    assert (run / "notes.txt").read_text() == "mine"

    (tmp_path / "project").mkdir()
    (tmp_path / "project/config.yaml").write_text("mine")
    assert "already holds config.yaml" in refusal(train, output_dir=tmp_path / "project")


def test_text_stays_text_in_the_report_and_the_terminal(train, tmp_path):
    page = (train(output_dir=tmp_path / "<script>") / "report.html").read_text()
    assert "&lt;script&gt;" in page
    assert page.count("<script") == 1  # its own
    assert "<polyline" in page
    assert printable("é\n\x1b[2J\r\x9b") == "é\n\\x1b[2J\\r\\x9b"


def test_a_run_that_finished_but_could_not_save_is_saved_by_the_same_command(train, tmp_path):
    shutil.rmtree(train() / "adapter")
    assert_same_weights(train(), train(output_dir=tmp_path / "unbroken"))


def test_a_reference_that_follows_the_policy_is_in_the_checkpoint(train, tmp_path):
    (flag := tmp_path / "flag").touch()
    keys = {"full_finetuning": True, "beta": 0.5, "max_steps": 4, "learning_rate": 1e-3}
    keys |= {"trl_options": {"sync_ref_model": True, "ref_model_sync_steps": 1}}
    keys |= {"reward_funcs": [f"{ROOT}/tests/toy_rewards.py:fails_at_step"]}
    keys |= {"reward_options": {"fails_at_step": {"flag": str(flag)}}}
    with pytest.raises(SystemExit):
        train(**keys)
    flag.unlink()
    assert_same_weights(train(**keys), train(**keys, output_dir=tmp_path / "whole"))
