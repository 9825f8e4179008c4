"""Hold the config's model for clients of the Tinker SDK, which train adapters on it, and for OpenAI clients.
Every request needs the key in GRPOKIT_API_KEY. Where that is not set, one is made up, and printed once.
"""

import argparse
import os
import secrets
import socket
from functools import partial
from importlib.util import find_spec

from pydantic import ValidationError

from grpokit.cli.project import parse_with_keys, read_as_data
from grpokit.config.command_line import Parser, describe_fields
from grpokit.console import note, warn
from grpokit.errors import InputError, first_line
from grpokit.runs.opening import open_run, without_tools
from grpokit.service.options import ServiceOptions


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


def _key() -> str:
    if not (key := os.environ.get("GRPOKIT_API_KEY", "").strip()):
        note(f"The key, for this start only: {(key := 'tml-' + secrets.token_urlsafe(24))}")
    elif not key.startswith("tml-"):
        note("The Tinker SDK insists on a key that starts with tml-. Put that in front of GRPOKIT_API_KEY there.")
    return key


def main(arguments: list[str]) -> None:
    parser = Parser("serve", __doc__)
    parser.epilog, parser.formatter_class = "\n".join(describe_fields(ServiceOptions)), argparse.RawTextHelpFormatter
    cls, given = parse_with_keys(parser, arguments)
    path, overrides = given.config, given.overrides
    try:
        options = ServiceOptions(**{key: overrides.pop(key) for key in ServiceOptions.model_fields if key in overrides})
    except ValidationError as failure:
        error = failure.errors()[0]
        raise InputError(f"--{error['loc'][0]} cannot be {error['input']!r:.80}. {error['msg']}.") from None
    config = read_as_data(cls, path, overrides, fallback={"train_data_path": "-", "max_seq_length": 4096})
    if missing := [name for name in ("fastapi", "uvicorn", "tinker") if not find_spec(name)]:
        raise InputError(f"The service needs {missing[0]}. Run pip install '.[serve]'.")
    with _listen(options) as listener:
        from grpokit.service.app import serve  # loads torch

        serve(without_tools(config), options, listener, _key, partial(open_run, trusted=config.trust_remote_code))
