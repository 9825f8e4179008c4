"""Put the service together, and run it."""

import signal
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import Depends, FastAPI, Response
from fastapi.exceptions import RequestValidationError, StarletteHTTPException
from fastapi.security import APIKeyHeader
from pydantic import ValidationError

from grpokit.config.keys import SharedConfig
from grpokit.console import note, warn
from grpokit.errors import InputError, RunError, first_line
from grpokit.rollout.server.guard import Guard, refusal
from grpokit.runs.continuation import locked
from grpokit.runs.trained import outside_training
from grpokit.service import losses, openai_api, page, tinker_calls, tinker_records  # noqa: F401 (losses registers them)
from grpokit.service.jobs import BusyError
from grpokit.service.options import ServiceOptions
from grpokit.service.requests import explain
from grpokit.service.samplers import OpenRun
from grpokit.service.service import Service
from grpokit.service.store import NotFoundError
from grpokit.storage.folder import RunFolder
from grpokit.user_code import import_file

_STATUSES = {NotFoundError: 404, InputError: 400, RunError: 422, BusyError: 429}


async def _refuse(request: object, error: Exception) -> Response:
    """Answer with an error. It never has status 500, which the SDK would try again for five minutes."""
    if isinstance(error, RequestValidationError | ValidationError):
        return refusal(400, explain(error.errors()))
    if isinstance(error, StarletteHTTPException):
        is_unknown = error.status_code in (404, 405)
        return refusal(
            error.status_code,
            "This server does not support that call. /docs lists its calls." if is_unknown else error.detail,
        )
    status = next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), None)
    return refusal(status, str(error)) if status else refusal(422, f"The server failed ({first_line(error)}).")


def make_app(service: Service, key: str) -> Guard:
    documented_key = Depends(APIKeyHeader(name="X-API-Key", auto_error=False))  # `Guard` checks it
    app = FastAPI(title="grpokit serve", redoc_url=None, dependencies=[documented_key])
    app.state.service = service
    for module in (tinker_calls, tinker_records, openai_api, page):
        app.include_router(module.router)
    for kind in (*_STATUSES, RequestValidationError, ValidationError, StarletteHTTPException, Exception):
        app.add_exception_handler(kind, _refuse)
    return Guard(app, key, int(service.options.max_body_mb * 2**20))


def serve(
    config: SharedConfig,
    options: ServiceOptions,
    listener: socket.socket,
    get_key: Callable[[], str],
    open_run: OpenRun,
) -> None:
    """Answer requests in a thread of their own, and run the model in this one, until a signal comes."""
    for name in options.losses:
        if not (Path(name).is_file() and name.endswith(".py")):
            raise InputError(f"--losses: {name} is not a Python file. Relative paths start at {Path.cwd()}.")
        import_file(Path(name))
    for name in (name for name in options.finished_runs if not Path(name).is_dir()):
        raise InputError(f"--finished_runs: {name} is not a folder. Relative paths start at {Path.cwd()}.")
    if config.init_adapter:
        warn(f"The adapter in {config.init_adapter} is not used: clients train on {config.model_name} alone.")
    frozen = {"full_finetuning": False, "vision": False, "model_options": {}}
    config = outside_training(config).model_copy(update=frozen)
    folder = Path(options.service_dir or Path(config.output_dir, "service")).expanduser()
    with locked(RunFolder(folder), "service_dir"), suppress(KeyboardInterrupt):
        service = Service(config, options, folder, open_run)
        quiet = {"log_level": "info" if config.verbose else "warning", "access_log": False}
        settings: Any = {"lifespan": "off", "ws": "none", "timeout_keep_alive": 120, **quiet}
        server = uvicorn.Server(uvicorn.Config(make_app(service, get_key()), **settings))
        threading.Thread(target=server.run, args=([listener.dup()],), daemon=True).start()
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        host, port = listener.getsockname()[:2]
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        note(f"Serving {config.model_name} at http://{address}, with its runs in {folder}.")
        service.work()
