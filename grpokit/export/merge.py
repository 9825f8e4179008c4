"""Merge an adapter into full-precision weights, and have the result carry its prompt and its end tokens."""

import json
from dataclasses import replace

import torch
from jinja2 import TemplateError
from transformers import GenerationConfig

from grpokit.config.groups import BaseKeys
from grpokit.config.keys import SharedConfig
from grpokit.data.prompts import Messages
from grpokit.data.tokens import PromptCodec
from grpokit.models.adapters import with_saved_adapter
from grpokit.models.backends import load_base
from grpokit.models.plan import make_plan
from grpokit.models.source import load_pretrained, read_model_config
from grpokit.runs.trained import outside_training
from grpokit.types import Model, ModelConfig, Tokenizer

# How `PromptCodec` writes a conversation for a model that has no template.
_PLAIN_TEMPLATE = (
    "{% for turn in messages %}{{ turn['role'] | title }}: {{ turn['content'] }}{{ '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)


def load_whole(name: str, config: SharedConfig, dtype: torch.dtype = torch.float32) -> Model:
    return load_pretrained(config.model_copy(update={"model_name": name}), dtype=dtype)


def _base_as_trained(config: SharedConfig) -> Model:
    """Return the base in float32, with the rounding of its quantised weights, which the adapter has learnt around."""
    if not (config.load_in_4bit or config.load_in_8bit or is_quantised(read_model_config(config))):
        return load_whole(config.model_name, config)
    model = (
        load_base(config, replace(make_plan(outside_training(config)), dtype="float32")).dequantize(torch.float32).cpu()
    )
    model._weight_conversions = None  # they describe the quantised files, and saving would try to undo them
    return model


def is_quantised(model_config: ModelConfig) -> bool:
    return bool(getattr(model_config, "quantization_config", None))


def merged_model(base: str | None, config: SharedConfig, end_tokens: tuple[int, ...]) -> Model:
    """Merge in float32, because 4 bits could not hold the update, and 16 can round it away."""
    model = load_whole(base, config) if base else _base_as_trained(config)
    if config.init_adapter:
        model = with_saved_adapter(model, config.init_adapter).merge_and_unload()
    model.config.use_cache = True
    model.generation_config = GenerationConfig(  # none of the base model's defaults applied in training
        eos_token_id=list(end_tokens),
        bos_token_id=model.generation_config.bos_token_id,
        pad_token_id=model.generation_config.pad_token_id,
        suppress_tokens=config.suppress_tokens or None,
        max_new_tokens=config.max_completion_length,
    )
    return model


def chat_template(codec: PromptCodec, turns: Messages, config: BaseKeys) -> str:
    """Return the model's template, with the run's system prompt and examples ahead of a chat with no system turn."""
    tokenizer, options = codec.tokenizer, config.trl_options.get("chat_template_kwargs") or {}
    start = "{{ bos_token }}" if codec.start_tokens else ""
    own = tokenizer.get_chat_template() if tokenizer.chat_template else start + _PLAIN_TEMPLATE
    own = codec.processor.chat_template if codec.processor else own
    lines = [
        f"{{%- if {name} is not defined -%}}{{%- set {name} = {_literal(value)} -%}}{{%- endif -%}}"
        for name, value in options.items()
        if name.isidentifier()
    ]
    if turns:
        joined = f"{{%- set messages = {_literal(codec.as_given(turns))} + messages -%}}"
        if (
            turns[0]["role"] == "system" and not codec.processor and _refuses_system_turns(tokenizer)
        ):  # as `PromptCodec.render` does
            joined = (
                f"{{%- set rest = {_literal(turns[1:])} + messages -%}}"
                "{%- set messages = [{'role': 'user', 'content': "
                f"{_literal(turns[0]['content'] + 2 * chr(10))} + rest[0]['content']}}] + rest[1:] -%}}"
            )
        is_bare = f"messages[0]['role'] != 'system' and messages[0] != {_literal(codec.as_given(turns)[0])}"
        lines.append(f"{{%- if {is_bare} -%}}{joined}{{%- endif -%}}")
    return "".join(lines) + own


def _refuses_system_turns(tokenizer: Tokenizer) -> bool:
    try:
        if tokenizer.chat_template:
            tokenizer.apply_chat_template([{"role": role, "content": "-"} for role in ("system", "user")])
    except TemplateError:
        return True
    return False


def _literal(value: object) -> str:
    """Write a value as JSON, whose strings, lists and mappings Jinja reads as data, whatever they hold."""
    return "none" if value is None else json.dumps(value, ensure_ascii=False)
