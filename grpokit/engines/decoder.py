"""The forward pass that the native engine decodes with.

With one token in each row, Python and small tensor operations take as long as the matrix products. So Llama and its
close relatives get a forward pass with a third of the operations. Under Unsloth on a GPU their `forward` bypasses
our attention, so we call their layers one by one. Any other model runs its own `forward`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRMSNorm, rotate_half

from grpokit.cpu.kernels import Kernels, load_kernels
from grpokit.cpu.plain_layers import LLAMA_LIKE, heads_of, is_plain, window_of
from grpokit.cpu.rollout_layers import RolloutLinear, can_copy, factors, joined, rollout_layers
from grpokit.engines.prefix_cache import PrefixCache
from grpokit.forward.packing import Layout, layout_attention
from grpokit.types import Model
from grpokit.upstream.workarounds import has_unsloths_forward

# A long prefill goes through the MLP this many tokens at a time, so that the wide tensors stay in the CPU's cache.
MLP_ROWS = 256

# A decoder takes ids and positions shaped (batch, tokens), a layout, and the indices of the tokens to score.
# It returns the logits of those tokens, or of all tokens if the indices are None.
Decoder = Callable[[Tensor, Tensor, Layout, Tensor | None], Tensor]


def _rms_norm(kernels: Kernels, norm: LlamaRMSNorm) -> Callable[[Tensor], Tensor]:
    weight, epsilon = norm.weight.detach(), norm.variance_epsilon
    return lambda x: kernels.norm(x, weight, epsilon)[0]


def _projections(block: LlamaDecoderLayer) -> list[object]:
    attention = [getattr(block.self_attn, f"{name}_proj") for name in "qkvo"]
    return attention + [getattr(block.mlp, f"{name}_proj") for name in ("gate", "up", "down")]


class _Block:
    """A decoder layer that calls our kernels, with one matrix product for its queries, keys and values."""

    def __init__(self, kernels: Kernels, block: LlamaDecoderLayer) -> None:
        attention = block.self_attn
        q, k, v, *others = map(factors, _projections(block))
        self._kernels = kernels
        self._qkv = RolloutLinear(joined(q, k, v))
        self._o, self._gate, self._up, self._down = map(RolloutLinear, others)
        self._attention_norm = _rms_norm(kernels, block.input_layernorm)
        self._mlp_norm = _rms_norm(kernels, block.post_attention_layernorm)
        head_norms = (getattr(attention, name, None) for name in ("q_norm", "k_norm"))
        self._head_norms = [_rms_norm(kernels, norm) for norm in head_norms if norm is not None]
        self._heads = [len(layer.weight) // attention.head_dim for layer in (q, k, v)]
        self._scale = attention.scaling
        self._window = window_of(attention)

    def __call__(self, hidden: Tensor, cos: Tensor, sin: Tensor, layout: Layout) -> None:
        """Update `hidden`, shaped (batch * tokens, width). `cos` and `sin` are (batch, tokens, dim)."""
        batch, tokens, dim = cos.shape
        heads = self._qkv(self._attention_norm(hidden)).view(batch, tokens, -1, dim)
        query, key, value = heads.transpose(1, 2).split_with_sizes(self._heads, 1)
        for part, norm in zip((query, key), self._head_norms, strict=False):
            part.copy_(norm(part))
        self._kernels.rotate(heads, cos, sin, in_place=sum(self._heads[:2]))  # the queries and the keys are views of it
        attended = layout.attend(self, query, key, value, self._scale, self._window)
        hidden += self._o(attended.reshape(batch * tokens, -1))
        for rows in hidden.split(MLP_ROWS) if len(hidden) > MLP_ROWS else (hidden,):
            normed = self._mlp_norm(rows)
            rows.add_(self._down(self._kernels.gate(self._gate(normed), self._up(normed))[0]))


def _can_fuse(model: Model) -> bool:
    config = model.config.get_text_config()
    if config.model_type not in LLAMA_LIKE or config.hidden_act != "silu" or getattr(config, "mlp_bias", False):
        return False
    projections = [layer for block in model.get_decoder().layers for layer in _projections(block)]
    layers = [model.lm_head, *projections]
    return can_copy(model) and all(map(is_plain, layers))


def _fused_decoder(model: Model) -> Decoder | None:
    kernels = load_kernels() if _can_fuse(model) else None
    if not kernels:
        return None
    backbone = model.get_decoder()
    blocks = [_Block(kernels, layer) for layer in backbone.layers]
    norm = _rms_norm(kernels, backbone.norm)
    head = RolloutLinear(factors(model.lm_head))

    def decode(input_ids: Tensor, position_ids: Tensor, layout: Layout, keep: Tensor | None) -> Tensor:
        hidden = backbone.embed_tokens(input_ids).flatten(0, 1)
        cos, sin = (values.contiguous() for values in backbone.rotary_emb(hidden, position_ids))
        for block in blocks:
            block(hidden, cos, sin, layout)
        return head(norm(hidden if keep is None else hidden[keep]))

    return decode


def runs_layer_by_layer(model: Model) -> bool:
    return model.config.model_type in LLAMA_LIKE and has_unsloths_forward(model)


def _layerwise_decoder(model: Model) -> Decoder:
    backbone = model.model
    rotary = backbone.rotary_emb
    frequencies = rotary.inv_freq.float().to(model.device).repeat(2)
    scaling = getattr(rotary, "attention_scaling", 1.0)

    def decode(input_ids: Tensor, position_ids: Tensor, layout: Layout, keep: Tensor | None) -> Tensor:
        hidden = backbone.embed_tokens(input_ids)
        angles = position_ids[:, None, :, None] * frequencies
        cos = (scaling * angles.cos()).to(hidden.dtype)
        sin = (scaling * angles.sin()).to(hidden.dtype)
        for block in backbone.layers:
            attention = block.self_attn
            query, key, value = (heads.transpose(1, 2) for heads in heads_of(attention, block.input_layernorm(hidden)))
            query, key = (heads * cos + rotate_half(heads) * sin for heads in (query, key))
            attended = layout.attend(attention, query, key, value, attention.scaling, window_of(attention))
            hidden = hidden + attention.o_proj(attended.flatten(2))
            hidden = hidden + block.mlp(block.post_attention_layernorm(hidden))
        hidden = backbone.norm(hidden if keep is None else hidden[:, keep]).flatten(0, 1)
        return model.lm_head(hidden.to(model.lm_head.weight.dtype))

    return decode


@contextmanager
def decoder(model: Model, prefix_cache: PrefixCache | None = None) -> Iterator[Decoder]:
    """Provide the quickest forward pass for the model's current weights."""

    def own_forward(input_ids: Tensor, position_ids: Tensor, layout: Layout, keep: Tensor | None) -> Tensor:
        return model(
            input_ids=input_ids,
            position_ids=position_ids,
            logits_to_keep=0 if keep is None else keep,
            use_cache=False,
            grpokit_layout=layout,
        ).logits.flatten(0, 1)

    if runs_layer_by_layer(model):
        yield _layerwise_decoder(model)
    elif fused := (prefix_cache or PrefixCache()).once(_fused_decoder, model):
        # Inference mode saves the bookkeeping of views. It is safe, as this decoder leaves no tensor in the model.
        with torch.inference_mode():
            yield fused
    else:
        with rollout_layers(model), layout_attention(model):
            yield own_forward
