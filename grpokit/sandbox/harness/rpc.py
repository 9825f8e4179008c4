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

    from .values import Record


ERROR, ERROR_CLASS, HANDLE, OWN = "error", "error class", "handle", "own"


class NoAnswer(BaseException):
    """The error for a solution that is missing, has died or sends garbage.

    It is a BaseException, so that no `except Exception` or `pytest.raises` in a test can take it for a pass.
    """


class RpcConnection:
    """One end of a two-way RPC connection over a pair of pipes.

    An object that cannot be copied across stays at its own end, and the other end refers to it by a number.
    """

    actions: dict[str, Callable[..., object]]  # what the other end may ask for

    def __init__(self, incoming: IO[str], outgoing: IO[str]) -> None:
        self._incoming = incoming
        self._outgoing = outgoing
        self._lock = RLock()
        # This is the table of the last call whose changes both sides see. It is None during a call.
        self._shared: Table | None = Table(self)
        self._globals: set[int] = set()  # the ids of containers that stay shared, however many others cross
        self._held: list[object] = []  # the objects that the other end refers to by number
        self._numbers: dict[int, int] = {}  # their numbers, by their id
        self._stand_ins: dict[int, object] = {}  # for the other end's objects, by their number there
        self._theirs: dict[int, int] = {}  # those numbers, by the id of the stand-in

    def is_copied(self, value: object) -> bool:
        """Say whether an instance crosses as a copy of its attributes, as the nodes of a list or a tree do."""
        raise NotImplementedError

    def class_for(self, name: str) -> type:
        """Return the class with which to rebuild an instance that crossed as a copy."""
        raise NotImplementedError

    def stand_in(self, name: str = "function", doc: str | None = None) -> object:
        """Return a proxy for an object at the other end. A function comes with its name and docstring."""
        raise NotImplementedError

    def _number(self, value: object) -> int:
        if id(value) not in self._numbers:
            self._numbers[id(value)] = len(self._held)
            self._held.append(value)
        return self._numbers[id(value)]

    def describe(self, value: object) -> Record:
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
        number = parts[0]
        if number not in self._stand_ins:
            stand_in = _error_class(*parts[1:]) if kind == ERROR_CLASS else self.stand_in(*parts[1:])
            self._stand_ins[number] = stand_in
            self._theirs[id(stand_in)] = number
        return self._stand_ins[number]

    def _send(self, *message: object) -> None:
        self._outgoing.write(json.dumps(message) + "\n")
        self._outgoing.flush()

    def _table(self, kept: list[int] | None) -> Table:
        """Start a call's table with the containers at these indices of the last shared table."""
        if kept and self._shared:
            return Table(self, [self._shared.values[index] for index in kept])
        return Table(self)

    def answer(self, action: str, packed: list[Any], kept: list[int] | None) -> None:
        """Do what the other end asks. Unless `kept` is None, the answer holds the new contents of its containers."""
        table = self._table(kept)
        arguments = table.unpack(packed)
        try:
            outcome: tuple[object, Exception | None] = self.actions[action](*arguments), None
        except Exception as error:
            outcome = None, error
        answer_table = Table(self) if kept is None else table
        self._send(answer_table.pack(outcome))
        if kept is not None:
            self._shared = table

    def serve(self) -> Any:
        """Answer the other end's calls, until it sends the answer to ours."""
        while len(message := json.loads(self._incoming.readline())) > 1:
            self.answer(*message)
        return message[0]

    def ask(self, action: str, *arguments: object, shares_changes: bool = False) -> Any:
        """Have the other end do something, and return its result or raise its exception."""
        with self._lock:
            kept = self._shared.recent_containers(self._globals) if shares_changes and self._shared else None
            table = self._table(kept)
            shared = self._shared
            self._shared = None
            try:
                self._send(action, table.pack(arguments), kept)
                answer_table = Table(self) if kept is None else table
                result, error = answer_table.unpack(self.serve())
                if kept is not None:
                    shared = table
            except Exception as fault:
                if shared is not None:
                    shared = Table(self)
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
    known = None
    if not (is_barred or name.startswith("_")):
        known = vars(sys.modules.get(module, builtins)).get(name)
    found = known if isinstance(known, type) else type(name, bases, {})
    return found if issubclass(found, Exception) else Exception


def _error(kind: type, text: str, arguments: tuple[object, ...], attributes: tuple[tuple[str, object], ...]) -> object:
    error: Exception = (kind if issubclass(kind, Exception) else Exception).__new__(kind)
    error.args = arguments
    vars(error).update({name: value for name, value in attributes if not name.startswith("_")})
    if str(error) != text:
        error.args = (text,)
    return error
