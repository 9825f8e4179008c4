"""Score the model on the validation rows as a stage goes on, and choose the weights that the stage ends with."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from grpokit.console import is_main_rank, note, warn
from grpokit.evaluation.changes import paired_test
from grpokit.evaluation.estimates import SIGNIFICANCE
from grpokit.evaluation.problem_results import lowest_score
from grpokit.evaluation.score_file import Scores, ranking_value
from grpokit.models.weights import load_weights
from grpokit.signals import Stopped
from grpokit.storage.checkpoints import read_manifest
from grpokit.storage.folder import UNTOUCHED, VALIDATION_LOG, WARM_START, RunFolder

TRAINING = "training"
MIN_WORKING = 0.5  # the share of its working that a model must keep, unless it has become clearly more accurate
_STATES = {UNTOUCHED: "the untouched model", WARM_START: "the weights after the warm start"}


@dataclass(frozen=True)
class Score:
    """The validation score of one state of the weights. It is a line of validation.jsonl."""

    stage: str  # UNTOUCHED, WARM_START or TRAINING
    step: int
    measure: str
    value: float  # of the measure; accuracy is with tags ignored
    values: list[float]  # each row's, where higher is better
    strict_value: float | None = None  # accuracy with tags counted
    working: float | None = None  # the mean number of words before the answer, where that has to be worked out
    loss: float | None = None  # of the supervised replies
    is_best: bool = False  # so far

    @classmethod
    def of(cls, scores: Scores, stage: str, step: int) -> "Score":
        measure, results = scores["measure"], scores["problems"]
        values = [result["lenient_correct" if measure == "accuracy" else "value"] for result in results]
        floor = lowest_score(values)
        working = [result["working"] for result in results if scores["guards_working"] and "working" in result]
        value = scores["lenient_accuracy" if measure == "accuracy" else measure]
        values = [floor if row_value is None else float(row_value) for row_value in values]
        return cls(stage, step, measure, value, values, scores.get("accuracy"), fmean(working) if working else None)

    @property
    def rank(self) -> float:
        return ranking_value(self.measure, self.value)

    @property
    def shown(self) -> str:
        number_format = ".1%" if self.measure == "accuracy" else ".3g"
        return f"{self.measure} {self.value:{number_format}}"

    @property
    def name(self) -> str:
        return _STATES.get(self.stage, f"the weights of step {self.step}")

    def is_much_shorter(self, other: "Score") -> bool:
        return self.working is not None and self.working < MIN_WORKING * (other.working or 0)

    def clearly_beats(self, other: "Score") -> bool:
        """Say whether this score is significantly higher, by a one-sided form of the paired test of a run's verdict."""
        changes = [own - theirs for own, theirs in zip(self.values, other.values, strict=True)]
        return sum(changes) > 0 and paired_test(self.measure)(changes, [1.0] * len(changes))[1] < 2 * SIGNIFICANCE


class EarlierWeights(NamedTuple):
    """The earlier weights that a stage rolls back to, with the reason for it."""

    folder: Path
    score: Score
    reason: str


class Validation:
    """The validation scores of one stage, after those of the states that it began from. Every rank has the same."""

    def __init__(self, folder: RunFolder, score: Callable[[], Scores]) -> None:
        self.folder, self._score = folder, score
        self.history = [Score(**line) for line in folder.read_lines(VALIDATION_LOG)]

    def has(self, stage: str, step: int = 0) -> bool:
        return any((score.stage, score.step) == (stage, step) for score in self.history)

    def add(self, score: Score) -> None:
        earlier_bests = [earlier for earlier in self.history if earlier.is_best]
        is_best = not self._lost_working(score) and all(score.rank > best.rank for best in earlier_bests)
        self.history.append(replace(score, is_best=is_best))
        if is_main_rank():
            self.folder.append(VALIDATION_LOG, [asdict(self.history[-1])])

    def take(self, stage: str, step: int = 0, loss: Callable[[], float | None] = lambda: None) -> Scores:
        """Score the model as it is now, and log that."""
        scores = self._score()
        self.add(replace(Score.of(scores, stage, step), loss=loss()))
        return scores

    @property
    def since_best(self) -> int:
        """The number of scores that have followed the best one."""
        return [score.is_best for score in reversed(self.history)].index(True)

    def _lost_working(self, score: Score) -> bool:
        """Say whether replies have lost most of their working, without a gain that would justify it.

        A warm start may teach shorter working on purpose. It then needs only some gain over the first score, and later
        scores are held to the length of its working.
        """
        first, *later = [*self.history, score]
        if not score.is_much_shorter(first):
            return False
        taught = next((other for other in later if other.stage == WARM_START and other.is_much_shorter(first)), None)
        if not taught:
            return not score.clearly_beats(first)
        return score.rank <= first.rank or (score.is_much_shorter(taught) and not score.clearly_beats(taught))

    def _weights_of(self, score: Score, run_folder: Path) -> Path | None:
        return self.folder.checkpoints.whole(score.step) if score.stage == TRAINING else run_folder / score.stage

    def better_weights(self, run_folder: Path, takes_best: bool) -> EarlierWeights | None:
        """Return earlier weights to end with, or None if the last ones stay.

        They stay unless they are clearly worse than earlier ones, or have lost their working for no clear gain.
        With `takes_best`, any higher score wins.
        """
        if len(self.history) < 2:
            return None
        *earlier, last = self.history
        best = [score for score in earlier if score.is_best][-1:]
        saved = [score for score in earlier if score.stage != TRAINING and not self._lost_working(score)]
        candidates = sorted([*saved, *best], key=lambda score: (score.rank, score.stage != UNTOUCHED), reverse=True)
        if self._lost_working(last):
            reason = (
                f"had cut their working from {earlier[0].working:.0f} words to {last.working:.0f}, for no clear gain"
            )
        elif any(score.clearly_beats(last) or (takes_best and score.rank > last.rank) for score in candidates):
            reason = f"had {last.shown} on the validation rows"
        else:
            return None
        for score in candidates:
            path = self._weights_of(score, run_folder)
            if path:
                message = f"{last.name.capitalize()} {reason}, so the run went back to {score.name}"
                return EarlierWeights(path, score, f"{message}, with {score.shown}.")
            warn(f"The checkpoint of step {score.step} scored best, but it is missing or damaged.")
        return None


class Validator(TrainerCallback):
    """A trainer's callback that takes the validation scores, has each new best saved, and ends the stage."""

    def __init__(
        self,
        validation: Validation,
        rows: int,
        is_due: Callable[[int], bool],
        why_finished: Callable[[TrainerState], str | None],
        record: Callable[[dict[str, float]], None] = lambda _: None,
        loss: Callable[[], float | None] = lambda: None,
    ) -> None:
        self._validation = validation
        self._has_rows = rows > 0
        self._is_due = is_due
        self._why_finished = why_finished
        self._record = record
        self._loss = loss

    def is_missing(self, step: int, is_last: bool) -> bool:
        return self._has_rows and (is_last or self._is_due(step)) and not self._validation.has(TRAINING, step)

    def catch_up(self, state: TrainerState) -> bool:
        """Take the score that a stop cut short, with that step's weights in place. Say whether the stage is over."""
        self._validation.take(TRAINING, state.global_step, self._loss)
        return bool(self._why_finished(state))

    def _take(self, step: int, control: TrainerControl) -> None:
        started = time.perf_counter()
        scores = self._validation.take(TRAINING, step, self._loss)
        metrics = {f"eval_{name}": scores[name] for name in scores["intervals"]}
        self._record(metrics | {"time/eval": time.perf_counter() - started})
        control.should_log = True
        control.should_save |= self._validation.history[-1].is_best

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        with suppress(Stopped):  # the step must be logged first; the next one stops at once
            if self.is_missing(state.global_step, control.should_training_stop):
                self._take(state.global_step, control)
            reason = None if control.should_training_stop else self._why_finished(state)
            if reason:
                note(reason)
                control.should_training_stop = control.should_save = control.should_log = True
            # If the stage has just been ended, this step is its last, and so needs a score.
            if self.is_missing(state.global_step, control.should_training_stop):
                self._take(state.global_step, control)


def train_or_continue(trainer: Any, checkpoint: Path | None, validator: Validator, is_over: bool) -> int:
    """Run a trainer to the end of its stage, see that its last weights are validated, and return its last step.

    A stage that `is_over` takes no further step, and ends with the weights of its checkpoint.
    """
    state = TrainerState()
    if checkpoint:
        state = TrainerState.load_from_json(str(checkpoint / "trainer_state.json"))
        length = [trainer.args.max_steps, trainer.args.num_train_epochs]
        is_over = is_over or read_manifest(checkpoint).get("ends_run_of") == length
        if is_over or validator.is_missing(state.global_step, is_last=False):
            load_weights(trainer.model, checkpoint)
            is_over = is_over or validator.catch_up(state)
    if not is_over:
        trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
        state = trainer.state
    if state.global_step and validator.is_missing(state.global_step, is_last=True):
        validator.catch_up(state)
    return state.global_step
