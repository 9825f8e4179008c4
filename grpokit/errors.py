"""Faults that the user can mend, and how a command reports them."""

import difflib
import os
import re
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from grpokit.console import is_main_rank, note, say


class InputError(ValueError):
    """An error in the user's input. The message names the place, the cause and the fix."""


class UserCodeError(InputError):
    """A fault in a reward or an environment. Every rank raises it at once, so the run can be saved first."""


class NewerFormatError(InputError):
    """The error for a file that is sound, but that only a later release can read."""

    def __init__(self, path: object, version: int) -> None:
        super().__init__(f"{path} was written by a newer grpokit (format {version}). Upgrade grpokit to use it.")


class RunError(RuntimeError):
    """A fault that stops a run and needs no traceback, such as a full disk. The message names the fix."""


class NoSignalError(RunError):
    """The error for a run with nothing to learn from. Every rank raises it at once, so the run can be saved first."""


def suggest(name: str, known: Iterable[str]) -> str:
    """Return " Did you mean ...?" for a near miss, or nothing."""
    nearest = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def first_line(error: BaseException) -> str:
    """Shorten a library's exception to one line, to quote it in a message of ours."""
    lines = str(error).strip().splitlines()
    kind = type(error).__name__
    return f"{kind}: {lines[0][:300].rstrip('.')}" if lines else kind


def quoted(error: BaseException) -> str:
    """Shorten an exception of the user's code to one line, with its own words marked for `without_quotes`."""
    kind, _, words = first_line(error).partition(": ")
    return f"{kind}: “{words}”" if words else kind


def without_quotes(message: str) -> str:
    """Leave out what the user's code said. It may hold a secret, and people share run folders."""
    return re.sub(r"(?s):? “.*”", "", message)


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Turn bad input into one message and exit status 2, and a stopped run into status 1.

    Any other exception keeps its traceback.
    """
    try:
        yield
    except (InputError, RunError) as error:
        if not is_main_rank() and "TORCHELASTIC_RUN_ID" in os.environ:
            time.sleep(10)  # if the first rank has the same fault, it reports it and torchrun ends this one
        say(f"error: {error}")
        sys.exit(2 if isinstance(error, InputError) else 1)
    except KeyboardInterrupt as stop:
        note(str(stop) or "Interrupted.")
        sys.exit(1)


class MissingColumnError(InputError):
    """The error for a row that lacks a column. Where other rows have that column, only this row is at fault."""
