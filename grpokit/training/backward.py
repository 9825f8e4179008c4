"""Run a step's passes forward and backward, although each rank may have another number of them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from accelerate.utils import gather_object
from torch import Tensor

from grpokit.models.packing import layout_attention
from grpokit.models.weights import is_sharded
from grpokit.signals import stop_together
from grpokit.training.fused import fused_layers
from grpokit.types import Model
from grpokit.upstream.workarounds import local_metrics

Pass = TypeVar("Pass")


@contextmanager
def _accumulating(trainer: Any, model: Model) -> Iterator[None]:
    """Around a pass that is not the last: DDP must not average yet, and DeepSpeed must not step."""
    accelerator = trainer.accelerator
    ends_step, accelerator.sync_gradients = accelerator.sync_gradients, False
    try:
        with nullcontext() if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled else accelerator.no_sync(model):
            yield
    finally:
        accelerator.sync_gradients = ends_step


def backward_passes(
    trainer: Any, model: Model, passes: list[Pass], filler: Pass, loss_of: Callable[[Pass, bool], Tensor]
) -> Tensor:
    """Return the sum of the losses. `loss_of` is told whether its pass counts, and gives 0 times the loss if not.

    Every rank runs as many passes, and at least one: the optimiser must see zeros, not missing gradients.
    """
    count = max(1, *gather_object([len(passes)]))
    total = torch.zeros((), device=trainer.args.device)
    for index, rows in enumerate(passes + [filler] * (count - len(passes))):
        stop_together()
        with (
            _accumulating(trainer, model) if index + 1 < count else nullcontext(),
            layout_attention(trainer.model) if trainer.token_budget else nullcontext(),
            nullcontext() if is_sharded(trainer.model) else fused_layers(trainer.model),
        ):
            with trainer.compute_loss_context_manager(), local_metrics(trainer.accelerator):
                loss = loss_of(rows, index < len(passes))
            trainer.accelerator.backward(loss, **({"scale_wrt_gas": False} if trainer.is_deepspeed_enabled else {}))
        total += loss.detach()
    return total
