"""Fit a run into `max_minutes`. The first rank's clock decides for all."""

import math
import time
from collections.abc import Callable
from typing import Any

from accelerate.utils import gather_object
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from grpokit.config.shared_config import SharedConfig
from grpokit.data.problems import Problem
from grpokit.data.subsets import sample_rows
from grpokit.timing import Stopwatch
from grpokit.user_code import auto_rules

MARGIN = 1.25  # a safety factor on the estimated time of the last scores
SAVING_SECONDS = 5  # for the last checkpoint, the report and the adapter
FIRST_PROBE_ROWS = 16
PROBE_SHARE = 0.01  # of the budget; a probe that took less is repeated with more rows


def is_trial(config: SharedConfig) -> bool:
    """Say whether the run has so few steps that it can only be meant to try the config out."""
    return 0 < config.max_steps < auto_rules().TRIAL_STEPS and not config.auto_steps


class Budget:
    """The time that a run has, and what its last scores will take of that. A run that is being finished has none."""

    def __init__(self, config: SharedConfig, stopwatch: Stopwatch) -> None:
        self.seconds = -math.inf if config.is_finishing else 60 * (config.max_minutes or math.inf)
        self.stopwatch = stopwatch
        self.last_completions = 0  # the number of completions that the last scores will sample
        # run.json keeps the latest seconds for one completion and for the ordinary prompts, and each stage's start.
        self.pace: dict[str, Any] = {"completion": 0.0, "ordinary": 0.0, "began": {}}

    def shared(self, value: float) -> float:
        """Return the first rank's value. Every rank calls this."""
        return gather_object([value])[0] if math.isfinite(self.seconds) else value

    @property
    def last_scores(self) -> float:
        """The seconds to keep for the last scores."""
        return MARGIN * (self.pace["completion"] * self.last_completions + self.pace["ordinary"])

    @property
    def spare(self) -> float:
        """The seconds that may still go into training, by this rank's clock."""
        return self.seconds - self.stopwatch.total - self.last_scores - SAVING_SECONDS

    def seconds_per_row(self, rows: list[Problem], score: Callable[[list[Problem]], object], seed: int) -> float:
        """Time a score of a few rows. A larger batch is faster for each row, so the probe grows while it is cheap."""
        count = min(FIRST_PROBE_ROWS, len(rows))
        while True:
            started = time.monotonic()
            score(sample_rows(rows, count, seed))
            seconds = self.shared(time.monotonic() - started)
            if seconds > PROBE_SHARE * self.seconds / 4 or 4 * count > len(rows):
                return seconds / count
            count *= 4


class Deadline(TrainerCallback):
    """A trainer's callback that ends a stage when its share of the spare time is used. Add it before the others.

    With `sets_rate`, the schedule of the learning rate follows the clock wherever that is ahead of the steps.
    """

    def __init__(self, budget: Budget, stage: str, share: float = 1.0, sets_rate: bool = False) -> None:
        self._budget, self._share, self._sets_rate = budget, share, sets_rate
        self._began = budget.pace["began"].setdefault(stage, budget.stopwatch.total)
        self.update()

    def update(self, next_step: float = 0.0) -> float:
        """Return the share of the stage's time that is used, after a step of so many seconds. Every rank calls this."""
        spent = self._budget.stopwatch.total - self._began
        allowed = self._share * (spent + self._budget.spare)
        self.seconds_left: float = allowed - spent
        used = min(1.0, (spent + next_step) / allowed) if allowed > 0 else 1.0
        self.used: float = self._budget.shared(used)
        return self.used

    @property
    def has_passed(self) -> bool:
        return self.used >= 1

    def on_train_begin(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        lr_scheduler: Any = None,
        **_: object,
    ) -> None:
        if self._sets_rate and hasattr(lr_scheduler, "lr_lambdas"):
            # A checkpoint would store the fields of anything that is not a plain function.
            lr_scheduler.lr_lambdas = [
                lambda step, factor=factor: factor(max(step, self.used * state.max_steps))
                for factor in lr_scheduler.lr_lambdas
            ]

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        self._step_began = time.monotonic()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if not control.should_training_stop and self.update(time.monotonic() - self._step_began) >= 1:
            control.should_training_stop = control.should_save = control.should_log = True
