"""OpenAI's models, completions and chat completions."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel, BeforeValidator, Field, StrictInt

from grpokit.data.problems import check_text
from grpokit.data.tokens import PromptCodec
from grpokit.data.turns import read_turn
from grpokit.errors import InputError, RunError
from grpokit.rollout.engine import Completion
from grpokit.rollout.server.sampling import Sampled, SamplingParams, draw
from grpokit.service.jobs import Failure, Job
from grpokit.service.requests import Served
from grpokit.service.samplers import FinishedRun
from grpokit.service.service import Service
from grpokit.service.store import NotFoundError

router = APIRouter(prefix="/v1", tags=["OpenAI"])
MAX_CHARS_PER_TOKEN = 32  # a longer text is refused without being tokenised
Json = dict[str, Any]


def _unsupported(value: object) -> None:
    if value and value != {"type": "text"}:
        raise ValueError("this server does not support it. Leave it out")


def _lone(prompt: object) -> object:
    return prompt[0] if isinstance(prompt, list) and len(prompt) == 1 and not isinstance(prompt[0], int) else prompt


Unsupported = Annotated[None, BeforeValidator(_unsupported)]


class _Call(BaseModel):
    model: str
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    n: int | None = None
    stream: bool | None = False
    stream_options: dict[str, Any] | None = None
    logprobs: Unsupported = None
    logit_bias: Unsupported = None
    presence_penalty: Unsupported = None
    frequency_penalty: Unsupported = None


class CompletionCall(_Call):
    prompt: Annotated[str | list[StrictInt], BeforeValidator(_lone)]  # one text, or its tokens
    max_tokens: int | None = 16
    echo: Unsupported = None
    suffix: Unsupported = None


class ChatCall(_Call):
    messages: list[dict[str, Any]] = Field(min_length=1)
    max_completion_tokens: int | None = None
    tools: Unsupported = None
    response_format: Unsupported = None


@router.get("/models")
def list_models(service: Served) -> Json:
    """List the base model, the checkpoints saved for a sampler, and the finished runs."""
    saved = [
        each["tinker_path"]
        for each in service.store.all_checkpoints()
        if (each["checkpoint_type"], each["base_model"]) == ("sampler", service.model.name)
    ]
    names = [service.model.name, *saved, *service.finished.by_name()]
    return {
        "object": "list",
        "data": [{"id": name, "object": "model", "created": 0, "owned_by": "owner"} for name in names],
    }


@dataclass
class _Asked:
    call: CompletionCall | ChatCall
    run: FinishedRun | None  # None: the shared model
    codec: PromptCodec
    prompt: list[int]
    params: SamplingParams

    def text(self, token_ids: list[int]) -> tuple[str, bool]:
        """Return the text up to the first stop string, and whether there was one."""
        is_chat = isinstance(self.call, ChatCall)
        lead = [] if is_chat else self.prompt[-4:]  # alone, a first word may lose the space before it
        before, text = (self.codec.decode([], ids) for ids in (lead, lead + token_ids))
        text = text[len(before) :] if text.startswith(before) else self.codec.decode([], token_ids)
        places = [text.index(stop) for stop in self.params.stop_texts if stop in text]
        opened = self.codec.decode(self.prompt, []) if is_chat else ""  # <think>, where the template opened it
        return opened + text[: min(places, default=len(text))], bool(places)

    def settled_text(self, token_ids: list[int]) -> str:
        """Return the text without an end that may turn out to be half a character, or the start of a stop string."""
        text, stopped = self.text(token_ids)
        text = text.rstrip("\ufffd")
        sizes = [size for stop in self.params.stop_texts for size in range(len(stop)) if text.endswith(stop[:size])]
        return text if stopped else text[: len(text) - max(sizes, default=0)]

    def choice(self, index: int, text: str, stopped: bool | None) -> Json:
        said: Json = {"delta" if self.call.stream else "message": {"role": "assistant", "content": text}}
        reason = None if stopped is None else "stop" if stopped else "length"
        return {"index": index, "finish_reason": reason} | (said if isinstance(self.call, ChatCall) else {"text": text})

    def usage(self, completions: list[Completion]) -> Json:
        given, written = len(self.prompt), sum(len(done.token_ids) for done in completions)
        return {"prompt_tokens": given, "completion_tokens": written, "total_tokens": given + written}


def _encode(call: CompletionCall | ChatCall, run: FinishedRun | None, codec: PromptCodec, limit: int) -> list[int]:
    if isinstance(call, CompletionCall) and isinstance(call.prompt, list):
        return call.prompt
    try:
        prompt: Any = call.prompt if isinstance(call, CompletionCall) else list(map(read_turn, call.messages))
        if run and isinstance(prompt, list) and prompt[0]["role"] != "system":  # as it was asked in training
            prompt = run.preamble + prompt
        if len(text := codec.render(prompt)) > limit * MAX_CHARS_PER_TOKEN:
            raise ValueError(f"it is past the limit of {limit:,} tokens. Shorten it")
        check_text(text)
    except ValueError as error:
        raise InputError(f"The prompt cannot be used: {str(error).rstrip('.')}.") from None
    return codec.encode([prompt])[0]


def _check(service: Service, call: CompletionCall | ChatCall) -> _Asked:
    run = None
    if call.model.startswith("tinker://"):
        service.store.find(call.model)
    elif call.model != service.model.name and not (run := service.finished.find(call.model)):
        raise NotFoundError(f"There is no model {call.model!r:.80} here. /v1/models lists those that there are.")
    codec, limit = (run.codec, run.max_length) if run else (service.model.sampler.codec, service.model.max_length)
    prompt, count = _encode(call, run, codec, limit), 1 if call.n is None else call.n
    if not prompt or min(prompt) < 0 or max(prompt) >= (run or service.model).vocabulary:
        raise InputError("The prompt is empty, or has a token that this model lacks. Mend it.")
    if call.stream and count != 1:
        raise InputError("A stream has one choice here. Leave n out.")
    given = call.model_dump(include={"temperature", "top_p", "seed", "max_tokens"}, exclude_none=True)
    if isinstance(call, ChatCall) and call.max_completion_tokens is not None:
        given["max_tokens"] = call.max_completion_tokens
    params = SamplingParams(**given, stop=call.stop or None)  # type: ignore[arg-type]
    return _Asked(call, run, codec, prompt, params.fitted(prompt, count, limit, service.options.max_call_tokens))


def _draw(service: Service, asked: _Asked, watch: Any, calls: list[tuple[list[int], int]]) -> list[Sampled]:
    if asked.run:
        return draw(service.finished.sampler(asked.run), asked.params, calls, watch)
    is_base = asked.call.model == service.model.name
    service.model.use(None if is_base else service.snapshots.get(service.snapshots.add_saved(asked.call.model)))
    return draw(service.model.sampler, asked.params, calls, watch)


def _submit(service: Service, asked: _Asked, watch: Callable[[list[int]], None] | None = None) -> "asyncio.Future[Any]":
    job = Job("completion", partial(_draw, service, asked, watch), argument=(asked.prompt, asked.call.n or 1))
    job.batch = job.id if watch or asked.params.seed is not None else (asked.call.model, asked.params)
    job.tokens = asked.params.tokens(*job.argument)
    service.jobs.submit(job, remember=False)
    return asyncio.shield(asyncio.wrap_future(job.future))


def _stream(service: Service, asked: _Asked, head: Json) -> AsyncIterator[str]:
    """Stream a reply. The call is queued at once, so that a full queue is an error, and not an empty stream."""
    latest: list[int] | None = []  # None once the client has gone

    def watch(token_ids: list[int]) -> None:
        nonlocal latest
        if latest is None:
            raise RunError("The client has gone.")
        latest = token_ids

    async def events(result: "asyncio.Future[Any]") -> AsyncIterator[str]:
        nonlocal latest
        sent = ""

        def event(**body: object) -> str:
            return f"data: {json.dumps(head | body)}\n\n"

        try:
            while not (await asyncio.wait([result], timeout=0.02))[0]:
                if len(text := asked.settled_text(latest or [])) > len(sent):
                    yield event(choices=[asked.choice(0, text[len(sent) :], None)])
                    sent = text
        finally:
            latest = None
        if isinstance(sampled := result.result(), Failure):
            yield event(error={"message": sampled.message})
            return
        yield event(
            choices=[asked.choice(0, asked.text(sampled.completions[0].token_ids)[0][len(sent) :], sampled.stopped[0])]
        )
        if (asked.call.stream_options or {}).get("include_usage"):
            yield event(choices=[], usage=asked.usage(sampled.completions))
        yield "data: [DONE]\n\n"

    return events(_submit(service, asked, watch))


async def _answer(service: Service, call: CompletionCall | ChatCall, kind: str) -> Response:
    asked = await run_in_threadpool(_check, service, call)
    head = {"id": uuid.uuid4().hex, "object": kind, "created": int(time.time()), "model": call.model}
    if call.stream:
        return StreamingResponse(_stream(service, asked, head), media_type="text/event-stream")
    if isinstance(sampled := await _submit(service, asked), Failure):
        raise (InputError if sampled.is_clients else RunError)(sampled.message)
    ends = enumerate(zip(sampled.completions, sampled.stopped, strict=True))
    choices = [asked.choice(index, asked.text(done.token_ids)[0], stopped) for index, (done, stopped) in ends]
    return JSONResponse(head | {"choices": choices, "usage": asked.usage(sampled.completions)})


@router.post("/completions")
async def complete(service: Served, call: CompletionCall) -> Response:
    return await _answer(service, call, "text_completion")


@router.post("/chat/completions")
async def chat(service: Served, call: ChatCall) -> Response:
    return await _answer(service, call, "chat.completion.chunk" if call.stream else "chat.completion")
