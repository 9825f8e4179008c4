"""`max_minutes` and `grpokit finish`, on a clock that only scores and steps move."""

import json
import os
import types
from contextlib import contextmanager
from unittest import mock

import pytest

from grpokit import signals, timing
from grpokit.cli.main import main
from grpokit.runs.time_spent import time_spent
from grpokit.training.recipe_trainer import RecipeTrainer
from grpokit.training.stages import budget, run
from grpokit.training.stages.warm_start import WarmStartTrainer
from tests.tiny import ROOT, colour_keys, read_lines, saved_weights


def read(folder, name="run.json"):
    return json.loads((folder / name).read_text())


@pytest.fixture
def now(monkeypatch):
    """A scored row takes a second, a supervised step five, and any other step ten."""
    seconds = [0.0]

    def taking(function, cost):
        def call(*args, **kwargs):
            seconds[0] += cost(*args)
            return function(*args, **kwargs)

        return call

    for module in (timing, budget, run):
        monkeypatch.setattr(module, "time", types.SimpleNamespace(monotonic=lambda: seconds[0]))
    monkeypatch.setattr(run, "score_rows", taking(run.score_rows, lambda sampler, rows, *_: len(rows)))
    monkeypatch.setattr(WarmStartTrainer, "take_step", taking(WarmStartTrainer.take_step, lambda *_: 5))
    monkeypatch.setattr(RecipeTrainer, "take_step", taking(RecipeTrainer.take_step, lambda *_: 10))
    return seconds


@contextmanager
def stopped_at(trainer, step):
    take_step = trainer.take_step

    def stopping(self, model):
        if self.state.global_step == step:
            raise signals.Stopped
        return take_step(self, model)

    with mock.patch.object(trainer, "take_step", stopping), pytest.raises(SystemExit):
        yield


def test_a_long_run_ends_in_its_time_with_its_rate_run_down_and_a_verdict(train, now, capsys):
    folder = train(eval_fraction=0.5, max_steps=1000, max_minutes=8, validation_rows=None)
    record, metrics = read(folder), read_lines(folder / "metrics.jsonl")
    assert 0.8 * 480 < now[0] <= 480
    assert (record["state"], "verdict" in record, bool(saved_weights(folder))) == ("finished", True, True)
    assert metrics[-1]["learning_rate"] < 0.1 * metrics[0]["learning_rate"]
    assert read(folder, "eval_before.json")["n"] == read(folder, "eval_after.json")["n"] == 72
    said = capsys.readouterr().out
    assert f"max_minutes ended the run at step {len(metrics)}." in said
    assert "the scores are of a sample of 72 of the" in said


def test_the_warm_start_is_fitted_in_too(train, now, tmp_path, capsys):
    folder = train(**colour_keys(tmp_path), warm_start_steps=500, max_minutes=5)
    assert 0.8 * 300 < now[0] <= 300
    assert 10 < read(folder)["auto"]["warm_start"]["steps"] < 60
    assert "supervised steps, before GRPO began." in capsys.readouterr().out


def test_a_budget_that_is_never_reached_changes_no_step(train, now):
    folder = train(eval_fraction=0.1, max_minutes=1000)
    assert (len(read_lines(folder / "metrics.jsonl")), read(folder)["auto"]["cut_short"]) == (2, None)


def test_the_budget_and_the_account_of_time_span_a_stop(train, now):
    keys = {"eval_fraction": 0.1, "max_steps": 1000, "max_minutes": 4}
    with stopped_at(RecipeTrainer, 5):
        train(**keys)
    folder = train(**keys)
    assert 0.7 * 240 < now[0] <= 240
    assert sum(read(folder)["seconds"].values()) == pytest.approx(now[0], abs=5)
    assert sum(time_spent(read(folder), read_lines(folder / "metrics.jsonl")).values()) == pytest.approx(now[0], abs=5)


def test_finish_keeps_the_weights_of_the_stop_and_can_be_compared(train, tmp_path, capsys, refusal):
    folder = tmp_path / "run"
    with stopped_at(RecipeTrainer, 3):
        train(eval_fraction=0.1, max_steps=9)
    capsys.readouterr()
    config = (folder / "config.yaml").read_text()
    moved = folder.rename(tmp_path / "moved")
    assert "--trust_remote_code" in refusal(main, ["finish", str(moved)])

    main(["finish", str(moved), "--trust_remote_code"])
    assert "grpokit finish ended the run at step 3." in capsys.readouterr().out
    name = "adapter_model.safetensors"
    assert (moved / "adapter" / name).read_bytes() == (moved / "checkpoint-3" / name).read_bytes()
    assert (read(moved)["state"], (moved / "config.yaml").read_text(), folder.exists()) == ("finished", config, False)
    main(["compare", str(moved / "eval_before.json"), str(moved / "eval_after.json"), "--json"])
    assert json.loads(capsys.readouterr().out)["verdict"] == read(moved)["verdict"]
    assert "has finished already" in refusal(main, ["finish", str(moved), "--trust_remote_code"])


def test_finish_ends_a_run_that_was_stopped_in_its_warm_start(train, monkeypatch, tmp_path, capsys):
    keys, folder = colour_keys(tmp_path), tmp_path / "run"
    monkeypatch.chdir(tmp_path)
    with stopped_at(WarmStartTrainer, 12):
        train(**keys | {"train_data_path": os.path.relpath(keys["train_data_path"])})
    stopped = (folder / "warm_start/checkpoint-12/adapter_model.safetensors").read_bytes()
    monkeypatch.chdir(ROOT)
    main(["finish", str(folder)])
    assert "ended the run after 12 supervised steps, before GRPO began." in capsys.readouterr().out
    assert (folder / "adapter/adapter_model.safetensors").read_bytes() == stopped


def test_finish_refuses_a_run_with_no_step(train, tmp_path, capsys, refusal):
    with stopped_at(RecipeTrainer, 0):
        train()
    capsys.readouterr()
    assert "has taken no step" in refusal(main, ["finish", str(tmp_path / "run")])
