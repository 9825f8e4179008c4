"""Linear layers for the few rows of a rollout, in float32 on a CPU. They are copies, and last for one rollout."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import psutil
import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from grpokit.cpu.bfloat16 import bfloat16_kernels, packed_product
from grpokit.cpu.kernels import load_kernels
from grpokit.cpu.plain_layers import is_plain, swappable_layers
from grpokit.types import Model
from grpokit.upstream.model_parts import is_sharded

PANEL_WIDTHS = (48, 64, 32)  # in output columns; a layer takes the first width that divides its outputs
MAX_PANEL_ROWS = 512  # with more rows, as in a prefill, it pays to copy the panels into one matrix


class Factors(NamedTuple):
    """A layer whose matrix is `weight + up @ down`. With no adapter, the rank is 0."""

    weight: Tensor  # (outputs, inputs)
    up: Tensor  # (outputs, rank)
    down: Tensor  # (rank, inputs)
    bias: Tensor | None


def factors(layer: Any) -> Factors:
    weight = layer.weight
    if getattr(weight, "quant_state", None) is not None:
        from bitsandbytes.functional import dequantize_4bit

        weight = dequantize_4bit(weight.data, weight.quant_state).float()
    ups, downs = [weight[:, :0]], [weight[:0]]
    if isinstance(layer, LoraLayer) and not layer.disable_adapters:
        for name in sorted(set(layer.active_adapters) & set(layer.lora_A)):
            ups.append(layer.lora_B[name].weight * layer.scaling[name])
            downs.append(layer.lora_A[name].weight)
    return Factors(weight, torch.cat(ups, 1), torch.cat(downs), layer.bias)


def joined(*layers: Factors) -> Factors:
    """Join layers that share an input into one."""
    weights, ups, downs, biases = zip(*layers, strict=True)
    bias = None if biases[0] is None else torch.cat(biases)
    return Factors(torch.cat(weights), torch.block_diag(*ups), torch.cat(downs), bias)


def _merged_product(layer: Factors) -> Callable[[Tensor], Tensor]:
    """Multiply with torch alone. BLAS reads panels of a few columns straight through, and repacks a whole matrix."""
    weight = layer.weight.addmm(layer.up, layer.down)
    width = next((width for width in PANEL_WIDTHS if len(weight) % width == 0), len(weight))
    panels = weight.unflatten(0, (-1, width)).mT.contiguous()

    def product(x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)
        if len(rows) > MAX_PANEL_ROWS:
            return x @ panels.transpose(0, 1).flatten(1)
        return torch.bmm(rows.expand(len(panels), -1, -1), panels).transpose(0, 1).reshape(*x.shape[:-1], -1)

    return product


def _onednn_product(layer: Factors) -> Callable[[Tensor], Tensor]:
    base = packed_product(layer.weight)
    down, up = layer.down.float().T, layer.up.float().T

    def product(x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)
        output = base(rows)
        if len(up):
            output.addmm_(rows.float() @ down, up)
        return output.view(*x.shape[:-1], -1)

    return product


def _quickest_product(layer: Factors) -> Callable[[Tensor], Tensor]:
    """Choose the quickest product. Our kernel keeps the adapter apart, because a merged weight needs 32 bits."""
    kernels = load_kernels()
    if layer.weight.dtype == torch.bfloat16 and not bfloat16_kernels():
        return _onednn_product(layer)
    if not kernels:
        return _merged_product(layer)
    packed = kernels.pack(layer.weight, layer.up, layer.down)
    return lambda x: kernels.linear(x, packed)[0]


class RolloutLinear(nn.Module):
    """A copy of a linear layer and its adapter, laid out to multiply a few rows quickly."""

    def __init__(self, layer: Factors) -> None:
        super().__init__()
        self.weight = layer.weight.new_empty(0)  # some models read the dtype of a layer's weight
        self._product = _quickest_product(layer)
        self._bias = None if layer.bias is None else layer.bias.detach()

    def __call__(self, x: Tensor) -> Tensor:  # not `forward`: hook dispatch is a real cost at one token a call
        output = self._product(x)
        return output if self._bias is None else output.add_(self._bias)


def can_copy(model: Model) -> bool:
    """Say whether the model is in float32 on a CPU, with memory to spare."""
    copy_bytes = sum(4 * layer.in_features * layer.out_features for _, _, layer in swappable_layers(model))
    return 0 < copy_bytes < psutil.virtual_memory().available / 2


def why_no_cpu_kernels(model: Model) -> str | None:
    """Return why a rollout on a CPU would run some of the model's own layers, and not copies."""
    if model.get_input_embeddings().weight.dtype != torch.float32:
        return "the dtype is not float32"
    if is_sharded(model):
        return "its weights are sharded"
    if not all(is_plain(layer) for layer in model.modules() if isinstance(layer, LoraLayer)):
        return "they serve only plain LoRA on Linear layers of 32 or 4 bits"
    return None if can_copy(model) else "too little memory is free for a copy of the weights"


@contextmanager
def rollout_layers(model: Model) -> Iterator[None]:
    """Swap in the copies, and the untouched originals back afterwards."""
    layers = swappable_layers(model) if can_copy(model) else []
    try:
        for parent, name, layer in layers:
            setattr(parent, name, RolloutLinear(factors(layer)))
        yield
    finally:
        for parent, name, layer in layers:
            setattr(parent, name, layer)
