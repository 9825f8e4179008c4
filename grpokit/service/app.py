"""Put the service together, and run it."""

import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from fastapi import Depends, FastAPI
from fastapi.security import APIKeyHeader

from grpokit.api.authentication import Authentication, Route
from grpokit.api.server import openai_app, run_in_thread
from grpokit.config.shared_config import SharedConfig
from grpokit.console import note, warn
from grpokit.errors import InputError
from grpokit.runs.continuation import locked
from grpokit.runs.trained_model import outside_training
from grpokit.service import losses, page, tinker_calls, tinker_records  # noqa: F401 (losses registers them)
from grpokit.service.flags import ServiceOptions
from grpokit.service.jobs import BusyError
from grpokit.service.one_run import RunHost
from grpokit.service.openai_api import ServiceHost
from grpokit.service.samplers import FinishedRun, OpenRun
from grpokit.service.service import Service
from grpokit.service.store import NotFoundError
from grpokit.storage.folder import RunFolder
from grpokit.user_code import import_file

_STATUSES: dict[type[Exception], int] = {NotFoundError: 404, BusyError: 429}


def _with_authentication(
    app: FastAPI, host: ServiceHost | RunHost, key: str, options: ServiceOptions
) -> Authentication:
    route = Route([key, f"tml-{key}"], host)
    key_hint = "Give the server's GRPOKIT_API_KEY, or the one it printed"
    max_bytes = int(options.max_body_mb * 2**20)
    return Authentication(app, lambda _: route, key_hint, max_bytes, "Split it, or raise --max_body_mb")


def make_app(service: Service, key: str) -> Authentication:
    documented_key = Depends(APIKeyHeader(name="X-API-Key", auto_error=False))  # `Authentication` checks it
    app = openai_app(_STATUSES, title="grpokit serve", dependencies=[documented_key])
    app.state.service = service
    for module in (tinker_calls, tinker_records, page):
        app.include_router(module.router)
    return _with_authentication(app, ServiceHost(service), key, service.options)


def _start(app: Authentication, listener: socket.socket, verbose: bool) -> str:
    """Answer requests in a thread of their own, and return the server's address."""
    run_in_thread(app, listener.dup(), verbose)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def serve_run(
    name: str, run: FinishedRun, options: ServiceOptions, listener: socket.socket, get_key: Callable[[], str]
) -> None:
    """Answer OpenAI clients with a finished run's model, until a signal comes."""
    with suppress(KeyboardInterrupt):
        host = RunHost(name, run, options)
        app = _with_authentication(openai_app(_STATUSES, title="grpokit serve"), host, get_key(), options)
        address = _start(app, listener, run.config.verbose)
        note(f"Serving the model {name} at {address}/v1.")
        while True:
            host.jobs.work()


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
    for name in options.finished_runs:
        if not Path(name).is_dir():
            raise InputError(f"--finished_runs: {name} is not a folder. Relative paths start at {Path.cwd()}.")
    if config.init_adapter:
        warn(f"The adapter in {config.init_adapter} is not used: clients train on {config.model_name} alone.")
    frozen = {"full_finetuning": False, "vision": False, "processor_options": {}, "model_options": {}}
    config = outside_training(config).model_copy(update=frozen)
    folder = Path(options.service_dir or Path(config.output_dir, "service")).expanduser()
    with locked(RunFolder(folder), "service_dir"), suppress(KeyboardInterrupt):
        service = Service(config, options, folder, open_run)
        address = _start(make_app(service, get_key()), listener, config.verbose)
        note(f"Serving {config.model_name} at {address}, with its runs in {folder}.")
        service.work()
