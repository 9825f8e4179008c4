"""The validation rows end a stage, and choose its weights."""

import json
import shutil
import sys

import pytest

from conf_train import load_config
from grpokit import InputError
from grpokit.data.validation_rows import validation_slice
from grpokit.evaluation.greedy import is_looping
from grpokit.tokens.lengths import with_room_for
from grpokit.training.stages import run as run_module
from tests.tiny import ROOT, assert_same_weights, make_tokenizer, read_lines, save_model, saved_weights, write_lines

TOYS = ROOT / "tests/toy_rewards.py"


def read(run, name):
    return json.loads((run / name).read_text())


def steps_of(run):
    return len(read_lines(run / "metrics.jsonl"))


def is_untouched(run):
    return not any(value.any() for name, value in saved_weights(run).items() if "lora_B" in name)


@pytest.fixture
def scripted(monkeypatch):
    """Replace a run's validation scores, in their order. Each is an accuracy, or that and the words of working."""
    real = run_module.score_rows

    def script(*scores):
        left = [each if isinstance(each, tuple) else (each, 10) for each in scores]

        def score_rows(*args):
            found, (accuracy, working) = real(*args), left.pop(0)
            for index, result in enumerate(found["problems"]):
                result |= {"lenient_correct": index < accuracy * found["n"], "working": working}
            return found | {"lenient_accuracy": accuracy}

        monkeypatch.setattr(run_module, "score_rows", score_rows)

    return script


@pytest.mark.parametrize("more", [{}, {"max_staleness": 1}, {"num_iterations": 2}])
def test_a_run_that_ruins_the_model_ends_with_the_weights_from_before(train, colours, more, capsys):
    noise = {"reward_funcs": ["correctness_reward_func", f"{TOYS}:checksum"], "learning_rate": 1.0}
    run = train(**colours | noise | more | {"max_steps": 4, "warm_start_steps": 70})
    assert read(run, "eval_after.json")["accuracy"] == read(run, "eval_warm_start.json")["accuracy"] > 0.8
    assert "so the run went back to the weights after the warm start" in capsys.readouterr().out


def test_the_last_weights_stay_unless_they_are_clearly_worse_or_the_best_are_asked_for(train, scripted, tmp_path):
    keys = {"eval_steps": 2, "max_steps": 20, "save_total_limit": 1, "early_stopping_patience": 2}
    scripted(0, 0.2, 0.6, 0.4, 0.56)
    run = train(**keys)
    assert sorted(path.name for path in run.glob("checkpoint-*")) == ["checkpoint-4", "checkpoint-8"]
    assert [row.get("eval_lenient_accuracy") for row in read_lines(run / "metrics.jsonl")][1::2] == [
        0.2,
        0.6,
        0.4,
        0.56,
    ]
    for step, more in ((8, {}), (4, {"load_best_model_at_end": True})):
        shutil.rmtree(run / "adapter")  # as if it had been killed at the very end: no further step is taken
        train(**keys | more)
        shutil.copytree(run / f"checkpoint-{step}", tmp_path / f"{step}/adapter")
        assert_same_weights(run, tmp_path / str(step))
    assert steps_of(run) == 8


@pytest.mark.parametrize(
    ("scores", "more", "goes_back"),
    [
        ([0.8, 0.2], {}, True),
        ([(0.2, 40), (0.24, 5)], {"require_working": True}, True),
        ([(0.2, 40), (0.6, 5)], {"require_working": True}, False),
        ([(0.2, 40), (0.24, 5)], {}, False),  # a reward of one's own may be meant to shorten the replies
    ],
)
def test_the_untouched_model_is_kept_over_one_that_is_worse_or_reasons_less_for_nothing(
    train, scripted, scores, more, goes_back
):
    scripted(*scores)
    run = train(**more)
    assert (is_untouched(run), bool(read(run, "run.json")["auto"]["went_back"])) == (goes_back, goes_back)


def test_grpo_ends_when_validation_stops_gaining_but_not_while_the_reward_is_rare(train, scripted, tmp_path):
    def rare(completion_ids, trainer_state, **_):
        return [float(trainer_state.global_step == 1 and index == 0) for index in range(len(completion_ids))]

    rows = write_lines(tmp_path / "few.jsonl", read_lines(ROOT / "data/test.jsonl")[:4])
    keys = {"train_data_path": rows, "max_steps": None, "eval_steps": 5, "max_completion_length": 2}
    scripted(0, 0.5, *[0] * 4)
    assert steps_of(train(**keys)) == 25
    scripted(*[0] * 13)
    assert steps_of(train(**keys, reward_funcs=[rare], overwrite=True)) == 60


def test_a_task_that_is_solved_from_the_start_ends_with_an_adapter(train, tmp_path):
    rows = write_lines(tmp_path / "rows.jsonl", [{"question": f"Say {n}"} for n in range(30)])
    always = {"reward_funcs": [lambda completion_ids, **_: [float(len(ids) > 1) for ids in completion_ids]]}
    suppressed = {"suppress_tokens": [2, *range(100, 130)], "max_completion_length": 3}
    run = train(train_data_path=rows, max_steps=None, **always, **suppressed)
    assert read(run, "run.json")["state"] == "finished"
    assert steps_of(run) < 30
    assert is_untouched(run)


def test_validation_rows_take_their_near_copies_along_and_leave_each_label_some_rows():
    config = load_config(model_name="-", train_data_path="-")
    rows = [{"question": f"Q{n // 2}" + "." * (n % 2), "answer": "usual"} for n in range(100)]
    rows = [
        row | {"prompt": row["question"], "answer_kind": "label"}
        for row in [*rows, {"question": "R", "answer": "rare"}]
    ]
    chosen, aside = validation_slice(rows, range(len(rows)), 8, config)
    assert (sorted(aside), len(chosen)) == (list(range(84, 100)), 16)


def test_a_number_is_the_rate_of_every_step(train):
    run = train(lr_scheduler_type="constant", learning_rate=3e-4, max_steps=3)
    assert [row["learning_rate"] for row in read_lines(run / "metrics.jsonl")] == [3e-4] * 3


def test_a_rule_in_the_working_directory_comes_first_and_one_that_is_gone_is_named(
    train, tmp_path, monkeypatch, capsys
):
    (tmp_path / "auto_rules.py").write_text("def first_rate(*_):\n    return 0.00123\n\ndef steered():\n    pass\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delitem(sys.modules, "auto_rules", raising=False)
    assert read_lines(train(learning_rate="auto") / "metrics.jsonl")[0]["learning_rate"] == 0.00123
    assert "rules that no run asks for: steered" in capsys.readouterr().err
    del sys.modules["auto_rules"]


@pytest.mark.parametrize(
    ("template", "keys", "limit"),
    [("", {}, 1024), ("<think>", {}, 4096), ("<think>", {"max_completion_length": 256}, 256)],
)
def test_a_thinking_model_gets_room_to_think(tmp_path, template, keys, limit):
    model = save_model(tmp_path, max_position_embeddings=8192)
    make_tokenizer(chat_template=make_tokenizer().chat_template + template).save_pretrained(model)
    config = load_config(model_name=model, train_data_path="-", output_dir=str(tmp_path / "run"), **keys)
    config = with_room_for([{"prompt": [{"role": "user", "content": "Why?"}]}], config)
    assert (config.max_completion_length, config.max_seq_length) == (limit, 512 + limit)


def test_a_loop_is_told_from_a_long_reply():
    assert is_looping([*range(100), *[7, 8, 9, 10] * 40])
    assert not is_looping([*range(200), *range(30), *range(300, 326)])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"warm_start": True, "tools": "calculator"}, "warm_start does not work with"),
        ({"warm_start": False, "warm_start_steps": 5}, "are for a warm start"),
        ({"validation_rows": 0, "eval_steps": 5}, "need validation rows"),
        ({"recipe": "dpo", "learning_rate": "auto"}, "learning_rate"),
        ({"recipe": "sft", "warm_start": True}, "warm_start is a key of grpo"),
    ],
)
def test_what_cannot_be_honoured_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        load_config(model_name="-", train_data_path="-", **keys)
