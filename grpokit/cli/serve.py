"""Serve a finished RUN to OpenAI clients. With no RUN, hold the config's model for them, and for clients of the
Tinker SDK, which train adapters on it.
Every request needs the key in GRPOKIT_API_KEY. Where that is not set, one is made up, and printed once.
"""

import argparse
import os
import secrets
import socket
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from pydantic import ValidationError

from grpokit.cli.project import parse_with_keys, read_as_data
from grpokit.config.command_line import Parser, describe_fields
from grpokit.config.reading import is_true
from grpokit.console import note, warn
from grpokit.errors import InputError, first_line
from grpokit.runs.opening import open_run, without_tools
from grpokit.service.flags import ServiceOptions
from grpokit.storage.saved_weights import find_weights

MAX_LENGTH = 4096  # tokens, unless max_seq_length is set
# What applies where a RUN is served.
_RUN_OPTIONS = {"host", "port", "max_body_mb", "max_call_tokens", "max_queue"}
_RUN_KEYS = {"trust_remote_code", "max_seq_length", "dtype", "verbose"}


def _listen(options: ServiceOptions) -> socket.socket:
    """Open the port before the model loads, so that a port in use costs no wait."""
    try:
        family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
        listener = socket.create_server((options.host, options.port), family=family, backlog=1024)
    except OSError as error:
        raise InputError(
            f"Cannot listen on {options.host}, port {options.port} ({first_line(error)}). Change --port or --host."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each reply waits 40 ms
    if not listener.getsockname()[0].startswith(("127.", "::1")):
        warn("Other machines can connect, and the key travels unencrypted. An SSH tunnel to the default host is safer.")
    return listener


def _key(has_tinker: bool = True) -> str:
    key = os.environ.get("GRPOKIT_API_KEY", "").strip()
    if not key:
        key = "tml-" + secrets.token_urlsafe(24)
        note(f"The key, for this start only: {key}")
    elif has_tinker and not key.startswith("tml-"):
        note("The Tinker SDK insists on a key that starts with tml-. Put that in front of GRPOKIT_API_KEY there.")
    return key


def _require_packages() -> None:
    missing = [name for name in ("fastapi", "uvicorn", "tinker") if not find_spec(name)]
    if missing:
        raise InputError(f"The service needs {missing[0]}. Run pip install '.[serve]'.")


def _serve_run(path: Path, options: ServiceOptions, overrides: dict[str, object]) -> None:
    unused = sorted((options.model_fields_set - _RUN_OPTIONS) | (overrides.keys() - _RUN_KEYS))
    if unused:
        raise InputError(f"--{unused[0]} does not apply to a RUN. Remove it, or serve with --config.")
    keys = {key: value for key, value in overrides.items() if key != "max_seq_length"}
    is_trusted = is_true(keys.pop("trust_remote_code", False))
    run, config = open_run(path, is_trusted, overrides=keys)
    longest = str(overrides.get("max_seq_length", max(MAX_LENGTH, config.max_seq_length or 0)))
    if not longest.isdecimal():
        raise InputError(f"--max_seq_length cannot be {longest!r:.80}. Give a number of tokens.")
    find_weights(str(path), "RUN")
    _require_packages()
    name = run.path.resolve().name
    note(f"The run in {path} will be served as the model {name}.")
    with _listen(options) as listener:
        from grpokit.runs.trained_model import with_weights  # these load torch
        from grpokit.service.app import serve_run
        from grpokit.service.samplers import FinishedRun

        finished = FinishedRun.of(run, with_weights(config, str(path), "RUN"), int(longest))
        serve_run(name, finished, options, listener, partial(_key, has_tinker=False))


def main(arguments: list[str]) -> None:
    parser = Parser("serve", __doc__)
    parser.epilog = "\n".join(describe_fields(ServiceOptions))
    parser.formatter_class = argparse.RawTextHelpFormatter
    parser.add_argument("run", metavar="RUN", nargs="?", type=Path, help="a finished run's output_dir")
    cls, given = parse_with_keys(parser, arguments)
    path = given.config
    overrides = given.overrides
    service_values = {key: overrides.pop(key) for key in ServiceOptions.model_fields if key in overrides}
    try:
        options = ServiceOptions(**service_values)
    except ValidationError as failure:
        error = failure.errors()[0]
        raise InputError(f"--{error['loc'][0]} cannot be {error['input']!r:.80}. {error['msg']}.") from None
    if given.run and path:
        parser.error("Name a RUN or --config, and not both")
    if given.run:
        _serve_run(given.run, options, overrides)
        return
    config = read_as_data(cls, path, overrides, fallback={"train_data_path": "-", "max_seq_length": MAX_LENGTH})
    _require_packages()
    with _listen(options) as listener:
        from grpokit.service.app import serve  # loads torch

        serve(without_tools(config), options, listener, _key, partial(open_run, trusted=config.trust_remote_code))
