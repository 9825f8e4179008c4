"""Turn a call into tokens and settings, and its completions into replies. Training and `grpokit serve` share this."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from grpokit.answers.format import AnswerFormat
from grpokit.api.request_bodies import Call, ChatCall
from grpokit.api.sampling_params import SamplingParams, TooLongError
from grpokit.data.images import EMBEDDED, has_image_part, image_info, inline_images
from grpokit.data.problems import check_text
from grpokit.data.prompts import Message, Messages
from grpokit.data.turns import IMAGE, as_functions, read_turn
from grpokit.engines.grammar import Grammar
from grpokit.engines.interface import Completion, Sampling
from grpokit.engines.output_constraints import write_grammar
from grpokit.errors import InputError
from grpokit.tokens.chat_template import PromptCodec
from grpokit.tokens.tool_call_parser import ToolCallParser, escaped_turn

MAX_CHARS_PER_TOKEN = 32  # a longer text is refused without being tokenised


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise InputError(f"The request cannot be used: {str(error).rstrip('.')}.") from None


def codec_for(call: Call, codec: PromptCodec) -> PromptCodec:
    if not isinstance(call, ChatCall):
        return codec.offering([])
    codec = codec.offering(call.offered_tools)
    return codec.with_template_options(call.chat_template_kwargs) if call.chat_template_kwargs else codec


def _embedded_images(message: Message, placeholders: int) -> list[str]:
    """Return a message's images. A client may name no file of this machine's, and no address."""
    images = inline_images([message])
    are_embedded = all(isinstance(image, str) and image.startswith(EMBEDDED) for image in images)
    if len(images) != placeholders or not are_embedded:
        raise ValueError("each image must be a data URL, because no URL is fetched. Send its bytes in base64")
    for image in images:
        image_info(image)
    return images


def read_messages(messages: Messages, codec: PromptCodec) -> Messages:
    """Return a call's messages as the turns of an episode. A tool's result gets the name of the tool."""
    with _explained():
        turns = list(map(read_turn, messages))
        names: dict[str, str] = {}  # the tool of each call, by the call's id
        for turn, message in zip(turns, messages, strict=True):
            if message.get("images"):
                raise ValueError("a message has the field images. Send each as an image_url part, with a data URL")
            if has_image_part(message):
                turn["images"] = _embedded_images(message, turn["content"].count(IMAGE))
            if "tool_calls" in turn:
                turn["tool_calls"] = as_functions(turn["tool_calls"], "a tool call")
                names |= {str(call.get("id")): str(call["function"]["name"]) for call in turn["tool_calls"]}
            if turn["role"] == "developer":
                turn["role"] = "system"
            if turn["role"] == "tool":
                turn.update(name=names.get(turn.get("tool_call_id", ""), turn.get("name", "")))
                turn.update(escaped_turn(turn, codec))
            check_text(turn["content"])
    return turns


def encode(prompt: str | list[Any], codec: PromptCodec, limit: int) -> list[int]:
    """Return the tokens of a text or of some turns. Tokens stay as they are."""
    if isinstance(prompt, list) and not (prompt and isinstance(prompt[0], dict)):
        return prompt
    with _explained():
        text = codec.render(prompt)
        check_text(text)
    if len(text) > limit * MAX_CHARS_PER_TOKEN:
        raise TooLongError(limit, f"it has {len(text):,} characters")
    return codec.encode([prompt])[0]


class CallParams(SamplingParams):
    """The sampling parameters, with those that only the OpenAI and Anthropic routes can set."""

    grammar: str | None = None
    ends_with_calls: bool = False
    holds_to_labels: bool = False

    def applied_to(self, sampling: Sampling, codec: PromptCodec) -> Sampling:
        sampling = super().applied_to(sampling, codec)
        runs_on = ToolCallParser(codec, sampling.end_tokens).runs_on if self.ends_with_calls else None
        stops = [stop for stop in (sampling.holds_stop, runs_on) if stop]
        return replace(
            sampling,
            holds_to_labels=self.holds_to_labels and not (self.grammar or codec.tools),
            grammar=Grammar(self.grammar, codec.tokenizer) if self.grammar else None,
            holds_stop=(lambda ids: any(stop(ids) for stop in stops)) if stops else None,
        )


def params_of(call: Call, codec: PromptCodec, prompt: list[int]) -> CallParams:
    if call.stream and call.count != 1:
        raise InputError("A stream has one choice here. Leave n out.")
    given = call.model_dump(include={"temperature", "top_p", "top_k", "seed", "max_tokens"}, exclude_none=True)
    if isinstance(call, ChatCall):
        given["max_tokens"] = call.max_completion_tokens or call.max_tokens
        given["ends_with_calls"] = bool(ToolCallParser(codec, ()).early_stop)
        with _explained():
            if constraint := call.form(codec.calls_in_json):
                given["grammar"] = write_grammar(constraint, codec, is_thinking=bool(codec.decode(prompt, [])))
    return CallParams(**given, stop=call.stop or None)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Reply:
    """A sampled completion, with the message that was parsed from it."""

    completion: Completion  # without any tokens that followed its tool calls
    message: Message  # as an episode's transcript holds it
    finish_reason: str


@dataclass
class TokenisedRequest:
    """A checked call, with its prompt's tokens and all else that is needed to sample and parse its replies."""

    call: Call
    codec: PromptCodec  # which offers the call's tools
    prompt: list[int]
    params: CallParams
    images: list[str]

    def _text(self, token_ids: list[int]) -> tuple[str, bool]:
        """Return the text up to the first stop string, and whether there was one."""
        is_chat = isinstance(self.call, ChatCall)
        # A few tokens of the prompt are decoded too, because a first word alone may lose the space before it.
        lead = [] if is_chat else self.prompt[-4:]
        before = self.codec.decode([], lead)
        text = self.codec.decode([], lead + token_ids)
        text = text[len(before) :] if text.startswith(before) else self.codec.decode([], token_ids)
        stop_indices = [text.index(stop) for stop in self.params.stop_texts if stop in text]
        opened = self.codec.decode(self.prompt, []) if is_chat else ""  # <think>, where the template opened it
        return opened + text[: min(stop_indices, default=len(text))], bool(stop_indices)

    @property
    def _sets_thinking_apart(self) -> bool:
        return self.codec.thinks and isinstance(self.call, ChatCall) and self.call.json_schema is not None

    def settled_text(self, token_ids: list[int]) -> str:
        """Return the text without an end that may turn out to be half a character, a stop string or a call."""
        if self.codec.tools or self._sets_thinking_apart:
            return ""
        text, stopped = self._text(token_ids)
        text = text.rstrip("\ufffd")
        if stopped:
            return text
        sizes = [size for stop in self.params.stop_texts for size in range(len(stop)) if text.endswith(stop[:size])]
        return text[: len(text) - max(sizes, default=0)]

    def reply(self, completion: Completion, end_tokens: tuple[int, ...]) -> Reply:
        """Parse a completion into a message, and work out why it ended."""
        call_parser = ToolCallParser(self.codec, end_tokens)
        only_first = getattr(self.call, "parallel_tool_calls", None) is False
        completion = completion.first(call_parser.turn_length(self.prompt, completion.token_ids, only_first))
        ids = completion.token_ids
        text, stopped = self._text(ids[:-1] if ids[-1] in end_tokens else ids)
        message, _ = call_parser.read(self.prompt, ids, text)
        if calls := message.get("tool_calls"):
            return Reply(completion, message | {"tool_calls": calls[:1] if only_first else calls}, "tool_calls")
        if self._sets_thinking_apart:
            answer = AnswerFormat().after_thinking(text).strip()
            if answer != text:
                thought = text.partition("</think>")[0].removeprefix("<think>").strip()
                message |= {"content": answer, "reasoning_content": thought}
        is_whole = stopped or ids[-1] in end_tokens or len(ids) < (self.params.max_tokens or 0)
        return Reply(completion, message, "stop" if is_whole else "length")
