"""Signs in a run's metrics that it is going wrong, each with its cure."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import takewhile
from statistics import fmean, variance

from grpokit.types import Metrics

FEW = 3  # the fewest logged steps that a metric is averaged over
LEVEL_GROUPS = 24  # the fewest groups in such an average, because a few problems may well be unusual
MANY_GROUPS = 40
IDLE_STEPS = 10  # a run that has learnt nothing in so many steps stops
SAMPLER_GAP = "sampling/sampling_logp_difference/mean"  # TRL's name for the metric
MAX_SAMPLER_GAP = 0.1
COLD_START_CURE = (
    "Give the rows a right reply for warm_start to learn from, add worked examples under `examples`, "
    "or start from a supervised adapter with init_adapter."
)
Series = dict[str, list[float]]


@dataclass(frozen=True)
class Alarm:
    """A warning about a run, with the step at which it was raised."""

    name: str
    step: int
    message: str


def _recent(values: list[float]) -> float:
    return fmean(values[-FEW:]) if len(values) >= FEW else math.nan


def _window(series: Series) -> int:
    """Return how many logged steps to average over, for a metric that differs from problem to problem."""
    return max(FEW, math.ceil(LEVEL_GROUPS / fmean(series["groups_sampled"] or [LEVEL_GROUPS])))


def _lower_rate(series: Series) -> str:
    """Advise a lower learning rate, and name this run's, because the config may only say auto."""
    rates = series["learning_rate"]
    return f"Set learning_rate below this run's {max(rates):.2g}" if rates else "Lower learning_rate"


def _rise(values: list[float]) -> tuple[float, float]:
    """Return the rise from the first third of the run to the latest, and its standard error."""
    size = min(50, len(values) // 3)
    if size < 5:
        return math.nan, math.nan
    first, last = values[:size], values[-size:]
    first_mean, last_mean = fmean(first), fmean(last)
    deviations = [value - first_mean for value in first] + [value - last_mean for value in last]
    squares = sum(deviation**2 for deviation in deviations)
    return last_mean - first_mean, math.sqrt(squares / (size - 1) / size)


def _no_signal(series: Series) -> str | None:
    flat_steps = len(list(takewhile(lambda rate: rate == 0, reversed(series["signal_rate"]))))
    sampled = series["groups_sampled"]
    groups = sum(sampled[len(sampled) - flat_steps :])
    if flat_steps < FEW:
        return None
    # A few flat groups in a row are chance, unless the model never writes the format.
    format_rates = series["format_rate"][-flat_steps:]
    never_formats = bool(format_rates) and not any(format_rates)
    if groups < MANY_GROUPS and not never_formats:
        return None
    cure = _cure_for_no_signal(series)
    cause = "none of its completions was kept" if series["kept"] else "its completions all earn the same"
    return f"No group has had a learning signal for {flat_steps} logged steps: {cause}. {cure}"


def _cure_for_no_signal(series: Series) -> str:
    cure = COLD_START_CURE
    if not series["accuracy"]:
        cure = "Read samples.jsonl: the problems may be too hard or too easy, or the rewards may not find the answer."
    elif _recent(series["working_rate"]) < 0.2:
        cure = "Its replies show no working, so none counts. Add `examples` with some, or set require_working: false."
    elif _recent(series["accuracy"]) > 0.9:
        cure = "The model solves these problems already: use harder ones."
    elif _recent(series["format_rate"]) > 0.5:
        cure = "Use easier problems, or raise num_generations or temperature."
    return cure


def _cut_off(series: Series) -> str | None:
    shares = series["completions/clipped_ratio"]
    size = _window(series)
    share = fmean(shares[-size:]) if len(shares) >= size else 0
    if share > 0.5:
        return f"Most completions ({share:.0%}) are cut off. Raise max_completion_length."
    return None


def _failing_tool(series: Series) -> str | None:
    call_keys = [key for key in series if key.startswith("tools/") and key.endswith("/calls")]
    for key in call_keys:
        counts = zip(series[key], series[key.replace("/calls", "/errors")], strict=False)
        steps = [(calls, errors) for calls, errors in counts if calls]
        if len(steps) >= FEW and all(calls == errors for calls, errors in steps[-FEW:]):
            return (
                f"Every call of the tool {key.split('/')[1]} has failed for {FEW} logged steps, so the model is "
                "learning to do without it. Read its errors in samples.jsonl, and mend the tool or its docstring."
            )
    return None


def _reward_alone(series: Series) -> str | None:
    right = series["lenient_accuracy"]
    reward, reward_error = _rise(series["reward"])
    accuracy, accuracy_error = _rise(right)
    is_flat = accuracy <= 0.04 and accuracy + 2 * accuracy_error < 0.1 and _recent(right) < 0.9
    if not (reward > 3 * reward_error + 1e-6 and is_flat):
        return None
    return (
        f"The reward has risen by {reward:.2f} while accuracy with tags ignored has not "
        f"({100 * accuracy:+.0f} points), so the model is learning the format or a loophole. Read samples.jsonl; "
        "give correctness more weight, or use easier problems."
    )


def _reward_without_metric(series: Series) -> str | None:
    """Notice a reward that rises without the metric, on the samples if that is a reward, and else on held-out rows."""
    reward, reward_error = _rise(series["reward"])
    metric, metric_error = _rise(series["metric"])
    is_flat = metric <= metric_error
    held_out = series["eval_score"]
    if not series["metric"] and len(held_out) >= FEW:
        metric = held_out[-1] - held_out[0]
        is_flat = max(held_out[-2:]) <= held_out[0]
    if not (reward > 3 * reward_error + 1e-6 and is_flat):
        return None
    return (
        f"The reward has risen by {reward:.2f} while eval_metric has not ({metric:+.3g}), so the model is learning "
        "something else. Read samples.jsonl, and give the metric more weight among the rewards."
    )


def _collapse(key: str, share: float, what: str, cure: str) -> Callable[[Series], str | None]:
    """Return a rule that notices a metric which has clearly fallen below this share of its first level."""

    def rule(series: Series) -> str | None:
        values = series[key]
        size = _window(series)
        if len(values) < 2 * size or not series["reward"]:  # a model that imitates is meant to become like its data
            return None
        first = fmean(values[:size])
        now = fmean(values[-size:])
        error = math.sqrt((variance(values[:size]) + variance(values[-size:])) / size)
        has_fallen = first > 0.1 and now < min(share * first, first - 3 * error)  # after a warm start entropy is tiny
        advice = cure.format(lower_rate=_lower_rate(series))
        return f"{what} has collapsed from {first:.3g} to {now:.3g}. {advice}" if has_fallen else None

    return rule


def _blow_up(key: str, limit: float, what: str, cure: str) -> Callable[[Series], str | None]:
    """Return a rule that notices a metric whose recent mean is above the limit."""

    def rule(series: Series) -> str | None:
        now = _recent(series[key])
        if now > limit:
            advice = cure.format(lower_rate=_lower_rate(series))
            return f"{what} has blown up to {now:.3g} a token. {advice}"
        return None

    return rule


RULES = {
    "no_signal": _no_signal,
    "cut_off": _cut_off,
    "failing_tool": _failing_tool,
    "reward_without_accuracy": _reward_alone,
    "reward_without_metric": _reward_without_metric,
    "length_collapse": _collapse(
        "completions/mean_length",
        0.5,
        "The length of completions",
        "The model may be dropping its reasoning. Lower the weight of format and length rewards, or raise beta.",
    ),
    "entropy_collapse": _collapse(
        "entropy", 0.15, "Entropy", "The model has stopped exploring. {lower_rate}, or raise temperature."
    ),
    "kl_blow_up": _blow_up("kl", 1.0, "KL from the starting model", "{lower_rate}, or raise beta."),
    "sampler_gap": _blow_up(
        SAMPLER_GAP,
        MAX_SAMPLER_GAP,
        "The gap between the sampler's and the trainer's log-probabilities",
        "Use a wider dtype or another rollout_engine.",
    ),
}


class Alarms:
    """A monitor of a run's metrics, which raises each alarm at most once.

    The alarms depend on the metrics alone, so a resumed run and a report find the same ones.
    """

    def __init__(self, history: Iterable[Metrics] = ()) -> None:
        self.raised: dict[str, Alarm] = {}
        self._series: Series = defaultdict(list)
        for row in history:
            self.update(row)

    def update(self, row: Metrics) -> list[Alarm]:
        """Take one logged step, and return the alarms that it sets off."""
        for key, value in row.items():
            if isinstance(value, int | float):
                self._series[key].append(value)
        messages = {name: rule(self._series) for name, rule in RULES.items() if name not in self.raised}
        new = {name: Alarm(name, row["step"], message) for name, message in messages.items() if message}
        self.raised |= new
        return list(new.values())

    def why_hopeless(self) -> str | None:
        """Return the cause and the cure if no step so far has taught anything, and enough have passed to tell."""
        series = self._series
        has_other_term = any(series["grad_norm"]) and not series["kl"]  # such as a teacher's; KL alone teaches nothing
        never_had_signal = bool(series["signal_rate"]) and not any(series["signal_rate"])
        if not never_had_signal or has_other_term or series["step"][-1] < IDLE_STEPS:
            return None
        return (
            f"The run has learnt nothing in {series['step'][-1]} steps, because no group has had a signal. "
            f"{_cure_for_no_signal(series)} To go on all the same, set ignore_checks: [no_signal]."
        )
