"""The process from which agents' workers are forked, so that they share one import of each library.

It runs none of the user's code, whose connections and threads must not be shared. The trainer cannot fork them itself,
because it has threads and may hold a GPU. multiprocessing's fork server would run the user's script again.
"""

import gc
import importlib
import os
import signal
import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle

import psutil

from grpokit.rollout.agent_workers.worker import serve

EXIT_SECONDS = 2.0  # the time that workers get for their exit handlers, once the trainer has gone


def _become_worker(handle: int) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.set_inheritable(handle, False)
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()  # or every worker would draw the same numbers
    with suppress(EOFError, ConnectionError):
        serve(Connection(handle))
    sys.exit()


def _end_workers() -> None:
    """End every process that was started from this one, however the trainer ended."""
    _, alive = psutil.wait_procs(psutil.Process().children(recursive=True), EXIT_SECONDS)
    for process in alive:
        with suppress(psutil.Error):
            process.kill()
    os.killpg(0, signal.SIGKILL)  # this also ends the programs that have outlived their worker


def main(trainer: Connection) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that a worker that has ended leaves no zombie
    while True:
        try:
            environment, path, folder, libraries = trainer.recv()
            handle = recv_handle(trainer)
        except (EOFError, ConnectionError):
            return _end_workers()
        os.environ.clear()
        os.environ.update(environment)
        sys.path[:] = path
        os.chdir(folder)
        for name in libraries:
            with suppress(Exception):  # a worker that needs it will import it, or report why it cannot
                importlib.import_module(name)
        gc.freeze()  # a collection would write to every object, and so copy the memory that workers share
        if not os.fork():
            trainer.close()
            _become_worker(handle)
        os.close(handle)


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])))
