"""Whatever an agent does to its process, the run goes on."""

import os
import resource
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

from grpokit import InputError
from grpokit.rollout.agent import agent_batch as agent_batch
from grpokit.rollout.episodes import play
from tests import processes
from tests.agents.functions import paid, said
from tests.rollout.scripted import sampler_for
from tests.service.server import wait_for

ROWS = [{"prompt": [{"role": "user", "content": "Hello."}], "n": n} for n in range(4)]


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_an_agent_that_exits_blocks_or_fills_its_memory_loses_only_its_attempt(keys, monkeypatch, tmp_path):
    async def agent(row, client):
        await client.chat.completions.create(model="any", messages=row["prompt"])
        if row["n"] == 1:
            os._exit(0)
        if row["n"] == 2:
            program = subprocess.Popen(["sleep", "999"], start_new_session=True)
            (tmp_path / "pids").write_text(f"{os.getpid()} {program.pid}")
            time.sleep(999)
        if row["n"] == 3:
            resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**27, -1))
            return len([bytearray(2**20) for _ in range(999)])
        return len(bytearray(2**28)) > 0

    monkeypatch.setattr(agent_batch, "PATIENCE", 0.2)
    sampler = sampler_for(keys(agent=agent, tool_timeout=3))
    rollouts = play(sampler, ROWS, sampler.sampling)
    assert [each.fault for each in rollouts] == [None, "error", "hang", "error"]
    wait_for(lambda: all(has_ended(int(pid)) for pid in (tmp_path / "pids").read_text().split()), 10)
    assert [each.environment_reward for each in play(sampler, ROWS[:1] * 4, sampler.sampling)] == [1] * 4


def test_an_agent_that_changes_its_directory_and_its_output_changes_neither_of_the_runs(
    train, tmp_path, monkeypatch, capsys
):
    (tmp_path / "a/b").mkdir(parents=True)
    (tmp_path / "moving.py").write_text(
        "import io, os, sys\n"
        "from tests.agents.functions import paid, said\n"
        "os.chdir('a')\n"
        "def solve(client):\n"
        "    os.chdir('b')\n"
        "    sys.stderr = io.StringIO()\n"
        "    return paid(said(client, 'Hello.'))\n"
    )
    monkeypatch.chdir(tmp_path)
    run = train(agent="moving.py:solve", reward_funcs=[], output_dir="run")
    errors = capsys.readouterr().err
    assert (Path.cwd(), (run / "adapter").is_dir(), list((tmp_path / "a").rglob("run"))) == (tmp_path, True, [])
    assert ("adapter" in errors, "failed" in errors) == (True, False), errors


def train_with_a_hung_thread(keys, pids):
    def agent(client):
        threading.Thread(target=time.sleep, args=(999,)).start()
        (pids / str(os.getpid())).touch()
        return paid(said(client, "Hello."))

    processes.train(keys | {"agent": agent})


def test_no_worker_outlives_the_run_and_a_hung_thread_does_not_keep_it(keys, tmp_path):
    (pids := tmp_path / "pids").mkdir()
    processes.finished(train_with_a_hung_thread, keys(max_steps=1), pids, log=tmp_path / "log")
    assert len(list(pids.iterdir())) >= 8
    wait_for(lambda: all(has_ended(int(file.name)) for file in pids.iterdir()), 10)


def test_an_agent_that_cannot_reach_a_worker_is_refused_with_the_cause(keys, tmp_path):
    lock = threading.Lock()
    (tmp_path / "once.py").write_text(f"import os\nos.mkdir({str(tmp_path / 'made')!r})\ndef solve(): ...")
    causes = {lambda: lock.locked(): "cannot be copied.*_thread.lock", f"{tmp_path}/once.py:solve": "once.py, line 2"}
    for agent, cause in causes.items():
        sampler = sampler_for(keys(agent=agent))
        with pytest.raises(InputError, match=cause):
            play(sampler, ROWS, sampler.sampling)


def test_a_secret_stays_out_of_a_traceback(keys):
    sampler = sampler_for(keys(agent=lambda: sys.exit("postgres://app:" + "hunter2@db")))
    (rollout,) = play(sampler, ROWS[:1], sampler.sampling)
    assert rollout.trace.endswith("SystemExit: postgres://[secret]@db")
