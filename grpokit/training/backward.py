"""Run a step's passes forward and backward, although each rank may have another number of them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from grpokit.data.examples import Example
from grpokit.data.passes import stretch_passes
from grpokit.models.heap import releasing_freed_memory
from grpokit.models.packing import layout_attention
from grpokit.ranks import evened
from grpokit.signals import stop_together
from grpokit.training.fused import fused_layers
from grpokit.types import Model
from grpokit.upstream.workarounds import back_to_training

if TYPE_CHECKING:
    from grpokit.training.base import RecipeTrainer


class Pass(NamedTuple):
    examples: list[Example]
    loss: Callable[[], Tensor]  # runs them forward, and gives their part of the step's loss


@contextmanager
def _accumulating(trainer: "RecipeTrainer", model: Model) -> Iterator[None]:
    """Around a pass that is not the last: DDP must not average yet, and DeepSpeed must not step."""
    accelerator = trainer.accelerator
    accelerator.sync_gradients = False
    try:
        with nullcontext() if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled else accelerator.no_sync(model):
            yield
    finally:
        accelerator.sync_gradients = True


def backward_passes(trainer: "RecipeTrainer", model: Model, passes: list[Pass], filler: Pass) -> Tensor:
    """Return the sum of the losses. `filler` adds nothing, and evens out the ranks' numbers of passes.

    It also runs where there is no pass at all: the optimiser must see zeros, not missing gradients.
    """
    budget, device = trainer.token_budget, trainer.args.device
    back_to_training(trainer.model, trainer.args.gradient_checkpointing)
    model.train()
    # A long prompt stretches its passes over the budget, and then memory matters more than page faults.
    is_stretched = budget and device.type == "cpu" and any(stretch_passes(each.examples, budget) for each in passes)
    total, evened_passes = torch.zeros((), device=device), evened(passes, filler)
    with trainer.timed("update"), releasing_freed_memory() if is_stretched else nullcontext():
        for number, each in enumerate(evened_passes, 1):
            stop_together()
            with (
                _accumulating(trainer, model) if number < len(evened_passes) else nullcontext(),
                layout_attention(trainer.model) if budget else nullcontext(),
                fused_layers(trainer.model, trainer.plan.bfloat16_backward),
            ):
                with trainer.compute_loss_context_manager():
                    loss = each.loss() * (number <= len(passes))
                trainer.accelerator.backward(loss, **({"scale_wrt_gas": False} if trainer.is_deepspeed_enabled else {}))
            total += loss.detach()
    return total
