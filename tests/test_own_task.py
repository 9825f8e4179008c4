"""Whole runs on rows with no gold answer, as a program or a notebook starts them."""

import json
import math
import sys
from pathlib import Path

import datasets
import pytest
import yaml

from conf_train import load_config
from grpokit import GroupTrainer
from grpokit.cli.main import main
from grpokit.data.prompts import preamble
from tests import toy_rewards
from tests.tiny import ROOT, TRUST, read_lines, saved_weights, write_lines
from train_grpo import ModelTrainer

TOYS = ROOT / "tests/toy_rewards.py"


def rows(start, stop):
    return [{"question": f"Say {n} things.", "spec": {"count": n} if n % 2 else [n]} for n in range(start, stop)]


def stored(run, name):
    return json.loads((run / name).read_text())


def test_a_run_in_memory_learns_its_metric_and_every_command_speaks_of_it(train, capsys):
    def above(threshold):
        def high(completion_ids, spec):
            assert {type(each) for each in spec} <= {dict, list}
            return [sum(token >= threshold for token in ids) / len(ids) for ids in completion_ids]

        return high

    run = train(
        train_data_path=datasets.Dataset.from_list([row | {"spec": [1]} for row in rows(0, 20)]),
        eval_data_path=rows(20, 60),
        reward_funcs=[above(256), lambda completions: [0.0] * len(completions)],
        eval_metric=above(256),
        max_completion_length=4,
        num_generations=8,
        per_device_train_batch_size=16,
        max_steps=12,
        eval_steps=6,
    )
    before, after = stored(run, "eval_before.json"), stored(run, "eval_after.json")
    assert (after["metric"], stored(run, "run.json")["verdict"]) == ("high", "better")
    assert after["score"] == pytest.approx(sum(row["value"] for row in after["problems"]) / 40)
    assert read_lines(run / "metrics.jsonl")[-1]["eval_score"] == after["score"]
    sentence = f"Better: on 40 held-out problems, high went from {before['score']:.3g} to {after['score']:.3g}."
    assert sentence in capsys.readouterr().out
    assert sentence in (run / "report.html").read_text()
    main(["compare", str(run / "eval_before.json"), str(run / "eval_after.json")])
    assert sentence in capsys.readouterr().out


def test_sources_are_scored_apart_and_a_reward_may_leave_one_alone(keys, tmp_path, capsys):
    sums = write_lines(tmp_path / "sums.jsonl", [{"question": f"{n} + 1?", "answer": n + 1} for n in range(12)])
    free = write_lines(tmp_path / "free.jsonl", rows(0, 12))
    (tmp_path / "mine.py").write_text(
        "def brief(completions, data_source): return [3.0 if name == 'free' else None for name in data_source]"
    )
    config = keys(
        train_data_path=[sums, {"path": free, "weight": 2}],
        eval_fraction=0.4,
        reward_funcs=["correctness_reward_func", f"{tmp_path}/mine.py:brief"],
    )
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(config))
    main(["train", "--config", str(tmp_path / "c.yaml")])
    run = Path(config["output_dir"])
    main(
        [
            "eval",
            "--config",
            str(run / "config.yaml"),
            "--adapter",
            str(run),
            "--out",
            str(tmp_path / "again.json"),
            TRUST,
        ]
    )
    for scores in (stored(run, "eval_after.json"), stored(tmp_path, "again.json")):
        assert scores["metric"] == "total reward"
        assert {name: part["score"] for name, part in scores["by_source"].items()} == {"free": 3, "sums": 0}
    assert "Source free: from 3 to 3" in capsys.readouterr().out
    for sample in read_lines(run / "samples.jsonl"):
        assert list(sample["rewards"].values()) == ([None, 3] if sample["source"] == "free" else [0, None])


@pytest.mark.parametrize("command", ["check", "train"])
@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"reward_funcs": [f"{TOYS}:checksum_of_sums"]}, "checksum_of_sums needs operation, and the training data"),
        ({"eval_metric": f"{TOYS}:checksum_of_sums"}, "checksum_of_sums needs operation, and the held-out data"),
        ({"reward_funcs": ["correctness_reward_func"]}, "correctness_reward_func needs answer"),
    ],
)
def test_a_missing_column_is_named_before_any_weights_load(keys, refusal, tmp_path, command, more, message):
    config = keys(train_data_path=write_lines(tmp_path / "rows.jsonl", rows(0, 20)), eval_fraction=0.2, **more)
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(config))
    assert message in refusal(main, [command, "--config", str(tmp_path / "c.yaml")])


def test_one_model_trains_twice_in_one_process(keys, tmp_path):
    configs = [load_config(**keys(beta=0.1, output_dir=tmp_path / name)) for name in ("first", "second")]
    model, tokenizer = ModelTrainer(configs[0]).load_model()
    for config in configs:
        recipe = ModelTrainer(config)
        recipe.save_model(recipe.train(model, tokenizer, rows(0, 8)), tokenizer, None)
    first, second = saved_weights(tmp_path / "first"), saved_weights(tmp_path / "second")
    assert not any(first[name].equal(second[name]) for name in first)
    assert read_lines(tmp_path / "second/metrics.jsonl")[0]["kl"] == pytest.approx(0, abs=1e-6)


def test_a_reward_that_exits_is_a_fault_like_any_other(train, refusal, tmp_path):
    def exits(completion_ids, trainer_state):
        return sys.exit(0) if trainer_state.global_step == 1 else toy_rewards.checksum(completion_ids)

    assert "The reward exits raised SystemExit" in refusal(train, reward_funcs=[exits])
    assert stored(tmp_path / "run", "run.json")["state"] == "failed"
    assert (tmp_path / "run/checkpoint-1").is_dir()


def test_after_a_nan_the_run_goes_on_with_a_lower_rate(train, refusal, monkeypatch, capsys):
    real, keys = GroupTrainer.mean_loss, {"max_steps": 4, "save_steps": 1, "lr_scheduler_type": "constant"}
    with monkeypatch.context() as patch:
        patch.setattr(
            GroupTrainer, "mean_loss", lambda own, *more: real(own, *more) * (1, 1, math.nan)[own.state.global_step]
        )
        with pytest.raises(SystemExit):
            train(**keys)
    assert "a lower --learning_rate continues" in capsys.readouterr().err
    assert "learning_rate was 0.01" in refusal(train, **keys, learning_rate=0.02)
    run = train(**keys, learning_rate=0.002)
    assert [row["learning_rate"] for row in read_lines(run / "metrics.jsonl")] == [0.01, 0.01, 0.002, 0.002]
    assert stored(run, "run.json")["changes"] == [{"step": 2, "key": "learning_rate", "from": 0.01, "to": 0.002}]
    assert "learning_rate was 0.002" in refusal(train, **keys | {"max_steps": 5}, learning_rate=0.001)


@pytest.mark.parametrize(
    ("asked", "advice"),
    [("Ticket", "probably question_column: Ticket and answer_column: Category"), ("Text", "answer_column: Category")],
)
def test_an_error_suggests_the_likely_columns(train, refusal, tmp_path, asked, advice):
    lines = [
        f"{n},2024-01-0{n},high,My parcel {n} has not arrived yet,{('Billing', 'Shipping')[n % 2]}" for n in range(9)
    ]
    (path := tmp_path / "tickets.csv").write_text("\n".join([f"Ticket ID,Date,Priority,{asked},Category", *lines]))
    assert advice in refusal(train, train_data_path=str(path), reward_funcs="correctness_reward_func")


def test_an_example_needs_no_reasoning(keys):
    config = load_config(**keys(examples=[{"question": "Lost parcel", "answer": "Shipping"}]))
    assert config.answer_format.answers(preamble(config)[-1]["content"]) == ["Shipping"]


def test_no_name_of_a_column_upsets_a_run(train, tmp_path):
    """The library's own rows use these names too."""
    names = "context earlier chosen rejected completion text value weight source id length columns variant tools"
    rows = [{"question": f"What is {n}?", "answer": str(n)} | dict.fromkeys(names.split(), f"x{n}") for n in range(12)]
    keys = {"train_data_path": write_lines(tmp_path / "rows.jsonl", rows), "question_column": "question"}
    assert (train(**keys, eval_fraction=0.3, max_steps=1) / "eval_after.json").is_file()
