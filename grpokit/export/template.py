"""Give a saved tokenizer a chat template that prompts the model as its run did."""

import copy
import json

from jinja2 import TemplateError

from grpokit.config.base_keys import BaseKeys
from grpokit.console import warn
from grpokit.data.prompts import Messages
from grpokit.models.source import PROMPT_END
from grpokit.tokens.chat_template import PromptCodec
from grpokit.types import Tokenizer

# How `PromptCodec` writes a conversation for a model that has no template.
_PLAIN_TEMPLATE = (
    "{% for turn in messages %}{{ turn['role'] | title }}: {{ turn['content'] }}{{ '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)


def chat_template(codec: PromptCodec, turns: Messages, config: BaseKeys, is_removable: bool = False) -> str:
    """Return the model's template, with the run's system prompt and examples ahead of a chat with no system turn."""
    tokenizer = codec.tokenizer
    options = config.trl_options.get("chat_template_kwargs") or {}
    start = "{{ bos_token }}" if codec.start_tokens else ""
    own = tokenizer.get_chat_template() if tokenizer.chat_template else start + _PLAIN_TEMPLATE
    if codec.processor:
        own = codec.processor.chat_template
    lines = [
        f"{{%- if {name} is not defined -%}}{{%- set {name} = {_literal(value)} -%}}{{%- endif -%}}"
        for name, value in options.items()
        if name.isidentifier()
    ]
    if turns:
        joined = f"{{%- set messages = {_literal(codec.as_given(turns))} + messages -%}}"
        if turns[0]["role"] == "system" and not codec.processor and _refuses_system_turns(tokenizer):
            # The system prompt goes at the start of the first user turn, as in `PromptCodec.render`.
            system_text = _literal(turns[0]["content"] + "\n\n")
            joined = (
                f"{{%- set rest = {_literal(turns[1:])} + messages -%}}"
                "{%- set messages = [{'role': 'user', 'content': "
                f"{system_text} + rest[0]['content']}}] + rest[1:] -%}}"
            )
        is_bare = f"messages[0]['role'] != 'system' and messages[0] != {_literal(codec.as_given(turns)[0])}"
        lines.append(f"{{%- if {is_bare} -%}}{joined}{{%- endif -%}}")
    if is_removable:
        lines.append(PROMPT_END)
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


def prompting_tokenizer(codec: PromptCodec, turns: Messages, config: BaseKeys, is_removable: bool = False) -> Tokenizer:
    """Return a copy of the tokenizer whose chat template adds the run's system prompt and examples.

    With `is_removable`, grpokit itself leaves those out when it reads the template.
    """
    if config.data_kind == "text":
        return codec.processor or codec.tokenizer
    tokenizer = copy.deepcopy(codec.processor or codec.tokenizer)
    tokenizer.chat_template = chat_template(codec, turns, config, is_removable)
    asked = [{"role": "user", "content": "?"}]
    rendered = tokenizer.apply_chat_template(codec.as_given(asked), tokenize=False, add_generation_prompt=True)
    added = codec.tokenizer.bos_token if codec.processor else None  # a processor leaves that to its tokenizer
    if not rendered.endswith(codec.render(turns + asked).removeprefix(added or "")):
        warn("The saved chat template does not rebuild the training prompt. Pass the turns in README.md yourself.")
    return tokenizer
