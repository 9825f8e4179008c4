"""Run Python that a model wrote, under bubblewrap. docs/code.md says what the sandbox allows."""

import errno
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from typing import IO

import psutil

from grpokit.config.named_code import Function, needs_of
from grpokit.errors import UserCodeError
from grpokit.sandbox.packages import package_paths
from grpokit.waiting import off_the_clock

OPT_OUT = "GRPOKIT_UNSAFE_NO_SANDBOX"
MEMORY_BYTES = 1 << 30
DISK_BYTES = 16 << 20
OUTPUT_BYTES = 1 << 20
OPEN_FILES = 32
THREADS = 256
DEFAULT_PACKAGES = ("numpy",)
# The wall-clock limit is this many times the CPU limit, so that a busy machine fails no right solution.
CLOCK_FACTOR = 3
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_slots = threading.Semaphore(CORES)

_PYTHON = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
# Root ignores the limit on processes, and some memory counts against no process, so these system calls are refused.
_REFUSED_CALLS = "fork vfork unshare shmget msgget semget ptrace bpf io_uring_setup add_key".split()
_CLONE_THREAD = 0x10000
_TIME_SIGNALS = (signal.SIGKILL, signal.SIGPROF, signal.SIGALRM)  # those with which a limit on time ends a process
# With more arenas or more threads for BLAS, a few threads would take all the address space.
_VARIABLES = {"PYTHONHASHSEED": "0", "PYTHONUTF8": "1", "MALLOC_ARENA_MAX": "1", "OMP_NUM_THREADS": "1"}
_LIMITS = """import resource, site, sys
for kind, most in {limits}: resource.setrlimit(getattr(resource, "RLIMIT_" + kind), (most, most))
most = resource.getrlimit(resource.RLIMIT_STACK)[1]
resource.setrlimit(resource.RLIMIT_STACK, (min(most, 1 << 27) if most > 0 else 1 << 27, most))
site.setquit(); sys.set_int_max_str_digits(0); sys.setrecursionlimit(100_000)
del resource, site, sys, kind, most
"""


class SandboxError(UserCodeError):
    """The error for a machine that has no working sandbox."""


def _no_sandbox(cause: str) -> SandboxError:
    cure = "On Linux, run apt install bubblewrap, or conda install -c conda-forge bubblewrap"
    if "--size" in cause:  # Ubuntu 22.04 has 0.6
        cure = "Its limit on disk needs bubblewrap 0.7 or newer. Run conda install -c conda-forge bubblewrap"
    elif re.search("uid map|RTM_NEWADDR|namespace", cause):
        cure = (
            "The system denies it a user namespace. A container must allow those. On Ubuntu 24.04, write "
            f"`profile bwrap {os.path.realpath(shutil.which('bwrap') or '')} flags=(unconfined) {{ userns, }}` into "
            "/etc/apparmor.d/bwrap, after the line `abi <abi/4.0>,`, and run sudo systemctl reload apparmor"
        )
    return SandboxError(
        f"A model's code needs a sandbox, and {cause}. {cure}. To run the code with no protection, set "
        f"the environment variable {OPT_OUT}=1."
    )


@dataclass(frozen=True)
class ProgramResult:
    """The standard output, standard error and exit status of a program that ran in the sandbox."""

    output: str
    errors: str
    status: int
    timed_out: bool


@cache
def _seccomp_filter() -> bytes:
    """Return the seccomp program that refuses `_REFUSED_CALLS`, and any `clone` that does not start a thread."""
    try:
        import pyseccomp
    except (ImportError, RuntimeError):
        raise _no_sandbox("the system's libseccomp is missing (apt install libseccomp2)") from None
    rules = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
    for call in _REFUSED_CALLS:
        rules.add_rule(pyseccomp.ERRNO(errno.EPERM), call)
    rules.add_rule(pyseccomp.ERRNO(errno.EPERM), "clone", pyseccomp.Arg(0, pyseccomp.MASKED_EQ, _CLONE_THREAD, 0))
    rules.add_rule(pyseccomp.ERRNO(errno.ENOSYS), "clone3")  # its flags cannot be read, and libc then tries clone
    with tempfile.TemporaryFile() as file:
        rules.export_bpf(file)
        return os.pread(file.fileno(), 1 << 16, 0)


def _bwrap_command(rules: IO[bytes], paths: Sequence[str]) -> list[str]:
    """Return bubblewrap's command. The code sees only Python, the system's libraries, `paths` and an empty /tmp."""
    bwrap = shutil.which("bwrap")
    if not bwrap:
        raise _no_sandbox("bwrap is not on the PATH")
    rules.write(_seccomp_filter())
    rules.seek(0)
    libraries = os.path.realpath(f"{sys.base_prefix}/lib")
    shown = ["/usr/lib", "/usr/lib64", "/lib", "/lib64", "/usr/share/zoneinfo", libraries, _PYTHON, *paths]
    return [
        *(bwrap, "--unshare-all", "--die-with-parent", "--cap-drop", "ALL", "--seccomp", str(rules.fileno())),
        *("--dev", "/dev", "--size", str(DISK_BYTES), "--tmpfs", "/tmp", "--chdir", "/tmp"),
        *(word for path in shown for word in ("--ro-bind-try", path, path)),
        *("--setenv", "LD_LIBRARY_PATH", libraries, "--remount-ro", "/dev", "--remount-ro", "/"),
    ]


@dataclass(frozen=True)
class SandboxLimits:
    """The time, packages, folders and output that a program is allowed in the sandbox."""

    seconds: int  # CPU time
    packages: Sequence[str] = ()  # what it may import, in addition to the default packages
    folders: Sequence[str] = ()  # what it may read
    output_bytes: int = OUTPUT_BYTES


def default_packages(code: str) -> list[str]:
    """Return the default packages that the code names. Each folder that a sandbox is shown slows its start."""
    return [name for name in DEFAULT_PACKAGES if name in code]


class Process:
    """A Python process in the sandbox. Its output goes to anonymous temporary files, whose size is limited."""

    def __init__(
        self, source: str, stdin_text: str, limits: SandboxLimits, pipes: Sequence[int], stack: ExitStack
    ) -> None:
        files = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(5))  # noqa: SIM115
        script, stdin, rules, self._output, self._errors = files
        for file, text in ((script, source), (stdin, stdin_text)):
            file.write(text.encode(errors="replace"))
            file.seek(0)
        rlimits = {
            "CPU": limits.seconds,
            "AS": MEMORY_BYTES,
            "FSIZE": limits.output_bytes,
            "NOFILE": OPEN_FILES,
            "CORE": 0,
        }
        start = _LIMITS.format(limits=list(rlimits.items()))
        start += f"exec(compile(open({script.fileno()}, 'rb').read(), 'main.py', 'exec'))"
        is_unprotected = os.environ.get(OPT_OUT) == "1"
        self._limits = limits
        paths = package_paths([*default_packages(source), *limits.packages])
        bwrap = [] if is_unprotected else _bwrap_command(rules, [*paths, *limits.folders])
        import_folders = sorted({os.path.dirname(path) for path in paths})
        self._process = subprocess.Popen(
            [*bwrap, _PYTHON, "-sSPB", "-c", start, *map(str, pipes)],
            stdin=stdin,
            stdout=self._output,
            stderr=self._errors,
            pass_fds=[script.fileno(), rules.fileno(), *pipes],
            env=_VARIABLES | {"PYTHONPATH": os.pathsep.join(import_folders)},
            cwd=stack.enter_context(tempfile.TemporaryDirectory()) if is_unprotected else "/",
            start_new_session=True,
        )
        stack.callback(self._process.wait)
        stack.callback(self.kill)
        ended = threading.Event()
        stack.callback(ended.set)
        threading.Thread(target=self._watch, args=(ended,), daemon=True).start()

    def _watch(self, ended: threading.Event) -> None:
        """Kill the process once it passes its wall-clock limit, or has too many threads.

        The threads are counted here because root ignores the system's limit on them.
        """
        deadline = time.monotonic() + CLOCK_FACTOR * self._limits.seconds
        while not ended.wait(0.1):
            with suppress(psutil.Error):
                children = psutil.Process(self._process.pid).children(recursive=True)
                if time.monotonic() > deadline or sum(child.num_threads() for child in children) > THREADS:
                    self.kill()

    def kill(self) -> None:
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def result(self) -> ProgramResult:
        status = self._process.wait()
        output = os.pread(self._output.fileno(), self._limits.output_bytes, 0)
        errors = os.pread(self._errors.fileno(), self._limits.output_bytes, 0)
        timed_out = any(status in (-number, 128 + number) for number in _TIME_SIGNALS)
        return ProgramResult(output.decode(errors="replace"), errors.decode(errors="replace"), status, timed_out)


@contextmanager
def free_core() -> Iterator[None]:
    """Hold a CPU core for the block. The wait for it counts against neither the program's time limit nor a tool's."""
    with off_the_clock():
        _slots.acquire()
    try:
        yield
    finally:
        _slots.release()


@contextmanager
def started(source: str, stdin_text: str, limits: SandboxLimits, pipes: Sequence[int] = ()) -> Iterator[Process]:
    """Start a program that is dead by the end of the block. `pipes` stay open in it, and are its arguments."""
    with ExitStack() as stack:
        yield Process(source, stdin_text, limits, pipes, stack)


@cache
def _try_sandbox(path: str | None, opt_out: str | None) -> ProgramResult:
    """Run a trivial program in the sandbox. The arguments serve only as the cache's key."""
    with started("print(6 * 7)", "", SandboxLimits(10)) as process:
        return process.result()


def require_sandbox() -> None:
    result = _try_sandbox(shutil.which("bwrap"), os.environ.get(OPT_OUT))
    if result.output != "42\n":
        raise _no_sandbox(f"bubblewrap cannot start one here ({result.errors.strip()[-200:]})")


def run_program(code: str, stdin: str, limits: SandboxLimits) -> ProgramResult:
    require_sandbox()
    with free_core(), started(code, stdin, limits) as process:
        return process.result()


def run_python(code: str, stdin: str = "", seconds: int = 5, packages: Sequence[str] = ()) -> ProgramResult:
    """Run a program in the sandbox, for so many seconds of the processor. It may import numpy and `packages`."""
    return run_program(code, stdin, SandboxLimits(seconds, packages))


def require_sandbox_for(function: Function) -> None:
    if "sandbox" in (needs_of(function) or ()):
        require_sandbox()
