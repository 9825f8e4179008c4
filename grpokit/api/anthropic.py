"""Anthropic's Messages API, as a translation into a chat call and back."""

import json
import uuid
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Literal

from fastapi import APIRouter, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse, StreamingResponse

from grpokit.api.request_bodies import Body, ChatCall
from grpokit.api.routes import Host, Hosted, Json, as_message, explained_fields, named_event, pieces
from grpokit.api.stored_conversations import store, stored_conversation
from grpokit.api.tokenised_request import Reply, TokenisedRequest
from grpokit.data.prompts import Messages
from grpokit.errors import InputError, RunError

router = APIRouter(prefix="/v1", tags=["Anthropic"])
_CHOICES = {"auto": "auto", "none": "none", "any": "required"}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class _NoThinking(Body):
    """The only setting of `thinking` that the server accepts."""

    type: Literal["disabled"]


class _Output(Body):
    """The settings of a reply, of which only its format is supported."""

    format: Json | None = None


class _Thread(Body):
    """A request to start a stored conversation, or to continue one."""

    type: Literal["create", "continue"]
    previous_message_id: str = ""


class MessagesCall(Body):
    """The body of a call to Anthropic's Messages API."""

    model: str
    messages: list[Json]
    system: str | list[Json] | None = None
    tools: list[Json] | None = None
    tool_choice: Json | None = None
    output_config: _Output | None = None
    max_tokens: int | None = None
    stop_sequences: list[str] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    stream: bool | None = None
    thinking: _NoThinking | None = None
    thread: _Thread | None = None
    chat_template_kwargs: Json | None = None


def _content(content: str | list[Json]) -> str | list[Json]:
    """Return a message's content in the form that a chat call has."""

    def chat_part(block: Json) -> Json:
        if block["type"] == "image":
            source = block["source"]
            url = source.get("url") or f"data:{source['media_type']};base64,{source['data']}"
            return {"type": "image_url", "image_url": {"url": url}}
        if block["type"] != "text":
            raise InputError(f"This server does not support a block of type {block['type']!r:.40}. Leave it out.")
        return {"type": "text", "text": block["text"]}

    return content if isinstance(content, str) else list(map(chat_part, content))


def _messages(message: Json) -> Messages:
    """Return one of Anthropic's messages as chat messages. Each result of a tool is a message of its own."""
    if isinstance(message["content"], str):
        return [{"role": message["role"], "content": message["content"]}]
    results: Messages = []
    turn: Json = {"role": message["role"], "content": []}
    for block in message["content"]:
        if block["type"] == "tool_result":
            content = _content(block.get("content") or "")
            results.append({"role": "tool", "tool_call_id": block["tool_use_id"], "content": content})
        elif block["type"] == "tool_use":
            function = {"name": block["name"], "arguments": json.dumps(block["input"])}
            turn.setdefault("tool_calls", []).append({"id": block["id"], "type": "function", "function": function})
        elif block["type"] == "thinking":
            turn["reasoning_content"] = block["thinking"]
        else:
            turn["content"] += _content([block])
    return [*results, turn] if turn["content"] or not results else results


def _function(tool: Json) -> Json:
    if tool.get("type") not in (None, "custom"):
        raise InputError(f"This server has no tool of type {tool['type']!r:.40}. Offer only tools that you run.")
    chat_names = {"name": "name", "description": "description", "input_schema": "parameters", "strict": "strict"}
    function = {chat_name: tool[key] for key, chat_name in chat_names.items() if tool.get(key) is not None}
    return {"type": "function", "function": function}


def _with_history(host: Host, call: MessagesCall) -> MessagesCall:
    """If a call continues a thread, add the thread's messages, system prompt and tools to it."""
    if not call.thread or call.thread.type == "create":
        return call
    earlier = stored_conversation(host, call.thread.previous_message_id, "previous_message_id", "msg_")
    inherited = {key: getattr(call, key) or earlier[key] for key in ("system", "tools")}
    return call.model_copy(update=inherited | {"messages": earlier["messages"] + call.messages})


def _as_chat(call: MessagesCall) -> ChatCall:
    output_format = call.output_config.format if call.output_config else None
    choice = call.tool_choice or {"type": "auto"}
    same_fields = {"model", "max_tokens", "temperature", "top_p", "top_k", "stream", "chat_template_kwargs"}
    with explained_fields():
        system = [{"role": "system", "content": _content(call.system)}] if call.system else []
        fields = call.model_dump(include=same_fields)
        fields["messages"] = system + [turn for message in call.messages for turn in _messages(message)]
        fields["tools"] = list(map(_function, call.tools or ()))
        fields["tool_choice"] = _CHOICES.get(choice["type"]) or {"function": {"name": choice["name"]}}
        fields["parallel_tool_calls"] = not choice.get("disable_parallel_tool_use")
        fields["response_format"] = output_format and {
            "type": output_format["type"],
            "json_schema": output_format | {"strict": True},
        }
        fields["stop"] = call.stop_sequences
        return ChatCall.model_validate(fields)


def _finished(head: Json, request: TokenisedRequest, reply: Reply) -> Json:
    """Return the whole message. Its text is first, because a stream has begun with that."""
    message = as_message(request, reply)
    blocks: list[Json] = [{"type": "text", "text": message["content"]}] if message["content"] else []
    if thought := message.get("reasoning_content"):
        blocks.append({"type": "thinking", "thinking": thought, "signature": ""})
    for call in message.get("tool_calls", ()):
        name = call["function"]["name"]
        arguments = json.loads(call["function"]["arguments"])
        blocks.append({"type": "tool_use", "id": call["id"], "name": name, "input": arguments})
    written = request.codec.tokenizer.decode(reply.completion.token_ids)
    stops_written = [text for text in request.params.stop_texts if text in written]
    stop = min(stops_written, key=written.index, default=None)
    return head | {
        "content": blocks,
        "stop_reason": "stop_sequence" if stop else _STOP_REASONS[reply.finish_reason],
        "stop_sequence": stop,
        "usage": head["usage"] | {"output_tokens": len(reply.completion.token_ids)},
    }


def _block_events(index: int, block: Json) -> Iterator[str]:
    """Yield the events of a block. A text block was streamed as it grew, so it needs only its last event."""
    if block["type"] == "tool_use":
        yield named_event("content_block_start", {"index": index, "content_block": block | {"input": {}}})
        delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
        yield named_event("content_block_delta", {"index": index, "delta": delta})
    elif block["type"] == "thinking":
        yield named_event("content_block_start", {"index": index, "content_block": block})
    yield named_event("content_block_stop", {"index": index})


async def _events(
    stream: AsyncIterator[str | Reply], head: Json, finish: Callable[[Reply], Json]
) -> AsyncIterator[str]:
    """Write a reply's stream as server-sent events. `finish` turns the whole reply into the message."""
    yield named_event("message_start", {"message": head})
    has_begun = False
    try:
        async for piece in stream:
            if isinstance(piece, str):
                if not has_begun:
                    empty_text = {"type": "text", "text": ""}
                    yield named_event("content_block_start", {"index": 0, "content_block": empty_text})
                has_begun = True
                yield named_event("content_block_delta", {"index": 0, "delta": {"type": "text_delta", "text": piece}})
                continue
            whole = finish(piece)
            for index, block in enumerate(whole["content"]):
                for event in _block_events(index, block):
                    yield event
            ending = {key: whole[key] for key in ("stop_reason", "stop_sequence")}
            yield named_event("message_delta", {"delta": ending, "usage": whole["usage"]})
            yield named_event("message_stop", {})
    except (InputError, RunError) as error:
        yield named_event("error", {"error": {"type": "api_error", "message": str(error)}})


@router.post("/messages")
@router.post("/v1/messages", include_in_schema=False)  # Anthropic's client adds /v1 to a base URL that has it already
async def create_message(host: Hosted, call: MessagesCall) -> Response:
    call = _with_history(host, call)
    request = await run_in_threadpool(host.read, _as_chat(call))
    head: Json = {
        "id": f"msg_{uuid.uuid4().hex}",
        "type": "message",
        "role": "assistant",
        "model": call.model,
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": {"input_tokens": len(request.prompt), "output_tokens": 0},
    }

    def finish(reply: Reply) -> Json:
        message = _finished(head, request, reply)
        if call.thread:
            messages = [*call.messages, {"role": "assistant", "content": message["content"]}]
            store(host, head["id"], {"system": call.system, "tools": call.tools, "messages": messages})
        return message

    if call.stream:
        return StreamingResponse(_events(pieces(host, request), head, finish), media_type="text/event-stream")
    replies = await host.submit(request, None)
    return JSONResponse(finish(replies[0]))
