"""Decide what `auto` means on this machine, and refuse what cannot work, before any weights load."""

import importlib.util
import os
import time
from contextlib import suppress
from dataclasses import dataclass, field

import torch

from grpokit.config.key_groups import ModelKeys, SamplingKeys, UpdateKeys
from grpokit.config.shared_config import SharedConfig
from grpokit.console import world_size
from grpokit.errors import InputError
from grpokit.models.hardware import bfloat16_speedup, describe_hardware, find_device
from grpokit.models.proofs import Proof, Proofs
from grpokit.storage.folder import RunFolder
from grpokit.versions import installed_versions

WITHOUT_VLLM = "To train without vLLM, pass --use_vllm false --rollout_engine auto."
MAX_VLLM_RANK = 512
BFLOAT16_SPEED = "bfloat16 speed"
MIN_BFLOAT16_SPEEDUP = 1.4  # so that noise does not choose it
CPU_TOKEN_BUDGET = 768  # a larger micro-batch is hardly faster on a CPU, and takes more memory


@dataclass
class Plan:
    """The settings that a run really uses on this machine, with every `auto` resolved."""

    device: str
    backend: str
    dtype: str
    rollout_engine: str  # "native" may still give way to "hf" once the model is loaded
    optim: str
    gradient_checkpointing: bool
    token_budget: int  # of a packed micro-batch
    sharding: str = "ddp"
    halves_frozen_layers: bool = False  # a float32 model on a CPU holds them in bfloat16, and multiplies in that
    notes: list[str] = field(default_factory=list)  # one line for each setting that was replaced
    proofs: Proofs = field(default_factory=Proofs)

    @property
    def shards_weights(self) -> bool:
        return self.sharding in ("fsdp2", "zero3")

    @property
    def torch_dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype)

    @property
    def torch_device(self) -> torch.device:
        if self.device == "cpu":
            return torch.device("cpu")
        return torch.device(f"cuda:{os.environ.get('LOCAL_RANK', '0')}")


def _installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def _fastest_dtype(device: str) -> str:
    if device == "cuda":
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
    return "float32"  # on a CPU where bfloat16 is faster, only the frozen layers use it


def _prove_bfloat16() -> Proof:
    """Time bfloat16 against float32 on this CPU. Some CPUs have its instructions, and are still slower with them."""
    started = time.monotonic()
    speedup = bfloat16_speedup()
    finding = f"a product is {speedup:.1f} times as fast as in float32" if speedup else "this CPU does not have it"
    return Proof(speedup >= MIN_BFLOAT16_SPEEDUP, finding, round(time.monotonic() - started, 2))


def _choose_backend(config: SharedConfig) -> str:
    if config.backend == "unsloth" and not _installed("unsloth"):
        raise InputError(
            "backend: Unsloth is not installed. Run pip install '.[unsloth]', or set backend: transformers."
        )
    if config.backend == "auto":
        return "unsloth" if _installed("unsloth") and not config.needs_transformers else "transformers"
    return config.backend


def _choose_sharding(config: UpdateKeys, notes: list[str]) -> str:
    if config.sharding.startswith("zero") and not _installed("deepspeed"):
        raise InputError("sharding: DeepSpeed is not installed. Run pip install '.[deepspeed]', or use fsdp2.")
    if config.sharding != "ddp" and "LOCAL_RANK" not in os.environ:
        notes.append(f"sharding: {config.sharding} applies under torchrun or --nproc. One process shards nothing.")
        return "ddp"
    return config.sharding


def _choose_optimiser(config: UpdateKeys, device: str, notes: list[str]) -> str:
    optim = "lion_32bit" if config.optim == "lion" else config.optim
    if "adamw" in optim:
        plain = "adamw_torch_fused"
    elif "lion" in optim:
        plain = "lion_32bit"
    else:
        plain = optim
    if device == "cpu" and plain != optim and ("paged" in optim or "8bit" in optim):
        notes.append(f"optim: {optim} needs a GPU, so this CPU uses {plain}.")
        return plain
    return optim


def _choose_dtype(config: SharedConfig, device: str, notes: list[str]) -> str:
    if device == "cpu" and config.sharding != "ddp":
        if config.dtype not in ("auto", "float32"):
            raise InputError("dtype: sharding on a CPU works in float32 only. Set dtype: auto.")
        return "float32"
    fastest = _fastest_dtype(device)
    if config.dtype == "float16" and device == "cpu":
        notes.append(f"dtype: float16 needs a GPU, so this CPU uses {fastest}.")
        return fastest
    if config.dtype == "bfloat16" and fastest == "float16":
        raise InputError("dtype: this GPU has no bfloat16. Set dtype: auto.")
    if config.dtype == "bfloat16" and device == "cpu" and not _prove_bfloat16().passed:
        notes.append("dtype: bfloat16 may be far slower than float32 on this CPU.")
    return fastest if config.dtype == "auto" else config.dtype


def _why_no_fast_inference(config: ModelKeys) -> str | None:
    """Return why Unsloth would refuse vLLM whatever the model. `set_up` asks it about the model."""
    if config.trust_remote_code:
        return "Unsloth runs no vLLM with trust_remote_code"
    if config.dtype == "float32":
        return "Unsloth runs vLLM only in 16 bits"
    if "GB10" in torch.cuda.get_device_name().upper():
        return "Unsloth runs no vLLM on a DGX Spark"
    return None


def _why_no_vllm(config: SharedConfig, device: str, backend: str) -> str | None:
    if device == "cpu" and not config.vllm_server_base_url:
        return "vLLM needs a GPU, and none was found"
    if not _installed("vllm"):
        return "vLLM is not installed (pip install '.[vllm]' adds it)"
    if device == "cuda" and torch.cuda.get_device_capability()[0] < 7:
        return "vLLM needs a GPU of compute capability 7.0 or more"
    if backend == "unsloth" and (reason := _why_no_fast_inference(config)):
        return reason
    if config.load_in_4bit and not _installed("vllm_bnb_plugin"):
        return "vLLM needs vllm-bnb-plugin for a 4-bit base (pip install '.[vllm]' adds it)"
    if config.load_in_8bit:
        return "vLLM cannot load an 8-bit base"
    return None if config.full_finetuning else _why_no_adapter(config)


def _why_no_adapter(config: ModelKeys) -> str | None:
    if config.use_adalora:
        return "vLLM takes no AdaLoRA adapter"
    if config.vision and not config.freeze_vision:
        return "vLLM takes no adapter on a vision tower"
    if config.lora_rank > MAX_VLLM_RANK:
        return f"vLLM takes no adapter of a rank above {MAX_VLLM_RANK}"
    return None


def demands_vllm(config: SamplingKeys) -> bool:
    return bool(config.use_vllm or config.rollout_engine == "vllm" or config.vllm_server_base_url)


def without_vllm(config: SamplingKeys, reason: str, notes: list[str]) -> str:
    """Return the engine to use where there is a reason not to use vLLM."""
    if demands_vllm(config):
        raise InputError(f"{reason}. {WITHOUT_VLLM}")
    notes.append(f"rollout_engine: {reason}, so auto leaves it out.")
    return "native"


def _choose_engine(config: SharedConfig, device: str, backend: str, samples: bool, notes: list[str]) -> str:
    if not demands_vllm(config):
        if config.rollout_engine != "auto":
            return config.rollout_engine
        if config.use_vllm is False or not samples:
            return "native"
    reason = _why_no_vllm(config, device, backend)
    if not reason:
        return "vllm"
    return without_vllm(config, reason, notes if device == "cuda" else [])  # on a CPU, it needs no note


def token_budget(config: SharedConfig, device: str) -> int:
    allowed = config.per_device_train_batch_size * (config.max_seq_length or 0)  # TRL's largest micro-batch
    default = min(allowed, CPU_TOKEN_BUDGET) if device == "cpu" else allowed
    return config.max_tokens_per_pass or default


def make_plan(config: SharedConfig, samples: bool = False) -> Plan:
    """Decide what each `auto` means. `samples` says that much will be sampled, even if the recipe samples nothing."""
    device = find_device()
    notes: list[str] = []
    backend = _choose_backend(config)
    if device == "cuda" and torch.cuda.device_count() > 1 and world_size() == 1:
        notes.append(
            f"This uses one GPU. To use all, start it with torchrun --nproc_per_node {torch.cuda.device_count()}."
        )
    dtype = _choose_dtype(config, device, notes)
    has_plain_base = not (config.full_finetuning or config.load_in_4bit or config.load_in_8bit)
    may_use_bfloat16_layers = config.dtype == "auto" and device == "cpu" and config.sharding == "ddp" and has_plain_base
    proofs = Proofs({BFLOAT16_SPEED: _prove_bfloat16()} if may_use_bfloat16_layers else {})
    checkpointing = config.gradient_checkpointing
    if checkpointing is None:
        checkpointing = device == "cuda"
    return Plan(
        device=device,
        backend=backend,
        dtype=dtype,
        halves_frozen_layers=may_use_bfloat16_layers and not proofs.has_failed(BFLOAT16_SPEED),
        rollout_engine=_choose_engine(config, device, backend, samples or config.samples_in_training, notes),
        optim=_choose_optimiser(config, device, notes),
        gradient_checkpointing=checkpointing,
        token_budget=token_budget(config, device),
        sharding=_choose_sharding(config, notes),
        notes=notes,
        proofs=proofs,
    )


def keep_failed_proofs(plan: Plan, config: SharedConfig) -> None:
    """Keep a run that continues on the same machine and libraries off the fast paths whose proofs failed in it.

    An engine that the config asks for by name is tried again.
    """
    with suppress(InputError):
        record = {} if config.overwrite else RunFolder(config.output_dir).record()
        setting = describe_hardware(plan.torch_device), installed_versions()
        if (record.get("hardware"), record.get("versions")) == setting:
            retried = {config.rollout_engine, "vllm" if demands_vllm(config) else None}
            stored = {name: Proof(**proof) for name, proof in record.get("proofs", {}).items() if name not in retried}
            plan.proofs.results |= {name: proof for name, proof in stored.items() if not proof.passed}
            if BFLOAT16_SPEED in stored and BFLOAT16_SPEED in plan.proofs.results:
                plan.proofs.results[BFLOAT16_SPEED] = stored[BFLOAT16_SPEED]
                plan.halves_frozen_layers = stored[BFLOAT16_SPEED].passed
