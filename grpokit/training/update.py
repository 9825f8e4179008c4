"""The update that every recipe takes: split a step's examples into passes, and run each forward and backward.

However the examples fall into ranks and passes, the gradient is the same.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers.utils import ModelOutput

from grpokit.data.examples import Example, example_of, learnt_tokens, with_columns
from grpokit.data.passes import padded, stretch_passes
from grpokit.models.forward import IGNORED, token_logprobs
from grpokit.models.heap import releasing_freed_memory
from grpokit.models.packing import layout_attention
from grpokit.ranks import evened
from grpokit.signals import stop_together
from grpokit.training.fused import fused_layers
from grpokit.types import Model
from grpokit.upstream.workarounds import back_to_training, local_metrics

if TYPE_CHECKING:
    from grpokit.training.loop import StepTrainer


@dataclass
class Lesson:
    """Examples whose losses are averaged together. A step usually has one lesson."""

    own: list[Example]  # those that this rank learns from
    whole: list[Example]  # those that a mean over the lesson is taken over
    total: float  # what the size of a pass is divided by, to give its weight


def forward(
    trainer: "StepTrainer", model: Model, examples: list[Example], packed: bool | None = None, **options: Any
) -> ModelOutput:
    """Return `log_probs`, `entropy` and their kin for the learnt tokens, one example after another."""
    multiple = getattr(trainer.args, "pad_to_multiple_of", None) or 1
    inputs = padded(examples, trainer.codec, trainer.args.device, multiple)
    is_learnt = inputs["labels"][:, 1:] != IGNORED
    with trainer.accelerator.autocast():
        output = token_logprobs(model, bool(trainer.token_budget) if packed is None else packed, **inputs, **options)
    for name, values in list(output.items()):
        output[name] = values[is_learnt] if values.ndim == 2 else values
    return output


@torch.no_grad()
def measured(
    trainer: "StepTrainer", examples: list[Example], columns: Callable[[list[Example]], dict[str, Tensor]]
) -> list[Example]:
    """Add the columns that a function computes for each pass of these examples. Every rank calls this."""
    found, numbered = list(examples), [example | {"row": row} for row, example in enumerate(examples)]
    with trainer.timed("update"):
        for part in evened(trainer.split(numbered), []):
            stop_together()
            values = columns(part or [example_of([0], [0])])  # a rank with no pass left still has to meet the others
            for name, column in values.items() if part else ():
                for example, own in zip(part, column.split(list(map(learnt_tokens, part))), strict=True):
                    found[example["row"]] = with_columns(found[example["row"]], {name: own.tolist()})
    return found


@contextmanager
def _accumulating(trainer: "StepTrainer", model: Model) -> Iterator[None]:
    """Wrap a pass that is not the last, in which DDP must not average yet, and DeepSpeed must not step."""
    accelerator = trainer.accelerator
    accelerator.sync_gradients = False
    try:
        with nullcontext() if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled else accelerator.no_sync(model):
            yield
    finally:
        accelerator.sync_gradients = True


def update(trainer: "StepTrainer", model: Model, lessons: list[Lesson]) -> Tensor:
    """Leave the step's gradient on the model, and return its loss.

    Every rank runs as many passes, and one at least, so that the optimiser sees zeros and not missing gradients.
    A rank with fewer repeats a short example with a weight of 0.
    """
    passes = [
        (part, each, sum(map(trainer.size, part)) / each.total) for each in lessons for part in trainer.parts(each)
    ]
    budget, device, last = trainer.token_budget, trainer.args.device, lessons[-1]
    shortest = min(
        last.whole, key=lambda each: (not learnt_tokens(each), len(each["input_ids"])), default=trainer.filler
    )
    is_stretched = budget and device.type == "cpu" and any(stretch_passes(part, budget) for part, _, _ in passes)
    total, evened_passes = torch.zeros((), device=device), evened(passes, ([shortest], last, 0.0))
    back_to_training(trainer.model, trainer.args.gradient_checkpointing)
    model.train()
    # A long prompt stretches its passes over the budget, and then memory matters more than page faults.
    with trainer.timed("update"), releasing_freed_memory() if is_stretched else nullcontext():
        for number, (part, lesson, weight) in enumerate(evened_passes, 1):
            stop_together()
            is_shown = weight or (last.whole and number == 1)  # a filler supplies the metrics only if nothing else does
            with (
                _accumulating(trainer, model) if number < len(evened_passes) else nullcontext(),
                layout_attention(trainer.model) if budget else nullcontext(),
                fused_layers(trainer.model),
                local_metrics(trainer.accelerator) if trainer.regroups else nullcontext(),
                nullcontext() if is_shown else trainer.unrecorded(),
            ):
                with trainer.compute_loss_context_manager():
                    loss = trainer.pass_loss(model, part, weight, lesson)
                trainer.accelerator.backward(loss, **({"scale_wrt_gas": False} if trainer.is_deepspeed_enabled else {}))
            total += loss.detach()
    return total
