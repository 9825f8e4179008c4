"""How the tests see a solution that runs in another process."""

from __future__ import annotations

import builtins
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partialmethod
from itertools import islice

from .rpc import NoAnswer, RpcConnection
from .solution_side import ITERATOR, OPERATORS, PICKLE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import IO, Any

    from .values import Record


MAX_ITEMS = 100_000  # how many items are taken from an iterator that a test passes to the solution
_MOCKABLE = {name: getattr(builtins, name) for name in ("input", "print")}


class Remote:
    """A proxy for an object in the solution's process.

    It is never compared with a plain value, so the object cannot claim to equal one.
    """

    __slots__ = ("_side",)
    _side: SuiteSide

    def __init__(self, side: SuiteSide) -> None:
        object.__setattr__(self, "_side", side)

    def _ask(self, action: str, *arguments: object) -> Any:
        return self._side.use(action, self, *arguments)

    def _with_another(self, action: str, other: object) -> Any:
        return self._ask(action, other) if isinstance(other, Remote) else NotImplemented

    def __call__(self, /, *arguments: object, **keywords: object) -> object:
        return self._side.call(self, arguments, tuple(keywords.items()))

    def __getattr__(self, name: str) -> object:
        if name.startswith(("__", "_pytest")) and name not in ("__name__", "__dict__"):
            raise AttributeError(name)  # such as numpy's protocols, through which it would take over a comparison
        return self._ask("getattr", name)

    def __instancecheck__(self, value: object) -> bool:
        return self._side.use("isinstance", value, self) is True

    def __enter__(self) -> object:
        return self._ask("getattr", "__enter__")()

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: object) -> None:
        """Leave the block. It cannot swallow an exception, which may be a failed assert."""
        leave = self._ask("getattr", "__exit__")
        if isinstance(error, Exception):
            leave(kind, error, None)
        else:
            leave(None, None, None)


for _name in "setattr delattr getitem setitem delitem bool str repr len hash iter next".split():
    setattr(Remote, f"__{_name}__", partialmethod(Remote._ask, _name))
Remote.__doc__ = property(lambda remote: remote._ask("getattr", "__doc__"))  # type: ignore[assignment]
for _name in OPERATORS:
    setattr(Remote, f"__{_name}__", partialmethod(Remote._with_another, _name))


def _absent(*arguments: object, **keywords: object) -> None:
    raise NoAnswer


class SuiteSide(RpcConnection):
    """The end of the connection that the tests use to reach the solution."""

    def __init__(self, incoming: IO[str], outgoing: IO[str], copied: list[str]) -> None:
        super().__init__(incoming, outgoing)
        self._copied = copied
        self.names: dict[str, Any] = {}  # the tests' global namespace
        self.shares_changes = False  # whether the test sees what the solution does to its arguments
        self.is_watching = False  # whether the test reads what the solution prints, or feeds it input
        self._classes: dict[str, type] = {}
        self.actions = {"call": self._call_back}

    def answer(self, action: str, packed: list[Any], kept: list[int] | None) -> None:
        super().answer(action, packed, None)  # only the tests decide what is shared

    def _call_back(self, function: Callable[..., object], arguments: Any, keywords: Any) -> object:
        if id(function) not in self._numbers:
            raise NoAnswer  # the solution may call only what a test has handed to it
        return function(*arguments, **dict(keywords))

    def is_copied(self, value: object) -> bool:
        found = type(value).__name__ in self._copied and not isinstance(value, Exception)
        if found:
            self._classes[type(value).__name__] = type(value)
        return found

    def class_for(self, name: str) -> type:
        if name not in self._copied:
            raise TypeError(f"the tests have no class {name}")
        return self._classes.get(name) or self.names[name]

    def stand_in(self, name: str = "function", doc: str | None = None) -> object:
        return Remote(self)

    def describe(self, value: object) -> Record:
        """Pickle what a library defines, such as a type or a pattern. A test's own function is called back."""
        is_error = isinstance(value, Exception) or (isinstance(value, type) and issubclass(value, Exception))
        is_own = getattr(value, "__module__", "") in (self.names.get("__name__"), __name__)
        is_bound = isinstance(getattr(value, "__self__", None), list | dict | set)  # such as calls.append
        if not (isinstance(value, Remote) or is_error or is_own or is_bound):
            with suppress(Exception):
                return [PICKLE, __import__("pickle").dumps(value).hex()]
        if isinstance(value, Iterator) and not callable(value):
            return [ITERATOR, *islice(value, MAX_ITEMS)]
        return super().describe(value)

    def find(self, name: str) -> object:
        """Return what the solution has under a name. Whatever is missing fails the test that calls it."""
        try:
            found = self.use("name", name)
        except (Exception, NoAnswer):
            return _absent
        self._globals.add(id(found))
        return found

    def use(self, action: str, *arguments: object) -> Any:
        return self.ask(action, *arguments, shares_changes=self.shares_changes)

    def call(self, function: Remote, arguments: tuple[object, ...], keywords: tuple[object, ...]) -> object:
        if not self.is_watching:
            return self.use("call", function, arguments, keywords)
        current = {name: getattr(builtins, name) for name in _MOCKABLE}
        mocks = tuple((name, value) for name, value in current.items() if value is not _MOCKABLE[name])
        return self.use("watched call", function, arguments, keywords, _show, mocks)


def _show(text: str) -> None:
    sys.stdout.write(text)
