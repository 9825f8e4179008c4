"""The trainer's callback that writes the logs, shows progress and sounds alarms."""

import time
from collections.abc import Callable
from statistics import fmean
from typing import Any

from accelerate.utils import gather_object
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from grpokit.config.shared_config import SharedConfig
from grpokit.console import is_main_rank, note, warn
from grpokit.errors import NoSignalError
from grpokit.runs.alarms import Alarms
from grpokit.runs.html_report import write_report
from grpokit.runs.progress import ProgressView
from grpokit.runs.step_log import StepLog
from grpokit.storage.folder import RunFolder
from grpokit.training.stages.budget import Deadline
from grpokit.types import Progress

REPORT_EVERY = 60  # the fewest seconds between two writes of the HTML report


def _stop(control: TrainerControl, reason: str) -> None:
    note(f"Stopping early: {reason}.")
    control.should_training_stop = control.should_save = True


class Recorder(TrainerCallback):
    """A trainer's callback that writes the run's logs, shows its progress and sounds its alarms.

    Only the main rank writes and prints. The others learn from it when to stop.
    """

    def __init__(
        self,
        config: SharedConfig,
        folder: RunFolder,
        log: StepLog,
        has_rewards: bool,
        deadline: Deadline,
        progress: Progress | None,
        has_learnt: Callable[[TrainerState], bool],
        record_time: Callable[[], None],
    ) -> None:
        """`has_learnt` says whether a run with no signal has none because there is nothing left to learn."""
        self._config = config
        self._folder = folder
        self._log = log
        self._has_rewards = has_rewards
        self._deadline = deadline
        self._progress = progress
        self._has_learnt = has_learnt
        self._record_time = record_time
        self._step_times: list[float] = []
        self._view: ProgressView | None = None
        self._next_report = 0.0

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        if is_main_rank():
            self._folder.write("run.json", self._folder.record() | {"steps": state.max_steps})
            self._alarms = Alarms(self._folder.read_lines("metrics.jsonl"))
            self._view = ProgressView(state.global_step, state.max_steps, self._has_rewards)

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        self._started = time.perf_counter()

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        if self._view:
            self._view.advance(state.global_step, self._log.samples)
        for name, rows in (("samples.jsonl", self._log.samples), ("kept.jsonl", self._log.kept)):
            if self._view and rows:
                self._folder.append(name, rows)
            rows.clear()
        control.should_log |= control.should_training_stop
        self._step_times.append(time.perf_counter() - self._started)

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: Any = None, **kwargs: object
    ) -> None:
        if not self._step_times or "loss" not in logs:
            return
        metrics = {"step": state.global_step, **logs, "step_time": fmean(self._step_times)}
        self._step_times.clear()
        alarmed = bool(self._view and self._record(self._view, metrics))
        if self._config.stop_on_alarm and any(gather_object([alarmed])):
            _stop(control, "stop_on_alarm is set")
        is_waived = {"no_signal", "all"} & set(self._config.ignore_checks) or control.should_training_stop
        cause = gather_object([self._view and not is_waived and self._alarms.why_hopeless()])[0]
        if cause and not self._has_learnt(state):
            raise NoSignalError(cause)

    def _record(self, view: ProgressView, metrics: dict[str, object]) -> bool:
        """Write and show a step's metrics, and say whether they set off an alarm."""
        self._folder.append("metrics.jsonl", [metrics])
        view.show(metrics, self._deadline.seconds_left)
        alarms = self._alarms.update(metrics)
        for alarm in alarms:
            warn(alarm.message)
        started = time.monotonic()
        if started > self._next_report:
            self._record_time()
            write_report([self._folder])
            self._next_report = started + max(REPORT_EVERY, 100 * (time.monotonic() - started))
        if self._progress:
            self._progress(metrics)
        return bool(alarms)

    def close(self) -> None:
        if self._view:
            self._view.close()
