"""Prompts to tokens and tokens to text, the same way for training and evaluation."""

import re
from collections.abc import Sequence
from typing import Any

from jinja2 import TemplateError

from grpokit.config.keys import SharedConfig
from grpokit.console import warn
from grpokit.data.prompts import Messages
from grpokit.errors import InputError, first_line

_OPEN_THINK = re.compile(r"<think>\s*$")
_BATCH = 1024


class PromptCodec:
    def __init__(self, tokenizer: Any, config: SharedConfig) -> None:
        self.tokenizer = tokenizer
        self._template_options = config.trl_options.get("chat_template_kwargs") or {}
        self.start_tokens = [token for token in tokenizer("")["input_ids"][:1] if token == tokenizer.bos_token_id]

    def render(self, prompt: str | Messages) -> str:
        """The prompt exactly as the model sees it."""
        if isinstance(prompt, str):
            return prompt
        if not self.tokenizer.chat_template:
            return "".join(f"{turn['role'].title()}: {turn['content']}\n\n" for turn in prompt) + "Assistant:\n"
        try:
            options = {"tokenize": False, "add_generation_prompt": True, **self._template_options}
            return self.tokenizer.apply_chat_template(prompt, **options)
        except TemplateError as error:
            if len(prompt) > 1 and prompt[0]["role"] == "system":  # some templates, such as Gemma's, have no such role
                system, first, *rest = prompt
                return self.render([first | {"content": f"{system['content']}\n\n{first['content']}"}, *rest])
            raise InputError(
                f"The model's chat template refuses a prompt ({first_line(error)}). Mend its roles."
            ) from None

    def encode(self, prompts: Sequence[str | Messages]) -> list[list[int]]:
        texts = [self.render(prompt) for prompt in prompts]
        encoded = self.tokenizer(texts, add_special_tokens=False)["input_ids"] if texts else []
        # A chat template writes the beginning-of-sequence token itself. Plain text gets it here, once.
        start = self.start_tokens
        return [
            ids if (self.tokenizer.chat_template and not isinstance(prompt, str)) or ids[:1] == start else start + ids
            for prompt, ids in zip(prompts, encoded, strict=True)
        ]

    def lengths(self, prompts: Sequence[str | Messages]) -> list[int]:
        return [
            len(ids) for start in range(0, len(prompts), _BATCH) for ids in self.encode(prompts[start : start + _BATCH])
        ]

    def decode(self, prompt_ids: Sequence[int], completion_ids: Sequence[int]) -> str:
        """A completion's text. Where the chat template opened <think>, the text starts with that tag too."""
        opened = _OPEN_THINK.search(self.tokenizer.decode(prompt_ids[-12:]))
        text = self.tokenizer.decode(completion_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return opened.group() + text if opened else text

    def opens_think(self, prompt: str | Messages) -> bool:
        return _OPEN_THINK.search(self.render(prompt)) is not None


def fitting_rows(lengths: list[int], limit: int, what: str) -> list[int]:
    """The rows whose prompt is within the limit. The others are counted in a warning, and never cut."""
    rows = [row for row, length in enumerate(lengths) if length <= limit]
    if len(rows) < len(lengths):
        fix = f"Raise max_prompt_length to {max(lengths)}, if the model's context allows, or shorten them."
        if not rows:
            raise InputError(f"Every {what} prompt is longer than {limit} tokens. {fix}")
        count = f"{len(lengths) - len(rows):,} of {len(lengths):,}"
        warn(f"Leaving out {count} {what} prompts longer than {limit} tokens. {fix}")
    return rows
