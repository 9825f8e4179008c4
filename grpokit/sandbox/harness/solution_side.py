"""Run a model's code, and do with it what the tests ask."""

from __future__ import annotations

import builtins
import io
import operator
import signal
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout

from .rpc import RpcConnection

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import IO, Any


OPERATORS = "eq lt le gt ge add sub mul truediv floordiv mod matmul and or xor".split()
PICKLE, ITERATOR = "pickle", "iterator"


@contextmanager
def _limited(seconds: float, clock_seconds: float) -> Iterator[None]:
    """End the process if the block takes too long. The sandbox's own limits hold even if the code stops these."""
    signal.setitimer(signal.ITIMER_PROF, seconds)
    signal.setitimer(signal.ITIMER_REAL, clock_seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


class SolutionSide(RpcConnection):
    """The end of the connection that runs the model's code, and calls it when the tests ask."""

    def __init__(self, incoming: IO[str], outgoing: IO[str], copied: list[str], limits: list[float]) -> None:
        super().__init__(incoming, outgoing)
        self._copied = set(copied)
        self._limits = limits
        self.names = vars(sys.modules.setdefault("solution", types.ModuleType("solution")))
        self._classes: dict[str, type] = {}  # for instances of classes that only the tests define
        plain = (getattr, setattr, delattr, isinstance, bool, str, repr, len, hash, iter, next)
        self.actions = {
            "name": self.names.__getitem__,
            "call": lambda function, arguments, keywords: function(*arguments, **dict(keywords)),
            "watched call": self._watched_call,
            **{action.__name__: action for action in plain},
            **{name: getattr(operator, f"__{name}__") for name in [*OPERATORS, "getitem", "setitem", "delitem"]},
        }

    def is_copied(self, value: object) -> bool:
        is_known = type(value).__name__ in self._copied or type(value) in self._classes.values()
        return is_known and hasattr(value, "__dict__")

    def class_for(self, name: str) -> type:
        own = self.names.get(name)
        return self._classes.setdefault(name, own if isinstance(own, type) else type(name, (), {}))

    def stand_in(self, name: str = "function", doc: str | None = None) -> object:
        def call_back(*arguments: object, **keywords: object) -> object:
            return self.ask("call", call_back, arguments, tuple(keywords.items()))

        call_back.__name__, call_back.__doc__ = name, doc
        return call_back

    def build(self, kind: str, parts: list[Any]) -> object:
        if kind == PICKLE:  # only this side unpickles, so the tests never load a model's pickle
            return __import__("pickle").loads(bytes.fromhex(parts[0]))
        return iter(parts) if kind == ITERATOR else super().build(kind, parts)

    def answer(self, action: str, packed: list[Any], kept: list[int] | None) -> None:
        with _limited(*self._limits):
            super().answer(action, packed, kept)

    def _watched_call(
        self, function: Callable[..., object], arguments: Any, keywords: Any, show: Any, mocks: Any
    ) -> object:
        """Call a function with the test's mocks of `input` and `print` in place, and pass its output to `show`."""
        originals = {name: getattr(builtins, name) for name, _ in mocks}
        printed = io.StringIO()
        vars(builtins).update(mocks)
        try:
            with redirect_stdout(printed):
                return function(*arguments, **dict(keywords))
        finally:
            vars(builtins).update(originals)
            if printed.tell():
                show(printed.getvalue())

    def run(self, beginning: str, code: str) -> None:
        """Run the row's `beginning`, then the model's code, and serve the tests. Indented code continues the row's."""
        with _limited(*self._limits):
            try:
                compiled = compile(code, "solution.py", "exec")
            except IndentationError:
                compiled = compile(beginning + code, "solution.py", "exec")
                beginning = ""
            exec(beginning, self.names)
            if "import *" in beginning:
                # math.pow would hide the builtin, but it takes only two arguments and returns a float.
                self.names.pop("pow", None)
            exec(compiled, self.names)
        self.serve()
