"""Parse the tool calls in a sampled turn, and build the tokens that follow it. No sampled token is encoded again."""

import json
import re
from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from grpokit.answers.format import AnswerFormat
from grpokit.data.prompts import Message, Messages
from grpokit.data.turns import CLOSE, HOW_TO_CALL, IMAGE, OPEN, images_of
from grpokit.errors import InputError
from grpokit.tokens.chat_template import PromptCodec

UNREADABLE = f"Error: the call cannot be read. {HOW_TO_CALL}"
_SENTINEL = "a1b2c3d4e5"  # stands for the sampled turn while a template renders what follows it


def _plain_calls(said: str) -> list[Message]:
    """Read every call that is written as JSON between the tags. If one cannot be read, none is run."""
    try:
        calls = [json.loads(part.rpartition(OPEN)[2]) for part in said.split(CLOSE)[:-1]]
        return [{"function": {"name": call["name"], "arguments": call.get("arguments")}} for call in calls]
    except (ValueError, RecursionError, TypeError, KeyError):
        return []


def escape_special_tokens(text: str, codec: PromptCodec) -> str:
    """Break up the special tokens in what a tool says, so that it cannot end a turn or begin one."""
    for token in filter(text.__contains__, codec.special_tokens):
        text = text.replace(token, f"{token[0]} {token[1:]}")
    return text


def escaped_turn(turn: Message, codec: PromptCodec) -> Message:
    """Return a turn with the special tokens in its text escaped. The placeholders of its images stay."""
    texts = turn["content"].split(IMAGE) if turn.get("images") else [turn["content"]]
    return turn | {"content": IMAGE.join(escape_special_tokens(text, codec) for text in texts)}


def _after_calls(text: str, only_first: bool = False) -> tuple[int, str] | None:
    """Find where the first run of calls after the thinking ends. Return that index, and the text that follows it."""
    if CLOSE not in text:
        return None
    said = AnswerFormat().after_thinking(text)
    if CLOSE not in said:
        return None
    start = text.rfind(said) if said in text else 0
    end = text.index(CLOSE, start) + len(CLOSE)
    while not only_first and text[end:].lstrip().startswith(OPEN) and CLOSE in text[end:]:
        end = text.index(CLOSE, end) + len(CLOSE)
    return end, text[end:].strip()


class ToolCallParser:
    """A parser of the tool calls in a model's sampled turns, which also encodes the answers to them."""

    def __init__(self, codec: PromptCodec, end_tokens: tuple[int, ...]) -> None:
        self._codec = codec
        self._end_tokens = end_tokens
        added = codec.added_tokens
        closers = [re.escape(added[token]) for token in end_tokens if token in added]
        self._closers = re.compile("|".join(closers) or "(?!)")  # the second pattern never matches

    def _spelt(self, token_ids: list[int]) -> str:
        return self._codec.tokenizer.decode(token_ids, clean_up_tokenization_spaces=False)

    def runs_on(self, token_ids: list[int]) -> bool:
        """Say whether the tokens go on after their calls with anything but another call, such as a made-up result."""
        found = _after_calls(self._spelt(token_ids))
        if not found:
            return False
        _, rest = found
        return not (rest.startswith(OPEN) or OPEN.startswith(rest))

    @property
    def early_stop(self) -> Callable[[list[int]], bool] | None:
        """A test of whether an engine may stop sampling, or None if there are no tools or the model thinks.

        The test sees only the latest tokens, so it cannot tell whether a call is part of the thinking.
        """
        return self.runs_on if self._codec.tools and not self._codec.thinks else None

    def turn_length(self, context: list[int], ids: list[int], only_first: bool = False) -> int:
        """Return how many sampled tokens to keep. A turn ends with its calls, so it cannot make up their results."""
        text = partial(self._codec.decode, context)
        spoken = ids[:-1] if ids[-1:] and ids[-1] in self._end_tokens else ids
        found = self._codec.tools and _after_calls(text(spoken), only_first)
        if not (found and found[1]):
            return len(ids)
        return bisect_left(range(len(ids)), found[0], key=lambda size: len(text(ids[:size])))

    def _parsed(self, context: list[int], token_ids: list[int]) -> Message:
        """Read a turn in the model's own format, with each argument in the type that its tool declares."""
        codec = self._codec
        if codec.parser:
            # JSON has its types already, and transformers 5.17 would convert the texts inside a list.
            tools = codec.tools if "tag_pattern" in str(codec.parser) else None
            with suppress(ValueError, TypeError, KeyError, RecursionError):
                return codec.tokenizer.parse_response(token_ids, codec.parser, prefix=codec.known(context), tools=tools)
        return {}

    def read(self, context: list[int], token_ids: list[int], text: str) -> tuple[Message, bool]:
        """Return a sampled turn as a message, and whether it tries to call a tool. A failed try has no `tool_calls`."""
        if not self._codec.tools:
            return {"role": "assistant", "content": text}, False
        said = AnswerFormat().after_thinking(text)
        message = self._parsed(context, token_ids)
        calls = message.get("tool_calls", [])
        if not calls or (OPEN in text and len(calls) > said.count(OPEN)):  # the parser may take drafts for calls
            message = {"content": text[: text.rfind(said) + said.find(OPEN)].strip()}
            calls = _plain_calls(said)
        functions = [call.get("function", call) for call in calls]
        are_named = all(isinstance(function, dict) and isinstance(function.get("name"), str) for function in functions)
        if functions and are_named:
            calls = [{"name": function["name"], "arguments": function.get("arguments") or {}} for function in functions]
            wrapped = [{"type": "function", "function": call} for call in calls]
            return {"role": "assistant", "content": ""} | message | {"tool_calls": wrapped}, True
        tries_call = CLOSE in said or (OPEN in said and token_ids[-1] in self._end_tokens)
        return {"role": "assistant", "content": text}, tries_call

    def after(self, sampled: list[int], messages: Messages) -> list[int]:
        """Return the tokens that close a sampled turn, hold the answers to it, and open the next one.

        They are cut from a made-up conversation, because a template may rewrite the earlier turns of the real one.
        """
        reply: Message = {"role": "assistant", "content": _SENTINEL}
        answers = [escaped_turn(message, self._codec) for message in messages]
        if answers[0]["role"] == "tool" and self._codec.has_tool_template:
            function = {
                "name": escape_special_tokens(answers[0].get("name", ""), self._codec),
                "arguments": {"x": _SENTINEL},
            }
            reply |= {"content": "", "tool_calls": [{"type": "function", "function": function}]}
        _, found, text = self._codec.render([{"role": "user", "content": "-"}, reply, *answers]).partition(_SENTINEL)
        if not found:
            raise InputError("The model's chat template drops earlier replies, so it cannot take several turns.")
        closer = self._closers.search(text)
        if closer:
            text = text[closer.start() :]
        if self._codec.image_processor:
            token_ids = self._codec.image_processor.encode(text, images_of(answers))
        else:
            token_ids = self._codec.tokenizer.encode(text, add_special_tokens=False)
        is_closed_already = closer and sampled[-1] in self._end_tokens
        return token_ids[1:] if is_closed_already else token_ids
