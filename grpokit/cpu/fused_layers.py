"""Layers for an update in float32 on a CPU: the same gradients, with fewer tensors written and fewer kept."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn
from torch.nn.functional import silu
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from grpokit.cpu.bfloat16 import Bfloat16Linear
from grpokit.cpu.plain_layers import LLAMA_LIKE, swappable_layers
from grpokit.types import Context, Model


class _FrozenNorm(torch.autograd.Function):
    """An RMS norm that keeps its output, which the next layer's adapter keeps anyway, and not its input."""

    @staticmethod
    def forward(ctx: Context, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        factor = (torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_() / len(weight) + epsilon).rsqrt_()
        output = (x * factor).mul_(weight)
        ctx.save_for_backward(output, weight, factor)
        return output

    @staticmethod
    def backward(ctx: Context, *grads: Tensor) -> tuple[Tensor, None, None]:
        (grad,) = grads
        output, weight, factor = ctx.saved_tensors
        along = (grad * output).mean(-1, keepdim=True)
        return (output / weight).mul_(-along).addcmul_(grad, weight).mul_(factor), None, None


class _Gate(torch.autograd.Function):
    """An MLP's gate, silu(gate) * up, with its product with an adapter's A.

    Plain autograd would keep two more tensors of that size.
    """

    @staticmethod
    def forward(ctx: Context, gate: Tensor, up: Tensor, lora_a: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(gate, up, lora_a)
        gated = silu(gate).mul_(up)
        return gated, gated @ lora_a.T

    @staticmethod
    def backward(ctx: Context, *grads: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        gated_grad, low_rank_grad = grads
        gate, up, lora_a = ctx.saved_tensors
        grad = gated_grad.addmm(low_rank_grad, lora_a)
        activated = silu(gate)
        lora_a_grad = low_rank_grad.T @ (activated * up)
        up_grad = activated.mul_(grad)
        return torch.ops.aten.silu_backward(grad.mul_(up), gate), up_grad, lora_a_grad


def _sole_adapter(layer: LoraLinear) -> str | None:
    """Return the layer's one active adapter, if it has one. It is asked at each call, as a loss may switch adapters."""
    names = [] if layer.disable_adapters else layer.active_adapters
    return names[0] if len(names) == 1 and names[0] in layer.lora_A else None


def _with_adapter(layer: LoraLinear, name: str, rows: Tensor, low_rank: Tensor) -> Tensor:
    """Add the adapter's product in place. PEFT writes it out, scales it and adds it, in three operations."""
    return layer.base_layer(rows).addmm_(low_rank * layer.scaling[name], layer.lora_B[name].weight.T)


def _linear_forward(layer: LoraLinear, x: Tensor) -> Tensor:
    name = _sole_adapter(layer)
    if not name:
        return type(layer).forward(layer, x)
    rows = x.flatten(0, -2)
    low_rank = layer.lora_A[name](layer.lora_dropout[name](rows))
    return _with_adapter(layer, name, rows, low_rank).view(*x.shape[:-1], -1)


def _mlp_forward(mlp: LlamaMLP, x: Tensor) -> Tensor:
    down = mlp.down_proj
    rows = x.flatten(0, -2)
    name = _sole_adapter(down)
    if not (name and isinstance(down.lora_dropout[name], nn.Identity)):
        return type(mlp).forward(mlp, x)
    gated, low_rank = _Gate.apply(mlp.gate_proj(rows), mlp.up_proj(rows), down.lora_A[name].weight)
    return _with_adapter(down, name, gated, low_rank).view_as(x)


def _norm_forward(norm: LlamaRMSNorm, x: Tensor) -> Tensor:
    return _FrozenNorm.apply(x, norm.weight, norm.variance_epsilon)


def _is_a(module: nn.Module, kind: str) -> bool:
    return type(module).__name__.lower() in [family + kind for family in LLAMA_LIKE]


def _fused_forwards(model: Model) -> dict[Any, Any]:
    """Return the fused forward function of each module that can take one."""
    forwards: dict[object, object] = {}
    for parent, name, layer in swappable_layers(model):
        if type(getattr(layer, "base_layer", None)) in (nn.Linear, Bfloat16Linear) and "forward" not in vars(layer):
            forwards[layer] = _linear_forward
            if name == "down_proj" and _is_a(parent, "mlp") and getattr(parent.config, "hidden_act", None) == "silu":
                forwards[parent] = _mlp_forward
    if not forwards:
        return forwards
    for norm in model.modules():
        if _is_a(norm, "rmsnorm") and not norm.weight.requires_grad and norm.weight.abs().min() > 1e-12:
            forwards[norm] = _norm_forward  # its backward pass divides by the weight
    return forwards


def _in_float32(forward: Callable[[Any, Tensor], Tensor], module: Any, x: Tensor) -> Tensor:
    """Use a fused forward pass only outside autocast, whose 16-bit products cannot be added in place to float32."""
    if torch.is_autocast_enabled("cpu"):
        return type(module).forward(module, x)
    return forward(module, x)


@contextmanager
def fused_layers(model: Model) -> Iterator[None]:
    """Give the model's layers their fused forward functions, and take them away afterwards."""
    forwards = _fused_forwards(model)
    modules = [module for module in forwards if "forward" not in vars(module)]  # another library's patch stays
    for module in modules:
        module.forward = partial(_in_float32, forwards[module], module)
    try:
        yield
    finally:
        for module in modules:
            del module.forward
