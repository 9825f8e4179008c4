"""Put the service together, and run it."""

import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from fastapi import Depends
from fastapi.security import APIKeyHeader

from grpokit.config.keys import SharedConfig
from grpokit.console import note, warn
from grpokit.errors import InputError
from grpokit.rollout.server.app import openai_app, run_in_thread
from grpokit.rollout.server.guard import Entrance, Guard
from grpokit.runs.continuation import locked
from grpokit.runs.trained import outside_training
from grpokit.service import losses, page, tinker_calls, tinker_records  # noqa: F401 (losses registers them)
from grpokit.service.jobs import BusyError
from grpokit.service.openai_api import ServiceHost
from grpokit.service.options import ServiceOptions
from grpokit.service.samplers import OpenRun
from grpokit.service.service import Service
from grpokit.service.store import NotFoundError
from grpokit.storage.folder import RunFolder
from grpokit.user_code import import_file


def make_app(service: Service, key: str) -> Guard:
    documented_key = Depends(APIKeyHeader(name="X-API-Key", auto_error=False))  # `Guard` checks it
    app = openai_app({NotFoundError: 404, BusyError: 429}, title="grpokit serve", dependencies=[documented_key])
    app.state.service, entrance = service, Entrance([key, f"tml-{key}"], ServiceHost(service))
    for module in (tinker_calls, tinker_records, page):
        app.include_router(module.router)
    key_hint, max_bytes = (
        "Give the server's GRPOKIT_API_KEY, or the one it printed",
        service.options.max_body_mb * 2**20,
    )
    return Guard(app, lambda _: entrance, key_hint, int(max_bytes), "Split it, or raise --max_body_mb")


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
    frozen = {"full_finetuning": False, "vision": False, "processor_options": {}, "model_options": {}}
    config = outside_training(config).model_copy(update=frozen)
    folder = Path(options.service_dir or Path(config.output_dir, "service")).expanduser()
    with locked(RunFolder(folder), "service_dir"), suppress(KeyboardInterrupt):
        service = Service(config, options, folder, open_run)
        run_in_thread(make_app(service, get_key()), listener.dup(), config.verbose)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        host, port = listener.getsockname()[:2]
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        note(f"Serving {config.model_name} at http://{address}, with its runs in {folder}.")
        service.work()
