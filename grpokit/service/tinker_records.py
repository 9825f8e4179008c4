"""The Tinker SDK's calls that answer at once: sessions, samplers, and lists of runs and checkpoints."""

import time
import uuid
from concurrent.futures import wait
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Query

from grpokit.service.jobs import Job
from grpokit.service.requests import NewSampler, RunCall, Served, Session, WeightsInfo
from grpokit.service.service import Service

router = APIRouter(prefix="/api/v1", tags=["Tinker: records"])
Json = dict[str, Any]
Whole = Annotated[int, Query(ge=0)]


@router.post("/client/config")
async def client_config(service: Served) -> Json:
    """Have the SDK send each forward_backward whole, so that one either succeeds or changes nothing."""
    whole = {"parallel_fwdbwd_chunks": False, "fwdbwd_max_chunk_len": 1 << 40, "fwdbwd_max_chunk_bytes_count": 1 << 40}
    return whole | {"sample_max_concurrent_requests": max(1, service.options.max_queue // 2)}


@router.post("/client/dynamic_config")
async def dynamic_config() -> Json:
    return {}


@router.post("/telemetry")
async def telemetry() -> Json:
    """Accept the SDK's telemetry, and throw it away."""
    return {"status": "accepted"}


@router.get("/healthz")
async def healthz() -> Json:
    return {"status": "ok"}


@router.get("/get_server_capabilities")
async def capabilities(service: Served) -> Json:
    model = {"model_name": service.model.name, "max_context_length": service.model.max_length}
    return {"supported_models": [model | {"trainable": True, "sampleable": True}]}


@router.post("/create_session")
async def create_session() -> Json:
    return {"type": "create_session", "session_id": uuid.uuid4().hex}


@router.post("/session_heartbeat")
async def session_heartbeat(service: Served, body: Session) -> Json:
    for run in service.runs.of_session(body.session_id).values():
        run.heard_at = time.monotonic()
    return {"type": "session_heartbeat"}


@router.post("/sessions/{session_id}/finish", status_code=204)
def finish_session(service: Served, session_id: str) -> None:
    """Free the client's runs, once their waiting calls are done."""
    jobs = [Job("free", partial(service.free, run_id)) for run_id in service.runs.of_session(session_id)]
    for job in jobs:
        service.jobs.submit(job, remember=False)
    wait([job.future for job in jobs], timeout=10)  # so that the client's next run finds the room


@router.post("/get_info")
def get_info(service: Served, body: RunCall) -> Json:
    name = service.model.name
    rank = service.runs.get(body.model_id).adapter.rank
    data = {"arch": service.model.architecture, "model_name": name, "tokenizer_id": name}
    return {"model_id": body.model_id, "model_data": data, "model_name": name, "is_lora": True, "lora_rank": rank}


@router.post("/create_sampling_session")
def create_sampling_session(service: Served, body: NewSampler) -> Json:
    service.check_model(body.base_model)
    name = service.snapshots.add_saved(body.model_path) if body.model_path else service.snapshots.add(None)
    return {"type": "create_sampling_session", "sampling_session_id": name}


@router.get("/samplers/{sampler_id}")
def get_sampler(service: Served, sampler_id: str) -> Json:
    service.snapshots.touch(sampler_id)
    return {"sampler_id": sampler_id, "base_model": service.model.name}


def _describe_run(service: Service, run: Json) -> Json:
    checkpoints = service.store.checkpoints(run["id"])
    newest = {checkpoint["checkpoint_type"]: checkpoint for checkpoint in reversed(checkpoints)}
    return {
        "training_run_id": run["id"],
        "base_model": run["base_model"],
        "model_owner": "owner",
        "is_lora": True,
        "lora_rank": run["rank"],
        "last_request_time": checkpoints[0]["time"] if checkpoints else run["time"],
        "last_checkpoint": newest.get("training"),
        "last_sampler_checkpoint": newest.get("sampler"),
        "user_metadata": run["user_metadata"],
    }


@router.get("/training_runs")
def list_runs(service: Served, limit: Whole = 20, offset: Whole = 0) -> Json:
    runs = service.store.runs()
    cursor = {"offset": offset, "limit": limit, "total_count": len(runs)}
    return {"training_runs": [_describe_run(service, run) for run in runs[offset:][:limit]], "cursor": cursor}


@router.get("/training_runs/{run_id}")
def get_run(service: Served, run_id: str) -> Json:
    return _describe_run(service, service.store.run(run_id))


@router.get("/training_runs/{run_id}/checkpoints")
def list_checkpoints(service: Served, run_id: str) -> Json:
    return {"checkpoints": service.store.checkpoints(run_id)}


@router.get("/checkpoints")
def list_all_checkpoints(service: Served, limit: Whole = 100, offset: Whole = 0) -> Json:
    found = service.store.all_checkpoints()
    return {
        "checkpoints": found[offset:][:limit],
        "cursor": {"offset": offset, "limit": limit, "total_count": len(found)},
    }


@router.delete("/training_runs/{run_id}/checkpoints/{kind}/{name}", status_code=204)
def delete_checkpoint(service: Served, run_id: str, kind: str, name: str) -> None:
    service.store.delete(f"tinker://{run_id}/{kind}/{name}")


@router.post("/weights_info")
def weights_info(service: Served, body: WeightsInfo) -> Json:
    run_id = service.store.find(body.tinker_path).parents[1].name
    run = service.store.run(run_id)
    return {"base_model": run["base_model"], "is_lora": True, "lora_rank": run["rank"]}
