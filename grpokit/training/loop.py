"""transformers' training loop, made to take a whole step at a time, and to stop and continue at any step."""

import time
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import datasets
import torch
from torch import Tensor
from transformers import PrinterCallback, set_seed

from grpokit.config.keys import SharedConfig
from grpokit.data.examples import Example, example_of, learnt_tokens
from grpokit.data.passes import plan_examples
from grpokit.data.tokens import PromptCodec
from grpokit.errors import InputError, NoSignalError, RunError, UserCodeError
from grpokit.models.plan import Plan
from grpokit.signals import Stopped, stop_together
from grpokit.training.saving import read_checkpoint, write_checkpoint
from grpokit.training.update import Lesson, update
from grpokit.types import Model, State
from grpokit.upstream.overrides import TrainerOverrides

if TYPE_CHECKING:
    from grpokit.training.feeds import Feed

MAX_SCALER_SKIPS = 20  # in float16, the loss scaler skips steps until it has found its scale


class StepTrainer(TrainerOverrides):
    """A trainer whose steps take their examples from a feed. Mix it into a trainer of transformers', ahead of it.

    Weights change only at the very end of a step. So a step can be abandoned, and the run saved as it began.
    A subclass sets the attributes below, and says what an example's loss is.
    """

    run_config: SharedConfig
    plan: Plan
    codec: PromptCodec
    feed: "Feed"
    token_budget: int | None  # of a packed pass; it is None where passes are padded
    filler: Example = example_of([0], [0])  # stands in where a step has no example
    regroups = True  # whether a lesson's examples may be split into passes in any way

    def __init__(self, **arguments: object) -> None:
        self._seconds: dict[str, float] = defaultdict(float)  # by phase, since the last log
        self._metrics: dict[str, dict[str, list[float]]] = {"train": defaultdict(list)}  # TRL's trainers log these
        self._unlogged_steps = self._saved_step = self._bad_steps = 0
        # The loop insists on a data set, although a step takes its examples from `feed`.
        super().__init__(train_dataset=datasets.Dataset.from_dict({"input_ids": [[0]]}), **arguments)
        self.remove_callback(PrinterCallback)

    # What a subclass says

    def size(self, example: Example) -> int:
        """Return how many terms the example adds to the mean that is the loss."""
        return learnt_tokens(example)

    def parts(self, lesson: Lesson) -> list[list[Example]]:
        """Return the passes that this rank runs for a lesson."""
        return self.split(lesson.own)

    def pass_loss(self, model: Model, examples: list[Example], weight: float, lesson: Lesson) -> Tensor:
        """Return the mean loss of one pass, times its weight."""
        raise NotImplementedError

    def take_step(self, model: Model) -> Tensor:
        """Leave the step's gradient on the model, and return its loss."""
        lessons = self.feed.lessons(self.state.global_step)
        with getattr(self, "maybe_activation_offload_context", nullcontext()):
            return update(self, model, lessons)

    def loop_state(self) -> State:
        """Return whatever this rank needs to go on, besides the weights and the optimiser."""
        return {"feed": self.feed.state}

    def set_loop_state(self, state: State) -> None:
        self.feed.state = state["feed"]

    # What it may use

    def own_part(self, examples: list[Example]) -> list[Example]:
        """Return this rank's share. Examples that start alike stay together."""
        ordered = sorted(examples, key=lambda example: example["input_ids"])
        start, end = (-(-(self.args.process_index + n) * len(ordered) // self.args.world_size) for n in (0, 1))
        return ordered[start:end]

    def split(self, examples: list[Example]) -> list[list[Example]]:
        """Split examples into forward passes."""
        most_rows = None if self.token_budget else self.args.per_device_train_batch_size
        return plan_examples(examples, self.plan.token_budget, most_rows)

    def record(self, metrics: dict[str, float]) -> None:
        """Record some metrics. The next line of the log has the mean of what was recorded under each name."""
        for name, value in metrics.items():
            self._metrics["train"][name].append(value)

    @contextmanager
    def unrecorded(self) -> Iterator[None]:
        metrics, self._metrics["train"] = self._metrics["train"], defaultdict(list)
        try:
            yield
        finally:
            self._metrics["train"] = metrics

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._seconds[f"time/{phase}"] += time.perf_counter() - started

    # What the loop calls

    def train(self, resume_from_checkpoint: str | None = None, **kwargs: object) -> Any:
        if resume_from_checkpoint:
            read_checkpoint(self, folder := Path(resume_from_checkpoint))
            self._saved_step = int(folder.name.rpartition("-")[2])
        try:
            return super().train(resume_from_checkpoint, **kwargs)
        except (Stopped, InputError, NoSignalError) as error:  # every rank raises these together
            if (step := self.state.global_step) > self._saved_step:
                self.save_checkpoint()
            command = "the same command without --overwrite" if self.run_config.overwrite else "the same command"
            saved = f"The run is saved at step {step}; {command} continues it, and grpokit finish ends it."
            kind = type(error) if isinstance(error, Stopped | UserCodeError | NoSignalError) else InputError
            raise kind(f"{str(error) or 'Stopped.'} {saved if step else 'No step was taken.'}") from error

    def get_train_dataloader(self) -> torch.utils.data.DataLoader:
        """Return a loader that only counts, because a step finds its own data, from the seed and its number."""
        count: Any = range(self.feed.batches_per_epoch)
        return torch.utils.data.DataLoader(count, collate_fn=lambda _: {})

    def training_step(self, model: Model, inputs: object, num_items_in_batch: object = None) -> Tensor:
        """Do the work of a whole step in its last batch, and nothing in the others."""
        if not self.accelerator.sync_gradients:
            return torch.zeros((), device=self.args.device)
        begun = self.loop_state()
        # Each step has a seed of its own, so no random state needs saving, and no two ranks sample alike.
        set_seed(zlib.crc32(f"{self.args.seed} {self.state.global_step} {self.args.process_index}".encode()))
        if hasattr(self.optimizer, "train"):  # schedule-free optimisers
            self.optimizer.train()
        try:
            stop_together()
            loss = self.take_step(model)
        except (Stopped, InputError):
            self.set_loop_state(begun)
            raise
        self._unlogged_steps += 1
        return loss

    def check_gradient(self, is_finite: bool) -> None:
        self._bad_steps = 0 if is_finite else self._bad_steps + 1
        if self._bad_steps > (MAX_SCALER_SKIPS if self.args.fp16 else 0):
            raise RunError(
                f"The gradient of step {self.state.global_step + 1} is not finite, so it was not applied. The same "
                "command with a lower --learning_rate continues the run. Or start a new one, with a wider dtype."
            )

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if self._unlogged_steps:  # seconds for each step, although not every step has a rollout
            self.record({phase: seconds / self._unlogged_steps for phase, seconds in self._seconds.items()})
            self._seconds, self._unlogged_steps = defaultdict(float, dict.fromkeys(self._seconds, 0.0)), 0
        super().log(logs, start_time)

    def save_checkpoint(self) -> None:
        write_checkpoint(self)
        self._saved_step = self.state.global_step
