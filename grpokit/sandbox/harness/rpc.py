"""One end of the pipe between the tests and the solution. Either end may call the other while it waits."""

from __future__ import annotations

import builtins
import json
import sys
from _thread import RLock
from collections.abc import Callable
from types import FunctionType

from .values import Table

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import IO, Any

    from .values import Entry


ERROR, ERROR_CLASS, HANDLE, OWN = "error", "error class", "handle", "own"


class NoAnswer(BaseException):
    """The solution is missing, dead or garbled. No `except Exception` or `pytest.raises` may take that for a pass."""


class RpcConnection:
    """An object that cannot cross stays here, and the other end gets its number."""

    actions: dict[str, Callable[..., object]]  # what the other end may ask for

    def __init__(self, incoming: IO[str], outgoing: IO[str]) -> None:
        self._incoming, self._outgoing, self._turn = incoming, outgoing, RLock()
        self._shared: Table | None = Table(self)  # of the last call whose changes both sides see; None during one
        self._globals: set[int] = set()  # the ids of containers that stay shared, however many others cross
        self._held: list[object] = []
        self._numbers: dict[int, int] = {}
        self._stand_ins: dict[int, object] = {}  # for the other end's objects, by their number there
        self._theirs: dict[int, int] = {}  # those numbers, by the id of the stand-in

    def is_copied(self, value: object) -> bool:
        """Say whether an instance crosses as a copy of its attributes, as the nodes of a list or a tree do."""
        raise NotImplementedError

    def class_for(self, name: str) -> type:
        """Return the class to rebuild such an instance with."""
        raise NotImplementedError

    def stand_in(self, name: str = "function", doc: str | None = None) -> object:
        """Return what takes the place of an object of the other end's. A function comes with its name."""
        raise NotImplementedError

    def _number(self, value: object) -> int:
        if id(value) not in self._numbers:
            self._numbers[id(value)] = len(self._held)
            self._held.append(value)
        return self._numbers[id(value)]

    def describe(self, value: object) -> Entry:
        if id(value) in self._theirs:
            return [OWN, self._theirs[id(value)]]
        if isinstance(value, Exception):
            return [ERROR, type(value), str(value), value.args, tuple(vars(value).items())]
        if isinstance(value, type) and issubclass(value, Exception):
            bases = [base for base in value.__bases__ if issubclass(base, Exception)]
            return [ERROR_CLASS, self._number(value), value.__module__, value.__name__, *bases]
        label = (value.__name__, value.__doc__) if isinstance(value, FunctionType) else ()
        return [HANDLE, self._number(value), *label]

    def build(self, kind: str, parts: list[Any]) -> object:
        if kind == OWN:
            return self._held[parts[0]]
        if kind == ERROR:
            return _error(*parts)
        if (number := parts[0]) not in self._stand_ins:
            self._stand_ins[number] = _error_class(*parts[1:]) if kind == ERROR_CLASS else self.stand_in(*parts[1:])
            self._theirs[id(self._stand_ins[number])] = number
        return self._stand_ins[number]

    def _send(self, *message: object) -> None:
        self._outgoing.write(json.dumps(message) + "\n")
        self._outgoing.flush()

    def _table(self, kept: list[int] | None) -> Table:
        """Start a call's table with the containers at these places of the last shared one."""
        return Table(self, (self._shared.values[place] for place in kept) if kept and self._shared else ())

    def answer(self, action: str, packed: list[Any], kept: list[int] | None) -> None:
        """Do what the other end asks. Unless `kept` is None, the answer holds all its containers as they now are."""
        table = self._table(kept)
        arguments = table.unpack(packed)
        try:
            outcome: tuple[object, Exception | None] = self.actions[action](*arguments), None
        except Exception as error:
            outcome = None, error
        self._send((Table(self) if kept is None else table).pack(outcome))
        if kept is not None:
            self._shared = table

    def serve(self) -> Any:
        """Answer the other end's calls, until it sends the answer to ours."""
        while len(message := json.loads(self._incoming.readline())) > 1:
            self.answer(*message)
        return message[0]

    def ask(self, action: str, *arguments: object, shares_changes: bool = False) -> Any:
        """Have the other end do something, and return its result or raise its exception."""
        with self._turn:
            kept = self._shared.recent_containers(self._globals) if shares_changes and self._shared else None
            table, shared, self._shared = self._table(kept), self._shared, None
            try:
                self._send(action, table.pack(arguments), kept)
                result, error = (Table(self) if kept is None else table).unpack(self.serve())
                shared = shared if kept is None else table
            except Exception as fault:
                shared = shared and Table(self)
                raise NoAnswer from fault
            finally:
                self._shared = shared
        if error is None:
            return result
        if not isinstance(error, Exception) or (isinstance(error, StopIteration) and action != "next"):
            raise NoAnswer  # a StopIteration would end a test's `map` early, and so pass it
        raise error


def _error_class(module: str, name: str, *bases: type) -> type:
    """Return an exception class that this side has loaded too, or else one of that name and ancestry.

    It is never a test runner's own, because unittest has one that ends a test as passed.
    """
    is_barred = module == "solution" or "test" in module
    known = None if is_barred or name.startswith("_") else vars(sys.modules.get(module, builtins)).get(name)
    found = known if isinstance(known, type) else type(name, bases, {})
    return found if issubclass(found, Exception) else Exception


def _error(kind: type, text: str, arguments: tuple[object, ...], attributes: tuple[tuple[str, object], ...]) -> object:
    error: Exception = (kind if issubclass(kind, Exception) else Exception).__new__(kind)
    error.args = arguments
    vars(error).update({name: value for name, value in attributes if not name.startswith("_")})
    if str(error) != text:
        error.args = (text,)
    return error
