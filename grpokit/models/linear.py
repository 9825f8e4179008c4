"""Faster linear layers for float32 on a CPU, swapped in for the length of a rollout or an update."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import psutil
import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

PANEL_WIDTHS = (48, 64, 32)  # output columns: the first that divides a layer's
MAX_PANEL_ROWS = 512  # more, as in a prefill, repay the copy into one matrix


class PanelLinear(nn.Module):
    """Holds its weight as panels of a few columns, which BLAS reads straight through, with no repacking.

    With the few rows of a rollout, that is faster than one whole matrix.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight = weight.new_empty(0)  # some models read the dtype of a layer's weight
        width = next((width for width in PANEL_WIDTHS if len(weight) % width == 0), len(weight))
        self._panels = weight.unflatten(0, (-1, width)).mT.contiguous()
        self._bias = None if bias is None else bias.detach()

    def __call__(self, x: Tensor) -> Tensor:  # not `forward`: hook dispatch is a real cost at one token a call
        rows = x.flatten(0, -2)
        if rows.shape[0] > MAX_PANEL_ROWS:
            output = x @ self._panels.transpose(0, 1).flatten(1)
        else:
            by_panel = torch.bmm(rows.expand(self._panels.shape[0], -1, -1), self._panels)
            output = by_panel.transpose(0, 1).reshape(*x.shape[:-1], -1)
        return output if self._bias is None else output.add_(self._bias)


def merged_weight(layer: Any) -> Tensor:
    """A plain layer's weight with its adapter added, shaped (out, in)."""
    weight = layer.weight
    if getattr(weight, "quant_state", None) is not None:
        from bitsandbytes.functional import dequantize_4bit

        weight = dequantize_4bit(weight.data, weight.quant_state).float()
    if isinstance(layer, LoraLayer) and not layer.disable_adapters:
        for name in sorted(set(layer.active_adapters) & set(layer.lora_A)):
            weight = weight.addmm(layer.lora_B[name].weight, layer.lora_A[name].weight, alpha=layer.scaling[name])
    return weight


def is_plain(layer: Any) -> bool:
    """Whether the layer is a matrix product and nothing more."""
    if isinstance(layer, LoraLayer):
        plain_lora = not (
            layer.lora_variant or layer.merged or any(layer.lora_bias.values()) or hasattr(layer, "lora_E")
        )
        return plain_lora and is_plain(layer.get_base_layer())
    return type(layer).__name__ in ("Linear", "FSDPLinear", "Linear4bit") and isinstance(layer, nn.Linear)


def _plain_layers(parent: nn.Module) -> Iterator[tuple[nn.Module, str, Any]]:
    for name, child in parent.named_children():
        if is_plain(child):
            yield parent, name, child
        elif not hasattr(child, "base_layer"):  # any other kind of adapter keeps its own arithmetic
            yield from _plain_layers(child)


def _swappable_layers(model: Any) -> list[tuple[nn.Module, str, Any]]:
    embedding = model.get_input_embeddings().weight
    return list(_plain_layers(model)) if embedding.is_cpu and embedding.dtype == torch.float32 else []


def can_merge(model: Any) -> bool:
    """Only in float32 on a CPU with memory to spare: 16 bits would round a small update away."""
    copy_bytes = sum(4 * layer.in_features * layer.out_features for _, _, layer in _swappable_layers(model))
    return 0 < copy_bytes < psutil.virtual_memory().available / 2


@contextmanager
def merged_layers(model: Any) -> Iterator[None]:
    """For decoding: swap in copies with the adapter merged, and the untouched originals back afterwards."""
    layers = _swappable_layers(model) if can_merge(model) else []
    try:
        for parent, name, layer in layers:
            setattr(parent, name, PanelLinear(merged_weight(layer), layer.bias))
        yield
    finally:
        for parent, name, layer in layers:
            setattr(parent, name, layer)


def _fused_forward(layer: Any, x: Tensor) -> Tensor:
    if layer.disable_adapters or len(layer.active_adapters) != 1:  # asked at each call: a loss may switch adapters
        return type(layer).forward(layer, x)
    rows, name = x.flatten(0, -2), layer.active_adapters[0]
    low_rank = layer.lora_A[name](layer.lora_dropout[name](rows)) * layer.scaling[name]
    return layer.base_layer(rows).addmm_(low_rank, layer.lora_B[name].weight.T).view(*x.shape[:-1], -1)


@contextmanager
def fused_adapters(model: Any) -> Iterator[None]:
    """For training: add each adapter's product in place. PEFT writes it out, scales it and adds it, in three passes."""
    layers = [
        layer
        for _, _, layer in _swappable_layers(model)
        if type(getattr(layer, "base_layer", None)) is nn.Linear and "forward" not in vars(layer)
    ]
    for layer in layers:
        layer.forward = partial(_fused_forward, layer)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward
