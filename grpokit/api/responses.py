"""OpenAI's Responses API, as a translation into a chat call and back."""

import time
import uuid
from collections.abc import AsyncIterator, Callable, Iterator
from itertools import count
from typing import Literal

from fastapi import APIRouter, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse, StreamingResponse

from grpokit.api.request_bodies import Body, ChatCall
from grpokit.api.routes import Hosted, Json, as_message, explained_fields, named_event, pieces
from grpokit.api.stored_conversations import store, stored_conversation
from grpokit.api.tokenised_request import Reply, TokenisedRequest
from grpokit.data.prompts import Messages
from grpokit.errors import InputError, RunError

router = APIRouter(prefix="/v1", tags=["OpenAI"])


class _Text(Body):
    """The settings of a reply's text, of which only its format is supported."""

    format: Json | None = None


class ResponsesCall(Body):
    """The body of a call to OpenAI's Responses API."""

    model: str
    input: str | list[Json]
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    tools: list[Json] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    text: _Text | None = None
    max_output_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    stream: bool | None = None
    stream_options: Json | None = None
    background: Literal[False] | None = None
    truncation: Literal["disabled"] | None = None
    include: list[Literal["reasoning.encrypted_content"]] | None = None  # thinking is sent as plain text
    chat_template_kwargs: Json | None = None


def _content(content: str | list[Json]) -> str | list[Json]:
    """Return a message's content in the form that a chat call has."""

    def chat_part(part: Json) -> Json:
        if part["type"] == "input_image":
            return {"type": "image_url", "image_url": {"url": part.get("image_url")}}
        if part["type"] not in ("input_text", "output_text", "refusal"):
            raise InputError(f"This server does not support a part of type {part['type']!r:.40}. Leave it out.")
        field = "refusal" if part["type"] == "refusal" else "text"
        return {"type": "text", "text": part[field]}

    return content if isinstance(content, str) else list(map(chat_part, content))


def _messages(items: list[Json]) -> Messages:
    """Return the items as chat messages. The thinking, the text and the calls of one reply are one message."""
    messages: Messages = []

    def reply(unless_it_has: str = "") -> Json:
        """Return the last message if it is the assistant's and that field is empty, or else start a new one."""
        if not messages or messages[-1]["role"] != "assistant" or messages[-1].get(unless_it_has):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for item in items:
        kind = item.get("type") or "message"
        if kind == "message" and item["role"] == "assistant":
            reply(unless_it_has="content")["content"] = _content(item["content"])
        elif kind == "message":
            messages.append({"role": item["role"], "content": _content(item["content"])})
        elif kind == "reasoning":
            reply()["reasoning_content"] = "".join(part["text"] for part in item.get("content") or item["summary"])
        elif kind == "function_call":
            function = {"name": item["name"], "arguments": item["arguments"]}
            tool_call = {"id": item["call_id"], "type": "function", "function": function}
            reply().setdefault("tool_calls", []).append(tool_call)
        elif kind == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": _content(item["output"])})
        else:
            raise InputError(f"This server does not support an item of type {kind!r:.40}. Leave it out.")
    return messages


def _function(tool: Json) -> Json:
    if tool["type"] != "function":
        raise InputError(f"This server has no tool of type {tool['type']!r:.40}. Offer only functions that you run.")
    fields = ("name", "description", "parameters", "strict")
    return {"type": "function", "function": {key: tool[key] for key in fields if tool.get(key) is not None}}


def _as_chat(call: ResponsesCall, items: list[Json]) -> ChatCall:
    text_format = call.text.format if call.text else None
    same_fields = {"model", "parallel_tool_calls", "temperature", "top_p", "stream", "chat_template_kwargs"}
    with explained_fields():
        system = [{"role": "system", "content": call.instructions}] if call.instructions else []
        fields = call.model_dump(include=same_fields)
        fields["messages"] = system + _messages(items)
        fields["tools"] = list(map(_function, call.tools or ()))
        fields["tool_choice"] = _function(call.tool_choice) if isinstance(call.tool_choice, dict) else call.tool_choice
        fields["response_format"] = text_format and {
            "type": text_format["type"],
            "json_schema": text_format if "schema" in text_format else None,
        }
        fields["max_tokens"] = call.max_output_tokens
        return ChatCall.model_validate(fields)


def _text_item(name: str, text: str) -> Json:
    part = {"type": "output_text", "text": text, "annotations": []}
    return {"type": "message", "id": f"msg_{name}", "role": "assistant", "status": "completed", "content": [part]}


def _output(name: str, message: Json) -> list[Json]:
    """Return a reply as items. Its text is first, because a stream has begun with that."""
    items = []
    if message["content"] or "tool_calls" not in message:
        items.append(_text_item(name, message["content"]))
    if thought := message.get("reasoning_content"):
        parts = [{"type": "reasoning_text", "text": thought}]
        items.append({"type": "reasoning", "id": f"rs_{name}", "summary": [], "content": parts})
    for call in message.get("tool_calls", ()):
        ids = {"id": f"fc_{call['id']}", "call_id": call["id"]}
        items.append({"type": "function_call", "status": "completed"} | ids | call["function"])
    return items


def _finished(head: Json, request: TokenisedRequest, reply: Reply) -> Json:
    """Return the whole response, which is `head` with the output, the status and the usage."""
    input_tokens = len(request.prompt)
    output_tokens = len(reply.completion.token_ids)
    is_cut = reply.finish_reason == "length"
    usage = {
        "input_tokens": input_tokens,
        "output_tokens": output_tokens,
        "total_tokens": input_tokens + output_tokens,
        "input_tokens_details": {"cached_tokens": 0},
        "output_tokens_details": {"reasoning_tokens": 0},
    }
    return head | {
        "status": "incomplete" if is_cut else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
        "output": _output(head["id"], as_message(request, reply)),
        "usage": usage,
    }


def _item_events(index: int, item: Json) -> Iterator[tuple[str, Json]]:
    """Yield the events that open an item, fill it and close it. A text's deltas belong after the first two."""
    item_ref = {"output_index": index, "item_id": item["id"]}
    if item["type"] == "message":
        part = item["content"][0]
        part_ref = item_ref | {"content_index": 0}
        yield "output_item.added", item_ref | {"item": item | {"status": "in_progress", "content": []}}
        yield "content_part.added", part_ref | {"part": part | {"text": ""}}
        yield "output_text.done", part_ref | {"text": part["text"], "logprobs": []}
        yield "content_part.done", part_ref | {"part": part}
    elif item["type"] == "function_call":
        yield "output_item.added", item_ref | {"item": item | {"status": "in_progress", "arguments": ""}}
        yield "function_call_arguments.delta", item_ref | {"delta": item["arguments"]}
        yield "function_call_arguments.done", item_ref | {"name": item["name"], "arguments": item["arguments"]}
    else:
        yield "output_item.added", item_ref | {"item": item}
    yield "output_item.done", item_ref | {"item": item}


async def _events(
    stream: AsyncIterator[str | Reply], head: Json, finish: Callable[[Reply], Json]
) -> AsyncIterator[str]:
    """Write a reply's stream as server-sent events. `finish` turns the whole reply into the response."""
    numbers = count()
    text_item = _text_item(head["id"], "")
    opening = list(_item_events(0, text_item))[:2]

    def event(kind: str, body: Json) -> str:
        return named_event(f"response.{kind}", body | {"sequence_number": next(numbers)})

    yield event("created", {"response": head})
    sent = 0  # how many of the first item's events have gone out
    try:
        async for piece in stream:
            if isinstance(piece, str):
                for kind, body in opening[sent:]:
                    yield event(kind, body)
                sent = len(opening)
                item_ref = {"output_index": 0, "content_index": 0, "item_id": text_item["id"]}
                yield event("output_text.delta", item_ref | {"delta": piece, "logprobs": []})
                continue
            response = finish(piece)
            item_events: list[tuple[str, Json]] = []
            for index, item in enumerate(response["output"]):
                item_events += _item_events(index, item)
            for kind, body in item_events[sent:]:
                yield event(kind, body)
            yield event(response["status"], {"response": response})
    except (InputError, RunError) as error:
        failure = {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
        yield event("failed", {"response": head | failure})


@router.post("/responses")
async def respond(host: Hosted, call: ResponsesCall) -> Response:
    earlier = call.previous_response_id
    items = stored_conversation(host, earlier, "previous_response_id", "resp_") if earlier else []
    items += [{"role": "user", "content": call.input}] if isinstance(call.input, str) else call.input
    request = await run_in_threadpool(host.read, _as_chat(call, items))
    head: Json = {
        "id": f"resp_{uuid.uuid4().hex}",
        "object": "response",
        "created_at": int(time.time()),
        "model": call.model,
        "status": "in_progress",
        "output": [],
        "tools": call.tools or [],
        "tool_choice": call.tool_choice or "auto",
        "parallel_tool_calls": call.parallel_tool_calls is not False,
    }

    def finish(reply: Reply) -> Json:
        response = _finished(head, request, reply)
        if call.store is not False:
            store(host, head["id"], items + response["output"])
        return response

    if call.stream:
        return StreamingResponse(_events(pieces(host, request), head, finish), media_type="text/event-stream")
    replies = await host.submit(request, None)
    return JSONResponse(finish(replies[0]))
