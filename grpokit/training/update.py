"""The update that every recipe takes: split minibatches into micro-batches, and run each forward and backward.

However the examples fall into ranks and micro-batches, the gradient is the same.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import DistributedType
from torch import Tensor

from grpokit.cpu.fused_layers import fused_layers
from grpokit.cpu.heap import releasing_freed_memory
from grpokit.forward.micro_batches import may_exceed_budget
from grpokit.forward.packing import layout_attention
from grpokit.ranks import pad_to_longest_rank
from grpokit.signals import stop_together
from grpokit.tokens.examples import Example, learnt_tokens
from grpokit.training.micro_batch_runner import MicroBatchRunner
from grpokit.types import Model, TrlConfig
from grpokit.upstream.workarounds import back_to_training, local_metrics


@dataclass
class Minibatch:
    """A set of examples whose losses are averaged together. A step usually has one minibatch."""

    local_examples: list[Example]  # those that this rank learns from
    global_examples: list[Example]  # those that the mean is taken over
    normaliser: float  # the size of a micro-batch is divided by this, to give its weight


@dataclass(frozen=True)
class Objective:
    """A recipe's loss, and the rules by which its examples are batched and weighted."""

    loss: Callable[[Model, list[Example], float, Minibatch], Tensor]  # a micro-batch's mean loss, times its weight
    size: Callable[[Example], int]  # the number of terms that an example adds to the mean
    micro_batches: Callable[[Minibatch], list[list[Example]]]  # returns the micro-batches that this rank runs
    filler: Example  # stands in where a step has no example
    is_separable: bool  # whether a minibatch may be split into micro-batches in any way


def local_share(examples: list[Example], args: TrlConfig) -> list[Example]:
    """Return this rank's share of the examples. Those that start alike stay together."""
    ordered = sorted(examples, key=lambda example: example["input_ids"])
    start = math.ceil(args.process_index * len(ordered) / args.world_size)
    end = math.ceil((args.process_index + 1) * len(ordered) / args.world_size)
    return ordered[start:end]


@contextmanager
def _accumulating(accelerator: Any, model: Model) -> Iterator[None]:
    """Wrap a micro-batch that is not the last, in which DDP must not average yet, and DeepSpeed must not step."""
    is_sharded = accelerator.distributed_type in (DistributedType.FSDP, DistributedType.DEEPSPEED)
    accelerator.sync_gradients = False
    try:
        with nullcontext() if is_sharded else accelerator.no_sync(model):
            yield
    finally:
        accelerator.sync_gradients = True


def update(runner: MicroBatchRunner, model: Model, objective: Objective, minibatches: list[Minibatch]) -> Tensor:
    """Leave the step's gradient on the model, which is the policy in its wrapper, and return the loss.

    Every rank runs as many micro-batches, and one at least, so that the optimiser sees zeros and not missing gradients.
    A rank with fewer repeats a short example with a weight of 0.
    """
    accelerator, device = runner.accelerator, runner.args.device
    last = minibatches[-1]
    work = [
        (examples, minibatch, sum(map(objective.size, examples)) / minibatch.normaliser)
        for minibatch in minibatches
        for examples in objective.micro_batches(minibatch)
    ]
    # A long prompt stretches its micro-batches over the budget, and then memory matters more than page faults.
    is_packed_on_cpu = runner.is_packed and device.type == "cpu"
    budget = runner.plan.token_budget
    is_stretched = is_packed_on_cpu and any(may_exceed_budget(examples, budget) for examples, _, _ in work)
    shortest = min(
        last.global_examples,
        key=lambda example: (not learnt_tokens(example), len(example["input_ids"])),
        default=objective.filler,
    )
    work = pad_to_longest_rank(work, ([shortest], last, 0.0))
    options = {"scale_wrt_gas": False} if accelerator.distributed_type == DistributedType.DEEPSPEED else {}

    total = torch.zeros((), device=device)
    back_to_training(runner.policy, runner.args.gradient_checkpointing)
    model.train()
    with (
        runner.log.timed("update"),
        fused_layers(runner.policy),
        releasing_freed_memory() if is_stretched else nullcontext(),
    ):
        for number, (examples, minibatch, weight) in enumerate(work, 1):
            stop_together()
            # A filler's metrics are logged only if this rank has no other micro-batch.
            is_logged = weight or (last.global_examples and number == 1)
            with (
                _accumulating(accelerator, model) if number < len(work) else nullcontext(),
                layout_attention(runner.policy) if runner.is_packed else nullcontext(),
                local_metrics(accelerator) if objective.is_separable else nullcontext(),
                nullcontext() if is_logged else runner.log.muted(),
            ):
                loss = objective.loss(model, examples, weight, minibatch)
                accelerator.backward(loss, **options)
            total += loss.detach()
    return total
