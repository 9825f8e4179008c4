"""Layers for an update in float32 on a CPU: the same gradients, with fewer tensors written and fewer kept."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaMLP, LlamaRMSNorm

from grpokit.cpu.bfloat16 import Bfloat16Linear, kernels_for, product
from grpokit.cpu.kernels import Kernels, load_kernels
from grpokit.cpu.plain_layers import LLAMA_LIKE, heads_of, swappable_layers, window_of
from grpokit.types import Context, Model


class _Adapted(NamedTuple):
    """A frozen layer under an adapter. Its matrix is `weight + scale * up @ down`."""

    weight: Tensor
    up: Tensor
    down: Tensor
    scale: float

    def times(self, x: Tensor, total: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the layer's output, added to any `total` in place, and the input of `up`."""
        if kernels := kernels_for(self.weight):
            return kernels.linear(x, kernels.pack(self.weight, self.up, self.down), self.scale, total)
        low_rank = (x @ self.down.T).mul_(self.scale)
        output = product(x, self.weight)
        return (output if total is None else total.add_(output)).addmm_(low_rank, self.up.T), low_rank

    def backward(self, grad: Tensor, total: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the gradient of the input, added to any `total` in place, and that of the output of `down`."""
        return _Adapted(self.weight.T, self.down.T, self.up.T, self.scale).times(grad, total)

    def grads(self, x: Tensor, low_rank: Tensor, low_rank_grad: Tensor, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Return a gradient for each field."""
        rank, times = len(self.down), _kernels().transposed_product
        return None, times(grad, low_rank)[:, :rank], times(low_rank_grad, x)[:rank], None


def _kernels() -> Kernels:
    kernels = load_kernels()
    assert kernels
    return kernels


class _FrozenNorm(torch.autograd.Function):
    """An RMS norm that keeps its output, which the next layer's adapter keeps anyway, and not its input."""

    @staticmethod
    def forward(ctx: Context, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        output, factors = _kernels().norm(x, weight, epsilon)
        ctx.save_for_backward(output, weight, factors)
        return output

    @staticmethod
    def backward(ctx: Context, *grads: Tensor) -> tuple[Tensor, None, None]:
        return _kernels().norm_backward(*ctx.saved_tensors, *grads), None, None


class _Rotation(torch.autograd.Function):
    """The rotary embedding of heads that are shaped (batch, tokens, heads, dim)."""

    @staticmethod
    def forward(ctx: Context, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _kernels().rotate(heads, cos, sin)

    @staticmethod
    def backward(ctx: Context, *grads: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _kernels().rotate(grads[0], cos, sin, -1), None, None


class _Linear(torch.autograd.Function):
    """A frozen layer under an adapter. It takes the input, and then the fields of `_Adapted`."""

    @staticmethod
    def forward(ctx: Context, x: Tensor, *fields: Any) -> Tensor:
        ctx.state = _Adapted(*fields)
        output, low_rank = ctx.state.times(x)
        ctx.save_for_backward(x, low_rank)
        return output

    @staticmethod
    def backward(ctx: Context, *grads: Tensor) -> tuple[Tensor | None, ...]:
        grad = grads[0].contiguous()
        x_grad, low_rank_grad = ctx.state.backward(grad)
        return x_grad, *ctx.state.grads(*ctx.saved_tensors, low_rank_grad, grad)


class _Mlp(torch.autograd.Function):
    """A gated MLP. It takes the input, and then the fields of its three layers' `_Adapted`.

    Of its four wide tensors it keeps two, in the type of its weights, and computes the input of its last layer again.
    """

    @staticmethod
    def forward(ctx: Context, x: Tensor, *fields: Any) -> Tensor:
        ctx.state = gate_layer, up_layer, down_layer = [_Adapted(*fields[start : start + 4]) for start in (0, 4, 8)]
        gate, gate_low_rank = gate_layer.times(x)
        up, up_low_rank = up_layer.times(x)
        gated, *kept = _kernels().gate(gate, up, in_bfloat16=gate_layer.weight.dtype == torch.bfloat16)
        output, down_low_rank = down_layer.times(gated)
        ctx.save_for_backward(x, *kept, gate_low_rank, up_low_rank, down_low_rank)
        return output

    @staticmethod
    def backward(ctx: Context, *grads: Tensor) -> tuple[Tensor | None, ...]:
        gate_layer, up_layer, down_layer = ctx.state
        x, gate, up, gate_low_rank, up_low_rank, down_low_rank = ctx.saved_tensors
        grad = grads[0].contiguous()
        gated_grad, down_low_rank_grad = down_layer.backward(grad)
        gate_grad, up_grad, gated = _kernels().gate_backward(gate, up, gated_grad)
        down_grads = down_layer.grads(gated, down_low_rank, down_low_rank_grad, grad)
        x_grad, gate_low_rank_grad = gate_layer.backward(gate_grad)
        gate_grads = gate_layer.grads(x, gate_low_rank, gate_low_rank_grad, gate_grad)
        x_grad, up_low_rank_grad = up_layer.backward(up_grad, x_grad)
        return x_grad, *gate_grads, *up_layer.grads(x, up_low_rank, up_low_rank_grad, up_grad), *down_grads


def _adapted(layer: LoraLinear) -> _Adapted | None:
    """Return the layer's matrices if it has one active adapter, with no dropout.

    It is asked at each call, as a loss may switch adapters.
    """
    names = [] if layer.disable_adapters else layer.active_adapters
    name = names[0] if len(names) == 1 and names[0] in layer.lora_A else None
    if not (name and isinstance(layer.lora_dropout[name], nn.Identity)):
        return None
    return _Adapted(layer.base_layer.weight, layer.lora_B[name].weight, layer.lora_A[name].weight, layer.scaling[name])


def _linear_forward(layer: LoraLinear, x: Tensor) -> Tensor:
    adapted = _adapted(layer)
    if not adapted:
        return type(layer).forward(layer, x)
    output = _Linear.apply(x.flatten(0, -2), *adapted).view(*x.shape[:-1], -1)
    return output if layer.base_layer.bias is None else output + layer.base_layer.bias


def _mlp_forward(mlp: LlamaMLP, x: Tensor) -> Tensor:
    gate, up, down = map(_adapted, _mlp_layers(mlp))
    if not (gate and up and down):
        return type(mlp).forward(mlp, x)
    return _Mlp.apply(x.flatten(0, -2), *gate, *up, *down).view_as(x)


def _attention_forward(attention: LlamaAttention, hidden_states: Tensor, **options: Any) -> tuple[Tensor, None]:
    layout = options.get("grpokit_layout")
    if layout is None:
        return type(attention).forward(attention, hidden_states, **options)
    query, key, value = heads_of(attention, hidden_states)
    query, key = (_Rotation.apply(heads, *options["position_embeddings"]) for heads in (query, key))
    heads = (part.transpose(1, 2) for part in (query, key, value))
    return attention.o_proj(layout.attend(attention, *heads, attention.scaling, window_of(attention)).flatten(2)), None


def _norm_forward(norm: LlamaRMSNorm, x: Tensor) -> Tensor:
    return _FrozenNorm.apply(x, norm.weight, norm.variance_epsilon)


def _mlp_layers(mlp: LlamaMLP) -> list[Any]:
    return [mlp.gate_proj, mlp.up_proj, mlp.down_proj]


def _is_a(module: nn.Module, kind: str) -> bool:
    return type(module).__name__.lower() in [family + kind for family in LLAMA_LIKE]


def _fused_forwards(model: Model) -> dict[Any, Any]:
    """Return the fused forward function of each module that can take one."""
    forwards: dict[object, object] = {}
    for _, _, layer in swappable_layers(model):
        base: Any = getattr(layer, "base_layer", None)
        if type(base) in (nn.Linear, Bfloat16Linear) and not base.weight.requires_grad and "forward" not in vars(layer):
            forwards[layer] = _linear_forward
    if not (forwards and load_kernels()):
        return {}
    for module in model.modules():
        if _is_a(module, "mlp") and module.config.hidden_act == "silu":
            if all(layer in forwards and layer.bias is None for layer in _mlp_layers(module)):
                forwards[module] = _mlp_forward
        elif _is_a(module, "attention"):
            forwards[module] = _attention_forward
        elif _is_a(module, "rmsnorm") and not module.weight.requires_grad and module.weight.abs().min() > 1e-12:
            forwards[module] = _norm_forward  # its backward pass divides by the weight
    return forwards


def _in_float32(forward: Callable[..., Any], module: Any, *arguments: Tensor, **options: Any) -> Any:
    """Use a fused forward pass only outside autocast, because the kernels take no 16-bit tensors."""
    if torch.is_autocast_enabled("cpu"):
        return type(module).forward(module, *arguments, **options)
    return forward(module, *arguments, **options)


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
