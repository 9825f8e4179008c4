"""The service as the host of OpenAI's routes: which model a call names, and its place in the queue."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from grpokit.api.request_bodies import Call, ChatCall
from grpokit.api.routes import Watch
from grpokit.api.tokenised_request import Reply, TokenisedRequest, codec_for, encode, params_of, read_messages
from grpokit.data.turns import images_of
from grpokit.errors import InputError, RunError
from grpokit.rollout.sampler import Sampler
from grpokit.service.flags import ServiceOptions
from grpokit.service.jobs import Failure, Job, Jobs
from grpokit.service.model import SharedModel
from grpokit.service.samplers import FinishedRun
from grpokit.service.sampling import draw
from grpokit.service.service import Service
from grpokit.service.store import NotFoundError


@dataclass
class _AskedOf(TokenisedRequest):
    run: FinishedRun | None  # None: the shared model


class ServiceHost:
    def __init__(self, service: Service) -> None:
        self._service = service

    def models(self) -> list[str]:
        """List the base model, the checkpoints saved for a sampler, and the finished runs."""
        service = self._service
        saved = [
            each["tinker_path"]
            for each in service.store.all_checkpoints()
            if (each["checkpoint_type"], each["base_model"]) == ("sampler", service.model.name)
        ]
        return [service.model.name, *saved, *service.finished.by_name()]

    def read(self, call: Call) -> TokenisedRequest:
        service, run = self._service, None
        if call.model.startswith("tinker://"):
            service.store.find(call.model)
        elif call.model != service.model.name and not (run := service.finished.find(call.model)):
            raise NotFoundError(f"There is no model {call.model!r:.80} here. /v1/models lists those that there are.")
        return read_call(call, run or service.model, service.options)

    def _draw(self, watch: Watch | None, batch: list[_AskedOf]) -> list[list[Reply]]:
        service, first = self._service, batch[0]
        if not first.run:
            name, snapshots = first.call.model, service.snapshots
            service.model.use(None if name == service.model.name else snapshots.get(snapshots.add_saved(name)))
        return draw_replies(service.finished.sampler(first.run) if first.run else service.model.sampler, watch, batch)

    def submit(self, asked: TokenisedRequest, watch: Watch | None) -> Awaitable[list[Reply]]:
        return submit_call(self._service.jobs, partial(self._draw, watch), asked, watch)


def read_call(call: Call, model: FinishedRun | SharedModel, options: ServiceOptions) -> TokenisedRequest:
    """Tokenise a call. A finished run is asked as it was in training, unless the call has a system turn."""
    run = model if isinstance(model, FinishedRun) else None
    codec = codec_for(call, model.codec if isinstance(model, FinishedRun) else model.sampler.codec)
    turns, is_task, limit = [], False, model.max_length
    if isinstance(call, ChatCall):
        turns = read_messages(call.messages, codec)
        before = run.preamble if run and turns[0]["role"] != "system" else []
        prompt = encode(before + turns, codec, limit)
        is_task = run is not None and (turns[0]["role"] != "system" or turns[:1] == run.preamble[:1])
    else:
        prompt = encode(call.prompt, codec, limit)
    if not prompt or min(prompt) < 0 or max(codec.known(prompt) if turns else prompt) >= model.vocabulary:
        raise InputError("The prompt is empty, or has a token that this model lacks. Mend it.")
    params = params_of(call, codec, prompt).fitted(prompt, call.count, limit, options.max_call_tokens)
    params = params.model_copy(update={"holds_to_labels": is_task})
    return _AskedOf(call, codec, prompt, params, images_of(turns), run)


def draw_replies(sampler: Sampler, watch: Watch | None, batch: Sequence[TokenisedRequest]) -> list[list[Reply]]:
    """Sample the replies to some calls that have the same settings."""
    calls = [(each.prompt, each.call.count) for each in batch]
    found = draw(sampler, batch[0].params, calls, watch, [image for each in batch for image in each.images])
    return [
        [asked.reply(done, sampler.sampling.end_tokens) for done in sampled.completions]
        for asked, sampled in zip(batch, found, strict=True)
    ]


def submit_call(
    jobs: Jobs, work: Callable[..., Any], asked: TokenisedRequest, watch: Watch | None
) -> Awaitable[list[Reply]]:
    """Queue a call, to be sampled together with others like it."""
    job = Job("completion", work, argument=asked)
    job.batch = job.id if watch or asked.params.seed is not None else (asked.call.model, asked.params)
    job.tokens = asked.params.tokens(asked.prompt, asked.call.count)
    jobs.submit(job, remember=False)
    return _outcome(job)


async def _outcome(job: Job) -> list[Reply]:
    if isinstance(found := await asyncio.shield(asyncio.wrap_future(job.future)), Failure):
        raise (InputError if found.is_clients else RunError)(found.message)
    return found
