"""Training refuses what `grpokit check` refuses, and no sound run."""

import json
import re

import pytest
import torch

import train_grpo
from conf_train import load_config
from grpokit import completion_text, is_correct
from grpokit.cli.main import main
from tests.tiny import ROOT, read_lines, write_lines
from train_grpo import ModelTrainer

DATA = str(ROOT / "data/test.jsonl")


def pays_for_wrong(completions, answer):
    return [float(not is_correct(completion_text(c), gold)) for c, gold in zip(completions, answer, strict=True)]


def test_a_leak_and_a_reward_for_wrong_answers_are_refused_before_any_weights_load(keys, refusal, monkeypatch):
    monkeypatch.setattr(ModelTrainer, "load_model", None)
    config = keys(eval_data_path=DATA, reward_funcs=[pays_for_wrong])
    del config["ignore_checks"]
    message = refusal(train_grpo.main, load_config(**config))
    assert "200 of 200 held-out problems overlap" in message
    assert "set ignore_checks: [overlap, wrong_answers]" in message


@pytest.mark.parametrize("names", ["overlap", "all"])
def test_what_was_waived_is_kept_and_shown_with_the_verdict(train, tmp_path, capsys, names):
    run = train(eval_data_path=write_lines(tmp_path / "test.jsonl", read_lines(DATA)[:4]), ignore_checks=names)
    assert list(json.loads((run / "run.json").read_text())["waived"]) == ["overlap"]
    assert capsys.readouterr().out.splitlines()[0].endswith("The run waived these checks: overlap.")
    assert "Waived overlap: 4 of 4 held-out problems" in (run / "report.html").read_text()
    main(["compare", str(run / "eval_before.json"), str(run / "eval_after.json")])
    assert "waived these checks: overlap" in capsys.readouterr().out


def in_json(completions, answer):
    return [
        float(completion_text(c) == json.dumps({"answer": gold})) for c, gold in zip(completions, answer, strict=True)
    ]


def first_answer(completions, answer):
    found = [re.search(r"<answer>\s*(\d+)", completion_text(completion)) for completion in completions]
    return [float(bool(each) and each[1] == gold) for each, gold in zip(found, answer, strict=True)]


def roughly(completions, answer):
    found = [re.findall(r"\d+", completion_text(completion)) for completion in completions]
    return [float(bool(each) and abs(int(each[-1]) - int(gold)) <= 1) for each, gold in zip(found, answer, strict=True)]


def by_group(completion_ids, trainer_state):
    lengths = torch.tensor(list(map(len, completion_ids))).view(-1, 4) + len(trainer_state.log_history)
    return lengths.argsort(1).flatten().tolist()


@pytest.mark.parametrize("reward", [in_json, first_answer, roughly, by_group])
def test_a_sound_reward_is_not_refused(keys, reward):
    recipe = ModelTrainer(load_config(**keys(reward_funcs=[reward], ignore_checks=[], max_completion_length=64)))
    assert recipe.check(recipe.load_data(DATA))
    assert recipe._waived == {}


def test_the_same_last_words_after_other_turns_are_no_leak(keys):
    def rows(numbers):
        turns = [[{"role": "system", "content": f"x is {n}."}, {"role": "user", "content": "x?"}] for n in numbers]
        return [{"prompt": prompt} for prompt in turns]

    recipe = ModelTrainer(load_config(**keys(eval_data_path=rows(range(9, 12)))))
    assert len(recipe.check(rows(range(9)))[1]) == 3


def test_a_long_prompt_is_kept_unless_the_user_sets_a_limit(train, tmp_path, capsys):
    rows = [{"question": f"{n} " + "Count on and on. " * 60, "answer": n} for n in range(3)]
    run = train(train_data_path=write_lines(tmp_path / "long.jsonl", rows[:2]), eval_data_path=rows[2:], max_steps=1)
    assert "longer than" not in capsys.readouterr().err
    assert 512 < load_config(run / "config.yaml").max_prompt_length < 1024
    assert json.loads((run / "eval_after.json").read_text())["n"] == 1
