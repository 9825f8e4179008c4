"""What lets a trainer stop at any moment, and go on as if it never had."""

import shutil
import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers import set_seed

from grpokit.console import is_main_rank
from grpokit.errors import RunError
from grpokit.files import explained_writing
from grpokit.models.weights import gather_trained, load_weights, write_weights
from grpokit.scoring.rewards import RewardError
from grpokit.signals import Stopped, stop_together
from grpokit.storage.checkpoints import Checkpoints
from grpokit.types import Model
from grpokit.upstream.workarounds import load_onto_numbered_cpus, without_pickled_code

if TYPE_CHECKING:
    from transformers import Trainer
else:
    Trainer = object


MAX_SCALER_SKIPS = 20  # in float16, the loss scaler skips steps until it has found its scale


class Resumable(Trainer):
    """Mix it into a `Trainer` that has a `run_config`, ahead of it.

    Weights change only at the very end of a step. So a step can be abandoned, and the run saved as it began.
    """

    held_out_score: dict[str, Any] | None = None  # of the step that has just ended, for its checkpoint
    _begun: tuple[int, dict[str, Any]] | None = None  # the latest step to begin, and the loop's state then
    _saved_step = 0
    _bad_steps = 0  # in a row, whose gradient was not finite

    def loop_state(self) -> dict[str, Any]:
        """Whatever else this rank needs to go on, as tensors and plain values."""
        return {}

    def set_loop_state(self, state: dict[str, Any]) -> None:
        """Take back what `loop_state` returned."""

    def train(self, resume_from_checkpoint: str | None = None, **kwargs: Any) -> Any:
        if resume_from_checkpoint:
            folder = Path(resume_from_checkpoint)
            load_onto_numbered_cpus()
            load_weights(self.model, folder)  # now, before they are sharded
            self.set_loop_state(torch.load(self._state_file(folder), self.args.device, weights_only=True))
            self._saved_step = int(folder.name.rpartition("-")[2])
        try:
            return super().train(resume_from_checkpoint, **kwargs)
        except (Stopped, RewardError) as error:  # every rank raises these together
            if (step := self.state.global_step) > self._saved_step:
                self._save_checkpoint(self.model, None)
            command = "the same command without --overwrite" if self.run_config.overwrite else "the same command"
            saved = f"The run is saved at step {step}; {command} continues it."
            raise type(error)(f"{str(error) or 'Stopped.'} {saved if step else 'No step was taken.'}") from error

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        step = self.state.global_step
        if self._begun is None or self._begun[0] != step:
            self._begun, self.held_out_score = (step, self.loop_state()), None
            # Each step has a seed of its own, so no random state needs saving, and no two ranks sample alike.
            set_seed(zlib.crc32(f"{self.args.seed} {step} {self.args.process_index}".encode()))
            stop_together()
        return self.learn(*args, **kwargs)

    def learn(self, *args: Any, **kwargs: Any) -> Tensor:
        """What `training_step` does, once the step has begun."""
        return super().training_step(*args, **kwargs)

    def _state_file(self, folder: Path) -> Path:
        return folder / f"loop_state_{self.args.process_index}.pt"

    def _save_checkpoint(self, model: Model, trial: Any) -> None:
        step, checkpoints = self.state.global_step, Checkpoints(Path(self.args.output_dir))
        state = self._begun[1] if self._begun and self._begun[0] == step else self.loop_state()
        weights, partial = gather_trained(self.model), checkpoints.partial(step)
        try:
            with explained_writing(checkpoints.folder):
                if is_main_rank():
                    checkpoints.start(step)
                    write_weights(self.model, weights, partial)
                    if self.run_config.full_finetuning:  # so that the checkpoint can be a model_name
                        self.processing_class.save_pretrained(partial)
                    self.state.save_to_json(str(partial / "trainer_state.json"))
                self.accelerator.wait_for_everyone()
                self._save_optimizer_and_scheduler(str(partial))
                self._save_scaler(str(partial))
                torch.save(state, self._state_file(partial))
                self.accelerator.wait_for_everyone()
                if is_main_rank():
                    length = [self.args.max_steps, self.args.num_train_epochs]
                    ends = length if self.control.should_training_stop else None
                    checkpoints.commit(step, self.args.world_size, score=self.held_out_score, ends_run_of=ends)
                    checkpoints.prune(self.run_config.save_total_limit)
        except RunError:
            shutil.rmtree(partial, ignore_errors=True)
            raise
        self.accelerator.wait_for_everyone()
        self._saved_step = step

    def _load_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        """`train` has loaded the weights."""

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: Any) -> Any:
        with without_pickled_code(self.is_deepspeed_enabled):
            prepared = super()._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)
        self.state.compute_steps(self.args, max_steps)  # save_steps and logging_steps may have changed
        if isinstance(schedule := self.lr_scheduler, torch.optim.lr_scheduler.LambdaLR):
            # The saved rate belongs to the saved schedule, which a higher max_steps has stretched.
            schedule._last_lr = [
                rate * factor(schedule.last_epoch)
                for rate, factor in zip(schedule.base_lrs, schedule.lr_lambdas, strict=True)
            ]
            for group, rate in zip(schedule.optimizer.param_groups, schedule._last_lr, strict=True):
                group["lr"] = rate
        return prepared

    def _get_grad_norm(self, model: Model, grad_norm: Any = None) -> Any:
        """Runs just before the optimiser's step. DeepSpeed has stepped by now, unless the gradient was not finite."""
        grad_norm = super()._get_grad_norm(model, grad_norm)
        is_finite = model.was_step_applied() if self.is_deepspeed_enabled else torch.as_tensor(grad_norm).isfinite()
        self._bad_steps = 0 if is_finite else self._bad_steps + 1
        if self._bad_steps > (MAX_SCALER_SKIPS if self.args.fp16 else 0):
            raise RunError(
                f"The gradient of step {self.state.global_step + 1} is not finite, so it was not applied. Start a new "
                "run with a lower learning_rate or a wider dtype; init_adapter can name a checkpoint of this one."
            )
        return grad_norm
