"""The Tinker SDK's calls that return futures. Each is checked at once, and then waits for the working thread."""

import asyncio
import math
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse
from pydantic import ValidationError
from torch import Tensor

from grpokit.api.sampling_params import SamplingParams
from grpokit.api.server import explain
from grpokit.errors import InputError
from grpokit.service import wire
from grpokit.service.adapter_state import AdamParams, Moments
from grpokit.service.jobs import Failure, Job
from grpokit.service.registry import find_loss
from grpokit.service.requests import (
    CreateModel,
    LoadWeights,
    NewRun,
    OptimStep,
    Retrieve,
    RunCall,
    Sample,
    Save,
    Served,
)
from grpokit.service.sampling import Sampled
from grpokit.service.service import Service
from grpokit.service.store import checked_name

router = APIRouter(prefix="/api/v1", tags=["Tinker: calls"])
CANDIDATES_PER_TOKEN = 32  # towards max_call_tokens, this many candidate targets count as one token
POLL_SECONDS = 30  # the SDK gives up on a request after 45
_UNKNOWN = (
    "The server does not know this call. It has restarted since, or has freed the result, or later calls of the run "
    "went first. Go on from a checkpoint."
)
Work = Callable[[], Any]


def _queue_in_turn(
    service: Service, kind: str, call: RunCall, prepare: Callable[[], Work], tokens: int = 0
) -> dict[str, str]:
    """Queue a call of a run. One that `prepare` refuses fails at once, and still takes its turn."""
    service.runs.get(call.model_id)
    job_id = f"{call.model_id}:{call.seq_id or uuid.uuid4().hex}"
    job = Job(kind, lambda: None, job_id, run_id=call.model_id, turn=call.seq_id)
    try:
        job.work = prepare()
        job.tokens = tokens
    except (InputError, ValidationError) as error:
        message = explain(error.errors()) if isinstance(error, ValidationError) else str(error)
        job.future.set_result(Failure(message))
    service.jobs.submit(job)
    return {"request_id": job.id, "model_id": call.model_id}


def _queue_new_run(service: Service, kind: str, body: NewRun, start: Work) -> dict[str, str]:
    def work() -> dict[str, str]:
        start()
        return {"model_id": body.run_id, "type": kind}

    service.check_model(body.base_model)
    job_id = checked_name(body.run_id)
    if job_id not in service.runs.live:  # otherwise this is a retry
        service.runs.check_room()
        service.jobs.submit(Job(kind, work, job_id))
    return {"request_id": job_id, "model_id": body.run_id}


@router.post("/create_model")
def create_model(service: Served, body: CreateModel) -> dict[str, str]:
    lora = body.lora_config
    if lora.rank > service.options.max_rank:
        raise InputError(
            f"rank {lora.rank} is past the limit of {service.options.max_rank}. Lower it, or raise --max_rank."
        )

    def start() -> None:
        adapter = service.model.new_adapter(lora.rank, lora.seed, lora.train_attn, lora.train_mlp, lora.train_unembed)
        service.runs.start(body.run_id, adapter, Moments(), body.user_metadata)

    return _queue_new_run(service, "create_model", body, start)


@router.post("/load_weights")
def load_weights(service: Served, body: LoadWeights) -> dict[str, str]:
    """Start a new run from a checkpoint."""
    service.store.find(body.path)
    start = partial(service.runs.load, body.run_id, body.path, body.optimizer, body.user_metadata)
    return _queue_new_run(service, "load_weights", body, start)


def _forward_backward(service: Service, body: bytes) -> dict[str, str]:
    request = wire.read_request(body)

    def prepare() -> Work:
        loss = find_loss(request.loss_fn)
        data = []
        room = service.options.max_call_tokens
        for index, message in enumerate(request.data):
            place = f"Datum {index}"
            token_ids = wire.read_tokens(message, place)
            service.check_tokens(token_ids, place)
            loss.check_inputs(message.loss_fn_inputs, place)
            datum = wire.read_datum(message, token_ids, service.model.vocabulary, place)
            data.append(datum)
            largest_input = max(map(Tensor.numel, datum.inputs.values()))
            room -= max(len(token_ids), largest_input // CANDIDATES_PER_TOKEN)
            if room < 0:
                raise InputError(f"One call is limited to {service.options.max_call_tokens:,} tokens. Split this one.")
        if not data or request.head_losses:
            raise InputError("A call needs at least one datum, and this server has no head_losses. Mend the call.")
        datum_loss = loss.with_options(wire.loss_options(request))
        return partial(service.runs.score, request.model_id, data, datum_loss, not request.forward_only)

    token_bytes = sum(len(chunk.encoded_text.tokens) for datum in request.data for chunk in datum.model_input)
    tokens = token_bytes // 4  # each is an int32
    call = RunCall(model_id=request.model_id, seq_id=max(0, request.seq_id))
    kind = "forward" if request.forward_only else "forward_backward"
    return _queue_in_turn(service, kind, call, prepare, tokens)


@router.post("/forward_backward")
async def forward_backward(service: Served, request: Request) -> dict[str, str]:
    """Add the gradient of the SDK's protobuf ForwardBackwardRequest. With its `forward_only`, none is added."""
    return await run_in_threadpool(_forward_backward, service, await request.body())


@router.post("/optim_step")
def optim_step(service: Served, body: OptimStep) -> dict[str, str]:
    def prepare() -> Work:
        if body.adam_params is None:
            raise InputError("This server's only optimiser is AdamW. Pass AdamParams.")
        params = AdamParams.model_validate(body.adam_params)
        return lambda: {"metrics": service.runs.step(body.model_id, params)}

    return _queue_in_turn(service, "optim_step", body, prepare)


def _prepare_save(service: Service, body: Save, kind: str) -> Work:
    name = checked_name(uuid.uuid4().hex if body.path is None else body.path)
    facts = {"user_metadata": body.user_metadata, "ttl_seconds": body.ttl_seconds}
    return lambda: {"path": service.runs.save(body.model_id, kind, name, body.overwrite, **facts)}


@router.post("/save_weights")
def save_weights(service: Served, body: Save) -> dict[str, str]:
    """Save the weights with the optimiser's state."""
    return _queue_in_turn(service, "save_weights", body, partial(_prepare_save, service, body, "weights"))


@router.post("/save_weights_for_sampler")
def save_weights_for_sampler(service: Served, body: Save) -> dict[str, str]:
    """Save the weights as a checkpoint. Without a path, they are kept only for a new sampler."""

    def prepare() -> Work:
        if body.kind != "snapshot":
            raise InputError("A sampler here keeps the weights that it was made from. Pass kind='snapshot'.")
        if body.path is not None:
            return _prepare_save(service, body, "sampler_weights")
        return lambda: {"sampling_session_id": service.snapshots.add(service.runs.get(body.model_id).adapter)}

    return _queue_in_turn(service, "save_weights_for_sampler", body, prepare)


def _sample(
    service: Service, sampler_id: str, params: SamplingParams, calls: list[tuple[list[int], Sample]]
) -> list[Sampled]:
    adapter = service.snapshots.get(sampler_id)
    results = service.sample(adapter, params, [(prompt, body.num_samples) for prompt, body in calls])
    for (prompt, body), result in zip(calls, results, strict=True):
        if body.prompt_logprobs:
            count = body.prompt_logprobs_last_n or len(prompt)
            wanted = service.logprobs(adapter, [prompt])[0][-count:]
            result.prompt_logprobs = [math.nan] * (len(prompt) - len(wanted)) + wanted
    return results


@router.post("/asample")
def asample(service: Served, body: Sample) -> dict[str, object]:
    """Sample. Calls that wait together, with the same sampler and settings and no seed, share one batch."""
    sampler_id = body.sampling_session_id
    service.snapshots.touch(sampler_id)
    prompt = [token for chunk in body.prompt.chunks for token in chunk.tokens]
    service.check_tokens(prompt, "The prompt")
    params = body.sampling_params.fitted(
        prompt, body.num_samples, service.model.max_length, service.options.max_call_tokens
    )
    job_id = f"{sampler_id}:{uuid.uuid4().hex if body.seq_id is None else body.seq_id}"
    batch = (sampler_id, params) if params.seed is None else job_id
    service.jobs.submit(
        Job(
            "sample",
            partial(_sample, service, sampler_id, params),
            job_id,
            batch=batch,
            argument=(prompt, body),
            tokens=params.tokens(prompt, body.num_samples),
        )
    )
    return {"request_id": job_id, "sample_sequence_ids": [f"{job_id}:{n}" for n in range(body.num_samples)]}


@router.post("/retrieve_future")
async def retrieve_future(service: Served, body: Retrieve, request: Request) -> Response:
    """Wait a while for a call's result. Status 408 means that it is not ready."""
    job = service.jobs.find(body.request_id)
    if not job:
        return JSONResponse({"error": _UNKNOWN, "category": "server"})
    await asyncio.wait([asyncio.wrap_future(job.future)], timeout=POLL_SECONDS)
    if not job.future.done() or await request.is_disconnected():  # a client that was cut off will ask again
        return JSONResponse({"type": "try_again", "request_id": job.id, "queue_state": "active"}, 408)
    service.jobs.mark_fetched(job)
    result = job.future.result()
    if isinstance(result, Failure):
        return JSONResponse({"error": result.message, "category": "user" if result.is_clients else "server"})
    if isinstance(result, dict):
        return JSONResponse(result)
    return Response(await run_in_threadpool(wire.write_result, result), media_type="application/x-protobuf")
