"""What the user sees while a run trains."""

import textwrap
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from grpokit.console import note

SAMPLE_EVERY = 10  # steps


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
        if "eval_accuracy" in metrics:
            held_out = "held-out accuracy {eval_accuracy:.1%} ({eval_lenient_accuracy:.1%} with tags ignored)"
            note(f"step {metrics['step']}: {held_out.format(**metrics)}")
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

    def close(self) -> None:
        if not self._bar.disable:
            self._bar.stop()
