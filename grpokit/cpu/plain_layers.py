"""Find the layers that a faster form may stand in for."""

from collections.abc import Iterator
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from grpokit.types import Model
from grpokit.upstream.model_parts import base_of, is_sharded

LLAMA_LIKE = ("llama", "mistral", "qwen2", "qwen3")  # they have the same MLP and the same norm


def heads_of(attention: Any, x: Tensor) -> list[Tensor]:
    """Return a Llama-like layer's queries, keys and values before they rotate, shaped (batch, tokens, heads, dim)."""
    projected = {name: getattr(attention, f"{name}_proj")(x).unflatten(2, (-1, attention.head_dim)) for name in "qkv"}
    return [getattr(attention, f"{name}_norm", lambda x: x)(heads) for name, heads in projected.items()]


def window_of(attention: Any) -> int | None:
    """Return a layer's sliding window. Only Mistral reads the config's, and a Llama's config may hold a stray one."""
    return getattr(attention.config if attention.config.model_type == "mistral" else attention, "sliding_window", None)


def is_plain(layer: object) -> bool:
    """Say whether the layer is a matrix product and nothing more."""
    if isinstance(layer, LoraLayer):
        if layer.lora_variant or layer.merged or any(layer.lora_bias.values()) or hasattr(layer, "lora_E"):
            return False
        return is_plain(layer.get_base_layer())
    has_plain_type = type(layer).__name__ in ("Linear", "FSDPLinear", "Bfloat16Linear", "Linear4bit")
    return has_plain_type and isinstance(layer, nn.Linear)


def _plain_layers(parent: nn.Module) -> Iterator[tuple[nn.Module, str, object]]:
    for name, child in parent.named_children():
        if is_plain(child):
            yield parent, name, child
        elif not hasattr(child, "base_layer"):  # any other kind of adapter keeps its own arithmetic
            yield from _plain_layers(child)


def swappable_layers(model: Model) -> list[tuple[nn.Module, str, Any]]:
    """Return the plain layers outside the vision encoder, each as (parent, name, layer).

    There are none unless the model is unsharded, in float32 and on a CPU.
    """
    embedding = model.get_input_embeddings().weight
    is_served = embedding.is_cpu and embedding.dtype == torch.float32 and not is_sharded(model)
    base = base_of(model)
    encoder = base.get_encoder("image")  # a model with no such encoder returns itself
    encoder_modules = set() if encoder is base else set(encoder.modules())
    if not is_served:
        return []
    return [(parent, name, layer) for parent, name, layer in _plain_layers(model) if parent not in encoder_modules]
