"""The link to transformers' training loop. It calls step.py for each step, and can stop and continue at any step."""

from collections import defaultdict
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import datasets
import torch
from torch import Tensor
from transformers import PrinterCallback

from grpokit.config.shared_config import SharedConfig
from grpokit.errors import InputError, NoSignalError, RunError, UserCodeError
from grpokit.models.plan import Plan
from grpokit.runs.step_log import StepLog
from grpokit.signals import Stopped
from grpokit.tokens.chat_template import PromptCodec
from grpokit.tokens.examples import Example, example_of, learnt_tokens
from grpokit.training.checkpointing import CheckpointContents, read_checkpoint, write_checkpoint
from grpokit.training.feeds import Feed, StepInfo
from grpokit.training.micro_batch_runner import MicroBatchRunner
from grpokit.training.step import take_step
from grpokit.training.update import Minibatch, Objective
from grpokit.types import Model, State
from grpokit.upstream.overrides import TrainerOverrides

MAX_SCALER_SKIPS = 20  # in float16, the loss scaler skips steps until it has found its scale


class StepTrainer(TrainerOverrides):
    """A trainer whose steps take their examples from a feed. Mix it into a trainer of transformers', ahead of it.

    Weights change only at the very end of a step. So a step can be abandoned, and the run saved as it began.
    A subclass sets the attributes below, and says what an example's loss is.
    """

    run_config: SharedConfig
    plan: Plan
    codec: PromptCodec
    feed: Feed
    token_budget: int | None  # of a packed micro-batch; it is None where they are padded
    filler: Example = example_of([0], [0])  # stands in where a step has no example
    is_separable = True  # whether a minibatch may be split into micro-batches in any way

    def __init__(self, **arguments: object) -> None:
        self._metrics: dict[str, dict[str, list[float]]] = {"train": defaultdict(list)}  # TRL's trainers log these
        self._feed_state: State | None = None  # None before the first step
        self._saved_step = self._bad_steps = 0
        # The loop insists on a data set, although a step takes its examples from `feed`.
        super().__init__(train_dataset=datasets.Dataset.from_dict({"input_ids": [[0]]}), **arguments)
        self.remove_callback(PrinterCallback)
        self.step_log = StepLog(self._metrics)

    @property
    def runner(self) -> MicroBatchRunner:
        is_packed = bool(self.token_budget)
        return MicroBatchRunner(
            self.model, self.accelerator, self.args, self.codec, self.plan, is_packed, self.step_log
        )

    # Methods that a subclass may override

    def size(self, example: Example) -> int:
        """Return how many terms the example adds to the mean that is the loss."""
        return learnt_tokens(example)

    def micro_batches(self, minibatch: Minibatch) -> list[list[Example]]:
        """Return the micro-batches that this rank runs for a minibatch."""
        return self.runner.split(minibatch.local_examples)

    def micro_batch_loss(self, model: Model, examples: list[Example], weight: float, minibatch: Minibatch) -> Tensor:
        """Return the mean loss of one micro-batch, times its weight."""
        raise NotImplementedError

    def take_step(self, model: Model) -> Tensor:
        """Leave the step's gradient on the model, and return its loss."""

        def micro_batch_loss(*arguments: Any) -> Tensor:
            with self.compute_loss_context_manager():
                return self.micro_batch_loss(*arguments)

        objective = Objective(micro_batch_loss, self.size, self.micro_batches, self.filler, self.is_separable)
        step = StepInfo(self.state, self.current_gradient_accumulation_steps)
        state = self._feed_state or self.feed.first_state
        with getattr(self, "maybe_activation_offload_context", nullcontext()):
            loss, self._feed_state = take_step(state, step, self.feed, self.runner, model, objective)
        return loss

    def loop_state(self) -> State:
        """Return whatever this rank needs to go on, besides the weights and the optimiser."""
        return {"feed": self._feed_state or self.feed.first_state}

    def set_loop_state(self, state: State) -> None:
        self._feed_state = state["feed"]

    # Methods that transformers' loop calls

    def train(self, resume_from_checkpoint: str | None = None, **kwargs: object) -> Any:
        if resume_from_checkpoint:
            folder = Path(resume_from_checkpoint)
            self.set_loop_state(read_checkpoint(folder, self.args, self.model, self._moving_reference()))
            self._saved_step = int(folder.name.rpartition("-")[2])
        try:
            return super().train(resume_from_checkpoint, **kwargs)
        except (Stopped, InputError, NoSignalError) as error:  # every rank raises these together
            step = self.state.global_step
            if step > self._saved_step:
                self.save_checkpoint()
            command = "the same command without --overwrite" if self.run_config.overwrite else "the same command"
            saved = f"The run is saved at step {step}; {command} continues it, and grpokit finish ends it."
            kind = type(error) if isinstance(error, Stopped | UserCodeError | NoSignalError) else InputError
            cause = str(error) or "Stopped."
            outcome = saved if step else "No step was taken."
            raise kind(f"{cause} {outcome}") from error

    def get_train_dataloader(self) -> torch.utils.data.DataLoader:
        """Return a loader that only counts, because a step finds its own data, from the seed and its number."""
        count: Any = range(self.feed.batches_per_epoch)
        return torch.utils.data.DataLoader(count, collate_fn=lambda _: {})

    def training_step(self, model: Model, inputs: object, num_items_in_batch: object = None) -> Tensor:
        """Do the work of a whole step in its last batch, and nothing in the others."""
        if not self.accelerator.sync_gradients:
            return torch.zeros((), device=self.args.device)
        state_before = self.loop_state()
        if hasattr(self.optimizer, "train"):  # schedule-free optimisers
            self.optimizer.train()
        try:
            loss = self.take_step(model)
        except (Stopped, InputError):
            self.set_loop_state(state_before)
            raise
        self.step_log.count_step()
        return loss

    def check_gradient(self, is_finite: bool) -> None:
        self._bad_steps = 0 if is_finite else self._bad_steps + 1
        allowed = MAX_SCALER_SKIPS if self.args.fp16 else 0
        if self._bad_steps > allowed:
            raise RunError(
                f"The gradient of step {self.state.global_step + 1} is not finite, so it was not applied. The same "
                "command with a lower --learning_rate continues the run. Or start a new one, with a wider dtype."
            )

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        self.step_log.record_times()
        super().log(logs, start_time)

    def _moving_reference(self) -> Model | None:
        """Return the reference model, where `sync_ref_model` has it follow the policy."""
        is_synced = getattr(self.args, "sync_ref_model", False) and getattr(self, "ref_model", None)
        return self.accelerator.unwrap_model(self.ref_model) if is_synced else None

    def save_checkpoint(self) -> None:
        contents = CheckpointContents(
            policy=self.model,
            reference=self._moving_reference(),
            tokenizer=self.processing_class if self.run_config.full_finetuning else None,
            progress=self.state,
            loop_state=self.loop_state(),
            save_optimiser=self.save_optimiser,
            is_last=self.control.should_training_stop,
        )
        write_checkpoint(contents, self.args, self.run_config.save_total_limit)
        self._saved_step = self.state.global_step
