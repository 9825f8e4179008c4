"""The workarounds for upstream libraries. Each has a test in tests/test_upstream.py that fails once it is needless."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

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
