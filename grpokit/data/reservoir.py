"""Keep a seeded sample of a stream of rows, so that a huge source is neither converted nor held whole."""

import random

from grpokit.data.records import Fields


class Reservoir:
    """A uniform sample of at most `size` rows, by reservoir sampling. With no size it keeps every row."""

    def __init__(self, size: int | None, seed: int) -> None:
        self.seen = 0
        self._size = size
        self._random = random.Random(seed)
        self._kept: list[tuple[int, Fields]] = []
        self._slot = 0

    def wants_next(self) -> bool:
        """Count a row, and say whether to convert it and pass it to `add`."""
        self.seen += 1
        if self._size is None or len(self._kept) < self._size:
            self._slot = len(self._kept)
            return True
        self._slot = self._random.randrange(self.seen)
        return self._slot < self._size

    def add(self, row: Fields) -> None:
        """Put a row in the slot that `wants_next` chose, which is either new or that of an earlier row."""
        self._kept[self._slot : self._slot + 1] = [(self.seen, row)]

    def rows(self) -> list[Fields]:
        """Return the sample, in the order of the source."""
        return [row for _, row in sorted(self._kept, key=lambda kept: kept[0])]
