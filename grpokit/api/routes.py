"""OpenAI's routes for models, completions and chat completions.

A `Host` does the sampling. It belongs to `grpokit serve`, or in training to one episode of an agent.
"""

import asyncio
import hashlib
import json
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Protocol

from fastapi import APIRouter, Depends, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse, StreamingResponse

from grpokit.api.request_bodies import Call, ChatCall, CompletionCall
from grpokit.api.tokenised_request import Reply, TokenisedRequest
from grpokit.errors import InputError, RunError, first_line

router = APIRouter(prefix="/v1", tags=["OpenAI"])
Json = dict[str, Any]
Watch = Callable[[list[int]], None]


class Host(Protocol):
    """The object behind the routes, which tokenises their calls and samples the replies."""

    def models(self) -> list[str]: ...

    def read(self, call: Call) -> TokenisedRequest:
        """Check a call, and turn it into tokens."""

    def submit(self, request: TokenisedRequest, watch: Watch | None) -> Awaitable[list[Reply]]:
        """Queue the call at once. `watch` may be given the tokens of its reply as they grow."""


async def _host(request: Request) -> Host:
    return request.scope["host"]  # `Authentication` puts it there


Hosted = Annotated[Host, Depends(_host)]


@contextmanager
def explained_fields() -> Iterator[None]:
    """Turn a part of a request that lacks a field, or has one of the wrong type, into a refusal."""
    try:
        yield
    except KeyError as error:
        raise InputError(f"A part of the request lacks the field {error}. Give it one.") from None
    except (TypeError, AttributeError) as error:
        raise InputError(f"A part of the request has the wrong type ({first_line(error)}). Mend it.") from None


def named_event(kind: str, body: Json) -> str:
    """Write a server-sent event that has its type both as its name and in its data."""
    return f"event: {kind}\ndata: {json.dumps({'type': kind} | body)}\n\n"


def as_message(request: TokenisedRequest, reply: Reply) -> Json:
    """Return a reply as OpenAI writes it. A call's id follows from its tokens, so that a run can be repeated."""
    calls = []
    for index, call in enumerate(reply.message.get("tool_calls", ())):
        origin = repr((request.prompt, reply.completion.token_ids, index))
        call_id = hashlib.sha256(origin.encode()).hexdigest()[:9]
        function = call["function"] | {"arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}
        tool_call: Json = {"id": call_id, "type": "function", "function": function}
        if request.call.stream:
            tool_call["index"] = index
        calls.append(tool_call)
    message = dict(reply.message)
    if calls:
        message |= {"content": message["content"] or None, "tool_calls": calls}
    return message


def _logprobs(request: TokenisedRequest, reply: Reply) -> Json | None:
    completion = reply.completion
    is_chat = isinstance(request.call, ChatCall)
    # A chat call asks for log-probabilities with true, and a completion call with 0.
    is_wanted = bool(request.call.logprobs) if is_chat else request.call.logprobs is not None
    if completion.logprobs is None or not is_wanted:
        return None
    tokens = request.codec.tokenizer.batch_decode([[token] for token in completion.token_ids])
    if not is_chat:
        return {"tokens": tokens, "token_logprobs": completion.logprobs}
    content: list[Json] = []
    for text, logprob in zip(tokens, completion.logprobs, strict=True):
        text_bytes = None if "\ufffd" in text else list(text.encode())
        content.append({"token": text, "logprob": logprob, "bytes": text_bytes, "top_logprobs": []})
    return {"content": content}


def _message_field(request: TokenisedRequest, message: Json) -> Json:
    """Return the field of a choice that holds the message. Its name depends on the kind of call."""
    if isinstance(request.call, CompletionCall):
        return {"text": message["content"]}
    return {"delta" if request.call.stream else "message": message}


def _choice(request: TokenisedRequest, index: int, reply: Reply, message: Json) -> Json:
    ending = {"index": index, "finish_reason": reply.finish_reason, "logprobs": _logprobs(request, reply)}
    return ending | _message_field(request, message)


def _usage(request: TokenisedRequest, replies: list[Reply]) -> Json:
    prompt_tokens = len(request.prompt)
    completion_tokens = sum(len(reply.completion.token_ids) for reply in replies)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    }


def pieces(host: Host, request: TokenisedRequest) -> AsyncIterator[str | Reply]:
    """Yield a reply's text as it grows, with nothing left out, and then the whole reply.

    The call is queued at once, so that a full queue is an error, and not an empty stream.
    """
    latest: list[int] | None = []  # None once the client has gone

    def watch(token_ids: list[int]) -> None:
        nonlocal latest
        if latest is None:
            raise RunError("The client has gone.")
        latest = token_ids

    async def follow(result: "asyncio.Future[list[Reply]]") -> AsyncIterator[str | Reply]:
        nonlocal latest
        sent = 0
        try:
            while True:
                finished, _ = await asyncio.wait([result], timeout=0.02)
                if finished:
                    break
                text = request.settled_text(latest) if latest else ""
                if len(text) > sent:
                    yield text[sent:]
                    sent = len(text)
            (reply,) = result.result()
        finally:
            latest = None
            result.cancel()
        if rest := reply.message["content"][sent:]:
            yield rest
        yield reply

    return follow(asyncio.ensure_future(host.submit(request, watch)))


async def _chunks(request: TokenisedRequest, stream: AsyncIterator[str | Reply], head: Json) -> AsyncIterator[str]:
    """Write a stream as OpenAI's chunks. Clients join what the chunks hold, so only the first has the role."""

    def event(**body: object) -> str:
        return f"data: {json.dumps(head | body)}\n\n"

    role: Json = {"role": "assistant"}
    try:
        async for piece in stream:
            if isinstance(piece, str):
                delta = _message_field(request, role | {"content": piece})
                yield event(choices=[{"index": 0, "finish_reason": None} | delta])
                role = {}
                continue
            rest = {key: value for key, value in as_message(request, piece).items() if key not in ("role", "content")}
            if "tool_calls" not in rest:
                rest["content"] = ""
            yield event(choices=[_choice(request, 0, piece, role | rest)])
            if (request.call.stream_options or {}).get("include_usage"):
                yield event(choices=[], usage=_usage(request, [piece]))
    except (InputError, RunError) as error:
        yield event(error={"message": str(error)})
        return
    yield "data: [DONE]\n\n"


async def _answer(host: Host, call: Call, kind: str) -> Response:
    request = await run_in_threadpool(host.read, call)
    head = {"id": uuid.uuid4().hex, "object": kind, "created": int(time.time()), "model": call.model}
    if call.stream:
        return StreamingResponse(_chunks(request, pieces(host, request), head), media_type="text/event-stream")
    replies = await host.submit(request, None)
    choices = [_choice(request, index, reply, as_message(request, reply)) for index, reply in enumerate(replies)]
    return JSONResponse(head | {"choices": choices, "usage": _usage(request, replies)})


@router.get("/models")
def list_models(host: Hosted) -> Json:
    models = [{"id": name, "object": "model", "created": 0, "owned_by": "owner"} for name in host.models()]
    return {"object": "list", "data": models}


@router.post("/completions")
async def complete(host: Hosted, call: CompletionCall) -> Response:
    return await _answer(host, call, "text_completion")


@router.post("/chat/completions")
async def chat(host: Hosted, call: ChatCall) -> Response:
    return await _answer(host, call, "chat.completion.chunk" if call.stream else "chat.completion")
