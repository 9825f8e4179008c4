"""Faults that the user can mend, and how a command reports them."""

import difflib
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from grpokit.console import say


class InputError(ValueError):
    """Bad input. The message names the place, the cause and the fix."""


def suggest(name: str, known: Iterable[str]) -> str:
    """Return " Did you mean ...?" for a near miss, or nothing."""
    nearest = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def first_line(error: BaseException) -> str:
    """Shorten a library's exception to one line, to quote it in a message of ours."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300].rstrip('.')}" if lines else type(error).__name__


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Turn bad input into one message and exit status 2. Anything else keeps its traceback."""
    try:
        yield
    except InputError as error:
        say(f"error: {error}")
        sys.exit(2)
    except KeyboardInterrupt:
        say("Interrupted.")
        sys.exit(1)
