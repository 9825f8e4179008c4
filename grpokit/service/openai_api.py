"""Answer OpenAI's routes from the service: find the model that a call names, tokenise the call and queue it."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from grpokit.api.request_bodies import Call, ChatCall
from grpokit.api.routes import Watch
from grpokit.api.tokenised_request import Reply, TokenisedRequest, codec_for, encode, params_of, read_messages
from grpokit.data.prompts import Messages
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
class _ModelRequest(TokenisedRequest):
    """A tokenised request, with the model that is to answer it."""

    run: FinishedRun | None  # None: the shared model


class ServiceHost:
    """The host of OpenAI's routes for the shared model, its checkpoints and the finished runs."""

    def __init__(self, service: Service) -> None:
        self._service = service

    def models(self) -> list[str]:
        """List the base model, the checkpoints saved for a sampler, and the finished runs."""
        service = self._service
        saved = [
            checkpoint["tinker_path"]
            for checkpoint in service.store.all_checkpoints()
            if checkpoint["checkpoint_type"] == "sampler" and checkpoint["base_model"] == service.model.name
        ]
        return [service.model.name, *saved, *service.finished.by_name()]

    def read(self, call: Call) -> TokenisedRequest:
        service = self._service
        run = None
        if call.model.startswith("tinker://"):
            service.store.find(call.model)
        elif call.model != service.model.name:
            run = service.finished.find(call.model)
            if not run:
                raise NotFoundError(
                    f"There is no model {call.model!r:.80} here. /v1/models lists those that there are."
                )
        return read_call(call, run or service.model, service.options)

    def _draw(self, watch: Watch | None, batch: list[_ModelRequest]) -> list[list[Reply]]:
        service = self._service
        first = batch[0]
        if first.run:
            return draw_replies(service.finished.sampler(first.run), watch, batch)
        if first.call.model == service.model.name:
            service.model.use(None)
        else:
            sampler_id = service.snapshots.add_saved(first.call.model)
            service.model.use(service.snapshots.get(sampler_id))
        return draw_replies(service.model.sampler, watch, batch)

    def submit(self, request: TokenisedRequest, watch: Watch | None) -> Awaitable[list[Reply]]:
        return submit_call(self._service.jobs, partial(self._draw, watch), request, watch)


def read_call(call: Call, model: FinishedRun | SharedModel, options: ServiceOptions) -> TokenisedRequest:
    """Tokenise a call. A finished run is asked as it was in training, unless the call has a system turn."""
    run = model if isinstance(model, FinishedRun) else None
    codec = codec_for(call, model.codec if isinstance(model, FinishedRun) else model.sampler.codec)
    limit = model.max_length
    turns: Messages = []
    is_task = False  # whether the call asks for the task that the run was trained on
    if isinstance(call, ChatCall):
        turns = read_messages(call.messages, codec)
        has_system_turn = turns[0]["role"] == "system"
        preamble = run.preamble if run and not has_system_turn else []
        prompt = encode(preamble + turns, codec, limit)
        is_task = run is not None and (not has_system_turn or turns[:1] == run.preamble[:1])
    else:
        prompt = encode(call.prompt, codec, limit)
    if not prompt or min(prompt) < 0 or max(codec.known(prompt) if turns else prompt) >= model.vocabulary:
        raise InputError("The prompt is empty, or has a token that this model lacks. Mend it.")
    params = params_of(call, codec, prompt).fitted(prompt, call.count, limit, options.max_call_tokens)
    params = params.model_copy(update={"holds_to_labels": is_task})
    return _ModelRequest(call, codec, prompt, params, images_of(turns), run)


def draw_replies(sampler: Sampler, watch: Watch | None, batch: Sequence[TokenisedRequest]) -> list[list[Reply]]:
    """Sample the replies to some calls that have the same settings."""
    calls = [(request.prompt, request.call.count) for request in batch]
    images = [image for request in batch for image in request.images]
    results = draw(sampler, batch[0].params, calls, watch, images)
    return [
        [request.reply(completion, sampler.sampling.end_tokens) for completion in sampled.completions]
        for request, sampled in zip(batch, results, strict=True)
    ]


def submit_call(
    jobs: Jobs, work: Callable[..., Any], request: TokenisedRequest, watch: Watch | None
) -> Awaitable[list[Reply]]:
    """Queue a call, to be sampled together with others like it."""
    job = Job("completion", work, argument=request)
    runs_alone = watch or request.params.seed is not None
    job.batch = job.id if runs_alone else (request.call.model, request.params)
    job.tokens = request.params.tokens(request.prompt, request.call.count)
    jobs.submit(job, remember=False)
    return _outcome(job)


async def _outcome(job: Job) -> list[Reply]:
    result = await asyncio.shield(asyncio.wrap_future(job.future))
    if isinstance(result, Failure):
        error_type = InputError if result.is_clients else RunError
        raise error_type(result.message)
    return result
