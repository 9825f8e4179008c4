"""Find the linear layers that a faster form may stand in for."""

from collections.abc import Iterator
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import nn

from grpokit.types import Model
from grpokit.upstream.model_parts import base_of, is_sharded

LLAMA_LIKE = ("llama", "mistral", "qwen2", "qwen3")  # they have the same MLP and the same norm


def is_plain(layer: object) -> bool:
    """Say whether the layer is a matrix product and nothing more."""
    if isinstance(layer, LoraLayer):
        plain_lora = not (
            layer.lora_variant or layer.merged or any(layer.lora_bias.values()) or hasattr(layer, "lora_E")
        )
        return plain_lora and is_plain(layer.get_base_layer())
    return type(layer).__name__ in ("Linear", "FSDPLinear", "Bfloat16Linear", "Linear4bit") and isinstance(
        layer, nn.Linear
    )


def _plain_layers(parent: nn.Module) -> Iterator[tuple[nn.Module, str, object]]:
    for name, child in parent.named_children():
        if is_plain(child):
            yield parent, name, child
        elif not hasattr(child, "base_layer"):  # any other kind of adapter keeps its own arithmetic
            yield from _plain_layers(child)


def swappable_layers(model: Model) -> list[tuple[nn.Module, str, Any]]:
    """Return the plain layers, with their parents and names, of a whole model in float32 on a CPU. No tower has any."""
    embedding = model.get_input_embeddings().weight
    is_served = embedding.is_cpu and embedding.dtype == torch.float32 and not is_sharded(model)
    encoder = set(tower.modules()) if (tower := base_of(model).get_encoder("image")) is not base_of(model) else ()
    return [found for found in _plain_layers(model) if found[0] not in encoder] if is_served else []
