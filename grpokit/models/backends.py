"""Load a model to train, through Unsloth or through transformers and PEFT."""

import gc
import re
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from peft import LoraConfig, get_peft_model
from transformers import BitsAndBytesConfig, set_seed

from grpokit.config.key_groups import ModelKeys
from grpokit.config.shared_config import SharedConfig
from grpokit.cpu.bfloat16 import cast_frozen_layers_to_bfloat16
from grpokit.cpu.heap import release_freed_memory, use_huge_pages
from grpokit.errors import InputError
from grpokit.models.adalora import adalora_config
from grpokit.models.adapters import frozen_parts, load_adapter_weights, lora_options, vllm_rank
from grpokit.models.deferred import load_deferred
from grpokit.models.libraries import captured_output
from grpokit.models.plan import Plan
from grpokit.models.proofs import ProofError, failure
from grpokit.models.source import (
    load_pretrained,
    loading_weights,
    model_class,
    read_model_config,
    read_tokenizer,
    restore_description,
    sequence_limit,
    without_saved_prompt,
)
from grpokit.storage.saved_weights import find_adapter
from grpokit.timing import ProgressLines
from grpokit.types import Model, Tokenizer
from grpokit.upstream.overrides import taking_several_images
from grpokit.upstream.workarounds import keep_4bit_weights_trainable, leave_deepspeed_unimported, unsharded_loading


def _quantization(config: ModelKeys, plan: Plan) -> dict[str, Any]:
    nf4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": plan.torch_dtype}
    if config.load_in_4bit:  # the same settings as Unsloth's
        return {"quantization_config": BitsAndBytesConfig(load_in_4bit=True, **nf4)}
    if config.load_in_8bit:
        return {"quantization_config": BitsAndBytesConfig(load_in_8bit=True)}
    return {}


def _stored_dtype(config: ModelKeys, plan: Plan) -> torch.dtype:
    return torch.float32 if config.full_finetuning else plan.torch_dtype


def load_base(config: ModelKeys, plan: Plan) -> Model:
    """Load the model through transformers, with no adapter."""
    dtype = _stored_dtype(config, plan)
    return load_pretrained(config, dtype=dtype, device_map={"": plan.torch_device}, **_quantization(config, plan))


def _load_with_transformers(config: SharedConfig, plan: Plan) -> tuple[Model, Tokenizer]:
    tokenizer = read_tokenizer(config)
    if config.from_scratch:
        set_seed(config.seed)
        with unsharded_loading():
            model = model_class(config).from_config(
                read_model_config(config), dtype=torch.float32, trust_remote_code=config.trust_remote_code
            )
        return model.to(plan.torch_device), tokenizer
    model = load_deferred(config, _stored_dtype(config, plan)) if plan.shards_weights else load_base(config, plan)
    if config.full_finetuning:
        for part in frozen_parts(model, config):
            part.requires_grad_(False)
        return model, tokenizer
    options = lora_options(model, config) | {"task_type": "CAUSAL_LM"}
    set_seed(config.seed)
    peft_config = adalora_config(options) if config.use_adalora else LoraConfig(**options)
    return get_peft_model(model, peft_config), tokenizer


def _for_vllm(config: SharedConfig) -> dict[str, Any]:
    """Return what Unsloth must be told when vLLM loads the weights, which takes a folder but no revision."""
    # Unsloth would allow as few as 8 sequences at once on a small card. Up to 64 cost it next to no memory.
    batch_size = config.per_device_train_batch_size * config.gradient_accumulation_steps
    sequences = min(max(batch_size, 64), 128)
    source = config.model_name
    if config.revision:
        files = ["*.json", "*.safetensors", "*.txt", "*.model", "*.jinja"]
        source = snapshot_download(config.model_name, revision=config.revision, allow_patterns=files)
    return {"model_name": source, "max_num_seqs": sequences}


def _load_with_unsloth(config: SharedConfig, plan: Plan) -> tuple[Model, Tokenizer]:
    """Load through Unsloth, which also starts vLLM. If that fails, record a failed proof and load again without it."""
    if plan.rollout_engine == "vllm" and not plan.proofs.has_failed("vllm"):
        try:
            return _unsloth_model(config, plan, use_vllm=True)
        except InputError:
            raise
        except Exception as error:
            plan.proofs.results["vllm"] = failure(error)
        gc.collect()
        torch.cuda.empty_cache()
    return _unsloth_model(config, plan, use_vllm=False)


def _unsloth_model(config: SharedConfig, plan: Plan, use_vllm: bool) -> tuple[Model, Tokenizer]:
    from unsloth import FastLanguageModel, FastVisionModel

    loader = FastVisionModel if config.vision else FastLanguageModel
    checkpointing = "unsloth" if plan.gradient_checkpointing else False
    with loading_weights(config), taking_several_images() if use_vllm else nullcontext():
        model, tokenizer = loader.from_pretrained(
            **(_for_vllm(config) if use_vllm else {"model_name": config.model_name, "revision": config.revision}),
            use_exact_model_name=True,
            max_seq_length=sequence_limit(config, read_model_config(config)),  # past that, it would rescale RoPE
            dtype=plan.torch_dtype,
            load_in_4bit=config.load_in_4bit,
            fast_inference=use_vllm,
            gpu_memory_utilization=config.gpu_memory_utilization,
            max_lora_rank=vllm_rank(config),
            use_gradient_checkpointing=checkpointing,
            random_state=config.seed,
            trust_remote_code=config.trust_remote_code,
            use_safetensors=None if config.trust_remote_code else True,
            **({"device_map": {"": plan.torch_device.index}} if plan.device == "cuda" else {}),
        )
    # Unsloth drops what it cannot do, and only prints a line about it.
    if use_vllm and not hasattr(model, "vllm_engine"):
        raise ProofError("Unsloth does not start it on this GPU")
    if use_vllm:
        restore_description(model, config)
    if config.load_in_4bit and not any(type(module).__name__ == "Linear4bit" for module in model.modules()):
        raise InputError("load_in_4bit: Unsloth could not quantise this model here. Set load_in_4bit: false.")
    # A model that could take images comes with a processor.
    tokenizer = without_saved_prompt(getattr(tokenizer, "tokenizer", tokenizer))
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    if config.vision:
        tokenizer = read_tokenizer(config)  # this one has the processor_options

    options = lora_options(model, config)
    targets = options["target_modules"]
    freezes_vision = use_vllm and config.vision
    if freezes_vision:  # otherwise Unsloth would refuse vLLM
        options["finetune_vision_layers"] = False
    # Unsloth would take paths for bare names, and filter a list again once the vision layers are left out.
    # So it gets a regular expression.
    if isinstance(targets, list) and (freezes_vision or any("." in name for name in targets)):
        options["target_modules"] = rf"(.*\.)?({'|'.join(map(re.escape, targets))})"
    model = loader.get_peft_model(model, use_gradient_checkpointing=checkpointing, random_state=config.seed, **options)
    return model, tokenizer


def make_trainable(model: Model) -> None:
    """Turn off the base model's dropout, so that the policy that is trained is the one that sampled.

    A 4-bit base is also kept in the layout that gradients need.
    """
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Dropout) and "lora_dropout" not in name:
            module.p = 0.0
        for key, value in vars(module).items():
            if key.endswith("dropout") and isinstance(value, float):  # a rate for `functional.dropout`, as in OPT
                setattr(module, key, 0.0)
    keep_4bit_weights_trainable(model)


def load_model(config: SharedConfig, plan: Plan) -> tuple[Model, Tokenizer]:
    """Return the model, with a fresh adapter, `init_adapter` or none, and its tokenizer."""
    read_model_config(config)
    leave_deepspeed_unimported()
    adapter: Path | None = find_adapter(config.init_adapter) if config.init_adapter else None
    load = _load_with_unsloth if plan.backend == "unsloth" else _load_with_transformers
    with ProgressLines("Loading the model"), captured_output(config.verbose):
        model, tokenizer = load(config, plan)
    if adapter:
        load_adapter_weights(model, adapter)
    make_trainable(model)
    if plan.halves_frozen_layers:
        cast_frozen_layers_to_bfloat16(model)
        release_freed_memory()
        use_huge_pages()
    return model, tokenizer
