"""Choose the rows of a round: in a seeded order, or others, to refill a round or to pass over dull ones."""

import json
import math
import random
import zlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import torch

from grpokit.data.problems import Problem

MAX_DRAWS = 20  # for one place in the round; then the last one drawn is tried, whatever its record
Order = Callable[[int, int, int], Sequence[int]]  # gives an epoch's rows, from their number, the seed and the epoch


def shuffled(count: int, seed: int, epoch: int) -> list[int]:
    return random.Random(f"{seed} {epoch}").sample(range(count), count)


def shuffled_as_trl(count: int, seed: int, epoch: int) -> list[int]:
    """Return the order of TRL's sampler, which draws every epoch's from one generator."""
    generator = torch.Generator().manual_seed(seed)
    for _ in range(epoch):
        torch.randperm(count, generator=generator)
    return torch.randperm(count, generator=generator).tolist()


def _key(problem: Problem) -> int:
    return zlib.crc32(json.dumps(problem["prompt"], default=str).encode())


@dataclass
class Selector:
    """Gives places in `rows`. They depend only on the seed, the round and `streaks`, so all ranks agree."""

    rows: list[Problem]
    size: int  # of a round
    seed: int
    order: Order | None  # None keeps the order of the data
    drops_last: bool = False  # whether an epoch leaves out a last, smaller round, as TRL does
    exploration: float = 1.0  # a prompt whose last n groups had no signal is tried with this chance to the power n
    excluded: Collection[int] = ()  # the rows that are set aside for validation
    streaks: dict[int, int] = field(default_factory=dict)  # that n, for each prompt
    skipped: int = 0  # in the latest round
    _random: random.Random = field(default_factory=random.Random)
    _latest: tuple[int, Sequence[int]] = field(default=(-1, ()), init=False)  # an epoch, and its order

    @property
    def rounds_per_epoch(self) -> int:
        count = len(self.rows) - len(self.excluded)
        return count // self.size if self.drops_last else math.ceil(count / self.size)

    def order_of(self, epoch: int) -> Sequence[int]:
        """Return the rows of an epoch, in their order."""
        if self._latest[0] != epoch:
            order = self.order(len(self.rows), self.seed, epoch) if self.order else range(len(self.rows))
            self._latest = epoch, [row for row in order if row not in self.excluded]
        return self._latest[1]

    def planned(self, number: int, stride: int = 1) -> list[int]:
        """Start a round, and return its rows. `stride` is the number of batches that a round lasts."""
        self._random.seed(f"{self.seed} {number * stride}")
        self.skipped, (epoch, place) = 0, divmod(number, self.rounds_per_epoch)
        return [self._or_another(row) for row in self.order_of(epoch)[place * self.size : (place + 1) * self.size]]

    def draw(self, count: int) -> list[int]:
        return [self._or_another(self._any_row()) for _ in range(count)]

    def record(self, problem: Problem, has_signal: bool) -> None:
        if has_signal:
            self.streaks.pop(_key(problem), None)
        elif self.exploration < 1:
            self.streaks[_key(problem)] = self.streaks.get(_key(problem), 0) + 1

    def _any_row(self) -> int:
        row = self._random.randrange(len(self.rows))
        while row in self.excluded:
            row = self._random.randrange(len(self.rows))
        return row

    def _or_another(self, row: int) -> int:
        for _ in range(MAX_DRAWS):
            if self._random.random() < self.exploration ** self.streaks.get(_key(self.rows[row]), 0):
                break
            self.skipped += 1
            row = self._any_row()
        return row
