"""OpenAI's models, completions and chat completions. A `Host` does the sampling: the service, or an agent's rollout."""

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
    def models(self) -> list[str]: ...

    def read(self, call: Call) -> TokenisedRequest:
        """Check a call, and turn it into tokens."""

    def submit(self, asked: TokenisedRequest, watch: Watch | None) -> Awaitable[list[Reply]]:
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


def as_message(asked: TokenisedRequest, reply: Reply) -> Json:
    """Return a reply as OpenAI writes it. A call's id follows from its tokens, so that a run can be repeated."""
    calls = []
    for index, call in enumerate(reply.message.get("tool_calls", ())):
        mark = hashlib.sha256(repr((asked.prompt, reply.completion.token_ids, index)).encode()).hexdigest()[:9]
        function = call["function"] | {"arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}
        calls.append(
            {"id": mark, "type": "function", "function": function} | ({"index": index} if asked.call.stream else {})
        )
    return reply.message | ({"content": reply.message["content"] or None, "tool_calls": calls} if calls else {})


def _logprobs(asked: TokenisedRequest, reply: Reply) -> Json | None:
    done, is_chat = reply.completion, isinstance(asked.call, ChatCall)
    if done.logprobs is None or (not asked.call.logprobs if is_chat else asked.call.logprobs is None):
        return None
    tokens = asked.codec.tokenizer.batch_decode([[token] for token in done.token_ids])
    if not is_chat:
        return {"tokens": tokens, "token_logprobs": done.logprobs}
    return {
        "content": [
            {"token": text, "logprob": value, "bytes": None if "\ufffd" in text else list(text.encode())}
            | {"top_logprobs": []}
            for text, value in zip(tokens, done.logprobs, strict=True)
        ]
    }


def _said(asked: TokenisedRequest, message: Json) -> Json:
    if isinstance(asked.call, CompletionCall):
        return {"text": message["content"]}
    return {"delta" if asked.call.stream else "message": message}


def _choice(asked: TokenisedRequest, index: int, reply: Reply, message: Json) -> Json:
    ending = {"index": index, "finish_reason": reply.finish_reason, "logprobs": _logprobs(asked, reply)}
    return ending | _said(asked, message)


def _usage(asked: TokenisedRequest, replies: list[Reply]) -> Json:
    given, written = len(asked.prompt), sum(len(reply.completion.token_ids) for reply in replies)
    return {"prompt_tokens": given, "completion_tokens": written, "total_tokens": given + written}


def pieces(host: Host, asked: TokenisedRequest) -> AsyncIterator[str | Reply]:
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
            while not (await asyncio.wait([result], timeout=0.02))[0]:
                if latest and len(text := asked.settled_text(latest)) > sent:
                    yield text[sent:]
                    sent = len(text)
            (reply,) = result.result()
        finally:
            latest = None
            result.cancel()
        if rest := reply.message["content"][sent:]:
            yield rest
        yield reply

    return follow(asyncio.ensure_future(host.submit(asked, watch)))


async def _chunks(asked: TokenisedRequest, stream: AsyncIterator[str | Reply], head: Json) -> AsyncIterator[str]:
    """Write a stream as OpenAI's chunks. Clients join what the chunks hold, so only the first has the role."""

    def event(**body: object) -> str:
        return f"data: {json.dumps(head | body)}\n\n"

    first: Json = {"role": "assistant"}
    try:
        async for piece in stream:
            if isinstance(piece, str):
                yield event(choices=[{"index": 0, "finish_reason": None} | _said(asked, first | {"content": piece})])
                first = {}
                continue
            rest = {key: value for key, value in as_message(asked, piece).items() if key not in ("role", "content")}
            rest |= {} if "tool_calls" in rest else {"content": ""}
            yield event(choices=[_choice(asked, 0, piece, first | rest)])
            if (asked.call.stream_options or {}).get("include_usage"):
                yield event(choices=[], usage=_usage(asked, [piece]))
    except (InputError, RunError) as error:
        yield event(error={"message": str(error)})
        return
    yield "data: [DONE]\n\n"


async def _answer(host: Host, call: Call, kind: str) -> Response:
    asked = await run_in_threadpool(host.read, call)
    head = {"id": uuid.uuid4().hex, "object": kind, "created": int(time.time()), "model": call.model}
    if call.stream:
        return StreamingResponse(_chunks(asked, pieces(host, asked), head), media_type="text/event-stream")
    replies = await host.submit(asked, None)
    choices = [_choice(asked, index, reply, as_message(asked, reply)) for index, reply in enumerate(replies)]
    return JSONResponse(head | {"choices": choices, "usage": _usage(asked, replies)})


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
