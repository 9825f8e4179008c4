"""Turn values into JSON and back, without trusting the other side.

A message is a table with one record for each value that JSON lacks, and `[n]` refers to record n. So a linked list of
any length can be sent, cycles stay cycles, and a change to an argument can be written back into the caller's object.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable
from importlib import import_module

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Protocol

    Record = list[Any]  # the kind of a value, and then its parts

    class Side(Protocol):
        """The end of the pipe that says which objects are copied, and stands in for the others. See rpc.py."""

        def is_copied(self, value: object) -> bool: ...

        def class_for(self, name: str) -> type: ...

        def describe(self, value: object) -> Record: ...

        def build(self, kind: str, parts: list[Any]) -> object: ...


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
MAX_SHARED = 64  # how many containers are kept the same on both sides from call to call
MAX_SHARED_ITEMS = 10_000  # how many items those containers may hold in all
INSTANCE, NAMED_TUPLE, ARRAY = "instance", "named tuple", "numpy.ndarray"


def _zone_of(moment: Any) -> object:
    return import_module("datetime").timezone(moment.utcoffset())


def _atom(value: Any) -> object:
    """Return the plain number or text inside a subclass of one, or inside a scalar of numpy's."""
    for kind in (int, float, str):
        if isinstance(value, kind):
            return getattr(kind, f"__{kind.__name__}__")(value)
    is_scalar = type(value).__module__ == "numpy" and "generic" in (base.__name__ for base in type(value).__mro__)
    return value.item() if is_scalar else value


def _is_same(first: object, second: object) -> bool:
    return first is second or (type(first) is type(second) and type(first) in ATOMS and first == second)


class Table:
    """A numbered table of the values that one call sends, followed by those that its answer sends back."""

    def __init__(self, side: Side, values: Iterable[object] = ()) -> None:
        """Start the table with `values`, which were sent before. The other side starts with its own copies of them."""
        self._side = side
        self.values: list[Any] = list(values)
        self._indices = {id(value): index for index, value in enumerate(self.values)}

    def recent_containers(self, first: set[int]) -> list[int]:
        """Return the indices of the containers to send with each call: those with an id in `first`, then the latest."""
        indices: list[int] = []
        items_left = MAX_SHARED_ITEMS
        by_priority = sorted(range(len(self.values)), key=lambda n: (id(self.values[n]) not in first, -n))
        for index in by_priority:
            value = self.values[index]
            is_container = isinstance(value, list | dict | set | collections.deque)
            if is_container or self._side.is_copied(value):
                size = len(value) if is_container else 1
                if size <= items_left and len(indices) < MAX_SHARED:
                    indices.append(index)
                    items_left -= size
        return sorted(indices)

    def _describe(self, value: Any) -> Record:
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return [NAMED_TUPLE, " ".join(value._fields), *value]
        for kind in (f"{base.__module__}.{base.__name__}" for base in type(value).__mro__):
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
        """Return a plain value as it is, and any other as `[n]`, after adding it to the table if it is new."""
        if type(value) in ATOMS:
            return value
        if id(value) not in self._indices:
            value = _atom(value)
            if type(value) in ATOMS:
                return value
        if id(value) not in self._indices:
            self._indices[id(value)] = len(self.values)
            self.values.append(value)
        return [self._indices[id(value)]]

    def pack(self, value: object) -> list[object]:
        """Return a value as JSON, with the present contents of all that the table already holds."""
        root = self._reference(value)
        records = []
        for held in self.values:  # `_reference` appends to this list during the loop
            record = self._describe(held)
            is_plain = set(map(type, record)) <= ATOMS
            records.append(record if is_plain else list(map(self._reference, record)))
        return [root, records]

    def unpack(self, packed: list[Any]) -> Any:
        """Return the value that the other side packed. Containers that the table already holds are updated in place."""
        root, records = packed
        made = dict(enumerate(self.values))
        # Mutable values are made empty first and filled later, so that they can refer to each other.
        for index, (kind, *parts) in enumerate(records):
            if index in made:
                continue
            if kind in MUTABLE:
                made[index] = MUTABLE[kind]()
            elif kind == INSTANCE:
                made[index] = object.__new__(self._side.class_for(parts[0]))

        def value_of(part: object) -> Any:
            if not isinstance(part, list):
                return part
            if part[0] not in made:
                kind, *parts = records[part[0]]
                made[part[0]] = self._build(kind, list(map(value_of, parts)))
            return made[part[0]]

        # The order is reversed so that a key is complete before it is hashed.
        for index, (kind, *parts) in reversed(list(enumerate(records))):
            if kind in MUTABLE or kind == INSTANCE or (kind == ARRAY and index < len(self.values)):
                is_plain = set(map(type, parts)) <= ATOMS
                self._fill(made[index], kind, parts if is_plain else list(map(value_of, parts)))
        self.values = [value_of([index]) for index in range(len(records))]
        self._indices = {id(value): index for index, value in enumerate(self.values)}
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
        """Replace a mutable value's contents in place."""
        if kind == ARRAY:
            target.flat = parts[2:]
            return
        held = self._describe(target)[1:]
        if len(held) == len(parts) and all(map(_is_same, held, parts)):
            return  # an unchanged container is left alone, because something may be iterating over it
        if kind == INSTANCE:
            if not self._side.is_copied(target):
                raise TypeError("this object is not one that crosses")
            target = vars(target)
            parts = parts[1:]
        elif not isinstance(target, MUTABLE[kind]):  # type: ignore[arg-type]
            raise TypeError("a value changed its kind")
        target.clear()
        if isinstance(target, dict):
            half = len(parts) // 2  # the keys come first, and then the values
            target.update(dict(zip(parts[:half], parts[half:], strict=True)))
        elif isinstance(target, set):
            target.update(parts)
        else:
            target.extend(parts)
