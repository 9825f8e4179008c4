"""Start processes in a moment: each is forked from a server that has imported the libraries, and done nothing else."""

import gc
import multiprocessing
import os
import random
import socket
import sys
from contextlib import contextmanager
from importlib import import_module
from unittest import mock

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "tests.processes",
        "train_grpo",
        "grpokit.training.grpo",
        "grpokit.training.dpo",
        "grpokit.training.ppo",
        "grpokit.training.stages.run",
        "grpokit.service.app",
        "transformers.models.llama.modeling_llama",
        "deepspeed",
    ]
)


def _child(function, arguments, environment, log):
    gc.freeze()  # as in conftest.py
    os.environ.update(environment)
    with open(log, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    function(*arguments)


def train(keys):
    from conf_train import load_config

    config = load_config(**keys)
    import_module(f"train_{config.recipe}").main(config)


def fixed_completions():
    """Replace sampling by completions of uneven length, which depend on their prompt and their place in its group."""
    from grpokit.engines.interface import Completion
    from grpokit.rollout.sampler import Sampler

    def generate(sampler, prompts, sampling=None):
        rngs = [random.Random(f"{ids} {prompts[:row].count(ids)}") for row, ids in enumerate(prompts)]
        return [Completion([*rng.sample(range(130, 384), rng.randint(1, 11)), 2]) for rng in rngs]

    return mock.patch.object(Sampler, "generate", generate)


def train_on_fixed_completions(keys):
    with fixed_completions():
        train(keys)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def started(function, *arguments, log, ranks=1):
    """Run a function on so many ranks, set up as torchrun would, with all their output in one file."""
    log.write_text("")
    shared = {"OMP_NUM_THREADS": "1", "PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    group = {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    processes = []
    try:
        for rank in range(ranks):
            own = {key: str(value) for key, value in (group | {"RANK": rank, "LOCAL_RANK": rank}).items()}
            environment = shared | (own if ranks > 1 else {})
            processes.append(_context.Process(target=_child, args=(function, arguments, environment, log)))
            processes[-1].start()
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.join()


def finished(function, *arguments, log, ranks=1, status=0):
    """Wait for the end, check each exit status, and return the output."""
    with started(function, *arguments, log=log, ranks=ranks) as processes:
        for process in processes:
            process.join(240)
        assert [process.exitcode for process in processes] == [status] * ranks, log.read_text()
    return log.read_text()
