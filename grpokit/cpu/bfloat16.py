"""Frozen layers that hold their weights in bfloat16 and multiply in it, inside a float32 model on a CPU.

The adapter, the norms, attention, the sums between layers and the optimiser stay in float32.
"""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor, nn

from grpokit.cpu.kernels import Kernels, load_kernels
from grpokit.cpu.plain_layers import LLAMA_LIKE
from grpokit.types import Context, Model
from grpokit.upstream.model_parts import base_of

MANY_ROWS = 32  # from here on, it pays to lay a weight out for our kernel in each call
DECODED_ROWS = 16  # the number of rows for which oneDNN lays a weight out


@cache
def bfloat16_kernels() -> Kernels | None:
    """Return our kernels where they multiply in bfloat16, unless oneDNN has Intel's matrix unit, which is faster."""
    has_amx = torch.cpu.get_capabilities().get("amx_bf16") and torch.cpu._init_amx()
    kernels = None if has_amx else load_kernels()
    return kernels if kernels and kernels.has_bfloat16 else None


def kernels_for(weight: Tensor) -> Kernels | None:
    """Return our kernels if they multiply many rows by this weight faster than torch does."""
    return bfloat16_kernels() if weight.is_cpu and weight.dtype == torch.bfloat16 else None


def product(rows: Tensor, weight: Tensor) -> Tensor:
    """Multiply by an (outputs, inputs) matrix in that matrix's type, and return float32."""
    needs_grad = torch.is_grad_enabled() and (rows.requires_grad or weight.requires_grad)
    has_many_rows = rows.numel() >= MANY_ROWS * rows.shape[-1]
    if has_many_rows and rows.dtype == torch.float32 and not needs_grad and (kernels := kernels_for(weight)):
        return kernels.linear(rows, kernels.pack(weight, weight[:, :0], weight[:0]))[0]
    return nn.functional.linear(rows.to(weight.dtype), weight).float()


def packed_product(weight: Tensor) -> Callable[[Tensor], Tensor]:
    """Return `product` for few rows at a time. oneDNN would otherwise lay the weight out again in every call."""
    if weight.dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return lambda rows: product(rows, weight)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), DECODED_ROWS)
    dtype = weight.dtype
    return lambda rows: torch.ops.mkldnn._linear_pointwise(rows.to(dtype), packed, None, "none", [], "").float()


class _FrozenProduct(torch.autograd.Function):
    """A product with a frozen weight. Both the forward and the backward pass multiply in the weight's type."""

    @staticmethod
    def forward(ctx: Context, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        return product(rows, weight)

    @staticmethod
    def backward(ctx: Context, *grads: Tensor) -> tuple[Tensor, None]:
        return product(grads[0], ctx.saved_tensors[0].T), None


class Bfloat16Linear(nn.Linear):
    """A frozen linear layer with a bfloat16 weight, whose inputs and outputs are float32."""

    def forward(self, input: Tensor) -> Tensor:
        output = _FrozenProduct.apply(input, self.weight)
        return output if self.bias is None else output + self.bias


def cast_frozen_layers_to_bfloat16(model: Model) -> None:
    """Cast the head, the layers under an adapter, and every linear layer of a Llama-like decoder.

    The other layers of any other model stay as they are, because such a model may read a layer's weight by itself.
    """
    base = base_of(model)
    layers = [base.get_output_embeddings(), *(getattr(module, "base_layer", None) for module in base.modules())]
    if base.config.get_text_config().model_type in LLAMA_LIKE:
        layers += base.get_decoder().modules()
    for layer in layers:
        if type(layer) is nn.Linear and not layer.weight.requires_grad:
            weight = nn.Parameter(layer.weight.bfloat16(), requires_grad=False)
            layer.__class__ = Bfloat16Linear
            layer.weight = weight
