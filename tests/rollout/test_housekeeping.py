"""Environments are closed, a failing tool is noticed, and a queue costs a tool no time."""

import asyncio
import sqlite3
import threading
import time

import pytest

from grpokit.runs.alarms import Alarms
from grpokit.sandbox import bubblewrap as sandbox
from grpokit.waiting import Worker, started


@pytest.mark.parametrize("max_staleness", [0, 1])
def test_every_environment_is_closed_once_in_its_own_thread_and_after_its_rewards(train, max_staleness):
    opened, closed = [], []

    class Shop:
        def reset(self, **row):
            self.database = sqlite3.connect(":memory:")
            opened.append(self)

        def get_reward(self):
            return 1.0

        def close(self):
            self.database.close()
            closed.append(self)

    def is_open(environments):
        assert not set(environments) & set(closed)
        return [0.0] * len(environments)

    rewards = [] if max_staleness else [is_open]
    train(environment=Shop, reward_funcs=rewards, eval_fraction=0.02, max_staleness=max_staleness)
    assert len(opened) > 16
    assert sorted(map(id, closed)) == sorted(map(id, opened))


@pytest.mark.parametrize(("errors", "alarms"), [(0.5, ["failing_tool"]), (0.4, [])])
def test_a_tool_that_always_fails_raises_an_alarm(errors, alarms):
    history = [{"step": step, "tools/search/calls": 0.5, "tools/search/errors": errors} for step in (1, 2, 3)]
    assert list(Alarms(history).raised) == alarms


@pytest.mark.parametrize("is_async", [False, True])
def test_waiting_for_a_free_sandbox_does_not_count_against_a_tools_time(monkeypatch, is_async):
    monkeypatch.setattr(sandbox, "_slots", slots := threading.Semaphore(0))
    threading.Timer(1, slots.release).start()

    def tool(seconds=0):
        with sandbox.free_core():
            return time.sleep(seconds) or "done"

    worker = Worker(0.5)
    assert started(worker.call((lambda: asyncio.to_thread(tool)) if is_async else tool), None).result() == "done"
    with pytest.raises(TimeoutError):
        started(worker.call(lambda: tool(5)), None).result()
