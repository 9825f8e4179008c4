"""A run in progress: it holds the run folder, and has the stages that every recipe shares."""

import time
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from pathlib import Path
from statistics import fmean
from typing import Any, Self

from accelerate.utils import gather_object
from transformers import TrainerState

from grpokit.config.named_code import is_needed, relies_on_gold
from grpokit.config.recipe_keys import AutoKeys
from grpokit.config.shared_config import SharedConfig
from grpokit.console import is_main_rank, note, printable
from grpokit.data.dataset import to_problems
from grpokit.data.problems import Problem
from grpokit.data.subsets import sample_rows
from grpokit.data.validation_rows import MIN_ROWS
from grpokit.errors import InputError, RunError, UserCodeError
from grpokit.evaluation.held_out import ordinary_results, score_rows, usable_rows
from grpokit.evaluation.score_file import Scores, describe
from grpokit.models.libraries import captured_output
from grpokit.models.plan import Plan
from grpokit.models.weights import load_weights, save_trained
from grpokit.rollout.environment_worker import close_environments
from grpokit.runs.continuation import locked, run_facts
from grpokit.runs.html_report import write_report
from grpokit.runs.record import explained, new_record, open_folder, split_of, stored_cause
from grpokit.runs.results import read_results
from grpokit.runs.time_spent import HELD_OUT_SCORES, OTHER, STEPS, VALIDATION_SCORES
from grpokit.scoring.written import scored_replies
from grpokit.signals import deferred_signals
from grpokit.storage.folder import UNTOUCHED, WARM_START, RunFolder
from grpokit.timing import Stopwatch
from grpokit.training.recipe_trainer import RecipeTrainer
from grpokit.training.stages.budget import Budget, Deadline, is_trial
from grpokit.training.stages.recorder import Recorder
from grpokit.training.stages.validation import TRAINING, Validation, Validator, train_or_continue
from grpokit.types import Dataset, Progress
from grpokit.user_code import auto_rules

LAST_CLOSE_SECONDS = 10  # a run that is asked to stop waits no longer for an environment


class Run:
    """A run in its folder. As a context manager, it starts the run in `output_dir`, or continues the one there.

    Every rank calls each method. A stage that was finished before a stop is not taken again.
    """

    def __init__(
        self,
        config: SharedConfig,
        plan: Plan,
        trainer: RecipeTrainer,
        train_dataset: Dataset,
        held_out: list[Problem],
        waived: dict[str, str],
        stopwatch: Stopwatch,
        progress: Progress | None = None,
    ) -> None:
        self.config, self.plan, self.trainer = config, plan, trainer
        self.folder = RunFolder(config.output_dir)
        self.stopwatch, self.budget, self._progress = stopwatch, Budget(config, stopwatch), progress
        with stopwatch.phase(OTHER):
            rows = to_problems(train_dataset)
            self._held_out = usable_rows(trainer.sampler, held_out, config)
            self._left_out = len(held_out) - len(self._held_out)
            self._split = split_of(config, rows, held_out)
            chosen = {"rollout_engine": trainer.sampler.engine.name, "token_budget": trainer.token_budget}
            self._record = new_record(config, plan, chosen, waived, rows)
            self._record |= run_facts(config, rows, held_out, trainer.scorer.rewards)
            self._record["held_out"] = {"scored": len(self._held_out), "left_out": self._left_out}

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(self.stopwatch.phase(OTHER))
            if is_main_rank():
                stack.enter_context(locked(self.folder))
            self._checkpoint, start_id = gather_object([self._open() if is_main_rank() else None])[0]
            list(self.folder.path.glob("*"))  # refreshes a network file system's view of the folder
            sees_this_start = (self.folder.read("run.json") or {}).get("start_id") == start_id
            if not all(gather_object([sees_this_start])):
                raise InputError("output_dir: the machines do not see one folder. Put it on a shared file system.")
            stack.enter_context(deferred_signals())
            self._held = stack.pop_all()
        with ExitStack() as stack:
            stack.push(self)  # from here on, `__exit__` records a fault as it does for any stage
            self.validation = Validation(self.folder, self.score_validation_rows)
            has_scores = self.validation.history or (self.folder.path / "eval_before.json").exists()
            self._fit_scores(is_new=not has_scores)
            stack.pop_all()
        return self

    def _open(self) -> tuple[Path | None, str]:
        """Make the folder ready. Return the checkpoint to continue from, and the random id of this start."""
        checkpoint = open_folder(self.folder, self.config, self._record, self._split)
        self.stopwatch.add(self._record.get("seconds", {}))
        self.budget.pace |= self._record.get("pace", {})
        return checkpoint, self._record["start_id"]

    def remember(self, **choices: object) -> None:
        """Record in run.json some choices that the run has made by itself, and the time that it has spent so far."""
        if is_main_rank():
            record = self.folder.record()
            times = {"seconds": self.stopwatch.seconds, "pace": self.budget.pace}
            self.folder.write("run.json", record | times | {"auto": record["auto"] | choices})

    def recall(self, name: str) -> Any:
        """Return something that the run has chosen by itself, or None. Every rank calls this."""
        return gather_object([self.folder.record()["auto"].get(name) if is_main_rank() else None])[0]

    def _fit_scores(self, is_new: bool) -> None:
        """Score only as many rows as `max_minutes` or a trial calls for. A run keeps the numbers that it began with."""
        config, trainer = self.config, self.trainer
        rows = self._held_out or trainer.validation_rows
        counts = self.recall("scored_rows")
        if config.max_minutes and rows and not counts and self.budget.shared(is_new):
            seconds = self.budget.seconds_per_row(rows, self._plain_scores, config.seed)
            held_out, validation = auto_rules().rows_in_budget(self.budget.seconds, seconds)
            counts = {"held_out": max(1, held_out // (1 + config.eval_samples)), "validation": validation}
            self.remember(scored_rows=counts)
            if counts["held_out"] < len(self._held_out):
                note(f"max_minutes leaves time to score {counts['held_out']:,} of {len(rows):,} held-out rows.")
        if is_trial(config) and not (counts or config.validation_rows) and self.budget.shared(is_new):
            counts = {"held_out": len(self._held_out), "validation": MIN_ROWS}
            self.remember(scored_rows=counts)
        if counts:
            self._held_out = sample_rows(self._held_out, counts["held_out"], config.seed)
            trainer.validation_rows = sample_rows(trainer.validation_rows, counts["validation"], config.seed)
        # A stage may take one validation score as its time runs out, and another for its last weights.
        validation_completions = 2 * len(trainer.validation_rows)
        held_out_completions = len(self._held_out) * (1 + config.eval_samples)
        self.budget.last_completions = held_out_completions + validation_completions

    def _scores(self, rows: list[Problem], config: SharedConfig, tries_constant: bool) -> Scores:
        self.trainer.wait_for_rewards()
        started = time.monotonic()
        with captured_output(self.config.verbose):
            scores = score_rows(self.trainer.sampler, rows, config, self.trainer.scorer, tries_constant)
        self.budget.pace["completion"] = (time.monotonic() - started) / (len(rows) * (1 + config.eval_samples))
        return scores

    def _plain_scores(self, rows: list[Problem]) -> Scores:
        """Score rows greedily, with none of the extras that the config asks of the held-out scores."""
        plain = self.config.model_copy(update={"eval_samples": 0, "eval_columns": [], "eval_data_path": None})
        with self.stopwatch.phase(VALIDATION_SCORES):
            return self._scores(rows, plain, tries_constant=False)

    def score_validation_rows(self) -> Scores:
        scores = self._plain_scores(self.trainer.validation_rows)
        guards_working = self.config.require_working
        if guards_working is None:  # a reward of the user's own may be meant to shorten the replies
            guards_working = relies_on_gold(self.config)
        return scores | {"guards_working": guards_working}

    def _untouched(self) -> AbstractContextManager[None]:
        """Reuse the untouched model's cached completions, unless `max_minutes` needs to know how long they take."""
        return nullcontext() if self.config.max_minutes else self.trainer.sampler.cached()

    def score(self, when: str) -> None:
        """Score the held-out rows, `before` training, after the `warm_start`, or `after` it all, with the verdict."""
        is_scored = is_main_rank() and "ordinary" in (self.folder.read(f"eval_{when}.json") or {})
        if not self._held_out or gather_object([is_scored])[0]:
            return
        moment = "after the warm start" if when == WARM_START else f"{when} training"
        note(f"Scoring {len(self._held_out):,} held-out rows {moment}...")
        with self.stopwatch.phase(HELD_OUT_SCORES), self._untouched() if when == "before" else nullcontext():
            scores = self._scores(self._held_out, self.config, tries_constant=True)
            scores |= {"left_out": self._left_out, "waived": list(self._record["waived"])}
            started = time.monotonic()
            with captured_output(self.config.verbose):
                scores["ordinary"] = ordinary_results(self.trainer.sampler, self.config)
            self.budget.pace["ordinary"] = time.monotonic() - started
        self.remember()
        if not is_main_rank():
            return
        self.folder.write(f"eval_{when}.json", scores)
        if when != "after":
            note(f"{moment.capitalize()}: {describe(scores)}.")
            return
        results = read_results(self.folder)
        if results.comparison:
            self.folder.write("run.json", self.folder.record() | {"verdict": results.comparison["verdict"]})
        print(printable("\n".join([results.sentence, *results.explanation])), flush=True)

    def validate_start(self) -> None:
        """Score the untouched model on the validation rows, and keep its weights to go back to."""
        if self.trainer.validation_rows and not self.validation.has(UNTOUCHED):
            save_trained(self.trainer.model, self.folder.path / UNTOUCHED)
            with self._untouched():
                self.validation.take(UNTOUCHED)
            count = len(self.trainer.validation_rows)
            score = self.validation.history[-1]
            note(f"{count:,} of the training rows decide when to stop and what to keep. On them it has {score.shown}.")

    def _has_learnt(self, state: TrainerState) -> bool:
        """Say whether groups have no signal because the task is learnt, and not because it is out of reach."""
        history = self.validation.history
        accuracy = [record["accuracy"] for record in state.log_history if "accuracy" in record]
        if any(score.clearly_beats(history[0]) for score in history):
            return True
        if accuracy and is_needed(self.config, "gold"):
            return fmean(accuracy) > 0.5
        reward = [record["reward"] for record in state.log_history if "reward" in record]
        if not reward or self.config.has_episodes:
            return bool(reward) and min(reward) > 0
        # The task counts as learnt where the rollouts earn more than an empty reply does.
        rows = self.trainer.train_rows[:8]
        empty = scored_replies(self.trainer.sampler.codec.tokenizer, self.trainer.scorer, rows, [[""]] * len(rows))
        return fmean(reward) > fmean(group.rollouts[0].reward for group in empty) + 1e-6

    def _why_finished(self, state: TrainerState) -> str | None:
        history = self.validation.history
        patience = self.config.early_stopping_patience
        is_new = self.validation.has(TRAINING, state.global_step)
        training_scores = sum(score.stage == TRAINING for score in history)
        since_best = min(self.validation.since_best, training_scores) if history else 0
        if is_new and patience and since_best >= patience:
            return f"Stopping early: the last {since_best} validation scores brought no new best."
        if not self.config.auto_steps:
            return None
        steps = [record for record in state.log_history if "signal_rate" in record]
        if auto_rules().is_solved(steps) and self._has_learnt(state):
            return "auto_steps: the rollouts no longer differ, so there is nothing left to learn from these rows."
        if is_new and not patience and auto_rules().has_stopped_gaining(since_best, training_scores, steps):
            return f"auto_steps: the last {since_best} validation scores brought no new best, so training ends here."
        return None

    def train(self) -> None:
        """Take the recipe's own steps, from the start or from the newest whole checkpoint."""
        self.validate_start()
        trainer, args = self.trainer, self.trainer.args
        rows = len(trainer.validation_rows)
        batch = self.config.rows_per_step * self.config.group_size
        every = self.config.eval_steps or auto_rules().steps_between_scores(rows, batch)
        validator = Validator(
            self.validation, rows, lambda step: step % every == 0, self._why_finished, trainer.step_log.record
        )
        if isinstance(self.config, AutoKeys):
            chosen = ("learning_rate", "adam_beta1", "num_train_epochs")
            self.remember(**{key: getattr(args, key) for key in chosen}, validation_rows=rows, eval_steps=every)
        deadline = Deadline(self.budget, TRAINING, sets_rate=True)
        recorder = Recorder(
            self.config,
            self.folder,
            trainer.step_log,
            bool(trainer.scorer.rewards),
            deadline,
            self._progress,
            self._has_learnt,
            self.remember,
        )
        # The order matters, because each callback needs to know whether those before it have called a stop.
        for callback in (deadline, validator, recorder):
            trainer.add_callback(callback)
        try:
            with self.stopwatch.phase(STEPS):
                step = train_or_continue(trainer, self._checkpoint, validator, deadline.has_passed)
        finally:
            recorder.close()
        cause = "grpokit finish" if self.config.is_finishing else "max_minutes"
        self.remember(cut_short={"by": cause, "step": step} if deadline.has_passed else None)

    def keep_best(self) -> None:
        """End with earlier weights, the untouched ones included, if validation shows the last ones to be worse."""
        earlier = self.validation.better_weights(self.folder.path, self.config.load_best_model_at_end)
        went_back = None
        if earlier:
            note(earlier.reason)
            load_weights(self.trainer.model, earlier.folder)
            went_back = {"stage": earlier.score.stage, "step": earlier.score.step, "reason": earlier.reason}
        self.remember(went_back=went_back)

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, trace: object) -> None:
        close_environments(LAST_CLOSE_SECONDS)
        fault = explained(error)
        ending: dict[str, object] = {"state": "finished"}
        if fault:
            state = "interrupted" if isinstance(fault, KeyboardInterrupt) else "failed"
            ending = {"state": state, "cause": stored_cause(fault), "reward_fault": isinstance(fault, UserCodeError)}
        # A full disk must not hide the first cause.
        with self._held, suppress(RunError) if fault else nullcontext():
            if is_main_rank():
                self.remember()
                self.folder.write("run.json", self.folder.record() | ending)
                write_report([self.folder])
        if isinstance(fault, RunError):
            kept = [path.name for path in self.folder.checkpoints.by_step().values()]
            raise RunError(f"{fault} {kept[-1]} is intact." if kept else str(fault)) from error
