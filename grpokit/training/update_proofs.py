"""Try the update out before the first step.

The proofs show whether the packed gradient equals the padded one, which of the two layouts is faster, and whether the
largest micro-batch fits in memory.
"""

import gc
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from grpokit.config.shared_config import SharedConfig
from grpokit.console import note
from grpokit.cpu.fused_layers import fused_layers
from grpokit.data.problems import Problem
from grpokit.data.turns import images_of
from grpokit.engines.engine_proofs import PROBE_TEXT
from grpokit.errors import InputError
from grpokit.forward.micro_batches import plan_examples
from grpokit.forward.packing import layout_attention
from grpokit.models.plan import token_budget
from grpokit.models.proofs import ProofError
from grpokit.models.source import sequence_limit
from grpokit.tokens.examples import Example, example_of, with_images
from grpokit.training.micro_batch_runner import MicroBatchRunner
from grpokit.upstream.model_parts import is_sharded
from grpokit.upstream.workarounds import back_to_training

GRADIENT, SPEED, MEMORY = "packed gradient", "packed speed", "largest pass"
MAX_GRADIENT_ERROR = {True: 0.01, False: 0.3}  # as a share of its norm, by whether all arithmetic is in float32
MIN_GAIN = 1.25  # the speed-up that the padded layout needs, so that noise does not choose it


@contextmanager
def _as_in_an_update(runner: MicroBatchRunner) -> Iterator[None]:
    """Put the model in training mode, with gradient checkpointing but no dropout. No gradient is left behind."""
    model, args = runner.policy, runner.args
    was_training = model.training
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


def _backward(runner: MicroBatchRunner, examples: list[Example], packed: bool) -> None:
    with layout_attention(runner.policy) if packed else nullcontext(), fused_layers(runner.policy):
        logprobs = runner.forward(runner.policy, examples, packed).log_probs
        weights = torch.linspace(-0.5, 1, len(logprobs), device=logprobs.device)
        (logprobs * weights).mean().backward()


def _gradient(runner: MicroBatchRunner, examples: list[Example], packed: bool) -> Tensor:
    """Return the gradient, or the first few values of it for each large weight."""
    with _as_in_an_update(runner):
        _backward(runner, examples, packed)
        gradients = [parameter.grad for parameter in runner.policy.parameters() if parameter.grad is not None]
        return torch.cat([gradient.flatten()[: 2**16].float() for gradient in gradients])


def _prove_gradient(runner: MicroBatchRunner, config: SharedConfig) -> str:
    ids = runner.codec.tokenizer(f"{PROBE_TEXT} pieces of fruit, so that is the answer.")["input_ids"][:20]
    examples = [example_of(ids[:4], rest) for rest in (ids[4:], ids[4:7] + ids[1:6], ids[9:13])]
    packed = _gradient(runner, examples, True)
    padded = _gradient(runner, examples, False)
    error = float((packed - padded).norm() / padded.norm().clamp(min=1e-20))
    # Frozen layers may be in 16 bits although the plan says float32: on a CPU, and for some families under Unsloth.
    is_head_exact = runner.policy.get_output_embeddings().weight.dtype == torch.float32
    is_exact = runner.plan.dtype == "float32" and is_head_exact and not runner.args.tf32
    max_error = MAX_GRADIENT_ERROR[is_exact and not config.load_in_8bit]
    if not error <= max_error:  # an error of NaN fails too
        raise ProofError(f"the packed gradient differs from the padded one by {error:.0%}")
    return f"within {error:.2%} of the padded one"


def _made_up(runner: MicroBatchRunner, count: int, seed: int) -> list[int]:
    """Return tokens that stand in for text, where only their number matters."""
    tokens = runner.codec.tokenizer(PROBE_TEXT, add_special_tokens=False).input_ids
    return random.Random(seed).choices(tokens, k=count)


def _prove_speed(runner: MicroBatchRunner, config: SharedConfig, rows: list[Problem]) -> str:
    """Time both layouts on the first prompts of the data, with replies of uneven lengths."""
    examples: list[Example] = []
    longest = min(config.max_completion_length, 256)
    prompt_count = max(1, min(config.rows_per_step, 16 // config.group_size))
    for row in rows[:prompt_count]:
        (prompt,) = runner.codec.encode([row["prompt"]])
        for number in range(len(examples), len(examples) + config.group_size):
            length = random.Random(number).randint(1 + longest // 4, longest)
            reply = _made_up(runner, length, number)
            examples.append(with_images(example_of(prompt, reply), list(images_of(row["prompt"]))))
    seconds = {}
    for packed in (True, False, True, False):  # the first run of each layout compiles its kernels
        with _as_in_an_update(runner):
            started = time.perf_counter()
            most_rows = None if packed else config.per_device_train_batch_size
            for micro_batch in plan_examples(examples, runner.plan.token_budget, most_rows):
                _backward(runner, micro_batch, packed)
            torch.ones((), device=runner.args.device).item()  # it waits for the device
            seconds[packed] = time.perf_counter() - started
    finding = f"a batch takes {seconds[True]:.2f} s packed, and {seconds[False]:.2f} s padded"
    if seconds[True] > MIN_GAIN * seconds[False]:
        raise ProofError(finding)
    return finding


def _largest_micro_batch(runner: MicroBatchRunner, config: SharedConfig, budget: int) -> list[Example]:
    """Return sequences of the greatest length that fill one micro-batch, as far as a step has so many."""
    length = sequence_limit(config, runner.policy.config)
    rows = config.per_device_train_batch_size * (config.gradient_accumulation_steps if runner.is_packed else 1)
    count = max(1, min(rows, budget // length))
    return [example_of(_made_up(runner, 1, 0), _made_up(runner, length - 1, seed)) for seed in range(count)]


def _fit_memory(runner: MicroBatchRunner, config: SharedConfig) -> str:
    """Run the largest micro-batch, and halve the token budget until it fits."""
    plan = runner.plan
    while True:
        examples = _largest_micro_batch(runner, config, plan.token_budget)
        tokens = sum(len(example["input_ids"]) for example in examples)
        try:
            with _as_in_an_update(runner):
                _backward(runner, examples, runner.is_packed)
            return f"{tokens:,} tokens fit"
        except torch.OutOfMemoryError:
            if config.max_tokens_per_pass or len(examples) == 1:
                raise ProofError(f"a pass of {tokens:,} tokens does not fit in memory") from None
        gc.collect()
        torch.cuda.empty_cache()
        plan.token_budget = max(tokens // 2, sequence_limit(config, runner.policy.config))
        note(f"A pass of {tokens:,} tokens does not fit in memory, so passes hold up to {plan.token_budget:,}.")


def runs_costly_proofs(device: str) -> bool:
    """Say whether to time the layouts and fill the memory. On a CPU, packing wins and micro-batches are small."""
    return device == "cuda"


def choose_layout(
    runner: MicroBatchRunner, config: SharedConfig, rows: list[Problem], why_padded: str | None
) -> int | None:
    """Return the token budget of a packed micro-batch, or None if they are to be padded. Every rank calls this.

    `why_padded` is a reason against packing that is known already. Sharded weights take no backward pass before the
    loop has wrapped them, so only their forward pass is proved.
    """
    plan, prove = runner.plan, runner.plan.proofs.prove
    plan.token_budget = token_budget(config, plan.device)  # the lengths of the rows are known by now
    is_whole = not (plan.shards_weights or is_sharded(runner.policy))
    is_costly = is_whole and runs_costly_proofs(plan.device) and not config.is_finishing
    if config.packing and is_whole and not why_padded:
        why_padded = prove(GRADIENT, partial(_prove_gradient, runner, config))
    if config.packing and is_costly and rows and not why_padded:
        why_padded = prove(SPEED, partial(_prove_speed, runner, config, rows))
    if config.packing and why_padded:
        note(f"The update takes the plain, padded path, because {why_padded}.")
    is_packed = config.packing and not why_padded
    if is_costly:
        why_failed = prove(MEMORY, partial(_fit_memory, replace(runner, is_packed=is_packed), config))
        if why_failed:
            raise InputError(
                f"The largest pass of this run fails: {why_failed}. Lower max_tokens_per_pass, max_seq_length or "
                "gpu_memory_utilization, or set gradient_checkpointing."
            )
    return plan.token_budget if is_packed else None
