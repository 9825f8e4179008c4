"""`grpokit eval`, and scores during training."""

import json
import os
import re

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from conf_train import load_config
from grpokit import AnswerFormat
from grpokit.cli.main import main
from grpokit.evaluation.accuracy import majority_is_correct, summarise_answers
from grpokit.evaluation.problem_results import column_text, described
from tests import processes
from tests.tiny import ROOT, assert_same_weights, read_lines


def results(right, **more):
    same = {"formatted": True, "cut_off": False, "length": 9, "columns": {}}
    return [same | {"correct": value, "lenient_correct": value} | more for value in right]


def test_the_vote_counts_values_not_spellings():
    def vote(*answers):
        return majority_is_correct(
            ["no tags in this one", *(f"<answer>{a}</answer>" for a in answers)], "1200", AnswerFormat()
        )

    assert vote("7", "7", "1200", "1,200", "$1200.00")
    assert not vote("7", "1200")
    assert not vote()
    assert majority_is_correct(["7", "1200", "1,200"], "1200", AnswerFormat())


def test_a_summary_against_values_worked_by_hand():
    easy = results([True, True, False], samples_correct=3, majority_correct=True, columns={"level": 1})
    hard = results([False], samples_correct=1, majority_correct=False, columns={"level": 2})
    scores = summarise_answers(easy + hard, samples=3)
    measures = [scores[name] for name in ("accuracy", "pass@1", "pass@2", "pass@3", "majority_accuracy")]
    assert measures == pytest.approx([1 / 2, 10 / 12, 11 / 12, 1, 3 / 4])
    assert {value: part["accuracy"] for value, part in scores["by_column"]["level"].items()} == {"1": 2 / 3, "2": 0}


def test_the_command_gives_the_runs_own_scores(train, tmp_path, capsys, refusal):
    run = train(eval_fraction=0.1, eval_samples=3)
    command = ["eval", "--config", str(run / "config.yaml"), "--out", str(out := tmp_path / "new/scores.json")]
    main(command)
    assert "exists. Pass --overwrite" in refusal(main, command)
    command.append("--overwrite")
    for when, flags in (("before", []), ("after", ["--adapter", str(run)])):
        capsys.readouterr()
        main([*command, *flags])
        assert json.loads(out.read_text()) == json.loads((run / f"eval_{when}.json").read_text())
    printed = capsys.readouterr().out
    assert all(label in printed for label in (" problems", "pass@3", "majority vote", "operation = add", "% to "))

    main([*command, "--limit", "5", "--eval_columns", "answer", "--eval_samples", "0"])
    assert (json.loads(out.read_text())["n"], list(json.loads(out.read_text())["by_column"])) == (5, ["answer"])
    assert "Did you mean operation?" in refusal(main, [*command, "--eval_columns", "operaton"])
    assert "--adapter: nowhere holds no" in refusal(main, [*command, "--adapter", "nowhere"])
    assert "no held-out problems" in refusal(main, [*command, "--eval_fraction", "0"])
    (tmp_path / "mine.html").write_text("<p>Mine.")
    assert "is not a report" in refusal(main, ["report", str(run), "--out", str(tmp_path / "mine.html")])


def test_scores_during_training_do_not_change_what_is_learnt(train, tmp_path):
    plain = train(eval_fraction=0.02, max_steps=3, output_dir=tmp_path / "plain")
    assert_same_weights(plain, train(eval_fraction=0.02, max_steps=3, eval_steps=1, eval_samples=2))


def test_stop_on_alarm(train, capsys):
    run = train(reward_funcs=[f"{ROOT}/tests/toy_rewards.py:constant"], max_steps=9, stop_on_alarm=True)
    assert len(read_lines(run / "metrics.jsonl")) == 3
    assert "Stopping early: stop_on_alarm" in capsys.readouterr().err


def test_a_run_that_cannot_learn_stops_and_may_be_told_to_go_on(train, keys, capsys):
    constant = {"reward_funcs": [f"{ROOT}/tests/toy_rewards.py:constant"], "max_steps": 12, "max_completion_length": 2}
    with pytest.raises(SystemExit) as stop:
        train(**constant)
    assert stop.value.code == 1
    assert re.search(
        r"learnt nothing in 10 steps.*ignore_checks: \[no_signal\].*saved at step 10", capsys.readouterr().err
    )
    run = train(**constant, ignore_checks="no_signal,wrong_answers")
    assert [row["step"] for row in read_lines(run / "metrics.jsonl")] == list(range(1, 13))


def train_with_trackers(keys, folder):
    import wandb

    os.environ.update(WANDB_MODE="offline", WANDB_DIR=folder, WANDB_ERROR_REPORTING="false", WANDB_CONSOLE="off")
    processes.train(keys)
    print("summary:", dict(wandb.run.summary)["train/reward"])
    wandb.finish()


def test_tensorboard_and_weights_and_biases_get_the_metrics(keys, tmp_path):
    config = keys(report_to=["tensorboard", "wandb"], eval_fraction=0.02, eval_steps=2)
    output = processes.finished(train_with_trackers, config, str(tmp_path), log=tmp_path / "log")
    rewards = [row["reward"] for row in read_lines(tmp_path / "run/metrics.jsonl")]
    events = EventAccumulator(str(next((tmp_path / "run").rglob("events.out.*")))).Reload()
    assert [event.value for event in events.Scalars("train/reward")] == pytest.approx(rewards)
    assert [event.step for event in events.Scalars("eval/accuracy")] == [2]
    assert f"summary: {rewards[-1]}" in output
    assert b"train/signal_rate" in next(tmp_path.glob("wandb/offline-run-*/*.wandb")).read_bytes()


def test_long_values_of_a_column_are_not_taken_for_one_missing_value():
    rows = [{"question": f"Q{n}", "prompt": f"Q{n}", "notes": str(n) * 300 if n else None} for n in range(3)]
    results = described(rows, load_config(model_name="m", train_data_path="d"))
    assert [column_text(result, "notes") for result in results] == ["null", "1" * 200, "2" * 200]
