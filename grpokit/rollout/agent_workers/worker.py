"""What a worker process does: load the user's agent, and then make one attempt after another."""

import asyncio
import inspect
import linecache
import math
import os
import pickle
import sys
import traceback
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from grpokit.config.named_code import Function, is_async
from grpokit.user_code import function_named

INSTALLED_IN = ("site-packages", "dist-packages")


@dataclass
class Outcome:
    """A worker's answer to the loading of the agent, or to an attempt."""

    reward: float | None = None
    reward_parts: dict[str, float] = field(default_factory=dict)
    trace: str = ""  # the traceback of the error, if there was one
    is_reusable: bool = True  # whether the worker can make another attempt
    libraries: list[str] = field(default_factory=list)  # the installed modules that it has newly imported


def _failure(error: BaseException) -> Outcome:
    """Describe an error by its traceback from the agent's own frame on."""
    traceback.clear_frames(error.__traceback__)  # the frames may hold all the memory that there is
    report = traceback.TracebackException.from_exception(error)
    hidden_folders = (str(Path(__file__).parents[2]), str(Path(asyncio.__file__).parent))
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(hidden_folders)]
    return Outcome(trace="".join(report.format()).strip(), is_reusable=not isinstance(error, MemoryError))


def _read_reward(value: Any) -> Outcome:
    """Turn what the agent returned, which is a number, a dict of named numbers or None, into an outcome."""
    if value is None:
        return Outcome()
    numbers = list(value.values()) if isinstance(value, Mapping) else [value]
    if not all(hasattr(number, "__float__") and math.isfinite(number) for number in numbers):
        raise TypeError(f"it returned {value!r:.200}. Return a finite number, a dict of named numbers, or None")
    parts = {str(name): float(number) for name, number in value.items()} if isinstance(value, Mapping) else {}
    return Outcome(sum(map(float, numbers)) if numbers else None, parts)


def _call(function: Any, offered: dict[str, Any], runner: asyncio.Runner) -> object:
    """Call the agent with the arguments that it names, and return its result."""

    async def awaited(result: Any) -> object:
        return await result

    def finished(result: object) -> object:
        return runner.run(awaited(result)) if inspect.isawaitable(result) else result

    named = inspect.signature(function).parameters
    given = {name: value for name, value in offered.items() if name in named}
    if "client" not in named:
        return finished(function(**given))

    import openai

    # A call waits for its whole batch, so it has no timeout.
    # The address is plain HTTP, so no certificates need loading.
    options = {"base_url": offered["base_url"], "api_key": offered["api_key"], "timeout": None, "max_retries": 0}
    http: Any = {"verify": False, "trust_env": False}

    async def with_async_client() -> object:
        async with openai.AsyncOpenAI(**options, http_client=openai.DefaultAsyncHttpxClient(**http)) as client:
            return await function(**given, client=client)

    if is_async(function):
        return finished(with_async_client())
    with openai.OpenAI(**options, http_client=openai.DefaultHttpxClient(**http)) as client:
        return finished(function(**given, client=client))


def _new_libraries(function: Function, known: set[str]) -> list[str]:
    """Return the installed modules that are not in `known`, and add them to it. The agent's package is left out."""
    agent_package = str(getattr(function, "__module__", "")).partition(".")[0]
    names = [name for name in list(sys.modules) if name not in known]
    known.update(names)
    files = {name: str(inspect.getattr_static(sys.modules.get(name), "__file__", "")) for name in names}
    installed = (name for name in names if any(folder in files[name] for folder in INSTALLED_IN))
    return [name for name in installed if name.partition(".")[0] != agent_package]


def serve(trainer: Connection) -> None:
    """Answer the trainer until it closes the connection."""
    with suppress(OSError):  # when memory runs out, Linux then ends this process and not the trainer
        Path("/proc/self/oom_score_adj").write_text("1000")
    known = set(sys.modules)
    trainer.send(os.getpid())
    pickled, cell_sources = trainer.recv()
    linecache.cache.update(cell_sources)
    try:
        agent = pickle.loads(pickled)
        function = function_named(agent, "agent") if isinstance(agent, str) else agent
    except BaseException as error:
        trainer.send(_failure(error))
        return

    outcome = Outcome()  # the first one tells the trainer that the agent has loaded
    folder = Path.cwd()
    runner = asyncio.Runner()
    while True:
        outcome.libraries = _new_libraries(function, known)
        trainer.send(outcome)
        arguments = trainer.recv_bytes()
        try:
            os.chdir(folder)
            outcome = _read_reward(_call(function, pickle.loads(arguments), runner))
        except BaseException as error:  # even sys.exit, or a cancellation that the function let out
            outcome = _failure(error)
