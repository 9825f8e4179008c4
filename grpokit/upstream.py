"""The workarounds for upstream libraries. Each has a test that fails once it is needless."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from grpokit.models.adapters import load_adapter_weights
from grpokit.training.logprobs import ChunkedLogProbs


def keep_4bit_weights_trainable(model: Any) -> None:
    """bitsandbytes 0.50, on a CPU with AVX-512 bfloat16, repacks weights for inference; gradients then break."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False


def use_one_gpu_a_process(arguments: Any) -> None:
    """transformers 5.17 spreads one process over all visible GPUs with DataParallel, which TRL refuses."""
    arguments._n_gpu = min(arguments.n_gpu, 1)


@cache
def load_onto_numbered_cpus() -> None:
    """transformers 5.17 resumes several CPU ranks onto "cpu:0", a place that `torch.load` does not know."""
    torch.serialization.register_package(11, lambda _: None, lambda storage, at: storage if at == "cpu:0" else None)


def supply_logprob_function(device: torch.device) -> None:
    """TRL 1.15.0 computes log-probabilities with a Triton kernel, and has nothing for a CPU."""
    from trl.trainer import utils

    if device.type == "cpu" or utils._ChunkedLogProbFunction is None:
        utils._ChunkedLogProbFunction = ChunkedLogProbs


@contextmanager
def adapter_precision_kept(model: Any) -> Iterator[None]:
    """TRL 1.15.0 casts the adapter of a quantised model to bfloat16, in which small updates round to nothing."""
    saved = [(parameter, parameter.data) for parameter in model.parameters() if parameter.requires_grad]
    yield
    for parameter, data in saved:
        parameter.data = data.to(parameter.device)


def load_checkpoint_adapter(model: Any, checkpoint: str) -> None:
    """transformers 5.17 skips a checkpoint's trained adapter when TRL's "ref" adapter lies beside it."""
    load_adapter_weights(model, Path(checkpoint))


@contextmanager
def local_metrics(accelerator: Any) -> Iterator[None]:
    """TRL 1.15.0 gathers metrics inside its loss, which hangs when ranks hold different numbers of rows."""
    accelerator.gather = accelerator.reduce = lambda tensor, *args, **kwargs: torch.atleast_1d(tensor)
    try:
        yield
    finally:
        del accelerator.gather, accelerator.reduce


def average_gradients(model: Any) -> None:
    """Unsloth 2026.10's GPU loss runs the model outside DDP, and averages in a `training_step` that we replace."""
    gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    flat = torch.cat([gradient.flatten() for gradient in gradients]) / torch.distributed.get_world_size()
    torch.distributed.all_reduce(flat)
    for gradient, mean in zip(gradients, flat.split([gradient.numel() for gradient in gradients]), strict=True):
        gradient.copy_(mean.view_as(gradient))


@contextmanager
def starting_adapter_as_reference(model: Any, start: dict[Tensor, Tensor]) -> Iterator[None]:
    """Unsloth 2026.10's GPU trainer measures KL with the adapter off. Where it is off, put the starting one in."""
    layers = [module for module in model.modules() if getattr(module, "_disable_adapters", False)] if start else []

    def swap(disabled: bool) -> None:
        for layer in layers:
            layer._disable_adapters = disabled
        for parameter in start if layers else ():
            parameter.data, start[parameter] = start[parameter], parameter.data

    swap(disabled=False)
    try:
        yield
    finally:
        swap(disabled=True)


def merged_weights(model: Any) -> Iterator[tuple[str, Tensor]]:
    """The weights for vLLM. TRL 1.15.0 merges the adapter in and out again, which makes a 16-bit base drift."""
    base = model.get_base_model()
    adapted = {name: module for name, module in base.named_modules() if hasattr(module, "base_layer")}
    for name, parameter in base.named_parameters():
        owner, marker, leaf = name.partition(".base_layer.")
        if marker and leaf == "weight":
            original = parameter.data.clone()
            adapted[owner].merge()
            merged = parameter.data.clone()
            adapted[owner].unmerge()
            parameter.data.copy_(original)
            yield f"{owner}.weight", merged
        elif model.prefix not in name and "original_module" not in name:
            yield name.replace(".base_layer", "").replace("modules_to_save.default.", ""), parameter.data
