"""Workarounds for upstream libraries. Most have a test in tests/test_upstream.py that fails once it is needless."""

import gc
import importlib.util
import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock
from weakref import WeakSet

import torch
from accelerate import Accelerator, PartialState
from accelerate.utils import other
from torch import Tensor

from grpokit.types import Model, ModelConfig, TrlConfig


def keep_4bit_weights_trainable(model: Model) -> None:
    """bitsandbytes 0.50, on a CPU with AVX-512 bfloat16, repacks weights for inference; gradients then break."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False


def drop_reference_adapter(model: Model) -> None:
    """TRL 1.15.0 leaves its copy of the adapter on the model, and a second trainer then fails to add its own."""
    if "ref" in getattr(model, "peft_config", ()):
        model.delete_adapter("ref")


def use_one_gpu_a_process(arguments: TrlConfig) -> None:
    """transformers 5.17 spreads one process over all visible GPUs with DataParallel, which TRL refuses."""
    arguments._n_gpu = min(arguments.n_gpu, 1)


@cache
def load_onto_numbered_cpus() -> None:
    """transformers 5.17 resumes several CPU ranks onto "cpu:0", a device that `torch.load` does not know."""
    torch.serialization.register_package(11, lambda _: None, lambda storage, at: storage if at == "cpu:0" else None)


def supply_logprob_function(device: torch.device, function: type) -> None:
    """TRL 1.15.0 computes log-probabilities with a Triton kernel, and has nothing for a CPU."""
    from trl.trainer import utils

    if device.type == "cpu" or utils._ChunkedLogProbFunction is None:
        utils._ChunkedLogProbFunction = function


@contextmanager
def adapter_kept_as_it_is(model: Model) -> Iterator[None]:
    """Keep the adapter as it is while a trainer of TRL 1.15.0's starts, which may copy it as the reference for KL.

    It casts the adapter of a quantised model to bfloat16, in which small updates round to nothing.
    And PEFT 0.22's AdaLoRA refuses that copy unless one of the two is marked as frozen.
    """
    saved = [(parameter, parameter.data) for parameter in model.parameters() if parameter.requires_grad]
    peft_configs = getattr(model, "peft_config", {}).values()
    adalora_configs = [config for config in peft_configs if hasattr(config, "init_r")]
    for config in adalora_configs:
        config.inference_mode = True
    yield
    for config in adalora_configs:
        config.inference_mode = False
    for parameter, data in saved:
        parameter.data = data.to(parameter.device)
        parameter.requires_grad = True


@contextmanager
def unsharded_loading() -> Iterator[None]:
    """transformers 5.17 shards every model that loads while ZeRO-3's arguments exist."""
    with mock.patch("transformers.integrations.deepspeed._hf_deepspeed_config_weak_ref", None):
        yield


@contextmanager
def loading_in_part() -> Iterator[None]:
    """Where a device map says "meta" for some weights, transformers 5.17 moves all the others there too."""
    with mock.patch("transformers.modeling_utils.accelerate_dispatch"):
        yield


@contextmanager
def made_up_weights() -> Iterator[set[str]]:
    """Collect the names of the weights that a model's files lack, or hold in another shape.

    transformers 5.17 fills missing ones at random, and only logs that. Unsloth does not pass its list on.
    """
    from transformers import modeling_utils

    names: set[str] = set()
    report = modeling_utils.log_state_dict_report

    def collect(**arguments: Any) -> None:
        names.update(arguments["loading_info"].missing_and_mismatched())
        report(**arguments | {"ignore_mismatched_sizes": True})

    with mock.patch.object(modeling_utils, "log_state_dict_report", collect):
        yield names


def stock_trainer(module: str, name: str) -> type:
    """Return TRL's own class. Unsloth 2026.10 replaces it, with a loss that ignores a micro-batch's weight."""
    cls = getattr(importlib.import_module(f"trl.trainer.{module}"), name)
    if cls.__module__.startswith("trl.") and "unsloth" not in sys.modules:
        return cls
    path = Path(importlib.import_module("trl.trainer").__path__[0], f"{module}.py")
    spec: Any = importlib.util.spec_from_file_location(f"trl.trainer.stock_{module}", path)
    fresh = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = fresh
    spec.loader.exec_module(fresh)
    return getattr(fresh, name)


def release_recomputed_layers(arguments: TrlConfig) -> None:
    """TRL 1.15.0 forces reentrant checkpointing on ZeRO-3, and DeepSpeed 0.20 then keeps every frozen layer whole."""
    arguments.gradient_checkpointing_kwargs = (arguments.gradient_checkpointing_kwargs or {}) | {"use_reentrant": False}


def import_deepspeed() -> None:
    """DeepSpeed 0.20 logs to standard output. On a CPU it compiles for a minute, for a shortcut that gloo can spare."""
    import deepspeed

    for handler in logging.getLogger("DeepSpeed").handlers:
        if isinstance(handler, logging.StreamHandler):
            handler.setStream(sys.stderr)
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def leave_deepspeed_unimported() -> None:
    """accelerate 1.16 imports DeepSpeed to unwrap any model, which takes seconds and prints a warning."""
    other.is_deepspeed_available = lambda: "deepspeed" in sys.modules


@contextmanager
def local_metrics(accelerator: Accelerator) -> Iterator[None]:
    """TRL 1.15.0 gathers metrics inside its loss, which hangs when ranks hold different numbers of rows."""
    accelerator.gather = accelerator.reduce = lambda tensor, *args, **kwargs: torch.atleast_1d(tensor)
    try:
        yield
    finally:
        del accelerator.gather, accelerator.reduce


def has_unsloths_forward(model: Model) -> bool:
    """Unsloth 2026.10 marks the modules that run its own GPU code in place of transformers'."""
    return any(vars(module).get("_unsloth_fast_path") for module in model.modules())


@cache
def _divert_unsloths_attention() -> None:
    for family in ("llama", "mistral", "qwen3"):  # Qwen2 runs Llama's code
        module: Any = importlib.import_module(f"unsloth.models.{family}")

        def attend(
            config: object, context: Any, Q: Tensor, K: Tensor, V: Tensor, original: Any = module.run_attention
        ) -> Tensor:
            layout = context.prefix_seg_info
            if not hasattr(layout, "attend"):
                return original(config=config, context=context, Q=Q, K=K, V=V)
            return layout.attend(None, Q, K.to(Q.dtype), V.to(Q.dtype), Q.shape[-1] ** -0.5, context.sliding_window)

        module.run_attention = attend


def layout_arguments(model: Model, layout: object) -> dict[str, object]:
    """Return the arguments that take a layout to the model's attention.

    Unsloth 2026.10's GPU code bypasses transformers' attention interface. Of a forward pass's arguments it hands one
    on to its own attention function, so the layout travels in that. Its other kernels run as they are.
    """
    if not has_unsloths_forward(model):
        return {"grpokit_layout": layout}
    _divert_unsloths_attention()
    return {"prefix_seg_info": layout}


def why_unsloth_refuses_vllm(model_config: ModelConfig, is_4bit: bool) -> str | None:
    """Ask Unsloth 2026.10 early whether it refuses vLLM. It says so only as it loads, and then raises or goes on."""
    from unsloth.models import loader, vision

    types = [model_config.model_type, model_config.get_text_config().model_type]
    if loader._vllm_unsupported_model_types(types) or (
        hasattr(model_config, "vision_config") and not set(types) & set(vision.VLLM_SUPPORTED_VLM)
    ):
        return f"Unsloth cannot run {types[0]} models in vLLM"
    if is_4bit and vision._is_sparse_moe_config(model_config):
        return "Unsloth cannot run a 4-bit mixture of experts in vLLM"
    # Without FlashInfer, it forces a kernel on vLLM that cannot attend both ways within an image.
    if types[0] == "gemma3" and os.environ.get("UNSLOTH_VLLM_NO_FLASHINFER") == "1":
        return "Unsloth's vLLM runs Gemma 3 with a vision tower only on FlashInfer"
    if loader._vllm_needs_newer_gpu(types):
        return f"vLLM runs {types[0]} models only on newer GPUs"
    return None


def lora_request(model: Model, folder: str) -> object:
    """Return the trained adapter, for the vLLM inside Unsloth 2026.10.

    Unsloth would send every adapter's tensors, the KL reference's too, and write a folder into the working directory.
    """

    def drop_others(module: object, state: dict[str, Tensor], *_: object) -> None:
        others = [name for name in state if ".lora_" in name and ".default." not in name]
        for name in others:
            del state[name]

    with model.register_state_dict_post_hook(drop_others):
        return model.load_lora(folder, load_tensors=True)


_started: WeakSet[object] = WeakSet()  # the vLLM instances that are still alive
_kept: list[object] = []  # those that must never be collected


def start_on_this_rank(start: Callable[[], Any]) -> Any:
    """Start vLLM 0.31 in this process. It reads its rank from the environment, where accelerate must not find it later.

    When a vLLM instance is garbage collected, it destroys every process group. So it is kept for good where other
    ranks, or another instance, need those groups.
    """
    from trl.trainer.utils import ensure_master_addr_port

    state = PartialState()
    ranks = {"RANK": state.process_index, "LOCAL_RANK": state.local_process_index, "WORLD_SIZE": state.num_processes}
    added = {name: str(value) for name, value in ranks.items() if name not in os.environ}
    gc.collect()
    _kept.extend(_started)
    os.environ.update(added)
    ensure_master_addr_port()
    try:
        llm = start()
    finally:
        for name in added:
            del os.environ[name]
    _started.add(llm)
    if state.num_processes > 1 or _kept:
        _kept.append(llm)
    return llm


def back_to_training(model: Model, checkpointing: bool) -> None:
    """Unsloth 2026.10's GPU `generate` turns gradient checkpointing off, and leaves it so."""
    if hasattr(model, "for_training"):
        model.for_training(use_gradient_checkpointing=checkpointing)


@contextmanager
def without_pickled_code(uses_deepspeed: bool) -> Iterator[None]:
    """DeepSpeed 0.20 unpickles whatever its checkpoints hold. Allow only the classes that it writes there."""
    if not uses_deepspeed:
        yield
        return
    from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler, LossScaler
    from deepspeed.runtime.zero.config import ZeroStageEnum
    from deepspeed.utils.tensor_fragment import fragment_address

    with (
        torch.serialization.safe_globals([DynamicLossScaler, LossScaler, ZeroStageEnum, fragment_address]),
        mock.patch.dict(os.environ, TORCH_FORCE_WEIGHTS_ONLY_LOAD="1"),
    ):
        yield
