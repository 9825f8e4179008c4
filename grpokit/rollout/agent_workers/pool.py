"""The worker processes that make an agent's attempts. The run kills and replaces one that hangs or dies."""

import io
import linecache
import os
import subprocess
import sys
import threading
from contextlib import suppress
from functools import cache, cached_property
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from pathlib import Path

import cloudpickle
import psutil

from grpokit.config.named_code import Function
from grpokit.errors import InputError, quoted
from grpokit.rollout.agent_workers.worker import Outcome
from grpokit.secrets import scrubbed
from grpokit.upstream.pickling import FilenamePickler

HOST = "127.0.0.1"
LOAD_SECONDS = 300
DIED = "The agent's process ended with no result, as it does after os._exit, a crash or a lack of memory."


class ForkServer:
    """The trainer's handle on the process that forks workers."""

    def __init__(self) -> None:
        self._connection, theirs = Pipe()
        self._lock = threading.Lock()
        self._libraries: list[str] = []
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", "grpokit.rollout.agent_workers.forkserver", str(theirs.fileno())],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the trainer, which saves first
            )

    def preload(self, libraries: list[str]) -> None:
        """Have these modules imported before the next fork."""
        with self._lock:
            self._libraries += libraries

    def fork(self) -> Connection:
        """Start a worker with this process's variables and working directory, and return the connection to it."""
        no_proxy = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
        environment = os.environ | {"no_proxy": ",".join(filter(None, [no_proxy, HOST]))}
        ours, theirs = Pipe()
        with self._lock, theirs:
            self._connection.send((environment, sys.path, Path.cwd(), list(dict.fromkeys(self._libraries))))
            send_handle(self._connection, theirs.fileno(), self._process.pid)
            self._libraries = []
        return ours


@cache
def _fork_server() -> ForkServer:
    return ForkServer()


class AgentWorker:
    """The trainer's handle on one worker process. The process exits when the handle is dropped."""

    def __init__(self, agent: bytes) -> None:
        self._connection = _fork_server().fork()
        self._process = psutil.Process(self._connection.recv())
        # A notebook's cells are in no file, so a traceback needs their lines from here.
        # Their entries in linecache are the ones with no time of modification.
        cell_sources = {name: cached for name, cached in linecache.cache.copy().items() if cached[1:2] == (None,)}
        self._connection.send((agent, cell_sources))

    def _receive(self) -> Outcome:
        try:
            outcome: Outcome = self._connection.recv()
        except (EOFError, OSError):
            return Outcome(trace=DIED, is_reusable=False)
        _fork_server().preload(outcome.libraries)
        outcome.trace = scrubbed(outcome.trace)
        return outcome

    def wait_until_loaded(self) -> None:
        in_time = self._connection.poll(LOAD_SECONDS)
        trace = self._receive().trace if in_time else f"It took over {LOAD_SECONDS} s."
        if trace:
            self.kill()
            raise InputError(
                "agent: each worker process loads the function for itself, and one could not. Move whatever can "
                f"happen only once, such as opening a port, out of the file's top level. It ended with: “\n{trace}\n”"
            )

    def attempt(self, arguments: dict[str, object]) -> Outcome:
        with suppress(OSError):  # the process has ended, which the reply shows
            self._connection.send_bytes(cloudpickle.dumps(arguments))
        return self._receive()

    def kill(self) -> None:
        """End the process, and the programs that it has started."""
        with suppress(psutil.Error):
            for process in [self._process, *self._process.children(recursive=True)]:
                with suppress(psutil.Error):
                    process.kill()


class AgentPool:
    """The idle workers of one agent, which is a function or the name of one."""

    def __init__(self, agent: str | Function) -> None:
        self._agent = agent
        self._idle: list[AgentWorker] = []
        self._lock = threading.Lock()

    @cached_property
    def _pickled(self) -> bytes:
        try:
            file = io.BytesIO()
            FilenamePickler(file).dump(self._agent)
            return file.getvalue()
        except Exception as error:
            raise InputError(
                "agent: the function runs in worker processes, and uses something that cannot be copied to them. Make "
                f"that inside the function, or put both in a file and name it as file.py:function. {quoted(error)}"
            ) from None

    def _start(self, count: int) -> None:
        workers = [AgentWorker(self._pickled) for _ in range(count)]
        for worker in workers:
            worker.wait_until_loaded()
        self._idle += workers

    def take(self, count: int) -> list[AgentWorker]:
        """Return `count` workers, and start any that are missing."""
        with self._lock:
            if len(self._idle) < count:
                self._start(1)  # the first shows which libraries the others can share
                self._start(count - len(self._idle))
            taken, self._idle = self._idle[:count], self._idle[count:]
        return taken

    def put_back(self, workers: list[AgentWorker]) -> None:
        with self._lock:
            self._idle = workers + self._idle
