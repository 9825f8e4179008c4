"""A run that is killed, signalled or starved, in real processes."""

import itertools
import json
import math
import os
import random
import re
import resource
import signal
import time

import pytest
import torch

from conf_train import load_config
from grpokit import GroupTrainer, exit_on_error
from grpokit.storage.checkpoints import Checkpoints
from tests import processes
from tests.tiny import ROOT, assert_same_weights, read_lines, saved_weights
from train_grpo import ModelTrainer

TOYS = ROOT / "tests/toy_rewards.py"
KILLS = int(os.environ.get("KILLS", "6"))  # `make test-kills` asks for 50


def train_with_a_slow_disk(keys, checkpoints):
    """So that many kills land inside a checkpoint. It waits for its kill after so many, and so cannot finish early."""
    flush, start, count = os.fsync, Checkpoints.start, itertools.count()
    os.fsync = lambda descriptor: (flush(descriptor), time.sleep(0.01))
    Checkpoints.start = lambda *arguments: signal.pause() if next(count) == checkpoints else start(*arguments)
    processes.train(keys)


def test_a_run_killed_at_random_moments_ends_with_the_same_adapter(keys, tmp_path):
    (tmp_path / "few.jsonl").write_text("".join((ROOT / "data/test.jsonl").read_text().splitlines(True)[::40]))
    config = keys(
        train_data_path=tmp_path / "few.jsonl",  # many epochs
        reward_funcs=[f"{TOYS}:checksum_of_sums", f"{TOYS}:noisy"],
        reward_weights=[1, 0],
        num_iterations=2,  # so that checkpoints hold buffered rollouts
        dynamic_sampling=True,
        skip_prompts=True,
        lora_dropout=0.1,
        beta=0.1,
        max_completion_length=4,
        max_steps=3 * KILLS + 4,
        save_steps=1,
        save_total_limit=1,
    )
    log, run, rng = tmp_path / "log", tmp_path / "run", random.Random(0)
    processes.finished(train_with_a_slow_disk, config | {"output_dir": tmp_path / "unbroken"}, None, log=log)
    began, ended = ((tmp_path / "unbroken" / name).stat().st_mtime for name in ("config.yaml", "run.json"))
    step_seconds, landed = (ended - began) / config["max_steps"], []
    for kill in range(KILLS):
        with processes.started(train_with_a_slow_disk, config, 3, log=log) as (process,):
            # From the start, where the folder is opened and rewound, or from a logged step.
            while process.is_alive() and ("Training on", " left ")[kill % 2] not in log.read_text():
                time.sleep(0.005)
            time.sleep(rng.uniform(0, 3 * step_seconds))
        assert process.exitcode == -signal.SIGKILL, log.read_text()
        assert "damaged" not in log.read_text()
        landed.append((max(Checkpoints(run).by_step(), default=0), any(run.glob(".checkpoint-*.partial"))))
    print(f"{KILLS} kills, up to step {landed[-1][0]}; {sum(inside for _, inside in landed)} left a partial checkpoint")
    assert sorted(steps := [step for step, _ in landed]) == steps
    assert steps[-1] > 0
    processes.finished(processes.train, config, log=log)
    assert_same_weights(run, tmp_path / "unbroken")
    assert (run / "samples.jsonl").read_text() == (tmp_path / "unbroken/samples.jsonl").read_text()
    assert [row["step"] for row in read_lines(run / "metrics.jsonl")] == list(range(1, config["max_steps"] + 1))


def signalling(tmp_path, number):
    (tmp_path / "flag").touch()
    options = {"signals_itself": {"flag": str(tmp_path / "flag"), "number": int(number)}}
    return {"reward_funcs": [f"{TOYS}:signals_itself"], "reward_options": options, "max_steps": 4}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["Ctrl-C", "SIGTERM"])
def test_a_signal_saves_the_run_as_its_step_began(keys, train, tmp_path, number):
    config = signalling(tmp_path, number)
    output = processes.finished(processes.train, keys(**config), log=tmp_path / "log", status=1)
    assert output.endswith("saved at step 2; the same command continues it, and grpokit finish ends it.\n")
    assert json.loads((tmp_path / "run/run.json").read_text())["state"] == "interrupted"
    (tmp_path / "flag").unlink()
    assert_same_weights(train(**config), train(**config, output_dir=tmp_path / "unbroken"))


@pytest.mark.parametrize(("reward", "ranks", "stale"), [("stalls", 1, 0), ("stalls_async", 2, 0), ("stalls", 1, 1)])
def test_sigterm_does_not_wait_for_a_reward(keys, tmp_path, reward, ranks, stale):
    config = keys(reward_funcs=[f"{TOYS}:{reward}"], reward_options={reward: {"flag": str(tmp_path / "flag")}})
    config |= {"max_staleness": stale, "max_steps": 4}
    with processes.started(processes.train, config, log=tmp_path / "log", ranks=ranks) as running:
        while running[0].is_alive() and not (tmp_path / "flag").exists():
            time.sleep(0.02)
        for process in running:
            process.terminate()
        assert [process.join(120) or process.exitcode for process in running] == [1] * ranks
    assert re.search(f"The run is saved at step [1-{1 + stale}]", (tmp_path / "log").read_text())


def test_a_second_process_is_refused_and_a_dead_one_is_no_obstacle(keys, train, refusal, tmp_path):
    config = signalling(tmp_path, signal.SIGSTOP)
    with processes.started(processes.train, keys(**config), log=tmp_path / "log") as (first,):
        while first.is_alive() and "step 2/4" not in (tmp_path / "log").read_text():
            time.sleep(0.02)
        assert "Another process is training" in refusal(train, **config)
        assert "Another process is training" in refusal(train, **config, overwrite=True)
    (tmp_path / "flag").unlink()
    assert saved_weights(train(**config))


def train_until_the_disk_is_full(keys, room):
    """From the third step on, the system refuses to let a file grow past `room` bytes."""

    def fill(metrics):
        if metrics["step"] == 3:
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

    with exit_on_error():
        recipe = ModelTrainer(load_config(**keys))
        recipe.train(*recipe.load_model(), recipe.load_data(keys["train_data_path"]), progress=fill)


@pytest.mark.parametrize("room", [20_000, 60_000], ids=["in the weights", "in the optimiser"])
def test_a_full_disk_stops_the_run_with_its_last_checkpoint_whole(keys, train, tmp_path, room):
    config = {"max_steps": 4, "save_steps": 1, "save_total_limit": 1}
    output = processes.finished(train_until_the_disk_is_full, keys(**config), room, log=tmp_path / "log", status=1)
    assert "error: The disk is full" in output
    assert output.endswith("checkpoint-2 is intact.\n")
    assert "Traceback" not in output
    assert [path.name for path in (tmp_path / "run").glob("*checkpoint*")] == ["checkpoint-2"]
    assert_same_weights(train(**config), train(**config, output_dir=tmp_path / "unbroken"))


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda loss: loss * math.nan, "The gradient of step 3 is not finite"),
        (lambda loss: loss + torch.empty(1 << 60, dtype=torch.uint8), "Memory ran out"),
    ],
    ids=["NaN", "memory"],
)
def test_a_fault_in_the_update_is_named_and_never_saved(train, tmp_path, monkeypatch, capsys, fault, cause):
    real = GroupTrainer.mean_loss

    def mean_loss(trainer, *arguments):
        return fault(real(trainer, *arguments)) if trainer.state.global_step == 2 else real(trainer, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(GroupTrainer, "mean_loss", mean_loss)
        with pytest.raises(SystemExit) as stop:
            train(max_steps=3, save_steps=1)
    message = capsys.readouterr().err.splitlines()[-1]
    assert (stop.value.code, cause in message, message.endswith("checkpoint-2 is intact.")) == (1, True, True)
    assert cause in (tmp_path / "run/report.html").read_text()
    assert all(value.isfinite().all() for value in saved_weights(train(max_steps=3)).values())
