"""Translate a config into TRL's training arguments, with the same meaning on both backends."""

import dataclasses
import os
from contextlib import suppress

import torch
from transformers import SchedulerType, Trainer, get_scheduler
from transformers.integrations import get_available_reporting_integrations
from transformers.training_args import OptimizerNames

from grpokit.config.foreign_keys import HINTS
from grpokit.config.key_groups import UpdateKeys
from grpokit.config.shared_config import SharedConfig
from grpokit.errors import InputError, first_line, suggest
from grpokit.models.libraries import captured_output
from grpokit.models.plan import Plan
from grpokit.types import TrlConfig
from grpokit.upstream.overrides import shard_on_cpus
from grpokit.upstream.workarounds import import_deepspeed, use_one_gpu_a_process

_SAME_NAME = """output_dir seed lr_scheduler_type adam_beta2 weight_decay max_grad_norm
per_device_train_batch_size gradient_accumulation_steps num_train_epochs max_steps logging_steps save_steps
report_to trust_remote_code""".split()
# The options of TRL's configs that a run honours. Any other would do nothing, or fight our own keys.
HONOURED = """adam_epsilon optim_args optim_target_modules lr_scheduler_kwargs warmup_steps
gradient_checkpointing_kwargs neftune_noise_alpha tf32 full_determinism torch_empty_cache_steps ddp_backend
ddp_timeout ddp_bucket_cap_mb ddp_broadcast_buffers ddp_find_unused_parameters logging_first_step run_name project
hub_token trackio_space_id trackio_bucket_id activation_offloading disable_dropout router_aux_loss_coef
sync_ref_model ref_model_mixup_alpha ref_model_sync_steps generation_batch_size steps_per_generation
pad_to_multiple_of cast_lm_head_to_fp32 multi_objective_aggregation sapo_temperature_neg sapo_temperature_pos
vespo_k_pos vespo_lambda_pos vespo_k_neg vespo_lambda_neg top_entropy_quantile entropy_coef use_adaptive_entropy
entropy_coef_min entropy_coef_max entropy_coef_delta entropy_target off_policy_mask_threshold use_bias_correction_kl
log_completions num_completions_to_print log_unique_prompts vllm_importance_sampling_correction
vllm_importance_sampling_mode vllm_importance_sampling_clip_max vllm_importance_sampling_clip_min
vllm_importance_sampling_cap vllm_model_impl vllm_enable_sleep_mode vllm_structured_outputs_regex
vllm_server_timeout vllm_group_port vllm_tensor_parallel_size f_divergence_type f_alpha_divergence_coef
use_weighting loss_type""".split()
_GRPO_CHOICES = {  # checked here, because TRL would refuse any other value only at the first step
    "multi_objective_aggregation": ["sum_then_normalize", "normalize_then_sum"],
    "vllm_importance_sampling_mode": ["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"],
}
# The `trl_options` that grpokit reads itself, so that any recipe honours them.
_READ_BY_US = ("chat_template_kwargs", "generation_kwargs", "repetition_penalty", "shuffle_dataset")


def _check_choice(key: str, value: str, known: list[str], fix: str = "") -> None:
    if value not in known:
        hint = suggest(value, known) or fix or f" Choose among {', '.join(known)}."
        raise InputError(f"{key}: {value} is not available.{hint}")


def _sharding_options(config: UpdateKeys, plan: Plan) -> dict[str, object]:
    if plan.sharding == "ddp":
        return {"use_cpu": plan.device == "cpu"}
    if plan.device == "cpu":
        shard_on_cpus()
    if plan.sharding == "fsdp2":
        offload = config.offload and plan.device != "cpu"  # on a CPU, everything is in main memory already
        if offload:  # accelerate reads these to add gloo, which the gradients in main memory need, to NCCL
            os.environ.update(ACCELERATE_USE_FSDP="true", FSDP_OFFLOAD_PARAMS="true")
        return {"fsdp": True, "fsdp_config": {"version": 2, "cpu_offload": offload}}
    import_deepspeed()
    stage = int(plan.sharding.removeprefix("zero"))
    zero: dict[str, object] = {"stage": stage}
    if config.offload:
        zero["offload_optimizer"] = {"device": "cpu"}
        if stage == 3:
            zero["offload_param"] = {"device": "cpu"}
    zero |= {
        "reduce_bucket_size": "auto",
        "stage3_param_persistence_threshold": "auto",
        "stage3_prefetch_bucket_size": "auto",
        "stage3_max_reuse_distance": 0,  # or DeepSpeed keeps up to a billion parameters gathered
    }
    return {
        "deepspeed": {  # "auto" takes the value from the training arguments
            "train_batch_size": "auto",
            "train_micro_batch_size_per_gpu": "auto",
            "gradient_accumulation_steps": "auto",
            "gradient_clipping": "auto",
            "bf16": {"enabled": "auto", "check_grad_overflow": True},
            "fp16": {"enabled": "auto"},
            "zero_optimization": zero,
            "zero_force_ds_cpu_optimizer": False,  # keep `optim`, and compile nothing
        }
    }


def _try_optimiser_and_schedule(args: TrlConfig, config: UpdateKeys) -> None:
    """Build the optimiser and the schedule without the weights, so that their faults show before those load."""
    try:
        with suppress(ValueError):  # some optimisers ask for the model
            Trainer.get_optimizer_cls_and_kwargs(args)
    except ImportError as error:
        raise InputError(f"optim: {config.optim} cannot be built ({first_line(error)}). Choose another.") from None
    stand_in = torch.optim.SGD([torch.zeros(1)], lr=args.learning_rate)
    try:
        schedule = get_scheduler(args.lr_scheduler_type, stand_in, 1, 10**9, dict(args.lr_scheduler_kwargs or {}))
    except (ValueError, TypeError) as error:
        raise InputError(
            f"lr_scheduler_type: {config.lr_scheduler_type} cannot be built ({first_line(error)}). Mend "
            "lr_scheduler_kwargs in trl_options, or use cosine or linear, whose floor is min_learning_rate."
        ) from None
    if config.min_learning_rate and not isinstance(schedule, torch.optim.lr_scheduler.LambdaLR):
        raise InputError("min_learning_rate does not apply to this lr_scheduler_type. Use cosine or linear.")


def training_arguments(cls: type, config: SharedConfig, plan: Plan, **recipe_options: object) -> TrlConfig:
    """Build `cls`, one of TRL's configs, from the shared keys, the recipe's own options and `trl_options`."""
    _check_choice("optim", plan.optim, [name.value for name in OptimizerNames])
    _check_choice("lr_scheduler_type", config.lr_scheduler_type, [name.value for name in SchedulerType])
    for tracker in config.report_to:
        _check_choice(
            "report_to", tracker, get_available_reporting_integrations(), " Install it, or set report_to: none."
        )

    # Unsloth changes TRL's defaults, so every one of them is passed explicitly.
    fields = [field for field in dataclasses.fields(cls) if field.init]
    options = {field.name: field.default for field in fields if field.default is not dataclasses.MISSING}
    names = [field.name for field in fields]
    known = [*(name for name in HONOURED if name in names), *_READ_BY_US]
    for key in config.trl_options:
        if key not in known:
            hint = f" {HINTS[key]}" if key in HINTS else suggest(key, known)
            hint = hint or f" Choose among {', '.join(known)}."
            raise InputError(f"trl_options: {key} is not an option that this recipe honours.{hint}")
    options |= {key: getattr(config, key) for key in _SAME_NAME}
    options |= {
        "optim": plan.optim,
        "learning_rate": config.stated_rate,
        "warmup_steps": config.warmup_ratio,  # below 1, transformers reads it as a share
        "gradient_checkpointing": plan.gradient_checkpointing,
        "bf16": plan.dtype == "bfloat16",
        # Unsloth's loader sets this for the families that overflow in float16, and then does the casting itself.
        "fp16": plan.dtype == "float16" and os.environ.get("UNSLOTH_FORCE_FLOAT32") != "1",
        "dataloader_pin_memory": False,  # the batches are text
        "ddp_find_unused_parameters": bool(config.vision),  # a text-only micro-batch leaves the encoder unused
        "logging_nan_inf_filter": False,
        "disable_tqdm": True,
    }
    if config.adam_beta1 is not None:
        options["adam_beta1"] = config.adam_beta1
    options |= _sharding_options(config, plan) | recipe_options
    options |= {key: value for key, value in config.trl_options.items() if key in names}
    try:
        with captured_output(config.verbose):
            arguments = cls(**options)
    except (ValueError, TypeError) as error:
        raise InputError(f"TRL refuses the settings ({first_line(error)}). Mend that key, or trl_options.") from None
    if "scale_rewards" in options:
        arguments.scale_rewards = options["scale_rewards"]  # Unsloth overrules it for dr_grpo
    use_one_gpu_a_process(arguments)
    _try_optimiser_and_schedule(arguments, config)
    return arguments


def grpo_arguments(config: SharedConfig, plan: Plan, **recipe_options: object) -> TrlConfig:
    """Build TRL's `GRPOConfig`. The sampling options come from the shared keys."""
    from trl import GRPOConfig

    rollout = {
        "max_completion_length": config.max_completion_length,
        "temperature": config.temperature,
        "use_vllm": False,  # the sampler starts it, as in every other recipe
        "vllm_importance_sampling_mode": "token_truncate",  # TRL's default drops whole sequences
        "router_aux_loss_coef": 0.0,  # TRL would take the weight that the model was pre-trained with
    }
    args = training_arguments(GRPOConfig, config, plan, **rollout | recipe_options)
    for key, known in _GRPO_CHOICES.items():
        _check_choice(f"trl_options: {key}", getattr(args, key), known)
    return args


def sft_arguments(config: SharedConfig, plan: Plan, **recipe_options: object) -> TrlConfig:
    """Build TRL's `SFTConfig`. Our own code tokenises and packs, so TRL's is left off."""
    from trl import SFTConfig

    options = {"max_length": None, "padding_free": False} | recipe_options
    return training_arguments(SFTConfig, config, plan, **options)


def dpo_arguments(config: SharedConfig, plan: Plan, **recipe_options: object) -> TrlConfig:
    """Build TRL's `DPOConfig`. Long pairs are left out, so TRL cuts none."""
    from trl import DPOConfig

    options = {"max_length": None, "disable_dropout": False} | recipe_options
    return training_arguments(DPOConfig, config, plan, **options)
