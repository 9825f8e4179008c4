"""What the trainers of all recipes share."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import PrinterCallback

from grpokit.config.keys import SharedConfig
from grpokit.console import note
from grpokit.errors import InputError
from grpokit.models.adalora import Pruner
from grpokit.models.head import ChunkedLogProbs
from grpokit.models.libraries import captured_output
from grpokit.models.plan import Plan
from grpokit.models.source import explained_vllm_start
from grpokit.rollout.linear import why_no_cpu_kernels
from grpokit.rollout.sampler import Sampler
from grpokit.scoring.rewards import Reward
from grpokit.training.resumable import Resumable
from grpokit.types import Model
from grpokit.upstream.workarounds import adapter_kept_as_it_is, supply_logprob_function


class RecipeTrainer(Resumable):
    """Mix it into one of TRL's trainers, ahead of it. A subclass sets the attributes that `Run` reads."""

    sampler: Sampler
    rewards: list[Reward]
    token_budget: int | None  # of a packed pass; None keeps the model's padded forward pass

    def __init__(self, config: SharedConfig, *, model: Model, **trl: Any) -> None:
        self.run_config = config
        self.latest_samples: list[dict[str, Any]] = []  # these two are of the step in hand, for the run folder
        self.latest_kept: list[dict[str, Any]] = []
        self._seconds: dict[str, float] = defaultdict(float)  # by phase, since the last log
        supply_logprob_function(model.device, ChunkedLogProbs)
        with captured_output(config.verbose), explained_vllm_start(), adapter_kept_as_it_is(model):
            super().__init__(model=model, **trl)
        self.remove_callback(PrinterCallback)
        self._pruner = Pruner(model) if config.use_adalora else None
        if self._pruner:
            self.add_callback(self._pruner)

    def announce(self, plan: Plan) -> None:
        config = self.run_config
        base = ", a 4-bit base" if config.load_in_4bit else ", an 8-bit base" if config.load_in_8bit else ""
        note(
            f"Training on {plan.device} with backend {plan.backend}, dtype {plan.dtype}{base} "
            f"and rollout_engine {self.sampler.engine.name}."
        )
        wants_kernels = config.samples_in_training and (plan.device, self.sampler.engine.name) == ("cpu", "native")
        if wants_kernels and (reason := why_no_cpu_kernels(self.model)):
            note(f"Rollouts run the model's own layers, and not the CPU kernels, because {reason}.")

    def record(self, metrics: dict[str, float]) -> None:
        """The next line of the log has the mean of what was recorded under each name."""
        for name, value in metrics.items():
            self._metrics["train"][name].append(value)

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._seconds[f"time/{phase}"] += time.perf_counter() - started

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> Any:
        if self.control.should_log and (steps := self.state.global_step - self._globalstep_last_logged):
            for phase, seconds in self._seconds.items():  # for each step, although not every step has a rollout
                self._metrics["train"][phase], self._seconds[phase] = [seconds / steps], 0.0
        return super()._maybe_log_save_evaluate(*args, **kwargs)

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        loss = super().training_step(*args, **kwargs)
        if self._pruner and self.accelerator.sync_gradients:  # the same on every rank, so it needs no averaging
            self.accelerator.backward(self._pruner.penalty())
        return loss

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        is_new, floor = self.lr_scheduler is None, self.run_config.min_learning_rate / self.args.learning_rate
        schedule = super().create_scheduler(num_training_steps, optimizer)
        if is_new and floor:
            if not isinstance(schedule, torch.optim.lr_scheduler.LambdaLR):
                raise InputError("min_learning_rate does not apply to this lr_scheduler_type. Use cosine or linear.")
            warmup = self.args.get_warmup_steps(num_training_steps)

            def raised(factor: Callable[[int], float]) -> Callable[[int], float]:
                return lambda step: factor(step) if step < warmup else floor + (1 - floor) * factor(step)

            schedule.lr_lambdas = list(map(raised, schedule.lr_lambdas))
        return schedule

    def loop_state(self) -> dict[str, Any]:
        return {"pruner": self._pruner.state()} if self._pruner else {}

    def set_loop_state(self, state: dict[str, Any]) -> None:
        if self._pruner:
            self._pruner.set_state(state.pop("pruner"))
