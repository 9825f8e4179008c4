"""Every override of a private method of another library. They are why transformers, TRL and vLLM are pinned exactly.

Each hands over to a method of ours with a plain name, so that no other file depends on a private one.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import TYPE_CHECKING, Any
from unittest import mock

import torch
from accelerate import DistributedType, PartialState
from torch import Tensor

from grpokit.types import Dataset, Model
from grpokit.upstream.workarounds import without_pickled_code

if TYPE_CHECKING:
    from transformers import Trainer
else:
    Trainer = object


class TrainerOverrides(Trainer):
    """A mixin that overrides private methods of transformers' `Trainer`. List it before TRL's trainer in the bases."""

    # These are the learning rates that the schedule was made with, before a checkpoint replaced them.
    _peak_rates: list[float] | None = None

    def save_checkpoint(self) -> None:
        raise NotImplementedError

    def check_gradient(self, is_finite: bool) -> None:
        """Check the gradient before the optimiser's step. DeepSpeed has stepped by now, unless it was not finite."""
        raise NotImplementedError

    def save_optimiser(self, folder: str) -> None:
        self._save_optimizer_and_scheduler(folder)
        self._save_scaler(folder)

    def release(self) -> None:
        """Take DeepSpeed's hooks and its float32 copies off the model, so that another trainer can have it."""
        self.accelerator.free_memory()
        for parameter in self.model.parameters():
            for name in ("_hp_mapping", "_z3_optimizer"):
                vars(parameter).pop(name, None)
        self.model.zero_grad()
        for name in ("model_wrapped", "optimizer", "lr_scheduler", "deepspeed", "callback_handler"):
            setattr(self, name, None)

    def _save_checkpoint(self, model: Model, trial: object) -> None:
        self.save_checkpoint()

    def _load_from_checkpoint(self, *args: object, **kwargs: object) -> None:
        """Do nothing, because our `train` has loaded the weights."""

    def _prepare_dataset(self, dataset: Dataset, *args: object, **kwargs: object) -> Dataset:
        """Leave the data set alone, which TRL's SFT and DPO trainers would tokenise. Ours use a feed."""
        return dataset

    def _prepare_for_training(self, max_steps: int, *args: object, **kwargs: object) -> object:
        """Keep a resumed run's own settings, where transformers would restore its checkpoint's."""
        with without_pickled_code(self.is_deepspeed_enabled):
            prepared = super()._prepare_for_training(max_steps, *args, **kwargs)
        self.state.compute_steps(self.args, max_steps)  # save_steps and logging_steps may have changed
        self.refresh_rates()  # the saved rate belongs to the saved schedule, which may have had other steps or rates
        return prepared

    def create_scheduler(self, num_training_steps: int, optimizer: object = None) -> Any:
        is_new = self.lr_scheduler is None
        schedule = super().create_scheduler(num_training_steps, optimizer)
        if is_new:
            self._peak_rates = getattr(schedule, "base_lrs", None)
        return schedule

    def refresh_rates(self) -> None:
        """Give the optimiser the rate that the schedule calls for at this step."""
        schedule = self.lr_scheduler
        if isinstance(schedule, torch.optim.lr_scheduler.LambdaLR):
            schedule.base_lrs = list(self._peak_rates or ())
            schedule._last_lr = [
                rate * factor(schedule.last_epoch)
                for rate, factor in zip(schedule.base_lrs, schedule.lr_lambdas, strict=True)
            ]
            for group, rate in zip(schedule.optimizer.param_groups, schedule._last_lr, strict=True):
                group["lr"] = rate
        elif self._peak_rates is None:  # this schedule follows the loss, and goes on from the saved rate
            for group in self.optimizer.param_groups:
                group["lr"] = min(group["lr"], self.args.learning_rate)

    def _get_grad_norm(self, model: Model, grad_norm: Tensor | float | None = None) -> Tensor | float | None:
        grad_norm = super()._get_grad_norm(model, grad_norm)
        is_finite = model.was_step_applied() if self.is_deepspeed_enabled else torch.as_tensor(grad_norm).isfinite()
        self.check_gradient(bool(is_finite))
        return grad_norm


def _model_runner(llm: Any) -> Any:
    return llm.llm_engine.model_executor.driver_worker.model_runner


def can_report_unfiltered(llm: object) -> bool:
    """Say whether vLLM can report log-probabilities before its filters, which it can only in this process."""
    with suppress(AttributeError):
        return _model_runner(llm).sampler.logprobs_mode == "processed_logprobs"
    return False


@contextmanager
def reporting_unfiltered(llm: object, temperature: float) -> Iterator[None]:
    """Have vLLM 0.31 report log-probabilities after the temperature and before the filters, which no option does.

    Inside the block, vLLM reports raw log-probabilities, and the model itself divides its logits by the temperature.
    So the caller must sample with a temperature of 1.
    """
    runner = _model_runner(llm)
    model = runner.get_model()
    samplers = [runner.sampler, getattr(runner.sampler, "topk_topp_sampler", None)]
    compute_logits = model.compute_logits

    def tempered_logits(hidden: Tensor) -> Tensor:
        return compute_logits(hidden).float() / temperature

    with ExitStack() as stack:
        for sampler in filter(None, samplers):
            stack.enter_context(mock.patch.object(sampler, "logprobs_mode", "raw_logprobs"))
        stack.enter_context(mock.patch.object(model, "compute_logits", tempered_logits))
        yield


@cache
def shard_on_cpus() -> None:
    """accelerate 1.16 starts FSDP and DeepSpeed on accelerators only. Have it take gloo ranks for GPUs."""
    os.environ.update(ACCELERATE_TORCH_DEVICE="cpu", DS_ACCELERATOR="cpu")
    PartialState._prepare_backend = lambda *args, **kwargs: ("gloo", DistributedType.MULTI_GPU)


@contextmanager
def taking_several_images() -> Iterator[None]:
    """Unsloth 2026.10 starts vLLM with a limit of one image for each prompt, and has no option for it."""
    from unsloth_zoo import vllm_utils

    original = vllm_utils._get_multimodal_engine_args

    def without_limit(config: object, is_vision_model: bool) -> dict[str, Any]:
        arguments = original(config, is_vision_model)
        if is_vision_model:
            del arguments["limit_mm_per_prompt"]["image"]
        return arguments

    with mock.patch.object(vllm_utils, "_get_multimodal_engine_args", without_limit):
        yield
