"""The stage before GRPO. Where that would have too little to learn from, the model first takes supervised steps."""

import gc
import math
from dataclasses import asdict, replace
from functools import partial

from accelerate.utils import gather_object
from transformers import set_seed

from grpokit.config.recipe_keys import AutoKeys
from grpokit.console import is_main_rank, note
from grpokit.data.problems import Problem
from grpokit.errors import InputError
from grpokit.evaluation.likelihood import log_likelihoods
from grpokit.models.libraries import captured_output
from grpokit.models.source import sequence_limit
from grpokit.models.weights import copy_to_reference, load_weights, save_trained
from grpokit.runs.time_spent import FIRST_SIGNAL
from grpokit.scoring.written import reply_ids
from grpokit.storage.folder import WARM_START, RunFolder
from grpokit.tokens.examples import Example, example_of, learnt_tokens, reply_example
from grpokit.training.stages.budget import Deadline, is_trial
from grpokit.training.stages.replies import NoWarmStartError, Replies, choose_replies, is_demanded
from grpokit.training.stages.run import Run
from grpokit.training.stages.validation import Validation, Validator, train_or_continue
from grpokit.training.stages.warm_start import Batches, WarmSchedule, WarmStartTrainer, retained_examples
from grpokit.types import State
from grpokit.user_code import auto_rules

REPLIES = "replies.json"  # in the warm start's folder
SAMPLING_SHARE = 0.25  # of the spare time, for the model's own right replies


class _NoTimeError(NoWarmStartError):
    """A lack of time for a warm start. The run then goes on without one, even where the config asks for it."""


def first_signal(run: Run) -> None:
    """Take a supervised warm start where it helps. A run that has taken its own gets those weights back."""
    if not isinstance(run.config, AutoKeys) or not run.config.warm_start:
        return
    run.validate_start()
    outcome = run.recall(WARM_START)
    if outcome is None:
        with run.stopwatch.phase(FIRST_SIGNAL):
            outcome = _warm_start(run)
        run.remember(warm_start=outcome)
        if is_main_rank():
            RunFolder(run.folder.path / WARM_START).checkpoints.remove_all()
    if not outcome["steps"]:
        return
    trainer = run.trainer
    folder = run.folder.path / WARM_START
    if not folder.is_dir():
        raise InputError(f"{folder} is missing, and the run needs it to continue. Restore it, or pass --overwrite.")
    load_weights(trainer.model, folder)
    copy_to_reference(trainer.model)  # or a KL penalty would undo the warm start
    if reference := getattr(trainer, "ref_model", None):
        load_weights(trainer.accelerator.unwrap_model(reference), folder)
    if trainer.validation_rows and not run.validation.has(WARM_START):
        run.validation.take(WARM_START)
    if run.budget.shared(run.budget.spare > 2 * run.budget.last_scores):  # or scoring would use up GRPO's time
        run.score(WARM_START)


def _replies(run: Run, folder: RunFolder) -> Replies:
    """Return the replies that the run had chosen before a stop, or choose them now."""
    config, trainer = run.config, run.trainer
    scores = run.validation.history
    stored = gather_object([folder.read(REPLIES) if is_main_rank() else None])[0]
    if stored:
        return Replies(**stored)
    if scores and auto_rules().is_already_solved(scores[0]) and not is_demanded(config):
        raise NoWarmStartError("the model is right on nearly every validation row")
    deadline = Deadline(run.budget, WARM_START, SAMPLING_SHARE)
    if deadline.has_passed:
        raise _NoTimeError("the run has no time left")
    set_seed(config.seed + trainer.args.process_index)
    sides = trainer.train_rows, trainer.validation_rows
    replies = choose_replies(trainer.sampler, trainer.scorer, sides, config, lambda: deadline.update() < 1)
    if is_main_rank():
        folder.path.mkdir(exist_ok=True)
        folder.write(REPLIES, asdict(replies))
    return replies


def _warm_start(run: Run) -> State:
    """Choose the replies and learn them. Return what happened, for run.json."""
    folder = RunFolder(run.folder.path / WARM_START)
    try:
        replies = _replies(run, folder)
    except NoWarmStartError as reason:
        if is_demanded(run.config) and not isinstance(reason, _NoTimeError):
            raise InputError(f"warm_start: there can be none, because {reason}. Or remove its keys.") from None
        note(f"warm_start: {'the run' if is_demanded(run.config) else 'auto'} takes none, because {reason}.")
        return {"steps": 0, "reason": str(reason)}
    note(f"warm_start: the model first learns {replies.description}")
    outcome = _learn(run, folder, replies)
    gc.collect()  # DDP's hooks go with the trainer that made them
    return {"source": replies.source, "rows": len(replies.taught)} | outcome


def _example(run: Run, problem: Problem, text: str) -> Example | None:
    """Return the example of a reply, unless it is too long for the model."""
    sampler = run.trainer.sampler
    prompt = problem["prompt"]
    if isinstance(prompt, str):  # the model continues it, with no template
        example = example_of(sampler.codec.encode([prompt])[0], reply_ids(sampler.codec.tokenizer, text))
    else:
        example = reply_example(sampler.codec, prompt, {"role": "assistant", "content": text})
    return example if len(example["input_ids"]) <= sequence_limit(run.config, sampler.model.config) else None


def _planned_steps(run: Run, replies: Replies, steps_per_epoch: int) -> int | None:
    """Return the number of steps, or None where validation decides it."""
    rules, config = auto_rules(), run.config
    steps = config.warm_start_steps
    if steps:
        return steps
    if not (replies.validated and run.trainer.validation_rows):
        steps = rules.fixed_warm_steps(steps_per_epoch)
    if is_trial(config):
        return max(2, min(config.max_steps**2, steps or config.max_steps**2))
    return steps


def _loss(run: Run, replies: Replies) -> float | None:
    """Return the loss of the validation rows' replies, which moves well before their accuracy does."""
    rows = run.trainer.validation_rows
    examples = list(filter(None, (_example(run, rows[index], text) for index, text in replies.validated)))
    if not examples:
        return None
    return -sum(log_likelihoods(run.trainer.sampler, examples)) / sum(map(learnt_tokens, examples))


def _learn(run: Run, folder: RunFolder, replies: Replies) -> State:
    """Take the supervised steps, or the rest of them, and save the weights that validation chooses."""
    rules, config = auto_rules(), run.config
    main = run.trainer
    steps_per_epoch = math.ceil(len(replies.taught) / rules.WARM_BATCH)
    planned = _planned_steps(run, replies, steps_per_epoch)
    loss = (lambda: None) if planned else partial(_loss, run, replies)  # it only helps to decide when to end
    checkpoint = gather_object([folder.continue_from_checkpoint()[1] if is_main_rank() else None])[0]
    validation = Validation(folder, run.score_validation_rows)
    if run.validation.history and not validation.history:
        # The working is left out here, because the end of the run judges whether it was kept.
        validation.add(replace(run.validation.history[0], loss=loss(), working=None))
    deadline = Deadline(run.budget, WARM_START, rules.warm_start_share(replies.takes_working))
    schedule = WarmSchedule(steps_per_epoch, planned, replies.takes_working, validation.history, deadline)

    def example(number: int) -> Example | None:
        index, text = replies.taught[number]
        return _example(run, main.train_rows[index], text)

    def show(metrics: dict[str, float]) -> None:
        run.remember()
        latest = validation.history[-1]
        note(f"Supervised step {latest.step}: validation {latest.shown}")

    with captured_output(config.verbose):
        prompts = 0 if deadline.has_passed else rules.RETAINED_BATCH * schedule.most
        retained = retained_examples(main.sampler, config, prompts)
        batches = Batches(rules.WARM_BATCH, example, len(replies.taught), retained, rules.RETAINED_BATCH)
        trainer = WarmStartTrainer(config, main.runner, folder.path, batches, schedule)
    rows = len(main.validation_rows)
    validator = Validator(validation, rows, schedule.is_score_due, schedule.why_finished, show, loss)
    trainer.add_callback(deadline)
    trainer.add_callback(validator)
    outcome: State = {"steps": train_or_continue(trainer, checkpoint, validator, deadline.has_passed)}
    earlier = validation.better_weights(run.folder.path, takes_best=False)
    if earlier:
        note(earlier.reason)
        load_weights(main.model, earlier.folder)
        outcome["went_back"] = {"step": earlier.score.step, "reason": earlier.reason}
    save_trained(main.model, folder.path)
    trainer.release()
    return outcome
