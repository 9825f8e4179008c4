"""Estimate a run's memory and disk from the model's shape, with no weights loaded."""

import io
import math
import shutil
from contextlib import redirect_stderr
from pathlib import Path

import psutil
import torch
from transformers import AutoModel
from transformers.modeling_utils import set_zero3_state

from grpokit.checks.finding import Finding
from grpokit.config.shared_config import SharedConfig
from grpokit.console import world_size
from grpokit.cpu.plain_layers import LLAMA_LIKE
from grpokit.models.adapters import is_target, lora_options
from grpokit.models.plan import Plan
from grpokit.models.source import model_class
from grpokit.types import ModelConfig

GB = 1e9
LIBRARIES = 0.9 * GB  # Python, torch and the logits of one chunk; on a GPU, the CUDA context instead
# Roughly what a layer keeps for one token's backward pass, in multiples of its width and of its MLP's.
KEPT = (15, 5)
KEPT_WHEN_FUSED = (13, 3)
LONG_TURN = 256  # tokens; few turns of an episode come near the limit on a reply


def model_size(config: SharedConfig, model_config: ModelConfig, frozen: list[ModelConfig]) -> dict[str, int]:
    """Count the parameters that the run holds. `frozen` has the configs of the frozen models beside the policy."""
    trust = {"trust_remote_code": config.trust_remote_code}
    with torch.device("meta"), set_zero3_state():  # or ZeRO 3 would share out weights that do not exist
        model = model_class(config).from_config(model_config, **trust)
        others = sum(AutoModel.from_config(frozen_config, **trust).num_parameters() for frozen_config in frozen)
    needs_copy = config.full_finetuning and (config.beta or config.kl_coef)  # as the KL reference
    with redirect_stderr(io.StringIO()):  # loading the model prints the same notes
        options = lora_options(model, config)
    if config.use_adalora:
        options["r"] *= 2
    adapted = [module for path, module in model.named_modules() if is_target(path, options["target_modules"])]
    adapter = sum(options["r"] * sum(module.weight.shape) for module in adapted)
    return {
        "parameters": model.num_parameters(),
        "embedding_parameters": model.num_parameters() - model.num_parameters(exclude_embeddings=True),
        "trainable_parameters": model.num_parameters() if config.full_finetuning else adapter,
        "companion_parameters": others + (model.num_parameters() if needs_copy else 0),
    }


def _peak_memory(
    config: SharedConfig, plan: Plan, shape: ModelConfig, size: dict[str, int], rows: int, longest_prompt: int
) -> float:
    value_bytes = plan.torch_dtype.itemsize
    embeddings = size["embedding_parameters"] * (1 if getattr(shape, "tie_word_embeddings", False) else 2)
    quantised = size["parameters"] - embeddings if config.load_in_4bit or config.load_in_8bit else 0
    weights = (size["parameters"] - quantised) * value_bytes + quantised * (0.52 if config.load_in_4bit else 1)
    if plan.halves_frozen_layers:  # linear layers in bfloat16 save two bytes a parameter
        weights -= 2 * (size["parameters"] - 2 * size["embedding_parameters"])
    if config.full_finetuning:  # the weights are counted below, as trainable parameters
        weights = 0
    weights += size["companion_parameters"] * value_bytes
    if plan.shards_weights and not size["companion_parameters"]:
        weights /= world_size()
    # Weights, gradients and Adam's two moments, in float32. Any sharding splits at least the moments.
    shards = 1 if plan.sharding == "ddp" else world_size()
    moments = 0 if config.offload else 8 / shards
    adapter = size["trainable_parameters"] * (8 + moments)

    layers = shape.num_hidden_layers
    width = shape.hidden_size
    heads = shape.num_attention_heads
    is_cpu_float = (plan.device, plan.dtype) == ("cpu", "float32")
    is_fused = is_cpu_float and shape.model_type in LLAMA_LIKE and not (config.full_finetuning or quantised)
    widths, mlp_widths = KEPT_WHEN_FUSED if is_fused else KEPT
    mlp_width = getattr(shape, "intermediate_size", None) or 4 * width
    per_layer = widths * width + mlp_widths * mlp_width
    per_token = layers * width + 2 * per_layer if plan.gradient_checkpointing else layers * per_layer
    reply = config.max_completion_length
    if config.has_episodes:
        reply = min(reply, LONG_TURN)
    after_prompt = min(config.max_episode_length, config.turn_limit * 2 * reply)
    sequence = longest_prompt + (after_prompt if config.samples_in_training else 0)
    tokens = min(max(plan.token_budget, sequence, 2 * longest_prompt), rows * sequence)
    if config.teacher_model_name:
        per_token += 4 * shape.vocab_size  # both models' logits, and gradients
    update = tokens * per_token * value_bytes

    cached_per_token = 2 * layers * width * getattr(shape, "num_key_value_heads", heads) / heads
    copy_bytes = 2 if plan.halves_frozen_layers else 4
    copied = size["parameters"] * copy_bytes if is_cpu_float else 0  # the most that sampling copies of the weights
    rollout = copied + rows * sequence * cached_per_token * value_bytes
    working = update if plan.rollout_engine == "vllm" else max(update, rollout)
    return LIBRARIES + weights + adapter + working


def check_resources(
    config: SharedConfig,
    plan: Plan,
    model_config: ModelConfig,
    size: dict[str, int],
    batch: dict[str, int],
    longest_prompt: int,
) -> tuple[dict[str, float], list[Finding]]:
    rows = batch["completions_per_step"] // batch["ranks"]
    memory = _peak_memory(config, plan, model_config.get_text_config(), size, rows, longest_prompt)
    if plan.device == "cuda":
        free, total = torch.cuda.mem_get_info(plan.torch_device)
        if plan.rollout_engine == "vllm":
            # Unsloth's vLLM holds the trainer's weights within its share; TRL's holds a second copy.
            parameter_bytes = 0.7 if config.load_in_4bit else 2
            weights = size["parameters"] * parameter_bytes if plan.backend == "unsloth" else 0
            memory += max(0, config.gpu_memory_utilization * total - weights)
    else:
        free = psutil.virtual_memory().available + psutil.Process().memory_info().rss
        total = psutil.virtual_memory().total + psutil.swap_memory().total
    checkpoints = math.ceil(batch["steps"] / config.save_steps)
    checkpoints = min(checkpoints, (config.save_total_limit or checkpoints) + 1)
    samples = batch["steps"] * batch["completions_per_step"] * 5 * (longest_prompt + config.max_episode_length)
    # A checkpoint has the weights and Adam's two moments. The untouched, warm and last weights are kept too.
    disk = size["trainable_parameters"] * 12 * (checkpoints + 1) + (samples if config.samples_in_training else 0)
    folder = Path(config.output_dir).absolute()
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    disk_free = shutil.disk_usage(existing).free

    findings = []
    if memory > free:
        cure = "Lower max_tokens_per_pass or max_completion_length, or set gradient_checkpointing or load_in_4bit."
        message = f"The run needs about {memory / GB:.1f} GB of memory, and {free / GB:.1f} GB is free. {cure}"
        # The estimate takes the longest completions, so only the weights, or an absurd total, make it certain.
        weights = size["parameters"] * (0.5 if config.load_in_4bit else 1) / world_size()
        findings.append(Finding("memory", message, is_error=weights > total or memory > 10 * total))
    if disk > disk_free:
        cure = "Lower save_total_limit, or choose another output_dir."
        message = f"The run writes about {disk / GB:.1f} GB, and {disk_free / GB:.1f} GB is free. {cure}"
        fits_no_checkpoint = 8 * size["trainable_parameters"] > disk_free
        findings.append(Finding("disk", message, is_error=fits_no_checkpoint))
    facts = {"memory_gb": memory, "memory_free_gb": free, "disk_gb": disk, "disk_free_gb": disk_free}
    return {key: round(value / GB, 2) for key, value in facts.items()}, findings
