"""Turn values into JSON and back, without trusting the other side.

A message is a table with one entry for each value that JSON lacks, and `[n]` refers to entry n. So a linked list of
any length crosses, cycles stay cycles, and a change to an argument can be written back into the caller's own object.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable
from importlib import import_module

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .rpc import RpcConnection

    Entry = list[Any]  # a kind, and then its parts


ATOMS = {type(None), bool, int, float, str}
MUTABLE: dict[str, Callable[[], Any]] = {
    "builtins.list": list,
    "builtins.set": set,
    "builtins.bytearray": bytearray,
    "builtins.dict": dict,
    "collections.deque": collections.deque,
    "collections.Counter": collections.Counter,
    "collections.OrderedDict": collections.OrderedDict,
}
# The arguments from which each of these classes builds an equal value.
REBUILT: dict[str, Callable[[Any], Iterable[object]]] = {
    "builtins.complex": lambda number: (number.real, number.imag),
    "builtins.range": lambda span: (span.start, span.stop, span.step),
    "decimal.Decimal": lambda number: [str(number)],
    "fractions.Fraction": lambda number: (number.numerator, number.denominator),
    "pathlib.PosixPath": lambda path: [str(path)],
    "datetime.timedelta": lambda span: (span.days, span.seconds, span.microseconds),
    "datetime.timezone": lambda zone: [zone.utcoffset(None)],
    "datetime.date": lambda day: day.timetuple()[:3],
    "datetime.time": lambda time: (time.hour, time.minute, time.second, time.microsecond),
    "datetime.datetime": lambda at: (*at.timetuple()[:6], at.microsecond, at.tzinfo and _zone_of(at)),
}
FROZEN: dict[str, Callable[[Any], object]] = {
    "builtins.tuple": tuple,
    "builtins.frozenset": frozenset,
    "builtins.bytes": bytes,
    "builtins.dict_keys": lambda keys: dict.fromkeys(keys).keys(),
}
MAX_SHARED, MAX_SHARED_ITEMS = 64, 10_000  # containers that stay the same on both sides from call to call
INSTANCE, NAMED_TUPLE, ARRAY = "instance", "named tuple", "numpy.ndarray"


def _zone_of(moment: Any) -> object:
    return import_module("datetime").timezone(moment.utcoffset())


def _atom(value: Any) -> object:
    """Return the plain number or text inside a subclass of one, or inside a scalar of numpy's."""
    for kind in (int, float, str):
        if isinstance(value, kind):
            return getattr(kind, f"__{kind.__name__}__")(value)
    is_scalar = type(value).__module__ == "numpy" and "generic" in (each.__name__ for each in type(value).__mro__)
    return value.item() if is_scalar else value


def _is_same(first: object, second: object) -> bool:
    return first is second or (type(first) is type(second) and type(first) in ATOMS and first == second)


class Table:
    """The values of one call, and then those of its answer."""

    def __init__(self, side: RpcConnection, values: Iterable[object] = ()) -> None:
        """`values` crossed before, and the other side starts its table with its own copies of them."""
        self._side = side
        self.values: list[Any] = list(values)
        self._places = {id(value): place for place, value in enumerate(self.values)}

    def recent_containers(self, first: set[int]) -> list[int]:
        """Return the places of the containers to send with each call: those with an id in `first`, then the latest."""
        places, room = list[int](), MAX_SHARED_ITEMS
        for place in sorted(range(len(self.values)), key=lambda n: (id(self.values[n]) not in first, -n)):
            value = self.values[place]
            if (is_container := isinstance(value, list | dict | set | collections.deque)) or self._side.is_copied(
                value
            ):
                size = len(value) if is_container else 1
                if size <= room and len(places) < MAX_SHARED:
                    places.append(place)
                    room -= size
        return sorted(places)

    def _describe(self, value: Any) -> Entry:
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return [NAMED_TUPLE, " ".join(value._fields), *value]
        for kind in (f"{each.__module__}.{each.__name__}" for each in type(value).__mro__):
            if kind in MUTABLE or kind in FROZEN:
                return [kind, *value, *value.values()] if isinstance(value, dict) else [kind, *value]
            if kind in REBUILT:
                return [kind, *REBUILT[kind](value)]
            if kind == ARRAY:
                return [kind, value.dtype.str, value.shape, *value.ravel().tolist()]
        if self._side.is_copied(value):
            return [INSTANCE, type(value).__name__, *vars(value), *vars(value).values()]
        return self._side.describe(value)

    def _reference(self, value: object) -> object:
        if type(value) in ATOMS or (id(value) not in self._places and type(value := _atom(value)) in ATOMS):
            return value
        if id(value) not in self._places:
            self._places[id(value)] = len(self.values)
            self.values.append(value)
        return [self._places[id(value)]]

    def pack(self, value: object) -> list[object]:
        """Return a value as JSON, with the present contents of all that the table already holds."""
        root, entries = self._reference(value), []
        for each in self.values:  # it grows meanwhile
            entry = self._describe(each)
            entries.append(entry if set(map(type, entry)) <= ATOMS else list(map(self._reference, entry)))
        return [root, entries]

    def unpack(self, packed: list[Any]) -> Any:
        """Return the value that the other side packed. Containers that the table already holds are updated in place."""
        (root, entries), made = packed, dict(enumerate(self.values))
        for place, (kind, *parts) in enumerate(entries):
            if place not in made and (kind in MUTABLE or kind == INSTANCE):
                made[place] = MUTABLE[kind]() if kind in MUTABLE else object.__new__(self._side.class_for(parts[0]))

        def value_of(part: object) -> Any:
            if isinstance(part, list) and part[0] not in made:
                kind, *parts = entries[part[0]]
                made[part[0]] = self._build(kind, list(map(value_of, parts)))
            return made[part[0]] if isinstance(part, list) else part

        for place, (kind, *parts) in reversed(list(enumerate(entries))):  # keys are whole before they are hashed
            if kind in MUTABLE or kind == INSTANCE or (kind == ARRAY and place < len(self.values)):
                self._fill(made[place], kind, parts if set(map(type, parts)) <= ATOMS else list(map(value_of, parts)))
        self.values = [value_of([place]) for place in range(len(entries))]
        self._places = {id(value): place for place, value in enumerate(self.values)}
        return value_of(root)

    def _build(self, kind: str, parts: list[Any]) -> object:
        if kind in FROZEN:
            return FROZEN[kind](parts)
        if kind in REBUILT:
            module, _, name = kind.partition(".")
            return getattr(import_module(module), name)(*parts)
        if kind == NAMED_TUPLE:
            return collections.namedtuple("Named", parts[0], rename=True)(*parts[1:])
        if kind == ARRAY:
            return import_module("numpy").array(parts[2:], parts[0]).reshape(parts[1])
        return self._side.build(kind, parts)

    def _fill(self, target: Any, kind: str, parts: list[Any]) -> None:
        if kind == ARRAY:
            target.flat = parts[2:]
            return
        held = self._describe(target)[1:]
        if len(held) == len(parts) and all(map(_is_same, held, parts)):  # something may be iterating over it
            return
        if kind == INSTANCE:
            if not self._side.is_copied(target):
                raise TypeError("this object is not one that crosses")
            target, parts = vars(target), parts[1:]
        elif not isinstance(target, MUTABLE[kind]):  # type: ignore[arg-type]
            raise TypeError("a value changed its kind")
        target.clear()
        if isinstance(target, dict):
            target.update(dict(zip(parts[: len(parts) // 2], parts[len(parts) // 2 :], strict=True)))
        else:
            (target.update if isinstance(target, set) else target.extend)(parts)
