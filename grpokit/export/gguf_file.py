"""Write a model of the Llama or Qwen families as GGUF. Packaged builds of llama.cpp come without its converter."""

import json
from collections.abc import Iterator
from pathlib import Path

import gguf
import torch
from torch import Tensor

from grpokit.errors import InputError
from grpokit.types import Model, ModelConfig, Tokenizer

_ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
}
# A fragment of a pre-tokenizer's JSON, and llama.cpp's name for that pre-tokenizer. The first match counts.
_SPLITTING = {r"\\p{N}{1,3}": "llama-bpe", r"|\\p{N}|": "qwen2", '"Digits"': "smollm", '"use_regex": true': "gpt-2"}


def _splitting(tokenizer: Tokenizer) -> str | None:
    rules = json.dumps(json.loads(tokenizer.backend_tokenizer.to_str())["pre_tokenizer"])
    if "ByteLevel" not in rules:
        return None
    return next((name for fragment, name in _SPLITTING.items() if fragment in rules), None)


def check_convertible(config: ModelConfig, tokenizer: Tokenizer) -> None:
    kind = (getattr(config, "rope_parameters", None) or {}).get("rope_type", "default")
    if config.model_type not in _ARCHITECTURES:
        reason = f"its architecture is {config.model_type}, not one of {', '.join(_ARCHITECTURES)}"
    elif not hasattr(tokenizer, "backend_tokenizer") or not _splitting(tokenizer):
        reason = "its tokenizer is not a byte-level one that grpokit knows"
    elif kind != "default" and (kind, config.model_type) != ("llama3", "llama"):
        reason = f"it scales its positions by {kind}"
    elif "sliding_attention" in (getattr(config, "layer_types", None) or ()) or getattr(config, "sliding_window", None):
        reason = "it has a sliding window"
    else:
        return
    raise InputError(
        f"--format gguf cannot convert this model: {reason}. "
        "Export it as merged, and run convert_hf_to_gguf.py from llama.cpp's source on that."
    )


def _tensors(model: Model, head_dim: int) -> Iterator[tuple[str, Tensor]]:
    config = model.config
    architecture = _ARCHITECTURES[config.model_type]
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for name, weight in model.named_parameters():  # a tied head is left out, and llama.cpp ties it again
        if architecture == gguf.MODEL_ARCH.LLAMA and (".q_proj." in name or ".k_proj." in name):
            # In llama.cpp's RoPE, a dimension rotates with its neighbour, not with the one half a head away.
            weight = weight.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)
        yield str(names.get_name(name, try_suffixes=(".weight", ".bias"))), weight.detach()
    if config.rope_parameters.get("rope_type") == "llama3":
        unscaled = config.rope_parameters["rope_theta"] ** -(torch.arange(0, head_dim, 2) / head_dim)
        yield "rope_freqs.weight", unscaled / model.model.rotary_emb.inv_freq


def _add_tokenizer(writer: gguf.GGUFWriter, tokenizer: Tokenizer, size: int, end_tokens: tuple[int, ...]) -> None:
    tokens = tokenizer.convert_ids_to_tokens(list(range(size)))
    added = tokenizer.added_tokens_decoder

    def kind(index: int) -> int:
        if index in added:
            return gguf.TokenType.CONTROL if added[index].special else gguf.TokenType.USER_DEFINED
        return gguf.TokenType.NORMAL if tokens[index] else gguf.TokenType.UNUSED

    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(str(_splitting(tokenizer)))
    writer.add_token_list([token or f"[PAD{index}]" for index, token in enumerate(tokens)])
    writer.add_token_types(list(map(kind, range(size))))
    writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in merges])
    writer.add_chat_template(tokenizer.chat_template)
    writer.add_add_bos_token(tokenizer("")["input_ids"][:1] == [tokenizer.bos_token_id])
    if tokenizer.bos_token_id is not None:
        writer.add_bos_token_id(tokenizer.bos_token_id)
    adders = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)  # the format has only three
    for add, token in zip(adders, end_tokens, strict=False):
        add(token)


def write_gguf(model: Model, tokenizer: Tokenizer, end_tokens: tuple[int, ...], path: Path, dtype: torch.dtype) -> None:
    """Write a GGUF file whose matrices have `dtype`, which is float16 or float32."""
    config = model.config
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[_ARCHITECTURES[config.model_type]])
    writer.add_file_type(gguf.LlamaFileType.ALL_F32 if dtype == torch.float32 else gguf.LlamaFileType.MOSTLY_F16)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    writer.add_rope_dimension_count(head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    _add_tokenizer(writer, tokenizer, config.vocab_size, end_tokens)
    for name, weight in _tensors(model, head_dim):
        writer.add_tensor(name, weight.to(dtype if weight.ndim > 1 else torch.float32).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
