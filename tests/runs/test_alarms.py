import random

import pytest

from grpokit.runs.alarms import Alarms

GAP = "sampling/sampling_logp_difference/mean"


def healthy(steps=40, seed=0):
    """A noisy run that learns: accuracy goes from 40% to 70%, and the reward with it."""
    rng = random.Random(seed)
    for step in range(1, steps + 1):
        accuracy = 0.4 + 0.3 * step / steps + rng.gauss(0, 0.08)
        yield {
            "step": step,
            "accuracy": accuracy,
            "lenient_accuracy": accuracy,
            "groups_sampled": 2,
            "reward": 2 * accuracy + rng.uniform(0.45, 0.5),
            "format_rate": 0.95,
            "signal_rate": rng.choice([0, 0, 0.5, 1]),
            "completions/clipped_ratio": rng.uniform(0, 0.3),
            "completions/mean_length": rng.uniform(70, 110),
            "entropy": 1 - 0.6 * step / steps,
            "kl": 0.2 * step / steps,
            GAP: 0.01,
        }


@pytest.mark.parametrize("seed", range(20))
def test_a_healthy_run_sounds_none(seed):
    assert not Alarms(healthy(seed=seed)).raised


@pytest.mark.parametrize(
    ("name", "cure", "spoil"),
    [
        ("no_signal", "worked example", lambda step: {"signal_rate": 0, "format_rate": 0}),
        ("no_signal", "none of its completions was kept", lambda step: {"signal_rate": 0, "format_rate": 0, "kept": 0}),
        ("no_signal", "harder ones", lambda step: {"signal_rate": int(step < 9), "accuracy": 1, "reward": 2}),
        ("cut_off", "max_completion_length", lambda step: {"completions/clipped_ratio": 0.7}),
        (
            "reward_without_accuracy",
            "samples.jsonl",
            lambda step: {"lenient_accuracy": step % 2 / 30, "reward": step / 20},
        ),
        ("reward_without_metric", "more weight", lambda step: {"metric": step % 2 / 30}),
        ("reward_without_metric", "more weight", lambda step: {} if step % 10 else {"eval_score": -step}),
        ("length_collapse", "raise beta", lambda step: {"completions/mean_length": max(25, 85 - 3 * step)}),
        ("entropy_collapse", "temperature", lambda step: {"entropy": 0.9**step}),
        ("kl_blow_up", "learning_rate", lambda step: {"kl": 0.01 * 1.2**step}),
        ("sampler_gap", "dtype", lambda step: {GAP: 0.01 if step < 20 else 0.4}),
    ],
)
def test_each_alarm_sounds_once_with_its_cure(name, cure, spoil):
    alarms = Alarms()
    (alarm,) = [alarm for row in healthy() for alarm in alarms.update(row | spoil(row["step"]))]
    assert (alarm.name, cure in alarm.message) == (name, True)


def test_a_reward_that_rises_early_and_then_levels_off_sounds_too():
    """The shape of the GSM8K trial."""
    rewards = [0.96, 1.15, 1.11, 1.12, 1.63, 1.68, 1.71, 1.88, *[1.78, 1.76, 1.8, 1.55] * 3]
    rows = [
        {"step": n + 1, "reward": reward, "lenient_accuracy": 0.06 * (n % 5 == 1)} for n, reward in enumerate(rewards)
    ]
    assert list(Alarms(rows).raised) == ["reward_without_accuracy"]


@pytest.mark.parametrize(
    ("metrics", "is_hopeless"),
    [({}, True), ({"grad_norm": 1e-9, "kl": 0}, True), ({"grad_norm": 0.5}, False), ({"signal_rate": 0.1}, False)],
)
def test_a_run_is_hopeless_only_if_no_step_has_taught_anything(metrics, is_hopeless):
    rows = [{"step": step, "signal_rate": 0, "groups_sampled": 2, "grad_norm": 0} for step in range(1, 11)]
    rows[0] |= metrics
    assert Alarms(rows[:9]).why_hopeless() is None
    assert bool(Alarms(rows).why_hopeless()) == is_hopeless


def test_the_entropy_of_two_groups_may_jump_about_with_no_alarm_and_a_real_fall_names_the_rate():
    rng = random.Random(0)
    noisy = [[row | {"entropy": rng.lognormvariate(-2, 1.2)} for row in healthy(100)] for _ in range(50)]
    assert sum("entropy_collapse" in Alarms(run).raised for run in noisy) <= 1
    falling = (row | {"entropy": 0.9 ** row["step"], "learning_rate": 3e-4} for row in healthy())
    assert "below this run's 0.0003" in Alarms(falling).raised["entropy_collapse"].message
