"""Faster linear layers for float32 on a CPU, swapped in for the length of a rollout or an update."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import psutil
import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn


class MergedLinear(nn.Module):
    """Holds its weight as (in, out). With few rows, BLAS is up to twice as fast on that layout."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight = weight.T  # some models read the dtype of a layer's weight
        self._matrix = weight
        self._bias = bias

    def __call__(self, x: Tensor) -> Tensor:  # not `forward`: hook dispatch is a real cost at one token a call
        output = x @ self._matrix
        return output if self._bias is None else output.add_(self._bias)


def _merge(layer: Any) -> MergedLinear:
    base = layer.get_base_layer() if isinstance(layer, LoraLayer) else layer
    weight = base.weight
    if getattr(weight, "quant_state", None) is not None:
        from bitsandbytes.functional import dequantize_4bit

        weight = dequantize_4bit(weight.data, weight.quant_state)
    matrix = torch.empty(base.in_features, base.out_features, dtype=torch.float32).copy_(weight.T)
    if isinstance(layer, LoraLayer) and not layer.disable_adapters:
        for name in set(layer.active_adapters) & set(layer.lora_A):
            matrix.addmm_(layer.lora_A[name].weight.T, layer.lora_B[name].weight.T, alpha=layer.scaling[name])
    return MergedLinear(matrix, base.bias)


def _is_plain(layer: Any) -> bool:
    """Whether the layer is a matrix product and nothing more."""
    if isinstance(layer, LoraLayer):
        plain_lora = not (layer.lora_variant or layer.merged or any(layer.lora_bias.values()))
        return plain_lora and _is_plain(layer.get_base_layer())
    return type(layer) is nn.Linear or type(layer).__name__ == "Linear4bit"


def _plain_layers(parent: nn.Module) -> Iterator[tuple[nn.Module, str, Any]]:
    for name, child in parent.named_children():
        if _is_plain(child):
            yield parent, name, child
        elif not hasattr(child, "base_layer"):  # any other kind of adapter keeps its own arithmetic
            yield from _plain_layers(child)


def _swappable_layers(model: Any) -> list[tuple[nn.Module, str, Any]]:
    embedding = model.get_input_embeddings().weight
    return list(_plain_layers(model)) if embedding.is_cpu and embedding.dtype == torch.float32 else []


@contextmanager
def merged_layers(model: Any) -> Iterator[None]:
    """For decoding: swap in copies with the adapter merged, and the untouched originals back afterwards.

    Only in float32 on a CPU with memory to spare: 16 bits would round a small update away.
    """
    layers = _swappable_layers(model)
    copy_bytes = sum(4 * layer.in_features * layer.out_features for _, _, layer in layers)
    if copy_bytes > psutil.virtual_memory().available / 2:
        layers = []
    try:
        for parent, name, layer in layers:
            setattr(parent, name, _merge(layer))
        yield
    finally:
        for parent, name, layer in layers:
            setattr(parent, name, layer)


def _fused_forward(layer: Any, name: str, x: Tensor) -> Tensor:
    rows = x.flatten(0, -2)
    low_rank = layer.lora_A[name](layer.lora_dropout[name](rows)) * layer.scaling[name]
    return layer.base_layer(rows).addmm_(low_rank, layer.lora_B[name].weight.T).view(*x.shape[:-1], -1)


@contextmanager
def fused_adapters(model: Any) -> Iterator[None]:
    """For training: add each adapter's product in place. PEFT writes it out, scales it and adds it, in three passes."""
    layers = [
        layer
        for _, _, layer in _swappable_layers(model)
        if type(getattr(layer, "base_layer", None)) is nn.Linear and "forward" not in vars(layer)
        if not layer.disable_adapters and len(layer.active_adapters) == 1
    ]
    for layer in layers:
        layer.forward = partial(_fused_forward, layer, layer.active_adapters[0])
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward
