"""Find the parts of a model inside the wrappers that PEFT, FSDP and DeepSpeed put around it."""

import torch
from torch.distributed.fsdp import FSDPModule

from grpokit.types import Model


def base_of(model: Model) -> Model:
    """Return the transformers model inside PEFT's wrapper, with its adapted layers."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def is_sharded(model: Model) -> bool:
    """Say whether the weights are split between the ranks, which only some kinds of sharding do."""
    is_zero3 = hasattr(next(model.parameters()), "ds_id")
    return is_zero3 or any(isinstance(module, FSDPModule) for module in model.modules())


def image_parts(model: Model) -> list[torch.nn.Module]:
    """Return all that turns an image into embeddings: the tower, and whatever joins it to the language model."""
    language = (model.get_decoder(), model.get_output_embeddings())
    return [part for part in model.base_model.children() if part not in language]
