"""Compare LaTeX with math-verify, in a process that is bounded in time and memory.

math-verify's own timeout works only on the main thread and cannot stop a long multiplication,
so this file also runs as a script, and answers one line of JSON at a time.
"""

import atexit
import json
import os
import re
import signal
import subprocess
import sys
import threading
from functools import cache, lru_cache
from typing import Any

MAX_CHARS = 500
MAX_SECONDS = 1.0  # of processor time, so that a busy machine gives the same verdict
MAX_MEMORY = 2 << 30

_ALLOWED = re.compile(r"[A-Za-z0-9\s\\{}()\[\]^_+\-*/=<>.,;:|!&%$]*")
# Towers of powers, and other numbers too large to work out.
_HOPELESS = re.compile(r"\^[{(]?\d+\^[{(]?\d+\^|\^[{(]?\d{7}|\d{6}!|__")
_SYMBOLS = str.maketrans(
    {
        "π": r"\pi ",
        "√": r"\sqrt",
        "∞": r"\infty ",
        "×": r"\times ",
        "−": "-",
        "≤": r"\le ",
        "≥": r"\ge ",
        "²": "^2",
        "³": "^3",
    }
)
_lock = threading.Lock()


@cache
def _worker(owner_pid: int) -> Any:
    """One worker for each process: a forked child must not share its parent's pipes."""
    # -P keeps this folder, with its numbers.py, off the worker's import path.
    command = [sys.executable, "-P", __file__]
    worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True)
    atexit.register(worker.communicate)
    return worker


@lru_cache(maxsize=4096)
def _ask(answer: str, gold: str) -> bool:
    with _lock:
        worker = _worker(os.getpid())
        try:
            print(json.dumps([answer, gold]), file=worker.stdin, flush=True)
            reply = worker.stdout.readline()
        except BaseException:  # such as Ctrl-C: the reply that is still due must not answer the next question
            _worker.cache_clear()
            raise
    if not reply:
        raise RuntimeError("The math-verify process has stopped. Check that math-verify is installed.")
    return reply.strip() == "True"


def same_expression(answer: str, gold: str) -> bool:
    """Whether two expressions are equal. One that is too large to judge is wrong."""
    texts = [text.translate(_SYMBOLS) for text in (answer, gold)]
    if any(len(text) > MAX_CHARS or not _ALLOWED.fullmatch(text) or _HOPELESS.search(text) for text in texts):
        return False
    return _ask(*texts)


def _verify(answer: str, gold: str) -> bool:
    from math_verify import LatexExtractionConfig, parse, verify

    def read(text: str) -> object:
        text = re.sub(r"(?i)^(?:the )?(?:final )?answer(?: is)?:?|\\[()\[\]]|\$", "", text).strip().rstrip(".")
        # LaTeX only: the other extractor hands its text to Python's eval.
        return parse(
            rf"\boxed{{{text}}}", [LatexExtractionConfig()], "no_fallback", "first_match", parsing_timeout=None
        )

    return bool(verify(read(gold), read(answer), float_rounding=12, timeout_seconds=None))


def _warm_up() -> None:
    """The parser builds its tables, and sympy imports its parts, on first use. No answer's time may go on that."""
    _verify(r"\frac{\sqrt{2}}{2} + x^2", r"(1, 2\pi]")
    _verify(r"(y + 2)^2 + \sin^2 y + \cos^2 y", "y^2 + 4y + 5")
    _verify(r"(1, 2) \cup [3, \infty)", "y > 1")
    _verify(r"\int_0^1 y dy", "3")


def _serve() -> None:
    """Answer from a forked child. When the timer kills it, say no and fork again, with the imports still warm."""
    import logging
    import resource

    logging.disable()
    _warm_up()
    while True:
        if os.fork() == 0:
            if sys.platform == "linux":
                resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY, MAX_MEMORY))
            for line in sys.stdin:
                signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)
                try:
                    verdict = _verify(*json.loads(line))
                except Exception:  # text that the parser cannot take is a wrong answer
                    verdict = False
                signal.setitimer(signal.ITIMER_PROF, 0)
                print(verdict, flush=True)
            os._exit(0)
        if not os.WIFSIGNALED(os.wait()[1]):
            return
        print(False, flush=True)


if __name__ == "__main__":
    _serve()
