"""AdaLoRA: PEFT's layers and its ranking of directions, driven so that a run resumes exactly.

Pruning sets a direction's scale to zero, and removes nothing. So every checkpoint has the same shape.
"""

from typing import Any

import torch
from peft import AdaLoraConfig
from torch import Tensor
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from grpokit.types import Model, State

ORTHOGONALITY_WEIGHT = 0.5  # PEFT's default
_STATISTICS = ("ipt", "exp_avg_ipt", "exp_avg_unc")


def adalora_config(lora_options: dict[str, Any]) -> AdaLoraConfig:
    """Return AdaLoRA's config. `Pruner` adds the schedule and the penalty, which PEFT adds only to the model's loss."""
    options = dict(lora_options)
    rank = options.pop("r")
    options["lora_alpha"] *= 2  # it is divided by the starting rank
    return AdaLoraConfig(**options, init_r=2 * rank, target_r=rank, total_step=1, orth_reg_weight=0)


class Pruner(TrainerCallback):
    """A callback that prunes AdaLoRA's directions from a tenth of the run to four fifths, and then keeps the rest."""

    def __init__(self, model: Model) -> None:
        self._model = model.get_base_model()
        self._allocator = model.base_model.rankallocator
        self._kept: dict[str, list[bool]] | None = None

    def penalty(self) -> Tensor:
        """Return how far each layer's directions are from orthonormal, which is what lets their scales rank them."""
        named = [(name, value) for name, value in self._model.named_parameters() if value.requires_grad]
        factors = [(name, value) for name, value in named if "lora_E" not in name]
        grams = [value @ value.T if "lora_A" in name else value.T @ value for name, value in factors]
        identity = torch.eye(len(grams[0]), device=grams[0].device)
        return ORTHOGONALITY_WEIGHT * torch.linalg.matrix_norm(torch.stack(grams) - identity).mean()

    def state(self) -> State:
        return {name: dict(getattr(self._allocator, name)) for name in _STATISTICS} | {"kept": self._kept}

    def set_state(self, state: State) -> None:
        self._kept = state["kept"]
        vars(self._allocator).update({name: state[name] for name in _STATISTICS})

    def on_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        allocator = self._allocator
        schedule = allocator.peft_config
        schedule.total_step = state.max_steps
        schedule.tinit = state.max_steps // 10
        schedule.tfinal = state.max_steps // 5
        if self._kept:
            allocator.mask_using_rank_pattern(self._model, self._kept)
        elif not getattr(kwargs["optimizer"], "step_was_skipped", False):
            allocator.update_ipt(self._model)
            budget = allocator.budget_schedule(state.global_step + 1)[0]
            if budget < allocator.init_bgt:
                kept = allocator.mask_to_budget(self._model, budget)
                self._kept = kept if budget == allocator.target_bgt else None
