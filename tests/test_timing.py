import re
import time

import pytest

from grpokit import timing
from grpokit.evaluation import greedy
from grpokit.timing import ProgressLines, Stopwatch


@pytest.fixture
def now(monkeypatch):
    """A clock that moves only when the test moves it."""
    seconds = [0.0]
    monkeypatch.setattr(timing, "time", type("Clock", (), {"monotonic": staticmethod(lambda: seconds[0])}))
    return seconds


def test_a_phase_inside_another_counts_once_and_idle_time_never(now):
    watch = Stopwatch()
    with watch.phase("outer"):
        now[0] += 2
        with watch.phase("inner"):
            now[0] += 5
        now[0] += 1
    now[0] += 100
    assert (watch.seconds, watch.total) == ({"outer": 3, "inner": 5}, 8)


def test_the_time_left_follows_from_what_this_start_has_done(now):
    progress = ProgressLines("Predicting", 1000, done=400)
    now[0] += 60
    assert progress.line() == "Predicting: 400 of 1,000, 0:01:00 so far"
    progress.advance(100)
    assert progress.line() == "Predicting: 500 of 1,000, about 0:05:00 left"


def test_a_long_score_shows_its_progress_and_the_time_left(train, monkeypatch, capsys):
    answers = greedy._answers
    monkeypatch.setattr(timing, "SECONDS_BETWEEN_LINES", 0.02)
    monkeypatch.setattr(greedy, "CPU_BATCH", 8)
    monkeypatch.setattr(greedy, "_answers", lambda *arguments: (time.sleep(0.1), answers(*arguments))[1])
    train(eval_fraction=0.3, max_eval_rows=24, max_steps=1)
    assert re.search(r"Answering: \d+ of 24, about 0:00:\d\d left", capsys.readouterr().err)
