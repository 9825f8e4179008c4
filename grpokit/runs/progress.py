"""What the user sees while a run trains."""

import textwrap
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from grpokit.console import note

SAMPLE_EVERY = 10  # steps
PATIENCE = 3  # logged steps in a row before an alarm
_ALARMS = {
    "signal_rate": (
        0.0,
        "No group has had a learning signal for {n} steps: its completions all earn the same. If the format rate is 0, "
        "add a worked example under `examples`, or start from a supervised adapter with init_adapter.",
    ),
    "completions/clipped_ratio": (1.0, "Every completion has been cut off for {n} steps. Raise max_completion_length."),
}


def _clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


class ProgressView:
    """A live bar in a terminal, and a plain line a step anywhere else."""

    def __init__(self, step: int, total: int) -> None:
        console = Console(stderr=True)
        columns = (BarColumn(12), MofNCompleteColumn(), TimeRemainingColumn(), TextColumn("left  {task.description}"))
        self._bar = Progress(
            *columns,
            console=console,
            disable=not console.is_terminal,
            redirect_stdout=False,
            speed_estimate_period=3600,
        )
        self._task = self._bar.add_task("", total=total, completed=step)
        self._total = total
        self._next_sample = step
        self._step_times: list[float] = []
        self._streaks = dict.fromkeys(_ALARMS, 0)
        if not self._bar.disable:
            self._bar.start()

    def advance(self, step: int, samples: list[dict[str, Any]]) -> None:
        self._bar.update(self._task, completed=step)
        if samples and step > self._next_sample:
            self._next_sample = step + SAMPLE_EVERY - 1
            sample = samples[0]
            question = sample["prompt"] if isinstance(sample["prompt"], str) else sample["prompt"][-1]["content"]
            heading = f"Sample at step {step}, reward {sample['reward']:.2f}, gold answer {sample['answer']!s:.40}:"
            note(
                heading
                + "\n"
                + textwrap.indent(f"{question[-400:]}\n{sample['completion'][:800]}", "  | ", lambda _: True)
            )

    def show(self, metrics: dict[str, Any]) -> None:
        self._step_times.append(metrics["step_time"])
        if metrics.get("reward") is None:  # an update that reused a rollout
            return
        summary = (
            "reward {reward:.2f}  accuracy {accuracy:.0%}  format {format_rate:.0%}  signal {signal_rate:.0%}".format(
                **metrics
            )
        )
        self._bar.update(self._task, description=summary)
        if self._bar.disable:
            recent = self._step_times[-20:]
            left = _clock(sum(recent) / len(recent) * (self._total - metrics["step"]))
            note(f"step {metrics['step']}/{self._total}  {left} left  {summary}")
        for key, (bad_value, message) in _ALARMS.items():
            if self._streaks[key] < PATIENCE:  # each alarm sounds once
                self._streaks[key] = self._streaks[key] + 1 if metrics[key] == bad_value else 0
                if self._streaks[key] == PATIENCE:
                    note("warning: " + message.format(n=PATIENCE))

    def close(self) -> None:
        if not self._bar.disable:
            self._bar.stop()
