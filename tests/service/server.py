"""A real server on a free port of this machine, and a plain model to hold it against."""

import os
import re
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import tinker
import torch
from peft import PeftModel
from safetensors.torch import load_file
from tinker import types

from tests import processes
from tests.tiny import make_model

KEY = "tml-for-tests"
os.environ["TINKER_TELEMETRY"] = "0"
OWNERS_LOSSES = '''
import pathlib
from grpokit import register_loss

@register_loss
def scaled(new, weights, *, factor: float = 1.0):
    return -factor * new * weights

@register_loss
def held(new, *, until: str):
    """Keeps the working thread busy until a file appears."""
    while not pathlib.Path(until).exists():
        sum(range(100_000))
    return -new

@register_loss
def fails_on_negative(new, weights):
    if weights.min() < 0:
        raise KeyError("boom")
    return -new * weights
'''


def serve(arguments, key):
    from grpokit.cli.main import main

    os.environ["GRPOKIT_API_KEY"] = key
    main(["serve", *arguments])


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


@dataclass
class Server:
    url: str
    model: str
    folder: Path
    process: object
    http: httpx.Client

    def client(self):
        return tinker.ServiceClient(base_url=self.url, api_key=KEY)

    def rest(self):
        return tinker.RestClient(base_url=self.url, api_key=KEY)

    def status(self):
        return self.http.get("/status").json()

    def place(self, path):
        return self.folder / "run/service" / path.removeprefix("tinker://")

    def weights(self, run, file="adapter_model.safetensors"):
        return load_file(self.place(run.save_state("now", overwrite=True).result().path) / file)

    def plain_model(self, run):
        """What the run holds now, loaded by PEFT alone."""
        path = run.save_state("plain", overwrite=True).result().path
        return PeftModel.from_pretrained(make_model(), self.place(path), is_trainable=True)


@contextmanager
def serving(model, folder, key=KEY, port=0, main=serve, **flags):
    (losses := folder / "losses.py").write_text(OWNERS_LOSSES)
    flags = {
        "model_name": model,
        "output_dir": folder / "run",
        "dtype": "float32",
        "port": port,
        "losses": losses,
    } | flags
    log = folder / "log"
    with processes.started(main, [f"--{name}={value}" for name, value in flags.items()], key, log=log) as (process,):
        wait_for(lambda: "Serving" in log.read_text() or not process.is_alive())
        url = re.search(r"http://[\d.:]+", log.read_text())
        assert url, log.read_text()
        with httpx.Client(base_url=url[0], headers={"x-api-key": key}, timeout=60, trust_env=False) as http:
            yield Server(url[0], model, folder, process, http)


def datum(seed, length=9, *names, **given):
    """Tokens that all start alike, with random values for the named inputs."""
    rng = torch.Generator().manual_seed(seed)
    ids = [1, 40, 41, *torch.randint(130, 384, (length - 2,), generator=rng).tolist()]
    values = {name: torch.rand(length, generator=rng) for name in ("weights", "logprobs", "advantages")}
    values |= {"logprobs": -5 - 3 * values["logprobs"], "advantages": values["advantages"] - 0.5}
    inputs = {"target_tokens": torch.tensor(ids[1:])} | {name: values[name] for name in names} | given
    return types.Datum(types.ModelInput.from_ints(ids[:-1]), inputs)


def batch(seed, *names):
    return [datum(10 * seed + row, 6 + 3 * row, *(names or ["weights"])) for row in range(3)]


def step(run, seed, rate=0.01):
    futures = run.forward_backward(batch(seed), "cross_entropy"), run.optim_step(types.AdamParams(learning_rate=rate))
    return [future.result() for future in futures]


def assert_equal(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0)


@contextmanager
def long_step(server, run, tmp_path):
    future = run.forward_backward([datum(0)], "held", {"until": str(tmp_path / "done")})
    wait_for(lambda: server.status()["working"])
    try:
        yield future
    finally:
        (tmp_path / "done").touch()
