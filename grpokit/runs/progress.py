"""What the user sees while a run trains."""

import textwrap
from statistics import fmean
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from grpokit.console import note
from grpokit.data.turns import readable
from grpokit.timing import clock
from grpokit.types import Metrics

SAMPLE_EVERY = 10  # steps
_SAMPLED = {
    "reward": "reward {:.2f}",
    "accuracy": "accuracy {:.0%}",
    "format_rate": "format {:.0%}",
    "signal_rate": "signal {:.0%}",
}
_FITTED = {
    "loss": "loss {:.3f}",
    "mean_token_accuracy": "tokens right {:.0%}",
    "rewards/accuracies": "pairs right {:.0%}",
    "teacher_agreement": "agrees with the teacher {:.0%}",
}
_HELD_OUT = {
    "eval_score": "score {:.3g}",
    "eval_accuracy": "accuracy {:.1%}",
    "eval_lenient_accuracy": "({:.1%} with tags ignored)",
    "eval_perplexity": "perplexity {:,.2f}",
    "eval_reward": "reward {:+.3f}",
    "eval_margin": "margin {:+.2f}",
}


def _words(forms: dict[str, str], metrics: Metrics, between: str = "  ") -> str:
    return between.join(form.format(metrics[key]) for key, form in forms.items() if metrics.get(key) is not None)


class ProgressView:
    """A display of a run's progress: a live bar in a terminal, and a plain line for each step anywhere else."""

    def __init__(self, step: int, total: int, has_rewards: bool = True) -> None:
        console = Console(stderr=True)
        columns = (BarColumn(12), MofNCompleteColumn(), TextColumn("{task.description}"))
        self._bar = Progress(
            *columns,
            console=console,
            disable=not console.is_terminal,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task("", total=total, completed=step)
        self._total = total
        self._forms = _SAMPLED if has_rewards else _FITTED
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
            reward = f", reward {sample['reward']:.2f}" if sample["rewards"] else ""
            gold = f", gold answer {sample['answer']!s:.40}" if sample["answer"] else ""
            heading = f"Sample at step {step}{reward}{gold}:"
            exchange = f"{question[-400:]}\n{readable(sample['completion'])[:800]}"
            indented = textwrap.indent(exchange, "  | ", lambda _: True)
            note(f"{heading}\n{indented}")

    def show(self, metrics: Metrics, most_seconds: float) -> None:
        """Show a step's metrics, and the time left, which is at most what the budget allows."""
        self._step_times.append(metrics["step_time"])
        if held_out := _words(_HELD_OUT, metrics, " "):
            note(f"step {metrics['step']}: validation {held_out}")
        summary = _words(self._forms, metrics)
        if not summary:  # an update that reused a rollout
            return
        seconds_left = fmean(self._step_times[-20:]) * (self._total - metrics["step"])
        left = clock(min(seconds_left, most_seconds))
        self._bar.update(self._task, description=f"{left} left  {summary}")
        if self._bar.disable:
            note(f"step {metrics['step']}/{self._total}  {left} left  {summary}")

    def close(self) -> None:
        if not self._bar.disable:
            self._bar.stop()
