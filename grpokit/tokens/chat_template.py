"""Turn prompts into tokens and tokens into text, the same way for training and evaluation."""

import inspect
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from copy import copy, deepcopy
from functools import cache, cached_property, lru_cache, partial
from typing import Any, Self

from jinja2 import TemplateError

from grpokit.config.base_keys import BaseKeys
from grpokit.data.prompts import Message, Messages
from grpokit.data.toolbox import load_toolbox
from grpokit.data.turns import OPEN, THOUGHT_FIELDS, as_functions, for_template, images_of, in_parts, knows_tools
from grpokit.errors import InputError, first_line
from grpokit.tokens.image_processor import ImageBatch, ImageProcessor
from grpokit.tokens.token_ids import is_image
from grpokit.types import Tokenizer

_OPEN_THINK = re.compile(r"<think>\s*$")
_BATCH = 1024


def response_template(tokenizer: Tokenizer) -> dict[str, Any] | None:
    """Return how to read the model's own tool calls, where its tokenizer or TRL knows their form.

    TRL 1.15.0 strips each argument of an XML-style call and reads it as JSON, so that the text 3.10 becomes 3.1.
    This leaves it as text, for the parser to convert by the tool's own schema.
    """
    from trl.chat_template_utils import add_response_schema

    try:
        own = getattr(tokenizer, "response_template", None)
        template = deepcopy(own or add_response_schema(copy(tokenizer)).response_template)
    except ValueError:
        return None
    reading = template["fields"].get("tool_calls", {}).get("content_args", {})
    if "tag_pattern" in reading and "string_delims" not in str(reading):
        pattern = reading["tag_pattern"].replace(r"\s*(?P<value>.*?)\s*", r"\n?(?P<value>.*?)\n?")
        reading.update(tag_pattern=pattern, value_parser=None)
    return template


@lru_cache(maxsize=4)
def _known_lengths(tokenizer_name: str, vocabulary: int, setting: str) -> dict[int, int]:
    """Return the counts of tokens that were found with this tokenizer and template, by the hash of each prompt."""
    return {}


class PromptCodec:
    """A tokenizer and its chat template, which render and encode prompts and decode completions.

    With `whole`, a method takes a conversation that ends with a reply, and closes that reply.
    """

    def __init__(self, tokenizer: Tokenizer, config: BaseKeys) -> None:
        """`tokenizer` may be the processor of a model that takes images."""
        self.processor: Any = tokenizer if hasattr(tokenizer, "image_processor") else None
        self.image_processor = ImageProcessor(self.processor) if self.processor else None
        if self.processor:
            tokenizer = tokenizer.tokenizer
        self.tokenizer = tokenizer
        self._template_options = config.trl_options.get("chat_template_kwargs") or {}
        self.start_tokens = [token for token in tokenizer("")["input_ids"][:1] if token == tokenizer.bos_token_id]
        self.added_tokens = {number: str(token) for number, token in tokenizer.added_tokens_decoder.items()}
        self.special_tokens = tuple(str(token) for token in tokenizer.added_tokens_decoder.values() if token.special)
        template = str((self.processor or tokenizer).chat_template)
        self._template = template
        # The field of a message from which the template takes a reply's thinking, if it has one.
        fields = (
            name for name in THOUGHT_FIELDS if re.search(rf"(?:message|msg|m)(?:\.|\[.|\.get\(.){name}\b", template)
        )
        self._thought_field = next(fields, None)
        self._unspoken = {tokenizer.eos_token_id, tokenizer.pad_token_id}
        # Whether a prompt's last reply is continued. Elsewhere a conversation may hold two replies in a row.
        self._continues = config.samples_in_training
        self.toolbox = load_toolbox(config)
        self.tools = self.toolbox.schemas if self.toolbox else []  # every prompt offers them
        has_think_tags = bool(re.search(r"<think>|<\|channel", template))
        self.thinks = has_think_tags or getattr(config, "reasoning_tag", None) == "think"
        self._parser = cache(partial(response_template, tokenizer))

    def offering(self, tools: list[Message]) -> Self:
        """Return a codec whose prompts offer these tools."""
        other = copy(self)
        other.tools = tools
        return other

    def with_template_options(self, options: dict[str, Any]) -> Self:
        """Return a codec that gives the chat template these variables too. The library's own arguments are refused."""
        arguments = inspect.signature((self.processor or self.tokenizer).apply_chat_template).parameters
        reserved = options.keys() & {*arguments, "messages"}
        if reserved:
            name = next(iter(reserved))
            raise InputError(f"chat_template_kwargs: {name} is no variable of a chat template. Leave it out.")
        other = copy(self)
        other._template_options = self._template_options | options
        return other

    @property
    def parser(self) -> dict[str, Any] | None:
        return self._parser() if self.tools and knows_tools(self._template) else None

    @property
    def has_tool_template(self) -> bool:
        """Whether to let the template write tool calls. In an episode, that needs a parser that can read them."""
        return knows_tools(self._template) and bool(not self.tools or self.parser or OPEN in self._template)

    @property
    def calls_in_json(self) -> bool:
        """Whether the model writes a call as JSON between <tool_call> tags."""
        return not self.has_tool_template or (OPEN in self._template and "tag_pattern" not in str(self.parser))

    def as_given(self, turns: Messages) -> Messages:
        """Return turns in the form that the template takes, which for a processor is in parts."""
        if not self.image_processor:
            return turns
        return [in_parts(turn, self.image_processor.escape_special_tokens) for turn in turns]

    def _apply_template(self, prompt: Messages, whole: bool) -> str:
        owner = self.processor or self.tokenizer
        turns, tools = for_template(prompt, self.has_tool_template, self._thought_field)
        if not owner.chat_template:
            before_reply = turns[:-1] if whole else turns
            earlier = "".join(f"{turn['role'].title()}: {turn['content']}\n\n" for turn in before_reply)
            return f"{earlier}Assistant:\n{turns[-1]['content'] if whole else ''}"
        options = {"tokenize": False, "add_generation_prompt": not whole, "tools": tools, **self._template_options}
        has_system = len(turns) > 1 and turns[0]["role"] == "system"
        try:
            if has_system and self._skips_system:
                raise TemplateError("it has no system role")
            text = owner.apply_chat_template(self.as_given(turns), **options)
        except TemplateError as error:
            if has_system:  # some templates, such as Gemma's, have no such role
                system, first, *rest = turns
                joined = first | {"content": f"{system['content']}\n\n{first['content']}", "tools": tools}
                return self._apply_template([joined, *rest], whole)
            raise InputError(
                f"The model's chat template refuses a prompt ({first_line(error)}). Mend its roles."
            ) from None
        if not whole:
            return text
        thought, closed, _ = turns[-1]["content"].partition("</think>")
        if closed and thought.replace("<think>", "").strip() not in text and "tool_calls" not in turns[-1]:
            # The template has dropped the thinking, as DeepSeek-R1's does from any reply.
            return self._continued(prompt[:-1], turns[-1]["content"])
        return text

    def _continued(self, prompt: Messages, reply: str) -> str:
        asked = self._apply_template(prompt, whole=False)
        return asked + (reply.removeprefix("<think>").lstrip() if _OPEN_THINK.search(asked) else reply)

    @cached_property
    def _skips_system(self) -> bool:
        """Say whether the template leaves a system turn out, as some do with no complaint."""
        turns = [{"role": "system", "content": "a1b2c3"}, {"role": "user", "content": "-"}]
        options = {"tokenize": False, **self._template_options}
        return "a1b2c3" not in (self.processor or self.tokenizer).apply_chat_template(self.as_given(turns), **options)

    def offered_tools(self, prompt: Messages) -> list[Message]:
        """Return the schemas of a row's own tools, and then those of the config's that it does not describe."""
        own = as_functions(prompt[0]["tools"], "a tool") if prompt[0].get("tools") else []
        names = [tool["function"]["name"] for tool in own]
        return own + [tool for tool in self.tools if tool["function"]["name"] not in names]

    def is_begun(self, prompt: str | Messages) -> bool:
        """Say whether the prompt ends in the first words of the reply."""
        return self._continues and not isinstance(prompt, str) and len(prompt) > 1 and prompt[-1]["role"] == "assistant"

    def begun_text(self, prompt: str | Messages) -> str:
        """Return the start of the reply that the prompt holds, without an open <think> tag, which `decode` adds."""
        if isinstance(prompt, str) or not self.is_begun(prompt):
            return ""
        before_reply = _OPEN_THINK.sub("", self.render(prompt[:-1]))
        return _OPEN_THINK.sub("", self.render(prompt).removeprefix(before_reply))

    def reply_closer(self) -> int | None:
        """Return the token that ends a reply in the template. A base model may not know it as an end."""
        with suppress(InputError):
            exchange = [{"role": role, "content": "-"} for role in ("user", "assistant")]
            return self.encode([exchange], whole=True)[0][-1] if self.tokenizer.chat_template else None
        return None

    def render(self, prompt: str | Messages, whole: bool = False) -> str:
        """Return the text exactly as the model sees it, with a placeholder for each image."""
        if not self.image_processor and images_of(prompt):
            raise InputError("A message holds an image, and the model was loaded for text. Set vision: true.")
        if self.tools and not isinstance(prompt, str):
            prompt = [prompt[0] | {"tools": self.offered_tools(prompt)}, *prompt[1:]]
        if isinstance(prompt, str):
            text = self.image_processor.escape_special_tokens(prompt) if self.image_processor else prompt
        elif self.is_begun(prompt) and not whole:
            text = self._continued(prompt[:-1], prompt[-1]["content"])
        else:
            text = self._apply_template(prompt, whole)
        if self.processor and self.start_tokens:  # a processor's template may leave that to the tokenizer
            text = self.tokenizer.bos_token + text.removeprefix(self.tokenizer.bos_token)
        if not whole:
            return text
        text = text.rstrip()
        if text.endswith(self.special_tokens):
            return text
        return text + (self.tokenizer.eos_token or "")

    def encode(self, prompts: Sequence[str | Messages], whole: bool = False) -> list[list[int]]:
        if self.image_processor:
            return [self.image_processor.encode(self.render(prompt, whole), images_of(prompt)) for prompt in prompts]
        texts = [self.render(prompt, whole) for prompt in prompts]
        encoded = self.tokenizer(texts, add_special_tokens=False)["input_ids"] if texts else []
        # A chat template writes the beginning-of-sequence token itself. Plain text gets it here, once.
        start = self.start_tokens
        return [
            ids if (self.tokenizer.chat_template and not isinstance(prompt, str)) or ids[:1] == start else start + ids
            for prompt, ids in zip(prompts, encoded, strict=True)
        ]

    def image_batch(self, references: Iterable[str]) -> ImageBatch | None:
        """Return the images as a model takes them, or None if there are none."""
        references = list(references)
        return ImageBatch(self.image_processor, references) if self.image_processor and references else None

    def known(self, token_ids: Sequence[int]) -> list[int]:
        """Return ids that the tokenizer knows: each token of an image is given the model's own image token id."""
        if not self.image_processor:
            return list(token_ids)
        return [self.image_processor.token_id if is_image(token) else token for token in token_ids]

    def lengths(self, prompts: Sequence[str | Messages], whole: bool = False) -> list[int]:
        """Count the tokens of each prompt. The counts are cached, since the checks and the trainer all ask."""
        setting = repr([self._template, self._template_options, self.tools, self._continues, whole])
        known: dict[int, int] = {}
        if not self.image_processor:
            known = _known_lengths(self.tokenizer.name_or_path, len(self.tokenizer), setting)
        keys = [hash(repr(prompt)) for prompt in prompts]
        unknown = list({key: prompt for key, prompt in zip(keys, prompts, strict=True) if key not in known}.items())
        for start in range(0, len(unknown), _BATCH):
            batch = dict(unknown[start : start + _BATCH])
            known.update(zip(batch, map(len, self.encode(list(batch.values()), whole)), strict=True))
        return [known[key] for key in keys]

    def decode(self, prompt_ids: Sequence[int], completion_ids: Sequence[int]) -> str:
        """Return a completion's text, with special tokens such as <think>. A tag that the prompt opened comes first."""
        opened = _OPEN_THINK.search(self.tokenizer.decode(self.known(prompt_ids[-12:])))
        spoken = [token for token in completion_ids if token not in self._unspoken]
        text = self.tokenizer.decode(spoken, clean_up_tokenization_spaces=False)
        return opened.group() + text if opened else text

    def opens_think(self, prompt: str | Messages) -> bool:
        return _OPEN_THINK.search(self.render(prompt)) is not None
