"""The proofs of the update, before its first step: the packed gradient, the faster layout, and the largest pass."""

import gc
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from grpokit.console import note
from grpokit.data.examples import Example, example_of, with_images
from grpokit.data.passes import plan_examples
from grpokit.data.turns import images_of
from grpokit.errors import InputError
from grpokit.models.packing import layout_attention
from grpokit.models.plan import token_budget
from grpokit.models.proofs import ProofError
from grpokit.models.shards import is_sharded
from grpokit.models.source import sequence_limit
from grpokit.rollout.agreement import PROBE_TEXT
from grpokit.training.fused import fused_layers
from grpokit.training.update import forward
from grpokit.upstream.workarounds import back_to_training

if TYPE_CHECKING:
    from grpokit.training.base import RecipeTrainer

GRADIENT, SPEED, MEMORY = "packed gradient", "packed speed", "largest pass"
MAX_GRADIENT_ERROR = {True: 0.01, False: 0.3}  # as a share of its norm, by whether all arithmetic is in float32
MIN_GAIN = 1.25  # that the padded layout needs, so that noise does not choose it


@contextmanager
def _as_in_an_update(trainer: "RecipeTrainer") -> Iterator[None]:
    """Put the model in its mode of training, with checkpointing, but with no dropout. No gradient is left behind."""
    model, args, was_training = trainer.model, trainer.args, trainer.model.training
    back_to_training(model, args.gradient_checkpointing)
    if args.gradient_checkpointing and not model.is_gradient_checkpointing:
        model.gradient_checkpointing_enable(args.gradient_checkpointing_kwargs)
    model.train()
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.eval()
    try:
        yield
    finally:
        model.zero_grad()
        model.train(was_training)


def _backward(trainer: "RecipeTrainer", examples: list[Example], packed: bool) -> None:
    with layout_attention(trainer.model) if packed else nullcontext(), fused_layers(trainer.model):
        logprobs = forward(trainer, trainer.model, examples, packed).log_probs
        (logprobs * torch.linspace(-0.5, 1, len(logprobs), device=logprobs.device)).mean().backward()


def _gradient(trainer: "RecipeTrainer", examples: list[Example], packed: bool) -> Tensor:
    """Return the gradient, or the first few values of it for each large weight."""
    with _as_in_an_update(trainer):
        _backward(trainer, examples, packed)
        gradients = [each.grad for each in trainer.model.parameters() if each.grad is not None]
        return torch.cat([each.flatten()[: 2**16].float() for each in gradients])


def _prove_gradient(trainer: "RecipeTrainer") -> str:
    ids = trainer.codec.tokenizer(f"{PROBE_TEXT} pieces of fruit, so that is the answer.")["input_ids"][:20]
    examples = [example_of(ids[:4], rest) for rest in (ids[4:], ids[4:7] + ids[1:6], ids[9:13])]
    packed, padded = (_gradient(trainer, examples, each) for each in (True, False))
    error = float((packed - padded).norm() / padded.norm().clamp(min=1e-20))
    is_exact = trainer.plan.dtype == "float32" and not (trainer.plan.halves_frozen_layers or trainer.args.tf32)
    if not error <= MAX_GRADIENT_ERROR[is_exact and not trainer.run_config.load_in_8bit]:
        raise ProofError(f"the packed gradient differs from the padded one by {error:.0%}")
    return f"within {error:.2%} of the padded one"


def _made_up(trainer: "RecipeTrainer", count: int, seed: int) -> list[int]:
    """Return tokens that stand in for text, where only their number matters."""
    return random.Random(seed).choices(trainer.codec.tokenizer(PROBE_TEXT, add_special_tokens=False).input_ids, k=count)


def _prove_speed(trainer: "RecipeTrainer") -> str:
    """Time both layouts on the first prompts of the data, with replies of uneven lengths."""
    config, examples = trainer.run_config, list[Example]()
    longest = min(config.max_completion_length, 256)
    for row in trainer.train_rows[: max(1, min(config.rows_per_step, 16 // config.group_size))]:
        (prompt,) = trainer.codec.encode([row["prompt"]])
        for number in range(len(examples), len(examples) + config.group_size):
            reply = _made_up(trainer, random.Random(number).randint(1 + longest // 4, longest), number)
            examples.append(with_images(example_of(prompt, reply), list(images_of(row["prompt"]))))
    seconds = {}
    for packed in (True, False, True, False):  # the first of each compiles its kernels
        with _as_in_an_update(trainer):
            started, most_rows = time.perf_counter(), None if packed else config.per_device_train_batch_size
            for part in plan_examples(examples, trainer.plan.token_budget, most_rows):
                _backward(trainer, part, packed)
            torch.ones((), device=trainer.args.device).item()  # it waits for the device
            seconds[packed] = time.perf_counter() - started
    finding = f"a batch takes {seconds[True]:.2f} s packed, and {seconds[False]:.2f} s padded"
    if seconds[True] > MIN_GAIN * seconds[False]:
        raise ProofError(finding)
    return finding


def _largest_pass(trainer: "RecipeTrainer", budget: int) -> list[Example]:
    """Return sequences of the greatest length that fill one pass, as far as a step has so many."""
    config, length = trainer.run_config, sequence_limit(trainer.run_config, trainer.model.config)
    rows = config.per_device_train_batch_size * (config.gradient_accumulation_steps if trainer.token_budget else 1)
    count = max(1, min(rows, budget // length))
    return [example_of(_made_up(trainer, 1, 0), _made_up(trainer, length - 1, seed)) for seed in range(count)]


def _fit_memory(trainer: "RecipeTrainer") -> str:
    """Take the largest pass, and halve the budget until it fits."""
    config, plan = trainer.run_config, trainer.plan
    while True:
        examples = _largest_pass(trainer, plan.token_budget)
        tokens = sum(len(example["input_ids"]) for example in examples)
        try:
            with _as_in_an_update(trainer):
                _backward(trainer, examples, bool(trainer.token_budget))
            return f"{tokens:,} tokens fit"
        except torch.OutOfMemoryError:
            if config.max_tokens_per_pass or len(examples) == 1:
                raise ProofError(f"a pass of {tokens:,} tokens does not fit in memory") from None
        gc.collect()
        torch.cuda.empty_cache()
        plan.token_budget = max(tokens // 2, sequence_limit(config, trainer.model.config))
        note(f"A pass of {tokens:,} tokens does not fit in memory, so passes hold up to {plan.token_budget:,}.")


def runs_costly_proofs(device: str) -> bool:
    """Say whether to time passes and fill the memory. On a CPU, packing always wins and passes are small."""
    return device == "cuda"


def settle_layout(trainer: "RecipeTrainer") -> None:
    """Set the trainer's `token_budget`, which is None where passes are padded. Every rank calls this.

    Sharded weights take no backward pass before the loop has wrapped them, so only their forward pass is proved.
    """
    config, plan = trainer.run_config, trainer.plan
    plan.token_budget = token_budget(config, plan.device)  # the lengths of the rows are known by now
    prove, packs = plan.proofs.prove, config.packing
    is_whole = not (plan.shards_weights or is_sharded(trainer.model))
    is_costly = is_whole and runs_costly_proofs(plan.device) and not config.is_finishing
    reason = trainer.sampler.why_not_packed or (None if trainer.regroups else "the loss has an entropy or router term")
    if packs and is_whole and not reason:
        reason = prove(GRADIENT, partial(_prove_gradient, trainer))
    if packs and is_costly and trainer.train_rows and not reason:
        reason = prove(SPEED, partial(_prove_speed, trainer))
    if packs and reason:
        note(f"The update takes the plain, padded path, because {reason}.")
    trainer.token_budget = plan.token_budget if packs and not reason else None
    if is_costly:
        if reason := prove(MEMORY, partial(_fit_memory, trainer)):
            raise InputError(
                f"The largest pass of this run fails: {reason}. Lower max_tokens_per_pass, max_seq_length or "
                "gpu_memory_utilization, or set gradient_checkpointing."
            )
        trainer.token_budget = trainer.token_budget and plan.token_budget
