"""Compare LaTeX with math-verify, in a process that is bounded in time and memory.

math-verify's own timeout works only on the main thread and cannot stop a long multiplication, so latex_worker.py runs
as a script, and answers one line of JSON at a time.
"""

import atexit
import json
import os
import re
import subprocess
import sys
import threading
import unicodedata
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from grpokit.answers.numbers import with_carets

MAX_CHARS = 500
WORKER = Path(__file__).with_name("latex_worker.py")

_ALLOWED = re.compile(r"[A-Za-z0-9\s\\{}()\[\]^_+\-*/=<>.,;:|!&%$]*")
# Towers of powers, and other numbers too large to work out.
_HOPELESS = re.compile(r"\^[{(]?\d+\^[{(]?\d+\^|\^[{(]?\d{7}|\d{6}!|__")
_COMMANDS = {"√": "sqrt", "∞": "infty", "×": "times", "·": "cdot", "≤": "le", "≥": "ge", "∪": "cup"}
_COMMANDS |= {letter: unicodedata.name(letter).split()[-1].lower() for letter in "αβγδεθμνπρστφω"} | {"λ": "lambda"}
_COMMANDS |= {letter.upper(): _COMMANDS[letter].capitalize() for letter in "γδθλπσφω"}
_SYMBOLS = str.maketrans({"−": "-", "~": " "} | {sign: f"\\{name} " for sign, name in _COMMANDS.items()})
PLAIN_NAME = r"(?<![\\A-Za-z])(pi|ln|log|exp|sin|cos|tan)(?![A-Za-z])"
# These rewrite the notation that math-verify's parser would misread.
_RESPELLINGS = [
    (PLAIN_NAME, r"\\\1 "),
    (r"(?i)(?<![\\a-z])inf(?:inity)?\b", r"\\infty "),
    (r"(?<=[\w)])\*\*(-?[\d.]+|[A-Za-z]\b|\([^()]*\))", r"^{\1}"),
    (r"\\sqrt (\d+)", r"\\sqrt{\1}"),
    (r"\\(?:mathrm|text) ?\{ ?([ei]) ?\}", r" \1 "),
    (r"(?<![\w.])(?!\d+e[-+]\d\b)([\d.]+)[eE]\+?(-?\d+)", r"(\1 \\times 10^{\2})"),  # 2e-1 may hold Euler's e
    (r"\bd([a-z]) ?/ ?d([a-z])\b", r"\\frac{d\1}{d\2}"),
    (r"(?<!\\)E", r"\\Upsilon "),  # it reads E only as part of a number, so a rare symbol stands in
    (r"\\Gamma(?! *(?:\(|\\left))", r"\\Xi "),  # likewise: it reads both gammas as Euler's constant
]
_REPEATING = re.compile(r"(?<!\d)(\d*)\.(\d*) ?\\(?:overline|bar) ?\{(\d+)\}")
_lock = threading.Lock()


@cache
def _worker(owner_pid: int) -> Any:
    """Return this process's worker. It is cached by pid, because a forked child must not share its parent's pipes."""
    # -P keeps this folder, with its numbers.py, off the worker's import path.
    command = [sys.executable, "-P", str(WORKER)]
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


def _as_fraction(decimal: re.Match[str]) -> str:
    """Write a repeating decimal as a LaTeX fraction."""
    whole, fixed, repeated = decimal.groups()
    numerator = int(whole + fixed + repeated) - int(f"0{whole}{fixed}")
    denominator = "9" * len(repeated) + "0" * len(fixed)
    return rf"\frac{{{numerator}}}{{{denominator}}}"


def _respelt(text: str) -> str:
    text = _REPEATING.sub(_as_fraction, with_carets(text).translate(_SYMBOLS))
    for pattern, replacement in _RESPELLINGS:
        text = re.sub(pattern, replacement, text)
    return text


def same_expression(answer: str, gold: str) -> bool:
    """Say whether two expressions are equal. One that is too large to judge is wrong."""
    texts = [_respelt(text[: 2 * MAX_CHARS]) for text in (answer, gold)]
    for text in texts:
        if len(text) > MAX_CHARS or not _ALLOWED.fullmatch(text) or _HOPELESS.search(text):
            return False
    return _ask(*texts)
