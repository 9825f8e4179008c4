"""Run llama.cpp's programs: to quantise a GGUF file, and to sample from one."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.error import URLError

from grpokit.errors import InputError, RunError, first_line

QUANTISATIONS = ("q8_0", "q6_k", "q5_k_m", "q4_k_m", "q4_0", "f16", "f32")


def program(name: str) -> str:
    if path := shutil.which(name):
        return path
    raise InputError(
        f"GGUF needs llama.cpp, and {name} is not on the PATH. Install it with: conda install -c conda-forge llama.cpp"
    )


def quantise(source: Path, target: Path, kind: str) -> None:
    command = [program("llama-quantize"), str(source.absolute()), str(target.absolute()), kind.upper()]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise RunError(f"llama-quantize failed. Try another --quantization. It ended with:\n{done.stderr[-600:]}")


@contextmanager
def serving(model: Path, context: int) -> Iterator[Callable[..., Any]]:
    """Start llama-server on loopback, behind a key. Yield a function that posts its keyword arguments to a route."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    key = secrets.token_hex()
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(route: str, **body: object) -> Any:
        headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
        request = urllib.request.Request(f"http://127.0.0.1:{port}{route}", json.dumps(body).encode(), headers)
        with without_proxy.open(request) as reply:
            return json.load(reply)

    command = [program("llama-server"), "-m", str(model.absolute()), "--host", "127.0.0.1", "--port", str(port)]
    command += ["-c", str(context), "-np", "1", "-t", os.environ.get("OMP_NUM_THREADS", "-1")]
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | {"LLAMA_API_KEY": key}) as server,
    ):
        try:
            while server.poll() is None:
                try:
                    post("/tokenize", content="")
                    break
                except OSError as error:
                    if getattr(error, "code", 503) != 503:  # no answer, or 503, means that it is still loading
                        raise
                time.sleep(0.1)
            else:
                log.seek(0)
                raise RunError(
                    f"llama.cpp cannot load the export. Upgrade llama.cpp. It ended with:\n{log.read()[-600:]}"
                )
            yield post
        except (URLError, ConnectionError) as error:
            raise RunError(f"llama.cpp failed on the export ({first_line(error)}). Upgrade llama.cpp.") from None
        finally:
            server.kill()
